"""A handler that is called directly with a wrong buffer or attribute returns an error.

Handlers check everything before they touch the GPU, so these tests need none.
"""

import contextlib
import functools
import re

import drawing
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_ops import KERNEL_SPECS, STACK_SPECS
from call_frames import INTERNAL, INVALID_ARGUMENT, HandlerError
from checks import needs_kernels
from cuda_driver import Stream
from direct_calls import bytes_of, requests_of
from trials import stack_trial

from jaxops.core import backend

pytestmark = needs_kernels

_HANDLERS = {
    f"{spec.name}_{direction}-{index}": (spec, index, direction)
    for spec in [*KERNEL_SPECS, *STACK_SPECS]
    for direction in ("forward", "backward")
    for index in range(len(drawing.cases_of(spec)))
    if getattr(spec, direction)
}


@functools.cache
def _requests(spec, index):
    return requests_of(stack_trial() if spec in STACK_SPECS else drawing.reference(spec, index))


class Handler:
    """A valid call. Without a GPU, its addresses are made up."""

    def __init__(self, spec, index, direction, stream):
        self.spec, self.kernel, self.stream = spec, getattr(spec, direction), stream
        self.name = f"{spec.name}_{direction}"
        [request] = (r for r in _requests(spec, index) if r.kernel is self.kernel)
        self.frame = request.frame
        for name, buffer in self.frame.buffers.items():
            address = 2**20
            if stream:
                # With room to spare, a wrong call that gets through fails only its own test.
                address = stream.allocate(8 * bytes_of(buffer))
                stream.fill(address, 8 * bytes_of(buffer), 0)
                if name in request.operands:
                    stream.write(address, request.operands[name])
            self.frame = self.frame.with_buffer(name, address=address)
        if "use_wgmma" in self.frame.attributes:
            # Otherwise the handler asks what the GPU is.
            self.frame = self.frame.with_attributes(use_wgmma=False)

    def run(self, frame):
        frame.run(self.stream and self.stream.handle)

    def assert_refuses(self, frame, words, fault):
        try:
            self.run(frame)
        except HandlerError as error:
            assert error.code == INVALID_ARGUMENT, f"{fault} got as far as the GPU: {error}"
            assert re.match(f"{self.name}: .*{words}", str(error)), fault
        else:
            pytest.fail(f"{fault} was accepted")


@pytest.fixture(params=_HANDLERS)
def handler(request):
    with Stream() if jax.default_backend() == "gpu" else contextlib.nullcontext() as stream:
        yield Handler(*_HANDLERS[request.param], stream)
        if stream:
            stream.wait()


def test_the_valid_call_gets_as_far_as_the_gpu(handler):
    if handler.stream:
        handler.run(handler.frame)
    elif backend.extension.driver_version():
        pytest.skip("there is a driver, but JAX does not use it")
    else:
        with pytest.raises(HandlerError, match="driver") as raised:
            handler.run(handler.frame)
        assert raised.value.code == INTERNAL


def test_a_missing_buffer(handler):
    spec, needs = handler.spec, handler.kernel
    main_output = next(iter(spec.outputs))
    required = {name for name, tensor in spec.inputs.items() if not tensor.optional}
    required |= {*needs.constants, *needs.scratch, *needs.saves, main_output, f"d_{main_output}"}
    for name in handler.frame.buffers:
        if name in required:
            handler.assert_refuses(handler.frame.without(name), "", f"a call without {name}")


def test_names_that_do_not_match_the_buffers(handler):
    for key, buffers in (
        ("operand_names", [*handler.frame.operands]),
        ("result_names", [*handler.frame.results]),
    ):
        twice = [*buffers[:-1], next(iter(handler.frame.operands))]
        for names in (buffers[:-1], [*buffers, "extra"], *[twice] * (twice != buffers)):
            frame = handler.frame.with_attributes(**{key: " ".join(names)})
            handler.assert_refuses(frame, "name", f"{key} of {names}")


def test_a_short_buffer(handler):
    for name, buffer in handler.frame.buffers.items():
        *leading, last = buffer.dims
        # The length of a forward table says how far it reaches, and scratch may have some to spare.
        if name in handler.spec.forward.constants:
            last = 1
        dims = (*leading, last // 2 if name in handler.kernel.scratch else last - 1)
        handler.assert_refuses(handler.frame.with_buffer(name, dims=dims), "", f"{name} of {dims}")


def test_a_buffer_of_absurd_size(handler):
    for name, buffer in handler.frame.buffers.items():
        for last in (-1, 2**62):
            frame = handler.frame.with_buffer(name, dims=(*buffer.dims[:-1], last))
            handler.assert_refuses(frame, re.escape(name), f"{name} with a dim of {last}")


def test_a_wrong_dtype(handler):
    for name, buffer in handler.frame.buffers.items():
        other_kind = "int32" if "float" in buffer.dtype else "float32"
        for dtype in (other_kind, "float64", "uint8"):
            frame = handler.frame.with_buffer(name, dtype=dtype)
            handler.assert_refuses(frame, "dtype", f"{name} in {dtype}")


@pytest.mark.parametrize(
    "handler", [name for name in _HANDLERS if re.match(".*emb.*_backward", name)], indirect=True
)
def test_a_16_bit_gradient_that_is_added_up_in_place(handler):
    name = f"d_{handler.kernel.accumulates[0]}"
    frame = handler.frame.with_buffer(name, dtype="float16")
    handler.assert_refuses(frame, f"{name} must be float32", f"{name} in float16")


def test_a_wrong_rank(handler):
    for name in handler.frame.buffers:
        frame = handler.frame.with_buffer(name, dims=())
        handler.assert_refuses(frame, f"{re.escape(name)}.* dims", f"a scalar for {name}")
    # The others' sizes are worked out from the first.
    name, first = next(iter(handler.frame.operands.items()))
    frame = handler.frame.with_buffer(name, dims=(*first.dims, 2))
    handler.assert_refuses(frame, "", f"{name} with one more dim")


def test_a_pointer_that_is_null_or_inside_an_element(handler):
    for name, buffer in handler.frame.buffers.items():
        for address in (0, *[buffer.address + 1] * (jnp.dtype(buffer.dtype).itemsize > 1)):
            frame = handler.frame.with_buffer(name, address=address)
            handler.assert_refuses(frame, re.escape(name), f"{name} at {address}")


def test_a_bad_attribute(handler):
    bad = {
        "operand_names": [None, 1],
        "result_names": [None, 1],
        "batch_dims": [None, "2", np.int32(2), -1, 2**62],
        "group_dims": [None, np.float32(0), -1, 2**62],
    }
    for name, attribute in handler.spec.attributes.items():
        if attribute.type == "float":
            bad[name] = ["1", np.float64(0.5), 1, *np.float32([np.nan, np.inf, -1])]
            bad[name] += [None] * (attribute.default is not None)
    for name, values in bad.items():
        for value in values:
            frame = handler.frame.with_attributes(**{name: value})
            handler.assert_refuses(frame, name, f"{name}={value!r}")
