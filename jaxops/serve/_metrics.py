"""Prometheus metrics, under the names of text-embeddings-inference."""

import bisect
import collections
import itertools
import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from jaxops.serve._call import Call

MEDIA_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_SECONDS = [round(1e-5 * 1.5**power, 7) for power in range(1, 40)]
_COUNTS = [2.0**power for power in range(21)]


class _Histogram:
    """The library's own takes a lock and scans its buckets, which a short request would feel."""

    def __init__(self, name: str, meaning: str, bounds: list[float]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, bounds
        self._counts, self._sum = [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self) -> Metric:
        bounds = *map(str, self._bounds), "+Inf"
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


class Metrics:
    def __init__(self, waiting: Callable[[], int]) -> None:
        self.requests = self._successes = 0
        self.failures: collections.Counter[str] = collections.Counter()
        self._waiting = waiting
        self._total = _Histogram("te_request_duration", "Seconds to an answer.", _SECONDS)
        self._queued = _Histogram("te_request_queue_duration", "Seconds in the queue.", _SECONDS)
        self._running = _Histogram("te_request_inference_duration", "Seconds running.", _SECONDS)
        self._lengths = _Histogram("te_request_input_length", "Tokens in an input.", _COUNTS)
        self._texts = _Histogram("te_batch_next_size", "Texts in a batch.", _COUNTS)
        self._tokens = _Histogram("te_batch_next_tokens", "Tokens in a batch.", _COUNTS)

    def on_success(self, call: Call) -> None:
        self._successes += 1
        self._total.observe(time.perf_counter() - call.started)
        self._queued.observe(call.seconds[1])
        self._running.observe(call.seconds[2])
        for count in call.token_counts:
            self._lengths.observe(count)

    def on_batch(self, texts: int, tokens: int) -> None:
        self._texts.observe(texts)
        self._tokens.observe(tokens)

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("te_request_count", "Requests to models.", self.requests)
        yield CounterMetricFamily("te_request_success", "Those answered.", self._successes)
        failures = CounterMetricFamily("te_request_failure", "Those not answered.", labels=["err"])
        for kind, count in self.failures.items():
            failures.add_metric([kind], count)
        yield failures
        yield GaugeMetricFamily("te_queue_size", "Texts in the queue.", self._waiting())
        yield from (each.family() for each in vars(self).values() if isinstance(each, _Histogram))

    def page(self) -> bytes:
        (registry := CollectorRegistry()).register(self)
        # The library ends a counter's name with this, and dashboards know TEI's without it.
        return generate_latest(registry).replace(b"_total", b"")
