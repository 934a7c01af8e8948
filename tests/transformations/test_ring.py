"""`ring_disentangled_attention` gives what the whole sequence gives on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close
from flash_checks import ARRAYS, KEY, Problem, flat, runs
from flash_oracle import Attention
from op_arguments import flash_disentangled_attention
from rings import mesh_of, on_mesh, on_slices

import jaxops

SHAPE = (2, 24, 24, 2, 32)
# Texts that cross devices, and a device that holds only padding.
PACKED = runs([(1, 7), (2, 9), (0, 2), (3, 6)], [(0, 13), (1, 11)])
DROPOUT = {"dropout_rate": 0.25, "dropout_key": KEY}
EVERYTHING = {"mask": PACKED, **DROPOUT}


@pytest.mark.parametrize(("devices", "dtype"), [(2, "bfloat16"), (4, "float32")])
def test_results_and_gradients(devices, dtype):
    Problem.random(SHAPE, dtype, **EVERYTHING).check_gradients(on_mesh(mesh_of(sequence=devices)))


def test_other_options_on_three_devices():
    masks = np.ones((2, 6), bool), PACKED != 0
    options = {"pos_q": None, "mask": masks, "scale": 0.2, "log_buckets": False}
    problem = Problem.random(
        (2, 6, 24, 2, 32), "float16", through=("out",), return_lse=False, **options
    )
    problem.check_gradients(on_mesh(mesh_of(sequence=3), check_vma=False))


def test_dropout_follows_a_split_batch():
    ring = on_mesh(mesh_of(data=2, sequence=2), batch_axis_name="data")
    Problem.random(SHAPE, "float32", **EVERYTHING).check_gradients(ring, wrt=["v", "pos_k"])


def test_a_ring_over_two_axes():
    axes, problem = ("first", "second"), Problem.random(SHAPE, "float32", return_lse=False)
    attend = jax.shard_map(
        functools.partial(jaxops.ring_disentangled_attention, axis_name=axes),
        mesh=mesh_of(first=2, second=2),
        in_specs=(jax.P(None, axes),) * 3 + (jax.P(),) * 2,
        out_specs=jax.P(None, axes),
    )
    out = jax.jit(attend)(*(problem.arguments[name] for name in ARRAYS))
    problem.assert_results({"out": np.asarray(out)})


def test_pmap():
    mapper = functools.partial(jax.pmap, devices=list(mesh_of(sequence=2).devices))
    problem = Problem.random(SHAPE, "float32", mask=PACKED)
    ring = on_slices(mapper, 2)

    def results(arrays):
        return dict(zip(("out", "lse"), ring(**problem.arguments | arrays), strict=True))

    found, pull_back = jax.vjp(results, {name: problem.arguments[name] for name in ARRAYS})
    (gradients,) = pull_back(jax.tree.map(np.float32, problem.cotangents))
    problem.assert_results(jax.device_get(found | gradients))


def test_a_ring_of_one_device(flash):
    ring = on_mesh(mesh_of(sequence=1), **flash.keywords)
    Problem.random(SHAPE, mask=PACKED, out_dtype=np.dtype("float32")).check_gradients(ring)


def test_a_ring_under_vmap(flash):
    mask = runs([(1, 150), (2, 120), (0, 80)], [(0, 75), (1, 275)])
    problem = Problem.random((2, 350, 350, 2, 64), span=32, mask=mask, **DROPOUT)
    problem.check_gradients(on_slices(jax.vmap, 5, **flash.keywords))


def test_the_running_total_is_not_rounded(flash):
    # A bfloat16 total would stay at 256: no block moves the mean by half of a step of 2.
    blocks = 256 + 2 * (np.arange(16) >= 4)
    v = np.broadcast_to(blocks[None, :, None, None], (1, 16, 1, 32)).astype(jnp.bfloat16)
    out = on_slices(jax.vmap, 16, **flash.keywords)(**flat(v))
    np.testing.assert_array_equal(out, np.full_like(v, 258))


def test_forward_mode_over_a_gradient():
    arguments = jax.device_put(flash_disentangled_attention((1, 8, 8, 1, 32), "float32"))
    q, ring = arguments.pop("q"), on_mesh(mesh_of(sequence=2))
    direction = np.random.default_rng(3).standard_normal(q.shape, np.float32)
    gradient = jax.grad(lambda q: ring(q, **arguments)[0].sum())
    _, found = jax.jit(lambda q: jax.jvp(gradient, (q,), (jnp.asarray(direction),)))(q)

    def exact_gradient(step):
        oracle = Attention(np.asarray(q) + step * direction.astype(np.float64), **arguments)
        return oracle.gradients(np.ones(q.shape), np.zeros(q.shape[:3]))["q"]

    assert_close(found, (exact_gradient(1e-5) - exact_gradient(-1e-5)) / 2e-5)


def test_a_tangent_takes_two_vjps_instead_of_jvp():
    arguments = jax.device_put(flash_disentangled_attention((1, 8, 8, 1, 32), "float32"))
    q, ring = arguments.pop("q"), on_mesh(mesh_of(sequence=2))
    direction = np.random.default_rng(3).standard_normal(q.shape, np.float32)

    def attend(q):
        return ring(q, **arguments)

    with pytest.raises(TypeError, match="forward-mode"):
        jax.jit(lambda q: jax.jvp(attend, (q,), (jnp.asarray(direction),)))(q)

    @jax.jit
    def tangent(q):
        out, pull_back = jax.vjp(attend, q)
        return jax.vjp(pull_back, out)[1]((jnp.asarray(direction),))[0]

    def exact(step):
        return Attention(np.asarray(q) + step * direction.astype(np.float64), **arguments).out

    assert_close(tangent(q), (exact(1e-5) - exact(-1e-5)) / 2e-5)


def test_an_unbound_axis_is_named():
    arguments = Problem.random(SHAPE).arguments
    with pytest.raises(ValueError, match=r"axis_name must name an axis .* got 'sequence'"):
        jaxops.ring_disentangled_attention(**arguments, axis_name="sequence")
    with pytest.raises(ValueError, match=r"batch_axis_name must name an axis .* got 'data'"):
        on_slices(jax.vmap, 2, batch_axis_name="data")(**arguments)


@pytest.mark.parametrize(
    ("wrong", "error", "cause"),
    [
        ({"mask": PACKED[:, :12]}, ValueError, "query_mask"),
        ({"mask": PACKED.astype(np.float32)}, TypeError, "query_mask"),
        ({"dropout_rate": 0.1}, ValueError, "dropout_key"),
        ({"out_dtype": np.float16}, TypeError, "out_dtype"),
    ],
)
def test_errors_name_the_ring(wrong, error, cause):
    with pytest.raises(error, match=f"^ring_disentangled_attention: .*{cause}"):
        on_slices(jax.vmap, 2)(**Problem.random(SHAPE).arguments | wrong)


def test_a_ring_that_is_long_enough_to_loop(flash):
    """The first and last steps stand outside the loop, which takes four at a time."""
    problem = Problem.random((1, 110, 110, 2, 32), mask=runs([(1, 45), (2, 65)]))
    problem.check_gradients(on_slices(jax.vmap, 11, **flash.keywords))
