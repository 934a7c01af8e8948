"""Every form of checkpoint that loads, every fault that is refused, and saving."""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from folders import (
    LABELS,
    assert_same_parameters,
    contents,
    put_shards,
    put_tensors,
    save_pickle,
    take_tensors,
)
from tiny_deberta import IDS, assert_trees_close, filled, ours, run

from jaxops._checkpoint import restore
from jaxops.models import (
    DebertaForMaskedLM,
    DebertaForQuestionAnswering,
    DebertaForSequenceClassification,
    DebertaModel,
)

DENSE = "deberta.encoder.layer.0.output.dense.weight"
load = DebertaForSequenceClassification.from_pretrained

pytestmark = pytest.mark.filterwarnings("error:The checkpoint")


FORMS = {
    "single": put_tensors,
    "sharded": put_shards,
    "pickle": lambda folder, tensors: save_pickle(tensors, folder / "pytorch_model.bin"),
    "sharded pickle": lambda *given: put_shards(*given, "pytorch_model.bin", save_pickle),
    "no prefix": lambda folder, tensors: put_tensors(
        folder, {name.removeprefix("deberta."): tensor for name, tensor in tensors.items()}
    ),
    "gamma and beta": lambda folder, tensors: put_tensors(
        folder,
        {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
            for name, tensor in tensors.items()
        },
    ),
    "pretraining head": lambda folder, tensors: put_tensors(
        folder, tensors | {"mask_predictions.dense.bias": np.ones(3)}
    ),
    "stray buffer": lambda folder, tensors: put_tensors(
        folder, tensors | {"deberta.embeddings.position_ids": np.arange(24)[None]}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_checkpoint(model, folder, form):
    FORMS[form](folder, take_tensors(folder))
    loaded = load(folder)
    assert_same_parameters(loaded, model)
    assert loaded.config == model.config
    assert loaded.config.id2label == LABELS
    assert loaded.dropout.deterministic


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_stored_dtypes(model, folder, dtype):
    put_tensors(folder, {name: t.astype(dtype) for name, t in take_tensors(folder).items()})
    assert_same_parameters(load(folder), model, float(jnp.finfo(dtype).eps))
    load(folder, param_dtype=jnp.bfloat16).save_pretrained(folder)
    assert {tensor.dtype.name for tensor in take_tensors(folder).values()} == {"bfloat16"}


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_as_pytorch_stores_it(folder, dtype):
    torch, saver = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    narrow = getattr(torch, dtype)
    tensors = {name: torch.as_tensor(t).to(narrow) for name, t in take_tensors(folder).items()}
    saver.save_file(tensors, folder / "model.safetensors")
    kernel = load(folder).deberta.encoder.layer[0].output.dense.kernel[...]
    np.testing.assert_array_equal(kernel, tensors[DENSE].float().numpy().T)


def test_a_config_with_a_bom_and_crlf_in_a_subfolder(model, folder):
    file = folder / "config.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert load(str(folder.parent), subfolder=folder.name).config == model.config


def test_an_encoder_comes_out_of_a_larger_checkpoint(model, folder):
    assert_same_parameters(DebertaModel.from_pretrained(folder), model.deberta)
    tensors = {name.replace("deberta.", "text."): t for name, t in take_tensors(folder).items()}
    nested = DebertaModel.from_state_dict(model.config, tensors, prefix="text.")
    assert_same_parameters(nested, model.deberta)


@pytest.mark.parametrize("legacy", [True, False])
def test_the_masked_lm_head_loads_under_either_name(tmp_path, legacy):
    model = ours("ForMaskedLM", {"legacy": legacy})
    model.save_pretrained(tmp_path)
    assert_same_parameters(DebertaForMaskedLM.from_pretrained(tmp_path, legacy=not legacy), model)


def test_a_new_number_of_labels_gets_a_new_classifier(model, folder):
    with pytest.warns(UserWarning, match="has no classifier that fits") as caught:
        loaded = load(folder, num_labels=5)
    assert caught[0].filename == __file__
    assert loaded.classifier.kernel.shape == (32, 5)
    assert 0.01 < loaded.classifier.kernel[...].std() < 0.03
    assert_same_parameters(loaded.pooler, model.pooler)
    assert load(folder, num_labels=3).config == model.config


@pytest.mark.parametrize(
    ("absurd", "message"),
    [
        ({"num_hidden_layers": 1024}, r"no tensor .*layer\.1023\."),
        ({"hidden_size": 2**15}, r"the shape \(32768,\), but the checkpoint has"),
        ({"vocab_size": 2**24}, r"word_embeddings.* the shape \(16777216, "),
    ],
)
def test_a_config_that_outgrows_its_checkpoint_allocates_nothing(
    folder, monkeypatch, absurd, message
):
    monkeypatch.delattr(restore, "_initial_values")
    with pytest.raises(ValueError, match=message):
        load(folder, num_labels=5, **absurd)


def test_a_missing_head_is_initialised(model, folder):
    with pytest.warns(match="has no qa_outputs"), pytest.warns(match="not use.*pooler.dense.bias"):
        loaded = DebertaForQuestionAnswering.from_pretrained(folder)
    assert_same_parameters(loaded.deberta, model.deberta)
    assert loaded.config.num_labels == 2


@pytest.mark.parametrize(
    ("name", "tensor", "error", "message"),
    [
        (DENSE, None, ValueError, f"no tensor '{DENSE}'"),
        ("classifier.bias", None, ValueError, "no tensor 'classifier.bias'"),
        (DENSE, np.ones((24, 32)), ValueError, rf"'{DENSE}' the shape \(32, 24\)"),
        ("classifier.bias", np.ones(4), ValueError, r"'classifier.bias' the shape \(3,\)"),
        (DENSE, np.ones((32, 24), np.int8), TypeError, f"'{DENSE}' must hold floats"),
    ],
)
def test_a_bad_tensor_is_named(folder, name, tensor, error, message):
    tensors = take_tensors(folder) | {name: tensor}
    put_tensors(folder, {name: t for name, t in tensors.items() if t is not None})
    with pytest.raises(error, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("single", "config.json"),
        ("single", "model.safetensors"),
        ("sharded", "1-model.safetensors"),
        ("sharded", "model.safetensors.index.json"),
        ("pickle", "pytorch_model.bin"),
    ],
)
def test_a_truncated_or_missing_file_is_named(folder, form, name):
    FORMS[form](folder, take_tensors(folder))
    file = folder / name
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"{name} is (truncated|not valid JSON)"):
        load(folder)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        load(folder)


@pytest.mark.parametrize("kept", [0, 5])
def test_a_truncated_file_names_the_tensor_that_is_cut(folder, kept):
    file = folder / "model.safetensors"
    whole = file.read_bytes()
    start = whole.index(safetensors.numpy.load_file(file)[DENSE].tobytes())
    file.write_bytes(whole[: start + kept])
    with pytest.raises(ValueError, match=f"safetensors is truncated, from its tensor '{DENSE}' on"):
        load(folder)


@pytest.mark.parametrize("header", [b"", b"[1]", b'{"a": {}}', b"{}", b"\xff"])
@pytest.mark.parametrize("missing", [0, 2**60])
def test_a_file_with_a_bad_header_is_named(folder, header, missing):
    size = (len(header) + missing).to_bytes(8, "little")
    (folder / "model.safetensors").write_bytes(size + header + b"data")
    with pytest.raises(ValueError, match="safetensors is truncated or damaged"):
        load(folder)


def test_a_pickle_may_hold_only_tensors(folder):
    take_tensors(folder)
    pytest.importorskip("torch").save({"path": Path("a")}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="holds more than tensors"):
        load(folder)


def test_a_pickle_without_torch_says_how_to_convert(folder, monkeypatch):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="Install torch, or convert"):
        load(folder)


def test_bad_arguments_are_refused(folder):
    with pytest.raises(FileNotFoundError, match="absent is not a folder"):
        load(folder / "absent")
    with pytest.raises(TypeError, match="Did you mean 'num_labels'"):
        load(folder, num_label=2)
    with pytest.raises(TypeError, match="sharding must be a function"):
        load(folder, sharding="replicated")


@pytest.mark.parametrize("failing_step", ["writing", "renaming"])
def test_a_failed_save_leaves_the_old_files(folder, monkeypatch, failing_step):
    def write_half(tensors, file, metadata):
        Path(file).write_bytes(b"half")
        raise OSError("disk full")

    def replace(source, target, replace=Path.replace):
        if target.name == "model.safetensors":
            raise OSError("disk full")
        return replace(source, target)

    if failing_step == "writing":
        monkeypatch.setattr(safetensors.numpy, "save_file", write_half)
    else:
        monkeypatch.setattr(Path, "replace", replace)
    before = contents(folder)
    with pytest.raises(OSError, match="disk full"):
        ours().save_pretrained(folder)
    assert contents(folder) == before


def test_lora_is_saved_merged_and_other_replacements_are_refused(tmp_path):
    model = ours(fields={"model_type": "deberta"})
    attention = model.encoder.layer[0].attention.self
    attention.query_proj = filled(lambda: nnx.LoRALinear(32, 32, lora_rank=2, rngs=nnx.Rngs(0)))
    model.save_pretrained(tmp_path)
    loaded = DebertaModel.from_pretrained(tmp_path, implementation="xla")
    assert_trees_close(run(loaded, IDS), run(model, IDS), 1e-4)

    attention.query_proj = nnx.Sequential(attention.query_proj)
    with pytest.raises(ValueError, match="query_proj is a Sequential"):
        model.save_pretrained(tmp_path)


def test_labels_are_saved_as_text(tmp_path):
    labels = {0: "négatif", 1: "肯定"}
    ours("ForSequenceClassification", {"id2label": labels}).save_pretrained(tmp_path)
    assert '"肯定"' in (tmp_path / "config.json").read_text(encoding="utf-8")
    assert DebertaForSequenceClassification.from_pretrained(tmp_path).config.id2label == labels
