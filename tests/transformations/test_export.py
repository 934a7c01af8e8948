"""Programs that outlive their process: `jax.export` and the persistent compilation cache."""

import subprocess
import sys

import jax
import pytest
import toy_op
from checks import needs_kernels
from oracle_checks import assert_with_gradient, with_gradient
from placement import AUTO, Layout, auto_and_explicit, collectives, place
from processes import child_environment
from spec_cases import TOY, every_kernel, every_op, for_each

import jaxops


def export(function, types, platforms, checks=jaxops.EXPORT_CHECKS):
    return jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=checks)(types)


def reloaded(exported, vjp_order=0):
    pytest.importorskip("flatbuffers", reason="JAX needs flatbuffers to serialise an export")
    return jax.export.deserialize(exported.serialize(vjp_order))


@needs_kernels
@every_op
def test_one_export_serves_any_batch_on_cpu_and_gpu(case, implementation):
    """The device picks the path, so `implementation` only says where to run."""
    symbolic = case.resized(*jax.export.symbolic_shape("batch"))
    exported = export(case.op(), symbolic.types(), ["cpu", "cuda"])
    release = jaxops.__version__.replace(".", "_")
    target = f"@jaxops_{case.spec.name}_forward_v{release}("
    assert (target in exported.mlir_module()) == case.spec.has_kernel

    device = jax.devices("cpu" if implementation == "xla" else "gpu")[0]
    inputs = case.resized(3).inputs()
    results = jax.jit(with_gradient(case, exported.call))(jax.device_put(inputs, device))
    assert_with_gradient(case, results, case.oracle, inputs)


@needs_kernels
@every_op
def test_a_serialised_export_keeps_its_gradient(case):
    symbolic = case.resized(*jax.export.symbolic_shape("batch"))
    exported = export(case.op(), symbolic.types(), ["cpu", "cuda"])
    loaded = reloaded(exported, vjp_order=1 if case.spec.backward else 0)
    if case.spec.backward and case.spec.has_kernel:
        assert f"@jaxops_{case.spec.name}_backward_v" in loaded.vjp().mlir_module()
    inputs = case.resized(1).inputs()
    results = jax.jit(with_gradient(case, loaded.call))(inputs)
    assert_with_gradient(case, results, case.oracle, inputs)


@needs_kernels
@every_kernel
def test_kernels_need_the_export_checks(case):
    with pytest.raises(ValueError, match=f"jaxops_{case.spec.name}_forward"):
        export(case.op(), case.types(), ["cuda"], checks=())


@every_op
def test_the_portable_path_exports_without_them(case):
    exported = export(case.op("xla"), case.types(), ["cpu", "cuda", "tpu"], checks=())
    assert "custom_call @jaxops" not in exported.mlir_module()


@for_each([TOY])
@pytest.mark.parametrize("batch", [4, "batch"])
def test_an_export_for_one_device_called_on_four(case, batch):
    types = case.resized(*jax.export.symbolic_shape(str(batch))).types()
    exported = export(case.op(), types, ["cpu"], toy_op.EXPORT_CHECKS)
    layout, inputs = Layout((AUTO,), is_set=False), case.inputs()
    placed = place(inputs, layout.mesh(), case.partition(case.names, layout.batch_axes(case)))
    results = jax.jit(with_gradient(case, exported.call))(placed)
    assert_with_gradient(case, results, case.oracle, inputs)


@for_each([TOY])
@auto_and_explicit
def test_an_export_for_four_devices_stays_sharded(case, layout):
    mesh, inputs = layout.mesh(), case.inputs()
    placed = place(inputs, mesh, case.partition(case.names, layout.batch_axes(case)))
    with layout.entered(mesh):
        exported = export(with_gradient(case, case.op()), placed, ["cpu"], toy_op.EXPORT_CHECKS)
        compiled = jax.jit(reloaded(exported).call).lower(placed).compile()
    assert set(collectives(compiled.as_text())) == {"all-reduce"}
    assert_with_gradient(case, compiled(placed), case.oracle, inputs)


COUNT_CACHE_HITS = """
import jax
from oracle_checks import assert_with_gradient, with_gradient
from spec_cases import FIRST_CASES

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
inputs = [case.inputs() for case in FIRST_CASES]
steps = [with_gradient(case, case.op()) for case in FIRST_CASES]
results = jax.jit(lambda inputs: [step(x) for step, x in zip(steps, inputs)])(inputs)
print(*(events.count(f"/jax/compilation_cache/cache_{kind}") for kind in ("hits", "misses")))
for case, result, x in zip(FIRST_CASES, results, inputs):
    assert_with_gradient(case, result, case.oracle, x)
"""


@pytest.mark.full
def test_a_second_process_finds_the_program_in_the_persistent_cache(tmp_path):
    environment = child_environment(
        JAX_COMPILATION_CACHE_DIR=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
    )

    def hits_and_misses():
        command = [sys.executable, "-c", COUNT_CACHE_HITS]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True).split()

    assert [hits_and_misses(), hits_and_misses()] == [["0", "1"], ["1", "0"]]
