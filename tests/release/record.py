"""Writes down what a release offers, for later releases to be held to.

With the release's wheel installed, run `python record.py NAME` here and commit the new folder.
"""

import inspect
import json
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jaxops
import jaxops.models

V3 = {
    "model_type": "deberta-v2",
    "vocab_size": 20,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": 16,
    "position_biased_input": False,
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 4,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "id2label": {"0": "no", "1": "yes"},
}
CONFIGS = {
    "v3": V3,
    "v2": V3
    | {
        "position_biased_input": True,
        "type_vocab_size": 2,
        "embedding_size": 4,
        "conv_kernel_size": 3,
        "share_att_key": False,
        "legacy": False,
    },
    "v1": V3 | {"model_type": "deberta", "position_biased_input": True},
}
CHECKPOINTS = {
    "v3": "DebertaForSequenceClassification",
    "v2": "DebertaForMaskedLM",
    "v1": "DebertaForTokenClassification",
}
INPUTS = {
    "input_ids": [[1, 7, 19, 4, 4, 11, 2, 9, 2], [1, 5, 13, 2, 0, 0, 0, 0, 0]],
    "attention_mask": [[1] * 9, [1] * 4 + [0] * 5],
    "token_type_ids": [[0] * 7 + [1] * 2, [0] * 9],
}


def signatures():
    """Each public name, with its parameters if it can be called."""
    found = {}
    for module in (jaxops, jaxops.models):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            for member in _own_members(value) if inspect.isclass(value) else ():
                found[f"{module.__name__}.{name}.{member}"] = _parameters(getattr(value, member))
    return found


def _own_members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jaxops")]
    names = {name for base in ours for name in vars(base)}
    return sorted(name for name in names if name in ("__init__", "__call__") or name[0] != "_")


def _parameters(value):
    if not inspect.isroutine(value):
        return None
    parameters = inspect.signature(value).parameters.values()
    return [str(p.replace(annotation=p.empty)) + f" {p.kind.name}" for p in parameters]


def state_of(class_name, fields):
    """All that `nnx.state` holds, and so all that an Orbax checkpoint of it names."""
    cls, config = getattr(jaxops.models, class_name), jaxops.models.DebertaConfig(**fields)
    state = nnx.state(nnx.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0))))
    return {
        ".".join(map(str, path)): f"{type(variable).__name__} {variable.shape}"
        for path, variable in nnx.to_flat_state(state)
    }


def logits_of(model, inputs):
    arrays = {name: np.array(x) for name, x in inputs.items()}
    logits = np.asarray(jax.jit(lambda model: model(**arrays).logits)(model))
    return logits[arrays["attention_mask"] != 0] if logits.ndim == 3 else logits


def _save_checkpoint(folder, class_name, fields):
    config = jaxops.models.DebertaConfig(**fields)
    model = getattr(jaxops.models, class_name)(config, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)
    for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        parameter[...] = rng.normal(path[-1] == "scale", 0.3, parameter.shape).astype(np.float32)
    model.eval()
    model.save_pretrained(folder)
    logits = logits_of(model, INPUTS).astype(float).round(6).tolist()
    _write(folder / "expected.json", {"class": class_name, "inputs": INPUTS, "logits": logits})


def _write(file, contents):
    """An entry to a line, so that a diff can be read."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in contents.items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    folder.mkdir()
    _write(folder / "signatures.json", signatures())
    classes = [n for n in jaxops.models.__all__ if n.startswith("Deberta") and n != "DebertaConfig"]
    trees = {
        f"{name} {version}": {"config": fields, "state": state_of(name, fields)}
        for name in classes
        for version, fields in CONFIGS.items()
    }
    _write(folder / "parameter_trees.json", trees)
    for version, class_name in CHECKPOINTS.items():
        _save_checkpoint(folder / version, class_name, CONFIGS[version])


if __name__ == "__main__":
    main(Path(__file__).parent / sys.argv[1])
