"""Fine-tunes a classifier of text pairs with Optax, data-parallel over all devices, and saves it.

    pip install '.[models]' optax
    python examples/fine_tune.py examples/pairs.jsonl tuned
    python examples/classify_pairs.py --model tuned "It rained all night." "The street is dry."

Each line of the file is an object with a "premise", a "hypothesis" and the name of its "label".
The sentences and labels of pairs.jsonl are model-written, and enough only to try the script.
"""

import argparse
import tempfile
import unicodedata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from text_pairs import MODEL, Pair, encode, pad, read_pairs

from jaxops.models import DebertaForSequenceClassification as Classifier


def read_labels(pairs: list[Pair]) -> list[str]:
    """Refuses two spellings of one label, which would be trained as two classes."""
    labels = [pair.text("label").strip() for pair in pairs]
    spellings: dict[str, str] = {}
    for pair, label in zip(pairs, labels, strict=True):
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (earlier := spellings.setdefault(plain, label)) != label:
            raise SystemExit(f"{pair.origin}: label {label!r} was {earlier!r} before. Choose one.")
    return labels


def load(name: str, labels: set[str]) -> Classifier:
    """The checkpoint, with its own labels if they include these, and otherwise with these."""
    # Parameters stay in float32, since small updates vanish in bfloat16.
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    model = Classifier.from_pretrained(name, dtype=dtype)
    if labels <= set(model.config.label2id):
        return model
    if len(labels) < 2:
        raise SystemExit(f"A new classifier needs two labels or more, but got only {labels}.")
    return Classifier.from_pretrained(name, dtype=dtype, id2label=dict(enumerate(sorted(labels))))


def train(
    model: Classifier,
    inputs: np.ndarray,
    targets: np.ndarray,
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
) -> None:
    """Updates the model in place. `inputs` is `[3, pairs, length]`: ids, mask and token types."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    schedule = optax.warmup_cosine_decay_schedule(0.0, learning_rate, steps // 10, steps)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(schedule, weight_decay=0.01, mask=matrices),
    )
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss_of(
        params: nnx.State, inputs: jax.Array, targets: jax.Array, key: jax.Array
    ) -> jax.Array:
        model = nnx.merge(graph, params, rest)
        logits = model(*inputs, deterministic=False, rngs=nnx.Rngs(dropout=key)).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    # Every device holds all parameters and a share of the batch. XLA sums the gradients.
    whole = NamedSharding(mesh, P())
    shares = NamedSharding(mesh, P(None, "data")), NamedSharding(mesh, P("data"))

    @jax.jit(
        in_shardings=(whole, whole, *shares, whole), out_shardings=whole, donate_argnums=(0, 1)
    )
    def update(
        params: nnx.State, state: optax.OptState, inputs: jax.Array, targets: jax.Array, step: int
    ) -> tuple[nnx.State, optax.OptState, jax.Array]:
        key = jax.random.fold_in(jax.random.key(0), step)
        loss, gradients = jax.value_and_grad(loss_of)(params, inputs, targets, key)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    params, state = jax.device_put((params, optimizer.init(params)), whole)
    for step, batch in enumerate(shuffled_batches(len(targets), steps, batch_size), start=1):
        params, state, loss = update(params, state, inputs[:, batch], targets[batch], step)
        if step % 10 == 0 or step in (1, steps):
            print(f"step {step} of {steps}: loss {loss:.4f}", flush=True)
    if not jnp.isfinite(loss):
        raise SystemExit("Training diverged, so nothing is saved. Lower --learning-rate.")
    nnx.update(model, params)


def matrices(params: nnx.State) -> nnx.State:
    """Which parameters decay: not biases, and not LayerNorms."""
    return jax.tree.map(lambda param: param.ndim > 1, params)


def shuffled_batches(count: int, steps: int, batch_size: int) -> np.ndarray:
    """`[steps, batch_size]` indices, which run through one shuffled epoch after another."""
    random, total = np.random.default_rng(0), steps * batch_size
    epochs = [random.permutation(count) for _ in range(0, total, count)]
    return np.concatenate(epochs)[:total].reshape(steps, batch_size)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="JSON Lines, with one labelled pair on each line")
    parser.add_argument("output", type=Path, help="a new folder, for the tuned model")
    parser.add_argument("--model", default=MODEL, help=f"a hub name or folder; by default {MODEL}")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch-per-device", type=positive, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    arguments = parser.parse_args()
    if not arguments.learning_rate > 0:
        parser.error(f"--learning-rate must be positive, but got {arguments.learning_rate}")
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists already: name a new folder")
    if not arguments.output.parent.is_dir():
        parser.error(f"{arguments.output.parent} is not a folder")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    pairs = read_pairs(arguments.file)
    labels = read_labels(pairs)
    try:
        model = load(arguments.model, set(labels))
        inputs = pad(*encode(arguments.model, pairs))
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {arguments.model}: {error}") from error
    label2id = model.config.label2id

    print(f"{len(pairs)} pairs, labels: {', '.join(label2id)}, devices: {jax.device_count()}")
    train(
        model,
        inputs,
        np.array([label2id[label] for label in labels], np.int32),
        steps=arguments.steps,
        batch_size=arguments.batch_per_device * jax.device_count(),
        learning_rate=arguments.learning_rate,
    )

    # The folder appears whole or not at all.
    with tempfile.TemporaryDirectory(dir=arguments.output.parent) as scratch:
        folder = Path(scratch, "model")
        model.save_pretrained(folder)
        folder.rename(arguments.output)
    print(f"saved to {arguments.output}")


if __name__ == "__main__":
    main()
