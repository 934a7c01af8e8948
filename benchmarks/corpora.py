"""Public texts, from the folder of NLTK's data that NLTK_DATA names."""

import collections
import os
import re
from pathlib import Path
from xml.etree import ElementTree


def _corpus(name: str) -> Path:
    folder = Path(os.environ.get("NLTK_DATA", Path.home() / "nltk_data"), "corpora", name)
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing. Install nltk_data, and name it in NLTK_DATA.")
    return folder


def sentences() -> tuple[list[str], list[int]]:
    """Pang and Lee's 10,662 sentences from film reviews, with 1 for those that are positive."""
    folder = _corpus("sentence_polarity")
    both = [(folder / f"rt-polarity.{side}").read_bytes().splitlines() for side in ("neg", "pos")]
    texts = [line.decode().strip() for lines in both for line in lines]
    return texts, [label for label, lines in enumerate(both) for _ in lines]


def articles() -> list[str]:
    """The first 5,000 of Reuters-21578's training set."""
    files = sorted((_corpus("reuters") / "training").iterdir())[:5000]
    return [file.read_text("latin-1") for file in files]


def reuters() -> list[str]:
    """All 10,788 articles of Reuters-21578."""
    return [file.read_text("latin-1") for file in sorted(_corpus("reuters").glob("t*/*"))]


def headlines() -> tuple[list[str], list[str]]:
    """Those articles' headlines and bodies, where there are both and neither is a repeat."""
    parts = (article.partition("\n") for article in reuters())
    pairs = [(title.strip(), " ".join(body.split())) for title, _, body in parts if body.strip()]
    counts = collections.Counter(text for pair in pairs for text in pair)
    kept = [pair for pair in pairs if max(map(counts.get, pair)) == 1]
    return [title for title, _ in kept], [body for _, body in kept]


def brown() -> list[str]:
    """The 57,340 sentences of the Brown corpus, without their tags."""
    files = sorted(_corpus("brown").glob("c[a-r][0-9][0-9]"))
    lines = (line.split() for file in files for line in file.read_text().splitlines())
    return [" ".join(word.rpartition("/")[0] for word in words) for words in lines if words]


def chinese() -> list[str]:
    """The sentences of the Sinica treebank's sample, without their trees."""
    lines = (_corpus("sinica_treebank") / "parsed").read_text("utf-8").splitlines()
    return ["".join(re.findall(r"[^\x00-\x7f]", line)) for line in lines]


def entailments() -> tuple[list[tuple[str, str]], list[bool]]:
    """The 1,600 pairs of the third PASCAL RTE challenge, and whether each is an entailment."""
    files = (_corpus("rte") / f"rte3_{part}.xml" for part in ("dev", "test"))
    pairs = [pair for file in files for pair in ElementTree.parse(file).getroot()]
    texts = [(pair.findtext("t", ""), pair.findtext("h", "")) for pair in pairs]
    return texts, [pair.get("entailment") == "YES" for pair in pairs]


def tagged_sentences() -> tuple[list[list[str]], list[list[str]]]:
    """The words and entity labels of CoNLL-2002's Dutch test set."""
    blocks = (_corpus("conll2002") / "ned.testb").read_text().split("\n\n")
    sentences = [[line.split() for line in block.strip().split("\n")] for block in blocks[:-1]]
    return [[x[0] for x in each] for each in sentences], [
        [x[-1] for x in each] for each in sentences
    ]
