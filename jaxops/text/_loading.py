"""From a name, or from a model in memory, to the one frozen model that a task holds."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxops._checkpoint.adapters import read_config
from jaxops._checkpoint.loading import text_files_of
from jaxops._checkpoint.source import Source
from jaxops._checkpoint.text_files import COLBERT
from jaxops._layers.pretrained import Pretrained
from jaxops._layers.settings import Precision, Settings
from jaxops.core.call import Implementation
from jaxops.text._pipeline_settings import config_overrides

# Gives the `Auto` class that a task needs, from a checkpoint's text files.
ChooseClass = Callable[[Mapping[str, bytes]], Any]


class Options(NamedTuple):
    dtype: DTypeLike | None
    precision: Precision
    implementation: Implementation


def load(source: Source, choose: ChooseClass, options: Options, device: Any) -> Any:
    """Each tensor goes to the device in the dtype that it is used in, and nowhere else."""
    files = text_files_of(source).contents
    auto, dtype = choose(files), options.dtype
    if dtype is None and device.platform == "gpu":
        dtype = auto._class_for(read_config(source))._checkpoint_class.config_class._half_dtype
    with jax.default_device(device):
        model = auto._trained(
            source,
            config_overrides(files),
            dtype=dtype,
            param_dtype=dtype,
            implementation=options.implementation,
        )
        return model._frozen(options.precision)


def adopt(model: Any, choose: ChooseClass, options: Options) -> Any:
    """A copy, which shares no buffer that a training step might donate."""
    if not isinstance(model, Pretrained):
        raise TypeError(
            f"A model in memory must be one of jaxops.models, but is a {type(model).__name__}. "
            "Predictor takes modules of your own."
        )
    if model._encoder._text_files.is_colbert:
        raise ValueError(f"The model was loaded from a {COLBERT}")
    auto = choose(model._encoder._text_files.complete())
    if auto._architecture == "Model":
        model = model._encoder
    if model._architecture != auto._architecture:
        raise ValueError(
            f"A {type(model).__name__} has no head for this job, which needs an {auto.__name__}."
        )
    old = model.settings
    new = Settings.read(
        type(old.config),
        old.config,
        old.dtype if options.dtype is None else options.dtype,
        old.param_dtype,
        options.implementation or old.implementation,
    )
    if (new.dtype, new.implementation) != (old.dtype, old.implementation):
        model = _with_settings(model, new)
    return model.for_inference(precision=options.precision)


def is_split(model: nnx.Module) -> bool:
    return isinstance(model, Pretrained) and model.settings.sequence_axis is not None


def _with_settings(model: Any, settings: Settings[Any]) -> Any:
    if any(isinstance(x, nnx.Dropout) and x.rngs is None for _, x in nnx.iter_modules(model)):
        raise ValueError(
            "A copy from for_inference() keeps its dtype and implementation. Pass the original."
        )
    model, old_dtype = nnx.clone(model), model.dtype
    model._change_settings(dtype=settings.dtype, implementation=settings.implementation)
    for _, module in nnx.iter_modules(model):
        if vars(module).get("dtype") == old_dtype:
            vars(module)["dtype"] = settings.dtype
    return model
