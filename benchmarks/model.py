"""A model the size of deberta-v3-base in bfloat16, beside a BERT of that size in plain JAX."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import plain
from flax import nnx
from timing import ON_GPU, integers, microseconds, random, wall_time

from jaxops.models import DebertaConfig, DebertaForSequenceClassification, Predictor

LAYERS, HEADS, WIDTH, WORDS = 12, 12, 768, 128_100
CONFIG = DebertaConfig(
    hidden_size=WIDTH,
    intermediate_size=4 * WIDTH,
    num_attention_heads=HEADS,
    num_hidden_layers=LAYERS,
    vocab_size=WORDS,
    relative_attention=True,
    position_buckets=256,
    pos_att_type="p2c|c2p",
    share_att_key=True,
    norm_rel_ebd="layer_norm",
    position_biased_input=False,
)
_weights = partial(random, dtype=jnp.bfloat16, scale=0.03)


def random_deberta() -> DebertaForSequenceClassification:
    def with_weights(leaf: Any) -> jax.Array:
        if leaf.dtype != jnp.bfloat16:
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return jax.random.key(0) if is_key else jnp.zeros(leaf.shape, leaf.dtype)
        return _weights(leaf.shape, scale=1 if leaf.ndim == 1 else 0.03)

    dtypes = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    abstract = nnx.eval_shape(
        lambda: DebertaForSequenceClassification(CONFIG, **dtypes, rngs=nnx.Rngs(0))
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


def bert(layers: list[dict[str, Any]], hidden: jax.Array) -> jax.Array:
    """The yardstick: cuDNN's attention, no position terms and no embeddings."""

    def dense(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        return x @ kernel + bias

    for layer in layers:
        qkv = dense(hidden, *layer["qkv"]).reshape(*hidden.shape[:2], 3, HEADS, -1)
        context = jax.nn.dot_product_attention(
            *jnp.unstack(qkv, axis=2), implementation="cudnn" if ON_GPU else "xla"
        )
        attended = dense(context.reshape(hidden.shape), *layer["attended"])
        hidden = plain.layer_norm(attended + hidden, *layer["norm1"])
        expanded = jax.nn.gelu(dense(hidden, *layer["up"]), approximate=False)
        hidden = plain.layer_norm(dense(expanded, *layer["down"]) + hidden, *layer["norm2"])
    return hidden


def _compile(function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """The compiled function of flat arguments, followed by those."""
    leaves, tree = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))
    return flat.lower(*leaves).compile(), *leaves


def _with_gradients(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    def both(parameters: Any, inputs: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda parameters: function(parameters, inputs), parameters)
        return out, pull_back(out)

    return both


def programs(model: Any, wanted: Callable[[str], bool]) -> dict[tuple[str, str], list[Any]]:
    """For each row, our compiled call and the yardstick's."""
    layers, frozen = random_bert(), model.deberta.for_inference()
    graph, parameters, rest = nnx.split(model.deberta, nnx.Param, ...)

    def infer(encoder: Any, ids: jax.Array) -> jax.Array:
        return encoder(ids).last_hidden_state

    train = _with_gradients(lambda parameters, ids: infer(nnx.merge(graph, parameters, rest), ids))
    rows = [
        ("forward", (32, 512), (infer, frozen), bert),
        ("forward and backward", (32, 512), (train, parameters), _with_gradients(bert)),
        ("forward", (4, 4096), (infer, frozen), bert),
        ("forward, wall time", (1, 128), (infer, frozen), bert),
    ]
    with ThreadPoolExecutor() as pool:
        pending = {
            (name, f"{shape[0]}x{shape[1]}"): [
                pool.submit(_compile, *ours, integers(shape, WORDS)),
                pool.submit(_compile, theirs, layers, random((*shape, WIDTH), jnp.bfloat16)),
            ]
            for name, shape, ours, theirs in rows
            if wanted(f"{name} {shape[0]}x{shape[1]}")
        }
    return {row: [future.result() for future in pair] for row, pair in pending.items()}


def _packed_and_padded(model: Any) -> tuple[float, float]:
    """The wall time to classify 2048 texts of 16 to 256 tokens, by Predictor and padded to 512."""
    rng = np.random.default_rng(0)
    texts = [rng.integers(1, WORDS, length).tolist() for length in rng.integers(16, 257, 2048)]
    ids = np.array([text + [0] * (512 - len(text)) for text in texts], np.int32).reshape(
        -1, 32, 512
    )
    classify, *leaves, _ = _compile(
        lambda model, ids: model(ids, ids != 0).logits, model.for_inference(), ids[0]
    )
    predictor = Predictor(model, shapes=[(32, 512)])
    padded = wall_time(lambda: [classify(*leaves, batch) for batch in ids], repeats=1)
    return wall_time(predictor, texts, repeats=3), padded


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    def row(name: str, shape: str, ours: float, theirs: float) -> list[str]:
        return [name, shape, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"]

    yield ["Model", "Shape", "jaxops", "Yardstick", "Ours/yardstick"]
    model = random_deberta()
    for (name, shape), pair in programs(model, wanted).items():
        time = partial(wall_time, repeats=200) if "wall" in name else microseconds
        yield row(name, shape, *(time(*program) for program in pair))
    if wanted(name := "packed against padded, wall time"):
        yield row(name, "2048 texts", *_packed_and_padded(model))
