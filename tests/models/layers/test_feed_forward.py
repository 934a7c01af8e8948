"""When the feed-forward's matmul and GELU are one kernel, on a machine that claims a Hopper."""

import re

import gradient_oracles
import h100
import jax
import jax.numpy as jnp
import numpy as np
import op_arguments
import oracles
import pytest
from checks import needs_kernels
from flax import nnx
from jax.sharding import AxisType
from tiny_deberta import ours

import jaxops
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.feed_forward import feed_forward_sublayer
from jaxops.ops._gemm import fusion
from jaxops.ops._gemm.feed_forward import feed_forward

pytestmark = [needs_kernels, pytest.mark.filterwarnings("error::RuntimeWarning")]
FUSED, APART = {"dense_gelu_forward"}, {"bias_gelu_forward"}
FUSED_BOTH_WAYS = FUSED | {"dense_gelu_backward_forward"}
APART_BOTH_WAYS = APART | {"bias_gelu_backward"}
NORM = {"skip_layer_norm_forward", "skip_layer_norm_backward"}


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(fusion, "is_on_hopper", lambda: True)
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
    monkeypatch.setattr(fusion, "is_on_hopper", lambda: False)
    assert kernels_of(call, intermediate(), hidden()) == APART


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_training_computes_no_matmul_twice(wrap):
    step = jax.value_and_grad(lambda module, x: wrap(call)(module, x).sum())
    assert kernels_of(step, intermediate(), hidden()) == APART_BOTH_WAYS


def layer():
    return ours(implementation="cuda", dtype=jnp.bfloat16).encoder.layer[0]


def training_step(wrap=jax.jit):
    """Of a layer's feed-forward network."""

    def loss(module, x):
        return feed_forward_sublayer(
            module.intermediate, module.output, x, DropoutMode(deterministic=True, rngs=None)
        ).sum()

    def step(module, x):
        graph, parameters, rest = nnx.split(module, nnx.Param, ...)
        return jax.value_and_grad(wrap(lambda p, x: loss(nnx.merge(graph, p, rest), x)), (0, 1))(
            parameters, x
        )

    return step


def batch_of(rows):
    return hidden().update(shape=(4, rows // 4, 32))


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
@pytest.mark.parametrize(("rows", "expected"), [(2048, FUSED_BOTH_WAYS), (2044, APART_BOTH_WAYS)])
def test_training_a_layer(wrap, rows, expected):
    assert kernels_of(training_step(wrap), layer(), batch_of(rows)) == expected | NORM


def test_training_with_a_replaced_second_projection():
    module = layer()
    module.output.dense = nnx.LoRALinear(24, 32, lora_rank=2, rngs=nnx.Rngs(0))
    assert kernels_of(training_step(), module, batch_of(2048)) == APART_BOTH_WAYS | NORM


@pytest.mark.parametrize("part", ["intermediate", "output"])
def test_a_replaced_part_of_a_layer_is_called(part):
    module, calls = layer(), []
    original = getattr(module, part)

    class Watched(type(original)):
        def __call__(self, *arguments):
            calls.append(part)
            return super().__call__(*arguments)

    original.__class__ = Watched
    kernels_of(training_step(), module, batch_of(2048))
    assert calls == [part]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual], ids=str)
def test_each_shard_trains_on_the_kernels(axis_type):
    is_manual = axis_type == AxisType.Manual
    mesh = jax.sharding.Mesh(h100.devices(4), "data", (AxisType.Auto if is_manual else axis_type,))
    specs = (jax.P("data"), jax.P(), jax.P(), jax.P())
    shapes = (4, 2048, 32), (32, 24), (24,), (24, 32)
    arguments = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in zip(shapes, specs, strict=True)
    ]
    function = feed_forward
    if is_manual:
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0])
    step = jax.jit(lambda *xs: jax.vjp(function, *xs)[1](xs[0]))
    hlo = step.lower(*arguments).compile().as_text()
    assert kernels(hlo) == FUSED_BOTH_WAYS
    assert [call["x"].shape for call in h100.kernel_calls(hlo)["forward"]] == [(1, 2048, 32)] * 2
    assert "all-gather" not in hlo
    assert h100.all_reduced_elements(hlo) == 2 * 32 * 24 + 24


def test_a_replaced_projection_is_called():
    module = intermediate()
    module.dense = nnx.LoRALinear(32, 24, lora_rank=2, rngs=nnx.Rngs(0))
    assert kernels_of(call, module, hidden()) == APART


def test_a_replaced_matmul_is_called():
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


@pytest.mark.parametrize("platforms", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_an_export_for_two_platforms_runs_on_the_cpu(platforms):
    arguments = op_arguments.dense_gelu((2048,), 16, 16)
    x, up, bias = arguments.values()

    def network(x):
        return feed_forward(x, up, bias, up)

    def forward_and_backward(x):
        return network(x), jax.vjp(network, x)[1](x)

    options = {"platforms": platforms, "disabled_checks": jaxops.EXPORT_CHECKS}
    exported = jax.export.export(jax.jit(forward_and_backward), **options)(x)
    out, [d_x] = exported.call(jax.device_put(x, jax.devices("cpu")[0]))
    weights = {"up": up, "bias": bias, "down": up}
    expected = gradient_oracles.feed_forward([oracles.as_float64(x)], x=x, **weights)["x"]
    for actual, wanted in (out, oracles.feed_forward(x, **weights)), (d_x, expected):
        np.testing.assert_allclose(oracles.as_float64(actual), wanted, atol=2e-2)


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
