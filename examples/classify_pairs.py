"""Says whether a premise entails a hypothesis, contradicts it, or does neither.

    pip install '.[models]'
    python examples/classify_pairs.py "It rained all night." "The street is dry."
    python examples/classify_pairs.py --file examples/pairs.jsonl > predictions.jsonl

Each line of the file is an object with a "premise" and a "hypothesis". It is printed again with a
"prediction" and its "probabilities". The sentences and labels of pairs.jsonl are model-written.
"""

import argparse
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from text_pairs import MODEL, Pair, encode, read_pairs

from jaxops.models import DebertaConfig, DebertaForSequenceClassification, Predictor


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("premise", nargs="?")
    parser.add_argument("hypothesis", nargs="?")
    parser.add_argument("--file", type=Path, help="JSON Lines, with one pair on each line")
    parser.add_argument("--model", default=MODEL, help=f"a hub name or folder; by default {MODEL}")
    arguments = parser.parse_args()
    texts = sum(text is not None for text in (arguments.premise, arguments.hypothesis))
    if texts != (0 if arguments.file else 2):
        parser.error("give either a premise and a hypothesis, or --file FILE")
    return arguments


def scores(logits: np.ndarray, config: DebertaConfig) -> jax.Array | np.ndarray:
    """As transformers' pipeline reads a head."""
    problem = config.to_dict().get("problem_type")
    if problem == "regression":
        return logits
    are_independent = logits.shape[1] == 1 or problem == "multi_label_classification"
    return jax.nn.sigmoid(logits) if are_independent else jax.nn.softmax(logits)


def main() -> None:
    arguments = parse_arguments()
    if arguments.file:
        pairs = read_pairs(arguments.file)
    else:
        fields = {"premise": arguments.premise, "hypothesis": arguments.hypothesis}
        pairs = [Pair("the command line", fields)]

    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    try:
        model = DebertaForSequenceClassification.from_pretrained(arguments.model, dtype=dtype)
        ids, types = encode(arguments.model, pairs)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {arguments.model}: {error}") from error

    logits = np.stack(Predictor(model, progress=sys.stderr.isatty())(ids, types))
    labels = [model.config.id2label.get(i, f"LABEL_{i}") for i in range(logits.shape[1])]

    lines = []
    for pair, row in zip(pairs, np.asarray(scores(logits, model.config), float), strict=True):
        answer = {
            "prediction": labels[row.argmax()],
            "probabilities": dict(zip(labels, row.round(4), strict=True)),
        }
        lines.append(json.dumps(pair.fields | answer, ensure_ascii=False) + "\n")
    # JSON Lines is UTF-8, whatever the locale.
    sys.stdout.buffer.write("".join(lines).encode())


if __name__ == "__main__":
    main()
