"""Wall times of whole encoders in bfloat16, beside compiled PyTorch in a CUDA graph."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from timing import ON_GPU, check_agreement, compared, integers, random, wall_time

from jaxops.models import AutoModel, Predictor

CONFIGS: dict[str, dict[str, Any]] = {
    "BERT-base": {"model_type": "bert"},
    "BERT-large": {
        "model_type": "bert",
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
    },
    "MiniLM-L6": {
        "model_type": "bert",
        "hidden_size": 384,
        "num_hidden_layers": 6,
        "intermediate_size": 1536,
    },
    "BGE-small": {"model_type": "bert", "hidden_size": 384, "intermediate_size": 1536},
    "ModernBERT-base": {"model_type": "modernbert"},
    "DeBERTa-v3-base": {
        "model_type": "deberta-v2",
        "vocab_size": 30522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "position_biased_input": False,
        "relative_attention": True,
        "pos_att_type": "p2c|c2p",
        "position_buckets": 256,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151669,
        "hidden_size": 1024,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "intermediate_size": 3072,
        "rope_theta": 1e6,
    },
    "SmolLM2-135M": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "intermediate_size": 1536,
        "rope_theta": 1e5,
    },
    "EmbeddingGemma": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 768,
        "num_hidden_layers": 24,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "intermediate_size": 1152,
        "sliding_window": 512,
        "use_bidirectional_attention": True,
    },
}
CONFIGS["Qwen3-8B"] = CONFIGS["Qwen3-0.6B"] | {
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "intermediate_size": 12288,
}
CONFIGS["MiniLM-L6 for 250,002 words"] = CONFIGS["MiniLM-L6"] | {"vocab_size": 250_002}
# Each with whether it takes gradients.
ROWS = [
    ("BERT-base", (32, 512), False),
    ("BERT-base", (32, 512), True),
    ("BERT-large", (32, 512), False),
    ("MiniLM-L6", (128, 128), False),
    ("ModernBERT-base", (32, 512), False),
    ("ModernBERT-base", (2, 8192), False),
    ("Qwen3-0.6B", (32, 512), False),
    ("Qwen3-0.6B", (32, 512), True),
    ("EmbeddingGemma", (32, 512), False),
    ("EmbeddingGemma", (32, 512), True),
]
ONE_TEXT = [("BERT-base", 128), ("MiniLM-L6", 32), ("Qwen3-0.6B", 32)]


@functools.cache
def random_model(name: str, auto: Any = AutoModel) -> Any:
    def drawn(path: tuple[Any, ...], leaf: Any) -> jax.Array:
        if leaf.dtype != jnp.bfloat16:
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return jax.random.key(0) if is_key else jnp.zeros(leaf.shape, leaf.dtype)
        if "scale" in jax.tree_util.keystr(path):
            # Gemma adds 1 to it.
            return jnp.full(leaf.shape, CONFIGS[name]["model_type"] != "gemma3_text", leaf.dtype)
        return random(leaf.shape, leaf.dtype, 0.02)

    dtypes = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    abstract = nnx.eval_shape(lambda: auto.from_config(CONFIGS[name], **dtypes, rngs=nnx.Rngs(0)))
    model = jax.tree.map_with_path(drawn, abstract)
    model.eval()
    return model


def bound(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """The function, compiled for these arguments and with them flattened."""
    leaves, tree = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))
    return functools.partial(flat.lower(*leaves).compile(), *leaves)


def forward(model: Any, ids: jax.Array) -> list[Any]:
    return [model(ids).last_hidden_state]


def forward_and_backward(model: Any, ids: jax.Array) -> list[Any]:
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)
    out, backward = jax.vjp(lambda p: forward(nnx.merge(graph, p, rest), ids)[0], parameters)
    (gradients,) = backward(jnp.roll(out, 1, -1))
    words = dict(nnx.to_flat_state(gradients))[model._checkpoint_class.words]
    return [out, words[...], gradients]


def in_turns(
    *sides: tuple[Callable[[], Any], Callable[[Any], Any]], calls: int = 20
) -> list[float]:
    """Each `(call, wait)`'s microseconds a call, for many in a row. Turns even out the clock."""

    def turn(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return 1e6 * (time.perf_counter() - start) / calls

    turns = [[turn(*side) for side in sides] for _ in range(6)]
    return [statistics.median(times) for times in zip(*turns[1:], strict=True)]


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Encoder, wall time", "Shape", "jaxops", "PyTorch", "Ours/PyTorch"]
    if not ON_GPU:
        return
    import torch_encoders

    ready = []
    with ThreadPoolExecutor() as pool:
        for name, shape, backward in ROWS:
            row = name + " with gradients" * backward, f"{shape[0]}x{shape[1]}"
            if wanted(" ".join(row)):
                model, ids = random_model(name), integers(shape, 30000)
                program = (
                    (forward_and_backward, model) if backward else (forward, model.for_inference())
                )
                ready.append(
                    (row, pool.submit(bound, *program, ids), (model, np.asarray(ids), backward))
                )
    for row, ours, arguments in ready:
        replay, expected = torch_encoders.captured(*arguments)
        for mine, theirs in zip(ours.result()(), expected, strict=False):
            check_agreement(mine, theirs, 0.06)
        if arguments[0].config.model_type == "gemma3_text":
            # At this length cuDNN's attention with no window is the quicker baseline.
            replay, _ = torch_encoders.captured(*arguments, windows=False)
        sides = (ours.result(), jax.block_until_ready), (replay, lambda _: torch_encoders.wait())
        yield compared(*row, *in_turns(*sides))
    for name, length in ONE_TEXT:
        if wanted(f"{name} by Predictor 1x{length}"):
            model, ids = random_model(name), np.asarray(integers((1, length), 30000))
            call = functools.partial(Predictor(model, [(1, length)]), ids.tolist())
            replay, (expected,) = torch_encoders.captured(model, ids, False)
            check_agreement(call(), expected, 0.06)
            _, theirs = in_turns((call, list), (replay, lambda _: torch_encoders.wait()))
            yield compared(
                f"{name} by Predictor", f"1x{length}", wall_time(call, repeats=200), theirs
            )
