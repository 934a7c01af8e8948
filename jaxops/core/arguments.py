"""Turns what a user passed into arrays and hashable attributes, or says what is wrong with it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.expression import Expression
from jaxops.core.spec import FLOAT_DTYPES, Attribute, Range, Spec, Tensor

_INT32 = np.iinfo(np.int32)


def read_attributes(spec: Spec, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _read_attribute(
            f"{spec.name}: {name}", attribute, arguments.get(name, attribute.default)
        )
        for name, attribute in spec.attributes.items()
    }


def read_inputs(spec: Spec, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that were given: an array each, or a list of arrays for one that came in parts."""
    inputs: dict[str, Any] = {}
    for name, tensor in spec.inputs.items():
        subject = f"{spec.name}: {name}"
        value: Any = arguments.get(name)
        if value is None and tensor.optional:
            continue
        if tensor.repeated and isinstance(value, list | tuple):
            if not value:
                raise ValueError(f"{subject} must have at least 1 part, but got none.")
            inputs[name] = [
                read_array(f"{subject}[{index}]", part) for index, part in enumerate(value)
            ]
        elif tensor.range is not None and np.ndim(value) == 0 and not _is_jax_value(value):
            inputs[name] = _read_scalar(subject, tensor, tensor.range, value)
        else:
            inputs[name] = read_array(subject, value)
    return inputs


def read_array(subject: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "USOMm":
            raise TypeError(f"{subject} must be an array of numbers, but got dtype {value.dtype}.")
        # JAX would wrap these silently.
        if value.dtype.kind in "iu" and value.size and not np.can_cast(value.dtype, np.int32):
            for extreme in (int(value.min()), int(value.max())):
                if not _INT32.min <= extreme <= _INT32.max:
                    raise ValueError(f"{subject} must fit int32, but holds {extreme}.")
        return value
    if not _is_jax_value(value):
        raise TypeError(f"{subject} must be a JAX or NumPy array, but got {type(value).__name__}.")
    # A Flax variable stands for its array.
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def check_implementation(subject: str, value: Any) -> None:
    if value not in (None, "cuda", "xla"):
        raise ValueError(f'{subject} must be None, "cuda" or "xla", but got {value!r}.')


def is_count(value: Any) -> bool:
    """Whether this is a Python or NumPy integer of at least 1."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0


def narrow(tensor: Tensor, array: jax.Array) -> jax.Array:
    """Brings ids, masks and weakly typed scalars to the one dtype that kernels read them in."""
    accepted = [dtype.text for dtype in tensor.dtypes]
    if "int32" in accepted and jnp.issubdtype(array.dtype, jnp.integer):
        if not np.can_cast(array.dtype, np.int32):
            # Saturate, so that an id that is out of range stays out of range.
            lowest = max(_INT32.min, jnp.iinfo(array.dtype).min)
            array = jnp.clip(array, lowest, _INT32.max)
        return array.astype(jnp.int32)
    if "bool" in accepted and array.dtype == bool:
        return array.astype(jnp.int32)
    if accepted == ["float32"] and jax.typeof(array).weak_type:
        return array.astype(jnp.float32)
    return array


def _is_jax_value(value: Any) -> bool:
    return isinstance(value, jax.Array) or hasattr(value, "__jax_array__")


def _read_scalar(subject: str, tensor: Tensor, bounds: Range, value: Any) -> np.generic:
    if Expression("int32") in tensor.dtypes:
        return np.int32(_read_int(subject, bounds, value))
    return np.float32(_read_float(subject, bounds, value))


def _read_attribute(subject: str, attribute: Attribute, value: Any) -> Any:
    if value is None and attribute.default is None and not attribute.required:
        return None
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{subject} must be known while tracing, but got a traced value. "
            "Pass a Python value, or make it a static argument of the jitted function."
        )
    match attribute.type:
        case "int" if attribute.pair:
            sides = value if isinstance(value, tuple | list) else (value, value)
            if len(sides) != 2:
                raise ValueError(f"{subject} must be an integer or a pair, but got {value!r}.")
            single = dataclasses.replace(attribute, pair=False, required=True)
            return tuple(_read_attribute(subject, single, side) for side in sides)
        case "int":
            return _read_int(subject, attribute.range, value)
        case "float":
            return _read_float(subject, attribute.range, value)
        case "flag":
            return read_flag(subject, value)
        case "dtype":
            return _read_dtype(subject, value)


def _unboxed(value: Any) -> Any:
    is_scalar_array = isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0
    return value.item() if is_scalar_array else value


def _read_int(subject: str, bounds: Range, value: Any) -> int:
    value = _unboxed(value)
    if not isinstance(value, int) or value not in bounds:
        raise ValueError(f"{subject} must be an integer, {bounds}, but got {value!r}.")
    return int(value)


def _read_float(subject: str, bounds: Range, value: Any) -> float:
    value = _unboxed(value)
    # Kernels get a float32, so that is what has to be in range.
    fits = isinstance(value, int | float) and abs(value) <= float(np.finfo(np.float32).max)
    if not fits or float(value) not in bounds or float(np.float32(value)) not in bounds:
        raise ValueError(f"{subject} must be a finite float32, {bounds}, but got {value!r}.")
    return float(value)


def read_flag(subject: str, value: Any) -> bool:
    value = _unboxed(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise ValueError(f"{subject} must be True, False, 0 or 1, but got {value!r}.")
    return bool(value)


def _read_dtype(subject: str, value: Any) -> str:
    try:
        name = jax.dtypes.canonicalize_dtype(value).name
    except TypeError:
        name = repr(value)
    if name not in FLOAT_DTYPES:
        raise TypeError(f"{subject} must be one of {', '.join(FLOAT_DTYPES)}, but got {name}.")
    return name
