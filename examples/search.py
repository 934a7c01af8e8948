"""Searches a folder of text files: embedders find passages, and a reranker orders them.

    pip install '.[models]'
    python examples/search.py docs "Is CUDA needed?" --sparse prithivida/Splade_PP_en_v1

A passage is a paragraph of a .txt or .md file. The dense embedder finds them by their meaning.
With --sparse the search is hybrid: a SPLADE model also finds them by their words, such as names.
"""

import argparse
import re
from pathlib import Path

import numpy as np

from jaxops.text import Embedder, Reranker, SparseEmbedder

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


def ranks(embedder: Embedder | SparseEmbedder, query: str, texts: list[str]) -> np.ndarray:
    """Each text's place, from 1 for the best. Ties, as at a sparse score of 0, share their last."""
    (scores,) = embedder.similarity(embedder.encode_query(query), embedder.encode_document(texts))
    return np.sort(-scores).searchsorted(-scores, "right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("query")
    parser.add_argument("--top", type=int, default=3)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sparse", help="a sparse embedder, for hybrid search")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    arguments = parser.parse_args()
    if not (passages := passages_in(arguments.folder)):
        parser.error(f"{arguments.folder} has no .txt or .md file with any text")

    texts, embedders = [text for _, text in passages], [Embedder(arguments.embedder)]
    if arguments.sparse:
        embedders.append(SparseEmbedder(arguments.sparse))
    # Reciprocal rank fusion, since dense and sparse scores are on different scales.
    fused = sum(1 / (60 + ranks(embedder, arguments.query, texts)) for embedder in embedders)
    nearest = np.argsort(-fused)[:CANDIDATES]
    candidates = [texts[index] for index in nearest]
    for hit in Reranker(arguments.reranker).rank(arguments.query, candidates, arguments.top):
        file, text = passages[nearest[hit["corpus_id"]]]
        print(f"{hit['score']:.2f} {file}\n{text}\n")


if __name__ == "__main__":
    main()
