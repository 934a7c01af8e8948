"""From a checkpoint's files to the `tokenizers.Tokenizer` that transformers would make of them."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import tokenizers
from tokenizers import AddedToken, processors

from jaxops._checkpoint.known_settings import check_settings, encoder_settings, settings_in
from jaxops._checkpoint.saving import as_json
from jaxops._checkpoint.text_files import CHAT_TEMPLATE
from jaxops.text._tokenizer_classes import find_class
from jaxops.text._tokenizer_steps import Step, steps_of

Files = Mapping[str, bytes]
Side = Literal["left", "right"]

_CONFIG, _SPECIAL, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_EXTRA, _OLD_EXTRA = "extra_special_tokens", "additional_special_tokens"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_FOLLOWED = (
    *(*ROLES, _EXTRA, _OLD_EXTRA, "model_specific_special_tokens", "added_tokens_decoder"),
    *("tokenizer_class", "model_input_names", "model_max_length", "max_len", "truncation_side"),
    "jaxops_max_length",
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "split_by_punct", "unk_id"),
    *("add_prefix_space", "legacy", "split_special_tokens", "add_bos_token", "add_eos_token"),
    *("auto_map", "chat_template", "sanitize_control_tokens"),
)
_HARMLESS = (
    # Where the tokenizer came from, and how it was loaded.
    *("name_or_path", "tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file"),
    *("full_tokenizer_file", "backend", "is_local", "local_files_only", "from_slow", "use_fast"),
    *("trust_remote_code", "revision", "cache_dir", "token", "use_auth_token", "verbose"),
    *("processor_class", "vocab_size", "vocab_type"),
    # Padding, and what the last call before saving asked for.
    *("padding_side", "pad_to_multiple_of", "pad_token_type_id", "padding", "truncation"),
    *("max_length", "stride", "truncation_strategy", "return_tensors", "add_special_tokens"),
    # Decoding, offsets and chats.
    *("clean_up_tokenization_spaces", "spaces_between_special_tokens", "errors", "trim_offsets"),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    *("use_default_system_prompt", "response_template", "response_schema", "chat_control_tokens"),
    # Only the tokenizers that transformers once had in Python read these.
    *("do_basic_tokenize", "never_split", "sp_model_kwargs", "keep_accents", "do_lowercase"),
)
_FIXED: dict[str, list[Any]] = {
    "init_inputs": [[], None],
    "fix_mistral_regex": [False, None],
    **{key: [None] for key in ("fast_tokenizer_files", "gguf_file", "subfolder")},
    **{key: [None] for key in ("vocab", "merges", "post_processor")},
}


class Loaded(NamedTuple):
    # It neither pads nor cuts.
    library: Any
    # Its normalizer, pre-tokenizer and model, as in a tokenizer.json.
    definition: Step
    max_length: int | None
    truncation_side: Side
    gives_types: bool
    # The special tokens that have a name, such as `bos_token`.
    named_tokens: dict[str, str]
    pads_left: bool
    # Whether it puts a token round each text that tokenizer.json does not.
    has_new_ends: bool


def load(files: Files, config: Any) -> Loaded:
    """`config` is the model's, whose type decides the tokenizer's class if nothing states one."""
    settings, overrides = _read_settings(files), _read_overrides(files)
    stated = settings.get("tokenizer_class") or config.to_dict().get("tokenizer_class")
    file = _read_vocabulary(files)
    name, tokenizer_class = find_class(stated, config.model_type, file)
    settings, added = _with_tokens(files, file, settings, overrides)
    settings = {**tokenizer_class.defaults, **settings}
    if "tokenizer.json" not in files:
        needed = (str(settings[role]) for role in ("unk_token", "cls_token", "sep_token"))
        if missing := [token for token in needed if token not in file["model"]["vocab"]]:
            raise ValueError(f"vocab.txt lacks {', '.join(missing)}, so it may be truncated.")
    if padding := file.get("padding"):
        settings.setdefault("pad_token", padding["pad_token"])

    definition = file | {"padding": None, "truncation": None}
    if parts := tokenizer_class.parts(file, settings):
        definition |= parts | {"added_tokens": []}
    try:
        library = tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # It raises nothing more exact.
        raise ValueError(f"tokenizer.json or {_CONFIG} cannot be used: {error}") from error
    _add_tokens(library, name, settings, added)
    library.encode_special_tokens = bool(settings.get("split_special_tokens"))
    # transformers 5 gives DeBERTa's pairs a second separator, which older models never saw.
    if tokenizer_class.frames and not (name == "Deberta" and file.get("post_processor")):
        library.post_processor = _post_processor(library, name, tokenizer_class.frames, settings)
    has_new_ends = _add_asked_ends(library, stated or name, settings)
    if encoder_settings(files)[1].get("do_lower_case"):
        definition["normalizer"] = _lower_case(library, definition.get("normalizer"))

    direction = (file.get("truncation") or {}).get("direction", "right")
    side = settings.get("truncation_side", direction.lower())
    gives_types = "token_type_ids" in (settings.get("model_input_names") or ())
    named = {name: str(token) for name, token in _named_tokens(settings).items() if token}
    usual = (padding or {}).get("direction", "left" if name in ("Llama", "Gemma") else "right")
    pads_left = str(settings.get("padding_side", usual)).lower() == "left"
    length = _max_length(settings)
    return Loaded(library, definition, length, side, gives_types, named, pads_left, has_new_ends)


def with_asked_ends(files: Files, config: Any) -> dict[str, bytes]:
    """The files, with a tokenizer.json that makes transformers 5 frame a text as we do."""
    settings = settings_in(files, _CONFIG)
    asks = settings.get("add_bos_token") or settings.get("add_eos_token")
    if not asks or not (loaded := load(files, config)).has_new_ends:
        return dict(files)
    frames = {"post_processor": json.loads(loaded.library.to_str())["post_processor"]}
    return {**files, "tokenizer.json": as_json(settings_in(files, "tokenizer.json") | frames)}


def chat_settings(files: Files) -> tuple[str | None, bool]:
    """The chat template, and whether special tokens in its messages are to be read as text."""
    in_file = {"chat_template": files[CHAT_TEMPLATE].decode()} if CHAT_TEMPLATE in files else {}
    settings = settings_in(files, _CONFIG) | in_file | _read_overrides(files)
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default", template)
    if not isinstance(template, str | None):
        raise ValueError(f'chat_template in {_CONFIG} must be a str, or list one named "default".')
    return template, bool(settings.get("sanitize_control_tokens"))


def _read_settings(files: Files) -> dict[str, Any]:
    settings = settings_in(files, _CONFIG)
    _check(_CONFIG, settings)
    code = settings.get("auto_map")
    if code and (not isinstance(code, dict) or code.get("AutoTokenizer")):
        raise ValueError(f"{_CONFIG} has auto_map = {code!r}, but jaxops runs no remote code.")
    return settings


def _read_overrides(files: Files) -> dict[str, Any]:
    """The keywords with which sentence-transformers loads the tokenizer."""
    name, encoder = encoder_settings(files)
    key = "tokenizer_args" if "tokenizer_args" in encoder else "processor_kwargs"
    overrides = encoder.get(key) or {}
    if not isinstance(overrides, dict):
        raise ValueError(f"{name} has {key} = {overrides!r}, which must be an object.")
    # As keywords, these would replace parts of the tokenizer.
    _check(f"{key} in {name}", overrides, "add_bos_token", "add_eos_token", "tokenizer_file")
    length = encoder.get("max_seq_length")
    return ({"model_max_length": length} if length else {}) | overrides


def _check(name: str, settings: dict[str, Any], *refused: str) -> None:
    fixed = _FIXED | {"truncation_side": ["left", "right"]} | {key: [None] for key in refused}
    followed = [*_FOLLOWED, *_token_keys(settings)]
    check_settings(name, settings, followed=followed, harmless=_HARMLESS, fixed=fixed)


def _token_keys(settings: Mapping[str, Any]) -> list[str]:
    """Beside the usual roles, any key such as `image_token` names a special token."""
    named = (key for key in settings if key.endswith("_token") and key not in (*ROLES, *_HARMLESS))
    return [*ROLES, *(key for key in named if isinstance(settings[key], str | dict | AddedToken))]


def _read_vocabulary(files: Files) -> Step:
    if "tokenizer.json" in files:
        file = {"version": "1.0"} | settings_in(files, "tokenizer.json")
        if not isinstance(file.get("model"), dict) or "vocab" not in file["model"]:
            raise ValueError("tokenizer.json has no model with a vocabulary.")
        return file
    if "vocab.txt" not in files:
        raise FileNotFoundError(
            f"The checkpoint has no tokenizer.json or vocab.txt, but {list(files) or 'nothing'}. "
            "If it has a SentencePiece model or merges, convert those once with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    # Not splitlines(), which also splits at characters that are words here.
    lines = files["vocab.txt"].decode("utf-8-sig").removesuffix("\n").split("\n")
    vocabulary = {line.removesuffix("\r"): index for index, line in enumerate(lines)}
    return {
        "model": {"type": "WordPiece", "vocab": vocabulary},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _with_tokens(
    files: Files, file: Step, settings: dict[str, Any], overrides: dict[str, Any]
) -> tuple[dict[str, Any], dict[int, AddedToken]]:
    """The settings with the special tokens of every file, and the added tokens by their ids."""
    settings = settings | overrides
    if _OLD_EXTRA in settings and not settings.get(_EXTRA):
        settings[_EXTRA] = settings.pop(_OLD_EXTRA)
    _name_extra_tokens(settings)
    special = settings_in(files, _SPECIAL)
    check_settings(_SPECIAL, special, followed=[*_token_keys(special), _EXTRA, _OLD_EXTRA])
    # This key took the place of the two older files, which were still written beside it.
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        for key in special.keys() & {*_token_keys(special), _OLD_EXTRA}:
            settings[key] = overrides.get(key) or special[key]
        if isinstance(extra := special.get(_EXTRA), list):
            settings[_EXTRA] = [*(settings.get(_EXTRA) or ()), *extra]
        elif extra:
            settings |= extra
    settings |= {key: _special(settings[key]) for key in _token_keys(settings) if key in settings}
    if listed is not None:
        return settings, {int(index): _token(token) for index, token in listed.items()}

    named = [*map(settings.get, ROLES), *map(_special, settings.get(_EXTRA) or ())]
    specials, added = {str(token) for token in named if token}, {}
    for content, index in settings_in(files, _ADDED).items():
        if not isinstance(index, int):
            raise ValueError(f"{_ADDED} must give each token an id, but has {content}: {index!r}.")
        is_special = content in specials
        added[index] = AddedToken(content, normalized=not is_special, special=is_special)
    return settings, added | {token["id"]: _token(token) for token in file.get("added_tokens", ())}


def _name_extra_tokens(settings: dict[str, Any]) -> None:
    """Moves the special tokens that have names of their own to one place."""
    if isinstance(settings.get(_EXTRA), dict):
        named = settings.get("model_specific_special_tokens") or {}
        settings["model_specific_special_tokens"] = named | settings.pop(_EXTRA)


def _token(fields: Any) -> AddedToken:
    if not isinstance(fields, dict) or not isinstance(fields.get("content"), str):
        raise ValueError(f"The tokenizer's files have {fields!r} in place of a token.")
    harmless = ("id", "__type")
    check_settings("An added token", fields, followed=("content", *_FLAGS), harmless=harmless)
    return AddedToken(fields["content"], **{f: bool(fields[f]) for f in _FLAGS if f in fields})


def _special(token: Any) -> Any:
    if token is None or isinstance(token, str | AddedToken):
        return token
    return _token(token | {"special": True} if isinstance(token, dict) else token)


def _named_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    of_model = settings.get("model_specific_special_tokens") or {}
    named = {key: settings.get(key) for key in _token_keys(settings)}
    return named | {key: _special(token) for key, token in of_model.items()}


def _add_tokens(
    library: Any, class_name: str, settings: dict[str, Any], added: dict[int, AddedToken]
) -> None:
    """A token that the vocabulary lacks gets the next free id, so their order matters."""
    named = list(_named_tokens(settings).values())
    extra = map(_special, settings.get(_EXTRA, settings.get(_OLD_EXTRA)) or ())
    specials = [token for token in (*named, *extra) if token]
    tokens, names = [added[index] for index in sorted(added)], {str(x) for x in named if x}
    for token in tokens:
        token.special = token.special or token.content in names
    known = {token.content for token in (*tokens, *library.get_added_tokens_decoder().values())}
    for token in specials:
        if str(token) not in known:
            strips = class_name in ("MPNet", "Camembert") and token == settings["mask_token"]
            is_plain = isinstance(token, str)
            tokens.append(AddedToken(token, lstrip=strips, special=True) if is_plain else token)
    library.add_tokens(tokens)
    if class_name == "Qwen2":
        library.add_tokens([AddedToken(str(token), special=True) for token in specials])

    for index, token in added.items():
        found = library.token_to_id(token.content)
        if found != index and library.model.token_to_id(token.content) is None:
            raise ValueError(
                f"The tokenizer's files give the added token {token.content!r} the id {index}, but "
                f"the next free id is {found}. See {_ADDED} and added_tokens_decoder in {_CONFIG}."
            )


def _post_processor(
    library: Any, class_name: str, frames: tuple[str, str], settings: dict[str, Any]
) -> Any:
    specials = {}
    for role in sorted({*frames[0].split()} - {"$A"}):
        if not (token := settings[f"{role}_token"]):
            raise ValueError(f"{_CONFIG} has no {role}_token, which {class_name}Tokenizer needs.")
        specials[role] = (str(token), library.token_to_id(str(token)))
    if class_name == "Roberta":  # This one also takes the space out of a token's offsets.
        trims, adds_space = settings.get("trim_offsets", True), settings.get("add_prefix_space")
        return processors.RobertaProcessing(
            specials["sep"], specials["cls"], bool(trims), bool(adds_space)
        )
    tokens = [{"id": role, "ids": [i], "tokens": [token]} for role, (token, i) in specials.items()]
    return processors.TemplateProcessing(*frames, tokens)


def _add_asked_ends(library: Any, stated_class: Any, settings: dict[str, Any]) -> bool:
    """Whether `add_bos_token` or `add_eos_token` asked for a token that tokenizer.json left out.

    transformers 5 ignores both. Before that, Llama's and Gemma's classes obeyed them, and so
    e5-mistral was trained to pool an end token that its tokenizer.json does not add.
    """
    ids = library.encode("").ids
    tokens = {role: x for role in ("bos", "eos") if (x := settings.get(f"{role}_token"))}
    added = {role for role, token in tokens.items() if library.token_to_id(str(token)) in ids}
    lacking = [role for role in tokens if settings.get(f"add_{role}_token") and role not in added]
    if not lacking:
        return False
    if not str(stated_class).startswith(("Llama", "Gemma")) or len(ids) != len(added):
        raise ValueError(
            f"{_CONFIG} has add_{lacking[0]}_token = True, but the post_processor of "
            f"tokenizer.json does not add {tokens[lacking[0]]}. Correct one of them."
        )
    first = [x for x in ("bos", "$A", "eos") if x in ("$A", *added, *lacking)]
    second = [f"{x.replace('$A', '$B')}:1" for x in first]
    frames = " ".join(first), " ".join(first + second)
    library.post_processor = _post_processor(library, stated_class, frames, settings)
    return True


def _lower_case(library: Any, normalizer: Step | None) -> Step | None:
    """Makes the library's normalizer start with lower case, and returns its new definition."""
    if {"type": "Lowercase"} in steps_of(normalizer):
        return normalizer
    steps = [tokenizers.normalizers.Lowercase(), *([library.normalizer] if normalizer else [])]
    library.normalizer = tokenizers.normalizers.Sequence(steps)
    return {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps_of(normalizer)]}


def _max_length(settings: dict[str, Any]) -> int | None:
    stated = settings.get("model_max_length", settings.get("max_len"))
    if stated is not None and (not isinstance(stated, int | float) or not stated >= 1):
        raise ValueError(f"The tokenizer's limit must be a positive number, but is {stated!r}.")
    # A tokenizer that has no limit of its own says about 1e30.
    return int(stated) if stated and stated < 2**31 else None
