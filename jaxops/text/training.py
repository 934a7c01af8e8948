"""Ids for a training loop, and what else `jaxops.train` needs of this package."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxops._checkpoint.loading import is_causal_lm, text_files_of
from jaxops._checkpoint.source import Source
from jaxops._checkpoint.warning import warn
from jaxops._engine.token_lists import TokenLists
from jaxops.core.arguments import is_count
from jaxops.text._chat import Chat
from jaxops.text._inputs import CutWarning, is_sequence, read_items, read_texts, read_texts_or_pairs
from jaxops.text._loading import auto_class
from jaxops.text._pipeline_settings import EMBEDDER, RERANKER, chat_of, config_overrides, kind_of
from jaxops.text._scores import sigmoid
from jaxops.text.pipeline import Pipeline
from jaxops.text.task import Task
from jaxops.text.tokenizer import Tokenizer

__all__ = [
    "how_to_load",
    "is_sequence",
    "make_trainable",
    "pipeline_of",
    "read_items",
    "sigmoid",
    "tokenize",
    "tokenize_words",
    "trained_copy",
]

T = TypeVar("T", bound=Task)
Lists = list[np.ndarray]


def tokenize(
    model: Any, texts_or_pairs: Iterable[str] | Iterable[Sequence[str]], max_length: int
) -> tuple[Lists, Lists]:
    """The ids and the token types of each text or pair, as the text classes make them."""
    if not (items := read_texts_or_pairs(texts_or_pairs)):
        return [], []
    tokenizer = _tokenizer(model, max_length, _chat_for(model, items))
    (ids, types, _), is_long = tokenizer.encode(items, max_length)
    if is_long.any():
        warn(CutWarning(int(is_long.sum()), max_length))
    return _split(ids), _split(types) if types else list(map(np.zeros_like, _split(ids)))


def tokenize_words(
    model: Any, sentences: Iterable[Sequence[str]], max_length: int
) -> tuple[Lists, Lists]:
    """The ids of each list of words, and for each id the word that it starts, or -1."""
    tokenizer = _tokenizer(model, max_length)
    lists = [read_texts(f"sentences[{i}]", words) for i, words in enumerate(sentences)]
    room, skipped = tokenizer.room(max_length, 1), tokenizer.special_tokens(1)[0]
    pieces, offsets = tokenizer.located([" ".join(words) for words in lists], room + 1)
    if cut := int((pieces.lengths > room).sum()):
        warn(CutWarning(cut, max_length))
    kept = TokenLists(pieces.tokens, pieces.starts, np.minimum(pieces.lengths, room))
    ids = _split(tokenizer.framed(kept).ids)
    starts = [np.full(len(each), -1) for each in ids]
    for words, spans, started in zip(lists, offsets, starts, strict=True):
        firsts = _first_tokens(words, spans[:room])
        # Of two words that share a token, the first has it.
        tokens, owners = np.unique(firsts, return_index=True)
        started[skipped + tokens[tokens >= 0]] = owners[tokens >= 0]
    return ids, starts


def how_to_load(task: Any, source: Source) -> tuple[Any, dict[str, Any]]:
    """The `Auto` class that a text class picks for a checkpoint, and its changes to the config."""
    files = text_files_of(source).contents
    return auto_class(task, files, lambda: is_causal_lm(source)), config_overrides(files)


def make_trainable(task: Task, model: Any) -> None:
    """Gives the task the model that it was made from, in place of its frozen copy."""
    task._pipeline = Pipeline(model, task._read_pipeline(model).steps, task._pipeline.settings)
    task._start()  # The old engine would keep that copy in memory.


def pipeline_of(task: Task) -> Pipeline:
    return task._pipeline


def trained_copy(task: T, max_length: int | None, **attributes: Any) -> T:
    """A task to use, from one whose pipeline has been trained and lies on the host."""
    placed = jax.device_put(task._pipeline)
    copy = type(task)(placed.model, max_length=max_length)
    copy._pipeline.steps = placed.steps  # The class has read the checkpoint's own.
    vars(copy).update(attributes, _trained=task._pipeline)
    return copy


def _first_tokens(words: list[str], spans: np.ndarray) -> np.ndarray:
    """For each word, the first token that has any of its characters, or -1."""
    sizes = np.fromiter(map(len, words), np.int64, len(words))
    ends = (sizes + 1).cumsum() - 1
    firsts = np.maximum.accumulate(spans[:, 1]).searchsorted(ends - sizes, "right")
    token_starts = np.append(spans[:, 0], ends[-1:])
    return np.where((sizes > 0) & (token_starts[firsts] < ends), firsts, -1)


def _chat_for(model: Any, items: Sequence[Any]) -> Chat | None:
    """An embedder's for texts and a reranker's for pairs, if the model can be one."""
    kind, head = kind_of(model._encoder._text_files.contents), model._architecture
    if isinstance(items[0], str):
        is_embedder = kind != RERANKER and head in ("Model", "ForMaskedLM")
        return chat_of(model, kind or EMBEDDER) if is_embedder else None
    has_one_logit = head == "ForSequenceClassification" and model.config.num_labels == 1
    is_reranker = kind == RERANKER or head == "ForCausalLM" or has_one_logit
    return chat_of(model, RERANKER) if is_reranker else None


def _tokenizer(model: Any, max_length: int, chat: Chat | None = None) -> Tokenizer:
    tokenizer = Tokenizer(model._encoder._text_files.contents, model.config, chat)
    if not is_count(max_length) or tokenizer.room(max_length, 2) < 2:
        raise ValueError(
            f"max_length must leave room beside the special tokens, but is {max_length!r}."
        )
    return tokenizer


def _split(lists: TokenLists) -> Lists:
    return np.split(lists.joined(), lists.lengths.cumsum())[:-1]
