"""Steps on packed batches follow transformers' on the same texts padded."""

import copy

import jax
import numpy as np
import optax
import pytest
from families import auto, each_kind, in_torch, load, saved
from flax import nnx

from jaxops.models import Epoch, add_lora, pack

CLASSIFIER, TAGGER = "ForSequenceClassification", "ForTokenClassification"
_random = np.random.default_rng(0)
TEXTS = [_random.integers(2, 30, n) for n in _random.integers(1, 20, 120)]
LABELS = {
    CLASSIFIER: _random.integers(3, size=len(TEXTS)),
    TAGGER: np.array([_random.integers(3, size=len(text)) for text in TEXTS], object),
}


def their_loss(model, head, indices):
    torch = pytest.importorskip("torch")

    def padded(lists, fill):
        return np.stack([np.pad(x, (0, 24 - len(x)), constant_values=fill) for x in lists])

    ids, labels = padded([TEXTS[i] for i in indices], 0), LABELS[head][indices]
    labels = padded(labels, -100) if head == TAGGER else labels
    return in_torch(model, ids, np.int64(ids != 0), labels=torch.tensor(labels)).loss


def our_loss(model, packed, targets, max_texts=None):
    options = {"max_texts": max_texts} if max_texts else {}
    logits = model(packed.input_ids, packed.attention_mask, **options).logits
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0))
    return losses.mean(where=targets >= 0)


@each_kind
@pytest.mark.parametrize("head", [CLASSIFIER, TAGGER])
def test_a_packed_step_has_the_loss_and_gradients_of_a_padded_one(tmp_path, family, head):
    indices, model = np.arange(7), load(family, head)
    packed, labels = pack(TEXTS[:7], 32, rows=5), LABELS[head][:7]

    def loss_of(model):
        if head == TAGGER:
            return our_loss(model, packed, packed.spread(labels, -1))
        logits = packed.per_text(model(*packed[:2], max_texts=8).logits)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = nnx.jit(nnx.value_and_grad(loss_of))(model)
    theirs = copy.deepcopy(saved(family, head)[0])
    expected = their_loss(theirs, head, indices)
    expected.backward()
    np.testing.assert_allclose(loss, expected.item(), 1e-5)
    # Saving gives the gradients transformers' names.
    nnx.update(model, gradients)
    model.save_pretrained(tmp_path)
    named = type(theirs).from_pretrained(tmp_path).state_dict()
    for name, parameter in theirs.named_parameters():
        if parameter.grad is not None:
            np.testing.assert_allclose(named[name], parameter.grad, 1e-3, 2e-5, err_msg=name)


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v2"])
@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.filterwarnings("ignore:Could not find a config file")
def test_an_epoch_of_adamw_follows_transformers_and_compiles_once(tmp_path, family, with_lora):
    torch, model = pytest.importorskip("torch"), load(family, CLASSIFIER)
    folder = saved(family, CLASSIFIER)[1]
    theirs = auto(CLASSIFIER, pytest.importorskip("transformers")).from_pretrained(folder)
    if with_lora:
        add_lora(model, rngs=nnx.Rngs(0))
        model.save_adapter(tmp_path)
        peft = pytest.importorskip("peft")
        theirs = peft.PeftModel.from_pretrained(theirs, tmp_path, is_trainable=True).eval()
    optimizer = nnx.Optimizer(model, optax.adamw(1e-3, weight_decay=0.01), wrt=nnx.Param)
    their_optimizer, traces = torch.optim.AdamW(theirs.parameters(), 1e-3, weight_decay=0.01), []

    @nnx.jit
    def step(model, optimizer, packed, targets):
        traces.append(jax.tree.map(np.shape, packed))
        loss, gradients = nnx.value_and_grad(our_loss)(model, packed, targets, epoch.max_texts)
        optimizer.update(model, gradients)
        return loss

    epoch = Epoch(TEXTS, 32, batch_size=6, seed=0)
    for indices, packed in epoch:
        targets = packed.by_row(LABELS[CLASSIFIER][indices], epoch.max_texts, -1)
        expected = their_loss(theirs, CLASSIFIER, indices)
        expected.backward()
        their_optimizer.step()
        their_optimizer.zero_grad()
        np.testing.assert_allclose(
            step(model, optimizer, packed, targets), expected.item(), 0, 1e-3
        )
    assert (len(epoch), len(traces)) == (20, 1)


def test_an_epoch_has_each_text_once_in_one_shape_and_an_order_of_its_seed():
    def order(seed):
        epoch = Epoch(TEXTS, 32, batch_size=7, seed=seed, row_multiple=4)
        for indices, (ids, mask, spans) in epoch:
            assert ids.shape == (epoch.rows, 32) and epoch.rows % 4 == 0
            assert mask.max() <= epoch.max_texts
            for index, (row, start, stop) in zip(indices, spans, strict=True):
                np.testing.assert_array_equal(ids[row, start:stop], TEXTS[index])
        return np.concatenate([indices for indices, _ in epoch]).tolist()

    assert order(0) == order(0) != order(1)
    assert sorted(order(0)) == order(None) == list(range(len(TEXTS)))


def test_what_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="the texts need 2 rows of 4 tokens, but rows is 1"):
        pack([[1, 2, 3], [4, 5]], 4, rows=1)
    packed = pack([[1, 2], [4, 5]], 4)
    with pytest.raises(ValueError, match="text 1 has 2 tokens"):
        packed.spread([[0, 0], [0]], -1)
    with pytest.raises(ValueError, match="rows of up to 2 texts do not fit"):
        packed.per_text(np.zeros((1, 1, 3)))
