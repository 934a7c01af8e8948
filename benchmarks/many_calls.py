"""Single texts from many threads, beside a bulk job on the same device. Each answer is checked.

Python limits a process to a few thousand calls a second. To share the calls out among several,
start `python benchmarks/many_calls.py CALLS [SECONDS]` in each. It stops at whichever comes first.
"""

import faulthandler
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from encoders import random_model
from timing import ON_GPU

from jaxops.models import AutoModelForTokenClassification, Predictor

MODEL, THREADS = "MiniLM-L6", 32
# Of the logits' spread. Rounding differs with a batch's size, and another text is off by about 3.
TOLERANCE = 0.2
# If the callers stand still for this long, the process prints each thread's stack and ends.
HUNG_SECONDS = 120


def run(calls: int, seconds: float) -> list[str]:
    rng, model = np.random.default_rng(0), random_model(MODEL, AutoModelForTokenClassification)
    texts = [rng.integers(1000, 30000, length).tolist() for length in rng.integers(4, 13, 1024)]
    # Few and long, so that the bulk job keeps the device busy and leaves Python to the others.
    documents = rng.integers(1000, 30000, (64, 512))
    # It has a queue of its own, or single texts would just join its batches.
    single, bulk = Predictor(model, [(1, 32), (1, 256)]), Predictor(model, [(8, 512)])
    single.warmup()
    expected, in_bulk, is_over = bulk(texts), np.stack(bulk(documents)), threading.Event()
    bound = TOLERANCE * np.concatenate(expected).std(0).min()
    start = time.perf_counter()

    def call_in_turn(thread: int) -> tuple[int, int]:
        indices = np.random.default_rng(thread).integers(len(texts), size=-(-calls // THREADS))
        answers, wanted = [], []
        for index in indices.tolist():
            answers += single([texts[index]])
            wanted.append(expected[index])
            if len(answers) % 64 == 1:
                faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
            if time.perf_counter() - start > seconds:
                break
        errors = abs(np.concatenate(answers) - np.concatenate(wanted)).max(1)
        worst = np.maximum.reduceat(errors, np.cumsum([0, *map(len, answers[:-1])]))
        return len(answers), np.count_nonzero(~(worst < bound))

    def work_in_bulk() -> tuple[int, int]:
        done = wrong = 0
        while not is_over.is_set():
            worst = abs(np.stack(bulk(documents)) - in_bulk).max((1, 2))
            done, wrong = done + len(documents), wrong + np.count_nonzero(~(worst < bound))
        return done, wrong

    faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
    with ThreadPoolExecutor(THREADS + 1) as pool:
        job = pool.submit(work_in_bulk)
        try:
            made, wrong = np.sum([*pool.map(call_in_turn, range(THREADS))], 0)
        finally:
            is_over.set()
        taken, (done, wrong_in_bulk) = round(time.perf_counter() - start), job.result()
    faulthandler.cancel_dump_traceback_later()
    return [MODEL, *(f"{count:,}" for count in (made, THREADS, done, taken, wrong + wrong_in_bulk))]


def table(
    wanted: Callable[[str], bool], calls: int = 10**6, seconds: float = math.inf
) -> Iterator[list[str]]:
    yield ["Single texts beside a bulk job", "Calls", "Threads", "Bulk texts", "Seconds", "Wrong"]
    if ON_GPU and wanted(MODEL):
        yield run(calls, seconds)


if __name__ == "__main__":
    for row in table(bool, *map(int, sys.argv[1:])):
        print(*row, sep=" | ")
