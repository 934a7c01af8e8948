"""`--ray` gives every record once and unchanged, even if an actor dies."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import text_oracles
from text_checkpoints import AWKWARD, checkpoint

from jaxops.cli.jobs import cluster

PROGRAM = """
import contextlib, os, pathlib, signal, sys, ray.cluster_utils
from jaxops.cli import main
from jaxops.cli.jobs import cluster

here = pathlib.Path.cwd()

class Mortal(cluster.Actor):
    def __init__(self, *arguments):
        from jaxops.cli.jobs.work import Work
        from jaxops.cli.records import chunk

        def keep_and_die_once(*arguments, keep=Work.keep):
            keep(*arguments)
            with contextlib.suppress(FileExistsError):
                (here / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

        super().__init__(*arguments)
        Work.keep, chunk.CHUNK_RECORDS = keep_and_die_once, 2
        (here / f"actor-{os.getpid()}").touch()

cluster.Actor, cluster._PART_ROWS = Mortal, 5
head = {"num_cpus": 2, "num_gpus": 2, "include_dashboard": False}
local = ray.cluster_utils.Cluster(initialize_head=True, head_node_args=head)
sys.exit(main([*sys.argv[1:], local.address]))
"""


@pytest.fixture
def without_ray(task, monkeypatch):
    """One actor, in this process, takes the parts in turn."""

    def reports(ray, parts, *arguments):
        actor = cluster.Actor(*arguments)
        return ((number, json.loads(actor({"item": number})["report"])) for number in range(parts))

    monkeypatch.setattr(cluster, "_ray", lambda: None)
    monkeypatch.setattr(cluster, "_connected", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(cluster, "_reports", reports)
    monkeypatch.setattr(cluster, "load", task.load)
    monkeypatch.setattr(cluster, "keep_compiled_programs", lambda: None)
    Path("a.jsonl").write_text('{"text": "a"}')


def test_parts_have_the_same_columns_after_a_shard_has_changed(command, task, without_ray):
    def interrupt(texts):
        if "b" in texts:
            raise KeyboardInterrupt

    arguments = "embed", "M", "a.jsonl", "a.jsonl", "b.jsonl", "-o", "out", "--ray", "auto"
    Path("b.jsonl").write_text('{"text": "b"}')
    task.before = interrupt
    command(*arguments, status=130)
    Path("b.jsonl").write_text('{"text": "c", "id": 7}')
    command(*arguments)
    written = pq.read_table("out").drop_columns("embedding")
    assert written.to_pydict() == {"text": ["a", "a", "c"], "id": [None, None, 7]}


def test_a_folder_of_the_users_own_is_left_alone(command, without_ray):
    Path("out.partial/notes").mkdir(parents=True)
    _, err = command("embed", "M", "a.jsonl", "-o", "out", "--ray", "auto", status=2)
    assert "holds notes" in err and os.listdir("out.partial") == ["notes"]


@pytest.mark.full
def test_two_actors_of_which_one_is_killed(tmp_path):
    pytest.importorskip("ray")
    texts = [f"{text} {index}" for index in range(3) for text in AWKWARD[:5]]
    given = pa.table(
        {
            "id": [2**60 + 1, None, *range(13)],
            "at": pa.array(range(15), pa.timestamp("ns")),
            "embedding": pa.array(["old"] * 15).dictionary_encode(),
            "text": texts,
        }
    )
    (shards := tmp_path / "shards").mkdir()
    pq.write_table(given, shards / "a.parquet", row_group_size=5)
    (shards / "b.jsonl").write_text(json.dumps({"id": 2**60 + 3, "text": "red cat"}))
    (shards / "c.jsonl").write_text(json.dumps({"note": "no text"}))
    # These keep Ray on this machine. Without the file it asks cloud services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    switches = "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    environment = os.environ | dict.fromkeys(switches, "0")
    environment |= {"HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    arguments = "embed", checkpoint(), "shards", "-o", "out", "--skip-bad", "--ray"
    run = subprocess.run(
        [sys.executable, "-P", "-c", PROGRAM, *arguments],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "1 bad record" in run.stderr and '"predicted_embedding"' in run.stderr
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("actor-*"))) >= 2
    assert sorted(os.listdir(tmp_path / "out")) == [f"part-0000{i}.parquet" for i in range(5)]
    assert not (tmp_path / "out.partial").exists()
    written = pq.read_table(tmp_path / "out")
    assert written.select(given.schema.names)[:15] == given
    assert written["id"][15:].to_pylist() == [2**60 + 3, None]
    *vectors, skipped = written["predicted_embedding"].to_pylist()
    expected = text_oracles.embeddings(checkpoint(), [*texts, "red cat"])
    np.testing.assert_allclose(vectors, expected, 0, 1e-4)
    assert skipped is None
