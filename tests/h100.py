"""The XLA:GPU compiler for H100s, on a machine without one, and a reader for what it gives."""

import dataclasses
import functools
import importlib.util
import math
import re

import jax
import pytest
from jax.experimental import topologies

_TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 }
  memory_bandwidth: 3350000000000 l2_cache_size: 52428800 device_memory_size: 80000000000
}
platform_name: "CUDA" device_description_str: "NVIDIA H100"
"""


def devices(count):
    if jax.default_backend() != "cpu":
        pytest.skip("compiling for absent GPUs needs JAX_PLATFORMS=cpu")
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs jax-cuda13-plugin, for the XLA:GPU compiler")
    return _topology(count).devices


@functools.cache
def _topology(count):
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_TARGET, topology=f"1x1x{count}"
    )


@dataclasses.dataclass(frozen=True)
class Buffer:
    shape: tuple[int, ...]
    # Axes from the outermost in memory to the innermost.
    memory_order: tuple[int, ...]


def kernel_calls(hlo):
    """The buffers, by name, of each call to a handler in a compiled module, by its direction."""
    calls = {}
    for line in hlo.splitlines():
        if target := re.search(r'custom_call_target="jaxops_\w+_(forward|backward)_v', line):
            results = re.search(r" = (.*?) custom-call\(", line)[1]
            operands = re.search(r"operand_layout_constraints=\{(.*?\})\}", line)[1]
            names = " ".join(re.findall(r'(?:operand|result)_names = \\?"(.*?)\\?"', line)).split()
            buffers = dict(zip(names, _buffers(operands + results), strict=True))
            calls.setdefault(target[1], []).append(buffers)
    return calls


def all_reduced_elements(hlo):
    results = re.findall(r" = (.*?) all-reduce(?:-done)?\(", hlo)
    return sum(math.prod(buffer.shape) for buffer in _buffers(" ".join(results)))


def instructions(hlo):
    """The kinds of instruction in the entry computation that launch something."""
    kinds = set(re.findall(r"[\])}] ([\w-]+)\(", hlo[hlo.index("\nENTRY") :]))
    return kinds - {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


def _buffers(text):
    for shape, layout in re.findall(r"\w+\[([\d,]*)\](?:\{([\d,]*))?", text):
        yield Buffer(_numbers(shape), _numbers(layout)[::-1])


def _numbers(text):
    return tuple(map(int, re.findall(r"\d+", text)))
