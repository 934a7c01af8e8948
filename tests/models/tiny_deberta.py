"""Small DeBERTas, ours and transformers', and inputs for them."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops.models
from jaxops.models import DebertaConfig

V3 = {
    "model_type": "deberta-v2",
    "vocab_size": 20,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 24,
    "position_biased_input": False,
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 6,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}
# All that v3 leaves out.
EXTRAS = {
    "position_biased_input": True,
    "type_vocab_size": 2,
    "embedding_size": 16,
    "conv_kernel_size": 3,
    "conv_groups": 2,
}
IDS = np.random.default_rng(0).integers(1, 20, size=(2, 21))
TYPES = np.random.default_rng(1).integers(2, size=(2, 21))
MASK = np.array([[1] * 21, [1] * 6 + [0] + [1] * 9 + [0] * 5])

# Tiny programs spend their time in the compiler.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def our_class(head):
    return getattr(jaxops.models, f"Deberta{head}")


def ours(head="Model", fields=None, implementation="xla", **options):
    """A model in eval mode, none of whose parameters is 0 or 1."""
    config = DebertaConfig(**V3 | (fields or {}))
    build = functools.partial(our_class(head), config, implementation=implementation, **options)
    return filled(lambda: build(rngs=nnx.Rngs(0)))


def filled(build):
    """What `build` returns, with values from NumPy, which has nothing to compile."""
    module, rng = nnx.eval_shape(build), np.random.default_rng(0)
    for path, parameter in parameters(module).items():
        value = rng.normal(path[-1] == "scale", 0.2, parameter.shape)
        parameter.set_value(jax.device_put(value.astype(parameter.dtype)))
    for seed, (_, node) in enumerate(nnx.iter_modules(module)):
        if isinstance(node, nnx.Dropout):
            node.rngs = nnx.Rngs(seed).dropout
    module.eval()
    return module


def theirs(head="Model", fields=None):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**V3 | (fields or {}))
    torch.manual_seed(0)
    version = "Deberta" if config.model_type == "deberta" else "DebertaV2"
    model = getattr(transformers, version + head)(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(name.endswith("LayerNorm.weight")), 0.2)
    return model.eval()


def parameters(model):
    return dict(nnx.to_flat_state(nnx.state(model, nnx.Param)))


def result(output):
    """The main result of any of our models or of transformers', as a list of arrays."""
    names = ("last_hidden_state", "logits", "start_logits", "end_logits")
    return [getattr(output, name) for name in names if hasattr(output, name)]


def run(model, *arguments, **options):
    arrays = {name: value for name, value in options.items() if isinstance(value, np.ndarray)}
    jitted = quick_jit(lambda model, arguments, arrays: model(*arguments, **options | arrays))
    return jitted(model, arguments, arrays)


def assert_trees_close(actual, expected, atol=0.0, rtol=0.0):
    flat, leaves = jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)
    assert leaves
    for (path, one), other in zip(flat, leaves, strict=True):
        np.testing.assert_allclose(
            np.float32(one), np.float32(other), rtol, atol, equal_nan=False, err_msg=str(path)
        )
