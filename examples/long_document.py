"""Takes training steps on documents whose tokens are split over however many devices there are.

    python examples/long_document.py
    python examples/long_document.py --model microsoft/deberta-v3-base --length 65536
    JAX_NUM_CPU_DEVICES=4 python examples/long_document.py --documents 2

The documents are random ids. docs/long-sequences.md says how to launch this on several hosts.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType

from jaxops.models import DebertaConfig
from jaxops.models import DebertaForSequenceClassification as Classifier

SMALL = DebertaConfig(
    vocab_size=1000,
    hidden_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=128,
    position_biased_input=False,
    relative_attention=True,
    pos_att_type="p2c|c2p",
    position_buckets=32,
)
LEARNING_RATE = 1e-2


def load(name: str | None) -> Classifier:
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    if name is None:
        return Classifier(SMALL, dtype=dtype, remat=True, rngs=nnx.Rngs(0))
    return Classifier.from_pretrained(name, dtype=dtype, remat=True)


def make_documents(count: int, length: int, vocab_size: int, slices: int) -> np.ndarray:
    """Ids and their mask, stacked, and padded to a length that splits evenly into `slices`."""
    ids = np.random.default_rng(0).integers(1, vocab_size, (count, length), np.int32)
    return np.pad([ids, np.ones_like(ids)], [(0, 0), (0, 0), (0, -length % slices)])


def train(model: Classifier, mesh: jax.sharding.Mesh, documents: np.ndarray, steps: int) -> None:
    """Plain gradient descent towards label 0."""
    model.split_sequence("sequence")
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss_of(params: nnx.State, documents: jax.Array, key: jax.Array) -> jax.Array:
        model = nnx.merge(graph, params, rest)
        logits = model(*documents, deterministic=False, rngs=nnx.Rngs(dropout=key)).logits
        return -jax.nn.log_softmax(logits)[:, 0].mean()

    # Every process holds the same values, and gives its devices their parts.
    whole = jax.NamedSharding(mesh, jax.P())
    params = jax.device_put(jax.device_get(params), whole)
    tokens = jax.device_put(documents, jax.NamedSharding(mesh, jax.P(None, "data", "sequence")))

    @jax.jit(out_shardings=whole, donate_argnums=0)
    def update(params: nnx.State, documents: jax.Array, step: int) -> tuple[nnx.State, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(params, documents, jax.random.key(step))
        return jax.tree.map(lambda x, dx: x - LEARNING_RATE * dx, params, gradients), loss

    with jax.set_mesh(mesh):
        for step in range(steps):
            params, loss = update(params, tokens, step)
            print(f"step {step}: loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a checkpoint; by default a small random model")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a document")
    parser.add_argument("--documents", type=int, default=1, help="each gets a ring of its own")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--distributed", action="store_true", help="join a job of several hosts")
    options = parser.parse_args()
    if options.distributed:
        jax.distributed.initialize()
    devices, count = jax.device_count(), options.documents
    if count < 1 or devices % count:
        parser.error(f"--documents must divide the {devices} devices, but is {count}.")
    if options.length < 1:
        parser.error(f"--length must be at least 1, but is {options.length}.")

    # The last axis has neighbouring devices, and so the fastest links.
    slices = devices // count
    grid = np.reshape(jax.devices(), (count, slices))
    mesh = jax.sharding.Mesh(grid, ("data", "sequence"), axis_types=(AxisType.Auto,) * 2)
    model = load(options.model)
    documents = make_documents(count, options.length, model.config.vocab_size, slices)
    print(f"{count} x {options.length} tokens, {documents.shape[2] // slices} on each device")
    train(model, mesh, documents, options.steps)


if __name__ == "__main__":
    main()
