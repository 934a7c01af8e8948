"""Flax's two attention layers with `flax_attention`, against themselves with their own function."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxops import flax_attention

LENGTH, HEADS, WIDTH = 12, 4, 128
KEY = jax.random.key(0)


def nnx_layer(*, is_causal=False, **options):
    """The parameters, and the layer as a function of them and of its arguments."""
    layer = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=nnx.Rngs(0), **options)
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)

    def call(parameters, *inputs, **keywords):
        layer = nnx.merge(graph, parameters, rest, copy=True)
        return layer(*inputs, is_causal=is_causal, rngs=nnx.Rngs(1), **keywords)

    return parameters, call


def linen_layer(**options):
    parameters = nn.MultiHeadDotProductAttention(HEADS).init(KEY, jnp.ones((1, WIDTH)))
    layer = nn.MultiHeadDotProductAttention(HEADS, **options)
    return parameters, functools.partial(layer.apply, rngs={"dropout": KEY})


either_layer = pytest.mark.parametrize("make_layer", [nnx_layer, linen_layer])


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, WIDTH), np.float32)


def key_mask(*batch, keys=LENGTH):
    """In floats, as Flax makes them. Every query may attend to the first key."""
    mask = np.random.default_rng(1).integers(0, 2, (*batch, 1, 1, keys)).astype(np.float32)
    mask[..., 0] = 1
    return mask


def results(layer, inputs, **keywords):
    parameters, call = layer

    @jax.jit
    def both(parameters, inputs):
        out, pull_back = jax.vjp(lambda p, xs: call(p, *xs, **keywords), parameters, inputs)
        of_parameters, of_inputs = pull_back(tokens(*out.shape[:-1], seed=2).astype(out.dtype))
        # As one vector, since the gradient of the keys' bias is nothing but rounding.
        return out, jnp.concatenate([x.ravel() for x in jax.tree.leaves(of_parameters)]), *of_inputs

    return [np.asarray(x, np.float64) for x in both(parameters, inputs)]


@pytest.fixture
def ours(implementation):
    """A layer's options. The kernels need 16 bits, and Flax's own result is always in float32."""

    def options(**keywords):
        function = functools.partial(flax_attention, implementation=implementation, **keywords)
        return {"attention_fn": function, "dtype": "float16" if implementation == "cuda" else None}

    return options


@pytest.fixture
def assert_same(implementation):
    def check(actual, expected):
        tolerance = 1e-2 if implementation == "cuda" else 1e-5
        for got, wanted in zip(actual, expected, strict=True):
            np.testing.assert_allclose(got, wanted, 0, tolerance * abs(wanted).max(), strict=True)

    return check


@either_layer
@pytest.mark.parametrize(
    ("batch", "mask"),
    [((2,), None), ((), key_mask()), ((2, 3), key_mask(2, 3)), ((2,), key_mask(1) > 0)],
    ids=["no mask", "no batch", "two batch dims", "one mask for all"],
)
def test_self_attention(make_layer, batch, mask, ours, assert_same):
    inputs = [tokens(*batch, LENGTH)]
    expected = results(make_layer(), inputs, mask=mask)
    assert_same(results(make_layer(**ours()), inputs, mask=mask), expected)


@either_layer
def test_cross_attention_in_which_a_mask_is_only_true_or_false(make_layer, ours, assert_same):
    inputs, mask = [tokens(2, 5), tokens(2, LENGTH, seed=3)], key_mask(2) * np.arange(1, LENGTH + 1)
    expected = results(make_layer(), inputs, mask=mask)
    assert_same(results(make_layer(**ours()), inputs, mask=mask), expected)


def test_nnx_with_is_causal_and_grouped_keys(ours, assert_same):
    inputs, mask, options = [tokens(2, LENGTH)], key_mask(2), {"is_causal": True, "num_kv_heads": 2}
    expected = results(nnx_layer(**options), inputs, mask=mask)
    assert_same(results(nnx_layer(**options, **ours()), inputs, mask=mask), expected)


@pytest.mark.parametrize(
    ("keywords", "left", "right"),
    [({"is_causal": True}, LENGTH, 0), ({"window": 2}, 2, 2), ({"window": (3, 1)}, 3, 1)],
    ids=str,
)
def test_linen_with_keywords_in_a_partial(keywords, left, right, ours, assert_same):
    inputs, distance = [tokens(2, LENGTH)], np.arange(LENGTH)[:, None] - np.arange(LENGTH)
    expected = results(linen_layer(), inputs, mask=(-right <= distance) & (distance <= left))
    assert_same(results(linen_layer(**ours(**keywords)), inputs), expected)


def test_scale_and_distance_bias(ours, assert_same):
    table = np.random.default_rng(4).standard_normal((HEADS, 5), np.float32)
    bias = table[:, np.clip(np.arange(LENGTH)[:, None] - np.arange(LENGTH), -2, 2) + 2]

    def theirs(q, k, v):
        return nn.dot_product_attention(q * 0.1 * (WIDTH / HEADS) ** 0.5, k, v, bias)

    inputs = [tokens(2, LENGTH)]
    actual = results(linen_layer(**ours(scale=0.1, distance_bias=table)), inputs)
    assert_same(actual, results(linen_layer(attention_fn=theirs), inputs))


@either_layer
def test_a_layer_drops_only_in_training(make_layer, ours, assert_same):
    inputs, layer = [tokens(2, LENGTH)], make_layer(dropout_rate=0.5, **ours())
    expected = results(make_layer(), inputs)
    assert_same(results(layer, inputs, deterministic=True), expected)
    assert abs(results(layer, inputs, deterministic=False)[0] - expected[0]).max() > 0.1


def test_each_entry_and_head_has_its_own_dropout(implementation):
    flat = np.zeros((2, 2, 32, 2, 32), np.float16)
    identity = flat + np.eye(32, dtype=np.float16)[:, None]
    options = {"dropout_rng": KEY, "dropout_rate": 0.5, "implementation": implementation}
    weights = np.moveaxis(flax_attention(flat, flat, identity, **options), -2, 0).reshape(8, -1)
    assert np.unique(weights).tolist() == [0, 1 / 16]
    assert len(np.unique(weights, axis=0)) == 8


def test_decoding_from_a_cache(ours, assert_same):
    x = tokens(2, 4)
    layer = nnx.MultiHeadAttention(HEADS, WIDTH, decode=True, rngs=nnx.Rngs(0), **ours())
    layer.init_cache(x.shape, ours()["dtype"] or "float32")
    steps = np.concatenate([layer(x[:, [step]]) for step in range(4)], 1, dtype=np.float64)
    assert_same([steps], results(nnx_layer(is_causal=True), [x])[:1])


def test_operands_are_cast_as_flax_casts_them():
    narrow, wide = (jnp.zeros((3, 1, 32), dtype) for dtype in ("bfloat16", "float32"))
    for dtype, expected in (None, "float32"), ("float16", "float16"):
        attend = functools.partial(flax_attention, dtype=dtype)
        assert jax.eval_shape(attend, narrow, narrow, wide).dtype == expected


@either_layer
@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"mask": np.ones((2, 1, LENGTH, LENGTH))}, r"mask .* got \(2, 1, 12, 12\).* is_causal"),
        ({"mask": np.ones((2, HEADS, 1, LENGTH))}, "mask .* by head"),
        ({"mask": np.ones((2, LENGTH))}, r"mask\[..., None, None, :\]"),
        ({"sow_weights": True}, "sow_weights=False"),
    ],
    ids=["by query", "by head", "of tokens", "sown"],
)
def test_a_call_that_the_kernel_cannot_follow(make_layer, keywords, words):
    with pytest.raises(ValueError, match=f"^flax_attention: .*{words}"):
        results(make_layer(attention_fn=flax_attention), [tokens(2, LENGTH)], **keywords)


def test_linens_einsums_are_refused_and_not_dropped():
    names = "qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"
    layer = linen_layer(attention_fn=flax_attention, **dict.fromkeys(names, lambda: jnp.einsum))
    with pytest.raises(ValueError, match="Leave out qk_attn_weights_einsum"):
        results(layer, [tokens(2, LENGTH)])


@pytest.mark.parametrize(
    ("replaced", "words"),
    [
        ({"bias": np.zeros((2, 3, 1, 1, 5))}, "bias .* distance_bias"),
        ({"key": np.zeros((3, 2, 5, 1, 32))}, r"key .* same leading dims .* \(3, 2, 5, 1, 32\)"),
        ({"query": np.zeros((1, 32))}, r"query must have shape .* \(1, 32\)"),
        ({"dropout_rate": 0.1}, "needs a dropout_rng"),
        ({"mask": np.ones(5), "is_causal": True}, "when it decodes"),
        ({"mask": np.ones(5), "window": 2}, "when it decodes.* q_offset"),
    ],
    ids=["bias", "batch", "rank", "dropout", "causal decoding", "decoding in a window"],
)
def test_a_bad_argument(replaced, words):
    keys = np.zeros((2, 3, 5, 1, 32), np.float32)
    with pytest.raises(ValueError, match=f"^flax_attention: .*{words}"):
        flax_attention(**{"query": keys[:, :, :1], "key": keys, "value": keys} | replaced)


def test_a_precision_that_would_not_be_followed(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    arrays = [np.zeros((3, 1, 32), np.float32)] * 3
    attend = functools.partial(flax_attention, precision="highest")
    assert jax.eval_shape(attend, *arrays).shape == (3, 1, 32)
    with jax.default_matmul_precision("default"), pytest.raises(ValueError, match="Set that"):
        attend(*arrays)
