"""The `jaxops` command gives what the oracles give, and its output is whole or absent."""

import json
import os
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import text_oracles
from published_layouts import causal_reranker
from text_checkpoints import AWKWARD, LONG, NLI, checkpoint, classifier, reader, tagger
from text_oracles import assert_same_scores, assert_same_spans

from jaxops.cli.records import chunk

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
    monkeypatch.setattr(chunk, "CHUNK_RECORDS", 2)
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


def test_vectors_are_shortened_and_then_normalised(command, table):
    output = table.with_suffix(".npy")
    command("embed", checkpoint(), table, "-o", output, "--truncate-dim", 5, "--normalize")
    expected = text_oracles.embeddings(checkpoint(), TEXTS)[:, :5]
    expected = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(np.load(output), expected, 0, 1e-4)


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


def test_rerank_with_a_causal_lm_and_an_instruction(command, table):
    records, _ = command("rerank", causal_reranker(), table, "--query", "a", "--prompt", "York")
    oracle = text_oracles.sentence_model(causal_reranker(), "CrossEncoder")
    expected = oracle.predict([("a", text) for text in TEXTS], prompt="York")
    np.testing.assert_allclose(column(records, "score"), expected, 0, 1e-4)


def test_tag_from_standard_input_and_answer_from_arguments(command):
    (record,), _ = command("tag", tagger(), stdin=TEXTS[1])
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
        ("embed M texts.csv --truncate-dim 0", "must be a positive"),
        ("embed M texts.csv --encoding hex", "must name an encoding"),
        ("embed M --text a --column text", "--column needs a file with columns"),
        ("embed M --text a --no-header", "--no-header is for CSV"),
        ("embed M --ray texts.csv -o out", "--ray needs INPUT"),
        ("embed ./missing texts.csv", "missing"),
    ],
)
def test_a_mistake_is_one_line(command, table, monkeypatch, arguments, message):
    monkeypatch.chdir(table.parent)
    records, err = command(*arguments.split(), status=2)
    assert message in err and not records


def test_a_missing_extra_gives_the_pip_line(command, table, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.data", None)
    monkeypatch.setitem(sys.modules, "ray", None)
    _, err = command("embed", "M", table, "-o", table.with_name("out"), "--ray", status=2)
    assert "pip install 'jaxops[ray]'" in err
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


def test_compiled_programs_are_kept(tmp_path):
    environment = {name: x for name, x in os.environ.items() if "CACHE_DIR" not in name}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    subprocess.run([*COMMAND, "embed", checkpoint(), "--text", "a"], env=environment, check=True)
    assert any((tmp_path / "jaxops" / "programs").glob("*-cache"))
