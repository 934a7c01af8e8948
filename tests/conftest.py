"""One suite for both implementations: a test that takes `implementation` runs on each."""

import collections
import functools
import os

# Set before JAX starts, so that parallel workers can share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if os.environ.get("JAX_PLATFORMS") == "cpu":
    # Most of a test's time is the compiler's. Programs that tests start inherit these too.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if cache := os.environ.get("JAXOPS_CACHE"):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{cache}/xla")
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import jax
import pytest
from checks import options_of

import jaxops
from jaxops.ops._gemm import fusion

pytest.register_assert_rewrite("text_oracles")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also the tests that are marked full")
    parser.addoption(
        "--cases", type=int, default=32, help="valid calls to draw for each implementation"
    )
    parser.addoption(
        "--texts", type=int, default=300, help="random texts to draw for each tokenizer"
    )
    parser.addoption(
        "--shard", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="every Nth test"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    shard, shards = config.getoption("shard")
    # pytest fails if it has nothing to run, so a shard too many repeats a test.
    items[:] = items[shard::shards] or items[:1]


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("full"):
        pytest.skip("runs only with --full")
    for mark in item.iter_markers("hub"):
        for reason in filter(None, map(_why_unavailable, mark.args)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@functools.cache
def _why_unavailable(repository):
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "model.safetensors"):
            hf_hub_download(repository, name)
    except OSError as error:
        return f"{repository} is not cached, and the hub did not give it: {error}"


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    paths = collections.Counter(
        path for report in reports for key, path in report.user_properties if key == "drawn case"
    )
    for path, count in sorted(paths.items()):
        terminalreporter.write_line(f"{count} drawn cases matched their oracles on {path}")


@pytest.fixture
def as_if_on_hopper(monkeypatch):
    """Takes the paths to Hopper's private kernels, unless another GPU would have to run them."""
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(fusion, "is_on_hopper", lambda: True)
        monkeypatch.setattr(fusion, "multiprocessors", lambda: 132)
    yield
    jax.clear_caches()


@pytest.fixture(params=["xla", "cuda"])
def implementation(request):
    if request.param == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
    return request.param


@pytest.fixture
def hopper_implementation(implementation):
    if implementation == "cuda" and not fusion.is_on_hopper():
        pytest.skip("needs an H100 or H200")
    return implementation


@pytest.fixture(params=["xla", "cuda-wgmma", "cuda-mma"])
def flash(request):
    """`flash_disentangled_attention` on each of its three paths."""
    return functools.partial(jaxops.flash_disentangled_attention, **options_of(request.param))


@pytest.fixture
def plain(flash):
    """`flash_attention` likewise."""
    return functools.partial(jaxops.flash_attention, **flash.keywords)


@pytest.fixture(params=["plain", "disentangled"])
def either(request, flash, plain):
    """Both ops with one signature, in which the plain one ignores the tables."""
    if request.param == "disentangled":
        return flash

    def without_tables(q, k, v, pos_q, pos_k, **options):
        return plain(q, k, v, **options)

    return without_tables
