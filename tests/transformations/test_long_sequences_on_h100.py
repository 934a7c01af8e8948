"""What the XLA:GPU compiler makes of ring attention and of key splitting."""

import functools
import math
import re

import h100
import jax
import jax.numpy as jnp
import pytest
from checks import needs_kernels
from rings import mesh_of, on_mesh

import jaxops

pytestmark = needs_kernels

HEAD, SHARE = (12, 64), 2048


def described(mesh, shape, *axes, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))


@functools.cache
def gradient_step(devices):
    mesh, length = mesh_of(h100.devices(devices), sequence=devices), devices * SHARE
    tokens = described(mesh, (1, length, *HEAD), None, "sequence")
    mask = described(mesh, (1, length), None, "sequence", dtype=jnp.int32)
    table = described(mesh, (512, *HEAD))

    def step(mask, cotangent, *arrays):
        out, pull_back = jax.vjp(functools.partial(on_mesh(mesh), mask=mask), *arrays)
        return out, pull_back(cotangent)

    return jax.jit(step).lower(mask, *[tokens] * 4, table, table).compile()


def largest_copy(hlo):
    """The most elements that an instruction moves without computing anything."""
    shapes = re.findall(r" = \w+\[([\d,]+)\]\S* (?:copy|transpose|pad)\(", hlo)
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def test_the_ring_has_kernels_and_no_gathers_or_copies():
    hlo = gradient_step(4).as_text()
    assert set(re.findall(r'custom_call_target="jaxops_(\w+)_v\d', hlo)) == {
        "flash_disentangled_attention_forward",
        "flash_disentangled_attention_backward",
        "attention_update_forward",
    }
    assert not re.search("all-gather|all-to-all", hlo)
    assert largest_copy(hlo) < SHARE * math.prod(HEAD)


def test_permutes_overlap_the_kernels():
    in_flight, overlapped = 0, []
    for line in gradient_step(4).as_text().splitlines():
        in_flight += " collective-permute-start(" in line and '"is_sync":true' not in line
        in_flight -= " collective-permute-done(" in line and in_flight > 0
        if kernel := re.search(r'custom_call_target="jaxops_flash\w+_(\w+ward)_v', line):
            overlapped.append((kernel[1], in_flight > 0))
    # The last forward step has nothing left to send.
    assert sorted(overlapped) == (
        [("backward", True)] * 4 + [("forward", False)] + [("forward", True)] * 3
    )


def test_memory_stays_level_as_length_and_devices_double():
    def bytes_on_a_device(devices):
        memory = gradient_step(devices).memory_analysis()
        return (
            memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        )

    sizes = [bytes_on_a_device(devices) for devices in (2, 4, 8)]
    # A ring of two has no step that both receives sums and sends a block.
    assert sizes[1] <= 1.2 * sizes[0]
    assert sizes[2] <= 1.1 * sizes[1]


@pytest.mark.parametrize("batch", [1, 2])
def test_key_splitting_is_one_launch_that_copies_no_keys(batch):
    mesh = mesh_of(h100.devices(1), data=1)
    q, k = (described(mesh, (batch, length, *HEAD)) for length in (64, 65536))
    table = described(mesh, (512, *HEAD))
    compiled = jax.jit(jaxops.flash_disentangled_attention).lower(q, k, k, table, table).compile()
    attention, merge = h100.kernel_calls(compiled.as_text())["forward"]
    assert attention["k"].shape[:2] == (batch, 8 // batch)
    assert "go" in merge
    assert compiled.memory_analysis().temp_size_in_bytes < k.size * k.dtype.itemsize


def test_key_splitting_gathers_neither_batch_nor_heads():
    mesh = mesh_of(h100.devices(4), data=2, heads=2)
    q, k = (described(mesh, (2, n, *HEAD), "data", None, "heads") for n in (64, 8192))
    table = described(mesh, (512, *HEAD), None, "heads")
    gradient = jax.grad(lambda *x: jaxops.flash_disentangled_attention(*x).sum(), range(5))
    hlo = jax.jit(gradient).lower(q, k, k, table, table).compile().as_text()
    assert h100.kernel_calls(hlo)["forward"][0]["k"].shape == (1, 4, 1, 6, 2048, 64)
    assert not re.search("all-gather|all-to-all|collective-permute", hlo)
