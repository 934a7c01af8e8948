"""Compares an op's results and derivatives with its oracle's.

Derivatives are compared with central differences of the oracle, in float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
from checks import is_float

# A power of two, so that a step is exact even in a scalar that an oracle rounds to float32.
STEP = 2.0**-13


def assert_close(actual, expected, tolerance):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        np.testing.assert_allclose(
            np.asarray(got).astype(np.float64),
            np.asarray(wanted).astype(np.float64),
            rtol=tolerance if is_float(got) else 0,
            atol=tolerance,
            err_msg=jax.tree_util.keystr(path),
            strict=True,
        )


def floats(tree):
    """The entries of a dict of inputs or outputs that have derivatives."""
    return {name: value for name, value in tree.items() if is_float(value)}


def signs_like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.asarray(rng.choice([-1, 1], x.shape), x.dtype), tree)


def difference(function, direction):
    """The derivative of `function` along `direction`, which names some of its inputs."""

    def moved(inputs, step):
        def move(x, d):
            return np.asarray(x).astype(np.float64) + step * np.asarray(d).astype(np.float64)

        return inputs | {name: jax.tree.map(move, inputs[name], d) for name, d in direction.items()}

    def derivative(inputs):
        ahead, behind = (floats(function(moved(inputs, step))) for step in (STEP, -STEP))
        return jax.tree.map(lambda a, b: (_finite(a) - _finite(b)) / (2 * STEP), ahead, behind)

    return derivative


def loss_of(function, numpy=jnp):
    """A scalar that weighs every element of the float outputs, each by its own fixed sign."""

    def loss(inputs):
        outputs = floats(function(inputs))
        finite = jax.tree.map(lambda y: _finite(y, numpy), outputs)
        terms = jax.tree.map(lambda y, sign: y * sign, finite, signs_like(outputs, seed=1))
        return sum(y.sum(dtype=np.promote_types(y.dtype, "float32")) for y in terms.values())

    return loss


def gradient_of(function, names=None):
    """The gradient of `loss_of(function)`, by default in every float input."""

    def gradient(inputs):
        wrt = {name: inputs[name] for name in names or floats(inputs)}
        return jax.grad(lambda wrt: loss_of(function)(inputs | wrt))(wrt)

    return gradient


def assert_gradient(gradient, oracle, inputs, tolerance):
    """Checks the gradient of `loss_of(oracle)` in each input, along two random directions."""
    assert gradient
    for name, value in gradient.items():
        for part, given in zip(*map(jax.tree.leaves, (value, inputs[name])), strict=True):
            assert (part.shape, part.dtype) == (given.shape, given.dtype), name
        for seed in (2, 3):
            direction = signs_like(value, seed)
            slope = difference(lambda x: {"loss": loss_of(oracle, np)(x)}, {name: direction})
            error = abs(_flat(value) @ _flat(direction) - slope(inputs)["loss"])
            # Along random signs, errors add up to about their norm, as the gradient does to its.
            assert error <= 4 * tolerance * (1 + np.linalg.norm(_flat(value))), name


def with_gradient(case, function):
    """The outputs, and the gradient if the op has one, so that one compilation gives both."""

    def both(inputs):
        def loss(moved):
            outputs = function(inputs | moved)
            return loss_of(dict)(outputs), outputs

        if not case.spec.backward:
            return function(inputs), None
        return jax.grad(loss, has_aux=True)(floats(inputs))[::-1]

    return both


def assert_with_gradient(case, results, oracle, inputs):
    outputs, gradient = results
    assert_close(outputs, oracle(inputs), case.tolerance)
    if case.spec.backward:
        assert_gradient(gradient, oracle, inputs, case.tolerance)


def _finite(y, numpy=np):
    """An empty softmax has an infinite lse, and no derivative."""
    return numpy.where(numpy.isinf(y), 0, y)


def _flat(tree):
    return np.concatenate([np.asarray(x).astype(np.float64).ravel() for x in jax.tree.leaves(tree)])
