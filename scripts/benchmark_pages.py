"""Writes the tables and the charts of the pages on speed, from benchmarks/results.json.

Run `python -m scripts.benchmark_pages` in the root.
"""

import json
import re
from collections.abc import Iterator
from html import escape
from itertools import starmap
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results.json"
DOCS = ROOT / "docs"
PAGES = DOCS / "benchmarks.md", DOCS / "kernel-benchmarks.md"

# For each suite and machine, a header and the rows.
Results = dict[str, dict[str, list[list[str]]]]
# For each heading, the ratio of each bar.
Groups = dict[str, dict[str, float]]

# A comment in the page names a suite, whose tables follow it.
_TABLES = re.compile(r"^<!-- (.*) -->\n(?:\nOn .*:\n\n(?:\|.*\n)+)*", re.MULTILINE)
# The suites in the chart.
_BASELINES = {"text": "sentence-transformers", "encoders": "compiled PyTorch in a CUDA graph"}
# What the authors of Infinity have published for an H100, by row and column of the server's table.
_PUBLISHED = {
    "text-embeddings-inference 1.9.4": {
        ("BGE-small", "32x512", "Tokens a second"): 2.29e6,
        ("ModernBERT-base", "32x512", "Tokens a second"): 0.55e6,
    },
    "Infinity v3": {
        ("BGE-small", "1x8", "Median, in us"): 790,
        ("BGE-small", "32x128", "Requests a second"): 7490,
        ("BGE-small", "32x512", "Tokens a second"): 2.26e6,
        ("ModernBERT-base", "32x512", "Tokens a second"): 1.15e6,
    },
}
_UNITS = {"Tokens a second": "tokens/s", "Requests a second": "requests/s", "Median, in us": "us"}
# In pixels.
_WIDTH, _MARGIN, _TOP, _BARS, _LONGEST_BAR, _ROW = 760, 20, 60, 320, 370, 20

# The chart has its own background, so it can be read whatever lies behind it.
_STYLE = """<style>
text { font: 12px system-ui, Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 16px } .title, .strong { font-weight: 700 } .quiet { fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 } line { stroke: #d1d9e0 }
.ours { fill: #0969da } .peer { fill: #9aa4af }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .quiet { fill: #9ea7b3 }
  .card { fill: #0d1117; stroke: #3d444d } line { stroke: #3d444d }
  .ours { fill: #4493f8 } .peer { fill: #6e7781 }
}
</style>"""


def filled(page: str, results: Results) -> str:
    def table(machine: str, rows: list[list[str]]) -> str:
        lines = [f"| {' | '.join(row)} |\n" for row in rows]
        lines.insert(1, f"|{'---|' * len(rows[0])}\n")
        return f"\nOn {machine}:\n\n{''.join(lines)}"

    def tables(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n" + "".join(starmap(table, results[match[1]].items()))

    return _TABLES.sub(tables, page)


def speed_chart(results: Results) -> str:
    groups = {
        f"Against {baseline}, on {_card(machine)}": dict(_speed_ups(rows))
        for name, baseline in _BASELINES.items()
        for machine, rows in results[name].items()
    }
    return _chart("How many times faster jaxops is", "A shape is batch x tokens.", groups)


def server_chart(results: Results) -> str:
    ours = {
        (*row[:2], name): x
        for header, *rows in results["server"].values()
        for row in rows
        for name, x in zip(header, row, strict=True)
    }

    def speed_up(cell: tuple[str, str, str], theirs: float) -> float:
        ratio = float(ours[cell].replace(",", "")) / theirs
        return ratio if cell[2].endswith("a second") else 1 / ratio

    groups = {
        f"Against the published figures of {server}": {
            f"{cell[0]}, {cell[1]}: {theirs:,.0f} {_UNITS[cell[2]]}": speed_up(cell, theirs)
            for cell, theirs in cells.items()
        }
        for server, cells in _PUBLISHED.items()
    }
    cards = " and ".join(map(_card, results["server"]))
    note = f"A shape is clients x tokens. Ours ran on {cards}, and theirs on an H100."
    return _chart("How many times faster jaxops serve is", note, groups)


def _card(machine: str) -> str:
    return machine.partition(",")[0]


def _chart(title: str, note: str, groups: Groups) -> str:
    """Each group has its own scale."""
    parts, y = [], _TOP
    for heading, group in groups.items():
        y += 3 * _ROW // 2
        parts.append(_text(_MARGIN, y, heading, "strong"))
        unit, top = _LONGEST_BAR / max(1, *group.values()), y + _ROW // 4
        tie = _BARS + unit
        for label, ratio in group.items():
            y += _ROW
            style, end = "ours" if ratio >= 1 else "peer", _BARS + ratio * unit
            parts += [
                _text(_BARS - 10, y, label, "quiet", "end"),
                f'<rect class="{style}" x="{_BARS}" y="{y - 11}" width="{end - _BARS:.1f}" '
                'height="13"/>',
                _text(max(end, tie) + 6, y, f"{ratio:.3g}x", "strong"),
            ]
        parts.append(f'<line x1="{tie:.1f}" y1="{top}" x2="{tie:.1f}" y2="{y + 6}"/>')
    height = y + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" role="img">',
            f"<title>{title}</title>",
            _STYLE,
            f'<rect class="card" x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" '
            'rx="8"/>',
            _text(_MARGIN, 30, title, "title"),
            _text(_MARGIN, 50, f"The line is a tie. {note}", "quiet"),
            *parts,
            "</svg>\n",
        ]
    )


def _speed_ups(rows: list[list[str]]) -> Iterator[tuple[str, float]]:
    """Our time is under "jaxops", and the baseline's follows it."""
    ours = rows[0].index("jaxops")
    for row in rows[1:]:
        label = ", ".join(row[:ours]).replace(" by Predictor", ", one text")
        # The times are rounded, so their ratio can differ from one that the table states.
        is_stated = rows[0][-1] == "Times faster"
        yield label, float(row[-1]) if is_stated else float(row[ours + 1]) / float(row[ours])


def _text(x: float, y: int, words: str, style: str, anchor: str = "start") -> str:
    return (
        f'<text class="{style}" x="{x:.0f}" y="{y}" text-anchor="{anchor}">'
        f"{escape(words, quote=False)}</text>"
    )


def render() -> dict[Path, str]:
    results = json.loads(RESULTS.read_text(encoding="utf-8"))
    pages = {page: filled(page.read_text(encoding="utf-8"), results) for page in PAGES}
    return pages | {
        DOCS / "speed.svg": speed_chart(results),
        DOCS / "server.svg": server_chart(results),
    }


if __name__ == "__main__":
    for file, contents in render().items():
        file.write_text(contents, encoding="utf-8")
