"""Tiny sparse encoders and ColBERTs, with files as the published ones have them."""

import functools
import json
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from text_checkpoints import checkpoint

SETTINGS, ENCODER = "config_sentence_transformers.json", "sentence_bert_config.json"
METADATA = "artifact.metadata"
QUERY_LENGTH, DOCUMENT_LENGTH = 16, 30

_scratch = tempfile.TemporaryDirectory()
_PROJECTION = {"linear.weight": np.random.default_rng(0).standard_normal((8, 32), np.float32)}


def edit(file, **changes):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def copy_of(folder):
    return shutil.copytree(folder, Path(tempfile.mkdtemp(dir=_scratch.name)), dirs_exist_ok=True)


def list_modules(folder, types):
    """By their folders."""
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": name}
        for index, (path, name) in enumerate(types.items())
    ]
    (folder / "modules.json").write_text(json.dumps(listed))


@functools.cache
def splade():
    """As sentence-transformers 5 saved it. Most logits are below zero."""
    folder = copy_of(checkpoint("ForMaskedLM"))
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {n: x - 2 * (n.startswith("cls.") and x.shape == (400,)) for n, x in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    package = "sentence_transformers.sparse_encoder.models"
    list_modules(
        folder, {"": f"{package}.MLMTransformer", "1_SpladePooling": f"{package}.SpladePooling"}
    )
    edit(
        folder / "1_SpladePooling/config.json",
        pooling_strategy="max",
        activation_function="relu",
        word_embedding_dimension=400,
    )
    edit(folder / ENCODER, max_seq_length=40, do_lower_case=False)
    edit(
        folder / SETTINGS,
        model_type="SparseEncoder",
        __version__={"sentence_transformers": "5.0.0"},
        prompts={"query": "query: ", "document": ""},
        default_prompt_name=None,
        similarity_fn_name="dot",
    )
    return folder


@functools.cache
def stanford():
    """The markers are words of the vocabulary, which the tokenizer would split."""
    transformers, folder = pytest.importorskip("transformers"), copy_of(checkpoint())
    words = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    first = max(words.values()) + 1
    words |= {"[unused0]": first, "[unused1]": first + 1}
    transformers.BertTokenizer(words, model_max_length=48).save_pretrained(folder)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {f"bert.{name}": x for name, x in tensors.items()} | _PROJECTION
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", architectures=["HF_ColBERT"])
    edit(
        folder / METADATA,
        **{"query_token_id": "[unused0]", "doc_token_id": "[unused1]"},
        **{"query_token": "[Q]", "doc_token": "[D]", "similarity": "cosine", "dim": 8},
        **{"query_maxlen": QUERY_LENGTH, "doc_maxlen": DOCUMENT_LENGTH, "interaction": "colbert"},
        **{"attend_to_mask_tokens": False, "mask_punctuation": True, "relu": False},
        **{"nbits": 1, "bsize": 32, "lr": 1e-5, "nway": 64, "ncells": None, "meta": {}},
    )
    return folder


@functools.cache
def pylate(family="roberta"):
    """The markers are added tokens that end in a space. ModernBERT has RoBERTa's tokenizer."""
    transformers = pytest.importorskip("transformers")
    folder = copy_of(checkpoint(family="roberta" if family == "modernbert" else family))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if family == "modernbert":
        config = transformers.ModernBertConfig(
            **{"vocab_size": 400, "hidden_size": 32, "intermediate_size": 32},
            **{"num_hidden_layers": 2, "num_attention_heads": 1, "local_attention": 30},
            **{f"{x}_token_id": 1 for x in ("pad", "bos", "eos", "cls", "sep")},
            initializer_range=0.3,
        )
        transformers.set_seed(0)
        transformers.ModernBertModel(config).save_pretrained(folder)
    tokenizer.add_tokens(["[Q] ", "[D] "])
    tokenizer.pad_token = tokenizer.mask_token
    tokenizer.save_pretrained(folder)
    list_modules(
        folder,
        {"": "sentence_transformers.models.Transformer", "1_Dense": "pylate.models.Dense.Dense"},
    )
    edit(
        folder / "1_Dense/config.json",
        **{"in_features": 32, "out_features": 8, "bias": False},
        activation_function="torch.nn.modules.linear.Identity",
    )
    safetensors.numpy.save_file(_PROJECTION, folder / "1_Dense/model.safetensors")
    # PyLate leaves here whichever length it last used, less one for the marker.
    edit(folder / ENCODER, max_seq_length=QUERY_LENGTH - 1, do_lower_case=False)
    edit(
        folder / SETTINGS,
        **{"prompts": {}, "default_prompt_name": None, "similarity_fn_name": "MaxSim"},
        **{"query_prefix": "[Q] ", "document_prefix": "[D] ", "attend_to_expansion_tokens": False},
        **{"query_length": QUERY_LENGTH, "document_length": DOCUMENT_LENGTH},
        skiplist_words=[*string.punctuation],
    )
    return folder


@functools.cache
def native_colbert():
    """As sentence-transformers saves it."""
    library, folder = pytest.importorskip("sentence_transformers"), copy_of(checkpoint())
    library.MultiVectorEncoder(str(stanford()), device="cpu").save(
        str(folder), create_model_card=False
    )
    return folder
