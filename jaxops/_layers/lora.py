"""LoRA: small trained factors beside frozen kernels."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._checkpoint.adapters import Factors, is_rate
from jaxops._checkpoint.restore import Frozen, is_under, parameters_of, read_rngs
from jaxops._checkpoint.tensors import ParameterPath
from jaxops._layers.dropout import mode_in_effect
from jaxops._layers.projections import add_bias
from jaxops.core.arguments import is_count


class AdaptedLinear(nnx.Module):
    """`x @ kernel + bias + scale * dropout(x) @ lora_a @ lora_b`, in an `nnx.Linear`'s place."""

    dropout: nnx.Dropout | None = None

    def __init__(self, linear: nnx.Linear, factors: Factors, like: nnx.Dropout) -> None:
        """Its dropout starts in the mode of the model's, `like`, and takes a stream from that."""
        if factors.dropout:
            self.dropout = nnx.Dropout(
                factors.dropout, deterministic=like.deterministic, rngs=like.rngs
            )
        self.kernel, self.bias = linear.kernel, nnx.data(linear.bias)
        self.lora_a, self.lora_b = (
            nnx.LoRAParam(jnp.asarray(x, linear.param_dtype)) for x in factors[:2]
        )
        self.scale = factors.scale
        self.dtype, self.sums = linear.dtype, linear.preferred_element_type

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel, a, b = (p[...].astype(x.dtype) for p in (self.kernel, self.lora_a, self.lora_b))
        kept = x if self.dropout is None else mode_in_effect().apply(self.dropout, x)
        out = jnp.dot(x, kernel, preferred_element_type=self.sums) + (self.scale * (kept @ a)) @ b
        return out if self.bias is None else add_bias(out, self.bias[...])

    @property
    def factors(self) -> Factors:
        rate = 0.0 if self.dropout is None else self.dropout.rate
        return Factors(self.lora_a[...], self.lora_b[...], self.scale, rate)

    def merged(self) -> nnx.Linear:
        kernel = self.factors.added_to(self.kernel[...])
        options = {
            "dtype": self.dtype,
            "param_dtype": self.kernel.dtype,
            "use_bias": self.bias is not None,
        }
        linear = nnx.eval_shape(
            lambda: nnx.Linear(
                *kernel.shape, **options, preferred_element_type=self.sums, rngs=nnx.Rngs(0)
            )
        )
        linear.kernel, linear.bias = nnx.Param(kernel), nnx.data(self.bias)
        return linear


def add_lora(
    model: Any,
    rank: int = 8,
    alpha: float = 16,
    targets: Iterable[str] | None = None,
    *,
    lora_dropout: float = 0.0,
    rngs: nnx.Rngs,
) -> None:
    """Adds adapters in place, and freezes all else but a classifier's or a reader's head.

    Only those are then `nnx.Param`s, and `nnx.LoRAParam`s, so only they get gradients and optimiser
    state. Until it is trained the model gives what it gave. `for_inference` and `save_pretrained`
    merge the adapters, and `save_adapter` saves them alone.

    Args:
        model: any of `jaxops.models`.
        rank: of each update.
        alpha: updates are multiplied by `alpha / rank`.
        targets: how the names end of the encoder's projections to adapt, in the parameter tree or
            in transformers, or `["all-linear"]`. By default those for the query and the value.
        lora_dropout: the share of each update's inputs that is dropped in training.
        rngs: for the first factor of each update. The second starts as zeros.
    """
    if not hasattr(model, "_checkpoint_class"):
        raise TypeError(
            f"add_lora: model must be one of jaxops.models, but is a {type(model).__name__}."
        )
    if not is_count(rank) or not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
        raise ValueError(
            f"add_lora: rank and alpha must be positive, but got {rank!r} and {alpha!r}."
        )
    if not is_rate(lora_dropout):
        raise ValueError(
            f"add_lora: lora_dropout must be from 0 to below 1, but got {lora_dropout!r}."
        )
    if factors_of(model):
        raise ValueError("add_lora: the model has adapters already.")
    if model.settings.precision or any(
        isinstance(node, nnx.Dropout) and node.rngs is None for _, node in nnx.iter_modules(model)
    ):
        raise ValueError(
            "add_lora: a copy from for_inference() cannot be trained. Use the original."
        )
    draw, factors = read_rngs(rngs).params, {}
    for path, (inputs, outputs) in _chosen(model, targets).items():
        a = jax.random.uniform(draw(), (inputs, rank), minval=-(inputs**-0.5), maxval=inputs**-0.5)
        factors[path] = Factors(
            a, jnp.zeros((rank, outputs)), float(alpha / rank), float(lora_dropout)
        )
    adapt(model, factors, model._trained_heads())


def adapt(model: Any, factors: Mapping[ParameterPath, Factors], trained: Collection[str]) -> None:
    """Freezes all but the dotted paths `trained`, and puts the factors beside their kernels."""
    for path, parameter in parameters_of(model).items():
        kind = nnx.LoRAParam if any(is_under(path, head) for head in trained) else Frozen
        _replace(model, path, kind(parameter.get_value()))
    modules: dict[Any, Any] = dict(nnx.iter_modules(model))
    like = next(module for module in modules.values() if isinstance(module, nnx.Dropout))
    for path, each in factors.items():
        _replace(model, path[:-1], AdaptedLinear(modules[path[:-1]], each, like))


def without_adapters(model: Any) -> Any:
    """The model as if it had been trained whole. It shares arrays with the original."""
    if not factors_of(model):
        return model
    model = nnx.clone(model)
    for path, module in list(nnx.iter_modules(model)):
        if isinstance(module, AdaptedLinear):
            _replace(model, path, module.merged())
    for path, parameter in parameters_of(model).items():
        _replace(model, path, nnx.Param(parameter.get_value()))
    model._encoder._text_files = dataclasses.replace(model._encoder._text_files, is_merged=True)
    return model


def factors_of(model: Any) -> dict[ParameterPath, Factors]:
    """By the path of their kernel."""
    return {
        (*path, "kernel"): module.factors
        for path, module in nnx.iter_modules(model)
        if isinstance(module, AdaptedLinear)
    }


def _chosen(model: Any, targets: Iterable[str] | None) -> dict[ParameterPath, tuple[int, ...]]:
    names = model._checkpoint_class(model.config, {})
    wanted = (
        [targets]
        if isinstance(targets, str)
        else list(names.lora_targets if targets is None else targets)
    )
    kernels = {
        (*path, "kernel"): module.kernel.shape
        for path, module in nnx.iter_modules(model)
        if type(module) is nnx.Linear and names.layers[-1] in path
    }

    def matches(path: ParameterPath, target: str) -> bool:
        spellings = ".".join(map(str, path[:-1])), names.name_of(path).removesuffix(".weight")
        return target == "all-linear" or any(
            f".{name}".endswith(f".{target}") for name in spellings
        )

    unmatched = [target for target in wanted if not any(matches(path, target) for path in kernels)]
    if unmatched or not wanted:
        raise ValueError(
            f"add_lora: targets must name projections of the layers, which are "
            f"{sorted({path[-2] for path in kernels})}, but got {unmatched}."
        )
    return {path: shape for path, shape in kernels.items() if any(matches(path, t) for t in wanted)}


def _replace(model: Any, path: ParameterPath, value: Any) -> None:
    for key in path[:-1]:
        model = model[key] if isinstance(key, int) else getattr(model, key)
    setattr(model, path[-1], value)
