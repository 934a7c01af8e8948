"""A model holds all the files of its pipeline, wherever its checkpoint keeps them."""

import json
import shutil

import numpy as np
import pytest
from flax import nnx
from folders import edit_config
from text_checkpoints import checkpoint
from text_oracles import EXACT

from jaxops.models import AutoModel, add_lora
from jaxops.text import Embedder

TEXTS = ["It rained all night in Paris, and the street is wet.", "A red cat"]


@pytest.fixture
def embedder():
    return pytest.importorskip("sentence_transformers").SentenceTransformer


@pytest.fixture
def early(tmp_path):
    """A folder as the first versions of sentence-transformers wrote it."""
    folder, kinds = tmp_path / "early", ["Transformer", "Pooling"]
    shutil.copytree(checkpoint(), folder / "0_Transformer")
    (folder / "1_Pooling").mkdir()
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    files = {
        "config.json": {"__version__": "0.3.0"},
        "modules.json": [
            {"name": str(i), "path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"}
            for i, kind in enumerate(kinds)
        ],
        "0_Transformer/sentence_xlm-roberta_config.json": {"max_seq_length": 6},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **pooling},
    }
    for name, fields in files.items():
        (folder / name).write_text(json.dumps(fields))
    return folder


@pytest.mark.filterwarnings("ignore:.* cut to max_length")
def test_an_encoder_in_a_subfolder_is_saved_at_the_top(embedder, early, tmp_path):
    expected = embedder(str(early)).encode(TEXTS)
    np.testing.assert_allclose(Embedder(early, **EXACT).encode(TEXTS), expected, 0, 1e-4)
    model = AutoModel.from_pretrained(early)
    for folder in tmp_path / "new", early:
        model.save_pretrained(folder)
        assert json.loads((folder / "modules.json").read_text())[0]["path"] == ""
        np.testing.assert_array_equal(embedder(str(folder)).encode(TEXTS), expected)


@pytest.mark.parametrize("left", [["tokenizer"], ["modules"], ["tokenizer", "modules"]], ids=str)
def test_an_adapter_leaves_its_tokenizer_or_its_pipeline_to_its_base(early, tmp_path, left):
    model, folder = AutoModel.from_pretrained(early), tmp_path / "adapter"
    add_lora(model, rngs=nnx.Rngs(0))
    model.save_adapter(folder)
    for file in [file for start in left for file in folder.glob(f"{start}*")]:
        file.unlink()
    files = AutoModel.from_pretrained(folder)._text_files.complete()
    assert files == model._text_files.contents
    assert files["tokenizer.json"] == (checkpoint() / "tokenizer.json").read_bytes()
    assert b"cls_token" in files["1_Pooling/config.json"]


def test_settings_count_without_a_list_of_modules(model, folder):
    names = {"config_sentence_transformers.json", "artifact.metadata", "chat_template.jinja"}
    for name in names:
        (folder / name).write_text("{}")
    assert type(model).from_pretrained(folder).deberta._text_files.complete().keys() == names


def test_a_colbert_is_no_embedder_by_name_or_in_memory(tmp_path):
    shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, architectures=["HF_ColBERT"])
    for given in tmp_path, AutoModel.from_pretrained(tmp_path):
        with pytest.raises(ValueError, match="Use MultiVectorEmbedder"):
            Embedder(given)
