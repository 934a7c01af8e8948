"""What the three fine-tuning examples share: their arguments, the Optax step, and saving."""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxops.models import Epoch, add_lora

# Parameters stay in float32, since small updates vanish in bfloat16.
DTYPE = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but got {text}")
    return int(text)


def common_arguments(description: str, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    add = parser.add_argument
    add("file", type=Path, help=".jsonl, .csv, .tsv or .parquet")
    add("output", type=Path, help="a new folder, for the tuned model")
    add("--model", default=model, help=f"a hub name or folder; by default {model}")
    add("--steps", type=positive, default=20)
    add("--epochs", type=positive, help="stands in for --steps")
    add("--batch-per-device", type=positive, default=8)
    add("--learning-rate", type=float, help="by default 2e-5, or 5e-4 with --lora")
    add("--lora", action="store_true", help="train and save adapters and the head alone")
    add("--max-length", type=positive, default=512, help="longer texts are cut")
    add("--held-out", type=float, default=0.1, help="the share of records to score, not train on")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = parser.parse_args()
    if arguments.learning_rate is None:
        arguments.learning_rate = 5e-4 if arguments.lora else 2e-5
    if not arguments.learning_rate > 0:
        parser.error(f"--learning-rate must be positive, but got {arguments.learning_rate}")
    if not 0 <= arguments.held_out < 1:
        parser.error(f"--held-out must be at least 0 and below 1, but got {arguments.held_out}")
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists already: name a new folder")
    try:
        tempfile.TemporaryDirectory(dir=arguments.output.parent).cleanup()
    except OSError as error:
        parser.error(f"cannot write in {arguments.output.parent}: {error.strerror}")
    return arguments


def adapted(model: Any, arguments: argparse.Namespace) -> Any:
    # A model from an adapter's folder has its adapters already.
    if arguments.lora and not nnx.state(model, nnx.LoRAParam):
        add_lora(model, rngs=nnx.Rngs(0))
    return model


def longest_text(model: Any, arguments: argparse.Namespace) -> int:
    return min(arguments.max_length, model.config.longest_text or arguments.max_length)


def split(count: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The indices to train on, and those that are held out."""
    if not count:
        raise ValueError("The file holds no records.")
    order, held_out = np.random.default_rng(0).permutation(count), int(count * share)
    return order[held_out:], order[:held_out]


def epochs(texts: Sequence[Any], arguments: argparse.Namespace) -> Iterator[Epoch]:
    """Rows are as short as the texts allow, and as many as the devices can share."""
    length, devices = -(-max(map(len, texts)) // 64) * 64, jax.device_count()
    batch_size = arguments.batch_per_device * devices
    rows = max_texts = 0
    for seed in itertools.count():
        epoch = Epoch(texts, length, batch_size=batch_size, seed=seed, row_multiple=devices)
        # Shapes never shrink, since each new one compiles.
        epoch.rows = rows = max(rows, epoch.rows)
        epoch.max_texts = max_texts = max(max_texts, epoch.max_texts)
        yield epoch


class Run:
    """A model in training. `loss(model, batch, rngs)` takes arrays that all start with rows."""

    def __init__(
        self,
        model: Any,
        loss: Callable[..., jax.Array],
        arguments: argparse.Namespace,
        records: int,
    ) -> None:
        steps_in_epoch = -(-records // (arguments.batch_per_device * jax.device_count()))
        self.steps = arguments.epochs * steps_in_epoch if arguments.epochs else arguments.steps
        self.model, self.step = model, 0
        rate = optax.warmup_cosine_decay_schedule(
            0.0, arguments.learning_rate, self.steps // 10, self.steps
        )
        optimizer = optax.chain(
            optax.clip_by_global_norm(1.0),
            # Biases and norms do not decay.
            optax.adamw(rate, weight_decay=0.01, mask=lambda params: [p.ndim > 1 for p in params]),
        )
        # Flat lists, since walking a model's tree would take longer than a small step.
        graph, params, rest = nnx.split(model, nnx.LoRAParam if arguments.lora else nnx.Param, ...)
        (params, self._tree), (frozen, rest_tree) = map(jax.tree.flatten, (params, rest))

        def loss_of(
            params: list[jax.Array], frozen: list[jax.Array], batch: Any, step: int
        ) -> jax.Array:
            model = nnx.merge(graph, self._tree.unflatten(params), rest_tree.unflatten(frozen))
            return loss(model, batch, nnx.Rngs(dropout=jax.random.fold_in(jax.random.key(0), step)))

        def update(state: Any, frozen: list[jax.Array], batch: Any, step: int) -> Any:
            params, moments = state
            value, gradients = jax.value_and_grad(loss_of)(params, frozen, batch, step)
            updates, moments = optimizer.update(gradients, moments, params)
            return (optax.apply_updates(params, updates), moments), value

        # Every device holds all parameters and a share of the rows. XLA sums the gradients.
        mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
        whole, by_row = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
        self._update = jax.jit(
            update,
            in_shardings=(whole, whole, by_row, whole),
            out_shardings=whole,
            donate_argnums=0,
        )
        self.state, self._frozen = jax.device_put(((params, optimizer.init(params)), frozen), whole)

    def train(self, batches: Iterator[Any], after_step: Callable[[], Any] = lambda: None) -> None:
        """Goes on from `self.step`, and leaves the result in the model."""
        loss = 0.0
        for batch in itertools.islice(batches, self.step, self.steps):
            self.step += 1
            self.state, loss = self._update(self.state, self._frozen, batch, self.step)
            if self.step % max(10, self.steps // 20) == 0 or self.step in (1, self.steps):
                print(f"step {self.step} of {self.steps}: loss {loss:.4f}", flush=True)
            after_step()
        params = jax.device_get(self.state[0])
        if not all(np.isfinite(x).all() for x in (loss, *params)):
            raise ValueError("Training diverged, so nothing is saved. Lower --learning-rate.")
        nnx.update(self.model, self._tree.unflatten(jax.device_put(params)))


def save(model: Any, arguments: argparse.Namespace, pipeline: Any = None) -> None:
    """The adapters alone, or else the whole model, with the `pipeline` that it is part of."""
    save_whole = model.save_pretrained if pipeline is None else pipeline.save
    (model.save_adapter if arguments.lora else save_whole)(arguments.output)
    print(f"saved to {arguments.output}")


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from error
