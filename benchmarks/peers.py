"""The other ways to compute DeBERTa's attention: plain JAX, and two PyTorch libraries if installed.

pip install flashdeberta disentangled-flash
"""

import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import plain
from attention import SHAPES, SPAN, Case, attention_time
from timing import ON_GPU, REPEATS, check_agreement

import jaxops


def _flashdeberta(case: Case) -> Callable[..., Any]:
    from flashdeberta.ops.flash_attention import flash_attention_with_disentangled as attend

    scale = (3 * case.head_dim) ** -0.5
    return lambda q, k, v, pos_q, pos_k: attend(
        q, k, v, None, pos_k, pos_q, False, scale, SPAN, 2 * SPAN
    )


def _disentangled_flash(case: Case) -> Callable[..., Any]:
    import torch
    from disentangled_flash.position import SharedPositionPlanCache, pad_position_table
    from disentangled_flash.training._kernels import training_attention

    plans = SharedPositionPlanCache(
        position_buckets=SPAN, max_relative_positions=2 * SPAN, position_embedding_size=SPAN
    )
    plan = plans.compact(case.length, torch.device("cuda"))
    mask = torch.ones(case.batch, case.length, dtype=torch.bool, device="cuda")

    def attend(q: Any, k: Any, v: Any, pos_q: Any, pos_k: Any) -> Any:
        tables = (pad_position_table(table[0, :, plan.active_slots]) for table in (pos_k, pos_q))
        out = training_attention(
            *(q, k, v, *tables, plan.delta_to_local, mask),
            score_scale=(3 * case.head_dim) ** -0.5,
            has_padding=False,
            strict_fp32=False,
            gradient_band=plan.gradient_band,
        )
        return out.unflatten(-1, (case.heads, case.head_dim)).transpose(1, 2)

    return attend


_LIBRARIES = {"flashdeberta": _flashdeberta, "disentangled_flash": _disentangled_flash}


def _library_time(library: str, case: Case, given: list[jax.Array], backward: bool) -> str:
    if not ON_GPU or not importlib.util.find_spec(library):
        return "not installed"
    import torch

    attend = _LIBRARIES[library](case)

    def heads_first(x: jax.Array) -> Any:
        """Both want that layout, so they get it for free."""
        tensor = torch.tensor(np.asarray(x, np.float32)).to("cuda", torch.bfloat16)
        return tensor.reshape(-1, *x.shape[-3:]).transpose(1, 2).contiguous()

    arrays = [heads_first(x).requires_grad_(backward) for x in given]
    theirs = attend(*arrays).detach()
    ours = heads_first(jaxops.flash_disentangled_attention(*given))
    check_agreement(ours.float().cpu(), theirs.float().cpu())
    cotangent = torch.randn_like(theirs)

    def run() -> None:
        out = attend(*arrays)
        if backward:
            torch.autograd.grad(out, arrays, cotangent)

    times = []
    for _ in range(1 + REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The GPU waits here while Python queues the call, so the events time its kernels alone.
        torch.cuda._sleep(10_000_000)
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return f"{1e3 * statistics.median(times[1:]):.0f}"


def _plain_ways(case: Case, backward: bool) -> list[Callable[..., Any]]:
    shifts = [plain.attention_by_shift, plain.attention_with_shift_as_bias]
    if not backward:
        return [*shifts, plain.attention_by_gather]
    # The gather's gradient takes minutes, and at 8192 tokens the shift's takes most of the memory.
    return shifts if case.length < 8192 else []


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Attention", "Shape", "jaxops", "Plain JAX", "FlashDeBERTa", "DisentangledFlash"]
    for case in (Case(*shape) for shape in SHAPES):
        for name, backward in ("forward", False), ("forward and backward", True):
            if not wanted(f"{name} {case}"):
                continue
            arrays, ways = case.arrays(), _plain_ways(case, backward)
            for way in ways:
                check_agreement(jaxops.flash_disentangled_attention(*arrays), jax.jit(way)(*arrays))
            time = partial(attention_time, arrays=arrays, backward=backward)
            ours = time(jaxops.flash_disentangled_attention)
            best_plain = min((f"{time(way):.0f}" for way in ways), key=float, default="")
            libraries = (_library_time(library, case, arrays, backward) for library in _LIBRARIES)
            yield [name, str(case), f"{ours:.0f}", best_plain, *libraries]

    name, case = "float32 forward, portable", Case(*SHAPES[1])
    if wanted(f"{name} {case}"):
        time = partial(attention_time, arrays=case.arrays(jnp.float32), backward=False)
        portable = partial(jaxops.flash_disentangled_attention, implementation="xla")
        times = time(portable), time(plain.attention_by_gather)
        yield [name, str(case), *(f"{t:.0f}" for t in times), "", ""]
