"""Labelled words as labelled tokens, at just the places where `EntityTagger` reads its labels."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._engine.token_lists import Texts, TokenLists
from jaxops.text._entity_tagger import EntityTagger, Tag, groups, read_tags
from jaxops.text._scores import labels_of
from jaxops.text._words import find_words, join_words

UNLABELLED = -1


class Labelled(NamedTuple):
    texts: Texts
    is_cut: np.ndarray
    # For each text, its tokens' labels as indices, and which tokens start a word.
    labels: list[np.ndarray]
    firsts: list[np.ndarray]


def label_tokens(
    tagger: EntityTagger, sentences: Sequence[tuple[list[str], list[str]]]
) -> Labelled:
    """Of each sentence's words and their labels.

    The tagger splits at punctuation, so it takes a word such as "Saint-Denis" for three. Those are
    labelled as the parts of one entity, as far as the model has labels for that.
    """
    tokenizer, names = tagger.tokenizer, labels_of(tagger.model.config)
    tags = dict(zip(names, read_tags(names), strict=True))
    of_name = {name: index for index, name in enumerate(names)}
    of_tag = {tag: of_name[name] for name, tag in tags.items()}

    def label_of_part(name: str, is_first: bool, is_last: bool) -> int:
        group, begins, ends = tags[name]
        if (part := Tag(group, begins and is_first, ends and is_last)) == tags[name]:
            return of_name[name]
        return of_tag.get(part, of_name[name] if is_first else UNLABELLED)

    joined = [join_words(words) for words, _ in sentences]
    room, skipped = tokenizer.room(tagger.max_length, 1), tokenizer.special_tokens(1)[0]
    pieces, offsets = tokenizer.located([text for text, _ in joined], room + 1)
    kept = TokenLists(pieces.tokens, pieces.starts, np.minimum(pieces.lengths, room))
    result = Labelled(tokenizer.framed(kept), pieces.lengths > room, [], [])
    for index, ((text, starts), (_, given)) in enumerate(zip(joined, sentences, strict=True)):
        spans = offsets[index][:room]
        is_marker = tagger._find_markers(text, kept.of(index), spans)
        parts = find_words(text, spans * ~is_marker[:, None])
        owners = starts.searchsorted(parts.starts, "right") - 1
        is_edge = np.diff(owners, prepend=-1, append=-1) != 0
        labels = np.full(result.texts.ids.lengths[index], UNLABELLED)
        labels[skipped + parts.firsts] = [
            *map(label_of_part, (given[owner] for owner in owners), is_edge, is_edge[1:])
        ]
        # The tagger also reads the label of a lone space before a word.
        markers = skipped + parts.firsts[(parts.firsts > 0) & is_marker[parts.firsts - 1]] - 1
        labels[markers] = labels[markers + 1]
        firsts = skipped + parts.firsts
        result.labels.append(labels)
        result.firsts.append(firsts[labels[firsts] != UNLABELLED])
    return result


def entities_in(config: Any, sentences: Iterable[np.ndarray]) -> set[tuple[int, str, int, int]]:
    """Each one's sentence, type, and first and last word, from the indices of the words' labels."""
    tags = read_tags(labels_of(config))
    return {
        (index, *entity)
        for index, labels in enumerate(sentences)
        for entity in groups([tags[label] for label in labels.tolist()])
    }
