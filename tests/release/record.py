"""Writes down what a release offers, for later releases to be held to.

With the release's wheel installed, run `python record.py NAME` here and commit the new folder.
"""

import dataclasses
import inspect
import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from flax import nnx

import jaxops
import jaxops.cli
import jaxops.models
import jaxops.text
import jaxops.train

SIZES = {
    "vocab_size": 20,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": 16,
    "id2label": {"0": "no", "1": "yes"},
}
V3 = SIZES | {
    "model_type": "deberta-v2",
    "position_biased_input": False,
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 4,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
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
    **{name: SIZES | {"model_type": name} for name in ("bert", "roberta", "mpnet")},
    "electra": SIZES | {"model_type": "electra", "embedding_size": 4},
    "distilbert": {
        **{"model_type": "distilbert", "vocab_size": 20, "max_position_embeddings": 16},
        **{"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 12},
    },
    "modernbert": SIZES
    | {"model_type": "modernbert", "num_hidden_layers": 2, "local_attention": 4, "pad_token_id": 0},
}
CLASSIFIER = "AutoModelForSequenceClassification"
CHECKPOINTS = {"v3": CLASSIFIER, "modernbert": CLASSIFIER, "bert": "AutoModel"}
INPUTS = {
    "input_ids": [[1, 7, 19, 4, 4, 11, 2, 9, 2], [1, 5, 13, 2, 0, 0, 0, 0, 0]],
    "attention_mask": [[1] * 9, [1] * 4 + [0] * 5],
    "token_type_ids": [[0] * 7 + [1] * 2, [0] * 9],
}
TEXTS = ["The cat sat.", "Dogs ran to the red cat"]
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat sat dog ##s ran to red . query :"
MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
PIPELINE = {
    "tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "do_lower_case": True},
    "modules.json": [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(MODULES.items())
    ],
    "sentence_bert_config.json": {"max_seq_length": 9},
    "config_sentence_transformers.json": {
        "prompts": {"query": "query: "},
        "default_prompt_name": "query",
    },
    "1_Pooling/config.json": {"word_embedding_dimension": 8, "pooling_mode_cls_token": True},
    "2_Dense/config.json": {
        "in_features": 8,
        "out_features": 4,
        "activation_function": "torch.nn.modules.activation.Tanh",
    },
}
# Of a config, the manual shows the fields of config.json and these. The rest serves the layers.
OF_A_CONFIG = ("__init__", "id2label", "label2id", "num_labels", "to_dict")


def signatures():
    """Each name that the manual shows, with its parameters if it can be called."""
    found = {"jaxops.cli.read_records": _parameters(jaxops.cli.read_records)}
    for module in (jaxops, jaxops.models, jaxops.text, jaxops.train):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            for member in _own_members(value) if inspect.isclass(value) else ():
                found[f"{module.__name__}.{name}.{member}"] = _parameters(getattr(value, member))
    return found


def _own_members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jaxops")]
    names = {name for base in ours for name in vars(base)}
    if cls is jaxops.models.DebertaConfig:
        names &= {*OF_A_CONFIG, *(field.name for field in dataclasses.fields(cls))}
    elif cls.__name__.startswith("Auto"):
        names -= {"__init__"}  # Which only raises.
    return sorted(name for name in names if name in ("__init__", "__call__") or name[0] != "_")


def _parameters(value):
    if not inspect.isroutine(value):
        return None
    return [
        str(p.replace(annotation=p.empty)) + f" {p.kind.name}"
        for p in inspect.signature(value).parameters.values()
        if p.name[0] != "_" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def build(class_name, fields, has_adapters=False):
    cls, rngs = getattr(jaxops.models, class_name), nnx.Rngs(0)
    if class_name.startswith("Deberta"):
        return cls(jaxops.models.DebertaConfig(**fields), rngs=rngs)
    model = cls.from_config(fields, rngs=rngs)
    if has_adapters:
        jaxops.models.add_lora(model, rngs=rngs)
    return model


def state_of(name, fields):
    """All that `nnx.state` holds, and so all that an Orbax checkpoint of it names."""
    model = nnx.eval_shape(lambda: build(name.split()[0], fields, name.endswith("with LoRA")))
    return {
        ".".join(map(str, path)): f"{type(variable).__name__} {variable.shape}"
        for path, variable in nnx.to_flat_state(nnx.state(model))
    }


def logits_of(model, inputs):
    """For an encoder, its last hidden state."""
    arrays = {name: np.array(x) for name, x in inputs.items()}
    output = jax.jit(lambda model: model(**arrays))(model)
    logits = np.asarray(output.logits if hasattr(output, "logits") else output.last_hidden_state)
    return logits[arrays["attention_mask"] != 0] if logits.ndim == 3 else logits


def results_of(task_name, folder, texts):
    task = getattr(jaxops.text, task_name)(folder, dtype="float32", implementation="xla")
    if task_name == "Embedder":
        return task.encode(texts)
    return np.array([[scores["no"], scores["yes"]] for scores in task(texts)])


def _as_if_trained(model):
    rng = np.random.default_rng(0)
    for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        parameter[...] = rng.normal(path[-1] == "scale", 0.3, parameter.shape).astype(np.float32)
    model.eval()


def _with_pipeline(model):
    """The model, as loaded from a folder of sentence-transformers."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(folder := Path(scratch))
        (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in WORDS.split()))
        for name, contents in PIPELINE.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(contents) + "\n")
        weight = np.random.default_rng(0).normal(0, 0.3, (4, 8)).astype(np.float32)
        dense = {"linear.weight": weight, "linear.bias": np.ones(4, np.float32) / 8}
        safetensors.numpy.save_file(dense, folder / "2_Dense" / "model.safetensors")
        return jaxops.models.AutoModel.from_pretrained(folder)


def _save_checkpoint(folder, class_name, fields):
    _as_if_trained(model := build(class_name, fields))
    task_name = "Embedder" if class_name == "AutoModel" else None
    (_with_pipeline(model) if task_name else model).save_pretrained(folder)
    _write_expected(folder, class_name, model, task_name)


def _save_adapter(folder, base):
    model = getattr(jaxops.models, CLASSIFIER).from_pretrained(base)
    jaxops.models.add_lora(model, 2, 3, rngs=nnx.Rngs(0))
    _as_if_trained(model)
    model.save_adapter(folder)
    _write_expected(folder, CLASSIFIER, model, "Classifier")
    # The one change to what the release wrote: a path that holds in any checkout.
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace(str(base.resolve()), f"../{base.name}"))


def _write_expected(folder, class_name, model, task_name):
    def listed(array):
        return array.astype(float).round(6).tolist()

    expected = {"class": class_name, "inputs": INPUTS, "logits": listed(logits_of(model, INPUTS))}
    if task_name:
        results = listed(results_of(task_name, folder, TEXTS))
        expected |= {"task": task_name, "texts": TEXTS, "results": results}
    _write(folder / "expected.json", expected)


def _write(file, contents):
    """An entry to a line, so that a diff can be read."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in contents.items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    folder.mkdir()
    _write(folder / "signatures.json", signatures())
    classes = [name for name in jaxops.models.__all__ if name.startswith("Auto")]
    names = [f"{name} {family}" for name in classes for family in CONFIGS]
    names += [f"{CLASSIFIER} {family} with LoRA" for family in CHECKPOINTS]
    configs = {name: CONFIGS[name.split()[1]] for name in names}
    trees = {name: {"config": x, "state": state_of(name, x)} for name, x in configs.items()}
    _write(folder / "parameter_trees.json", trees)
    for family, class_name in CHECKPOINTS.items():
        _save_checkpoint(folder / family, class_name, CONFIGS[family])
    _save_adapter(folder / "adapter", folder / "bert")


if __name__ == "__main__":
    main(Path(__file__).parent / sys.argv[1])
