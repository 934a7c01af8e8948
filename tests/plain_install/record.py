"""Stores tiny checkpoints here, with what the oracles answer for them.

Run it in tests/, as `PYTHONPATH=.:models python plain_install/record.py`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import text_checkpoints
import text_oracles

HERE = Path(__file__).parent
TEXTS = [
    "Breaking‼️ Ada Lovelace went to Paris, with a cat.",
    "नेहरू saw 東京\nand a café 🙂",
    "Zoë's résumé: 3.5%!",
]
PAIRS = [["Where is the cat?", text] for text in TEXTS]
LABELS = ["red", "blue"]


def cases():
    """For each: a class, its checkpoint's name and folder, a call, and the right result."""
    folder = text_checkpoints.checkpoint()
    vectors = text_oracles.embeddings(folder, TEXTS)
    yield "Embedder", "embedder", folder, "encode", [TEXTS], vectors

    folder = text_checkpoints.classifier("relevance", family="xlm-roberta")
    yield "Reranker", "reranker", folder, "predict", [PAIRS], text_oracles.relevance(folder, PAIRS)

    folder = text_checkpoints.classifier(*text_checkpoints.NLI)
    yield "Classifier", "nli", folder, "__call__", [TEXTS], text_oracles.classes(folder, TEXTS)
    scores = text_oracles.zero_shot(folder, TEXTS[2:], LABELS)
    yield "ZeroShotClassifier", "nli", folder, "__call__", [TEXTS[2:], LABELS], scores

    for family in ("bert", "xlm-roberta"):
        folder = text_checkpoints.tagger(family)
        entities = text_oracles.entities(folder, TEXTS)
        yield "EntityTagger", f"{family}-tagger", folder, "__call__", [TEXTS], entities

    folder = text_checkpoints.reader("roberta")
    answers = [text_oracles.answer(folder, "Who?", text) for text in TEXTS]
    yield "QuestionAnswerer", "reader", folder, "__call__", ["Who?", TEXTS], answers


if __name__ == "__main__":
    shutil.rmtree(HERE / "checkpoints", ignore_errors=True)
    lines = []
    for task, name, folder, method, arguments, result in cases():
        shutil.copytree(folder, HERE / "checkpoints" / name, dirs_exist_ok=True)
        case = {"class": task, "checkpoint": name, "method": method, "arguments": arguments}
        lines.append(json.dumps(case | {"result": result}, default=lambda x: np.array(x).tolist()))
    (HERE / "answers.jsonl").write_text("\n".join(lines) + "\n")
