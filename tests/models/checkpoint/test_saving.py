"""What is saved beside the weights, and what a failed or killed save leaves."""

import copy
import json
import resource
import shutil

import filelock
import jax
import pytest
from flax import nnx
from folders import contents, put_shards, take_tensors

from jaxops.models import DebertaForSequenceClassification

load = DebertaForSequenceClassification.from_pretrained
NLI = "cross-encoder/nli-deberta-v3-xsmall"
TOKENIZER = {"vocab.txt": b"a\nb", "bpe.codes": b"a b 1", "tokenizer_config.json": b"{}"}
PIPELINE = {"modules.json": b'[{"path": ""}, {"path": "1_P"}]', "1_P/config.json": b"{}"}


@pytest.fixture
def loaded(folder):
    (folder / "1_P").mkdir()
    for name, data in (TOKENIZER | PIPELINE).items():
        (folder / name).write_bytes(data)
    return load(folder)


@pytest.fixture
def target(tmp_path_factory):
    return tmp_path_factory.mktemp("target")


def test_text_files_outlive_their_folder_and_a_training_step(loaded, folder, target):
    shutil.rmtree(folder)
    jax.jit(lambda model: model)(nnx.merge(*nnx.split(loaded))).save_pretrained(target)
    assert contents(target).items() >= (TOKENIZER | PIPELINE).items()


def test_one_jitted_step_gives_each_model_its_own_files(folder, target, request):
    step = jax.jit(lambda model: model)
    without = step(load(folder))
    step(request.getfixturevalue("loaded")).save_pretrained(target)
    assert contents(target).items() >= (TOKENIZER | PIPELINE).items()
    step(without).save_pretrained(target)
    assert contents(target).keys() == {"config.json", "model.safetensors"}


def test_two_loads_of_a_checkpoint_share_a_trace(loaded, folder):
    traces = []
    step = jax.jit(lambda model: traces.append(model))
    for model in loaded, load(folder), copy.deepcopy(loaded):
        step(model)
    assert len(traces) == 1


def test_a_model_keeps_its_files_in_a_step_that_was_traced_for_another(folder, target, request):
    step = nnx.jit(lambda model: None)
    step(load(folder))
    step(loaded := request.getfixturevalue("loaded"))
    loaded.for_inference().save_pretrained(target)
    assert contents(target).items() >= (TOKENIZER | PIPELINE).items()


def test_a_new_head_keeps_only_the_tokenizer(loaded, folder, target):
    with pytest.warns(UserWarning, match="has no classifier"):
        load(folder, num_labels=2).save_pretrained(target)
    assert contents(target).keys() == {*TOKENIZER, "config.json", "model.safetensors"}


def test_a_tokenizer_that_the_user_saved_stays(loaded, target):
    (target / "tokenizer.json").write_text("mine")
    with pytest.warns(UserWarning, match="keeps its own tokenizer"):
        loaded.save_pretrained(target)
    assert (target / "tokenizer.json").read_text() == "mine"
    assert not TOKENIZER.keys() & contents(target).keys()


def test_a_changed_tokenizer_stays_through_later_saves(loaded, target):
    loaded.save_pretrained(target)
    (target / "tokenizer_config.json").write_text('{"model_max_length": 9}')
    for _ in range(2):
        loaded.save_pretrained(target)
    assert "9" in (target / "tokenizer_config.json").read_text()


def test_nothing_of_another_model_stays_and_all_else_does(model, loaded, target, tmp_path_factory):
    model.save_pretrained(target)
    put_shards(target, take_tensors(target))
    modules = [{"path": path} for path in ("", "1_P", "2_Dense", "3_Dense")]
    stale = dict.fromkeys(("tokenizer.json", "added_tokens.json", "1_P/model.safetensors"), b"{}")
    stale |= dict.fromkeys(("2_Dense/config.json", "3_Dense/pytorch_model.bin"), b"{}")
    stale |= dict.fromkeys(
        ("sentence_xlnet_config.json", "config_sentence_transformers.json"), b"{}"
    )
    stale |= {"modules.json": json.dumps(modules).encode()}
    others = dict.fromkeys(
        ("README.md", "optimizer.bin", "3_Dense/notes.txt", "a/config.json"), b"1"
    )
    for name, data in (stale | others).items():
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).write_bytes(data)
    loaded.save_pretrained(target)
    loaded.save_pretrained(fresh := tmp_path_factory.mktemp("fresh"))
    folders = {"3_Dense": False, "a": False}
    # The order of the weights' metadata is not fixed.
    weights = {"model.safetensors": None}
    assert contents(target) | weights == contents(fresh) | others | folders | weights


def test_a_failed_save_puts_back_what_it_had_removed(model, loaded, target):
    loaded.save_pretrained(target)
    (target / "model.safetensors").unlink()
    (target / "model.safetensors").mkdir()
    before = contents(target)
    with pytest.raises(IsADirectoryError):
        model.save_pretrained(target)
    assert contents(target) == before


@pytest.mark.hub(NLI)
def test_transformers_reads_the_same_tokenizer_back(target):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained
    with pytest.warns(UserWarning, match="layer.N.output"):
        load(NLI, num_hidden_layers=1).save_pretrained(target)
    assert tokenizer(target)("It rained.").input_ids == [1, 325, 29408, 260, 2]


def test_a_module_outside_the_folder_is_refused(folder):
    (folder / "modules.json").write_text(json.dumps([{"path": "../other"}]))
    with pytest.raises(ValueError, match="paths inside its folder"):
        load(folder)


def test_a_full_disk_is_an_os_error_that_changes_nothing(loaded, folder):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Could not save to {folder}, which is unchanged"):
            loaded.save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


def test_a_save_clears_away_what_a_killed_one_left_but_not_a_running_one(model, folder):
    for name in (".saving-killed", ".saving-running"):
        (folder / name).mkdir()
        (folder / name / "model.safetensors").write_text("half")
    with filelock.FileLock(folder / ".saving-running" / ".lock"):
        model.save_pretrained(folder)
    assert [path.name for path in folder.glob(".saving-*")] == [".saving-running"]
