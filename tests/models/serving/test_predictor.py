"""`Predictor` gives each text what transformers gives it alone, in input order."""

import ast
import functools
import re

import families
import jax
import numpy as np
import pytest
from families import every_family
from flax import nnx
from tiny_deberta import filled

from jaxops import models
from jaxops._engine import inputs
from jaxops._engine.ladder import Size
from jaxops.models import AutoModel, Predictor

V3 = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 32,
    "max_position_embeddings": 16,
    "position_biased_input": False,
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 6,
    "share_att_key": True,
    "initializer_range": 0.2,
}
# Everything through which a text could notice its place in a row, or its neighbours.
ABSOLUTE = {"position_biased_input": True, "type_vocab_size": 2, "conv_kernel_size": 3}
CLASSIFIER = "ForSequenceClassification"


def random_lists(lengths, bound=50):
    random = np.random.default_rng(0)
    return [random.integers(0, bound, length).tolist() for length in lengths]


def small_classifier(**fields):
    config = models.DebertaConfig(**V3 | fields)
    return models.DebertaForSequenceClassification(config, rngs=nnx.Rngs(0))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Makes a random model, and a function that runs one text through it in transformers."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")

    @functools.cache
    def load(head, **fields):
        torch.manual_seed(0)
        config = transformers.DebertaV2Config(**V3 | fields)
        theirs = getattr(transformers, f"DebertaV2{head}")(config).eval()
        # Biases and scales all start alike, so two could be swapped unseen.
        for parameter in theirs.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        folder = tmp_path_factory.mktemp(head)
        theirs.save_pretrained(folder)

        @torch.no_grad()
        def alone(ids, types=None):
            output = theirs(torch.tensor([ids]), token_type_ids=types and torch.tensor([types]))
            if head == "ForQuestionAnswering":
                return np.stack([output.start_logits[0], output.end_logits[0]], axis=-1)
            return output[0][0].numpy()

        return getattr(models, f"Deberta{head}").from_pretrained(folder), alone

    return load


def assert_all_close(results, expected):
    assert len(results) == len(expected)
    for result, value in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, value, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "head", ["Model", CLASSIFIER, "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM"]
)
def test_every_head_gives_a_text_what_it_gives_alone(load, head):
    model, alone = load(head)
    texts = random_lists([5, 24, 1, 9, 3, 17, 9, 2, 12, 23, 7, 7, 4, 20, 11, 16, 6])
    assert_all_close(Predictor(model, [(2, 24)])(texts), [alone(text) for text in texts])


@pytest.mark.parametrize(
    "lengths", [[3], [8], [9], [40], [1] * 50, [40, 2, 16, 17, 5], [*range(1, 30), 4, 4]]
)
def test_texts_return_in_order_from_several_shapes(load, several_shapes, lengths):
    _, alone = load(CLASSIFIER)
    texts = random_lists(lengths)
    assert_all_close(several_shapes(iter(texts)), [alone(text) for text in texts])


def test_a_large_batch_and_its_small_remainder(load):
    model, alone = load(CLASSIFIER)
    texts = random_lists([30] * 21)
    assert_all_close(Predictor(model, [(1, 32), (20, 32)])(texts), [alone(text) for text in texts])


@pytest.fixture(scope="module")
def several_shapes(load):
    return Predictor(load(CLASSIFIER)[0], [(1, 8), (4, 16), (1, 40)])


def test_one_text_under_a_mesh_that_the_model_is_not_on(load, several_shapes):
    _, alone = load(CLASSIFIER)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        found = several_shapes([[1, 7, 2]])
    assert_all_close(found, [alone([1, 7, 2])])


def test_token_types_absolute_positions_and_truncation(load):
    model, alone = load("ForTokenClassification", **ABSOLUTE)
    lengths = [5, 16, 30, 9, 17, 2]
    texts, types = random_lists(lengths), random_lists(lengths, bound=2)
    predictor = Predictor(model, [(2, 40)], too_long="truncate")

    def cut(text):
        return text if len(text) <= 16 else text[:15] + text[-1:]

    assert_all_close(predictor(texts, types), list(map(alone, map(cut, texts), map(cut, types))))
    assert_all_close(predictor(texts), [alone(cut(text)) for text in texts])
    assert list(map(len, texts)) == lengths


def test_types_are_ignored_by_a_model_without_them(load, several_shapes):
    _, alone = load(CLASSIFIER)
    assert_all_close(several_shapes([[1, 7, 2]], [[0, 1, 1]]), [alone([1, 7, 2])])


def test_nothing_compiles_after_warmup(compilations):
    predictor = Predictor(small_classifier(type_vocab_size=2), [(3, 16), (1, 8), (1, 8)])
    predictor.warmup()
    assert compilations() == 2 * jax.local_device_count()
    for lengths in [], [1], [16], [2] * 40, range(1, 17):
        assert len(predictor(random_lists(lengths))) == len(lengths)
        assert len(predictor(random_lists(lengths), random_lists(lengths, 2))) == len(lengths)
    assert compilations() == 2 * jax.local_device_count()


def test_a_first_call_compiles_one_program_and_has_no_dropout(compilations):
    model = small_classifier(hidden_dropout_prob=0.5)
    model.train()
    first, second = Predictor(model)([[1, 7, 2], [1, 7, 2]])
    np.testing.assert_allclose(first, second, atol=1e-5)
    assert compilations() == 1


@pytest.mark.parametrize("progress", [False, True])
def test_progress_counts_texts_on_standard_error(capsys, progress):
    Predictor(small_classifier(), [(1, 8)], progress=progress)(random_lists([5] * 7))
    out, err = capsys.readouterr()
    assert not out
    assert "7/7" in err if progress else not err


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([[[1], []]], ValueError, r"texts\[1\] is empty"),
        ([[[1], [50, 2]]], ValueError, r"texts\[1\] must hold ids in \[0, 50\), but holds 50"),
        ([[[1, -1]]], ValueError, r"texts\[0\] must hold ids in \[0, 50\), but holds -1"),
        ([np.array([[1, 2], [3, 2**32 + 1]])], ValueError, r"texts\[1\] must hold ids in"),
        ([np.array([[1, -1]])], ValueError, r"texts\[0\] must hold ids in"),
        ([np.ma.masked_equal([[1, -7]], -7)], TypeError, r"texts\[0\] must be a flat list"),
        ([np.ones((1, 2))], TypeError, r"texts\[0\] must be a flat list of integers"),
        ([np.ones((1, 0), int)], ValueError, r"texts\[0\] is empty"),
        ([["It rained."]], TypeError, r"texts\[0\] must be a flat list .* 'It rained.'"),
        ([[1, 7, 2]], TypeError, r"texts\[0\] must be a flat list .* one list for each text"),
        ([[[[1, 7, 2]]]], TypeError, r"texts\[0\] must be a flat list"),
        ([[[1], [1] * 9]], ValueError, r"texts\[1\] has 9 tokens, .* shape holds 8.*truncate"),
        ([[[1], [1]], [[0]]], ValueError, "a list for each of the 2 texts, but has 1"),
        ([[[1, 2]], [[0]]], ValueError, r"token_type_ids\[0\] must be as long as its text"),
        ([[[1]], [[2]]], ValueError, r"token_type_ids\[0\] must hold ids in \[0, 2\)"),
    ],
)
def test_bad_texts_are_named(arguments, error, message):
    with pytest.raises(error, match=f"Predictor: .*{message}"):
        Predictor(small_classifier(type_vocab_size=2), [(1, 8)])(*arguments)


def test_a_text_cannot_outrun_absolute_positions():
    with pytest.raises(ValueError, match="has 17 tokens, but the model has 16 positions"):
        Predictor(small_classifier(position_biased_input=True))([[1] * 17])


@pytest.mark.parametrize("shapes", [[], 512, (32, 512), [(0, 8)], [(1, 8.0)], [(1, 2, 3)], "1x8"])
def test_bad_shapes_are_refused(shapes):
    with pytest.raises(ValueError, match=r"shapes must be a list of \(rows, length\) pairs"):
        Predictor(small_classifier(), shapes)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match=r"too_long must be .* but got 'cut'"):
        Predictor(small_classifier(), too_long="cut")
    with pytest.raises(TypeError, match=r"model must be one of jaxops.models.* but got str"):
        Predictor("cross-encoder/nli-deberta-v3-xsmall")


PADDED = np.array([[1, 7, 8, 2], [1, 9, 2, 0], [0, 0, 1, 2]])


@pytest.mark.parametrize("types", [0, 2])
def test_a_mask_is_not_taken_for_token_types(load, types):
    model, alone = load(CLASSIFIER, **ABSOLUTE if types else {})
    predictor, mask = Predictor(model, [(2, 8)]), (PADDED != 0).astype(int)
    for rows in slice(3), slice(2, 3), *[slice(1)] * bool(types):
        with pytest.raises(ValueError, match=r"looks like an attention mask.*attention_mask="):
            predictor(PADDED[rows], mask[rows])
    with pytest.warns(UserWarning, match="the texts look padded"):
        predictor(PADDED[:2])
    results = predictor(PADDED, PADDED == 2, attention_mask=mask)
    texts = [[i for i in row if i] for row in PADDED.tolist()]
    assert_all_close(results, [alone(text, [int(i == 2) for i in text]) for text in texts])


def test_the_advice_for_a_long_text_can_be_followed(load):
    (model, alone), texts = load(CLASSIFIER), random_lists([20] * 3 + [600])
    with pytest.raises(ValueError, match=r"Pass shapes=\[.*\(1, 640\)\]") as error:
        Predictor(model)(texts)
    shapes = ast.literal_eval(re.search(r"shapes=(.*\])", str(error.value))[1])
    assert_all_close(Predictor(model, shapes)(texts), [alone(text) for text in texts])


def test_the_remainder_of_a_large_call_compiles_nothing_more(compilations):
    predictor = Predictor(small_classifier(), [(1, 8), (1, 32), (8, 32)], devices=jax.devices()[:1])
    assert len(predictor(random_lists([8] * 65))) == 65
    assert compilations() == 1


@every_family
def test_a_batch_may_outrun_the_table_of_positions(family, implementation):
    dtype, tolerance = ("float16", 3e-2) if implementation == "cuda" else ("float32", 1e-4)
    model = families.load(family, CLASSIFIER, dtype=dtype, implementation=implementation)
    ids = np.tile(families.IDS[:, :13], (20, 1))
    expected = families.in_torch(families.saved(family, CLASSIFIER)[0], ids).logits.detach()
    np.testing.assert_allclose(Predictor(model)(ids), expected, atol=tolerance)


def test_a_text_that_overflows_is_named_and_spoils_no_other(load, implementation):
    model, alone = load(CLASSIFIER)
    dtype, tolerance = ("float16", 3e-2) if implementation == "cuda" else ("float32", 1e-4)
    broken = type(model)(model.config, dtype=dtype, implementation=implementation, rngs=nnx.Rngs(0))
    nnx.update(broken, nnx.state(model, nnx.Param))
    table = broken.deberta.embeddings.word_embeddings.embedding
    table.set_value(table[...].at[49].set(np.inf))
    texts = [[1, 5, 2], [1, 49, 2], [1, 6, 7, 2]]
    with pytest.warns(RuntimeWarning, match=r"texts \[1\] are not finite"):
        first, _, last = Predictor(broken, [(1, 16)])(texts)
    np.testing.assert_allclose([first, last], [alone(texts[0]), alone(texts[2])], atol=tolerance)


class Summed(nnx.Module):
    """A user's own head, which knows nothing of packing."""

    def __init__(self, encoder):
        self.encoder, self.weight = encoder, nnx.Param(jax.numpy.float32(3))

    def __call__(self, ids, mask):
        hidden = self.encoder(ids, mask).last_hidden_state
        return self.weight * hidden.sum(1, where=mask[..., None] != 0)


class SummedByText(Summed):
    def __call__(self, ids, mask, max_texts):
        members = mask[:, None] == np.arange(1, max_texts + 1)[:, None]
        return self.weight * members @ self.encoder(ids, mask).last_hidden_state


class ByToken(Summed):
    def __call__(self, ids, mask):
        return self.weight * self.encoder(ids, mask).last_hidden_state


class WithKeyword(Summed):
    def __call__(self, ids, *, attention_mask):
        return super().__call__(ids, attention_mask)


@pytest.mark.parametrize("module", [Summed, SummedByText, ByToken, WithKeyword])
def test_a_users_own_module(load, module):
    model, alone = load("Model")
    texts = random_lists([5, 16, 1, 9, 3])
    expected = [3 * alone(x) if module is ByToken else 3 * alone(x).sum(0) for x in texts]
    assert_all_close(Predictor(module(model), [(2, 16)])(texts), expected)


def test_long_texts_do_not_pad_the_short_ones_in_a_users_module(load):
    shapes = []

    class Recording(Summed):
        def __call__(self, ids, mask):
            jax.debug.callback(lambda ids: shapes.append(ids.shape), ids)
            return super().__call__(ids, mask)

    (model, alone), texts = load("Model"), random_lists([3, 3, 3, 3, 40] * 4)
    found = Predictor(Recording(model), [(16, 4), (4, 40)])(texts)
    assert_all_close(found, [3 * alone(text).sum(0) for text in texts])
    jax.effects_barrier()
    assert sorted(shapes) == [(4, 40), (16, 4)]


@pytest.mark.parametrize("count", [1, 5])
def test_a_program_that_fails_raises_and_the_next_is_served(load, count):
    def checked(ids):
        if (ids == 49).any():
            raise KeyError("a forbidden word")
        return ids

    class Checking(Summed):
        def __call__(self, ids, mask):
            return super().__call__(jax.pure_callback(checked, jax.typeof(ids), ids), mask)

    model, alone = load("Model")
    predictor = Predictor(Checking(model), [(2, 16)])
    with pytest.raises(Exception, match="a forbidden word"):
        predictor([[1, 49, 2]] * count)
    assert_all_close(predictor([[1, 7, 2]]), [3 * alone([1, 7, 2]).sum(0)])


def test_a_result_is_the_callers_own(load):
    model, alone = load("Model")
    predictor, texts = Predictor(model, [(1, 16)]), random_lists([16, 3, 9])
    results = [predictor([text])[0] for text in texts]
    assert_all_close(results, [alone(text) for text in texts])
    assert all(x.flags.writeable and x.flags.owndata for x in results)


@pytest.mark.parametrize("count", [1, 9])
def test_results_of_more_than_a_megabyte(load, count):
    model, alone = load("ForMaskedLM", vocab_size=20_000)
    texts = random_lists([11] * count)
    assert_all_close(Predictor(model, [(1, 16)])(texts), [alone(text) for text in texts])


def test_any_channel_that_is_not_finite_in_a_rerun_is_named(load):
    class Infinite(Summed):
        def __call__(self, ids, mask):
            hidden = self.encoder(ids, mask).last_hidden_state.at[..., 1].set(np.inf)
            return jax.numpy.where(mask[..., None] != 0, hidden, -np.inf)

    with pytest.warns(RuntimeWarning, match=r"texts \[0, 1\] are not finite"):
        Predictor(Infinite(load("Model")[0]), [(2, 16)])([[1, 7, 2], [1, 8, 2]])


@pytest.mark.parametrize("dtype", ["bool", "int4", "float8_e4m3fn", "bfloat16", "int32"])
def test_a_module_may_return_any_dtype(dtype):
    class IsOdd(Summed):
        def __call__(self, ids, mask):
            return (ids % 2).astype(dtype)

    (found,) = Predictor(IsOdd(bert()), [(1, 8)])([[2, 5, 3]])
    assert (found.dtype, found.tolist()) == (dtype, [0, 1, 1])


def test_deleting_live_arrays_harms_no_later_predictor(load):
    model, alone = load(CLASSIFIER)
    Predictor(model, [(1, 13)])([[1, 7, 2]])
    for array in jax.live_arrays():
        if array.shape == inputs.shape_of(Size.packed(1, 13, 4)):
            array.delete()
    assert_all_close(Predictor(model, [(1, 13)])([[1, 8, 2]]), [alone([1, 8, 2])])


def bert(**fields):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
    fields |= {"model_type": "bert", "num_hidden_layers": 1}
    return filled(lambda: AutoModel.from_config(sizes | fields, rngs=nnx.Rngs(0)))


def test_types_that_a_module_cannot_take_are_refused():
    with pytest.raises(ValueError, match="no parameter named token_type_ids"):
        Predictor(Summed(bert()))([[2, 5, 3, 6, 3]], [[0, 0, 0, 1, 1]])


def test_a_module_gets_types_that_its_encoder_has_no_use_for():
    class Types(Summed):
        def __call__(self, ids, token_type_ids=None, attention_mask=None):
            return token_type_ids + 2 * attention_mask

    found = Predictor(Types(bert(type_vocab_size=0)))([[2, 5, 3, 6, 3]], [[0, 0, 0, 1, 1]])
    assert found[0].tolist() == [2, 2, 2, 3, 3]


def test_a_text_must_fit_every_encoder_of_a_module():
    module = Summed(bert(max_position_embeddings=16))
    module.other = bert(max_position_embeddings=8)
    with pytest.raises(ValueError, match="the model has 8 positions"):
        Predictor(module)([[2] * 9])
