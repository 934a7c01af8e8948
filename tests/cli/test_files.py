"""Every record reaches the output with its own fields unchanged, or the command says why not."""

import base64
import datetime
import decimal
import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from stand_in import NOT_FINITE, vector

pytestmark = pytest.mark.usefixtures("task")


def save(name, contents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, pa.Table):
        pq.write_table(contents, name, row_group_size=4)
    elif isinstance(contents, list):
        Path(name).write_text("".join(f"{json.dumps(record)}\n" for record in contents))
    else:
        Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return name


def test_several_inputs_and_a_folder_are_read_in_order(command):
    save("data/b.jsonl.gz", gzip.compress(b'{"text": "b", "n": 1}'))
    save("data/a.parquet", pa.table({"text": ["a"], "n": pa.array([2], "int8")}))
    save("data/c/0.tsv", "text\tnote\nc\t007\n")
    for name in "_SUCCESS", ".a.parquet.crc", "README.md":
        save(f"data/{name}", "no records")
    command("embed", "M", save("z.txt", "z"), "data", "-o", "out.parquet")
    assert pq.read_table("out.parquet").to_pydict() == {
        "text": list("zabc"),
        "n": [None, 2, 1, None],
        "note": [None, None, None, "007"],
        "embedding": list(map(vector, "zabc")),
    }
    assert "input folder" in command("embed", "M", "data", "-o", "data/a.parquet", status=2)[1]
    save("data/d.jsonl.zst", "")
    assert "d.jsonl.zst must end in" in command("embed", "M", "data", status=2)[1]


def test_a_folder_loses_no_shard(command):
    save("data/a.parquet", pa.table({"text": ["a"]}))
    save("data/license.jsonl", [{"text": "c"}])
    save("data/part-0", [{"text": "d"}])
    save("elsewhere/0.jsonl", [{"text": "b"}])
    Path("data/b").symlink_to("../elsewhere")
    records, _ = command("embed", "M", "data", "--format", "jsonl")
    assert [record["text"] for record in records] == list("abcd")


def test_columns_in_the_names_of_folders_are_kept(command):
    pq.write_to_dataset(pa.table({"body": ["a", "b"], "by": [None, "x/y"]}), "data", ["by"])
    save("data/by=y/n=1/a=b.jsonl", [{"body": "c"}])
    save("data/by=z/0.csv", "body\nd\n")
    command("embed", "M", "data", "--column", "body", "-o", "out.parquet")
    written = pq.read_table("out.parquet").drop_columns("embedding").to_pydict()
    assert written == {
        "body": [*"abcd"],
        "by": [None, "x/y", "y", "z"],
        "n": [None, None, "1", None],
    }
    records, _ = command("embed", "M", "data/by=y")
    assert records == [{"body": "c", "n": "1", "embedding": vector("c")}]


@pytest.mark.parametrize("values", [([decimal.Decimal("0.1")], [0.5]), ([["a"]], [[b"\xff"]])])
def test_shards_whose_types_would_change_a_value_are_refused(command, values):
    for index, x in enumerate(values):
        save(f"data/{index}.parquet", pa.table({"text": ["a"], "x": x}))
    assert '"x" has' in command("embed", "M", "data", "-o", "out.parquet", status=2)[1]


def test_a_damaged_shard_is_named(command):
    whole = Path(save("a.parquet", pa.table({"text": ["a"]}))).read_bytes()
    save("a.parquet", whole[:4] + b"\xff" * 8 + whole[12:])
    assert "a.parquet cannot be read" in command("embed", "M", "a.parquet", status=2)[1]


def test_a_column_may_be_spelled_in_any_case(command):
    records, _ = command("embed", "M", save("a.jsonl", [{"Text": "a"}, {"TEXT": "b"}]))
    assert [record["embedding"] for record in records] == [vector("a"), vector("b")]


def test_the_only_column_is_so_for_the_whole_input(command):
    only, both = [{"id": "r"}] * 4, [{"id": "r", "text": "a"}] * 4
    _, err = command("embed", "M", save("a.jsonl", only + both), "--skip-bad", status=2)
    assert 'after records with only "id"' in err
    records, _ = command("embed", "M", save("a.jsonl", both), save("b.jsonl", only), "--skip-bad")
    assert [record["embedding"] for record in records] == [vector("a")] * 4 + [None] * 4


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.jsonl", [{"id": 1, "body": "a"}] * 4),
        ("a.parquet", pa.table({"id": [1], "body": ["a"]})),
        ("a.jsonl", '{\n"text": "a"\n}'),
        ("a.txt", "a\nb\n".encode("utf-16")),
    ],
)
def test_a_wrong_reading_is_not_skipped_as_bad_records(command, name, contents):
    command("embed", "M", save(name, contents), "--skip-bad", "-o", "out.npy", status=2)


@pytest.mark.parametrize(
    ("format", "contents"),
    [
        ("jsonl", '{"id": "1", "text": "\\"a\\""}\n{"id": "2", "text": "b \\"c\\""}'),
        ("csv", 'id,text\n1,"""a"""\n2,"b ""c"""\n'),
        ("tsv", 'id\ttext\n1\t"a"\n2\tb "c"\n'),
    ],
)
def test_standard_input_has_a_format(command, format, contents):
    records, _ = command("embed", "M", "--format", format, stdin=contents)
    assert [(x["id"], x["text"]) for x in records] == [("1", '"a"'), ("2", 'b "c"')]
    assert f"Pass --format {format}" in command("embed", "M", stdin=contents, status=2)[1]
    assert "--format" in command("embed", "M", "--column", "text", stdin=contents, status=2)[1]
    records, _ = command("embed", "M", "--format", "txt", stdin=contents)
    assert [record["text"] for record in records] == contents.splitlines()


@pytest.mark.parametrize("arguments", [["a.txt"], ["a.csv", "--no-header"]])
@pytest.mark.parametrize("blanks", [1, 2, 7])
def test_a_row_of_npy_is_its_line(command, arguments, blanks):
    save(arguments[0], "a\n" + " \n" * blanks + "c\n\n\n\n\n")
    assert "line 2: it is blank" in command("embed", "M", *arguments, "-o", "a.npy", status=2)[1]
    command("embed", "M", *arguments, "-o", "a.npy", "--skip-bad")
    expected = [vector("a"), *[[np.nan] * 2] * blanks, vector("c")]
    np.testing.assert_array_equal(np.load("a.npy"), expected)
    assert len(command("embed", "M", *arguments)[0]) == 2


def test_an_unparsed_record_keeps_its_line_and_contents(command):
    lines = [b'{"text": "a"}', b"", b'{"id": 7, "text": "caf\xe9"}', b'{"te', b'{"text": "b"}']
    save("a.jsonl", b"\n".join(lines))
    command("embed", "M", "a.jsonl", "-o", "a.parquet", "--skip-bad")
    _, err = command("embed", "M", "a.jsonl", "-o", "a.jsonl", "--skip-bad")
    assert "2 bad records" in err and "line 3: it is not UTF-8" in err and "line 4" in err
    expected = [
        {"text": "a", "embedding": vector("a")},
        {"bad_line": 3, "bad_record": r'{"id": 7, "text": "caf\xe9"}', "embedding": None},
        {"bad_line": 4, "bad_record": '{"te', "embedding": None},
        {"text": "b", "embedding": vector("b")},
    ]
    assert list(map(json.loads, Path("a.jsonl").read_text().splitlines())) == expected
    nulls = dict.fromkeys(("text", "bad_line", "bad_record"))
    assert pq.read_table("a.parquet").to_pylist() == [nulls | record for record in expected]


def test_a_ragged_row_of_a_pipe_keeps_all_its_cells(command):
    rows = "id,text\n" + "1,a\n" * 4 + "2,b,c\n"
    command("embed", "M", "--format", "csv", "--skip-bad", "-o", "a.parquet", stdin=rows)
    assert pq.read_table("a.parquet")["bad_record"].to_pylist() == [None] * 4 + ["2,b,c"]


def test_a_result_that_is_not_finite_is_a_bad_record(command):
    save("a.jsonl", [{"text": text} for text in ("a", None, NOT_FINITE, "bc")])
    records, err = command("classify", "M", "a.jsonl", "--skip-bad")
    assert [x["scores"] and x["scores"]["no"] for x in records] == [1, None, None, 2]
    assert "2 bad records" in err and "line 3: its result is not finite" in err


def test_a_result_never_takes_a_fields_name(command):
    given = [{"text": "a"}] * 3 + [{"text": "b", "label": "mine"}]
    records, err = command("classify", "M", save("a.jsonl", given))
    added = {"predicted_label": "no", "scores": {"no": 1, "yes": 0.5}}
    assert records == [record | added for record in given] and '"predicted_label"' in err
    again, _ = command("classify", "M", save("a.jsonl", records))
    assert again[3].keys() - records[3].keys() == {"predicted_predicted_label", "predicted_scores"}
    piped = "\n".join(map(json.dumps, given))
    assert '"label"' in command("classify", "M", "--format", "jsonl", stdin=piped, status=2)[1]


def test_parquet_to_parquet_keeps_every_type(command):
    sizes = pa.DictionaryArray.from_arrays(
        [2, 0, None, 1, 2] * 2, ["S", "M", "L", "XL"], ordered=True
    )
    columns = {
        "text": pa.array("abcdefghij", pa.large_string()),
        "size": sizes,
        "ns": pa.array(range(10), pa.timestamp("ns", "Europe/Paris")),
        "far": pa.array([4_000_000] * 10, pa.date32()),
        "id": [2**60 + 1, None] * 5,
        "nested": pa.array([[("k", [1])]] * 10, pa.map_(pa.string(), pa.list_(pa.duration("ns")))),
        "image": [b"\xff\0"] * 10,
    }
    pq.write_table(pa.table(columns, metadata={"unit": "kg"}), "a.parquet")
    command("embed", "M", "a.parquet", "-o", "b.parquet")
    given, written = pq.read_table("a.parquet"), pq.read_table("b.parquet")
    assert written.drop_columns("embedding") == given
    assert written.schema.metadata[b"unit"] == b"kg"
    assert all(x.dictionary.to_pylist() == ["S", "M", "L", "XL"] for x in written["size"].chunks)


@pytest.mark.parametrize(("unit", "value"), [("us", 253_402_214_400_000_001), ("ns", 1)])
def test_sparks_timestamps_do_not_wrap_around(command, unit, value):
    given = pa.table({"text": ["a"], "at": pa.array([value], pa.timestamp(unit))})
    pq.write_table(given, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    command("embed", "M", "a.parquet", "-o", "b.parquet")
    assert pq.read_table("b.parquet")["at"] == given["at"]


def test_parquet_to_json_keeps_every_value_or_refuses(command):
    time = pa.timestamp("ns", "UTC")
    given = {
        "text": ["a"],
        "times": pa.array([{"at": [1]}], pa.struct({"at": pa.list_(time)})),
        "by_name": pa.array([[("k", 1)]], pa.map_(pa.string(), time)),
        "far": pa.array([(datetime.date.max - datetime.date(1970, 1, 1)).days + 1], pa.date32()),
        "id": [2**60 + 1],
        "price": [decimal.Decimal("1.10")],
        "zero": pa.array([0], pa.decimal128(20, 8)),
        "image": [b"\xff"],
        "missing": [np.nan],
    }
    (record,), _ = command("embed", "M", save("a.parquet", pa.table(given)))
    assert record == {
        "text": "a",
        "times": {"at": ["1970-01-01 00:00:00.000000001Z"]},
        "by_name": [["k", "1970-01-01 00:00:00.000000001Z"]],
        "far": "10000-01-01",
        "id": 2**60 + 1,
        "price": "1.10",
        "zero": "0.00000000",
        "image": base64.b64encode(b"\xff").decode(),
        "missing": None,
        "embedding": vector("a"),
    }
    for infinity in [np.inf], pa.array([[2**31 - 1]], pa.list_(pa.date32())):
        save("a.parquet", pa.table({"text": ["a"], "x": infinity}))
        assert "Write .parquet instead" in command("embed", "M", "a.parquet", status=2)[1]


@pytest.mark.parametrize(
    "values",
    [
        ["0.5", "true"],
        ["[0.5, true]"],
        ["0.5", "0.5", "0.5", "true"],
        ["1", '"1"'],
        ["0.5", "0.5", "0.5", str(2**60 + 1)],
        ["-1", str(2**63)],
        [str(2**64)],
        ["0.1234567890123456789012"],
        ["1e999"],
        ["1e" + "9" * 30],
        ["{}"],
        ['{"a": 1, "a": 2}'],
    ],
)
def test_json_that_parquet_would_change_is_refused(command, values):
    save("a.jsonl", "".join(f'{{"text": "a", "x": {value}}}\n' for value in values))
    _, err = command("embed", "M", "a.jsonl", "-o", "a.parquet", status=2)
    assert "Write .jsonl instead" in err


def test_half_an_emoji_is_refused_before_any_work(command, task):
    save("a.jsonl", [{"text": "a"}] * 3 + [{"text": "\ud83d"}])
    assert "line 4" in command("embed", "M", "a.jsonl", "-o", "a.parquet", status=2)[1]
    assert not task.seen


def test_json_to_parquet_has_the_fields_of_every_record(command):
    first = {"text": "a", "id": 2**60 + 1, "x": 1, "in": {"a": []}, "hash": 2**64 - 1}
    last = {
        "text": "b",
        "id": None,
        "x": 0.1,
        "in": {"b": True, "a": ["c"]},
        "late": "d",
        "hash": 1,
    }
    command("embed", "M", save("a.jsonl", [first] * 3 + [last]), "-o", "a.parquet")
    *_, a, b = pq.read_table("a.parquet").drop_columns("embedding").to_pylist()
    assert a == first | {"in": {"a": [], "b": None}, "late": None} and b == last


@pytest.mark.parametrize(
    ("name", "contents", "names"),
    [
        ("a.txt", "", []),
        ("a.csv", "id,text\n", ["id", "text"]),
        ("a.parquet", pa.table({"text": pa.array([], pa.string())}), ["text"]),
    ],
)
def test_no_records_give_an_empty_file(command, name, contents, names):
    for output in "out.npy", "out.parquet", "out.jsonl":
        command("embed", "M", save(name, contents), "-o", output)
    assert np.load("out.npy").shape == (0, 2) and not Path("out.jsonl").read_bytes()
    assert pq.read_schema("out.parquet").names == [*names, "embedding"]
