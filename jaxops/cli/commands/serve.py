"""`jaxops serve`."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

from jaxops._engine.program_cache import keep_compiled_programs
from jaxops.cli.arguments import POOLING_HELP, Command, check_pooling, load, positive


def _one_of(**choices: Any) -> Callable[[str], Any]:
    """Unlike argparse's `choices`, this checks a value from the environment too."""

    def read(text: str) -> Any:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(f"must be {' or '.join(choices)}, but is {text}")
        return choices[text.lower()]

    return read


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, but is {text}")
    return int(text)


def _commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


_DTYPE = _one_of(float32="float32", float16="float16", bfloat16="bfloat16")
# For each flag: how it is read, its default, and its help.
_FLAGS: dict[str, tuple[Callable[[str], Any], str | None, str]] = {
    "model-id": (str, None, "another way to give MODEL"),
    "revision": (str, None, "a branch, tag or commit of the repository"),
    "dtype": (_DTYPE, None, "float32, float16 or bfloat16; by default 16 bits on a GPU"),
    "precision": (_one_of(fp8="fp8"), None, "fp8 is faster on an H100, and less exact"),
    "max-length": (positive, None, "the most tokens in a text; by default the model's own"),
    "pooling": (_one_of(mean="mean", splade="splade"), None, POOLING_HELP),
    "served-model-name": (_commas, None, "what clients call each MODEL, with commas between"),
    "hostname": (str, "127.0.0.1", "the address to listen on; 0.0.0.0 for all"),
    "port": (_port, "3000", "0 picks a free one"),
    "api-key": (str, None, "what clients must send as Authorization: Bearer"),
    "cors-allow-origin": (_commas, None, "origins that browsers may call from, or *"),
    "payload-limit": (positive, "2000000", "the most bytes in a body"),
    "max-batch-tokens": (positive, None, "the size of the largest batch"),
    "max-concurrent-requests": (positive, "512", "any more are answered with 429"),
    "max-client-batch-size": (positive, "2048", "the most texts in a request"),
    "auto-truncate": (_one_of(true=True, false=False), "true", "false refuses long texts"),
    "default-prompt-name": (str, None, "which of an embedder's prompts goes before each text"),
    "default-prompt": (str, None, "a text to go there instead"),
}


class _Extend(argparse.Action):
    """Repeats of a flag add up, and together take the place of its variable."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        before = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [*before, *values] if isinstance(before, list) else values)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each flag but --hostname is also read from a variable, such as API_KEY."
    parser.add_argument(
        "models",
        metavar="MODEL",
        nargs="*",
        help="a repository on the Hugging Face Hub, or a folder",
    )
    special: dict[str, dict[str, Any]] = {
        "auto-truncate": {"nargs": "?", "const": True},
        "model-id": {"action": "append", "default": []},
        "served-model-name": {"action": _Extend},
        "cors-allow-origin": {"action": _Extend},
    }
    for flag, (read, default, text) in _FLAGS.items():
        # Shells set HOSTNAME themselves.
        found = None if flag == "hostname" else os.environ.get(flag.upper().replace("-", "_"))
        options: dict[str, Any] = {
            "type": read,
            # An empty key is a mistake to report, and must not leave the server open.
            "default": found if flag == "api-key" else found or default,
            "help": text + f" (default: {default})" * bool(default),
        }
        parser.add_argument(
            f"--{flag}", *["-p"] * (flag == "port"), **options | special.get(flag, {})
        )


def _sources_by_name(options: argparse.Namespace) -> dict[str, str]:
    sources = options.models + options.model_id or [*filter(None, [os.environ.get("MODEL_ID")])]
    if not sources:
        raise ValueError("Give a MODEL to serve. See jaxops serve --help.")
    names = options.served_model_name or sources
    if not len(sources) == len(names) == len({*names}):
        raise ValueError(f"Each of {sources} needs its own --served-model-name, but got {names}.")
    return dict(zip(names, sources, strict=True))


def _check(options: argparse.Namespace) -> None:
    if options.api_key == "":
        raise ValueError("--api-key or API_KEY is empty. Leave it out to serve without a key.")
    if options.default_prompt is not None and options.default_prompt_name is not None:
        raise ValueError("Give --default-prompt or --default-prompt-name, but not both.")
    # In text-embeddings-inference it changes the vectors, so to ignore it would be a wrong answer.
    if os.environ.get("DENSE_PATH"):
        raise ValueError("Unset DENSE_PATH. A model's own modules.json decides that here.")


def _serve(options: argparse.Namespace) -> None:
    _check(options)
    sources = _sources_by_name(options)
    from jaxops import serve  # Which needs its extra.
    from jaxops.text.auto import task_class

    settings = serve.Settings.from_options(options)

    def load_model(name: str, source: str) -> serve.Model:
        print(f"Loading {source}", file=sys.stderr, flush=True)
        own = argparse.Namespace(**vars(options), model=source, too_long=None)
        kind = task_class(source, options.revision).__name__
        task = load(kind, own, max_batch_tokens=options.max_batch_tokens)
        return serve.Model(task, source, name, settings)

    def load_models() -> list[serve.Model]:
        models = [load_model(*each) for each in sources.items()]
        check_pooling(options.pooling, (model.task for model in models))
        return models

    keep_compiled_programs()
    serve.serve(settings, load_models)


COMMAND = Command("models over HTTP, for clients of TEI, OpenAI and Cohere", _serve, _add_arguments)
