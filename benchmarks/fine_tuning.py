"""MiniLM learns sentiment in bfloat16 with dropout: by examples/fine_tune.py, and transformers."""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import corpora
import jax
import numpy as np
from feeding import MINILM
from timing import ON_GPU

from jaxops.models import AutoModelForSequenceClassification, Predictor
from jaxops.text import tokenize

sys.path.append(str(Path(__file__).parents[1] / "examples"))

EPOCHS, BATCH, RATE = 3, 32, 5e-5


class Data(NamedTuple):
    ids: list[np.ndarray]
    labels: np.ndarray


class Outcome(NamedTuple):
    """`ends` has the clock's time at the start, after the first step and after each epoch."""

    ends: list[float]
    logits: np.ndarray


def _is_end(step: int, seen: Data) -> bool:
    return step == 1 or step % -(-len(seen.ids) // BATCH) == 0


def ours(model: Any, seen: Data, unseen: Data) -> Outcome:
    import fine_tune
    import training

    arguments = argparse.Namespace(
        lora=False, epochs=EPOCHS, batch_per_device=BATCH // jax.device_count(), learning_rate=RATE
    )
    run = training.Run(model, fine_tune.loss_of, arguments, len(seen.ids))
    ends = [time.perf_counter()]

    def after_step() -> None:
        if _is_end(run.step, seen):
            jax.block_until_ready(run.state)
            ends.append(time.perf_counter())

    types = list(map(np.zeros_like, seen.ids))
    run.train(fine_tune.batches(seen.ids, types, seen.labels, arguments), after_step)
    return Outcome(ends, np.stack(Predictor(model, [(32, 512)])(unseen.ids)))


def theirs(seen: Data, unseen: Data) -> Outcome:
    import torch
    import transformers

    def logits_of(texts: list[np.ndarray]) -> Any:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(x) for x in texts], True).long()
        ids = ids.to("cuda", non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            return model(ids, ids != 0).logits.float()

    torch.manual_seed(0)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load(MINILM, dtype=torch.float32).cuda().train()
    orders = (np.random.default_rng(seed).permutation(len(seen.ids)) for seed in range(EPOCHS))
    batches = [order[i : i + BATCH] for order in orders for i in range(0, len(order), BATCH)]
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(
        optimizer, len(batches) // 10, len(batches)
    )
    ends = [time.perf_counter()]
    for step, batch in enumerate(batches, start=1):
        labels = torch.tensor(seen.labels[batch]).long().to("cuda", non_blocking=True)
        torch.nn.functional.cross_entropy(
            logits_of([seen.ids[i] for i in batch]), labels
        ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if _is_end(step, seen):
            torch.cuda.synchronize()
            ends.append(time.perf_counter())
    model.eval()
    with torch.no_grad():
        return Outcome(ends, logits_of(unseen.ids).cpu().numpy())


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Fine-tuning MiniLM-L6", "jaxops", "transformers", "Ours/transformers"]
    if not ON_GPU or not wanted("MiniLM-L6"):
        return
    texts, labels = corpora.sentences()
    model = AutoModelForSequenceClassification.from_pretrained(MINILM, dtype="bfloat16")
    ids, order = tokenize(model, texts, 512)[0], np.random.default_rng(0).permutation(len(texts))
    unseen, seen = (
        Data([ids[i] for i in part], np.int32(labels)[part])
        for part in np.split(order, [len(order) // 5])
    )
    both = ours(model, seen, unseen), theirs(seen, unseen)

    def epoch(outcome: Outcome) -> float:
        return statistics.median(b - a for a, b in itertools.pairwise(outcome.ends[1:]))

    for name, measure in {
        "An epoch, in s": epoch,
        "The first step, with compiling, in s": lambda x: x.ends[1] - x.ends[0],
        "Held-out accuracy, in %": lambda x: 100 * np.mean(x.logits.argmax(1) == unseen.labels),
    }.items():
        mine, other = map(measure, both)
        yield [name, f"{mine:.3g}", f"{other:.3g}", f"{mine / other:.3g}"]
