"""A Llama in FP8 rounds what docs/fp8.md says, and no outlier is clamped."""

import copy
import types

import fp8_oracles
import jax
import numpy as np
import pytest
from checks import needs_kernels
from families import IDS, MASK, in_torch, saved
from flax import nnx
from test_fp8_models import distance
from tiny_deberta import run

from jaxops.models import AutoModel, Predictor, add_lora

SIZES = {"num_hidden_layers": 2, "intermediate_size": 48, "head_dim": 64}
# A value within float32's error of a tie rounds either way, by the backend, and moves every token
# after it. At this size the weights and the texts have none.
FAR_FROM_TIES = {"intermediate_size": 96}


def llama(**fields):
    return saved("llama", **SIZES | fields)


def in_fp8(folder, **options):
    model = AutoModel.from_pretrained(folder, **{"implementation": "xla"} | options)
    return model.for_inference(precision="fp8")


def with_rounded_operands(model):
    torch, model = pytest.importorskip("torch"), copy.deepcopy(model).requires_grad_(False)

    def rounded(x):
        return torch.tensor(np.float32(fp8_oracles.rounded(x.double().numpy())))

    def forward(self, x):
        kernel = self.weight * self.unit
        scales = kernel.abs().amax(1, keepdim=True) / 448
        return torch.nn.functional.linear(
            rounded(x / self.unit), rounded(kernel / scales) * scales, self.bias
        )

    def scale_inputs(linear, bounds):
        linear.unit, linear.forward = bounds / 448, types.MethodType(forward, linear)

    def after_norm(norm, linear):
        bounds = norm.weight * len(norm.weight) ** 0.5
        scale_inputs(linear, bounds)
        return (linear.weight * bounds).norm(dim=1) + (
            0 if linear.bias is None else linear.bias.abs()
        )

    for layer in model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        *_, values = (after_norm(layer.input_layernorm, each) for each in projections)
        of_heads = values.view(-1, attention.head_dim)
        scale_inputs(
            attention.o_proj, of_heads.repeat_interleave(attention.num_key_value_groups, 0).ravel()
        )
        gates, ups = (
            after_norm(layer.post_attention_layernorm, each)
            for each in (mlp.gate_proj, mlp.up_proj)
        )
        scale_inputs(mlp.down_proj, gates * ups)
    return model


def relative_errors(ours, theirs):
    expected = theirs.last_hidden_state.detach().numpy()[MASK != 0]
    errors = np.float32(ours.last_hidden_state)[MASK != 0] - expected
    return np.linalg.norm(errors, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize(
    "fields",
    [{}, {"attention_bias": False, "mlp_bias": False, "hidden_act": "gelu_pytorch_tanh"}],
    ids=["biases", "tanh GELU"],
)
def test_it_rounds_what_the_scheme_says(fields):
    theirs, folder = llama(**FAR_FROM_TIES | fields)
    ours = run(in_fp8(folder), IDS[:2], MASK[:2])
    assert distance(ours, in_torch(with_rounded_operands(theirs), IDS[:2], MASK[:2])) < 1e-2
    assert distance(ours, in_torch(theirs, IDS[:2], MASK[:2])) > 0.3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_huge_and_dead_channels_cost_no_accuracy(hopper_implementation, dtype, tmp_path):
    """Some activations are made 3,000 times as large, and the next weights as much smaller."""
    original, folder = llama()
    theirs = copy.deepcopy(original).requires_grad_(False)
    for layer in theirs.layers:
        mlp, attention = layer.mlp, layer.self_attn
        for first in mlp.up_proj, attention.v_proj:
            first.weight[::4] *= 3000
            first.bias[::4] *= 3000
        mlp.down_proj.weight[:, ::4] /= 3000
        attention.o_proj.weight[:, ::4] /= 3000
        mlp.gate_proj.weight[1] = mlp.gate_proj.bias[1] = layer.input_layernorm.weight[2] = 0
    theirs.save_pretrained(tmp_path)
    usual, found = (
        relative_errors(
            run(in_fp8(where, dtype=dtype, implementation=hopper_implementation), IDS, MASK),
            in_torch(model, IDS, MASK),
        )
        for model, where in ((original, folder), (theirs, tmp_path))
    )
    assert usual.mean() < 0.3 and found.mean() < 1.2 * usual.mean()


def test_a_text_does_not_depend_on_its_neighbours(hopper_implementation):
    options = {"dtype": "bfloat16", "implementation": hopper_implementation}
    model = AutoModel.from_pretrained(llama()[1], **options)
    predictor = Predictor(model, [(2, 24)], precision="fp8")
    first, second = (predictor([IDS[0, :12], IDS[row, :9]])[0] for row in (1, 2))
    np.testing.assert_array_equal(first, second)


@needs_kernels
@pytest.mark.usefixtures("as_if_on_hopper")
def test_rounding_takes_no_pass_of_its_own():
    model = in_fp8(llama()[1], dtype="bfloat16", implementation=None)
    traced = jax.jit(type(model).__call__).trace(model, IDS, MASK)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    assert not [line for line in lines if "f8E4M3" in line and "stablehlo.convert" in line]


def test_adapters_are_merged_first():
    theirs, folder = llama(**FAR_FROM_TIES)
    model = AutoModel.from_pretrained(folder, implementation="xla")
    add_lora(model, rngs=nnx.Rngs(0))
    ours = run(model.for_inference(precision="fp8").for_inference(), IDS[:2], MASK[:2])
    assert distance(ours, in_torch(with_rounded_operands(theirs), IDS[:2], MASK[:2])) < 1e-2


def test_an_activation_that_has_no_kernel_is_refused():
    with pytest.raises(ValueError, match="needs a hidden_act of SiLU or a GELU, not 'sigmoid'"):
        in_fp8(llama(hidden_act="sigmoid")[1])


@pytest.mark.parametrize("part", ["attn", "mlp", "mlp_norm", None])
def test_a_subclass_is_refused_and_not_dropped(part):
    model = AutoModel.from_pretrained(llama()[1], implementation="xla")
    module = getattr(model.layers[1], part) if part else model.layers[1]
    module.__class__ = type("Custom", (type(module),), {})
    with pytest.raises(ValueError, match=r"as they were built, but .* replaced by a Custom"):
        model.for_inference(precision="fp8")


def test_a_copy_takes_no_adapters():
    with pytest.raises(ValueError, match=r"cannot be trained\. Use the original"):
        add_lora(in_fp8(llama()[1]), rngs=nnx.Rngs(0))
