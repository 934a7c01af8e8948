"""Wall times of DeBERTa-v3-base in plain JAX, transformers, and the libraries of `peers`."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import plain
from encoders import bound
from timing import ON_GPU, random, wall_time

Shape = tuple[int, int]

# Each with whether it takes gradients.
ROWS = [((32, 512), False), ((32, 512), True), ((4, 4096), False), ((1, 128), False)]


LAYERS, HEADS, WIDTH, WORDS, SPAN = 12, 12, 768, 128_100, 256
SETTINGS: dict[str, Any] = {
    "hidden_size": WIDTH,
    "intermediate_size": 4 * WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "vocab_size": WORDS,
    "relative_attention": True,
    "position_buckets": SPAN,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
_weights = partial(random, dtype=jnp.bfloat16, scale=0.03)


def random_layers() -> list[dict[str, Any]]:
    sizes = {"qkv": (1, 3), "attended": (1, 1), "up": (1, 4), "down": (4, 1)}
    return [
        {
            name: (_weights((a * WIDTH, b * WIDTH)), _weights((b * WIDTH,)))
            for name, (a, b) in sizes.items()
        }
        | {name: [_weights((WIDTH,), scale=1) for _ in range(2)] for name in ("norm1", "norm2")}
        for _ in range(LAYERS)
    ]


def deberta(layers: list[dict[str, Any]], hidden: jax.Array, relative: jax.Array) -> jax.Array:
    """In plain JAX, with no embeddings."""

    def dense(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        return x @ kernel + bias

    def project(x: jax.Array, layer: dict[str, Any]) -> tuple[jax.Array, ...]:
        return jnp.unstack(dense(x, *layer["qkv"]).reshape(*x.shape[:-1], 3, HEADS, -1), axis=-3)

    for layer in layers:
        qkv = project(hidden, layer)
        context = plain.attention_by_shift(*qkv, *project(relative, layer)[:2])
        attended = dense(context.reshape(hidden.shape), *layer["attended"])
        hidden = plain.layer_norm(attended + hidden, *layer["norm1"])
        expanded = jax.nn.gelu(dense(hidden, *layer["up"]), approximate=False)
        hidden = plain.layer_norm(dense(expanded, *layer["down"]) + hidden, *layer["norm2"])
    return hidden


def with_gradients(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    def both(parameters: Any, inputs: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda parameters: function(parameters, inputs), parameters)
        return out, pull_back(out)

    return both


def _plain_jax(shape: Shape, backward: bool) -> float:
    model = partial(deberta, relative=random((2 * SPAN, WIDTH), jnp.bfloat16))
    arguments = random_layers(), random((*shape, WIDTH), jnp.bfloat16)
    return wall_time(bound(with_gradients(model) if backward else model, *arguments))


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
