"""Reads CSV and TSV. One reading holds for a whole file, or an error says what is in doubt."""

import csv
from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice, tee
from statistics import median_low
from typing import Any, TextIO

from jaxops.cli.records.chunk import LONGEST_RECORD, Reading, Row, Unparsed, no_column, spellings
from jaxops.cli.records.lines import BLANK, read_lines, undecoded

SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}
_TITLE_LINES = 20
_ENDS = "\ufeff\r\n"  # Joining files leaves a byte-order mark at the start of each.
_QUOTING = 'A field that starts with " must end with one, and double any within it'
# The cells of a file's first rows that are not empty, by the numbers of their lines.
Top = dict[int, list[str]]


def read_table(name: str, stream: TextIO, reading: Reading) -> tuple[list[str], Iterator[Row]]:
    """The names of the columns, and the records."""
    csv.field_size_limit(LONGEST_RECORD)
    lines, *copies = tee(read_lines(name, stream), 1 + len(SEPARATORS["csv"]))
    tops = {x: _top(copies.pop(), x) for x in SEPARATORS[str(reading.format)]}
    if not all(tops.values()):
        return [], iter(())
    separator, start = _header(name, tops, reading) if reading.has_header else _best(name, tops)
    first, *below = (row for number, row in tops[separator].items() if number >= start)
    dialect = {"delimiter": separator, "skipinitialspace": reading.has_header and _is_spaced(first)}
    is_tight = any(cell[:1].strip() for row in (first, *below) for cell in row[1:])
    is_prose = not is_tight and 1 in map(len, below) and not (reading.has_header and first[1:])
    if separator == "," and is_prose:  # One column, whose writer saw no need to quote a comma.
        first, dialect["delimiter"] = first[:1], "\0"
    rows = _rows(islice(lines, start - 1, None), start, dialect)
    if separator == "\t" and stream.seekable():  # Many writers of TSV never quote.
        if not all(_is_well_quoted(cells, raw, len(first)) for _, cells, raw in rows if '"' in raw):
            dialect["quoting"] = csv.QUOTE_NONE
        stream.seek(0)
        rows = _rows(islice(read_lines(name, stream), start - 1, None), start, dialect)
    names, raw = [str(index + 1) for index in range(len(first))], ""
    if reading.has_header:
        _, header, raw = next(rows)
        if (cause := undecoded(raw, stream.encoding)) or isinstance(header, Unparsed):
            raise ValueError(f"{name}, line {start}: {cause or _QUOTING}.")
        names = [cell or f"column{index}" for index, cell in enumerate(header)]
        if repeated := sorted({each for each in names if names.count(each) > 1}):
            raise ValueError(f"{name}, line {start}: the header has {repeated} more than once.")
    return names, _records(name, rows, names, raw.strip(_ENDS), reading.keeps_blanks)


def _records(
    name: str, rows: Iterator[Row], names: list[str], header: str, keeps_blanks: bool
) -> Iterator[Row]:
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
        elif width > 1 and raw.strip(_ENDS) == header:
            cells = Unparsed("it repeats the header. Give each file as an INPUT of its own", raw)
        if first_blank and keeps_blanks and width == 1:
            yield from ((n, Unparsed(BLANK, ""), "") for n in range(first_blank, number))
        first_blank = 0
        yield number, cells, raw


def _rows(lines: Iterable[str], number: int, dialect: Any) -> Iterator[Row]:
    lines, again = tee(lines)
    reader, taken = csv.reader(lines, **{"strict": True} | dialect), 0
    while True:
        try:
            cells, cause = next(reader, None), ""
        except csv.Error as error:
            cells, cause = [], f"a quote is out of place or missing ({error}). {_QUOTING}"
        if cells is None:
            return
        raw = "".join(islice(again, reader.line_num - taken))
        yield number + taken, Unparsed(cause, raw) if cause else cells, raw
        taken = reader.line_num


def _is_well_quoted(cells: list[str] | Unparsed, raw: str, width: int) -> bool:
    """By CSV's rules, under which a cell with a quote is in quotes, and a row fits its header."""
    fits_unquoted = all(line.count("\t") + 1 == width for line in raw.split("\n") if line)
    if isinstance(cells, Unparsed) or (len(cells) != width and fits_unquoted):
        return False
    return all('"{}"'.format(cell.replace('"', '""')) in raw for cell in cells if '"' in cell)


def _top(lines: Iterable[str], separator: str) -> Top:
    rows = _rows(lines, 1, {"delimiter": separator, "strict": False})
    parsed = ((n, row if isinstance(row, list) else [raw]) for n, row, raw in rows)
    return dict(islice((x for x in parsed if any(map(str.strip, x[1]))), _TITLE_LINES + 1))


def _is_spaced(cells: list[str]) -> bool:
    """Whether a space follows each separator, as in a sentence, or in a table that was typed."""
    return any(cells[1:]) and all(cell.startswith(" ") for cell in cells[1:] if cell)


def _best(name: str, tops: dict[str, Top]) -> tuple[str, int]:
    """Without a header, the separator that splits most rows, at quotes and into equal parts."""
    fits = {
        separator: (-str(rows).count('"'), len(set(map(len, rows))) == 1)
        for separator, top in tops.items()
        if median_low(map(len, rows := list(top.values()))) > 1
        and any(row[1:] and not _is_spaced(row) for row in rows)
    }
    best = [x for x in fits if fits[x] == max(fits.values()) and next(iter(tops)) != "\t"]
    if best[1:]:
        raise ValueError(f"{name}: the separator may be any of {best}. Add a header to decide.")
    return next(iter(best or tops)), 1


def _header(name: str, tops: dict[str, Top], reading: Reading) -> tuple[str, int]:
    """The separator and the number of the first line that names the columns, under any title."""
    rows = [(n, row, separator) for separator, top in tops.items() for n, row in top.items()]
    rows.sort(key=lambda each: (each[0], -len(each[1])))
    is_named, (first, names, _) = None not in reading.columns, rows[0]
    doubt = "may be the header, or a record. If it is the header,"
    found = [each for each in rows if all(spellings(each[1], x) for x in reading.columns)]
    # A title may be the column's name too, and a spreadsheet pads it with empty cells.
    if found := [x for x in found if any(x[1][1:]) or not x[1][1:]] or found:
        number, _, separator = found[0]
        splits = (top for x, top in tops.items() if x == separator or top.get(number, [])[1:])
        if not any(_may_be_record(top, number, is_named) for top in splits):
            return separator, number
        raise ValueError(
            f"{name}, line {number} {doubt} name its column with --column, and leave an empty "
            f"line under any title. If not, give --column one of {names}, or pass --no-header."
        )
    number, row, _ = max(rows, key=lambda each: 1 if _is_spaced(each[1]) else len(each[1]))
    if len(row) == 1 and not is_named:
        advice = f'pass --column "{row[0]}". If not, --no-header.'
        raise ValueError(f"{name}, line {first} {doubt} {advice}")
    missing = no_column(next((x for x in reading.columns if not spellings(row, x)), None), row)
    raise ValueError(f"{name}, line {number}: {missing}. Use --column, or --no-header.")


def _may_be_record(top: Top, number: int, is_named: bool) -> bool:
    """A record too can have the word "text" in a cell. Then the lines above it are no title."""
    row, above = top[number], [cells for n, cells in top.items() if n < number]
    is_apart = number - 1 not in top and not any("\n" in x for cells in above[-1:] for x in cells)
    if is_named and is_apart:
        return bool(above) and row[0].isdigit()
    if len(row) == 1 or _is_spaced(row):  # Above these, a title looks just like a record.
        return len(above) > is_apart
    # A sentence has words between its commas. A title's padding is empty, as is pandas' index.
    above = [x for x in above if not (_is_spaced(x) and any(cell.split()[1:] for cell in x))]
    widths = (len(x) - list(dropwhile(lambda cell: not cell, x)).count("") for x in above)
    return row[0].isdigit() or max(widths, default=0) >= max(2, sum(map(bool, row)))
