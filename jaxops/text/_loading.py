"""From a name, or from a model in memory, to the one frozen model that a task holds."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxops._checkpoint.adapters import read_config
from jaxops._checkpoint.colbert import is_stanfords
from jaxops._checkpoint.loading import is_causal_lm, text_files_of
from jaxops._checkpoint.source import Source
from jaxops._checkpoint.text_files import MODULES
from jaxops._layers.pretrained import Pretrained
from jaxops._layers.settings import Precision, Settings
from jaxops.core.call import Implementation
from jaxops.text._pipeline_settings import (
    EMBEDDER,
    KINDS,
    MULTI_VECTOR,
    SPARSE,
    config_overrides,
    kind_of,
)


class Options(NamedTuple):
    dtype: DTypeLike | None
    precision: Precision
    implementation: Implementation


def load(source: Source, task: Any, options: Options, device: Any) -> Any:
    """Each tensor goes to the device in the dtype that it is used in, and nowhere else."""
    files = text_files_of(source).contents
    auto, dtype = auto_class(task, files, lambda: is_causal_lm(source)), options.dtype
    if dtype is None and device.platform == "gpu":
        dtype = auto._class_for(read_config(source))._checkpoint_class.config_class._half_dtype
    with jax.default_device(device), _naming_the_right_class(source, files, auto):
        model = auto._trained(
            source,
            config_overrides(files),
            dtype=dtype,
            param_dtype=dtype,
            implementation=options.implementation,
        )
        return model._frozen(options.precision)


def adopt(model: Any, task: Any, options: Options) -> Any:
    """A copy, which shares no buffer that a training step might donate."""
    if not isinstance(model, Pretrained):
        raise TypeError(
            f"A model in memory must be one of jaxops.models, but is a {type(model).__name__}. "
            "Predictor takes modules of your own."
        )
    files = model._encoder._text_files.complete()
    auto = auto_class(task, files, lambda: model._architecture == "ForCausalLM")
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


def auto_class(task: Any, files: Mapping[str, bytes], is_causal: Callable[[], bool]) -> Any:
    if task._bare_causal_class and MODULES not in files and is_causal():
        return task._bare_causal_class
    return task._auto_class(files)


@contextlib.contextmanager
def _naming_the_right_class(
    source: Source, files: Mapping[str, bytes], auto: Any
) -> Iterator[None]:
    """For an embedder that lacks the job's head. It is tried, since an adapter may bring one."""
    try:
        yield
    except ValueError as error:
        kind = MULTI_VECTOR if is_stanfords(read_config(source)) else kind_of(files)
        is_its_job = auto._architecture == ("ForMaskedLM" if kind == SPARSE else "Model")
        if is_its_job or kind not in (EMBEDDER, SPARSE, MULTI_VECTOR):
            raise
        advice = f"It was saved as a {kind}. Use {KINDS[kind].class_name}."
        raise ValueError(f"{error} {advice}") from error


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
