"""Attention over a sequence that is split across devices, out of two ops and `ppermute`.

Queries stay where they are. Each device's *block* of keys, values and key mask goes once round the
ring, and the results for the blocks merge as they come. The backward pass sends the blocks round
again rather than keep them, so a device holds two at most besides its own.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.arguments import read_flag
from jaxops.core.call import Implementation, Options
from jaxops.ops._attention.arguments import Mask, draw_seeds, mask_pair
from jaxops.ops._numerics import widen
from jaxops.ops.attention_update import attention_update
from jaxops.ops.flash_disentangled_attention import op

_NAME = "ring_disentangled_attention"
_BLOCK = ("k", "v", "key_mask", "k_offset")
# Steps between merges, each of which reads and writes the total. Neither kernels nor permutes work
# in place, so only an even number of steps ends in the buffers that it began with.
_ROUND = 4

_Named = dict[str, jax.Array]
# Takes the total so far, or None at first, and the flash op's inputs for one block.
_Step = Callable[[Any, _Named], Any]


class _Axis(NamedTuple):
    name: Hashable
    size: int


def ring_disentangled_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    pos_q: ArrayLike | None,
    pos_k: ArrayLike | None,
    *,
    axis_name: Hashable,
    batch_axis_name: Hashable | None = None,
    mask: Mask = None,
    scale: float | None = None,
    max_position: int | None = None,
    log_buckets: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    repeatable: bool = False,
    use_wgmma: bool = True,
    implementation: Implementation = None,
) -> Any:
    """Gives each device its slice of `flash_disentangled_attention` over the whole sequence.

    Call it inside `shard_map` or `pmap`. Partial results and gradients add up in float32. It has
    reverse-mode derivatives, and no `jax.jvp`. Arguments that are not listed here are those of
    `flash_disentangled_attention`.

    Args:
        q: this device's queries, `[B, Q / devices, H, D]`.
        k: its keys, `[B, K / devices, H, D]`.
        v: its values.
        pos_q: the whole table `[2*span, H, D]`, or None.
        pos_k: likewise.
        axis_name: the axis over which the sequence is split, evenly and in order.
        batch_axis_name: the axis of the same `shard_map` that splits the batch, if any. Only
            dropout needs it: without it, every shard of the batch drops the same weights.
        mask: this device's slice of the mask, or of each of a pair. Texts may cross devices.
        dropout_key: the same key on every device.

    Returns:
        This device's slice of the output, and with `return_lse` of the lse too.
    """
    return_lse = read_flag(f"{_NAME}: return_lse", return_lse)
    axis = _read_axis("axis_name", axis_name)
    batch_axis = None if batch_axis_name is None else _read_axis("batch_axis_name", batch_axis_name)
    with _errors_in_own_name():
        query_mask, key_mask = mask_pair(op.spec.name, mask)
        options, inputs = op.read(
            q=q,
            k=k,
            v=v,
            pos_q=pos_q,
            pos_k=pos_k,
            query_mask=query_mask,
            key_mask=key_mask,
            seeds=_own_seeds(q, dropout_rate, dropout_key, batch_axis),
            scale=scale,
            max_position=max_position,
            log_buckets=log_buckets,
            dropout_rate=dropout_rate,
            out_dtype=out_dtype,
            repeatable=repeatable,
            use_wgmma=use_wgmma,
            implementation=implementation,
        )
        jax.eval_shape(partial(op.apply, options), inputs)
    results = _attend(options, axis, inputs)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def _read_axis(argument: str, name: Hashable) -> _Axis:
    try:
        return _Axis(name, jax.lax.axis_size(name))
    except NameError:
        raise ValueError(
            f"{_NAME}: {argument} must name an axis of an enclosing shard_map or pmap, but got "
            f"{name!r}. For a sequence on one device, call {op.spec.name}."
        ) from None


@contextlib.contextmanager
def _errors_in_own_name() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (str(error).replace(op.spec.name, _NAME),)
        raise


def _own_seeds(
    q: ArrayLike, rate: float, key: ArrayLike | None, batch_axis: _Axis | None
) -> jax.Array | None:
    seeds = draw_seeds(op.spec.name, q, rate, key, batch_axis.size if batch_axis else 1)
    if seeds is None or batch_axis is None:
        return seeds
    batch = len(seeds) // batch_axis.size
    return jax.lax.dynamic_slice_in_dim(seeds, batch * jax.lax.axis_index(batch_axis.name), batch)


@partial(jax.jit, static_argnums=(0, 1))
def _attend(options: Options, axis: _Axis, inputs: _Named) -> _Named:
    here = jax.lax.axis_index(axis.name)
    offsets = {"q_offset": here * inputs["q"].shape[1], "k_offset": here * inputs["k"].shape[1]}
    return _ring(options, axis, _varying_alike(inputs | offsets))


def _varying_alike(inputs: _Named) -> _Named:
    """The transpose of this cast sums a replicated table's gradient, once and in float32."""
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in inputs.items()}
    every_axis = frozenset().union(*varying.values())

    def cast(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
        if not axes:
            return x
        wide = widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
        return jax.lax.pcast(wide, tuple(sorted(axes)), to="varying").astype(x.dtype)

    return {name: cast(x, every_axis - varying[name]) for name, x in inputs.items()}


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _ring(options: Options, axis: _Axis, inputs: _Named) -> _Named:
    step = partial(_forward_step, options)
    (results,) = _go_round(step, partial(step, is_last=True), axis, inputs)
    return results


def _forward_step(
    options: Options, parts: list[_Named] | None, inputs: _Named, is_last: bool = False
) -> list[_Named]:
    """Adds one block's results to the parts, and merges those every `_ROUND` steps."""
    dtype = inputs["q"].dtype
    wide = jnp.promote_types(dtype, jnp.float32).name
    out_dtype = (options["out_dtype"] or dtype.name) if is_last else wide
    if parts is None:
        return [op.apply(options.updated(out_dtype=out_dtype), inputs)]
    parts = [*parts, op.apply(options.updated(out_dtype=wide), inputs)]
    if len(parts) <= _ROUND and not is_last:
        return parts
    out, lse = attention_update(
        [part["lse"] for part in parts],
        [part["out"] for part in parts],
        update_type=1,
        out_dtype=out_dtype,
        implementation=options.implementation,
    )
    assert lse is not None
    return [{"out": out, "lse": lse}]


def _ring_forward(
    options: Options, axis: _Axis, inputs: _Named
) -> tuple[_Named, tuple[_Named, _Named]]:
    results = _ring.fun(options, axis, inputs)
    return results, (inputs, results)


def _ring_backward(
    options: Options, axis: _Axis, saved: tuple[_Named, _Named], cotangents: _Named
) -> tuple[dict[str, jax.Array | None]]:
    # If the axis is a vmap's, JAX has forgotten its name by now.
    trace = jax.make_jaxpr(partial(_gradients, options, axis), axis_env=[axis], return_shape=True)
    jaxpr, shapes = trace(saved, cotangents)
    leaves = jaxpr_as_fun(jaxpr)(*jax.tree.leaves((saved, cotangents)))
    gradients = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
    return ({name: gradients.get(name) for name in saved[0]},)


_ring.defvjp(_ring_forward, _ring_backward)


def _gradients(
    options: Options, axis: _Axis, saved: tuple[_Named, _Named], cotangents: _Named
) -> _Named:
    # Or else XLA would keep the block that the forward pass got first, to save sending it again.
    (inputs, results), cotangents = jax.lax.optimization_barrier((saved, cotangents))

    def follow_block(sums: _Named) -> _Named:
        return sums | _pass_on({name: sums[name] for name in ("k", "v")}, axis)

    def step(sums: _Named | None, inputs: _Named) -> _Named:
        # With the whole sequence's results, the op gives this block's share of each gradient.
        shares = jax.tree.map(widen, op.gradients(options, inputs, results, cotangents))
        # A block's sums come a step behind it, and so travel while the kernel runs.
        return shares if sums is None else jax.tree.map(jnp.add, follow_block(sums), shares)

    sums = _go_round(step, step, axis, inputs)
    return follow_block({name: x.astype(inputs[name].dtype) for name, x in sums.items()})


def _go_round(step: _Step, last_step: _Step, axis: _Axis, inputs: _Named) -> Any:
    """Folds the steps over every device's block, starting with this one's."""

    def advance(steps: int, carry: tuple[Any, _Named]) -> tuple[Any, _Named]:
        for _ in range(steps):
            total, block = carry
            # The two overlap. The barrier keeps permutes from running ahead and piling blocks up.
            carry = step(total, inputs | block), _pass_on(block, axis)
            carry = jax.lax.optimization_barrier(carry)
        return carry

    carry: tuple[Any, _Named] = None, {name: inputs[name] for name in _BLOCK if name in inputs}
    if axis.size > 1:
        rounds, rest = divmod(axis.size - 2, _ROUND)
        carry = advance(1, carry)
        if rounds:
            carry = jax.lax.fori_loop(0, rounds, lambda _, carry: advance(_ROUND, carry), carry)
        carry = advance(rest, carry)
    total, block = carry
    return last_step(total, inputs | block)


def _pass_on(arrays: _Named, axis: _Axis) -> _Named:
    neighbours = [(device, (device + 1) % axis.size) for device in range(axis.size)]
    return jax.lax.ppermute(arrays, axis.name, neighbours)
