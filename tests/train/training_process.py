"""A run in a process of its own. It takes a model and a folder, and maybe a port and a number."""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest
from training_data import PHRASES, QUIET, TEXTS

from jaxops import train
from jaxops.train import _checkpoints, _loop

OPTIONS = {"epochs": 3, "batch_size": 8, "learning_rate": 0.003, "held_out": 0.2, **QUIET}


@mock.patch.object(_loop, "_ENOUGH_TO_CHOOSE", 1)
def run(model, positives=TEXTS[:42], **options):
    return train.embedder(model, PHRASES, positives, **OPTIONS | options)


def die_while_saving(model, folder):
    """Every step is saved. The eighth has all its files written, but is not yet in place."""
    jax.config.update("jax_num_cpu_devices", 4)
    _checkpoints.Checkpoints.is_due = lambda _: True

    def watch(event, arguments):
        if event == "os.rename" and Path(arguments[1]).name == "step_8":
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    run(model, checkpoints=folder)


def share_a_run(model, folder, port, number):
    from ring_process import join

    join(int(port), int(number))
    with pytest.raises(ValueError, match="The processes differ in their tokenised examples"):
        run(model, TEXTS[int(number) :][:42])
    run(model, checkpoints=folder / "state").save(folder / number)


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")
    model, folder, *rest = sys.argv[1:]
    (share_a_run if rest else die_while_saving)(model, Path(folder), *rest)
