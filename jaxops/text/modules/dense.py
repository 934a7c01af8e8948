"""`activation(x @ weight.T + bias)`, and with `use_residual` the input added to that."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.activations import activate, of_torch
from jaxops.text.modules.module import Context, Folder, Module

_FIELDS = ("in_features", "out_features", "bias", "activation_function", "use_residual")


class Dense(Module):
    def __init__(self, folder: Folder, width: int) -> None:
        fields = folder.config(followed=(*_FIELDS, "module_input_name", "module_output_name"))
        self._read_names(fields)
        if (inputs := fields.get("in_features", width)) != width:
            raise ValueError(
                f"The Dense module {folder.path} takes {inputs} inputs, but gets {width}."
            )
        self.width, self.has_residual = (
            fields.get("out_features", 0),
            bool(fields.get("use_residual")),
        )
        self.activation = fields.get("activation_function") or "torch.nn.modules.activation.Tanh"
        of_torch(self.activation)
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": (self.width, width)}
        if fields.get("bias", True):
            shapes["linear.bias"] = (self.width,)
        if self.has_residual and self.width != width:
            shapes["residual.weight"] = (self.width, width)
        stored = folder.parameters(shapes)
        self.weight, self.bias = stored["linear.weight"], nnx.data(stored.get("linear.bias"))
        self.residual = nnx.data(stored.get("residual.weight"))

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        def times(weight: nnx.Param) -> jax.Array:
            return jnp.matmul(x, weight[...].T, precision="highest")

        out = times(self.weight)
        if self.bias is not None:
            out += self.bias[...][None, None]
        out = activate(of_torch(self.activation), out)
        if self.has_residual:
            out += x if self.residual is None else times(self.residual)
        return out

    def config(self) -> dict[str, Any]:
        return {
            "in_features": self.weight.shape[1],
            "out_features": self.width,
            "bias": self.bias is not None,
            "activation_function": self.activation,
            **({"use_residual": True} if self.has_residual else {}),
            **self._names(),
        }

    def tensors(self) -> dict[str, nnx.Param]:
        named = {
            "linear.weight": self.weight,
            "linear.bias": self.bias,
            "residual.weight": self.residual,
        }
        return {name: parameter for name, parameter in named.items() if parameter is not None}
