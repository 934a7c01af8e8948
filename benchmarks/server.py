"""`jaxops serve` under `wrk`, with one text a request and JSON floats."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import corpora
from encoders import random_model
from huggingface_hub import hf_hub_download
from text import MINILM
from timing import ON_GPU
from tokenizers import Tokenizer

SECONDS, POOL = 5, 256
# For each model: where its tokenizer is from, and each row's clients and tokens.
MODELS = {
    "BGE-small": (MINILM, [(1, 8), (32, 128), (32, 512)]),
    "ModernBERT-base": ("answerdotai/ModernBERT-base", [(32, 512)]),
    "Qwen3-0.6B": (MINILM, [(32, 512)]),
}
SCRIPT = """
local requests, last = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body))
  end
end
function request()
  last = last % #requests + 1
  return requests[last]
end
function done(summary, latency)
  local errors = 0
  for _, count in pairs(summary.errors) do errors = errors + count end
  local rate = 1e6 * summary.requests / summary.duration
  print(errors, rate, latency:percentile(50), latency:percentile(99))
end
"""


def bodies(tokenizer: Tokenizer, length: int) -> list[bytes]:
    """Consecutive parts of Reuters' articles, each of `length` tokens with its special ones."""
    text, found = " ".join(" ".join(corpora.articles()).split()), []
    for start in range(0, len(text), 16 * length):
        part = text[start : start + 16 * length].partition(" ")[2]
        part = part[: tokenizer.encode(part).offsets[: length - 1][-1][1]]
        if len(tokenizer.encode(part)) == length:
            found.append(json.dumps({"inputs": part}).encode())
        if len(found) == POOL:
            return found
    raise ValueError(f"The articles have too few texts of {length} tokens.")


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[tuple[str, float]]:
    """The server's address, and the seconds from its command until it was healthy."""
    command = sys.executable, "-P", "-m", "jaxops", "serve", folder, "--port", "0"
    start, log = time.perf_counter(), folder / "log"
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            while not (address := re.search(r"Serving .* at (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"The server ended:\n{log.read_text()}")
                time.sleep(0.02)
            urllib.request.urlopen(f"{address[1]}/health").close()
            yield address[1], time.perf_counter() - start
        finally:
            process.terminate()


def under_load(address: str, folder: Path, pool: list[bytes], clients: int) -> list[float]:
    """Requests a second, and the median and 99th percentile of their times in microseconds."""
    with urllib.request.urlopen(f"{address}/embed", pool[0]) as answer:
        if "x-truncated-inputs" in answer.headers:
            raise AssertionError("The server cut a text.")
    (script := folder / "load.lua").write_text(SCRIPT)
    (file := folder / "bodies").write_bytes(b"\n".join(pool))
    for seconds in 1, SECONDS if ON_GPU else 6 * SECONDS:
        options = f"-t1 -c{clients} -d{seconds}s --timeout 60s".split()
        command = "wrk", *options, "-s", script, f"{address}/embed", "--", file
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    errors, *figures = map(float, report.splitlines()[-1].split())
    if errors:
        raise AssertionError(f"Some requests failed:\n{report}")
    return figures


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    rates, times = ["Requests a second", "Tokens a second"], ["Median, in us", "p99"]
    yield ["Over HTTP", "Clients x tokens", *rates, *times, "Healthy after, in s"]
    for name, (repository, rows) in MODELS.items():
        if not (rows := [row for row in rows if wanted(f"{name} {row[0]}x{row[1]}")]):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            random_model(name).save_pretrained(folder := Path(scratch))
            file = shutil.copy(hf_hub_download(repository, "tokenizer.json"), folder)
            (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 512}))
            tokenizer = Tokenizer.from_file(str(file))
            tokenizer.no_padding()
            tokenizer.no_truncation()
            with serving(folder):
                pass  # Which fills the cache of programs.
            with serving(folder) as (address, start_up):
                for clients, length in rows:
                    rate, *latencies = under_load(
                        address, folder, bodies(tokenizer, length), clients
                    )
                    figures = (f"{figure:,.0f}" for figure in (rate, rate * length, *latencies))
                    yield [name, f"{clients}x{length}", *figures, f"{start_up:.1f}"]
