"""From a source to a checkpoint, whose config has the caller's changes and fits its tensors."""

import collections
from collections.abc import Mapping
from typing import Any

from jaxops._checkpoint.adapters import Adapter, base_of, read_config
from jaxops._checkpoint.config import C
from jaxops._checkpoint.labels import DEFAULT_LABEL_COUNT, OF_THE_HEAD, merged, stated_count
from jaxops._checkpoint.source import Source
from jaxops._checkpoint.tensors import Checkpoint
from jaxops._checkpoint.weights import read_tensors


def open_checkpoint(
    family: type[Checkpoint[C]],
    source: Source,
    adapter: Adapter | None,
    overrides: Mapping[str, Any],
    *,
    new_head: bool,
    classifies: bool,
    predicts_words: bool,
) -> tuple[Checkpoint[C], bool]:
    """The checkpoint, and whether the caller wants other labels than its classifier has."""
    stored = read_config(source)
    if new_head:
        stored = {name: value for name, value in stored.items() if name not in OF_THE_HEAD}
    config = family.config_class._overridden(stored, overrides)
    checkpoint = family(config, read_tensors(base_of(source)))
    if adapter:
        replaced = {checkpoint.stored_name(name): x for name, x in adapter.replaced.items()}
        words = checkpoint.stored_name(checkpoint.name_of(family.words))
        if words in replaced:
            if predicts_words and config.tie_word_embeddings:
                raise ValueError(
                    f"The adapter replaces {words}, to which a masked LM's decoder is tied. That "
                    "is not supported: merge it with PEFT's merge_and_unload(), and save that."
                )
            stored = stored | {"vocab_size": len(replaced[words])}
            config = config._overridden(stored, overrides)
        checkpoint = family(config, collections.ChainMap(replaced, checkpoint.tensors))  # type: ignore[arg-type]
    count, stated = checkpoint.label_count if classifies else None, stated_count(stored)
    if count not in (None, stated or DEFAULT_LABEL_COUNT) and (stated is None or adapter):
        # An adapter's head replaces another, where a config without labels only left them out.
        labels = {"num_labels": count}
        counted = merged(stored, labels) if adapter else stored | labels
        checkpoint.config = config._overridden(counted, overrides)
    return checkpoint, stated_count(overrides) not in (None, count)
