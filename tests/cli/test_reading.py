"""A file as people save it gives the clean one's records, or a message that names the cause."""

import pytest

from jaxops.cli import read_records
from jaxops.cli._record import LONGEST_RECORD

CLEAN = [{"id": "007", "text": "Zoë's cat, red"}, {"id": "1e3", "text": 'a "b"\nc; d'}]
ROWS = 'id,text\n007,"Zoë\'s cat, red"\n1e3,"a ""b""\nc; d"\n'
LINES = '{"id": "007", "text": "Zoë\'s cat, red"}\n{"id": "1e3", "text": "a \\"b\\"\\nc; d"}\n'


def texts_in(file, contents, column=None):
    file.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return [record.text(column) for record in read_records(file, [column])]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("clean.csv", ROWS),
        ("semicolons.csv", 'id;text\n007;Zoë\'s cat, red\n1e3;"a ""b""\nc; d"'),
        ("excel.CSV", '\ufeffid,text\r\n007,"Zoë\'s cat, red"\r\n1e3,"a ""b""\nc; d"\r\n'),
        ("empty rows.csv", "\n" + ROWS.replace("\n007", "\n\n,\n007") + ",\n\n"),
        ("title.csv", "Reviews, as of May\n\n" + ROWS),
        ("close title.csv", "Reviews, as of May\n" + ROWS),
        ("padded title.csv", "Reviews,\n,\n" + ROWS),
        ("tabs.tsv", 'id\ttext\n007\tZoë\'s cat, red\n1e3\t"a ""b""\nc; d"\n'),
        ("commas.tsv", ROWS),
        ("spaces.csv", ROWS.replace(",t", ", t").replace(',"', ', "')),
        ("clean.jsonl", LINES),
        ("joined.jsonl", "\ufeff" + LINES.replace("}\n", "} \r\n\t\r\n\ufeff")),
    ],
)
def test_untidy_files_give_the_same_records(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents.encode())
    assert [record.fields for record in read_records(tmp_path / name, [None])] == CLEAN


@pytest.mark.parametrize(
    ("name", "contents", "column"),
    [
        ("lines.txt", "\ufeffa\r\n\r\nb\u2028c", None),
        ("only.csv", "review\na\nb\u2028c\n", None),
        ("case.csv", "id, TEXT\n1,a\n2,b\u2028c\n", None),
        ("named.jsonl", '{"Body": "a", "text": 1}\n{"body": "b\u2028c"}', "BODY"),
    ],
)
def test_the_column_is_found(tmp_path, name, contents, column):
    assert texts_in(tmp_path / name, contents, column) == ["a", "b\u2028c"]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "id,body\n1,a\n", r"no column .text. among \['id', 'body'\]"),
        ("a.csv", "id,kind\n1,text\n2,image\n", r"no column .text. among \['id', 'kind'\]"),
        ("a.csv", "word\napple\nText\nzebra\n", "If line 3 is the header"),
        ("a.csv", "Title\nid; body\n1; a\n", r"no column .text. among \['id', ' body'\]"),
        ("a.csv", 'text\na\n""\nb\n', 'line 3: "text" must be some text'),
        ("a.csv", "text\na\nb, c\n", "line 3: it has 2 fields.*Put quotes"),
        ("a.csv", 'id,text\n1,"a\nb"\n2\n', "line 4: it has 1 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is out of place"),
        ("a.csv", "id,text\n1,\n", 'line 2: "text" must be some text'),
        ("a.csv", "text,text\na,b\n", r"the header has \['text'\] more than once"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2: it is not UTF-8"),
        ("a.csv", ROWS.encode("utf-16"), "line 1: it is not UTF-8"),
        ("a.txt", "a\n".encode("utf-16"), "line 1: it is not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', "line 3: .* is not JSON"),
        ("a.jsonl", '["a"]', "line 1: it is not a JSON object"),
        ("a.jsonl", '{"text": null}', 'line 1: "text" must be some text, but is None'),
        ("a.parquet", "PAR1", "cannot be read as Parquet"),
        ("a.xlsx", "", "must end in .txt"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, name, contents, message):
    with pytest.raises(ValueError, match=message):
        texts_in(tmp_path / name, contents)


@pytest.mark.parametrize(
    ("name", "header", "texts"),
    [
        ("a.csv", "review", ["Good; really good", "bad"]),
        ("a.tsv", "review", ["Good, really good", "bad"]),
        ("a.tsv", "text", ['"Great" film', "ok"]),
        ("a.tsv", "id\ttext", ['"Great film, he said', "ok", 'a screen of 15"', '"So" so', '"Oh']),
    ],
)
def test_punctuation_that_was_saved_without_quoting_is_text(tmp_path, name, header, texts):
    start = "1\t" * header.count("\t")
    assert texts_in(tmp_path / name, "\n".join([header, *(start + x for x in texts)])) == texts


def test_a_quote_that_spoils_one_line_spares_the_next(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,"a" b\n2,c\n')
    bad, good = read_records(tmp_path / "a.csv", [None])
    assert "a quote is out of place" in bad.problem
    assert good.text(None) == "c" and good.place.endswith("line 3")


def test_the_limit_on_a_record(tmp_path):
    assert texts_in(tmp_path / "a.txt", "a" * LONGEST_RECORD) == ["a" * LONGEST_RECORD]
    with pytest.raises(ValueError, match="line 2: a record may have at most 16,777,216"):
        texts_in(tmp_path / "a.txt", "b\n" + "a" * (LONGEST_RECORD + 1))
