"""Maps an op with `vmap` or `scan`, and its oracle with a loop."""

import itertools

import jax
import numpy as np


def mapped(case, *levels, axis=0, size=2):
    """Inputs and `in_axes` for nested maps, given the names that each maps from the inside out."""
    seeds = itertools.count()

    def draw(levels):
        if not levels:
            return case.inputs(next(seeds))
        entries = [draw(levels[:-1]) for _ in range(size + len(levels) - 1)]
        return entries[0] | {name: _stack([e[name] for e in entries], axis) for name in levels[-1]}

    inputs = draw(levels)
    last = {name: jax.tree.leaves(x)[0].ndim - 1 for name, x in inputs.items()}
    return inputs, [
        {n: min(axis, last[n]) if n in names else None for n in inputs} for names in levels
    ]


def under_vmap(case, implementation, *levels, **options):
    """The mapped op, the looped oracle, and inputs for them."""
    inputs, all_in_axes = mapped(case, *levels, **options)
    op, oracle = case.op(implementation), case.oracle
    for in_axes in all_in_axes:
        op, oracle = jax.vmap(op, (in_axes,)), looped(oracle, in_axes)
    return op, oracle, inputs


def scanned(op, names):
    def scan(inputs):
        layers = {name: inputs[name] for name in names}
        return jax.lax.scan(lambda _, layer: (None, op(inputs | layer)), None, layers)[1]

    return scan


def _stack(trees, axis=0):
    return jax.tree.map(lambda *xs: np.stack(xs, min(axis, np.ndim(xs[0]))), *trees)


def looped(function, in_axes):
    """What `jax.vmap(function, (in_axes,))` means."""

    def loop(inputs):
        name = next(name for name, axis in in_axes.items() if axis is not None)
        size = jax.tree.leaves(inputs[name])[0].shape[in_axes[name]]
        entries = [{n: _take(x, i, in_axes[n]) for n, x in inputs.items()} for i in range(size)]
        return _stack(list(map(function, entries)))

    return loop


def _take(value, index, axis):
    return value if axis is None else jax.tree.map(lambda x: np.take(x, index, axis), value)
