"""Uses a pretrained DeBERTa as the encoder of a Flax Linen model, under a head of your own.

    pip install '.[models]'
    python examples/from_linen.py [--model NAME_OR_FOLDER]

The encoder's weights become ordinary Linen parameters, so `init`, `apply` and `jax.grad` work as
they do for any other module.
"""

import argparse
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops.cli import read_records
from jaxops.models import DebertaModel
from jaxops.text import tokenize

MODEL = "cross-encoder/nli-deberta-v3-xsmall"
TEXTS = ("premise", "hypothesis")
LENGTH = 64


class Encoder(nn.Module):
    """A `DebertaModel` as a Linen module. Its parameters start as the pretrained ones."""

    pretrained: DebertaModel

    @nn.compact
    def __call__(self, ids: jax.Array, mask: jax.Array, *, train: bool) -> jax.Array:
        graph, initial, rest = nnx.split(self.pretrained, nnx.Param, ...)
        params = self.param("deberta", lambda _: nnx.to_pure_dict(initial))
        model = nnx.merge(graph, params, rest)
        rngs = nnx.Rngs(dropout=self.make_rng("dropout")) if train else None
        return model(ids, mask, deterministic=not train, rngs=rngs).last_hidden_state


class Scorer(nn.Module):
    """One number for a text, from the mean of its hidden states."""

    encoder: Encoder

    @nn.compact
    def __call__(self, ids: jax.Array, mask: jax.Array, *, train: bool = False) -> jax.Array:
        hidden = self.encoder(ids, mask, train=train)
        pooled = hidden.mean(axis=1, where=mask[..., None] != 0, dtype=jnp.float32)
        return nn.Dense(1, name="head")(pooled)[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help=f"a hub name or folder; by default {MODEL}")
    name = parser.parse_args().model
    records = list(read_records(Path(__file__).with_name("pairs.jsonl"), TEXTS))
    targets = jnp.array([record.text("label") == "entailment" for record in records], jnp.float32)

    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    try:
        pretrained = DebertaModel.from_pretrained(name, dtype=dtype)
        texts, _ = tokenize(pretrained, [tuple(map(r.text, TEXTS)) for r in records], LENGTH)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {name}: {error}") from error
    ids = np.stack([np.pad(text, (0, LENGTH - len(text))) for text in texts])
    mask = np.stack([np.arange(LENGTH) < len(text) for text in texts])
    scorer = Scorer(Encoder(pretrained))
    params = scorer.lazy_init(jax.random.key(0), *jax.eval_shape(lambda: (ids, mask)))["params"]

    def loss_of(params: dict[str, Any], key: jax.Array) -> jax.Array:
        scores = scorer.apply({"params": params}, ids, mask, train=True, rngs={"dropout": key})
        return jnp.mean((scores - targets) ** 2)

    loss, gradients = jax.jit(jax.value_and_grad(loss_of))(params, jax.random.key(1))
    print(f"loss: {loss:.4f}")
    for part, tree in gradients.items():
        leaves = jax.tree.leaves(tree)
        norm = sum(jnp.vdot(leaf, leaf) for leaf in leaves) ** 0.5
        print(f"{part}: {sum(leaf.size for leaf in leaves):,} parameters, gradient norm {norm:.3g}")


if __name__ == "__main__":
    main()
