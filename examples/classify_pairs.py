"""Says whether a premise entails a hypothesis, contradicts it, or does neither.

    pip install '.[models]'
    python examples/classify_pairs.py "It rained all night." "The street is dry."
    python examples/classify_pairs.py --file examples/pairs.jsonl > predictions.jsonl

Each record of the file has a "premise" and a "hypothesis". It is printed again with a "prediction"
and its "probabilities". The sentences and labels of pairs.jsonl are model-written.
`jaxops classify MODEL FILE --column premise --column hypothesis` does the same for any size.
"""

import argparse
import json
import sys
from pathlib import Path

from jaxops.cli import read_records
from jaxops.text import Classifier

MODEL = "cross-encoder/nli-deberta-v3-xsmall"
TEXTS = ("premise", "hypothesis")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("premise", nargs="?")
    parser.add_argument("hypothesis", nargs="?")
    parser.add_argument(
        "--file", type=Path, help=".jsonl, .csv, .tsv or .parquet, with a pair a record"
    )
    parser.add_argument("--model", default=MODEL, help=f"a hub name or folder; by default {MODEL}")
    arguments = parser.parse_args()
    texts = sum(text is not None for text in (arguments.premise, arguments.hypothesis))
    if texts != (0 if arguments.file else 2):
        parser.error("give either a premise and a hypothesis, or --file FILE")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.file:
        records = list(read_records(arguments.file, TEXTS, json_by_default=True))
        rows, pairs = [r.fields for r in records], [tuple(map(r.text, TEXTS)) for r in records]
    else:
        pairs = [(arguments.premise, arguments.hypothesis)]
        rows = [dict(zip(TEXTS, pairs[0], strict=True))]

    classifier = Classifier(arguments.model, progress=sys.stderr.isatty())
    labels = classifier.model.config.id2label.values()
    for fields, scores in zip(rows, classifier(pairs), strict=True):
        probabilities = {label: round(scores[label], 4) for label in labels or sorted(scores)}
        answer = {"prediction": next(iter(scores)), "probabilities": probabilities}
        line = json.dumps(fields | answer, ensure_ascii=False, default=str) + "\n"
        # JSON Lines is UTF-8, whatever the locale.
        sys.stdout.buffer.write(line.encode(errors="backslashreplace"))


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from error
