"""Prints the benchmarks as Markdown tables, in microseconds. docs/benchmarks.md has the method."""

import argparse
import importlib
import os
import re

import jax

SUITES = (
    "text",
    "first_answer",
    "fine_tuning",
    "encoders",
    "fp8",
    "fp8_accuracy",
    "serving",
    "model_peers",
    "memory_bound",
    "attention",
    "plain_attention",
    "long_sequences",
    "model",
    "sweep",
    "peers",
    "cpu_model",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, action="append", help="by default all of them")
    parser.add_argument(
        "--only", default="", help="a regular expression for a row's name and shape"
    )
    options = parser.parse_args()
    # The peers in PyTorch need their share of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    for suite in options.suite or SUITES:
        rows = importlib.import_module(suite).table(lambda name: re.search(options.only, name))
        header = next(rows)
        print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
