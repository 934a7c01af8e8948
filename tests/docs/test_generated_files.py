"""The references, the benchmarks' tables and the charts are current, and follow their sources."""

import dataclasses
import importlib
import re
import sys
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest

import jaxops
from jaxops.core.expression import Expression
from jaxops.core.op import OPS

RESULTS = {
    name: {"a card": [["Work", "jaxops", "Theirs"], ["a", "10", theirs]]}
    for name, theirs in {"text": "40", "encoders": "5"}.items()
}


def script(name):
    # Last on the path, so that the checkout's jaxops/ does not hide the wheel.
    with mock.patch.object(sys, "path", [*sys.path, str(Path(__file__).resolve().parents[2])]):
        return importlib.import_module(f"scripts.{name}")


reference, api, pages = map(script, ("op_reference", "api_reference", "benchmark_pages"))


@pytest.mark.parametrize("writer", [reference, api], ids=lambda writer: writer.__name__)
def test_a_reference_is_current(writer):
    written = writer.PAGE.read_text(encoding="utf-8")
    assert written == writer.render(), f"Run python -m {writer.__name__}"


@pytest.mark.parametrize("package", api.PACKAGES, ids=lambda package: package.__name__)
def test_the_api_reference_has_every_public_name(package):
    assert set(package.__all__) <= set(re.findall(r"^### (.*)", api.render(), re.MULTILINE))


def test_the_tables_and_the_chart_are_current():
    for file, contents in pages.render().items():
        assert file.read_text(encoding="utf-8") == contents, "Run python -m scripts.benchmark_pages"


def test_the_reference_follows_a_spec(monkeypatch):
    outputs = jaxops.bias_gelu.spec.outputs
    edited = dataclasses.replace(outputs["out"], shape=(Expression("3*E"),))
    monkeypatch.setitem(outputs, "out", edited)
    assert "| `out` | `[3*E]` |" in reference.render()


def test_the_reference_leaves_out_an_op_that_is_not_exported(monkeypatch):
    monkeypatch.setattr(jaxops, "__all__", [n for n in jaxops.__all__ if n != "bias_gelu"])
    assert "bias_gelu" in OPS
    assert "bias_gelu" not in reference.render()


def test_bars_are_the_baselines_time_over_ours():
    svg = ElementTree.fromstring(pages.speed_chart(RESULTS))
    bars = [float(bar.get("width")) for bar in svg if bar.get("class") in ("ours", "peer")]
    start = float(svg.find("*[@class='ours']").get("x"))
    ties = [float(line.get("x1")) - start for line in svg.findall("{*}line")]
    ratios = [bar / tie for bar, tie in zip(bars, ties, strict=True)]
    assert ratios == pytest.approx([4, 0.5], abs=0.01)
    assert {"4x", "0.5x"} <= set(svg.itertext())


def test_a_bar_has_the_ratio_that_its_table_states():
    rows = [["Work", "jaxops", "Theirs", "Times faster"], ["a", "0.25", "4.30", "17.1"]]
    assert ">17.1x<" in pages.speed_chart(RESULTS | {"text": {"a card": rows}})


def test_the_servers_bars_are_our_rate_over_theirs_or_their_wait_over_ours():
    header = ["", "", "Requests a second", "Tokens a second", "Median, in us"]
    rows = [
        ["BGE-small", "1x8", "", "", "1,580"],
        ["BGE-small", "32x128", "22,470", "", ""],
        ["BGE-small", "32x512", "", "2,260,000", ""],
        ["ModernBERT-base", "32x512", "", "2,300,000", ""],
    ]
    svg = pages.server_chart({"server": {"a": [header, rows[0]], "b": [header, *rows[1:]]}})
    assert re.findall(r">([\d.]+)x<", svg) == ["0.987", "4.18", "0.5", "3", "1", "2"]


def test_a_table_replaces_the_last_one_and_nothing_else():
    page = "<!-- text -->\n\nOn another:\n\n| old |\n\nOn a third:\n\n| older |\n\nProse.\n"
    table = "| Work | jaxops | Theirs |\n|---|---|---|\n| a | 10 | 40 |\n"
    assert pages.filled(page, RESULTS) == f"<!-- text -->\n\nOn a card:\n\n{table}\nProse.\n"
