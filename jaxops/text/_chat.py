"""A text or a pair as a conversation in the checkpoint's chat template.

The roles are sentence-transformers': a prompt is "system", a text is "user", and a pair is "query"
and "document". Only the checkpoint's template is compiled. Users' texts are its variables.
"""

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import jinja2.ext
import jinja2.meta
import jinja2.sandbox

from jaxops._checkpoint.known_settings import encoder_settings
from jaxops._checkpoint.text_files import MODULES
from jaxops._checkpoint.warning import warn
from jaxops.text._tokenizer_files import ROLES, chat_settings

_SPEAKERS = {1: ("user",), 2: ("query", "document")}
# If a folder states no format, a template with any of these takes each content as a list of parts.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
# transformers acts on these itself, where it hands any other keyword to the template.
_NO_VARIABLES = (
    *("chat_template", "tools", "documents", "continue_final_message", "sanitize_control_tokens"),
    *("padding", "truncation", "max_length", "return_tensors", "return_assistant_tokens_mask"),
)


@dataclasses.dataclass(frozen=True)
class Chat:
    """A template, and how sentence-transformers calls it.

    Attributes:
        format: "flat" if a message's content is a `str`, or "structured" if it is a list of parts.
        variables: what else the template is given, as JSON text, which is hashable.
        keeps_ending: whether the template's last tokens replace those of a text that is cut.
    """

    template: str
    format: str
    variables: str
    keeps_ending: bool

    @classmethod
    def read(cls, files: Mapping[str, bytes]) -> Self | None:
        """None if the tokenizer has no template."""
        template, is_sanitized = chat_settings(files)
        if template is None:
            return None
        if is_sanitized:
            raise ValueError("The tokenizer has sanitize_control_tokens, which is not supported.")
        name, fields = encoder_settings(files)
        variables = dict((fields.get("processing_kwargs") or {}).get("chat_template") or {})
        for key in variables.keys() & {*_NO_VARIABLES}:
            raise ValueError(f"{name} passes {key} to the chat template, which is not supported.")
        form = (fields.get("modality_config") or {}).get("message", {}).get("format", "auto")
        if form == "auto":
            form = "structured" if any(sign in template for sign in _SIGNS_OF_PARTS) else "flat"
        keeps_ending = bool(variables.pop("restore_suffix", True))
        return cls(template, form, json.dumps(variables), keeps_ending)

    def render(self, items: Sequence[Any], prompt: str, tokens: Mapping[str, str]) -> list[str]:
        """Texts or pairs. `tokens` are the special ones, by names such as `bos_token`."""
        usual = {"add_generation_prompt": False, "tools": None, "documents": None}
        variables = {**usual, **tokens, **json.loads(self.variables)}
        first = [self._message("system", prompt)] if prompt else []

        def messages(item: Any) -> list[dict[str, Any]]:
            texts = [item] if isinstance(item, str) else item
            return [*first, *map(self._message, _SPEAKERS[len(texts)], texts)]

        try:
            template = _compiled(self.template)
            return [template.render(variables, messages=messages(item)) for item in items]
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"The checkpoint's chat template failed: {error}") from error

    def check(self, parts: int, prompt: str = "") -> None:
        """Raises unless each text of an item of that many `parts` reaches the model."""
        if lost := self._lost_roles(parts):
            raise ValueError(
                f"The checkpoint's chat template leaves out messages with the role {lost[0]!r}, so "
                "the model would not see that text. Give the folder a chat_template.jinja that "
                f"writes {' and '.join(map(repr, _SPEAKERS[parts]))}."
            )
        if prompt and _sample(self, ("a",) * parts, "a") == _sample(self, ("a",) * parts, "b c"):
            warn("The prompt has no effect, since the chat template leaves out system messages.")

    def _lost_roles(self, parts: int) -> list[str]:
        """Those whose text changes nothing. Templates often skip a role that they do not know."""
        speakers = _SPEAKERS[parts]
        usual = _sample(self, ("a",) * parts)
        changed = (tuple("b c" if x == role else "a" for x in speakers) for role in speakers)
        return [
            role for role, x in zip(speakers, changed, strict=True) if _sample(self, x) == usual
        ]

    def _message(self, role: str, text: str) -> dict[str, Any]:
        text = str(text)  # A subclass such as NumPy's would show the template its own methods.
        parts = [{"type": "text", "text": text}]
        return {"role": role, "content": text if self.format == "flat" else parts}


def find_chat(
    files: Mapping[str, bytes], parts: int, *, has_modules: bool, may_do_without: bool = False
) -> Chat | None:
    """The one that sentence-transformers uses for items of that many `parts`, if it uses any.

    A folder with modules says whether to. One without uses whatever template its tokenizer has,
    unless that cannot carry the items and the model `may_do_without`.
    """
    name, fields = encoder_settings(files)
    if has_modules and "message" not in (fields.get("modality_config") or {}):
        return None
    if not (chat := Chat.read(files)):
        if has_modules:
            raise ValueError(f"{name} asks for messages, but the tokenizer has no chat template.")
        return None
    try:
        chat.check(parts)
    except ValueError:
        if has_modules or not may_do_without:
            raise
        return None
    if parts == 1 and "task" in jinja2.meta.find_undeclared_variables(
        _SANDBOX.parse(chat.template)
    ):
        raise ValueError("The chat template reads the variable task, which is not supported.")
    return chat


def is_for_pairs_alone(files: Mapping[str, bytes]) -> bool:
    """Whether a folder with no modules has a template that carries a pair, but not one text."""
    if MODULES in files:
        return False
    text, pair = (find_chat(files, n, has_modules=False, may_do_without=True) for n in (1, 2))
    return bool(pair and not text)


def without_chat(fields: Mapping[str, Any]) -> dict[str, Any]:
    """An encoder's settings, less those that a `Chat` follows."""
    fields = dict(fields)
    if "message" in (calls := fields.get("modality_config") or {}):
        of_messages = dict(calls["message"])
        is_known = of_messages.pop("format", "auto") in ("auto", "flat", "structured")
        if is_known and of_messages == calls.get("text", of_messages):
            others = {kind: call for kind, call in calls.items() if kind != "message"}
            fields["modality_config"] = others | {"text": of_messages}
    if keywords := fields.get("processing_kwargs"):
        fields["processing_kwargs"] = {n: x for n, x in keywords.items() if n != "chat_template"}
    return fields


@functools.lru_cache(256)
def _sample(chat: Chat, texts: tuple[str, ...], prompt: str = "") -> str:
    return chat.render([texts], prompt, dict.fromkeys(ROLES, ""))[0]


@functools.lru_cache(16)
def _compiled(template: str) -> jinja2.Template:
    return _SANDBOX.from_string(template)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the part that a chat model is trained on, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# With the settings and the names that templates are written for, which are transformers'.
_SANDBOX = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
)
_SANDBOX.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
_SANDBOX.globals["raise_exception"] = _raise
_SANDBOX.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
