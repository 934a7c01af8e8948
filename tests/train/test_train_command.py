"""`jaxops train` reads its columns, names bad records, and writes over nothing."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest
from text_checkpoints import checkpoint
from training_data import COLOURS, TEXTS

from jaxops import train
from jaxops.cli import main
from jaxops.cli.commands import train as command
from jaxops.text import Classifier


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    # That would change JAX's settings for the tests that follow.
    monkeypatch.setattr(command, "keep_compiled_programs", lambda: None)


def written(contents):
    """A string is CSV, and a list is JSON Lines."""
    is_table = isinstance(contents, str)
    file = Path("a.csv" if is_table else "a.jsonl")
    file.write_text(contents if is_table else "\n".join(map(json.dumps, contents)))
    return str(file)


def test_from_two_files_to_a_folder(capsys):
    lines = [f"{text},{colour}" for text, colour in zip(TEXTS, COLOURS, strict=True)]
    table = written("\n".join(["Text,label", *lines[::2]]))
    records = written([{"text": text, "label": "blue"} for text in TEXTS[1::2]])
    options = ["--epochs", "8", "--batch-size", "8", "--learning-rate", "0.005"]
    options += ["--checkpoints", "tuned/state", "-o", "tuned"]
    assert main(["train", "classifier", str(checkpoint()), table, *options, records]) == 0
    assert re.search(r"accuracy: \S+ before, 1.0000 after", capsys.readouterr().out)
    assert next(iter(Classifier("tuned")("blue wet wet wet"))) == "blue"


@pytest.mark.parametrize(
    ("arguments", "contents", "columns", "keywords"),
    [
        ("classifier", "text,label\na, 007\nb,2", [["a", "b"], ["007", "2"]], {}),
        ("classifier", "text,label\na,0.5\nb,2", [["a", "b"], [0.5, 2.0]], {}),
        ("classifier", "text,label\na,1.1\nb,x", [["a", "b"], ["1.1", "x"]], {}),
        ("classifier", "text,label\na,True\nb,NA", [["a", "b"], ["True", "NA"]], {}),
        ("classifier --no-regression", "text,label\na,1.0\nb,3+", [["a", "b"], ["1.0", "3+"]], {}),
        ("classifier --regression", "text,label\na,1\nb,2", [["a", "b"], [1.0, 2.0]], {}),
        ("classifier --no-regression", "text,label\na,1.10", [["a"], ["1.10"]], {}),
        ("classifier", [{"text": "a", "label": 1.0}], [["a"], [1.0]], {}),
        ("classifier", [{"text": "a", "label": "1.5"}], [["a"], ["1.5"]], {}),
        ("classifier", [{"text": "a", "label": ["x"]}], [["a"], [["x"]]], {}),
        (
            "classifier --no-header --column 3 --column 1 --label-column 2 --lora-rank 4 --seed 0",
            "a,x,b",
            [[("b", "a")], ["x"]],
            {"lora": 4, "seed": 0},
        ),
        ("embedder", "anchor,positive\na,b", [["a"], ["b"], [[]]], {}),
        ("classifier --lora-rank 4 --lora", "text,label\na,x", [["a"], ["x"]], {"lora": 4}),
        (
            "embedder --dimensions 8,4 --lora",
            "anchor,positive,negative_1,negative_2\na,b,c,d",
            [["a"], ["b"], [["c", "d"]]],
            {"dimensions": [8, 4], "lora": True},
        ),
        (
            "embedder --column q --column p --column n",
            [{"q": "a", "p": "b", "n": ["c", "d"], "negative": "e"}],
            [["a"], ["b"], [["c", "d"]]],
            {},
        ),
        (
            "reranker",
            "query,document,score\na,b,1\na,c,.5",
            [[("a", "b"), ("a", "c")], [1, 0.5]],
            {},
        ),
        ("tagger", [{"tokens": ["a"], "labels": ["O"]}], [[["a"]], [["O"]]], {}),
    ],
)
def test_what_the_function_is_given(arguments, contents, columns, keywords):
    task, *flags = arguments.split()
    with mock.patch.object(train, task) as function:
        assert main(["train", task, "model", written(contents), "-o", "tuned", *flags]) == 0
    # By their text, since 1 equals 1.0.
    assert repr(function.call_args.args) == repr(("model", *columns))
    assert function.call_args.kwargs == {"lora": False} | keywords


CLASSES = {"names": ["O", "B-LOC"], "_type": "ClassLabel"}


@pytest.mark.parametrize(
    ("arguments", "feature", "labels", "expected"),
    [
        ("classifier", CLASSES, [1, 0, -1], ["B-LOC", "O", None]),
        ("classifier --regression", CLASSES, [1, 0], [1.0, 0.0]),
        ("classifier", {"dtype": "int64", "_type": "Value"}, [1, 0], [1, 0]),
        ("classifier", [CLASSES], [[1], []], [["B-LOC"], []]),
        ("tagger", {"feature": CLASSES, "_type": "List"}, [[0, 1]], [["O", "B-LOC"]]),
    ],
)
def test_classes_get_the_names_that_parquet_has_for_them(arguments, feature, labels, expected):
    arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    metadata = {"huggingface": json.dumps({"info": {"features": {"Tag": feature}}})}
    table = arrow.table({"x": ["a"] * len(labels), "Tag": labels}, metadata=metadata)
    parquet.write_table(table, "a.parquet")
    task, *flags = f"{arguments} --column x --label-column tag -o tuned".split()
    with mock.patch.object(train, task) as function:
        assert main(["train", task, "model", "a.parquet", *flags]) == 0
    assert repr(function.call_args.args[2]) == repr(expected)


@pytest.mark.parametrize(
    ("arguments", "contents", "message"),
    [
        ("classifier", 'text,label\n"a\na",x\nb,', "a.csv, line 4: the label is missing"),
        ("classifier", "text,label\na,0.5\nb,", "a.csv, line 3: the label is missing"),
        ("classifier", "text,label\na,0\nb,1\nc,NaN", "a.csv, line 4: the label is missing"),
        ("classifier", "text,label\na,x\nb,y\nc,#N/A", "line 4: the label is missing"),
        ("classifier", "text,label\na,0.5\nb,0.7\nc,NA", "line 4: most labels look like numbers"),
        ("classifier", "text,label\na,0\nb,1\nc,null", "line 4: most labels look like numbers"),
        ("classifier", "text;label\na;1\nb;0,5", "line 3: most labels look like numbers"),
        ("classifier", "text,label\na,5%\nb,7%", "line 2: most labels look like numbers"),
        ("classifier", "text,label\na,1.0\nb,0.0", "line 2: whole numbers written like 1.0"),
        (
            "classifier --no-regression",
            [{"text": "a", "label": x} for x in (1.0, 0.0, float("nan"))],
            "line 3: the label is missing",
        ),
        ("embedder", "anchor,positive,negatives\na,b,\"['c', 'd']\"", "line 2: a cell cannot hold"),
        ("classifier", "text,label\na,x\n,y", 'a.csv, line 3: "text" must be some text'),
        ("classifier", "text,label\na,x\nb,y,z", "a.csv, line 3: "),
        ("classifier", "text,label\na,\"['x', 'y']\"", "a.csv, line 2: a cell cannot hold a list"),
        ("classifier", [{"text": "a", "label": 1}, {"text": "b"}], 'line 2: no column "label"'),
        ("classifier", "text,mood\na,x\nb,y", "'mood']. Use --label-column"),
        ("classifier", "review,label\na,x\nb,y", "'label']. Use --column"),
        ("classifier", "text,label\na,x\nb,x", "Every example has the label 'x'"),
        ("classifier", [], "no examples"),
        ("classifier --dimensions 8", [], "--dimensions does not apply"),
        ("embedder", "anchor,positive,negative\na,b,c\nd,e,", 'line 3: "negative" must be some'),
        ("reranker", "query,document,score\na,b,1\na,c,3", "line 3: the score must be a number"),
        ("reranker --column a", [], "--column stands for query and document"),
        ("tagger", [{"tokens": ["a"], "labels": []}], "a.jsonl, line 1: it has 1 words, but 0"),
    ],
)
def test_a_bad_record_is_named(capsys, arguments, contents, message):
    task, *flags = arguments.split()
    assert main(["train", task, "./never loaded", written(contents), "-o", "tuned", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not Path("tuned").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o .", "exists already"),
        ("-o a.csv", "exists already"),
        ("-o a.csv/tuned", "Cannot write in"),
        ("-o tuned --checkpoints ./tuned", "different folders"),
    ],
)
def test_the_output_is_checked_before_any_work(capsys, flags, message):
    assert main(["train", "tagger", "./never loaded", written("unread"), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_folder_that_is_filled_during_the_run_is_kept_and_so_is_the_model():
    def function(*_, **__):
        Path("tuned").mkdir()
        Path("tuned/config.json").write_text("another's")
        return mock.Mock(save=lambda folder: (folder / "config.json").write_text("ours"))

    with mock.patch.object(train, "classifier", function):
        assert main(["train", "classifier", "m", written("text,label\na,x"), "-o", "tuned"]) == 0
    assert Path("tuned/config.json").read_text() == "another's"
    assert [file.read_text() for file in Path().glob("tuned-*/config.json")] == ["ours"]
