"""DebertaLayer as a Flax module: its tree, masks, dtypes, dropout and errors."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tiny_deberta import filled, quick_jit

from jaxops.models import DebertaConfig, DebertaLayer

CONFIG = DebertaConfig(
    hidden_size=32,
    num_attention_heads=1,
    intermediate_size=32,
    relative_attention=True,
    pos_att_type="p2c|c2p",
    position_buckets=4,
    max_position_embeddings=8,
    share_att_key=True,
    initializer_range=0.2,
)
HIDDEN = np.random.default_rng(0).standard_normal((2, 12, 32), np.float32)
TABLE = np.random.default_rng(1).standard_normal((8, 32), np.float32)
MASK = np.array([[1] * 12, [0] * 2 + [1] * 7 + [0] * 3])

call = quick_jit(DebertaLayer.__call__)


def make_layer(implementation="xla", config=CONFIG, **options):
    """A layer in eval mode, with biases that are not zero. The flash kernels need 16 bits."""
    options.setdefault("dtype", "float16" if implementation == "cuda" else "float32")
    build = functools.partial(DebertaLayer, config, implementation=implementation, **options)
    return filled(lambda: build(rngs=nnx.Rngs(0)))


def assert_close(actual, expected):
    tolerance = 2e-2 if actual.dtype == jnp.float16 else 1e-4
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=tolerance)


def parameter_names(layer):
    return {".".join(path) for path, _ in nnx.to_flat_state(nnx.state(layer, nnx.Param))}


def test_parameter_tree():
    projections = [f"attention.self.{name}_proj" for name in ("query", "key", "value")]
    projections += ["attention.output.dense", "intermediate.dense", "output.dense"]
    norms = ["attention.output.LayerNorm", "output.LayerNorm"]
    v3 = {f"{name}.{leaf}" for name in projections for leaf in ("kernel", "bias")}
    v3 |= {f"{name}.{leaf}" for name in norms for leaf in ("scale", "bias")}
    assert parameter_names(make_layer()) == v3

    v1 = v3 - {"attention.self.key_proj.bias"} | {
        "attention.self.pos_key_proj.kernel",
        "attention.self.pos_query_proj.kernel",
        "attention.self.pos_query_proj.bias",
    }
    config = dataclasses.replace(CONFIG, model_type="deberta")
    assert parameter_names(make_layer(config=config)) == v1


def test_packed_texts_give_what_they_give_alone(implementation):
    layer = make_layer(implementation)
    packed = call(layer, HIDDEN, TABLE, np.array([[0] + [1] * 5 + [2] * 5 + [0]] * 2))
    for text in (slice(1, 6), slice(6, 11)):
        assert_close(packed[:, text], call(layer, HIDDEN[:, text], TABLE))


def test_a_row_of_padding_has_finite_results_and_gradients(implementation):
    mask = np.array([[True] * 12, [False] * 12])
    graph, parameters, rest = nnx.split(make_layer(implementation), nnx.Param, ...)

    def loss(parameters):
        return (nnx.merge(graph, parameters, rest)(HIDDEN, TABLE, mask) * HIDDEN).sum()

    for leaf in jax.tree.leaves(quick_jit(jax.value_and_grad(loss))(parameters)):
        assert np.isfinite(leaf).all()


@pytest.mark.parametrize(
    ("dtype", "param_dtype"),
    [("bfloat16", "float32"), ("bfloat16", "bfloat16"), ("float16", "bfloat16")],
)
def test_narrow_dtypes_stay_close_to_float32(implementation, dtype, param_dtype):
    layer = make_layer(implementation, dtype=dtype, param_dtype=param_dtype)
    parameters = nnx.state(layer, nnx.Param)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(parameters)} == {param_dtype}
    exact = make_layer("xla")
    nnx.update(exact, jax.tree.map(lambda leaf: leaf.astype(jnp.float32), parameters))

    result = call(layer, HIDDEN, TABLE, MASK)
    assert result.dtype == dtype
    np.testing.assert_allclose(
        np.float32(result), call(exact, HIDDEN, TABLE, MASK), atol=12 * float(jnp.finfo(dtype).eps)
    )


@functools.cache
def gradients_under_attention_dropout(implementation, dtype):
    config = dataclasses.replace(CONFIG, hidden_dropout_prob=0.0)
    layer = make_layer(implementation, config, dtype=dtype)
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)

    def loss(parameters, hidden, table):
        layer = nnx.merge(graph, parameters, rest)
        result = layer(hidden, table, MASK, deterministic=False, rngs=nnx.Rngs(0))
        return (result * HIDDEN[::-1] * MASK[..., None]).sum()

    return jax.tree.leaves(quick_jit(jax.grad(loss, (0, 1, 2)))(parameters, HIDDEN, TABLE))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_gradients_stay_close_to_float32(implementation, dtype):
    narrow = gradients_under_attention_dropout(implementation, dtype)
    for one, exact in zip(narrow, gradients_under_attention_dropout("xla", "float32"), strict=True):
        assert np.linalg.norm(one - exact) < 8 * float(jnp.finfo(dtype).eps) * np.linalg.norm(exact)


def test_asking_for_weights_does_not_change_the_result(implementation):
    layer = make_layer(implementation)
    hidden, weights = quick_jit(lambda: layer(HIDDEN, TABLE, MASK, output_attentions=True))()
    assert_close(hidden, call(layer, HIDDEN, TABLE, MASK))
    assert_close(weights.sum(-1), MASK[:, None])


def test_cuda_refuses_flash_attention_in_float32():
    with pytest.raises(TypeError, match=r"flash_disentangled_attention.*float16"):
        traced = call.trace(make_layer("cuda", dtype="float32"), HIDDEN, TABLE)
        traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("output_attentions", [False, True])
def test_float16_survives_products_that_overflow_before_scaling(implementation, output_attentions):
    layer = make_layer(implementation, dtype=jnp.float16)
    for projection in (layer.attention.self.query_proj, layer.attention.self.key_proj):
        projection.bias[...] = jnp.full(32, 70.0)  # 32 * 70 * 70 > 65504
    results = quick_jit(lambda: layer(HIDDEN, TABLE, MASK, output_attentions=output_attentions))()
    assert all(np.isfinite(result).all() for result in jax.tree.leaves(results))


def test_replaced_projections_are_called(implementation):
    adapted, merged = make_layer(implementation), make_layer(implementation)

    def projections(layer):
        return [
            (layer.attention.self, "query_proj"),
            (layer.intermediate, "dense"),
            (layer.output, "dense"),
        ]

    for (owner, name), (twin, _) in zip(projections(adapted), projections(merged), strict=True):
        lora = filled(lambda: nnx.LoRALinear(32, 32, lora_rank=2, rngs=nnx.Rngs(0)))
        setattr(owner, name, lora)
        plain = getattr(twin, name)
        plain.kernel[...] = lora.kernel[...] + lora.lora.lora_a[...] @ lora.lora.lora_b[...]
        plain.bias[...] = lora.bias[...]
    assert_close(call(adapted, HIDDEN, TABLE, MASK), call(merged, HIDDEN, TABLE, MASK))


def test_modes_and_keys_decide_dropout(implementation):
    layer = make_layer(implementation)
    run = functools.partial(layer, HIDDEN, TABLE)
    undropped, dropped = run(), run(deterministic=False, rngs=nnx.Rngs(0))
    assert not np.allclose(dropped, undropped, atol=1e-2)
    layer.train()
    np.testing.assert_array_equal(run(deterministic=True), undropped)
    np.testing.assert_array_equal(run(rngs=nnx.Rngs(0)), dropped)
    assert not np.allclose(run(rngs=nnx.Rngs(1)), dropped, atol=1e-2)
    assert not np.allclose(run(), run(), atol=1e-2), "the layer's own keys did not advance"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"hidden": HIDDEN[0]}, ValueError, r"hidden must have shape \[B, S, 32\]"),
        ({"rel_embeddings": TABLE[:4]}, ValueError, r"rel_embeddings .* \(8, 32\), but got \(4,"),
        ({"rel_embeddings": None}, ValueError, "rel_embeddings .* but got None"),
        ({"mask": np.ones((2, 1, 12, 12), bool)}, ValueError, r"mask must have shape \[B, S\]"),
        ({"mask": np.float32(MASK)}, TypeError, "mask must be bool or integer"),
        ({"rngs": np.zeros(2, np.uint32)}, TypeError, r"nnx.Rngs\(dropout=key\)"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        call(make_layer(), **{"hidden": HIDDEN, "rel_embeddings": TABLE} | arguments)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": np.ones(32)}, "no tensor 'layer.attention.output.LayerNorm.bias'"),
        ({"layer.attention.output.LayerNorm.bias": np.ones(1)}, r"\(32,\), but .* has \(1,\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tensors, message):
    with pytest.raises(ValueError, match=message):
        DebertaLayer.from_state_dict(CONFIG, tensors, prefix="layer.")
