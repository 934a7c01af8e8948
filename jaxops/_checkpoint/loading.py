"""From a source to a model, whose config has the caller's changes and fits its tensors.

Each `model_class` is one of `jaxops.models`, and says which names, heads and variants it has.
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from jaxops._checkpoint import colbert
from jaxops._checkpoint.adapters import Adapter, Factors, base_of, read_config
from jaxops._checkpoint.labels import DEFAULT_LABEL_COUNT, OF_THE_HEAD, merged, stated_count
from jaxops._checkpoint.restore import Restored, ShardingRule, kernel_shapes, parameters_of, restore
from jaxops._checkpoint.source import Source
from jaxops._checkpoint.tensors import Checkpoint, ParameterPath
from jaxops._checkpoint.text_files import TOKENIZER, TextFiles, encoder_source
from jaxops._checkpoint.weights import read_tensors


class Loaded(NamedTuple):
    """With an adapter, its `factors` are still to be put in, and the dotted paths `trained`."""

    model: Any
    factors: Mapping[ParameterPath, Factors] = {}
    trained: Collection[str] = ()


def load(
    model_class: Any,
    source: Source,
    overrides: Mapping[str, Any],
    *,
    new_head: bool = False,
    for_task: bool = False,
    **options: Any,
) -> Loaded:
    """The options are `build`'s. A model `for_task` is exact, and has its adapter merged."""
    base, adapter = base_of(source), Adapter.read(source)
    checkpoint, has_new_labels = _open(model_class, source, base, adapter, overrides, new_head)
    is_encoder = model_class._architecture == "Model"
    projection = checkpoint.take(colbert.PROJECTION) if is_encoder else None
    if adapter and for_task:
        checkpoint.tensors = adapter.merged_into(checkpoint)
    discarded = ("classifier",) if has_new_labels or new_head else ()
    model, new_heads, checksums = build(
        model_class, checkpoint, discarded, is_exact=for_task, **options
    )
    trained = _replaced_by(adapter, model, checkpoint) if adapter else []

    # A pipeline fits only the head that it was saved with.
    pipelines = [] if new_heads else [source]
    if pipelines and base is not source and not {*trained} & {*model._heads}:
        pipelines.append(base)
    files = TextFiles.read(source, base, pipelines)
    if is_encoder and (projection is not None or colbert.is_stanfords(read_config(source))):
        contents = colbert.as_pylates(base, files.contents, projection)
        files = dataclasses.replace(files, contents=contents)
    model._encoder._text_files = dataclasses.replace(
        files,
        unknown=tuple(name for name in files.unknown if name in TOKENIZER or _runs_pipeline(model)),
        checksums=checksums,
        is_causal_lm=is_causal_lm(base),
        is_merged=bool(adapter and for_task),
    )
    if not adapter or for_task:
        return Loaded(model)
    return Loaded(model, adapter.factors(checkpoint, kernel_shapes(model)), (*trained, *new_heads))


def is_causal_lm(source: Source) -> bool:
    return str((read_config(source).get("architectures") or [""])[0]).endswith("ForCausalLM")


def text_files_of(source: Source) -> TextFiles:
    """Before a model is loaded, since they may say which one to load."""
    base = base_of(source)
    return TextFiles.read(source, base, dict.fromkeys([source, base]))


def build(
    model_class: Any,
    checkpoint: Checkpoint[Any],
    discarded: Collection[str] = (),
    *,
    sharding: ShardingRule | None = None,
    rngs: Any = None,
    is_exact: bool = False,
    **options: Any,
) -> Restored[Any]:
    """`restore` for a whole model. The other options are its constructor's."""
    checkpoint.config = config = model_class._fitted_config(checkpoint)
    for name in ("dtype", "param_dtype"):
        if isinstance(options.get(name), str) and options[name] == "auto":
            options[name] = checkpoint.dtype
    # Layers take long to build, so a config with too many must fail first.
    last_norm = (*checkpoint.layers, config.num_hidden_layers - 1, *checkpoint.layer_norm)
    checkpoint.read((*last_norm, "scale"), (config.hidden_size,))
    fitted = model_class._class_for(config, checkpoint)
    return restore(
        partial(fitted, config, **options),
        checkpoint,
        rngs=rngs,
        sharding=sharding,
        heads=fitted._heads,
        discarded=discarded,
        is_exact=is_exact,
    )


def _open(
    model_class: Any,
    source: Source,
    base: Source,
    adapter: Adapter | None,
    overrides: Mapping[str, Any],
    new_head: bool,
) -> tuple[Checkpoint[Any], bool]:
    """The checkpoint, and whether the model needs other labels than its classifier has."""
    family, stored = model_class._checkpoint_class, read_config(source)
    if new_head:
        stored = {name: value for name, value in stored.items() if name not in OF_THE_HEAD}
    config = family.config_class._overridden(stored, overrides)
    checkpoint = family(config, read_tensors(encoder_source(base)))
    if adapter:
        replaced = {checkpoint.stored_name(name): x for name, x in adapter.replaced.items()}
        words = checkpoint.stored_name(checkpoint.name_of(family.words))
        if words in replaced:
            if model_class._architecture.endswith("LM") and config.tie_word_embeddings:
                raise ValueError(
                    f"The adapter replaces {words}, to which the model's decoder is tied. That "
                    "is not supported: merge it with PEFT's merge_and_unload(), and save that."
                )
            stored = stored | {"vocab_size": len(replaced[words])}
            config = config._overridden(stored, overrides)
        checkpoint = family(config, collections.ChainMap(replaced, checkpoint.tensors))
    count = checkpoint.label_count if "classifier" in model_class._heads else None
    stated = stated_count(stored)
    if count not in (None, stated or DEFAULT_LABEL_COUNT) and (stated is None or adapter):
        # An adapter's head replaces another, where a config without labels only left them out.
        labels = {"num_labels": count}
        counted = merged(stored, labels) if adapter else stored | labels
        checkpoint.config = config._overridden(counted, overrides)
    if model_class._architecture == "ForQuestionAnswering":  # ModernBERT's head is a `classifier`.
        return checkpoint, checkpoint.label_count != 2
    return checkpoint, stated_count(overrides) not in (None, count)


def _replaced_by(adapter: Adapter, model: Any, checkpoint: Checkpoint[Any]) -> list[str]:
    """The dotted paths of what an adapter holds whole. A head counts as one."""
    replaced = set(map(checkpoint.stored_name, adapter.replaced))
    return [
        path[0] if path[0] in model._heads else ".".join(map(str, path))
        for path in parameters_of(model)
        if checkpoint.stored_name(checkpoint.name_of(path)) in replaced
    ]


def _runs_pipeline(model: Any) -> bool:
    """Embedders and rerankers do. Other heads give what transformers gives, which reads none."""
    if model._architecture == "ForSequenceClassification":
        return bool(model.config.num_labels == 1)
    return model._architecture in ("Model", "ForMaskedLM", "ForCausalLM")
