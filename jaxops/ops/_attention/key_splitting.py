"""Fills the GPU when few queries meet many keys, by attending to chunks of keys side by side."""

from functools import partial

import jax
import jax.numpy as jnp

from jaxops.core.call import Options
from jaxops.core.op import Op
from jaxops.ops._attention.tiles import ceil_div, split
from jaxops.ops._numerics import widen
from jaxops.ops.attention_update import attention_update

_MULTIPROCESSORS = 132  # of an H100; each runs one block at a time
_QUERIES_IN_BLOCK = 128
# With fewer or shorter chunks, the merge and each chunk's own tables cost what the split saves.
_FEWEST_CHUNKS = 3
_SHORTEST_CHUNK = 1024
_MOST_CHUNKS = 128  # that attention_update merges

_Named = dict[str, jax.Array]


def attend(op: Op, options: Options, inputs: _Named) -> _Named:
    # Repeatable gradients take much scratch, of which each chunk would have its own, and a window
    # or `key_tiles` leaves few keys to split.
    attributes = options.attributes
    is_no_gain = attributes.get("repeatable") or attributes.get("window") is not None
    is_no_gain = is_no_gain or "key_tiles" in inputs
    automatic = 1 if is_no_gain else _chunk_count(inputs["q"].shape, inputs["k"].shape)
    count = options["key_splits"] or automatic
    return (
        op.apply(options, inputs) if count == 1 else _attend_in_chunks(op, options, count, inputs)
    )


def _chunk_count(q_shape: tuple[int, ...], k_shape: tuple[int, ...]) -> int:
    sizes = (*q_shape, *k_shape)
    # The op itself reports another rank.
    if len(q_shape) != 4 or len(k_shape) != 4 or not all(type(n) is int and n for n in sizes):
        return 1
    (batch, queries, heads, _), keys = q_shape, k_shape[1]
    blocks = batch * heads * ceil_div(queries, _QUERIES_IN_BLOCK)
    most = min(_MULTIPROCESSORS // blocks, keys // _SHORTEST_CHUNK, _MOST_CHUNKS)
    if most < _FEWEST_CHUNKS:
        return 1
    # Any count but a divisor needs padded copies of k and v.
    return next((count for count in range(most, most // 2, -1) if keys % count == 0), most)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _attend_in_chunks(op: Op, options: Options, count: int, inputs: _Named) -> _Named:
    # The unsplit call reports bad arguments in the user's shapes, and says how results are sharded.
    unsplit = jax.eval_shape(partial(op.apply, options), inputs)
    shardings = {name: jax.typeof(x).sharding for name, x in unsplit.items()}
    run, mesh = partial(_split_and_merge, op, options, count), shardings["out"].mesh
    if not mesh.explicit_axes:
        return run(inputs)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)(inputs)


def _split_and_merge(op: Op, options: Options, count: int, inputs: _Named) -> _Named:
    chunks = _chunks(count, inputs)
    shared = {name: x for name, x in inputs.items() if name not in (*chunks, "key_tiles")}
    q = inputs["q"]
    unrounded = options.updated(out_dtype=jnp.promote_types(q.dtype, jnp.float32).name)

    def attend_to_chunk(chunk: _Named) -> _Named:
        batch_of_one = {name: x[None] if x.ndim else x for name, x in chunk.items()}
        return {name: x[0] for name, x in op.apply(unrounded, shared | batch_of_one).items()}

    def attend_to_entry(chunks: _Named) -> _Named:
        parts = jax.vmap(attend_to_chunk)(chunks)
        out, lse = attention_update(
            parts["lse"],
            parts["out"],
            update_type=1,
            out_dtype=options["out_dtype"] or q.dtype,
            implementation=options.implementation,
        )
        assert lse is not None
        return {"out": out, "lse": lse}

    return jax.vmap(attend_to_entry)(chunks)


def _chunks(count: int, inputs: _Named) -> _Named:
    """The inputs that differ between batch entries or chunks, each as `[B, count, ...]`."""
    batch, keys = inputs["k"].shape[:2]
    size = ceil_div(keys, count)
    if count * size != keys:
        inputs = {"key_mask": jnp.ones((batch, keys), jnp.int32)} | inputs

    def cut(x: jax.Array) -> jax.Array:
        return split(x, 1, count, size)

    def repeat(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x[:, None], (batch, count, *x.shape[1:]))

    chunks = {name: cut(x) for name, x in inputs.items() if name in ("k", "v", "key_mask")}
    chunks |= {name: repeat(x) for name, x in inputs.items() if name in ("query_mask", "seeds")}
    # Widened, so that the chunks' gradients add up in float32.
    chunks["q"] = repeat(widen(inputs["q"])).astype(inputs["q"].dtype)
    # Dims along which an offset is mapped go first in memory. Mapping it along the batch too keeps
    # the batch ahead of the chunks, as k and v already lie.
    first = jnp.asarray(inputs.get("k_offset", 0), jnp.int32)
    offsets = first + size * jnp.arange(count, dtype=jnp.int32)
    return chunks | {"k_offset": jnp.broadcast_to(offsets, (batch, count))}
