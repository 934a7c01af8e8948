"""Every op beside plain JAX, off the other suites' shapes. It lists each op's worst points."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import memory_bound
import plain
from memory_bound import HEAD_DIM, SPAN, Case, Point
from timing import random

import jaxops

WORDS = 8192
LISTED = 2  # for each op, besides all points at which it loses
POINTS = [
    Point(*point, WORDS)
    for point in [
        (1, 16, 384, jnp.float16),
        (1, 127, 1536, jnp.bfloat16),
        (1, 512, 768, jnp.float16),
        (1, 4096, 384, jnp.bfloat16),
        (2, 2047, 512, jnp.float16),
        (3, 601, 1024, jnp.bfloat16),
        (16, 65, 640, jnp.float16),
        (32, 257, 1536, jnp.bfloat16),
        (256, 16, 1280, jnp.float16),
        (256, 63, 384, jnp.bfloat16),
    ]
]
# Tuning the GEMMs of plain attention would take minutes, so they are cuBLAS's first choice.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def attention(at: Point) -> Case:
    heads = (at.width // HEAD_DIM, HEAD_DIM)
    shapes = [(at.batch, at.length, *heads)] * 3 + [(2 * SPAN, *heads)] * 2
    arrays = tuple(random(shape, at.dtype) for shape in shapes)
    return Case(jaxops.flash_disentangled_attention, plain.attention_by_shift, arrays)


# Each with the longest length at which its gradients are timed. Past it, plain JAX's are too slow.
OPS: dict[str, tuple[Callable[[Point], Case], int]] = {
    "flash_disentangled_attention": (attention, 4096),
    "disentangled_attention": (memory_bound.scores, 1024),
    "embed_layer_norm": (memory_bound.embeddings, 4096),
    "bert_emb_layer_norm": (memory_bound.bert_embeddings, 4096),
    "skip_layer_norm": (memory_bound.skip_layer_norm, 4096),
    "skip_layer_norm_interleaved": (memory_bound.interleaved, 0),
    "bias_gelu": (memory_bound.bias_gelu, 4096),
    "attention_update": (memory_bound.attention_update, 4096),
}


def _label(at: Point) -> str:
    return f"{at.batch}x{at.length}x{at.width} {jnp.dtype(at.dtype)}"


def _compiled(op: str, at: Point, wanted: Callable[[str], bool]) -> dict[str, Case]:
    """The op's cases at one point, by the names of their rows."""
    make, longest_backward = OPS[op]
    names = [op, f"{op} +backward"] if at.length <= longest_backward else [op]
    names = [name for name in names if wanted(f"{name} {_label(at)}")]
    if not names:
        return {}
    forward, options = make(at), UNTUNED if make is attention else None

    def compiled(case: Case) -> Case:
        lowered = (jax.jit(function).lower(*case.arguments) for function in (case.ours, case.plain))
        ours, theirs = (program.compile(options) for program in lowered)
        return Case(ours, theirs, case.arguments)

    return {name: compiled(forward if name == op else forward.with_backward()) for name in names}


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Sweep", "Batch x tokens x width", "jaxops", "Plain JAX", "Ours/plain"]
    with ThreadPoolExecutor() as pool:
        jobs = [(at, pool.submit(_compiled, op, at, wanted)) for op in OPS for at in POINTS]
    # Nothing is timed until all is compiled, since the compiler runs kernels too.
    rows: dict[str, dict[Point, Case]] = {}
    for at, job in jobs:
        for name, case in job.result().items():
            rows.setdefault(name, {})[at] = case
    for name, cases in rows.items():
        timed = [(*case.times(), _label(at)) for at, case in cases.items()]
        for rank, (ours, theirs, label) in enumerate(sorted(timed, key=lambda t: t[1] / t[0])):
            if rank < LISTED or ours > theirs:
                yield [name, label, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"]
