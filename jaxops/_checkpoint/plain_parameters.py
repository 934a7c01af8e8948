"""A model's parameters as a checkpoint can hold them, whatever a user has replaced."""

import numpy as np
from flax import nnx

from jaxops._checkpoint.adapters import Factors
from jaxops._checkpoint.restore import parameters_of
from jaxops._checkpoint.tensors import ParameterPath


def plain_parameters(model: nnx.Module, as_built: nnx.Module) -> dict[ParameterPath, np.ndarray]:
    """The values for the parameters of `as_built` that make it compute what `model` does."""
    values = {path: np.asarray(value[...]) for path, value in parameters_of(model).items()}
    modules, built_modules = dict(nnx.iter_modules(model)), dict(nnx.iter_modules(as_built))
    expected = parameters_of(as_built)
    for owner in dict.fromkeys(path[:-1] for path in expected):
        module, built = modules.get(owner), built_modules[owner]
        if type(module) is nnx.LoRALinear and module.lora.base_module is None:
            a, b = (values.pop((*owner, "lora", name)) for name in ("lora_a", "lora_b"))
            values[*owner, "kernel"] = Factors(a, b, 1).added_to(values[*owner, "kernel"])
        elif type(module) is not type(built):
            raise ValueError(
                f"save_pretrained: {_dotted(owner)} is a {type(module).__name__}, which "
                f"transformers cannot load. Replace it with a {type(built).__name__} that computes "
                "the same, or save nnx.state(model) with Orbax."
            )
    for path in (*values, *expected):
        have, want = (getattr(tree.get(path), "shape", "absent") for tree in (values, expected))
        if have != want:
            raise ValueError(
                f"save_pretrained: {_dotted(path)} is {have} in the model, but {want} in the one "
                "that transformers builds from its config. Save nnx.state(model) with Orbax."
            )
    return values


def _dotted(path: ParameterPath) -> str:
    return ".".join(map(str, path))
