"""The `jaxops` command gives what the oracles give, and its output is whole or absent."""

import io
import json
import os
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import text_oracles
from text_checkpoints import AWKWARD, LONG, NLI, checkpoint, classifier, reader, tagger
from text_oracles import assert_same_scores, assert_same_spans

import jaxops.text
from jaxops.cli import _running

TEXTS = AWKWARD[:5]
COMMAND = sys.executable, "-P", "-m", "jaxops"


@pytest.fixture
def table(tmp_path):
    file = tmp_path / "texts.csv"
    rows = [f'00{index},Who?,"{text}"\n' for index, text in enumerate(TEXTS)]
    file.write_text("id,Ask,Text\n" + "".join(rows), encoding="utf-8")
    return file


def column(records, name):
    return [record[name] for record in records]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".npy"])
def test_embeddings_in_each_format(command, table, suffix, monkeypatch):
    monkeypatch.setattr(_running, "_CHUNK_RECORDS", 2)
    output = table.with_suffix(suffix)
    assert command("embed", checkpoint(), "-o", output, table) == ([], "")
    assert sorted(table.parent.iterdir()) == sorted([table, output])
    if suffix == ".npy":
        vectors = np.load(output)
    else:
        records = (
            pyarrow.parquet.read_table(output).to_pylist()
            if suffix == ".parquet"
            else list(map(json.loads, output.read_bytes().splitlines()))
        )
        vectors = [record.pop("embedding") for record in records]
        assert records == [{"id": f"00{i}", "Ask": "Who?", "Text": x} for i, x in enumerate(TEXTS)]
    np.testing.assert_allclose(vectors, text_oracles.embeddings(checkpoint(), TEXTS), 0, 1e-4)


def test_classify_and_zero_shot(command, table):
    model = classifier(*NLI)
    records, _ = command("classify", model, table, "--column", "ask", "--column", "text")
    expected = text_oracles.classes(model, [("Who?", text) for text in TEXTS])
    assert_same_scores(column(records, "scores"), expected)
    assert column(records, "label") == [next(iter(scores)) for scores in expected]
    records, _ = command("zero-shot", model, table, "--label", "red", "--label", "blue")
    expected = text_oracles.zero_shot(model, TEXTS, ["red", "blue"])
    assert_same_scores(column(records, "scores"), expected)


@pytest.mark.parametrize("first", [["--query", "Who?"], ["--column", "ask", "--column", "text"]])
def test_rerank(command, table, first):
    records, _ = command("rerank", classifier("score"), table, *first)
    expected = text_oracles.relevance(classifier("score"), [("Who?", text) for text in TEXTS])
    np.testing.assert_allclose(column(records, "score"), expected, 0, 1e-4)


def test_tag_from_standard_input_and_answer_from_arguments(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXTS[1].encode())))
    (record,), _ = command("tag", tagger())
    assert_same_spans(record["entities"], text_oracles.entities(tagger(), TEXTS[1:2])[0])
    (record,), _ = command("answer", reader(), "--question", "Who?", "--text", TEXTS[1])
    assert_same_spans([record["answer"]], [text_oracles.answer(reader(), "Who?", TEXTS[1])])


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        (lambda: ["classify", classifier(*NLI)], "scores"),
        (lambda: ["tag", tagger()], "entities"),
        (lambda: ["answer", reader(), "--question", "Who?"], "answer"),
    ],
)
def test_parquet_keeps_its_types_and_holds_any_result(command, tmp_path, arguments, field):
    given = pyarrow.table({"n": pyarrow.array([7, None], "int8"), "text": ["red cat", None]})
    pyarrow.parquet.write_table(given, tmp_path / "in.parquet")
    command(*arguments(), tmp_path / "in.parquet", "-o", tmp_path / "out.parquet", "--skip-bad")
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert written.select(["n", "text"]) == given
    assert written[field].is_null().to_pylist() == [False, True]


def test_what_one_format_has_and_another_lacks(command, tmp_path):
    given = pyarrow.table({"x": [np.nan], "text": ["red"]}, metadata={"unit": "kg"})
    file, output = tmp_path / "in.parquet", tmp_path / "out.parquet"
    pyarrow.parquet.write_table(given, file)
    assert command("embed", checkpoint(), file)[0][0]["x"] is None
    command("embed", checkpoint(), file, "-o", output)
    assert pyarrow.parquet.read_schema(output).metadata[b"unit"] == b"kg"
    (tmp_path / "in.jsonl").write_text('{"text": "red", "meta": {}}')
    _, err = command("embed", checkpoint(), tmp_path / "in.jsonl", "-o", output, status=2)
    assert "Write .jsonl instead" in err


def test_a_bad_record_stops_all_or_is_skipped_and_counted(command, tmp_path):
    file, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    good = '{"n": 1.10, "big": 12345678901234567890123, "text": "=red \\ud83d"}'
    file.write_text(f'{good}\n{{"text": 3}}\n{{"te\n{json.dumps({"text": LONG})}\n')
    output.write_text("earlier")
    assert "line 2" in command("embed", checkpoint(), file, "-o", output, status=2)[1]
    assert output.read_text() == "earlier"
    _, err = command("embed", checkpoint(), file, "-o", output, "--skip-bad")
    assert "2 bad records" in err and "1 text was cut" in err
    lines = output.read_text().splitlines()
    assert lines[0].startswith(good[:-1])
    assert [json.loads(line)["embedding"] is None for line in lines] == [False, True, True, False]
    options = "--skip-bad", "--too-long", "error"
    assert (
        "line 4: the text is longer" in command("embed", checkpoint(), file, *options, status=2)[1]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("embed M texts.csv --text a", "give INPUT or --text"),
        ("embed M texts.csv -o out.csv", "OUTPUT must end in"),
        ("tag M texts.csv -o out.npy", "OUTPUT must end in"),
        ("embed M texts.csv -o missing/out.npy", "Cannot write"),
        ("embed M missing.csv", "No such file"),
        ("embed M texts.csv --column body --skip-bad", "among ['id', 'Ask', 'Text']"),
        ("rerank M texts.csv", "give --query"),
        ("zero-shot M texts.csv", "--label"),
        ("zero-shot M texts.csv --label a --label a", "different names"),
        ("zero-shot M texts.csv --label a --template no", "must have one {}"),
        ("rerank M scored.jsonl --query a", 'line 1: the input has "score" already'),
        ("embed ./missing texts.csv", "missing"),
    ],
)
def test_a_mistake_is_one_line(command, table, monkeypatch, arguments, message):
    monkeypatch.chdir(table.parent)
    table.with_name("scored.jsonl").write_text('{"text": "a", "score": 1}')
    records, err = command(*arguments.split(), status=2)
    assert message in err and not records


def test_parquet_without_its_extra_gives_the_pip_line(command, table, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    _, err = command("embed", "M", table, "-o", table.with_suffix(".parquet"), status=2)
    assert "pip install 'jaxops[cli]'" in err


def test_help_and_describe_need_no_model_library():
    program = """import sys; sys.modules['flax'] = None
from jaxops.cli import main
main(['describe']); main(['embed', 'M', '--text', 'a']); main(['embed', '--help'])"""
    run = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert "kernels:" in run.stdout and "--skip-bad" in run.stdout
    assert "pip install 'jaxops[models]'" in run.stderr.splitlines()[-1]


def test_memory_does_not_grow_with_the_input(command, tmp_path, monkeypatch):
    monkeypatch.setattr(_running, "_CHUNK_RECORDS", 200)
    # Tracing the memory of loading and compiling would take minutes.
    embedder = jaxops.text.Embedder(checkpoint(), devices=jax.devices()[:1])
    embedder.warmup()
    monkeypatch.setattr(jaxops.text, "Embedder", lambda *_, **__: embedder)

    def peak(count):
        (tmp_path / "in.txt").write_text(f"red{' ' * 2000}cat\n" * count)
        tracemalloc.start()
        try:
            command("embed", checkpoint(), tmp_path / "in.txt", "-o", tmp_path / "out.npy")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(400) * 1.3 > peak(4000)


def test_a_killed_run_leaves_the_earlier_output_and_its_compiled_programs(tmp_path):
    output, cache = tmp_path / "out" / "vectors.jsonl", tmp_path / "cache"
    output.parent.mkdir()
    output.write_text("earlier")
    environment = {name: x for name, x in os.environ.items() if "CACHE_DIR" not in name}
    with subprocess.Popen(
        [*COMMAND, "embed", checkpoint(), "-o", output],
        stdin=subprocess.PIPE,
        env=environment | {"XDG_CACHE_HOME": str(cache)},
    ) as process:
        # A pipe holds far less than the chunks after the first, which has then been written.
        process.stdin.write(f"red{' ' * 100}\n".encode() * 3 * _running._CHUNK_RECORDS)
        process.stdin.flush()
        process.kill()
    assert list(output.parent.iterdir()) == [output]
    assert output.read_text() == "earlier"
    assert any((cache / "jaxops" / "programs").iterdir())
