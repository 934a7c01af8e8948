"""Calls that wait share a batch, and one caller's trouble is its own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxops.models._serving.sharing import Sharing


class Device:
    """Doubles its requests, but holds the first batch until all the others are waiting."""

    def __init__(self, capacity, failure=None):
        self.batches, self.failure = [], failure
        self.may_finish = threading.Event()
        self.share = Sharing(self.run, 1, capacity)

    def run(self, requests, _):
        self.batches.append(sorted(requests))
        assert self.may_finish.wait(60)
        if self.failure and len(self.batches) == 2:
            raise self.failure
        return [2 * request for request in requests]

    def serve(self, count):
        with ThreadPoolExecutor(count) as pool:
            calls = []
            for request in range(count):
                calls.append(pool.submit(self.share, request + 1, 1))
                while len(self.batches) + len(self.share._queue) <= request:
                    time.sleep(0.001)
            self.may_finish.set()
        return [call.exception() or call.result() for call in calls]


@pytest.mark.parametrize(("capacity", "sizes"), [(8, [1, 6]), (4, [1, 4, 2])])
def test_a_lone_call_runs_at_once_and_those_that_waited_run_together(capacity, sizes):
    device = Device(capacity)
    assert device.serve(7) == [2, 4, 6, 8, 10, 12, 14]
    assert list(map(len, device.batches)) == sizes


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), RuntimeError()])
def test_the_others_are_served_when_the_caller_that_runs_their_batch_fails(failure):
    results = Device(8, failure).serve(5)
    assert results.count(failure) == 1
    assert all(x in (failure, 2 * request) for request, x in enumerate(results, start=1))
