"""How near published checkpoints stay to float32 in FP8, on public texts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import corpora
import numpy as np
from timing import ON_GPU

from jaxops.models import AutoModel, AutoModelForTokenClassification, Predictor
from jaxops.text import Classifier, Embedder, tokenize_words

TEXTS = 1000
BOTH: list[dict[str, Any]] = [
    {"dtype": "float32", "implementation": "xla", "precision": None},
    {"dtype": "float16" if ON_GPU else "float32", "precision": "fp8"},
]


def sample(texts: list[Any], labels: list[Any]) -> tuple[list[Any], list[Any]]:
    order = np.random.default_rng(0).permutation(len(texts))[:TEXTS]
    return [texts[i] for i in order], [labels[i] for i in order]


def cosines(name: str) -> list[str]:
    texts, _ = sample(*corpora.sentences())
    a, b = (Embedder(name, **each).encode(texts, normalize_embeddings=True) for each in BOTH)
    return [of_cosines(a, b), "", ""]


def of_cosines(a: np.ndarray, b: np.ndarray) -> str:
    found = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return f"cosine {found.mean():.4f} on average, {found.min():.4f} at least"


def compared(exact: Any, rounded: Any, *are_right: Any) -> list[str]:
    same = np.mean(np.equal(exact, rounded))
    return [f"same label for {same:.1%}", *(f"{np.mean(each):.1%}" for each in are_right)]


def classes(name: str, corpus: Callable[[], Any], positive: str) -> list[str]:
    texts, truths = sample(*corpus())
    found = [np.array([next(iter(x)) for x in Classifier(name, **each)(texts)]) for each in BOTH]
    return compared(*found, *((labels == positive) == truths for labels in found))


def word_labels(name: str) -> list[str]:
    sentences, tags = sample(*corpora.tagged_sentences())

    def labels(precision: Any, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        model = AutoModelForTokenClassification.from_pretrained(name, **options)
        ids, starts = tokenize_words(model, sentences, 512)
        logits = np.concatenate(Predictor(model, precision=precision)(ids))
        found = [model.config.id2label[i] for i in logits.argmax(1)[np.concatenate(starts) >= 0]]
        truths = [own[i] for own, words in zip(tags, starts, strict=True) for i in words if i >= 0]
        return np.array(found), np.equal(found, truths)

    (exact, first), (rounded, second) = (labels(**each) for each in BOTH)
    return compared(exact, rounded, first, second)


def next_tokens(name: str) -> list[str]:
    """With no chat template, so that each token's successor is the text's own."""
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)(sample(*corpora.sentences())[0])["input_ids"]
    truths = np.concatenate([text[1:] for text in ids])

    def run(precision: Any, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        model = AutoModel.from_pretrained(name, **options)
        texts, words = Predictor(model, precision=precision)(ids), model.embed_tokens.embedding[...]
        words = np.asarray(words, np.float32)
        found = np.concatenate([(np.float32(text[:-1]) @ words.T).argmax(1) for text in texts])
        return np.float32([text[-1] for text in texts]), found == truths

    wide = {"dtype": "bfloat16"} if ON_GPU else {}
    (a, first), (b, second) = run(**BOTH[0]), run(**BOTH[1] | wide)
    both = f"{of_cosines(a, b)}; in its template, {cosines(name)[0]}"
    return [both, f"{first.mean():.1%}", f"{second.mean():.1%}"]


def simulated(name: str) -> list[str]:
    """For a family that is refused. In PyTorch, each token and each output has its own scale."""
    import torch
    import transformers

    def rounded(x: Any) -> Any:
        scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        return (x / scales).to(torch.float8_e4m3fn).float() * scales

    def first_vectors() -> np.ndarray:
        batches = (
            tokenizer(texts[i : i + 20], padding=True, return_tensors="pt")
            for i in range(0, len(texts), 20)
        )
        return np.concatenate([model(**batch).last_hidden_state[:, 0] for batch in batches])

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = sorted(sample(*corpora.sentences())[0], key=len)
    exact = first_vectors()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return [f"refused, and so simulated: {of_cosines(exact, first_vectors())}", "", ""]


CHECKPOINTS: dict[str, Callable[[str], list[str]]] = {
    "sentence-transformers/all-MiniLM-L6-v2": cosines,
    "sentence-transformers/all-mpnet-base-v2": cosines,
    "cross-encoder/nli-deberta-v3-xsmall": partial(
        classes, corpus=corpora.entailments, positive="entailment"
    ),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": partial(
        classes, corpus=corpora.sentences, positive="POSITIVE"
    ),
    "dslim/bert-base-NER": word_labels,
    "HuggingFaceTB/SmolLM2-135M-Instruct": next_tokens,
    "ibm-granite/granite-embedding-small-english-r2": simulated,
    "answerdotai/ModernBERT-base": simulated,
}


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Checkpoint", "FP8 against float32", "Accuracy in float32", "in FP8"]
    for name, measure in CHECKPOINTS.items():
        if wanted(name):
            yield [name.partition("/")[2], *measure(name)]
