"""Which weights flash attention drops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flash_checks import KEY, Problem, flat
from flash_oracle import kept_weights
from jax.sharding import AxisType

import jaxops


def identity(batch, heads, keys):
    """Values under which the output shows the weights."""
    return np.tile(np.eye(keys, dtype=jnp.bfloat16)[None, :, None], (batch, 1, heads, 1))


def observed(flash, shape, key, rate=0.1, **options):
    """The weights that were kept, `[B, H, Q, K]`."""
    batch, heads, queries, keys = shape
    arrays = flat(identity(batch, heads, keys), queries)
    out = flash(**arrays, dropout_rate=rate, dropout_key=key, **options)
    return np.asarray(out).swapaxes(1, 2) != 0


def test_the_mask_follows_the_offset_positions(flash):
    kept = observed(flash, (2, 3, 600, 128), jax.random.key(7), 0.3, q_offset=-77, k_offset=2**29)
    expected = kept_weights(KEY, 0.3, 2, 3, np.arange(600) - 77, np.arange(128) + 2**29)
    np.testing.assert_array_equal(kept, expected)


def test_the_right_share_is_kept_and_nothing_is_correlated(flash):
    kept = observed(flash, (8, 8, 128, 128), KEY)
    standard = (kept - 0.9) / np.sqrt(0.9 * 0.1)
    assert abs(standard.mean()) < 5 / np.sqrt(kept.size)
    for axis, size in enumerate(kept.shape):
        lines = np.moveaxis(standard, axis, 0).reshape(size, -1)
        # For independent draws, each of these is a standard normal.
        correlations = (lines @ lines.T)[np.triu_indices(size, 1)] / np.sqrt(lines.shape[1])
        assert np.abs(correlations).max() < 5, axis
    mirrored = np.triu(standard * standard.mT, 1)
    assert abs(mirrored.sum()) < 5 * np.sqrt(kept.size / 2)


def test_the_backward_pass_drops_the_same_weights_under_checkpoint(either):
    arrays = flat(identity(1, 1, 64))
    d_out = np.random.default_rng(0).integers(-4, 5, arrays["v"].shape).astype(jnp.bfloat16)

    @jax.checkpoint
    def attend(v):
        return either(**arrays | {"v": v}, dropout_rate=0.1, dropout_key=KEY)

    @jax.jit
    def run(v):
        out, pull_back = jax.vjp(attend, v)
        return out, *pull_back(d_out)

    out, d_v, d_out = (np.asarray(x, float)[0, :, 0] for x in (*run(arrays["v"]), d_out))
    kept = kept_weights(KEY, 0.1, 1, 1, np.arange(64), np.arange(64))[0, 0]
    np.testing.assert_allclose(out, kept / 57.6, 2**-8)
    np.testing.assert_allclose(d_v, out.T @ d_out, 2**-6, 1e-5)


def test_a_rate_of_zero_ignores_the_key(flash):
    assert observed(flash, (1, 1, 64, 64), KEY, rate=0.0).all()


def test_each_entry_has_its_own_mask_under_another_generator():
    kept = observed(
        jaxops.flash_disentangled_attention, (2, 2, 32, 32), jax.random.key(7, impl="rbg"), 0.5
    )
    words = jax.random.bits(jax.random.key(7, impl="rbg"), (2,), np.uint32)
    np.testing.assert_array_equal(kept, kept_weights(words, 0.5, 2, 2, *[np.arange(32)] * 2))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharding_does_not_change_the_mask(axis_type):
    problem = Problem.random((4, 20, 20, 4, 8), "float32", dropout_rate=0.3, dropout_key=KEY)
    devices = np.reshape(jax.devices("cpu"), (2, 2))
    mesh = jax.sharding.Mesh(devices, ("batch", "heads"), axis_types=(axis_type,) * 2)
    sharding = jax.NamedSharding(mesh, jax.P("batch", None, "heads"))
    problem.cotangents = jax.device_put(problem.cotangents, sharding)
    arrays = {name: jax.device_put(problem.arguments[name], sharding) for name in "qkv"}
    with jax.set_mesh(mesh):
        results, gradients = problem.run(jaxops.flash_disentangled_attention, **arrays)
    problem.assert_results(results | gradients)
