"""A run that is stopped goes on to the same result, as does one that two processes share."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import training_process
from processes import child_environment
from training_data import TEXTS, sentence_folder, weights_in
from training_process import run

from jaxops.train._checkpoints import Checkpoints, open_checkpoints
from jaxops.train._learner import Learner

on_a_cpu = pytest.mark.skipif(jax.default_backend() == "gpu", reason="its sums vary between runs")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The saved weights and the history of a run of 15 steps, with dropout."""
    result = run(sentence_folder(True))
    result.save(folder := tmp_path_factory.mktemp("unbroken"))
    return weights_in(folder), without_times(result.history)


def without_times(history):
    return [{name: x for name, x in each.items() if name != "seconds"} for each in history]


def assert_goes_on(state, first_step, unbroken, folder):
    with mock.patch.object(Learner, "learn", autospec=True, side_effect=Learner.learn) as learn:
        result = run(sentence_folder(True), checkpoints=state)
    assert [call.args[2] for call in learn.mock_calls if call.args[3]] == [*range(first_step, 16)]
    result.save(folder)
    np.testing.assert_equal((weights_in(folder), without_times(result.history)), unbroken)


def start(stack, *arguments):
    # gRPC would send even loopback traffic to a proxy.
    variables = child_environment(JAX_PLATFORMS="cpu").items()
    environment = {k: v for k, v in variables if not k.lower().endswith("_proxy")}
    command = [sys.executable, training_process.__file__, sentence_folder(True), *arguments]
    process = stack.enter_context(subprocess.Popen(map(str, command), env=environment))
    stack.callback(process.kill)
    return process


@on_a_cpu
def test_a_stopped_run_goes_on_and_no_other_does(unbroken, tmp_path):
    state, save = tmp_path / "state", Checkpoints.save

    def save_and_stop(self, step, *contents):
        save(self, step, *contents)
        if step == 7:
            raise KeyboardInterrupt

    with (
        mock.patch.multiple(Checkpoints, is_due=lambda _: True, save=save_and_stop),
        pytest.raises(KeyboardInterrupt),
    ):
        run(sentence_folder(True), checkpoints=state)
    for cause, options in {
        "tokenised examples": {"positives": [*TEXTS[:41], "another"]},
        "model": {"model": sentence_folder(False)},
        "dimensions, learning_rate": {"dimensions": [16, 8], "learning_rate": 0.1},
    }.items():
        with pytest.raises(ValueError, match=f"another run, which differs in its {cause}\\."):
            run(**{"model": sentence_folder(True)} | options, checkpoints=state)
    assert_goes_on(state, 8, unbroken, tmp_path / "resumed")
    assert_goes_on(state, 16, unbroken, tmp_path / "finished already")


@pytest.mark.full
@on_a_cpu
def test_a_run_that_is_killed_while_it_saves(unbroken, tmp_path):
    with contextlib.ExitStack() as stack:
        assert start(stack, tmp_path / "state").wait(240) == -signal.SIGKILL
    assert_goes_on(tmp_path / "state", 8, unbroken, tmp_path / "resumed")
    assert [x.name for x in (tmp_path / "state").glob("step*")] == ["step_15"]


@pytest.mark.full
@on_a_cpu
def test_two_processes_train_as_one_does(unbroken, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "transformations")
    from test_ring_processes import free_port

    with contextlib.ExitStack() as stack:
        port = free_port()
        processes = [start(stack, tmp_path, port, number) for number in range(2)]
        assert [process.wait(240) for process in processes] == [0, 0]
    first, second = (weights_in(tmp_path / number) for number in "01")
    np.testing.assert_equal(first, second)
    # Adam makes whole steps of the rounding errors that stand for this bias's gradient of zero.
    for name in (name for name in first if not name.endswith("key.bias")):
        np.testing.assert_allclose(first[name], unbroken[0][name], 0, 2e-4, err_msg=name)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "step_1").mkdir()
    with pytest.raises(ValueError, match="not checkpoints"), open_checkpoints(tmp_path, {}):
        pass
    assert [file.name for file in tmp_path.iterdir()] == ["step_1"]


@pytest.mark.parametrize("names", [["run.json", "notes.json"], ["run.json"]])
def test_a_file_that_is_named_as_ours_is_left_alone(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match="new folder"), open_checkpoints(tmp_path, {"seed": 0}):
        pass
    assert (tmp_path / "run.json").read_text() == "{}"


def test_a_run_that_saved_nothing_leaves_its_folder_to_another(tmp_path):
    for batch_size in 1024, 32:
        with open_checkpoints(tmp_path, {"batch_size": batch_size}) as checkpoints:
            assert checkpoints.restore([]) is None


def test_two_runs_cannot_share_a_folder(tmp_path):
    with (
        open_checkpoints(tmp_path, {}),
        pytest.raises(ValueError, match="Another run is using"),
        open_checkpoints(tmp_path, {}),
    ):
        pass


def test_what_a_kill_leaves_of_the_checkpoint_before_does_no_harm(tmp_path):
    with open_checkpoints(tmp_path, {}) as checkpoints:
        checkpoints.save(2, [np.ones(3)], {"step": 2})
    (tmp_path / "step_1" / "arrays").mkdir(parents=True)
    with open_checkpoints(tmp_path, {}) as checkpoints:
        np.testing.assert_equal(checkpoints.restore([np.zeros(3)]), ([np.ones(3)], {"step": 2}))
        checkpoints.save(3, [np.ones(3)], {"step": 3})
    assert [x.name for x in tmp_path.glob("step*")] == ["step_3"]
