"""What the GEMMs that follow a pre-norm block's norms have in common."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops.ops._numerics import widen


class Scaled(NamedTuple):
    """Stands for `values * scales[..., None]`. A GEMM can scale its results' rows instead."""

    values: jax.Array
    scales: jax.Array | None = None

    @classmethod
    def of(cls, x: "jax.Array | Scaled") -> "Scaled":
        return x if isinstance(x, Scaled) else cls(x)

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    def multiplied(self) -> jax.Array:
        if self.scales is None:
            return self.values
        return (widen(self.values) * self.scales[..., None]).astype(self.dtype)


def in_turn(calls: Iterable[tuple[Callable[[jax.Array], jax.Array], jax.Array]]) -> list[jax.Array]:
    """`project(x)` for each pair, as separate matmuls.

    XLA merges independent matmuls that share an operand, and pays for it by copying each result
    out of the merged one. So each is made to depend on the one before, which moves no data.
    """
    results: list[jax.Array] = []
    for project, x in calls:
        if results:
            results[-1], x = jax.lax.optimization_barrier((results[-1], x))
        results.append(project(x))
    return results


def products(x: Scaled, kernels: Iterable[jax.Array]) -> list[jax.Array]:
    """x times each kernel, whose axes after the first are taken as one."""
    whole = x.multiplied()
    return in_turn((partial(jnp.dot, b=jax.lax.collapse(k, 1)), whole) for k in kernels)
