"""Ways to take a saved checkpoint apart, and to put it together again."""

import json

import pytest
import safetensors.numpy
from flax import nnx
from tiny_deberta import assert_trees_close

LABELS = {0: "no", 1: "maybe", 2: "oui, sûr"}


def edit_config(folder, **changes):
    """A change to `...` removes the field."""
    fields = json.loads((folder / "config.json").read_bytes()) | changes
    kept = {name: value for name, value in fields.items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(kept))


def take_tensors(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    return tensors


def put_tensors(folder, tensors):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def put_shards(folder, tensors, name="model.safetensors", save=safetensors.numpy.save_file):
    shards = {key: f"{index % 2}-{name}" for index, key in enumerate(tensors)}
    for shard in set(shards.values()):
        save({key: tensors[key] for key in tensors if shards[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": shards}))


def save_pickle(tensors, file):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.as_tensor(tensor) for name, tensor in tensors.items()}, file)


def assert_same_parameters(one, other, atol=0.0):
    assert_trees_close(nnx.state(one, nnx.Param), nnx.state(other, nnx.Param), atol)


def contents(folder):
    return {
        file.relative_to(folder).as_posix(): file.is_file() and file.read_bytes()
        for file in folder.rglob("*")
    }
