"""`jaxops embed` with sparse and multi-vector embedders, against sentence-transformers."""

import functools
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import text_oracles
from retrieval_checkpoints import DOCUMENT_LENGTH, QUERY_LENGTH, splade, stanford
from text_checkpoints import AWKWARD, LONG, checkpoint

from jaxops.cli import arguments
from jaxops.cli.commands import embed
from jaxops.cli.jobs import running
from jaxops.cli.records import chunk

TEXTS = [*AWKWARD[:4], LONG]
KINDS = {splade: "SparseEncoder", stanford: "MultiVectorEncoder"}
_loaded = {}


@pytest.fixture(autouse=True)
def small_chunks_and_one_load(monkeypatch):
    def load(name, options):
        if options.model not in _loaded:
            _loaded[options.model] = arguments.load(name, options)
        return _loaded[options.model]

    monkeypatch.setattr(running, "load", load)
    monkeypatch.setattr(chunk, "CHUNK_RECORDS", 5)
    monkeypatch.setattr(embed, "_MOST_TOKEN_VECTORS", 2 * DOCUMENT_LENGTH)


@functools.cache
def oracle(folder):
    return text_oracles.sentence_model(folder(), KINDS[folder])


def assert_same(records, expected):
    for record, theirs in zip(records, expected, strict=True):
        if isinstance(ours := record["embedding"], dict):
            ours = np.bincount(ours["indices"], ours["values"], len(theirs))
        np.testing.assert_allclose(ours, theirs.to_dense(), 0, 1e-4)


def read(file):
    if file.suffix == ".parquet":
        return pq.read_table(file).to_pylist()
    return list(map(json.loads, file.read_bytes().splitlines()))


@pytest.mark.parametrize("folder", KINDS)
@pytest.mark.parametrize(
    ("given", "written"), [("jsonl", "parquet"), ("parquet", "jsonl"), ("csv", "parquet")]
)
def test_each_format_with_a_bad_record(command, tmp_path, folder, given, written):
    source, output = tmp_path / f"in.{given}", tmp_path / f"out.{written}"
    records = [{"id": str(i), "text": x} for i, x in enumerate([*TEXTS[:3], None, *TEXTS[3:]])]
    if given == "parquet":
        pq.write_table(pa.Table.from_pylist(records), source)
    else:
        rows = ["id,text", *(f'{x["id"]},"{x["text"]}"' for x in records)]
        lines = rows if given == "csv" else [json.dumps(x) for x in records]
        lines[-3] = "1,2,3,4"
        source.write_text("\n".join(lines), encoding="utf-8")
    assert "1 bad record" in command("embed", folder(), source, "-o", output, "--skip-bad")[1]
    found = read(output)
    assert found.pop(3)["embedding"] is None
    assert [(x["id"], x["text"]) for x in found] == list(zip("01245", TEXTS, strict=True))
    assert_same(found, oracle(folder).encode_document(TEXTS))


@pytest.mark.parametrize("folder", KINDS)
def test_a_stopped_job_goes_on(command, tmp_path, monkeypatch, folder):
    source, output, add = tmp_path / "in.txt", tmp_path / "out.parquet", running.Parquet.add
    source.write_text("\n".join(TEXTS * 2), encoding="utf-8")

    def interrupt(writer, chunk, encoded):
        if 5 in chunk.numbers:
            raise KeyboardInterrupt
        add(writer, chunk, encoded)

    with monkeypatch.context() as patch:
        patch.setattr(running.Parquet, "add", interrupt)
        command("embed", folder(), source, "-o", output, status=130)
    assert "after the 5 records" in command("embed", folder(), source, "-o", output)[1]
    assert_same(read(output), oracle(folder).encode_document(TEXTS * 2))


def test_each_kinds_own_options(command):
    found, _ = command("embed", splade(), "--text", LONG, "--max-active-dims", 3)
    assert_same(found, oracle(splade).encode([LONG], max_active_dims=3))
    flags = "--prompt-name", "query", "--truncate-dim", 3
    found, notices = command("embed", stanford(), *flags, stdin=LONG)
    assert_same(found, oracle(stanford).encode_query([LONG], truncate_dim=3))
    assert f"which is {QUERY_LENGTH} tokens" in notices


@pytest.mark.parametrize("folder", KINDS)
def test_what_does_not_suit_the_model_is_refused(command, tmp_path, folder):
    start = "embed", folder(), "--text", "a"
    assert "Write .parquet or .jsonl" in command(*start, "-o", tmp_path / "a.npy", status=2)[1]
    assert not list(tmp_path.iterdir())
    flags = ["--normalize"] if folder is splade else ["--max-active-dims", 3]
    assert f"{flags[0]} is not for" in command(*start, *flags, status=2)[1]
    assert "files decide" in command(*start, "--pooling", "mean", status=2)[1]


def test_a_bare_masked_lm_is_never_silently_dense(command, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "load", arguments.load)
    plain = shutil.copytree(checkpoint("ForMaskedLM"), tmp_path / "bert")
    mean = text_oracles.sentence_model(plain).encode(["red"], convert_to_tensor=True)
    found, notices = command("embed", plain, "--text", "red")
    assert "pass --pooling splade" in notices
    assert_same(found, mean)

    start = "embed", (named := plain.rename(tmp_path / "Splade_v1")), "--text", "red"
    assert "Pass --pooling splade" in command(*start, status=2)[1]
    found, notices = command(*start, "--pooling", "mean")
    assert_same(found, mean)
    assert not notices
    expected = text_oracles.sentence_model(named, "SparseEncoder").encode(["red"])
    assert_same(command(*start, "--pooling", "splade")[0], expected)
