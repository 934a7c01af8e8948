"""The sparse head, against the whole logits in NumPy and in transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, exact_values, needs_kernels
from families import IDS, MASK, in_torch, load, saved
from flax import nnx

from jaxops._layers import pooling, sparse_head
from jaxops._layers.batch import Batch
from jaxops._layers.sparse_head import WordLogits, largest_weights, pooled_logits

SEGMENTS = np.array([[1] * 5 + [2] + [3] * 7 + [0] * 2, [2, 0, 1] * 5], np.int32)


@pytest.mark.parametrize("words", [50, 256, 301])
def test_the_maximum_and_its_gradients(words, monkeypatch):
    monkeypatch.setattr(sparse_head, "_MOST_LOGITS", 1000)
    random = np.random.default_rng(0)
    vectors, table = random.standard_normal((2, 15, 8)), random.standard_normal((words, 8))
    # Most maxima are negative, so padding would win if it counted.
    bias, weights = random.standard_normal(words) - 6, random.standard_normal((2, 4, words))
    vectors[SEGMENTS == 0] = 0

    expected, gradients = np.zeros_like(weights), [*map(np.zeros_like, (vectors, table, bias))]
    for row, text in np.ndindex(2, 4):
        if (own := np.flatnonzero(SEGMENTS[row] == text + 1)).size:
            logits = vectors[row, own] @ table.T + bias
            expected[row, text], winners = logits.max(0), own[logits.argmax(0)]
            np.add.at(gradients[0][row], winners, weights[row, text, :, None] * table)
            gradients[1] += weights[row, text, :, None] * vectors[row, winners]
            gradients[2] += weights[row, text]

    @jax.jit
    def run(logits):
        batch = Batch.from_mask(SEGMENTS, SEGMENTS, max_texts=4)
        pooled, pull_back = jax.vjp(lambda x: pooled_logits(x, batch, pooling.largest), logits)
        return pooled, *pull_back(jnp.float32(weights))[0]

    with jax.default_matmul_precision("highest"):
        found = run(WordLogits(*map(jnp.float32, (vectors, table, bias))))
    for ours, theirs in zip(found, (expected, *gradients), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-4)


def _logits_in_16_bits(rows, length):
    random = np.random.default_rng(0)
    shapes = (rows, length, 16), (301, 16), (301,)
    vectors, table, bias = (exact_values(random, shape) for shape in shapes)
    return WordLogits(jnp.bfloat16(vectors), jnp.bfloat16(table), jnp.float32(bias - 8))


@pytest.mark.usefixtures("as_if_on_hopper")
@pytest.mark.parametrize("path", ["xla", None])
@pytest.mark.parametrize("max_texts", [4, 2])
def test_the_weights_of_scattered_texts_and_nan_for_too_many(path, max_texts):
    segments, logits = np.tile(SEGMENTS, 9), _logits_in_16_bits(2, 9 * 15)

    @jax.jit
    def run(logits, segments):
        batch = Batch.from_mask(segments, segments, max_texts=max_texts)
        return largest_weights(logits, batch, path)

    expected = oracles.sparse_head(*logits[:2], segments - 1, max_texts, logits.bias)
    expected[segments.max(1) > max_texts] = np.nan
    assert_close(run(logits, segments), expected)


@needs_kernels
@pytest.mark.usefixtures("as_if_on_hopper")
def test_the_weights_are_one_kernel_unless_they_are_differentiated():
    def total(logits, implementation=None):
        batch = Batch.from_mask(np.ones((2, 128), np.int32), None)
        return largest_weights(logits, batch, implementation).sum()

    for function, count in (total, 1), (jax.grad(total), 0), (lambda x: total(x, "xla"), 0):
        traced = jax.jit(function).trace(_logits_in_16_bits(2, 128))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert text.count("custom_call @jaxops_sparse_head") == count


def test_neither_direction_holds_all_the_logits():
    tokens, words = 32768, 30522

    def total(logits, segments):
        batch = Batch.from_mask(segments, segments, max_texts=32)
        return pooled_logits(logits, batch, pooling.largest).sum()

    shapes = (1, tokens, 16), (words, 16), (words,)
    logits = WordLogits(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    lowered = jax.jit(jax.value_and_grad(total)).lower(logits, np.ones((1, tokens), np.int32))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * tokens * words / 10


RARER = "distilbert", "electra", "modernbert", "deberta-v2", "eurobert", "nomic_bert", "gte"


@pytest.mark.parametrize(
    "family",
    ["bert", "modernbert with biases", *(pytest.param(x, marks=pytest.mark.full) for x in RARER)],
)
def test_a_masked_lm_gives_the_operands_of_its_logits(family):
    run = jax.jit(lambda model: model._word_logits(Batch.from_mask(IDS[:2], MASK[:2])))
    with jax.default_matmul_precision("highest"):
        vectors, table, bias = jax.device_get(run(load(family, "ForMaskedLM")))
    expected = in_torch(saved(family, "ForMaskedLM")[0], IDS[:2], MASK[:2]).logits.detach().numpy()
    logits, is_real = vectors @ table.T + (0 if bias is None else bias), MASK[:2] == 1
    np.testing.assert_allclose(logits[is_real], expected[is_real], 0, 1e-4)


def test_a_decoder_that_was_replaced_is_followed_or_refused():
    model, batch = nnx.clone(load("bert", "ForMaskedLM")), Batch.from_mask(IDS[:2], MASK[:2])
    head, sizes = model.cls["predictions"], (model.config.hidden_size, model.config.vocab_size)
    decoder = nnx.Linear(*sizes, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    head.decoder = nnx.data(decoder)
    _, table, bias = jax.jit(lambda model: model._word_logits(batch))(model)
    np.testing.assert_array_equal(table.T, decoder.kernel[...])
    np.testing.assert_array_equal(bias, np.add(head.bias[...], decoder.bias[...]))

    head.decoder = nnx.LoRA(sizes[0], 2, sizes[1], base_module=decoder, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"plain nnx\.Linear decoder, not .*LoRA"):
        jax.eval_shape(lambda model: model._word_logits(batch), model)
