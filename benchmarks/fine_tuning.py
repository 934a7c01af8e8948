"""`jaxops.train` with its defaults, beside transformers and sentence-transformers, on MiniLM."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import corpora
import numpy as np
from feeding import MINILM
from timing import ON_GPU

from jaxops import train

EPOCHS, BATCH, RATE = 3, 32, train.Options().rate_for(width=384)
OURS = {"epochs": EPOCHS, "batch_size": BATCH, "held_out": 0, "progress": False}
DEVICE = "cuda" if ON_GPU else "cpu"


class Trained(NamedTuple):
    """`run` gives a vector for each text. A classifier's has a score for each label."""

    epoch_seconds: list[float]
    run: Callable[[list[str]], np.ndarray]


def our_classifier(texts: list[str], labels: list[int]) -> Trained:
    result = train.classifier(MINILM, texts, labels, **OURS)
    return Trained(_seconds(result), lambda x: np.array([[y["0"], y["1"]] for y in result(x)]))


def our_embedder(headlines: list[str], bodies: list[str]) -> Trained:
    result = train.embedder(MINILM, headlines, bodies, **OURS)
    return Trained(_seconds(result), result.encode)


def _seconds(result: Any) -> list[float]:
    return [epoch["seconds"] for epoch in result.history[1:]]


def their_classifier(texts: list[str], labels: list[int]) -> Trained:
    import torch
    import transformers

    torch.manual_seed(0)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load(MINILM, dtype=torch.float32).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    ids = [*map(torch.tensor, tokenizer(texts)["input_ids"])]

    def loss_of(batch: np.ndarray) -> Any:
        targets = torch.tensor([labels[i] for i in batch]).to(DEVICE, non_blocking=True)
        return model(**_padded(ids, batch), labels=targets).loss

    @torch.no_grad()
    def run(texts: list[str]) -> np.ndarray:
        return model(**tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)).logits.cpu()

    return Trained(_fit(model, loss_of, len(texts)), run)


def their_embedder(headlines: list[str], bodies: list[str]) -> Trained:
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    torch.manual_seed(0)
    model = SentenceTransformer(MINILM, device=DEVICE, model_kwargs={"dtype": torch.float32})
    loss, cut = MultipleNegativesRankingLoss(model), {"max_length": model.max_seq_length}
    columns = [
        [*map(torch.tensor, model.tokenizer(texts, truncation=True, **cut)["input_ids"])]
        for texts in (headlines, bodies)
    ]

    def loss_of(batch: np.ndarray) -> Any:
        return loss([_padded(ids, batch) for ids in columns], None)

    return Trained(_fit(model, loss_of, len(bodies)), model.encode)


def _padded(ids: list[Any], batch: np.ndarray) -> dict[str, Any]:
    import torch

    padded = torch.nn.utils.rnn.pad_sequence([ids[i] for i in batch], batch_first=True)
    padded = padded.to(DEVICE, non_blocking=True)
    return {"input_ids": padded, "attention_mask": (padded != 0).long()}


def _fit(model: Any, loss_of: Callable[[np.ndarray], Any], count: int) -> list[float]:
    """Each epoch's time, in a bare loop, which is quicker than either library's trainer."""
    import torch
    import transformers

    steps, seconds = EPOCHS * -(-count // BATCH), []
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    for epoch in range(EPOCHS):
        start, order = time.perf_counter(), np.random.default_rng(epoch).permutation(count)
        for batch in np.split(order, range(BATCH, count, BATCH)):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
                loss = loss_of(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        torch.get_device_module(DEVICE).synchronize()
        seconds.append(time.perf_counter() - start)
    model.eval()
    return seconds


def accuracy(trained: Trained, texts: list[str], labels: list[int]) -> float:
    return np.mean(np.asarray(trained.run(texts)).argmax(1) == labels)


def recall(trained: Trained, headlines: list[str], bodies: list[str]) -> float:
    nearest = (trained.run(headlines) @ trained.run(bodies).T).argmax(1)
    return np.mean(nearest == np.arange(len(bodies)))


# The corpus, both ways to train on it, and the score.
TASKS = {
    "Classifier": (corpora.sentences, our_classifier, their_classifier, accuracy, "accuracy"),
    "Embedder": (corpora.headlines, our_embedder, their_embedder, recall, "recall at 1"),
}


def compare(name: str, limit: int | None = None) -> Iterator[list[str]]:
    """Both train on the same four fifths of the examples, and are scored on the rest."""
    corpus, ours, theirs, score, score_name = TASKS[name]
    columns = corpus()
    order = np.random.default_rng(0).permutation(len(columns[0]))[:limit]
    unseen, seen = (
        [[column[i] for i in part] for column in columns]
        for part in np.split(order, [len(order) // 5])
    )

    def measure(fit: Callable[..., Trained]) -> dict[str, float]:
        start = time.perf_counter()
        trained = fit(*seen)
        return {
            "an epoch, in s": statistics.median(trained.epoch_seconds[1:]),
            "the whole run, with loading and compiling, in s": time.perf_counter() - start,
            f"held-out {score_name}, in %": 100 * score(trained, *unseen),
        }

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* cut to max_length")
        mine, other = measure(ours), measure(theirs)
    for row, value in mine.items():
        yield [f"{name}: {row}", *(f"{x:.3g}" for x in (value, other[row], value / other[row]))]


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Fine-tuning MiniLM-L6", "jaxops", "PyTorch", "Ours/PyTorch"]
    for name in filter(wanted, TASKS if ON_GPU else ()):
        import sentence_transformers  # noqa: F401  So that importing is not timed.

        yield from compare(name)
