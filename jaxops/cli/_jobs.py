"""What each subcommand runs, and which fields it adds to a record."""

import argparse
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Results = Iterable[Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Job:
    """`run(job, inputs, options)` gives the values of `fields` for each tuple of texts."""

    summary: str
    class_name: str
    fields: tuple[str, ...]
    run: Callable[[Any, list[tuple[str, ...]], argparse.Namespace], Results]
    # How many texts a record may give, and the option that can stand for the first of two.
    texts: tuple[int, ...] = (1,)
    first: str | None = None


def _singles(inputs: list[tuple[str, ...]]) -> list[str]:
    return [text for (text,) in inputs]


def _labelled(results: list[dict[str, float]]) -> Results:
    return ((next(iter(scores)), scores) for scores in results)


def _embed(job: Any, inputs: list[tuple[str, ...]], options: argparse.Namespace) -> Results:
    settings = {"prompt": options.prompt, "prompt_name": options.prompt_name}
    return zip(job.encode(_singles(inputs), normalize_embeddings=options.normalize, **settings))


def _classify(job: Any, inputs: list[tuple[str, ...]], _: argparse.Namespace) -> Results:
    return _labelled(job([texts if texts[1:] else texts[0] for texts in inputs]))


def _zero_shot(job: Any, inputs: list[tuple[str, ...]], options: argparse.Namespace) -> Results:
    settings = {"hypothesis_template": options.template, "multi_label": options.multi_label}
    return _labelled(job(_singles(inputs), options.label, **settings))


JOBS = {
    "embed": Job("a vector for each text", "Embedder", ("embedding",), _embed),
    "classify": Job(
        "the model's own labels, for texts or pairs",
        "Classifier",
        ("label", "scores"),
        _classify,
        (1, 2),
    ),
    "zero-shot": Job(
        "labels of your own, through an NLI model",
        "ZeroShotClassifier",
        ("label", "scores"),
        _zero_shot,
    ),
    "rerank": Job(
        "how well each text answers a query",
        "Reranker",
        ("score",),
        lambda job, pairs, _: zip(job.predict(pairs).tolist()),
        (2,),
        "query",
    ),
    "tag": Job(
        "named entities",
        "EntityTagger",
        ("entities",),
        lambda job, inputs, _: zip(job(_singles(inputs))),
    ),
    "answer": Job(
        "the span of each text that answers a question",
        "QuestionAnswerer",
        ("answer",),
        lambda job, pairs, _: zip(job([q for q, _ in pairs], [text for _, text in pairs])),
        (2,),
        "question",
    ),
}
