"""A task that answers at once. As a program, this is the command with that task for any model."""

import collections
import os
import signal
import sys
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

NOT_FINITE = "overflow"


def vector(text):
    return [zlib.crc32(text.encode(errors="replace")) % 2**24, len(text)]


class StandIn:
    max_length, dtype, origin, labels = 512, np.float32, ("stand-in", "commit"), ("yes", "no")

    def __init__(self):
        self.seen = []
        # Gets each call's texts first.
        self.before = lambda texts: None

    def load(self, class_name, options):
        self.class_name = class_name
        return self

    def length_for(self, **keywords):
        return self.max_length

    def run(self, items, **keywords):
        self.before(items)
        self.seen += items
        answers = np.array(list(map(vector, items)), np.float32).reshape(-1, 2)
        if self.class_name == "Classifier":
            answers = [{"no": len(text), "yes": 0.5} for text in items]
        is_finite = np.array([text != NOT_FINITE for text in items], bool)
        is_cut = np.array([len(text) > self.max_length for text in items], bool)
        return SimpleNamespace(answers=answers, is_finite=is_finite, is_cut=is_cut)


if __name__ == "__main__":
    from jaxops.cli import main
    from jaxops.cli.jobs import running
    from jaxops.cli.records import chunk

    # A shell's background jobs would otherwise ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    task = StandIn()
    task.before = lambda texts: time.sleep(600 * (os.environ.get("HANG_AT") in texts))
    task.seen = collections.deque(maxlen=0)
    chunk.CHUNK_RECORDS = int(os.environ.get("CHUNK_RECORDS", chunk.CHUNK_RECORDS))
    running.load = task.load
    status = main()
    if file := os.environ.get("PEAK_MEMORY"):
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        Path(file).write_text(peak)
    sys.exit(status)
