"""When the feed-forward's product and GELU are one kernel, on a machine that claims a Hopper."""

import re

import h100
import jax
import jax.numpy as jnp
import pytest
from checks import needs_kernels
from flax import nnx
from jax.sharding import AxisType
from tiny_deberta import ours

import jaxops
from jaxops.ops import _dense_gelu

pytestmark = [needs_kernels, pytest.mark.filterwarnings("error::RuntimeWarning")]
FUSED, APART = {"dense_gelu_forward"}, {"bias_gelu_forward"}


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(_dense_gelu, "_is_on_hopper", lambda: True)
    yield
    jax.clear_caches()


def intermediate(fields=None, implementation="cuda", dtype=jnp.bfloat16):
    model = ours(fields=fields, implementation=implementation, dtype=dtype)
    return model.encoder.layer[0].intermediate


def hidden(dtype=jnp.bfloat16, **options):
    return jax.ShapeDtypeStruct((4, 128, 32), dtype, **options)


def kernels(text):
    return set(re.findall(r"jaxops_(\w+_(?:forward|backward))_v", text))


def kernels_of(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return kernels(lowered.as_text())


def call(module, x):
    return module(x)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, FUSED),
        ({"implementation": None, "dtype": jnp.float16}, FUSED),
        ({"dtype": jnp.float32}, APART),
        ({"fields": {"intermediate_size": 20}}, APART),
        ({"implementation": "xla"}, set()),
    ],
)
def test_inference(options, expected):
    module = intermediate(**options)
    assert kernels_of(call, module, hidden(module.settings.dtype)) == expected


def test_a_few_tokens():
    assert kernels_of(call, intermediate(), hidden().update(shape=(1, 127, 32))) == APART


def test_another_card(monkeypatch):
    monkeypatch.setattr(_dense_gelu, "_is_on_hopper", lambda: False)
    assert kernels_of(call, intermediate(), hidden()) == APART


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_training_computes_no_product_twice(wrap):
    step = jax.value_and_grad(lambda module, x: wrap(call)(module, x).sum())
    assert kernels_of(step, intermediate(), hidden()) == APART | {"bias_gelu_backward"}


def test_a_replaced_projection_is_called():
    module = intermediate()
    module.dense = nnx.LoRALinear(32, 24, lora_rank=2, rngs=nnx.Rngs(0))
    assert kernels_of(call, module, hidden()) == APART


def test_a_replaced_product_is_called():
    module = intermediate()
    module.dense.dot_general = lambda *args, **options: -jax.lax.dot_general(*args, **options)
    assert kernels_of(call, module, hidden()) == APART


@pytest.mark.parametrize("shape", ["4, 128, 32", "batch, 128, 32"])
def test_an_export_runs_on_any_card(shape):
    module = intermediate(implementation=None)
    export = jax.export.export(
        jax.jit(lambda x: module(x)),
        platforms=("cpu", "cuda"),
        disabled_checks=jaxops.EXPORT_CHECKS,
    )
    x = hidden().update(shape=jax.export.symbolic_shape(shape))
    assert kernels(export(x).mlir_module()) == APART


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual], ids=str)
def test_each_shard_of_the_batch_runs_the_kernel(axis_type):
    is_manual = axis_type == AxisType.Manual
    mesh = jax.sharding.Mesh(h100.devices(4), "data", (AxisType.Auto if is_manual else axis_type,))
    whole, split = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
    module = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), intermediate()
    )
    specs = {"in_specs": (whole.spec, split.spec), "out_specs": split.spec}
    function = jax.shard_map(call, mesh=mesh, **specs) if is_manual else call
    hlo = jax.jit(function).lower(module, hidden(sharding=split)).compile().as_text()
    assert kernels(hlo) == FUSED
    assert h100.kernel_calls(hlo)["forward"][0]["x"].shape == (1, 128, 32)
    assert "all-gather" not in hlo
