"""A model the size of deberta-v3-base in bfloat16, beside a BERT of that size in plain JAX."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import plain
from flax import nnx
from timing import ON_GPU, compared, integers, microseconds, random

from jaxops.models import DebertaConfig, DebertaForSequenceClassification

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


def random_deberta() -> DebertaForSequenceClassification:
    def with_weights(leaf: Any) -> jax.Array:
        if leaf.dtype != jnp.bfloat16:
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return jax.random.key(0) if is_key else jnp.zeros(leaf.shape, leaf.dtype)
        return _weights(leaf.shape, scale=1 if leaf.ndim == 1 else 0.03)

    dtypes = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    abstract = nnx.eval_shape(
        lambda: DebertaForSequenceClassification(
            DebertaConfig(**SETTINGS), **dtypes, rngs=nnx.Rngs(0)
        )
    )
    model = jax.tree.map(with_weights, abstract)
    model.eval()
    return model


def random_bert() -> list[dict[str, Any]]:
    sizes = {"qkv": (1, 3), "attended": (1, 1), "up": (1, 4), "down": (4, 1)}
    return [
        {
            name: (_weights((a * WIDTH, b * WIDTH)), _weights((b * WIDTH,)))
            for name, (a, b) in sizes.items()
        }
        | {name: [_weights((WIDTH,), scale=1) for _ in range(2)] for name in ("norm1", "norm2")}
        for _ in range(LAYERS)
    ]


def bert(
    layers: list[dict[str, Any]], hidden: jax.Array, relative: jax.Array | None = None
) -> jax.Array:
    """The baseline: cuDNN's attention and no embeddings. With `relative`, a plain DeBERTa."""

    def dense(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        return x @ kernel + bias

    def project(x: jax.Array, layer: dict[str, Any]) -> tuple[jax.Array, ...]:
        return jnp.unstack(dense(x, *layer["qkv"]).reshape(*x.shape[:-1], 3, HEADS, -1), axis=-3)

    for layer in layers:
        qkv = project(hidden, layer)
        if relative is None:
            context = jax.nn.dot_product_attention(
                *qkv, implementation="cudnn" if ON_GPU else "xla"
            )
        else:
            context = plain.attention_by_shift(*qkv, *project(relative, layer)[:2])
        attended = dense(context.reshape(hidden.shape), *layer["attended"])
        hidden = plain.layer_norm(attended + hidden, *layer["norm1"])
        expanded = jax.nn.gelu(dense(hidden, *layer["up"]), approximate=False)
        hidden = plain.layer_norm(dense(expanded, *layer["down"]) + hidden, *layer["norm2"])
    return hidden


def compiled(function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """The compiled function of flat arguments, followed by those."""
    leaves, tree = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))
    return flat.lower(*leaves).compile(), *leaves


def with_gradients(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    def both(parameters: Any, inputs: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda parameters: function(parameters, inputs), parameters)
        return out, pull_back(out)

    return both


def encode(encoder: Any, ids: jax.Array) -> jax.Array:
    return encoder(ids).last_hidden_state


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Model", "Shape", "jaxops", "BERT", "Ours/BERT"]
    encoder, layers = random_deberta().deberta, random_bert()
    graph, parameters, rest = nnx.split(encoder, nnx.Param, ...)
    infer = encode, encoder.for_inference()
    train = with_gradients(lambda parameters, ids: encode(nnx.merge(graph, parameters, rest), ids))
    rows = [
        ("forward", (32, 512), infer, bert),
        ("forward and backward", (32, 512), (train, parameters), with_gradients(bert)),
        ("forward", (4, 4096), infer, bert),
    ]
    with ThreadPoolExecutor() as pool:
        pending = {
            (name, f"{shape[0]}x{shape[1]}"): [
                pool.submit(compiled, *ours, integers(shape, WORDS)),
                pool.submit(compiled, theirs, layers, random((*shape, WIDTH), jnp.bfloat16)),
            ]
            for name, shape, ours, theirs in rows
            if wanted(f"{name} {shape[0]}x{shape[1]}")
        }
    for row, pair in pending.items():
        yield compared(*row, *(microseconds(*program.result()) for program in pair))
