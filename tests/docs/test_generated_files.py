"""The op reference and the chart are current, and follow their sources."""

import dataclasses
import runpy
import types
from pathlib import Path
from xml.etree import ElementTree

import pytest

import jaxops
from jaxops.core.expression import Expression
from jaxops.core.op import OPS

TABLE = """
## Other implementations

| Attention | Shape | jaxops | A | B |
|---|---|---|---|---|
| forward | 1x8 | 10 | 40 | |
| forward and backward | 1x8 | 500 | 1000 | 250 |
| float32 forward | 1x8 | 7 | 7 | 7 |

## Another table

| forward | 2x8 | 7 | 7 | 7 |
"""


def script(name):
    file = Path(__file__).resolve().parents[2] / "scripts" / f"{name}.py"
    return types.SimpleNamespace(**runpy.run_path(str(file)))


reference, chart = script("op_reference"), script("speed_chart")


def test_the_reference_is_current():
    written = reference.PAGE.read_text(encoding="utf-8")
    assert written == reference.render(), "Run python -m scripts.op_reference"


def test_the_chart_is_current():
    drawn = chart.render(chart.BENCHMARKS.read_text(encoding="utf-8"))
    assert chart.CHART.read_text(encoding="utf-8") == drawn, "Run python -m scripts.speed_chart"


def test_the_reference_follows_a_spec(monkeypatch):
    outputs = jaxops.bias_gelu.spec.outputs
    edited = dataclasses.replace(outputs["out"], shape=(Expression("3*E"),))
    monkeypatch.setitem(outputs, "out", edited)
    assert "| `out` | `[3*E]` |" in reference.render()


def test_the_reference_leaves_out_an_op_that_is_not_exported(monkeypatch):
    monkeypatch.setattr(jaxops, "__all__", [n for n in jaxops.__all__ if n != "bias_gelu"])
    assert "bias_gelu" in OPS
    assert "bias_gelu" not in reference.render()


def test_bars_are_multiples_of_our_time():
    svg = ElementTree.fromstring(chart.render(TABLE))
    bars = [float(bar.get("width")) for bar in svg if bar.get("class") in ("ours", "peer")]
    assert [bar / bars[0] for bar in bars] == [1, 4, 1, 2, 0.5]
    assert {"10 µs", "40 µs (4.0x)", "no figure", "1,000 µs (2.0x)"} <= set(svg.itertext())


@pytest.mark.parametrize(
    "page", [TABLE.replace("Other", "More"), TABLE.replace("| 10 |", "| |")], ids=["none", "ours"]
)
def test_a_missing_table_or_time_is_an_error(page):
    with pytest.raises(ValueError, match="each with a time for jaxops"):
        chart.render(page)
