"""The one loop: epochs of steps, a held-out score after each, and the best epoch's weights."""

import contextlib
import dataclasses
import hashlib
import json
import math
import sys
import time
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from jaxops._checkpoint.text_files import digest
from jaxops.text.task import Task
from jaxops.text.training import pipeline_of, trained_copy
from jaxops.train._batches import Batches
from jaxops.train._learner import Learner, to_host
from jaxops.train._objective import Metrics, Objective
from jaxops.train._options import Options

_WARM_UP = 0.1
# The host waits for a GPU only after this many steps, to read their losses.
_STRETCH = 16
# With fewer held-out examples, an epoch that has learnt nothing yet would often win by luck.
_ENOUGH_TO_CHOOSE = 20


def fit(base: Task, objective: Objective, options: Options) -> Any:
    run = _Run(base, objective, options)
    with contextlib.ExitStack() as stack:
        if options.checkpoints is not None:
            from jaxops.train._checkpoints import open_checkpoints  # Orbax is slow to import.

            run.resume(stack.enter_context(open_checkpoints(options.checkpoints, run.identity())))
        run.train()
    return run.result()


@dataclasses.dataclass
class _Progress:
    """What a checkpoint holds besides arrays."""

    step: int = 0
    # The held-out scores before training, and after each epoch with its loss and its time.
    history: list[Metrics] = dataclasses.field(default_factory=list)
    best_epoch: int = 0
    # Summed over this epoch's steps so far.
    loss: float = 0.0
    seconds: float = 0.0


class _Run:
    def __init__(self, base: Task, objective: Objective, options: Options) -> None:
        self._base, self._objective, self._options = base, objective, options
        self._seen, self._unseen = objective.split(options.held_out, options.seed)
        self._epochs = options.epochs_for(self._seen.size)
        self._epoch_steps = math.ceil(self._seen.size / options.batch_size)
        self._steps = self._epochs * self._epoch_steps
        self._peak = options.rate_for(base.model.config.hidden_size)
        self._is_shown = options.progress and jax.process_index() == 0
        self._learner = Learner(pipeline_of(base), objective.loss, options.seed)
        self._batches = Batches(
            objective,
            (self._order(epoch) if epoch else self._unseen for epoch in range(self._epochs + 1)),
            options.batch_size,
            is_per_text=pipeline_of(base).is_per_text,
            devices=jax.device_count(),
            most_tokens=options.max_batch_tokens or self._learner.most_tokens(),
        )
        self._progress, self._best = _Progress(), to_host(self._learner.state.params)
        self._checkpoints: Any = None
        self._has_compiled = False
        if jax.process_count() > 1:
            _check_agreement(self.identity() | {"max_batch_tokens": self._batches.shape})

    def identity(self) -> dict[str, Any]:
        """All that settles the result, but for the devices."""
        objective, options, model = self._objective, self._options, self._base.model
        ids, types, _ = objective.tokens
        tokens = [ids.tokens, ids.lengths, *([types.tokens] if types else [])]
        config = json.dumps(model.config.to_dict(), sort_keys=True).encode()
        files = {**model._encoder._text_files.contents, "config": config}
        return objective.settings | {
            "tokenised examples": _digest([*tokens, objective.texts, objective.targets]),
            "model": _digest([*self._learner.initial_weights, np.bytes_(digest(files))]),
            "epochs": self._epochs,
            "batch_size": int(options.batch_size),
            "learning_rate": self._peak,
            "lora": options.rank,
            "held_out": float(options.held_out),
            "seed": int(options.seed),
            "dtype": options.compute_dtype.name,
        }

    def resume(self, checkpoints: Any) -> None:
        self._checkpoints = checkpoints
        if saved := checkpoints.restore(self._arrays()):
            arrays, notes = saved
            self._learner.restore(arrays["state"])
            self._best, self._progress = arrays["best"], _Progress(**notes)
            self._say(f"Going on from step {self._progress.step} of {self._steps}.")

    def train(self) -> None:
        progress = self._progress
        self._say(f"Training on {self._seen.size} examples, with {self._unseen.size} held out.")
        self._say(self._objective.summary)
        if not progress.history:
            progress.history.append({"epoch": 0, **self._scores()})
        with tqdm(
            total=self._steps,
            initial=progress.step,
            unit="step",
            disable=not self._is_shown,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        ) as bar:
            for epoch in range(len(progress.history), self._epochs + 1):
                self._run_epoch(epoch, bar)
                self._end_epoch(epoch)
                self._save()

    def result(self) -> Any:
        history, best_epoch = self._progress.history, self._progress.best_epoch
        before = {name: value for name, value in history[0].items() if name != "epoch"}
        metrics = {name: history[best_epoch][name] for name in before}
        if self._is_shown and metrics:
            print(f"Epoch {best_epoch} of {self._epochs} is kept.", end=" ")
            print(f"On {self._unseen.size} held-out examples:")
            for name, value in metrics.items():
                print(f"  {name}: {before[name]:.4f} before, {value:.4f} after")
        self._learner.give_pipeline(self._best)
        if self._objective.finish:
            self._objective.finish()
        return trained_copy(self._base, self._options.max_length, metrics=metrics, history=history)

    def _order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._options.seed, epoch]).permutation(self._seen)

    def _rate(self, step: int) -> float:
        """It rises in a line to its peak, and falls in another. Steps count from 1."""
        rising = math.ceil(_WARM_UP * self._steps)
        end = self._steps + 1
        return self._peak * min(step / rising, (end - step) / (end - rising))

    def _run_epoch(self, epoch: int, bar: Any) -> None:
        progress, end = self._progress, epoch * self._epoch_steps
        stretch = 1 if jax.default_backend() == "cpu" else _STRETCH
        losses, start = [], time.perf_counter()
        for step in self._batches.of(self._order(epoch), progress.step % self._epoch_steps):
            progress.step += 1
            losses.append(self._learner.learn(step, progress.step, self._rate(progress.step)))
            if len(losses) < stretch and progress.step < end:
                continue
            self._check_finite(values := np.array(jax.device_get(losses)).tolist())
            progress.loss = sum(values, progress.loss)
            progress.seconds += time.perf_counter() - start
            if not self._has_compiled:
                self._has_compiled = True
                bar.unpause()  # Or the bar would expect every step to take as long as compiling.
            bar.set_postfix(epoch=epoch, loss=f"{np.mean(values):.4f}", refresh=False)
            bar.update(len(values))
            if self._checkpoints and progress.step < end and self._checkpoints.is_due():
                self._save()
            losses, start = [], time.perf_counter()
        if progress.step == self._steps:
            # The last step may have ruined the weights. One more, at a rate of zero, shows that.
            self._check_finite(self._learner.learn(step, progress.step, 0.0))

    def _end_epoch(self, epoch: int) -> None:
        progress, scores = self._progress, self._scores()
        means = {"loss": progress.loss / self._epoch_steps, **scores}
        self._say(f"Epoch {epoch}: {', '.join(f'{n} {x:.4f}' for n, x in means.items())}")
        progress.history.append({"epoch": epoch, **means, "seconds": progress.seconds})
        progress.loss = progress.seconds = 0.0
        best = progress.history[progress.best_epoch or epoch]
        name = next(iter(scores)) if self._unseen.size >= _ENOUGH_TO_CHOOSE else "epoch"
        # A tie goes to the later epoch, and any score beats one that is undefined.
        if progress.history[epoch][name] >= best[name] or math.isnan(best[name]):
            progress.best_epoch, self._best = epoch, to_host(self._learner.state.params)

    def _scores(self) -> Metrics:
        if not self._unseen.size:
            return {}
        reduced = []
        for outputs in map(self._learner.predict, self._batches.of(self._unseen)):
            self._check_finite(outputs)
            reduced.append(self._objective.reduce(outputs))
        return self._objective.score(np.concatenate(reduced), self._unseen)

    def _check_finite(self, values: Any) -> None:
        if np.isfinite(values).all():
            return
        if not self._progress.step:
            raise ValueError("The model's results are not finite, even before it is trained.")
        raise ValueError(
            f"The loss stopped being finite by step {self._progress.step} of {self._steps}, so "
            f"there is no model. Try a learning rate below {self._peak:.2g}."
        )

    def _arrays(self) -> dict[str, Any]:
        return {"state": to_host(self._learner.state), "best": self._best}

    def _save(self) -> None:
        if self._checkpoints:
            notes = dataclasses.asdict(self._progress)
            self._checkpoints.save(self._progress.step, self._arrays(), notes)

    def _say(self, message: str) -> None:
        if self._is_shown:
            tqdm.write(message, file=sys.stderr)


def _digest(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _check_agreement(identity: dict[str, Any]) -> None:
    """Each process takes its rows of the same batches, so all must have been given the same."""
    own = [[*hashlib.sha256(repr(value).encode()).digest()] for value in identity.values()]
    everyones = multihost_utils.process_allgather(np.array(own, np.uint8))
    if (differs := (everyones != own).any(axis=(0, 2))).any():
        raise ValueError(
            f"The processes differ in their {', '.join(np.array([*identity])[differs])}. Each must "
            "make the same call, with all of the examples."
        )
