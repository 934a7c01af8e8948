"""Kernels are right wherever their buffers lie, whatever those held, and however they are run."""

import concurrent.futures
import functools
import threading

import drawing
import jax.numpy as jnp
import numpy as np
import pytest
from all_ops import KERNEL_SPECS, STACK_SPECS, every_kernel
from cuda_driver import Stream
from direct_calls import bytes_of, check, requests_of, served_by
from trials import stack_trial

import jaxops
from jaxops.core import backend

_POISON = 0xFF  # in every byte, a NaN of any float type
_MARGIN = 256
_THREADS = 4
_REPEATS = 20

on_cuda = pytest.mark.parametrize("implementation", ["cuda"], indirect=True)


def for_each(trials):
    """`make_trial` is a function, so that collecting the tests draws nothing."""
    return pytest.mark.parametrize("make_trial", trials.values(), ids=trials.keys())


_REFERENCES = {
    f"{spec.name}-case{index}": functools.partial(drawing.reference, spec, index)
    for spec in KERNEL_SPECS
    for index in range(len(drawing.cases_of(spec)))
}
_VARIED = {
    f"{spec.name}-{name}": functools.partial(drawing.reference, spec, varied=name)
    for spec in KERNEL_SPECS
    for name, attribute in spec.attributes.items()
    if not attribute.required
}
_SEEDED = {
    f"{spec.name}-seed{seed}": functools.partial(drawing.seeded, spec, seed)
    for spec in KERNEL_SPECS
    for seed in range(4)
}
_STACKS = {spec.name: stack_trial for spec in STACK_SPECS}
every_trial = for_each(_REFERENCES | _VARIED | _SEEDED | _STACKS)


class Placement:
    """A request's buffers on the GPU, between margins. The `shifted` are one element off."""

    def __init__(self, stream, request, shifted=(), margin=_MARGIN):
        self.stream, self.request, self.frame = stream, request, request.frame
        self._margins = {}
        for name, buffer in request.frame.buffers.items():
            before = margin + jnp.dtype(buffer.dtype).itemsize * (name in shifted)
            start = stream.allocate(before + bytes_of(buffer) + margin)
            self.frame = self.frame.with_buffer(name, address=start + before)
            if margin:
                self._margins[name] = (start, before), (start + before + bytes_of(buffer), margin)
                stream.fill(start, before + bytes_of(buffer) + margin, _POISON)

    def fill(self, buffers, byte):
        for buffer in buffers.values():
            self.stream.fill(buffer.address, bytes_of(buffer), byte)

    def write_operands(self):
        for name, array in self.request.operands.items():
            self.stream.write(self.frame.operands[name].address, array)

    def run(self):
        self.frame.run(self.stream.handle)

    def read_outputs(self):
        """After a check that nothing else was written."""
        for name, margins in self._margins.items():
            for margin in margins:
                assert np.all(self.stream.read(*margin) == _POISON), f"a write beside {name}"
        for name, array in self.request.operands.items():
            assert self._read(name).tobytes() == array.tobytes(), f"a write to {name}"
        return {name: self._read(name) for name in self.request.outputs}

    def _read(self, name):
        buffer = self.frame.buffers[name]
        return self.stream.read(buffer.address, bytes_of(buffer))


def check_placed(trial, run=None, shifted=lambda name: False, **options):
    def serve(request):
        with Stream() as stream:
            names = list(filter(shifted, request.frame.buffers))
            placement = Placement(stream, request, names, **options)
            (run or run_once)(placement)
            return placement.read_outputs()

    with served_by(serve):
        check(trial)


def run_once(placement):
    placement.write_operands()
    placement.run()


def replay(placement):
    """Captures a graph and runs it on zeros, and only then gives it the real operands."""
    placement.write_operands()
    operands, constants = placement.frame.operands, placement.request.kernel.constants
    placement.fill({name: operands[name] for name in operands if name not in constants}, 0)
    launch = placement.stream.capture(placement.run)
    launch()
    placement.write_operands()
    placement.fill(placement.frame.results, _POISON)
    launch()


@on_cuda
@every_trial
@pytest.mark.sanitize
def test_fresh_memory_with_no_room_to_spare(implementation, make_trial):
    check_placed(make_trial(), margin=0)


@on_cuda
@every_trial
def test_outputs_and_scratch_that_held_nan(implementation, make_trial):
    check_placed(make_trial())


@on_cuda
@every_trial
def test_no_buffer_is_aligned(implementation, make_trial):
    check_placed(make_trial(), shifted=lambda name: True)


@on_cuda
@for_each(_REFERENCES)
@pytest.mark.sanitize
def test_no_buffer_is_aligned_or_has_room_to_spare(implementation, make_trial):
    def run(placement):
        # Or initcheck would take a copy to aligned memory for a use.
        placement.fill(placement.frame.results, _POISON)
        run_once(placement)

    check_placed(make_trial(), run, shifted=lambda name: True, margin=0)


@on_cuda
@for_each(_REFERENCES)
def test_one_buffer_is_not_aligned(implementation, make_trial):
    trial = make_trial()
    for name in sorted({name for request in requests_of(trial) for name in request.frame.buffers}):
        print("shifting", name)
        check_placed(trial, shifted=name.__eq__)


@on_cuda
@every_trial
def test_replay_from_a_graph(implementation, make_trial):
    check_placed(make_trial(), replay)


@on_cuda
@every_kernel
def test_replay_from_a_graph_with_no_buffer_aligned(implementation, spec):
    check_placed(drawing.reference(spec), replay, shifted=lambda name: True)


@on_cuda
def test_a_reported_error_does_not_fail_the_next_launch(implementation):
    def run(placement):
        with pytest.raises(RuntimeError, match="invalid device"):
            backend.extension.Slot(9999, [1])
        run_once(placement)

    check_placed(drawing.reference(jaxops.bias_gelu.spec), run)


def in_threads(function, spec):
    """Each thread has its own values, and not all have the same shapes."""
    cases = len(drawing.cases_of(spec))
    trials = [drawing.reference(spec, n % cases, seed=n) for n in range(_THREADS)]
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(function, trials))


@on_cuda
@every_kernel
def test_handlers_from_several_threads_and_streams(implementation, spec):
    together = threading.Barrier(_THREADS, timeout=60)

    def serve(request):
        with Stream() as stream:
            placement = Placement(stream, request)
            placement.write_operands()
            together.wait()
            for _ in range(_REPEATS):
                placement.run()
            return placement.read_outputs()

    with served_by(serve):
        in_threads(check, spec)


@on_cuda
@every_kernel
def test_jitted_ops_from_several_threads(implementation, spec):
    in_threads(lambda trial: trial.check(implementation), spec)
