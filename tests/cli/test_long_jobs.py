"""A job keeps what it has finished when it is stopped, and its memory does not grow."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import stand_in
from processes import child_environment
from stand_in import NOT_FINITE, vector

TEXTS = [f"text {index}" for index in range(30)]
PROGRAM = sys.executable, "-P", stand_in.__file__
OUTPUTS = "out.npy", "out.jsonl", "out.parquet"


@pytest.fixture
def lines(task):
    Path("in.txt").write_text("\n".join(TEXTS))
    return Path("in.txt")


@pytest.fixture
def stopped(command, task):
    """Runs the command, and stops it at 70% of the texts."""

    def interrupt(texts):
        if TEXTS[21] in texts:
            raise KeyboardInterrupt

    def stopped(*arguments, **options):
        task.before = interrupt
        command(*arguments, status=130, **options)
        for thread in threading.enumerate():
            if thread.name.startswith("compute"):
                thread.join()
        task.before, task.seen = len, []

    return stopped


def assert_holds(output, texts):
    if output.endswith(".npy"):
        assert np.load(output).tolist() == list(map(vector, texts))
        return
    if output.endswith(".parquet"):
        records = pq.read_table(output).to_pylist()
    else:
        records = list(map(json.loads, Path(output).read_text().splitlines()))
    assert records == [{"text": text, "embedding": vector(text)} for text in texts]


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_stopped_job_goes_on(command, task, stopped, lines, output):
    Path(output).write_text("earlier")
    stopped("embed", "M", lines, "-o", output)
    assert Path(output).read_text() == "earlier"
    assert "after the 21 records" in command("embed", "M", lines, "-o", output)[1]
    assert sorted(task.seen) == TEXTS[21:]
    assert_holds(output, TEXTS)
    assert sorted(os.listdir()) == ["in.txt", output]


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (signal.SIGKILL, -signal.SIGKILL),
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, -signal.SIGTERM, marks=pytest.mark.full),
    ],
)
def test_so_does_one_that_was_killed(command, task, lines, stop, status):
    arguments = "embed", "M", "in.txt", "-o", "out.parquet"
    journal = Path("out.parquet.partial/journal")
    environment = child_environment(HANG_AT=TEXTS[21], CHUNK_RECORDS="3")
    with subprocess.Popen([*PROGRAM, *arguments], env=environment) as process:
        try:
            while not journal.exists() or journal.read_text().count("\n") < 8:
                assert process.poll() is None
                time.sleep(0.05)
            assert "Another job is writing" in command(*arguments, status=2)[1]
            process.send_signal(stop)
            assert process.wait(60) == status
        finally:
            process.kill()
    assert sorted(os.listdir()) == ["in.txt", "out.parquet.partial"]
    command(*arguments)
    assert sorted(task.seen) == TEXTS[21:]
    assert_holds("out.parquet", TEXTS)


@pytest.mark.parametrize("change", ["input", "option", "weights", "commit"])
def test_any_change_starts_afresh(command, task, stopped, lines, change):
    Path("model").mkdir()
    Path("model/model.safetensors").write_text("a")
    task.origin = ("a/b", "1") if change == "commit" else (os.path.abspath("model"), None)
    arguments, texts = ["embed", "M", lines, "-o", "out.npy"], TEXTS
    stopped(*arguments)
    if change == "input":  # With the same size and date.
        texts, before = ["TEXT 0", *TEXTS[1:]], lines.stat()
        lines.write_text("\n".join(texts))
        os.utime(lines, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "option":
        arguments.append("--normalize")
    elif change == "weights":
        Path("model/model.safetensors").write_text("bc")
    else:
        task.origin = "a/b", "2"
    assert "starts afresh" in command(*arguments)[1]
    assert sorted(task.seen) == sorted(texts)
    assert_holds("out.npy", texts)


@pytest.mark.parametrize("second", ["first", "second"])
def test_another_adapter_of_the_same_base_starts_afresh(command, stopped, lines, second):
    for name in "first", "second":
        Path(name).mkdir()
        Path(name, "adapter_config.json").write_text("{}")
    stopped("embed", "first", lines, "-o", "out.npy")
    Path(second, "adapter_model.safetensors").write_text("trained again")
    assert "starts afresh" in command("embed", second, lines, "-o", "out.npy")[1]


def test_a_run_that_fails_at_once_leaves_the_earlier_work(command, task, stopped, lines):
    stopped("embed", "M", lines, "-o", "out.jsonl")
    task.before = lambda texts: int("no such prompt")
    command("embed", "M", lines, "-o", "out.jsonl", "--prompt-name", "mistyped", status=2)
    task.before = len
    assert "after the 21 records" in command("embed", "M", lines, "-o", "out.jsonl")[1]
    assert_holds("out.jsonl", TEXTS)


@pytest.mark.parametrize(
    ("texts", "kept"), [([*TEXTS[:10], "new"], 9), (TEXTS[:6], 6), (TEXTS, 21)]
)
def test_a_pipe_goes_on_as_far_as_it_is_the_same(command, task, stopped, texts, kept):
    stopped("embed", "M", "-o", "out.jsonl", stdin="\n".join(TEXTS))
    command("embed", "M", "-o", "out.jsonl", stdin="\n".join(texts))
    assert sorted(task.seen) == sorted(texts[kept:])
    assert_holds("out.jsonl", texts)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("kept", lambda x: x[:-5]),
        ("kept", lambda x: x[:-9] + bytes(9)),
        ("journal", lambda x: x[:-1]),
    ],
)
def test_work_that_did_not_reach_the_disk_is_done_again(
    command, task, stopped, lines, name, damage
):
    stopped("embed", "M", lines, "-o", "out.npy")
    file = Path("out.npy.partial", name)
    file.write_bytes(damage(file.read_bytes()))
    command("embed", "M", lines, "-o", "out.npy")
    assert sorted(task.seen) == TEXTS[18:]
    assert_holds("out.npy", TEXTS)


def test_a_last_result_that_is_not_finite_loses_nothing(command, task):
    texts = ["long" * 200, *TEXTS[1:], NOT_FINITE]
    Path("in.txt").write_text("\n".join(texts))
    _, err = command("embed", "M", "in.txt", "-o", "out.npy", status=2)
    assert "line 31: its result is not finite" in err
    task.seen.clear()
    _, err = command("embed", "M", "in.txt", "-o", "out.npy", "--skip-bad")
    assert task.seen == [NOT_FINITE] and "1 text was cut" in err and "1 bad record" in err
    np.testing.assert_array_equal(np.load("out.npy"), [*map(vector, texts[:-1]), [np.nan] * 2])


def test_a_folder_of_the_users_own_is_left_alone(command, lines):
    Path("out.npy.partial").mkdir()
    Path("out.npy.partial/notes").write_text("mine")
    assert "holds notes" in command("embed", "M", lines, "-o", "out.npy", status=2)[1]
    assert os.listdir("out.npy.partial") == ["notes"]


def test_two_chunks_are_in_flight_at_once(command, task, lines):
    both = threading.Barrier(2, timeout=60)
    task.before = lambda texts: texts and both.wait()
    command("embed", "M", lines, "-o", "out.npy")
    assert_holds("out.npy", TEXTS)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("name", "output", "width", "counts"),
    [
        ("in.jsonl", "out.parquet", 10, (100_000, 1_000_000)),
        ("in.parquet", "out.npy", 10, (100_000, 1_000_000)),
        ("in.parquet", "out.parquet", 1000, (100_000, 1_000_000)),
        ("in.parquet", "out.parquet", 200_000, (2000, 10_000)),
    ],
)
def test_peak_memory_is_flat(tmp_path, name, output, width, counts):
    def peak(count):
        # The peak settles only after a few row groups, so even the smaller file has four.
        file, step = tmp_path / name, counts[0] // 4
        if name.endswith(".jsonl"):
            file.write_text("".join(f'{{"id": {i}, "text": "text {i}"}}\n' for i in range(count)))
        else:
            texts, images = map(str, range(step)), (os.urandom(width) for _ in range(step))
            table = pa.table({"text": list(texts), "image": list(images)})
            with pq.ParquetWriter(file, table.schema) as writer:
                for _ in range(count // step):
                    writer.write_table(table)
        environment = os.environ | {"PEAK_MEMORY": str(tmp_path / "peak")}
        arguments = "embed", "M", file, "-o", tmp_path / output
        subprocess.run([*PROGRAM, *arguments], env=environment, check=True)
        file.unlink()
        (tmp_path / output).unlink()
        return int((tmp_path / "peak").read_text())

    few, many = map(peak, counts)
    assert many < 1.25 * few
