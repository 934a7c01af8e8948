"""An FP8 copy gives what transformers gives when its projections' operands are rounded alike."""

import copy
import re
import types

import fp8_oracles
import jax
import numpy as np
import pytest
from checks import needs_kernels
from families import DECODERS, FAMILIES, IDS, MASK, ROTARY_BERTS, in_torch, load, saved
from flax import nnx
from tiny_deberta import run

from jaxops.models import AutoModel, Predictor, add_lora
from jaxops.ops._gemm import fusion

UNSUITED = ("modernbert", *ROTARY_BERTS, *DECODERS)
SUITED = [family for family in FAMILIES if not family.startswith(UNSUITED)]


def with_rounded_operands(model):
    """Where a projection reads a norm's result, each row has a scale."""
    torch, model = pytest.importorskip("torch"), copy.deepcopy(model)

    first = int(model.config.model_type == "mpnet" or hasattr(model.config, "conv_kernel_size"))

    def rounded(x, is_scaled=True):
        values = x.detach().double().numpy()
        values, scales = fp8_oracles.scaled_rows(values) if is_scaled else (values, np.ones(()))
        return torch.tensor(np.float64(fp8_oracles.rounded(values)) * scales[..., None]).float()

    def forward(self, x):
        # DeBERTa's table of positions goes through the same projections, and is not rounded.
        if x.shape[:2] != (2, 24):
            return torch.nn.functional.linear(x, self.weight, self.bias)
        return torch.nn.functional.linear(
            rounded(x, self.is_scaled), rounded(self.weight), self.bias
        )

    for name, module in model.named_modules():
        if re.search(rf"layer\.[{first}-9]", name) and isinstance(module, torch.nn.Linear):
            module.is_scaled = not name.endswith(("output.dense", "out_lin", "lin2", "attn.o"))
            module.forward = types.MethodType(forward, module)
    return model


def distance(ours, theirs):
    """For the middle token, since a value that is a hair from a tie may round either way."""
    errors = np.float32(ours.last_hidden_state) - theirs.last_hidden_state.detach().numpy()
    return np.median(np.linalg.norm(errors, axis=-1)[MASK[:2] != 0])


@pytest.mark.parametrize(
    ("family", "fields"),
    [*((family, {}) for family in SUITED), ("deberta-v2", {"conv_kernel_size": 3})],
)
def test_each_family_rounds_what_the_scheme_says(family, fields):
    theirs, folder = saved(family, num_hidden_layers=2, **fields)
    frozen = AutoModel.from_pretrained(folder, implementation="xla").for_inference(precision="fp8")
    ours = run(frozen, IDS[:2], MASK[:2])
    assert distance(ours, in_torch(with_rounded_operands(theirs), IDS[:2], MASK[:2])) < 1e-3
    assert distance(ours, in_torch(theirs, IDS[:2], MASK[:2])) > 1e-2


@pytest.mark.parametrize("family", ["bert", "mpnet", "deberta-v2"])
def test_a_text_does_not_depend_on_its_neighbours(hopper_implementation, family):
    theirs, folder = saved(family, intermediate_size=48, num_hidden_layers=2)
    model = AutoModel.from_pretrained(folder, dtype="float16", implementation=hopper_implementation)
    predictor = Predictor(model, [(2, 24)], precision="fp8")
    first, second = (predictor([IDS[0, :12], IDS[row, :9]])[0] for row in (1, 2))
    np.testing.assert_array_equal(first, second)
    expected = in_torch(theirs, IDS[:1, :12]).last_hidden_state[0].detach().numpy()
    assert np.linalg.norm(first - expected) < 0.15 * np.linalg.norm(expected)


@needs_kernels
@pytest.mark.usefixtures("as_if_on_hopper")
@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_rounding_takes_no_pass_of_its_own(family):
    model = AutoModel.from_pretrained(saved(family, intermediate_size=48)[1], dtype="bfloat16")
    traced = jax.jit(type(model).__call__).trace(model.for_inference(precision="fp8"), IDS, MASK)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    assert any("custom_call @jaxops_fp8_dense" in line for line in lines)
    assert not [line for line in lines if "f8E4M3" in line and "stablehlo.convert" in line]


def test_adapters_are_merged_first_and_a_copy_can_be_frozen_again():
    model = load("bert")
    add_lora(model, rngs=nnx.Rngs(0))
    frozen = model.for_inference(precision="fp8").for_inference()
    expected = in_torch(with_rounded_operands(saved("bert")[0]), IDS[:2], MASK[:2])
    assert distance(run(frozen, IDS[:2], MASK[:2]), expected) < 1e-3


def test_what_cannot_be_done_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="does not suit modernbert"):
        load("modernbert").for_inference(precision="fp8")
    with pytest.raises(ValueError, match=r"precision must be None or .fp8., but got 'int8'"):
        load("bert").for_inference(precision="int8")
    frozen = load("bert").for_inference(precision="fp8")
    with pytest.raises(ValueError, match=r"An FP8 copy has no .*output_attentions"):
        frozen(IDS, output_attentions=True)
    with pytest.raises(ValueError, match="Save the original"):
        frozen.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("is_hopper", "dtype", "message"),
    [(False, "bfloat16", "needs an H100 or H200"), (True, "float32", "needs a dtype of bfloat16")],
)
def test_a_gpu_never_gives_16_bits_in_silence(monkeypatch, is_hopper, dtype, message):
    model = load("bert", dtype=dtype, implementation=None)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(fusion, "is_on_hopper", lambda: is_hopper)
    with pytest.raises(ValueError, match=message):
        model.for_inference(precision="fp8")
