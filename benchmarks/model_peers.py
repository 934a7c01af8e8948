"""Wall times of the whole model in plain JAX, in transformers, and in the libraries of `peers`."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
from model import SETTINGS, SPAN, WIDTH, WORDS, bert, compiled, random_bert, with_gradients
from timing import ON_GPU, random, wall_time

Shape = tuple[int, int]

# Each with whether it takes gradients.
ROWS = [((32, 512), False), ((32, 512), True), ((4, 4096), False), ((1, 128), False)]


def _plain_jax(shape: Shape, backward: bool) -> float:
    model = partial(bert, relative=random((2 * SPAN, WIDTH), jnp.bfloat16))
    arguments = random_bert(), random((*shape, WIDTH), jnp.bfloat16)
    return wall_time(*compiled(with_gradients(model) if backward else model, *arguments))


def _in_torch(
    shape: Shape, backward: bool, model_class: Any = None, adapt: Callable[..., Any] = lambda m: m
) -> float:
    import torch
    from transformers import DebertaV2Config, DebertaV2Model

    with torch.device("cuda"):
        model = (model_class or DebertaV2Model)(DebertaV2Config(**SETTINGS))
        ids = torch.randint(1, WORDS, shape)
    model = adapt(model.to(torch.bfloat16).eval())

    def run() -> None:
        with torch.set_grad_enabled(backward):
            out = model(ids).last_hidden_state
        if backward:
            torch.autograd.grad(out, list(model.parameters()), out.detach())
        torch.cuda.synchronize()

    time = wall_time(run)
    torch.cuda.empty_cache()
    return time


def _with_torch_compile(shape: Shape, backward: bool) -> float:
    import torch

    return _in_torch(shape, backward, adapt=partial(torch.compile, dynamic=False))


def _flashdeberta(shape: Shape, backward: bool) -> float:
    from flashdeberta import FlashDebertaV2Model

    return _in_torch(shape, backward, FlashDebertaV2Model)


def _disentangled_flash(shape: Shape, backward: bool) -> float:
    from disentangled_flash import optimize_deberta

    options = {"inference": False} if backward else {"sequence_lengths": shape[1]}
    return _in_torch(
        shape, backward, adapt=partial(optimize_deberta, assume_unpadded=True, **options)
    )


# Each with the package that it needs.
PEERS: dict[str, tuple[Callable[[Shape, bool], float], str]] = {
    "Plain JAX": (_plain_jax, "jax"),
    "transformers": (_in_torch, "transformers"),
    "with torch.compile": (_with_torch_compile, "transformers"),
    "FlashDeBERTa": (_flashdeberta, "flashdeberta"),
    "DisentangledFlash": (_disentangled_flash, "disentangled_flash"),
}


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Other models", "Shape", *PEERS]
    for shape, backward in ROWS:
        row = ["forward and backward" if backward else "forward", f"{shape[0]}x{shape[1]}"]
        if ON_GPU and wanted(" ".join(row)):
            yield row + [
                f"{time(shape, backward):.0f}"
                if importlib.util.find_spec(package)
                else "not installed"
                for time, package in PEERS.values()
            ]
