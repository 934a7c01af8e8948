"""Reads CSV and TSV. One reading holds for a whole file, or an error says what is in doubt."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from jaxops.cli.records.chunk import LONGEST_RECORD, Reading, Row, Unparsed, no_column, spellings
from jaxops.cli.records.lines import BLANK, read_lines, undecoded

SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}
_TITLE_LINES = 20
_QUOTING = 'A field that starts with " must end with one, and double any within it'
# The cells of a file's first rows that are not empty, by the numbers of their lines.
Top = dict[int, list[str]]


def read_table(name: str, stream: TextIO, reading: Reading) -> tuple[list[str], Iterator[Row]]:
    """The names of the columns, and the records."""
    csv.field_size_limit(LONGEST_RECORD)
    lines = read_lines(name, stream)
    top = list(itertools.islice(lines, _TITLE_LINES + 1))
    tops = {separator: _top(top, separator) for separator in SEPARATORS[str(reading.format)]}
    if not all(tops.values()):
        return [], iter(())
    separator, start = _header(name, tops, reading) if reading.has_header else (_widest(tops), 1)
    first = next(row for number, row in tops[separator].items() if number >= start)
    dialect = {"delimiter": separator, "skipinitialspace": reading.has_header and _is_spaced(first)}
    below = [row for number, row in tops[separator].items() if number > start]
    if separator == "," and len(first) == 1 and _has_stray_commas(below):
        dialect["delimiter"] = ";"  # One column, from a spreadsheet that uses semicolons.
    rows = _rows(itertools.chain(top[start - 1 :], lines), start, dialect)
    if separator == "\t" and stream.seekable():  # Many writers of TSV never quote.
        if not all(_is_well_quoted(cells, raw, len(first)) for _, cells, raw in rows if '"' in raw):
            dialect["quoting"] = csv.QUOTE_NONE
        stream.seek(0)
        rows = _rows(itertools.islice(read_lines(name, stream), start - 1, None), start, dialect)
    names = [str(index + 1) for index in range(len(first))]
    if reading.has_header:
        _, header, raw = next(rows)
        if isinstance(header, Unparsed) or undecoded(raw, stream.encoding):
            raise ValueError(
                f"{name}, line {start}: {undecoded(raw, stream.encoding) or _QUOTING}."
            )
        names = [cell or f"column{index}" for index, cell in enumerate(header)]
        if repeated := sorted({each for each in names if names.count(each) > 1}):
            raise ValueError(f"{name}, line {start}: the header has {repeated} more than once.")
    return names, _records(name, rows, names, reading.keeps_blanks and len(names) == 1)


def _records(name: str, rows: Iterator[Row], names: list[str], keeps_blanks: bool) -> Iterator[Row]:
    width, first_blank = len(names), 0
    for number, cells, raw in rows:
        if isinstance(cells, Unparsed):
            if "\n" in raw.rstrip():  # Nothing says where the next record starts.
                raise ValueError(f"{name}, line {number}: {cells.cause}.")
        elif not any(map(str.strip, cells)) and (cells != [""] or width > 1):
            first_blank = first_blank or number
            continue
        elif len(cells) < width or any(cells[width:]):
            cause = f"it has {len(cells)} fields, but the columns are {names}"
            cells = Unparsed(f"{cause}. Put quotes round a text that holds the separator", raw)
        elif cells == names and width > 1 and not names[0].isdigit():
            cells = Unparsed("it repeats the header. Give each file as an INPUT of its own", raw)
        if keeps_blanks and first_blank:
            yield from ((n, Unparsed(BLANK, ""), "") for n in range(first_blank, number))
        first_blank = 0
        yield number, cells, raw


def _rows(lines: Iterable[str], number: int, dialect: Any) -> Iterator[Row]:
    lines, again = itertools.tee(lines)
    reader, taken = csv.reader(lines, **{"strict": True} | dialect), 0
    while True:
        try:
            cells: list[str] | csv.Error = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = error
        raw = "".join(itertools.islice(again, reader.line_num - taken))
        if isinstance(cells, csv.Error):
            cause = f"a quote is out of place, or a field is too long ({cells}). {_QUOTING}"
        yield number + taken, cells if isinstance(cells, list) else Unparsed(cause, raw), raw
        taken = reader.line_num


def _is_well_quoted(cells: list[str] | Unparsed, raw: str, width: int) -> bool:
    """By CSV's rules, under which a cell with a quote is in quotes, and a row fits its header."""
    if isinstance(cells, Unparsed):
        return False
    if len(cells) != width and all(x.count("\t") + 1 == width for x in raw.split("\n") if x):
        return False
    return all('"{}"'.format(cell.replace('"', '""')) in raw for cell in cells if '"' in cell)


def _top(lines: list[str], separator: str) -> Top:
    rows = _rows(lines, 1, {"delimiter": separator, "strict": False})
    return {n: row for n, row, _ in rows if isinstance(row, list) and any(map(str.strip, row))}


def _is_spaced(cells: list[str]) -> bool:
    """Whether a space follows each separator, as in a sentence, or in a table that was typed."""
    return any(cells[1:]) and all(cell.startswith(" ") for cell in cells[1:] if cell)


def _has_stray_commas(rows: list[list[str]]) -> bool:
    split = [row for row in rows if row[1:]]
    return 0 < len(split) < len(rows) and all(map(_is_spaced, split))


def _widest(tops: dict[str, Top]) -> str:
    """A tab for TSV. For CSV a comma, unless another splits every row into more cells."""
    widths = {
        x: min(1 if _is_spaced(r) else len(r) for r in top.values()) for x, top in tops.items()
    }
    return "\t" if next(iter(tops)) == "\t" else max(widths, key=widths.__getitem__)


def _header(name: str, tops: dict[str, Top], reading: Reading) -> tuple[str, int]:
    """The separator and the number of the first line that names the columns, under any title."""
    rows = [(n, row, separator) for separator, top in tops.items() for n, row in top.items()]
    rows.sort(key=lambda each: (each[0], -len(each[1])))
    is_named, (first, names, _) = None not in reading.columns, rows[0]
    doubt = "may be the header, or a record. If it is the header,"
    for number, row, separator in rows:
        if all(spellings(row, column) for column in reading.columns):
            splits = (top for x, top in tops.items() if x == separator or top.get(number, [])[1:])
            if not any(_may_be_record(top, number, is_named) for top in splits):
                return separator, number
            raise ValueError(
                f"{name}, line {number} {doubt} name its column with --column, and leave an empty "
                f"line under any title. If not, give --column one of {names}, or pass --no-header."
            )
    number, row, _ = max(rows, key=lambda each: 1 if _is_spaced(each[1]) else len(each[1]))
    if len(row) == 1 and not is_named:
        raise ValueError(
            f'{name}, line {first} {doubt} pass --column "{row[0]}". If not, --no-header.'
        )
    missing = no_column(next((x for x in reading.columns if not spellings(row, x)), None), row)
    raise ValueError(f"{name}, line {number}: {missing}. Use --column, or --no-header.")


def _may_be_record(top: Top, number: int, is_named: bool) -> bool:
    """A record too can have the word "text" in a cell. Then the lines above it are no title."""
    row, above = top[number], [cells for n, cells in top.items() if n < number]
    is_apart = number - 1 not in top and not any("\n" in x for cells in above[-1:] for x in cells)
    if is_named and is_apart:
        return bool(above) and row[0].isdigit()
    if len(row) == 1 or _is_spaced(row):  # Above these, a title looks just like a record.
        return len(above) > (is_named or is_apart)
    # A spreadsheet pads a title with empty cells, and pandas leaves a header's first one empty.
    widths = (1 + sum(map(bool, cells[1:])) for cells in above if not _is_spaced(cells))
    return row[0].isdigit() or max(widths, default=0) >= max(2, sum(map(bool, row)))
