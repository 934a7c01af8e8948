"""A ColBERT's files as PyLate or Stanford has them, rewritten as sentence-transformers' own."""

import string
from collections.abc import Mapping
from typing import Any

from jaxops._checkpoint.colbert import metadata_in
from jaxops._checkpoint.known_settings import check_settings, encoder_settings, settings_in
from jaxops._checkpoint.saving import as_json
from jaxops._checkpoint.source import CONFIG
from jaxops._checkpoint.text_files import COLBERT_SETTINGS, MODULES, PIPELINE_SETTINGS, read_modules
from jaxops._checkpoint.warning import warn
from jaxops.text import modules
from jaxops.text._pipeline_settings import MULTI_VECTOR, PYLATES_KEYS
from jaxops.text.modules.module import TOKENS
from jaxops.text.tokenizer import Tokenizer

_DEFINITION, _TOKENIZER = "tokenizer.json", "tokenizer_config.json"
_QUERY_LENGTH = 32
# Older folders name one of these, and are scored by MaxSim all the same.
_OLD_SIMILARITIES = ("MaxSim", "cosine", "dot")
_ON_TOKENS = {"module_input_name": TOKENS}
_STANFORD_FOLLOWED = (
    *("query_token_id", "doc_token_id", "query_maxlen", "doc_maxlen"),
    *("attend_to_mask_tokens", "mask_punctuation"),
)
_STANFORD_HARMLESS = (
    # Names for display, and the projection's size.
    *("query_token", "doc_token", "model_name", "dim", "meta"),
    # The run.
    *("overwrite", "root", "experiment", "name", "rank", "nranks", "amp", "gpus", "checkpoint"),
    *("triples", "collection", "queries", "avoid_fork_if_possible"),
    # Training.
    *("bsize", "accumsteps", "lr", "maxsteps", "save_every", "resume", "warmup", "warmup_bert"),
    *("nway", "use_ib_negatives", "reranker", "distillation_alpha", "ignore_scores"),
    # The index and its search.
    *("index_root", "index_name", "index_path", "index_bsize", "nbits", "kmeans_niters"),
    *("pool_factor", "clustering_mode", "protected_tokens", "load_index_with_mmap"),
    *("ncells", "centroid_score_threshold", "ndocs", "nprobe", "ncandidates"),
)


def native_files(given: Mapping[str, bytes], config: Any) -> dict[str, bytes]:
    """A checkpoint's text files, for a model with this `config`."""
    check_settings(
        COLBERT_SETTINGS,
        metadata_in(given),
        followed=_STANFORD_FOLLOWED,
        harmless=_STANFORD_HARMLESS,
        fixed={"similarity": ["cosine"], "interaction": ["colbert"], "relu": [False, None]},
    )
    files = {name: data for name, data in given.items() if name != COLBERT_SETTINGS}
    fields = settings_in(files, PIPELINE_SETTINGS)
    old = {key: fields.pop(key) for key in PYLATES_KEYS if key in fields}
    name, of_encoder = encoder_settings(files)
    files[name] = as_json(_lengths_and_expansion(old) | of_encoder)
    files |= _module_files(files, old, is_native=fields.get("model_type") == MULTI_VECTOR)

    prompts = fields.get("prompts") or {}
    markers = {role: x for role in ("query", "document") if (x := old.get(f"{role}_prefix"))}
    for role, marker in markers.items():
        prompts[role] = marker + (prompts.get(role) or "").removeprefix(marker)
    if markers:
        files |= _declaring(files, _special_tokens(markers, Tokenizer(files, config).library))
    if fields.get("similarity_fn_name") in _OLD_SIMILARITIES:
        del fields["similarity_fn_name"]
    files[PIPELINE_SETTINGS] = as_json(fields | {"model_type": MULTI_VECTOR, "prompts": prompts})
    return files


def _lengths_and_expansion(old: dict[str, Any]) -> dict[str, Any]:
    """PyLate expands queries unless it says otherwise."""
    names = "query_length", "document_length", "query_expansion"
    fields = {name: old[name] for name in names if name in old}
    if old and "query_expansion" not in old and old.get("do_query_expansion") is not False:
        fields["query_expansion"] = {
            "strategy": "fixed",
            "attend": bool(old.get("attend_to_expansion_tokens", old.get("attend_to_mask_tokens"))),
            "length": fields.pop("query_length", None) or _QUERY_LENGTH,
        }
    return fields


def _module_files(
    files: Mapping[str, bytes], old: dict[str, Any], *, is_native: bool
) -> dict[str, bytes]:
    """PyLate lists only its Dense layers, and masks and normalises in its own code."""
    listed, configs = read_modules(files[MODULES]), {}
    for kind, path in listed:
        if kind.endswith(".Dense") and (name := f"{path}/{CONFIG}") in files:
            configs[name] = _ON_TOKENS | settings_in(files, name)
    if not is_native:
        listed = [each for each in listed if not each[0].endswith((".Pooling", ".Normalize"))]
        words = old.get("skiplist_words")
        mask = {"skiplist_words": [*string.punctuation] if words is None else words}
        for module, fields in (modules.MultiVectorMask, mask), (modules.Normalize, _ON_TOKENS):
            listed.append((module.saved_type(), path := f"{len(listed)}_{module.__name__}"))
            configs[f"{path}/{CONFIG}"] = fields
    entries = [{"type": kind, "path": path} for kind, path in listed]
    return {name: as_json(fields) for name, fields in (configs | {MODULES: entries}).items()}


def _special_tokens(markers: Mapping[str, str], library: Any) -> dict[str, str]:
    """A marker goes before a text as a prompt, so one such as [unused0] must not be split."""
    tokens = {}
    for role, marker in markers.items():
        known = (x for x in (marker, *marker.split()[:1]) if library.token_to_id(x) is not None)
        if (token := next(known, None)) is None:
            warn(f"The {role} marker {marker!r} is not in the vocabulary, so it is read as text.")
        elif library.encode(token, add_special_tokens=False).tokens != [token]:
            tokens[f"{role}_marker_token"] = token
    return tokens


def _declaring(files: Mapping[str, bytes], tokens: dict[str, str]) -> dict[str, bytes]:
    """The tokenizer's files that change. In lower case, "[D] " would match the text "a[d] = 1"."""
    settings, definition = settings_in(files, _TOKENIZER), settings_in(files, _DEFINITION)
    listed = settings.get("added_tokens_decoder") or {}
    added = *listed.values(), *definition.get("added_tokens", ())
    markers = [token for token in added if token["content"] in tokens.values()]
    for token in markers:
        token.update(normalized=False, special=True)
    changed = {_DEFINITION: as_json(definition)} if markers and definition else {}
    return changed | {_TOKENIZER: as_json(settings | tokens)}
