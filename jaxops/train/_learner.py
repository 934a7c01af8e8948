"""A pipeline's weights on every device, with the two programs that train and run them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from flax import nnx

from jaxops.text.pipeline import Pipeline
from jaxops.train._batches import Rows, Step

Arrays = list[Any]

# AdamW but for its rate, which is an argument of the step so that runs can share a program.
_OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.scale_by_adam(),
    # Biases and norms do not decay.
    optax.add_decayed_weights(0.01, mask=lambda params: [x.ndim > 1 for x in params]),
)
# A layer keeps up to about this many values for the backward pass, per token and unit of width.
_ACTIVATIONS = 40
# For activations, where a device does not say how much memory it has.
_HOST_BYTES = 2**32


class State(NamedTuple):
    params: Arrays
    moments: Any


class Learner:
    """Every device holds all weights and a share of the rows. XLA sums their gradients.

    Weights are kept in flat lists, since walking a model would take longer than a small step.
    The pipeline's own move to the host.
    """

    def __init__(self, pipeline: Pipeline, loss: Callable[..., jax.Array], seed: int) -> None:
        self._pipeline, self._loss, self._seed = pipeline, loss, seed
        parts: Any = nnx.split(pipeline, nnx.RngState, nnx.Param, ...)
        self._graph, self._streams = parts[:2]
        params, frozen = to_host(parts[2:])
        nnx.update(pipeline, params, frozen)
        self._trees: Any = [*map(jax.tree.structure, (params, frozen))]
        params, frozen = map(jax.tree.leaves, (params, frozen))
        self.initial_weights: Arrays = [*params, *frozen]

        mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
        self._whole = jax.NamedSharding(mesh, jax.P())
        self._by_row = jax.NamedSharding(mesh, jax.P(None, "data"))
        self._update = jax.jit(self._updated, out_shardings=self._whole, donate_argnums=0)
        self._predict = jax.jit(self._outputs, out_shardings=self._whole)
        moments = jax.eval_shape(_OPTIMIZER.init, params)
        self._frozen = _placed(frozen, self._whole)
        self.restore(State(params, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), moments)))

    def restore(self, state: State) -> None:
        self.state = _placed(state, self._whole)

    def most_tokens(self) -> int:
        """How many a device's memory has room for. It is a power of two, so that hosts agree."""
        model, room = self._pipeline.model, _HOST_BYTES
        if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
            # The gradients and their sum over parts need as much again as the state.
            held = jax.tree.leaves((self.state, self.state, self._frozen))
            room = limit - sum(x.nbytes for x in held)
        values = _ACTIVATIONS * model.config.hidden_size * model.config.num_hidden_layers
        return 2 ** int(math.log2(max(1, room / (values * model.dtype.itemsize))))

    def learn(self, step: Step, number: int, rate: float) -> jax.Array:
        """Starts a step. Its result is the loss, or NaN if the gradients are not finite."""
        scalars = np.int32(self._seed), np.int32(number), np.float32(rate)
        self.state, loss = self._update(self.state, self._frozen, self._on_devices(step), *scalars)
        return loss

    def predict(self, step: Step) -> np.ndarray:
        """The outputs of the real examples, without dropout."""
        outputs = self._predict(self.state.params, self._frozen, self._on_devices(step), None)
        return np.asarray(outputs)[step.is_real]

    def give_pipeline(self, params: Arrays) -> None:
        nnx.update(self._pipeline, self._trees[0].unflatten(params))

    def _on_devices(self, step: Step) -> Step:
        return step._replace(rows=_placed(step.rows, self._by_row))

    def _updated(
        self, state: State, frozen: Arrays, step: Step, seed: Any, number: Any, rate: Any
    ) -> tuple[State, jax.Array]:
        key = jax.random.fold_in(jax.random.key(seed), number)
        loss, gradients = jax.value_and_grad(self._loss_of)(state.params, frozen, step, key)
        updates, moments = _OPTIMIZER.update(gradients, state.moments, state.params)
        params = [x - rate * update for x, update in zip(state.params, updates, strict=True)]
        is_finite = jnp.isfinite(optax.tree.norm(gradients))
        return State(params, moments), jnp.where(is_finite, loss, jnp.nan)

    def _loss_of(self, params: Arrays, frozen: Arrays, step: Step, key: Any) -> jax.Array:
        return self._loss(self._outputs(params, frozen, step, key), step.targets, step.is_real)

    def _outputs(self, params: Arrays, frozen: Arrays, step: Step, key: Any) -> jax.Array:
        """`[B, K, width]`, with dropout if there is a key."""

        def run(part: tuple[Rows, Any]) -> jax.Array:
            rows, index = part
            weights = map(jax.tree.unflatten, self._trees, (params, frozen))
            outputs = nnx.merge(self._graph, *weights, self._streams, copy=True)(
                *rows[:3],
                max_texts=rows.prompt_lengths.shape[1],
                prompt_lengths=rows.prompt_lengths,
                deterministic=key is None,
                rngs=None if key is None else nnx.Rngs(jax.random.fold_in(key, index)),
            )
            return outputs.astype(jnp.float32)

        parts = len(step.rows.ids)
        if parts == 1:
            outputs = run((jax.tree.map(lambda x: x[0], step.rows), 0))
        else:
            # These are cached gradients. The forward pass keeps only the outputs, and the backward
            # pass runs each part again, with the same key, once their gradient is known.
            cached = jax.checkpoint(run, prevent_cse=False)
            outputs = jax.lax.map(cached, (step.rows, jnp.arange(parts)))
        return outputs.reshape(-1, outputs.shape[-1])[step.places]


def to_host(tree: Any) -> Any:
    """Copies, since on a CPU a view would share a buffer that the next step overwrites."""
    return jax.tree.map(np.array, jax.device_get(tree))


def _placed(tree: Any, sharding: jax.NamedSharding) -> Any:
    """Every process has the whole of each array, and gives its own devices their shards."""
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )
