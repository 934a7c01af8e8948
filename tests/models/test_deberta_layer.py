"""DebertaLayer as a Flax module: its tree, masks, dtypes, dropout and errors."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxops.models import DebertaConfig, DebertaLayer

CONFIG = DebertaConfig(
    hidden_size=32,
    num_attention_heads=2,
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

call = jax.jit(DebertaLayer.__call__)


def make_layer(implementation=None, config=CONFIG, **options):
    """A layer in eval mode, with biases that are not zero."""
    layer = DebertaLayer(config, implementation=implementation, rngs=nnx.Rngs(0), **options)
    rng = np.random.default_rng(2)
    for path, parameter in nnx.to_flat_state(nnx.state(layer, nnx.Param)):
        if path[-1] == "bias":
            parameter[...] = jnp.asarray(rng.normal(0, 0.2, parameter.shape), parameter.dtype)
    layer.eval()
    return layer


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
        np.testing.assert_allclose(packed[:, text], call(layer, HIDDEN[:, text], TABLE), atol=1e-5)


def test_a_row_of_padding_has_finite_results_and_gradients(implementation):
    mask = np.array([[True] * 12, [False] * 12])
    graph, parameters, rest = nnx.split(make_layer(implementation), nnx.Param, ...)

    def loss(parameters):
        return (nnx.merge(graph, parameters, rest)(HIDDEN, TABLE, mask) * HIDDEN).sum()

    for leaf in jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(parameters)):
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


def test_float16_survives_products_that_overflow_before_scaling(implementation):
    layer = make_layer(implementation, dtype=jnp.float16)
    for projection in (layer.attention.self.query_proj, layer.attention.self.key_proj):
        projection.bias[...] = jnp.full(32, 70.0)  # 16 * 70 * 70 > 65504
    assert np.isfinite(call(layer, HIDDEN, TABLE, MASK)).all()


def test_replaced_projections_are_called(implementation):
    adapted, merged = make_layer(implementation), make_layer(implementation)

    def projections(layer):
        return [(layer.attention.self, "query_proj"), (layer.output, "dense")]

    for (owner, name), (twin, _) in zip(projections(adapted), projections(merged), strict=True):
        lora = nnx.LoRALinear(
            32, 32, lora_rank=2, b_initializer=nnx.initializers.normal(0.2), rngs=nnx.Rngs(1)
        )
        setattr(owner, name, lora)
        plain = getattr(twin, name)
        plain.kernel[...] = lora.kernel[...] + lora.lora.lora_a[...] @ lora.lora.lora_b[...]
        plain.bias[...] = lora.bias[...]
    np.testing.assert_allclose(
        call(adapted, HIDDEN, TABLE, MASK), call(merged, HIDDEN, TABLE, MASK), atol=1e-4
    )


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
