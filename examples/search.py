"""Searches a folder of text files: an embedder finds passages, and a reranker orders them.

    pip install '.[models]'
    python examples/search.py docs "How do I build without CUDA?"

A passage is a paragraph of a .txt or .md file.
"""

import argparse
import re
from pathlib import Path

import numpy as np

from jaxops.text import Embedder, Reranker

CANDIDATES = 30


def passages_in(folder: Path) -> list[tuple[Path, str]]:
    """The paragraphs of every .txt and .md file."""
    passages = []
    for file in sorted(folder.rglob("*")):
        if file.suffix.lower() in (".txt", ".md") and file.is_file():
            try:
                text = file.read_text(encoding="utf-8-sig")
            except UnicodeDecodeError as error:
                raise SystemExit(f"{file} is not UTF-8. Save it as that.") from error
            passages += [
                (file, part.strip()) for part in re.split(r"\n\s*\n", text) if part.strip()
            ]
    return passages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("query")
    parser.add_argument("--top", type=int, default=3)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    arguments = parser.parse_args()
    if not (passages := passages_in(arguments.folder)):
        parser.error(f"{arguments.folder} has no .txt or .md file with any text")

    embedder = Embedder(arguments.embedder)
    vectors = embedder.encode_document([text for _, text in passages], normalize_embeddings=True)
    nearest = np.argsort(-vectors @ embedder.encode_query(arguments.query))[:CANDIDATES]
    candidates = [passages[index][1] for index in nearest]
    for hit in Reranker(arguments.reranker).rank(arguments.query, candidates, arguments.top):
        file, text = passages[nearest[hit["corpus_id"]]]
        print(f"{hit['score']:.2f} {file}\n{text}\n")


if __name__ == "__main__":
    main()
