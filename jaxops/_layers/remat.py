"""Rematerialisation of a module's call."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


def rematerialised(function: Callable[..., Any], nodes: tuple[Any, ...], *arrays: Any) -> Any:
    """`function(*nodes, *arrays)`, recomputed in the backward pass.

    `nnx.remat` writes every variable back, which leaves tracers in a model that a jitted function
    closes over. This writes back only what the call changed, such as dropout's counters.
    """
    graph, state = nnx.split(nodes)
    variables = jax.tree.leaves(state, is_leaf=_is_variable)

    @jax.checkpoint
    def run(state: nnx.State, *arrays: Any) -> tuple[Any, dict[int, Any]]:
        copies = jax.tree.leaves(state, is_leaf=_is_variable)
        before = [copy.get_raw_value() for copy in copies]
        result = function(*nnx.merge(graph, state), *arrays)
        after = [copy.get_raw_value() for copy in copies]
        return result, {i: value for i, value in enumerate(after) if value is not before[i]}

    result, changes = run(state, *arrays)
    for index, value in changes.items():
        variables[index].set_value(value)
    return result


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
