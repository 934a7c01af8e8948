"""From a source to a checkpoint, whose config has the caller's changes and fits its tensors."""

from collections.abc import Mapping
from typing import Any

from jaxops.models._checkpoint.config import C
from jaxops.models._checkpoint.labels import DEFAULT_LABEL_COUNT, stated_count
from jaxops.models._checkpoint.source import CONFIG, Source, read_json
from jaxops.models._checkpoint.tensors import Checkpoint
from jaxops.models._checkpoint.weights import read_tensors

_ADAPTER_CONFIG = "adapter_config.json"


def open_checkpoint(
    family: type[Checkpoint[C]], source: Source, overrides: Mapping[str, Any], *, classifies: bool
) -> tuple[Checkpoint[C], bool]:
    """The checkpoint, and whether the caller wants other labels than its classifier has."""
    source.get(CONFIG)  # The first file that is found settles the commit.
    if source.get(_ADAPTER_CONFIG):
        raise ValueError(
            f"{source.name} holds a PEFT adapter ({_ADAPTER_CONFIG}), which is not supported. "
            "Merge it into its model with PEFT's merge_and_unload(), and save that."
        )
    stored = read_json(source.find(CONFIG))
    config = family.config_class._overridden(stored, overrides)
    checkpoint = family(config, read_tensors(source))
    count = checkpoint.label_count if classifies else None
    if count not in (None, DEFAULT_LABEL_COUNT) and stated_count(stored) is None:
        checkpoint.config = config._overridden(stored | {"num_labels": count}, overrides)
    return checkpoint, stated_count(overrides) not in (None, count)
