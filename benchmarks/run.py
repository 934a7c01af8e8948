"""Prints the benchmarks as Markdown tables. docs/benchmarks.md has the method."""

import argparse
import importlib
import json
import os
import re
from pathlib import Path

import jax

RESULTS = Path(__file__).with_name("results.json")
# Wall times come first, since CUPTI slows every later launch.
SUITES = (
    "text",
    "feeding",
    "sparse_text",
    "command",
    "first_answer",
    "large_model",
    "server",
    "many_calls",
    "fine_tuning",
    "encoders",
    "deberta",
    "flat_batches",
    "model_sweep",
    "fp8",
    "fp8_accuracy",
    "model_peers",
    "cpu_sweep",
    "memory_bound",
    "attention",
    "plain_attention",
    "grouped_attention",
    "max_sim",
    "sparse_head",
    "long_sequences",
    "sweep",
    "peers",
)


def record(name: str, machine: str, table: list[list[str]], *, is_whole: bool) -> None:
    """A suite has a table for each machine. Part of a suite replaces the rows that it ran."""
    results = json.loads(RESULTS.read_text(encoding="utf-8"))
    header, *rows = table
    ran, kept = {tuple(row[:2]) for row in rows}, {}
    for other, (_, *old) in ({} if is_whole else results.get(name, {})).items():
        kept[other] = [row for row in old if tuple(row[:2]) not in ran]
    kept[machine] = kept.get(machine, []) + rows
    results[name] = {other: [header, *rows] for other, rows in kept.items() if rows}
    text = json.dumps(results, indent=1, sort_keys=True)
    # A row to a line, so that a diff shows which figures have moved.
    text = re.sub(r"\[\s+(\"[^][]*?)\s+\]", lambda row: f"[{' '.join(row[1].split())}]", text)
    RESULTS.write_text(text + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, action="append", help="by default all of them")
    parser.add_argument(
        "--only", default="", help="a regular expression for a row's name and shape"
    )
    parser.add_argument("--write", action="store_true", help=f"keep the rows in {RESULTS.name}")
    options = parser.parse_args()
    # The peers in PyTorch need their share of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    is_on_cpu = jax.default_backend() == "cpu"
    device = f"{os.cpu_count()} CPU cores" if is_on_cpu else jax.devices()[0].device_kind
    machine = f"{device}, jax {jax.__version__}"
    print(machine)
    for suite in (name for name in SUITES if name in (options.suite or SUITES)):
        found: list[list[str]] = []
        for row in importlib.import_module(suite).table(lambda name: re.search(options.only, name)):
            line = f"| {' | '.join(row)} |"
            print(line if found else f"\n{line}\n|{'---|' * len(row)}", flush=True)
            found.append(row)
        if options.write and found[1:]:
            record(suite + " on a CPU" * is_on_cpu, machine, found, is_whole=not options.only)


if __name__ == "__main__":
    main()
