"""One suite for both implementations: a test that takes `implementation` runs on each."""

import functools
import os

# Set before JAX starts, so that parallel workers can share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

import jaxops

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(params=["xla", "cuda"])
def implementation(request):
    if request.param == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
    return request.param


@pytest.fixture(params=["xla", "cuda-wgmma", "cuda-mma"])
def flash(request):
    """`flash_disentangled_attention` on each of its three paths."""
    implementation, _, instruction = request.param.partition("-")
    if implementation == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
    return functools.partial(
        jaxops.flash_disentangled_attention,
        implementation=implementation,
        use_wgmma=instruction != "mma",
    )
