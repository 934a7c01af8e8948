"""A file as people save it gives the clean one's records, or a message that names the cause."""

import csv
import gzip
import io
import random

import pytest

from jaxops.cli import read_records
from jaxops.cli.records.chunk import LONGEST_RECORD

CLEAN = [{"id": "007", "text": "Zoë's cat, red"}, {"id": "1e3", "text": 'a "b"\nc; d'}]
ROWS = 'id,text\n007,"Zoë\'s cat, red"\n1e3,"a ""b""\nc; d"\n'
LINES = '{"id": "007", "text": "Zoë\'s cat, red"}\n{"id": "1e3", "text": "a \\"b\\"\\nc; d"}\n'


def texts_in(file, contents, column=None, **options):
    file.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return [record.text(column) for record in read_records(str(file), [column], **options)]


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
        ("details.csv", "Exported by: Bob\nRows: 2\n\n" + ROWS),
        ("far down.csv", "\n" * 30 + ",\n" * 30 + ROWS),
        ("title is the name.csv", "Text,\n,\n" + ROWS),
        ("windows.csv", ROWS.replace("\n", "\r\r\n", 2)),
        ("mac.csv", ROWS.replace("\n", "\r", 2)[:-1]),
        ("separator.csv", "sep=,\n" + ROWS),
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
        ("only.csv", "review\na\nb\u2028c\n", "review"),
        ("only.jsonl", '{"body": "a"}\n{"body": "b\u2028c"}', None),
        ("titled.csv", "Reviews\n\ntext\na\nb\u2028c\n", None),
        ("details.csv", "By,Bob\nRows,2\n\nid,text\n1,a\n2,b\u2028c\n", "text"),
        ("padded.csv", "By,Bob,\n,,\nid,text,n\n1,a,3\n2,b\u2028c,4\n", None),
        ("groups.csv", "Details,,Values\nid,text,n\n1,a,3\n2,b\u2028c,4\n", None),
        ("years.csv", "text,2024\na,1\nb\u2028c,2\n", None),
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
        ("a.csv", "id,kind\n1,text\n2,image\n", r"line 2 may be the header.*\['id', 'kind'\]"),
        ("a.csv", "word\napple\nText\nzebra\n", "line 3 may be the header"),
        ("a.csv", "word\ntext\nzebra\n", "line 2 may be the header"),
        ("a.csv", "one\ntwo\nthree\n", 'line 1 may be .* --column "one".* --no-header'),
        ("a.tsv", "one, two\nthree\n", "--column.* --no-header"),
        ("a.csv", 'id,type,body\n1,image,"see\nthis"\n2,text,hi\n', "line 4 may be the header"),
        ("a.csv", "name,type\n\nann,text\n\nbob,image\n", "line 3 may be the header"),
        ("a.csv", ",type,body\nann,text,hi\n", "line 2 may be the header"),
        ("a.csv", "id,tags\nr1,a|text|b\nr2,c|d|e\n", "line 2 may be the header"),
        ("a.csv", "review\ngood\nText, mostly\n", "line 3 may be the header"),
        ("a.csv", "1,text,hi\n2,image,cat\n", "line 1 may be the header"),
        ("a.csv", "id,text\n1,a\nid,text\n2,b\n", "line 3: it repeats the header"),
        ("a.csv", ",text\n0,a\n,text\n0,b\n", "line 3: it repeats the header"),
        ("a.csv", "\ufeffid,text\n1,a\n" * 2, "line 3: it repeats the header"),
        ("a.csv", "id, type, body\nr1,text,hi\n", "line 2 may be the header"),
        ("a.csv", ",,body\nr1,text,hi\n", "line 2 may be the header"),
        ("a.csv", "text\na\rb\nc\n", "line 2: a quote is out of place or missing"),
        ("a.txt", "id\ttext\r\n1\ta\r\n", "line 1 looks like TSV. Pass --format tsv"),
        ("a.txt", '[{"text": "a"}]', "line 1 looks like JSONL"),
        ("a.csv", "Text,TEXT\na,b\n", "could be any of"),
        ("a.jsonl", '{"id": "r1", "text": "hi"}\n{"id": "r2"}', 'line 2: no column "text"'),
        ("a.jsonl", '{"id": "r1"}\n{"id": "r2", "text": "hi"}', 'line 1: no column "text"'),
        ("a.json", '[{"text": "a"}]', "starts a JSON array. Save the file as JSON Lines"),
        ("a.json", '[\n{"text": "a"}\n]', "starts a JSON array"),
        ("a.txt.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-9], "cannot be decompressed"),
        ("a.txt.gz", "plain", "cannot be decompressed"),
        ("a.csv", 'text\na\n""\nb\n', 'line 3: "text" must be some text'),
        ("a.csv", "text\na\nb,c\n", "line 3: it has 2 fields.*Put quotes"),
        ("a.csv", "Text\nid, text\n1, a\n", "line 2: it has 2 fields"),
        ("a.csv", 'id,text\n1,"a\nb"\n2\n', "line 4: it has 1 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is out of place"),
        ("a.csv", "id,text\n1,\n", 'line 2: "text" must be some text'),
        ("a.csv", "text,text\na,b\n", r"the header has \['text'\] more than once"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2: it is not UTF-8.*--encoding"),
        ("a.csv", ROWS.encode("utf-16"), "line 1: it is not UTF-8"),
        ("a.txt", "a\n".encode("utf-16"), "line 1: it is not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', "line 3: .* is not JSON"),
        ("a.jsonl", '["a"]', "line 1: it is not a JSON object"),
        ("a.jsonl", '{"text": null}', 'line 1: "text" must be some text, but is None'),
        ("a.parquet", "PAR1", "cannot be read as Parquet"),
        ("a.xlsx", "", 'workbook. Save it as "CSV UTF-8"'),
        ("a.dat", "", "must end in .txt.*--format"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, name, contents, message):
    with pytest.raises(ValueError, match=message):
        texts_in(tmp_path / name, contents)


@pytest.mark.parametrize(
    ("name", "header", "texts"),
    [
        ("a.csv", "text", ["Good; really good", "bad"]),
        ("a.csv", "text", ["Good, really good", "bad"]),
        ("a.csv", "text", ["Dear Bob,", "Good, or; not", "int x;"]),
        ("a.csv", "text", [*"a" * 30, "Good, really good"]),
        ("a.tsv", "text", ["Good, really good", "bad"]),
        ("a.tsv", "text", ['"Great" film', "ok"]),
        ("a.tsv", "id\ttext", ['"Great film, he said', "ok", 'a screen of 15"', '"So" so', '"Oh']),
        ("a.tsv", "id\ttext", ['"No," she said.', '"We will appeal."']),
        ("a.tsv", "id\ttext", ['"We will appeal."', *"a" * 30, 'She said "no".']),
    ],
)
def test_punctuation_that_was_saved_without_quoting_is_text(tmp_path, name, header, texts):
    start = "1\t" * header.count("\t")
    assert texts_in(tmp_path / name, "\n".join([header, *(start + x for x in texts)])) == texts


def test_a_tsv_whose_quotes_span_cells_is_not_quoted(tmp_path):
    for second in '"We will appeal.\tWe plan to."', '"We will appeal.\t"We plan to.':
        contents = f"id\ttext\tother\n1\ta\tb\n2\t{second}\n"
        assert texts_in(tmp_path / "a.tsv", contents) == ["a", '"We will appeal.']


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_what_pythons_writer_saves_is_read_back(tmp_path, name):
    generator = random.Random(0)
    pieces = ["a", "text", " ", ",", ";", "|", "\t", '"', "\n", "\r\n", "2\t", "é"]
    for _ in range(300):
        texts = ["".join(generator.choices(pieces, k=generator.randint(1, 6))) for _ in range(4)]
        saved = io.StringIO()
        writer = csv.writer(saved, delimiter="\t" if name == "a.tsv" else ",")
        writer.writerows([["Rating, 1-5", "text"], *enumerate(texts)])
        assert texts_in(tmp_path / name, saved.getvalue()) == texts


def test_a_comma_in_a_name_does_not_strip_the_texts(tmp_path):
    contents = 'text,"Rating, 1-5"\n  indented,3\n'
    assert texts_in(tmp_path / "a.csv", contents) == ["  indented"]


@pytest.mark.parametrize(
    ("name", "contents", "column"),
    [
        ("a.csv", "text\nb; c\n", None),
        ("a.csv", '1,text\n2,"b; c"\n', "2"),
        ("a.csv", '\n1;text\n2;"b; c"\n', "2"),
        ("a.csv", '1,text,a|b|c\n2,"b; c",a|b|c|d\n', "2"),
        ("a.csv", '1,5;text\n2,5;"b; c"\n', "2"),
        ("a.csv", '"' + "long\n" * 30 + '",text\n2,b; c\n', "2"),
        ("a.tsv", "text\tx,y,z\nb; c\tx,y,z\n", "1"),
    ],
)
def test_without_a_header_every_line_is_a_record(tmp_path, name, contents, column):
    assert texts_in(tmp_path / name, contents, column, header=False) == ["text", "b; c"]


@pytest.mark.parametrize("contents", ["1;costs 2,50\n2;costs 3,50\n", "1,a|b|c\n2,d|e|f\n"])
def test_without_a_header_the_separator_is_not_guessed(tmp_path, contents):
    with pytest.raises(ValueError, match="the separator may be any of"):
        texts_in(tmp_path / "a.csv", contents, "2", header=False)


def test_without_a_header_sentences_are_one_column(tmp_path):
    assert texts_in(tmp_path / "a.csv", "Hi, you\nBye\n", header=False) == ["Hi, you", "Bye"]


@pytest.mark.parametrize(
    "contents", ["word\ntext\nzebra\n", "id,kind\r\r\nr1,image\r\r\nr2,text\r\r\nr3,image\r\r\n"]
)
def test_naming_a_column_does_not_make_a_record_the_header(tmp_path, contents):
    with pytest.raises(ValueError, match="may be the header"):
        texts_in(tmp_path / "a.csv", contents, "text")


@pytest.mark.parametrize(
    ("contents", "texts"),
    [("a\rb\nc\n", ["a\rb", "c"]), ("a\r\r\nb\r\r\n", ["a", "b"]), ("a\rb\r", ["a", "b"])],
)
def test_a_lone_cr_ends_a_line_only_if_it_ends_most(tmp_path, contents, texts):
    assert texts_in(tmp_path / "a.txt", contents) == texts


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match="format must be one of"):
        texts_in(tmp_path / "a.csv", ROWS, format="xml")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("txt", "Zoë €"),
        ("jsonl", '{"text": "Zoë €"}'),
        ("csv", "text\nZoë €"),
        ("tsv", "text\nZoë €"),
    ],
)
def test_other_encodings_and_gzip(tmp_path, name, contents, encoding):
    saved = contents.encode(encoding)
    assert texts_in(tmp_path / "a.dat", saved, format=name, encoding=encoding) == ["Zoë €"]
    assert texts_in(tmp_path / f"a.{name}.GZ", gzip.compress(saved), encoding=encoding) == ["Zoë €"]


def test_a_quote_that_spoils_one_line_spares_the_next(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,"a" b\n2,c\n')
    bad, good = read_records(tmp_path / "a.csv", [None])
    assert "a quote is out of place" in bad.problem
    assert good.text(None) == "c" and good.place.endswith("line 3")


def test_the_limit_on_a_record(tmp_path):
    assert texts_in(tmp_path / "a.txt", "a" * LONGEST_RECORD) == ["a" * LONGEST_RECORD]
    with pytest.raises(ValueError, match="line 2: a record may have at most 16,777,216"):
        texts_in(tmp_path / "a.txt", "b\n" + "a" * (LONGEST_RECORD + 1))
