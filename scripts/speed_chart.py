"""Draws docs/speed.svg from the table of other implementations in docs/benchmarks.md.

Run `python -m scripts.speed_chart` in the root.
"""

from collections.abc import Iterator
from html import escape
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CHART = BENCHMARKS.with_name("speed.svg")

_SECTION = "## Other implementations"
_OURS = "jaxops"
_PASSES = ("forward", "forward and backward")

# Microseconds by implementation, or None where there is no figure.
Times = dict[str, float | None]

# In pixels.
_MARGIN, _TOP, _NAMES_END, _PANEL, _LONGEST_BAR, _ROW, _GAP = 20, 96, 216, 322, 180, 18, 14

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


def read_times(page: str) -> dict[tuple[str, str], Times]:
    """The table's rows for the two passes, by pass and shape."""
    section = page.partition(f"\n{_SECTION}\n")[2].partition("\n#")[0]
    lines = [line.strip() for line in section.splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]
    times = {
        (name, shape): {
            column: float(figure) if figure else None
            for column, figure in zip(cells[0][2:], figures, strict=True)
        }
        for name, shape, *figures in cells
        if name in _PASSES
    }
    if not times or not all(row.get(_OURS) for row in times.values()):
        raise ValueError(
            f"{_SECTION!r} needs a table with rows for {' or '.join(map(repr, _PASSES))}, "
            f"each with a time for {_OURS}."
        )
    return times


def render(page: str) -> str:
    times = read_times(page)
    shapes = list(dict.fromkeys(shape for _, shape in times))
    names = list(next(iter(times.values())))
    slowest = max(ratio for row in times.values() for ratio in _ratios(row).values())
    group = len(names) * _ROW + _GAP
    width, height = _NAMES_END + len(_PASSES) * _PANEL + _MARGIN, _TOP + len(shapes) * group
    lefts = {name: _NAMES_END + 10 + index * _PANEL for index, name in enumerate(_PASSES)}

    title = "DeBERTa's attention: time for one call"
    subtitle = f"Bars are multiples of the time that {_OURS} takes. Shorter is faster."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img">',
        f"<title>{title}</title>",
        _STYLE,
        f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8"/>',
        _text(_MARGIN, 30, title, "title"),
        _text(_MARGIN, 50, subtitle, "quiet"),
        _text(_MARGIN, _TOP - 16, "Batch x tokens", "strong"),
        *(_text(left, _TOP - 16, name.capitalize(), "strong") for name, left in lefts.items()),
    ]
    for index, shape in enumerate(shapes):
        top = _TOP + index * group
        rule = top - _GAP // 2
        parts.append(f'<line x1="{_MARGIN}" y1="{rule}" x2="{width - _MARGIN}" y2="{rule}"/>')
        parts.append(_text(_MARGIN, top + 13, shape, "strong"))
        for row, name in enumerate(names):
            style = "strong" if name == _OURS else "quiet"
            parts.append(_text(_NAMES_END, top + row * _ROW + 13, name, style, anchor="end"))
        for name, left in lefts.items():
            parts += _bars(left, top, times.get((name, shape), dict.fromkeys(names)), slowest)
    return "\n".join([*parts, "</svg>\n"])


def _ratios(times: Times) -> dict[str, float]:
    ours = times[_OURS]
    return {name: time / ours for name, time in times.items() if time and ours}


def _bars(left: int, top: int, times: Times, slowest: float) -> Iterator[str]:
    ratios = _ratios(times)
    for row, (name, time) in enumerate(times.items()):
        y = top + row * _ROW
        if name not in ratios:
            yield _text(left, y + 13, "no figure", "quiet")
            continue
        length, is_ours = _LONGEST_BAR * ratios[name] / slowest, name == _OURS
        style = "ours" if is_ours else "peer"
        yield f'<rect class="{style}" x="{left}" y="{y + 2}" width="{length:.1f}" height="13"/>'
        label = f"{time:,.0f} µs" + ("" if is_ours else f" ({ratios[name]:.1f}x)")
        yield _text(left + length + 6, y + 13, label, "strong" if is_ours else "quiet")


def _text(x: float, y: int, words: str, style: str, anchor: str = "start") -> str:
    return (
        f'<text class="{style}" x="{x:.0f}" y="{y}" text-anchor="{anchor}">'
        f"{escape(words, quote=False)}</text>"
    )


if __name__ == "__main__":
    CHART.write_text(render(BENCHMARKS.read_text(encoding="utf-8")), encoding="utf-8")
