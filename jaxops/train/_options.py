"""The keywords that all four tasks take, and their defaults."""

import dataclasses
import math
import numbers
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops.core.arguments import is_count

_USUAL_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 3, 50, 200
# Adam's best rate falls as a model widens. This gives 3.3e-5 at BERT-base's 768.
_RATE_TIMES_WIDTH, _LORA_RATE_FACTOR, _LORA_RANK = 0.025, 10, 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """
    Attributes:
        epochs: by default 3, or for few examples as many as make 200 steps, up to 50.
        batch_size: the examples in a step, over all devices.
        learning_rate: at its peak. By default 0.025 over the model's width, and ten times that
            with LoRA.
        max_length: longer texts are cut, in training and in the result. By default the model's.
        lora: whether to train only adapters and what follows the encoder, or the adapters' rank.
        held_out: the share of the examples that are scored, and not trained on.
        seed: settles those, the order of the rest, new weights and dropout.
        checkpoints: a folder for the run's state. The same call goes on from there after a stop.
        progress: whether to show the loss on standard error, and to print the scores at the end.
        dtype: what the model computes in: by default bfloat16 on a GPU, and else float32.
        max_batch_tokens: the most that a device takes at once. A larger batch is run in parts.
            By default it is estimated from the device's memory.
        revision: a branch, tag or commit of the model's repository.
    """

    epochs: int | None = None
    batch_size: int = 32
    learning_rate: float | None = None
    max_length: int | None = None
    lora: bool | int = False
    held_out: float = 0.1
    seed: int = 0
    checkpoints: str | os.PathLike[str] | None = None
    progress: bool = True
    dtype: DTypeLike | None = None
    max_batch_tokens: int | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        def require(name: str, is_met: Any, wanted: str) -> None:
            if not is_met:
                raise ValueError(f"{name} must be {wanted}, but is {getattr(self, name)!r}.")

        for name in ("epochs", "max_length", "max_batch_tokens"):
            value = getattr(self, name)
            require(name, value is None or is_count(value), "a positive integer")
        require("batch_size", is_count(self.batch_size), "a positive integer")
        rate, seed, lora = self.learning_rate, self.seed, self.lora
        require("learning_rate", rate is None or _is_below(rate, math.inf), "a number from 0 up")
        require("held_out", _is_below(self.held_out, 1), "a share, from 0 to below 1")
        is_seed = isinstance(seed, numbers.Integral) and _is_below(seed, 2**31)
        require("seed", is_seed, "an integer from 0 to below 2**31")
        require("lora", lora in (None, False, True) or is_count(lora), "True, False or a rank")
        # Gradients vanish in float16 unless the loss is scaled.
        require("dtype", self.compute_dtype.name in ("float32", "bfloat16"), "float32 or bfloat16")

    @property
    def compute_dtype(self) -> np.dtype:
        usual = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
        return jnp.dtype(usual if self.dtype is None else self.dtype)

    @property
    def rank(self) -> int:
        return _LORA_RANK if self.lora is True else int(self.lora or 0)

    def epochs_for(self, examples: int) -> int:
        enough = math.ceil(_FEWEST_STEPS / math.ceil(examples / self.batch_size))
        return int(self.epochs or min(max(_USUAL_EPOCHS, enough), _MOST_EPOCHS))

    def rate_for(self, width: int) -> float:
        if self.learning_rate is not None:
            return float(self.learning_rate)
        return _RATE_TIMES_WIDTH / width * (_LORA_RATE_FACTOR if self.lora else 1)


def _is_below(value: Any, end: float) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < end
