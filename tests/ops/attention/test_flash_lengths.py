"""Flash attention's memory is linear in the length, so that very long sequences run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import large
from flash_checks import KEY, Problem


def scratch_bytes(flash, batch, length):
    """What a training step of DeBERTa-base's attention holds beside its inputs and gradients."""
    tokens = jax.ShapeDtypeStruct((batch, length, 12, 64), jnp.bfloat16)
    table = jax.ShapeDtypeStruct((512, 12, 64), jnp.bfloat16)

    def step(arrays, mask, d_out):
        options = {"mask": mask, "dropout_rate": 0.1, "dropout_key": KEY}
        return jax.vjp(lambda *arrays: flash(*arrays, **options), *arrays)[1](d_out)

    mask = jax.ShapeDtypeStruct((batch, length), np.int32)
    compiled = jax.jit(step).lower([tokens] * 3 + [table] * 2, mask, tokens).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_memory_is_linear_in_the_length(flash):
    assert scratch_bytes(flash, 1, 8192) < 4.5 * scratch_bytes(flash, 1, 2048)


def test_the_kernels_memory_follows_the_number_of_tokens(flash):
    if flash.keywords["implementation"] == "xla":
        pytest.skip("the portable path holds a block of scores")
    short, long = scratch_bytes(flash, 32, 512), scratch_bytes(flash, 4, 4096)
    assert short < 250e6
    assert long < 1.2 * short


@large
def test_sampled_rows_of_131072_tokens(flash):
    length = 2**17
    whole = Problem.random((1, length, length, 1, 64), span=32)

    def sample(rows):
        return Problem(whole.arguments | {"q": whole.arguments["q"][:, rows], "q_offset": rows[0]})

    # Only the middle rows have cotangents, large enough to show in each of so many keys.
    rows = {"first": range(8), "middle": range(70_012, 70_020), "last": range(length - 8, length)}
    samples = {name: sample(chosen) for name, chosen in rows.items()}
    for name, cotangent in whole.cotangents.items():
        samples["middle"].cotangents[name] *= 1024
        cotangent[:] = 0
        cotangent[:, rows["middle"]] = samples["middle"].cotangents[name]

    results, gradients = whole.run(flash)
    for name, problem in samples.items():
        problem.assert_results({key: x[:, rows[name]] for key, x in results.items()})
    samples["middle"].assert_results(gradients | {"q": gradients["q"][:, rows["middle"]]})
