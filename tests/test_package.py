"""What `import jaxops` gives, and what it leaves out."""

import inspect
import re
import subprocess
import sys
import types

import jax
import pytest
from jax.extend.core import Primitive

import jaxops
from jaxops.core import backend
from jaxops.core.spec import SPEC_FOLDER
from jaxops.ops._gemm import fusion

pytestmark = pytest.mark.smoke

# Programs rely on these. A keyword may be added after them.
POSITIONAL_ARGUMENTS = {
    "attention_update": ["lse", "go"],
    "bert_emb_layer_norm": ["token_id", "segment_id", "input_mask"],
    "bias_gelu": ["x", "bias"],
    "disentangled_attention": ["c2c", "c2p", "p2c"],
    "embed_layer_norm": ["token_ids", "word_table", "gamma", "beta"],
    "flash_attention": ["q", "k", "v"],
    "flash_disentangled_attention": ["q", "k", "v", "pos_q", "pos_k"],
    "max_sim": ["queries", "documents"],
    "ring_disentangled_attention": ["q", "k", "v", "pos_q", "pos_k"],
    "rms_norm": ["x", "gamma"],
    "rotary": ["x", "positions", "frequencies"],
    "skip_layer_norm": ["x", "skip", "gamma", "beta"],
    "skip_layer_norm_interleaved": ["x", "skip", "gamma", "beta"],
}
# The parameters that stand for a spec's tensors under other names, with their defaults.
OTHER_NAMES = {
    name: {
        "query_mask": ("mask", None),
        "key_mask": ("mask", None),
        "seeds": ("dropout_key", None),
        "lse": ("return_lse", False),
    }
    for name in ("flash_attention", "flash_disentangled_attention")
}
OPS = [name for name in jaxops.__all__ if hasattr(getattr(jaxops, name), "spec")]


def test_import_needs_none_of_the_model_libraries():
    program = "import sys, jaxops; print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-P", "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "jaxops" in imported
    assert not {"flax", "safetensors", "huggingface_hub", "tokenizers"} & set(imported)


@pytest.mark.parametrize(("name", "expected"), POSITIONAL_ARGUMENTS.items())
def test_positional_arguments(name, expected):
    parameters = inspect.signature(getattr(jaxops, name)).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == expected


@pytest.mark.parametrize("name", OPS)
def test_an_op_has_its_spec_and_primitive(name):
    op = getattr(jaxops, name)
    assert op.spec.name == name
    assert isinstance(op.primitive, Primitive)


@pytest.mark.parametrize("name", OPS)
def test_signature_agrees_with_the_spec(name):
    op = getattr(jaxops, name)
    parameters = inspect.signature(op).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}
    renamed = OTHER_NAMES.get(name, {})
    keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    expected = {
        key: inspect.Parameter.empty if attribute.required else attribute.default
        for key, attribute in op.spec.attributes.items()
    }
    optional = [key for key, t in op.spec.inputs.items() if t.optional and key in keywords]
    expected |= {key: 0 if key.endswith("_offset") else None for key in optional}
    expected |= dict(renamed.values()) | {"implementation": None}
    assert defaults.keys() == {*op.spec.inputs, *expected} - renamed.keys()
    assert {key: defaults[key] for key in expected} == expected


@pytest.mark.parametrize("name", OPS)
def test_docstring_describes_every_argument(name):
    op = getattr(jaxops, name)
    described = re.findall(r"^ +\**(\w+): ", op.__doc__.partition("Args:")[2], re.MULTILINE)
    assert [key for key in inspect.signature(op).parameters if key not in described] == []


def test_describe_gives_the_version_kernels_device_and_paths(capsys):
    jaxops.describe()
    heading, *lines = capsys.readouterr().out.splitlines()
    described = dict(line.split(": ", 1) for line in lines)
    assert jaxops.__version__ in heading
    assert jax.devices()[0].device_kind in described["device"]
    assert described["kernels"] == (
        backend.extension.architectures if backend.extension else "none"
    )
    path = "cuda" if backend.extension and jax.default_backend() == "gpu" else "xla, because"
    for name in OPS:
        has_kernel = getattr(jaxops, name).spec.has_kernel
        assert described[name].startswith(path if has_kernel else "xla, because it has no kernel")


@pytest.mark.parametrize(
    ("is_on_hopper", "path"), [(True, "fused if .* 128 tokens"), (False, "separate steps, because")]
)
def test_describe_says_which_fusions_will_run(monkeypatch, capsys, is_on_hopper, path):
    monkeypatch.setattr(fusion, "is_on_hopper", lambda: is_on_hopper)
    jaxops.describe()
    assert re.search(f"^dense_gelu, for inference: {path}", capsys.readouterr().out, re.MULTILINE)


def test_importing_jaxops_registers_and_describes_the_op_of_every_spec():
    program = [sys.executable, "-P", "-c", "import jaxops; jaxops.describe()"]
    described = subprocess.run(program, capture_output=True, text=True, check=True).stdout
    specs = {file.stem for file in SPEC_FOLDER.glob("*.yaml")}
    assert "dense_gelu_backward" in specs
    assert specs <= set(re.findall(r"^\w+", described, re.MULTILINE))


@pytest.mark.parametrize(
    ("cubins", "ptx", "capability", "path"),
    [
        ((80, 90), (90,), "8.9", "cuda"),
        ((80, 90), (90,), "12.0", "cuda"),
        ((86,), (), "8.9", "cuda"),
        (
            (86,),
            (),
            "8.0",
            "xla, because .* built for those, and the card is sm_80.* JAXOPS_ARCH=80",
        ),
        ((86,), (), "9.0", "xla, because .* JAXOPS_ARCH=90"),
        ((90,), (), "10.0", "xla, because .* JAXOPS_ARCH=100"),
        ((80, 90), (90,), "7.5", "xla, because .* 8.0 .* the card has 7.5"),
    ],
)
def test_a_card_that_the_build_left_out_takes_the_portable_path(
    monkeypatch, capsys, cubins, ptx, capability, path
):
    build = types.SimpleNamespace(architectures="those", cubins=cubins, ptx=ptx)
    monkeypatch.setattr(fusion, "is_on_hopper", lambda: False)
    build.runtime_version, build.driver_version = 13000, lambda: 13000
    card = types.SimpleNamespace(compute_capability=capability, device_kind="card")
    monkeypatch.setattr(backend, "extension", build)
    monkeypatch.setattr(backend, "nvidia_gpus", lambda: [card])
    jaxops.describe()
    assert re.search(f"^skip_layer_norm: {path}", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(
    ("cubins", "path"), [((90, 120), "cuda"), ((90,), r"xla, because .* CUDA 13\.2, .* CUDA 13\.0")]
)
def test_only_ptx_needs_a_driver_as_new_as_the_compiler(monkeypatch, capsys, cubins, path):
    build = types.SimpleNamespace(architectures="those", cubins=cubins, ptx=(90,))
    build.runtime_version, build.driver_version = 13020, lambda: 13000
    card = types.SimpleNamespace(compute_capability="12.0", device_kind="card")
    monkeypatch.setattr(backend, "extension", build)
    monkeypatch.setattr(backend, "nvidia_gpus", lambda: [card])
    monkeypatch.setattr(fusion, "is_on_hopper", lambda: False)
    jaxops.describe()
    assert re.search(f"^skip_layer_norm: {path}", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_a_program_loads_every_cuda_kernel_before_it_starts():
    program = """
import jax, jaxops
from jaxops._cuda import count_kernels
x = jax.numpy.ones((4, 8)).block_until_ready()
print(*count_kernels())
jaxops.bias_gelu(x).block_until_ready()
print(*count_kernels())
"""
    run = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    total, before, _, after = map(int, run.stdout.split())
    assert before < after == total
