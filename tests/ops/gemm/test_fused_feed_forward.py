"""From 2048 rows on, a Hopper trains on pairs of 128 x 128 tiles, one above the other."""

import functools

import gradient_oracles
import jax
import jax.numpy as jnp
import numpy as np
import op_arguments
import oracles
import pytest
from checks import assert_close, exact_values, large, sanitized
from jax.sharding import AxisType

from jaxops.ops._gemm.feed_forward import feed_forward

pytestmark = pytest.mark.usefixtures("as_if_on_hopper")
NAMES = ("x", "up", "bias", "down")


def make_arguments(rows=(2, 5), depth=16, width=24, dtype="float16", bias_dtype="float32"):
    first = op_arguments.dense_gelu(rows, depth, width, dtype, bias_dtype)
    down = np.random.default_rng(1).integers(-1, 2, (width, depth + 8)) / 8
    return dict(zip(NAMES, (*first.values(), down.astype(jnp.dtype(dtype))), strict=True))


def cotangent_for(arguments):
    shape = (*arguments["x"].shape[:-1], arguments["down"].shape[1])
    return np.random.default_rng(2).integers(-1, 2, shape).astype(arguments["x"].dtype)


def assert_rounded_twice(actual, expected, dtype, name=""):
    """Allows one rounding of a product's operand, and one of its result."""
    tolerance = float(jnp.finfo(dtype).eps) * np.abs(expected).max()
    np.testing.assert_allclose(oracles.as_float64(actual), expected, 0, tolerance, err_msg=name)


def check_gradients(function, arguments, wrt=NAMES):
    cotangent = cotangent_for(arguments)

    @jax.jit
    def run(arguments, cotangent):
        varied = {name: arguments[name] for name in wrt}
        out, pull_back = jax.vjp(
            lambda varied: function(*map((arguments | varied).get, NAMES)), varied
        )
        return out, pull_back(jnp.zeros_like(out) + cotangent)[0]  # sharded as `out` is

    out, gradients = run(arguments, cotangent)
    arguments = jax.device_get(arguments)
    expected = gradient_oracles.feed_forward([oracles.as_float64(cotangent)], **arguments)
    assert_rounded_twice(out, oracles.feed_forward(**arguments), out.dtype)
    for name in wrt:
        assert gradients[name].dtype == arguments[name].dtype
        assert_rounded_twice(gradients[name], expected[name], out.dtype, name)
    if "bias" in wrt:  # It is a float32 sum of terms that were never rounded.
        assert_close(gradients["bias"], expected["bias"], scale=np.abs(expected["bias"]).max())


@pytest.mark.parametrize(
    ("rows", "depth", "width", "dtype", "bias_dtype"),
    [
        sanitized((2048,), 8, 8, "bfloat16", "bfloat16"),
        sanitized((3, 685), 456, 200, "float16", "float32"),
        sanitized((2177,), 72, 3000, "bfloat16", "float32"),
        sanitized((2305,), 136, 2696, "float16", "float16"),
        ((4, 512), 768, 3072, "bfloat16", "bfloat16"),
        ((70001,), 40, 24, "bfloat16", "float32"),
        ((130,), 16, 24, "bfloat16", "float32"),
        ((2050,), 12, 20, "bfloat16", "float32"),
    ],
    ids=str,
)
def test_results_and_gradients(implementation, rows, depth, width, dtype, bias_dtype):
    arguments = make_arguments(rows, depth, width, dtype, bias_dtype)
    check_gradients(functools.partial(feed_forward, implementation=implementation), arguments)


@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_of_one_input(name):
    check_gradients(feed_forward, make_arguments((2048,)), wrt=[name])


def _scanned(*operands):
    return jax.lax.map(lambda x: feed_forward(x, *operands[1:]), operands[0])


@pytest.mark.parametrize(
    "function",
    [jax.checkpoint(feed_forward), jax.vmap(feed_forward, (0, None, None, None)), _scanned],
    ids=["remat", "vmap", "scan"],
)
def test_gradients_through_a_transformation(function):
    check_gradients(function, make_arguments((2, 2048)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual], ids=str)
def test_gradients_of_a_split_batch(axis_type):
    is_manual = axis_type == AxisType.Manual
    mesh = jax.sharding.Mesh(
        jax.devices("cpu"), "data", (AxisType.Auto if is_manual else axis_type,)
    )
    specs = (jax.P("data"), jax.P(), jax.P(), jax.P())
    function = feed_forward
    if is_manual:
        function = jax.shard_map(function, in_specs=specs, out_specs=specs[0])
    with jax.set_mesh(mesh):
        placed = jax.device_put(make_arguments((4, 3)), dict(zip(NAMES, specs, strict=True)))
        check_gradients(function, placed)


def test_gradients_for_each_example():
    arguments = make_arguments((3, 2048))
    x, *weights = arguments.values()
    total = jax.grad(lambda *operands: feed_forward(*operands).sum(dtype="float32"), 2)
    gradients = jax.vmap(total, (0, None, None, None))(x, *weights)
    for example, gradient in zip(x, gradients, strict=True):
        expected = gradient_oracles.feed_forward(
            [np.ones((2048, 24))], **arguments | {"x": example}
        )
        assert_rounded_twice(gradient, expected["bias"], x.dtype)


def test_forward_mode_and_second_derivatives():
    arguments, rng = make_arguments((2048,)), np.random.default_rng(3)
    direction = {
        name: (exact_values(rng, x.shape) / 8).astype(x.dtype) for name, x in arguments.items()
    }

    def slope_of(oracle, step=1e-5):
        ahead, behind = (
            oracle(
                **{
                    n: oracles.as_float64(x) + h * oracles.as_float64(direction[n])
                    for n, x in arguments.items()
                }
            )
            for h in (step, -step)
        )
        return jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)

    tangent = jax.jvp(lambda named: feed_forward(**named), [arguments], [direction])[1]
    gradient = jax.grad(lambda named: feed_forward(**named).sum(dtype="float32"))
    curvature = jax.jvp(gradient, [arguments], [direction])[1]
    expected = slope_of(functools.partial(gradient_oracles.feed_forward, [np.ones(tangent.shape)]))
    pairs = [
        (tangent, slope_of(oracles.feed_forward)),
        *((curvature[n], expected[n]) for n in NAMES),
    ]
    for actual, wanted in pairs:
        np.testing.assert_allclose(
            oracles.as_float64(actual), wanted, 0, 1e-2 * np.abs(wanted).max()
        )


@large
def test_offsets_past_2_to_the_31(implementation):
    arguments, count = make_arguments((3,), 8, 512), 4194306
    cotangent = cotangent_for(arguments)

    @jax.jit
    def last_gradients(x, cotangent):
        x, cotangent = jax.lax.optimization_barrier(
            [jnp.tile(a, (count // 3, 1)) for a in (x, cotangent)]
        )
        function = functools.partial(feed_forward, **weights, implementation=implementation)
        return jax.lax.optimization_barrier(jax.vjp(function, x)[1](cotangent)[0])[-3:]

    weights = {name: arguments[name] for name in NAMES[1:]}
    expected = gradient_oracles.feed_forward([oracles.as_float64(cotangent)], **arguments)["x"]
    assert_rounded_twice(last_gradients(arguments["x"], cotangent), expected, cotangent.dtype)
