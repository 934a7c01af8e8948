"""Whole models give what transformers gives, and each loads what the other saves."""

import functools
import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from tiny_deberta import (
    EXTRAS,
    IDS,
    MASK,
    TYPES,
    assert_trees_close,
    our_class,
    quick_jit,
    result,
    run,
    theirs,
)

from jaxops.models import DebertaForSequenceClassification

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

XSMALL, SMALL = (f"cross-encoder/nli-deberta-v3-{size}" for size in ("xsmall", "small"))
PAIRS = [
    ("It rained all night.", "The street is dry."),
    ("A man is eating a pizza.", "A man eats something."),
    ("Bees find their way home by the angle of the sun.", "Bees are kept for honey."),
    ("Nobody told the orchestra that the concert was off.", "The orchestra knew."),
    ("She planted tomatoes, beans and a fig tree.", "She has a garden."),
    ("The committee met for six hours.", "The meeting was short."),
    ("Two dogs run through a field.", "Animals are outdoors."),
    ("The shop opens at nine.", "It sells bread."),
]
LONG_PAIR = ("The ferry leaves at dawn, unless fog hides the harbour wall. " * 42, "A boat sails.")

V1 = {"model_type": "deberta"}
CASES = {
    "v3": ("ForSequenceClassification", {"num_hidden_layers": 2, "num_labels": 3}),
    "v2 with every extra": ("ForMaskedLM", EXTRAS | {"share_att_key": False}),
    "v1": ("ForQuestionAnswering", V1 | {"position_biased_input": True, "type_vocab_size": 2}),
    "no buckets": ("ForTokenClassification", {"position_buckets": -1, "norm_rel_ebd": "none"}),
    "c2p only": ("Model", {"pos_att_type": "c2p", "max_relative_positions": 10}),
    "p2c only": ("ForMaskedLM", {"pos_att_type": "p2c", "legacy": False}),
    "no terms": ("Model", {"pos_att_type": None, "conv_kernel_size": 5, "conv_act": "gelu"}),
    "relative attention off": ("Model", {"relative_attention": False, "num_hidden_layers": 2}),
    "activations": (
        "ForSequenceClassification",
        {"hidden_act": "relu", "pooler_hidden_act": "tanh", "layer_norm_eps": 0.1},
    ),
    "v1, c2p only": ("ForMaskedLM", V1 | {"pos_att_type": "c2p", "max_relative_positions": 5}),
    "v1, v2's switches": ("ForSequenceClassification", V1 | EXTRAS | {"relative_attention": False}),
}


def load(reference, head, folder):
    reference.save_pretrained(folder)
    return our_class(head).from_pretrained(folder, implementation="xla")


def their_result(model):
    return result(model(*map(torch.as_tensor, (IDS, MASK, TYPES))))


def on_real_tokens(arrays):
    arrays = [array.detach() if torch.is_tensor(array) else array for array in arrays]
    arrays = list(map(np.asarray, arrays))
    return [array[MASK != 0] if array.shape[:2] == MASK.shape else array for array in arrays]


@pytest.mark.parametrize("case", CASES)
def test_results_and_saved_files(case, tmp_path):
    head, fields = CASES[case]
    reference = theirs(head, fields)
    expected = on_real_tokens(their_result(reference))
    model = load(reference, head, tmp_path / "theirs")
    assert_trees_close(on_real_tokens(result(run(model, IDS, MASK, TYPES))), expected, 1e-4)

    if fields.get("legacy") is False:
        pytest.importorskip("transformers", "5.27")  # 5.17 cannot load its own file of this head.
    model.save_pretrained(tmp_path / "ours")
    saved, report = type(reference).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values()), report
    assert saved.config.architectures == [type(reference).__name__]
    assert_trees_close(on_real_tokens(their_result(saved)), expected, 1e-5)


@pytest.mark.parametrize("case", list(CASES)[:3])
def test_gradient_of_every_parameter(case, tmp_path):
    head, fields = CASES[case]
    reference = theirs(head, fields)
    model = load(reference, head, tmp_path)
    outputs = their_result(reference)
    weights = [np.random.default_rng(0).normal(size=o.shape).astype("f") for o in outputs]
    for weight in weights:
        if weight.shape[:2] == MASK.shape:
            weight[MASK == 0] = 0
    torch.autograd.backward(outputs, list(map(torch.as_tensor, weights)))
    # Loaded as if they were weights, which puts them in our layout.
    gradients = {name: parameter.grad for name, parameter in reference.named_parameters()}
    expected = nnx.state(our_class(head).from_state_dict(model.config, gradients), nnx.Param)
    assert sum(g.size for g in jax.tree.leaves(expected)) == reference.num_parameters()

    def loss(model):
        outputs = result(model(IDS, MASK, TYPES))
        return sum((output * weight).sum() for output, weight in zip(outputs, weights, strict=True))

    assert_trees_close(quick_jit(nnx.grad(loss))(model), expected, atol=2e-4, rtol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("words", ["input_ids", "inputs_embeds"])
def test_hooks_for_custom_heads(words, tmp_path):
    reference = theirs(fields={"position_biased_input": True, "conv_kernel_size": 3})
    vectors = np.random.default_rng(0).standard_normal((*IDS.shape, 32), np.float32)
    inputs = {"attention_mask": np.array([[1] * 21, [0] * 4 + [1] * 17])}
    if words == "input_ids":
        inputs |= {"input_ids": IDS}
    else:
        inputs |= {"inputs_embeds": vectors, "position_ids": IDS[:1]}
    options = {"output_hidden_states": True, "output_attentions": True}
    expected = reference(**jax.tree.map(torch.as_tensor, inputs), **options)
    actual = run(load(reference, "Model", tmp_path), **inputs, **options)

    def real_rows(output):
        rows = (*output.hidden_states, *(weights.swapaxes(1, 2) for weights in output.attentions))
        return [np.asarray(array)[inputs["attention_mask"] != 0] for array in rows]

    assert_trees_close(real_rows(actual), real_rows(expected), 1e-4)


@jax.jit
def logits_of(model, ids, mask):
    return model(ids, mask).logits


@functools.cache
def tokenize(pairs):
    """Every size of v3 has the same vocabulary."""
    first, second = map(list, zip(*pairs, strict=True))
    tokens = transformers.AutoTokenizer.from_pretrained(XSMALL)(first, second, padding=True)
    return np.array(tokens["input_ids"]), np.array(tokens["attention_mask"])


@functools.cache
@torch.no_grad()
def their_logits(name, pairs, dtype="float32"):
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(name, dtype=getattr(torch, dtype))
    return model(*map(torch.as_tensor, tokenize(pairs))).logits.float().numpy()


@pytest.mark.hub(XSMALL)
@pytest.mark.parametrize(
    "name", [XSMALL, pytest.param(SMALL, marks=[pytest.mark.hub(SMALL), pytest.mark.full])]
)
def test_pretrained_logits(name):
    pairs = (LONG_PAIR, PAIRS[0])
    ids, mask = tokenize(pairs)
    assert ids.shape[1] > 530
    model = DebertaForSequenceClassification.from_pretrained(name, implementation="xla")
    assert model.config.id2label[1] == "entailment"
    assert_trees_close(logits_of(model, ids, mask), their_logits(name, pairs), 1e-3)


@pytest.mark.hub(XSMALL)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.full
def test_narrow_logits_are_as_close_to_float32_as_those_of_transformers(implementation, dtype):
    # One doubtful pair can dominate the error, so every premise meets every hypothesis.
    pairs = tuple(itertools.product(*zip(*PAIRS, strict=True)))
    model = DebertaForSequenceClassification.from_pretrained(
        XSMALL, dtype=dtype, param_dtype=dtype, implementation=implementation
    )
    logits = logits_of(model.for_inference(), *tokenize(pairs))
    exact = their_logits(XSMALL, pairs)
    assert logits.dtype == np.float32
    assert np.linalg.norm(logits - exact) <= 2 * np.linalg.norm(
        their_logits(XSMALL, pairs, dtype) - exact
    )
