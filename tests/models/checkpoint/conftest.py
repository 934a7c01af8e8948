import pytest
from folders import LABELS
from tiny_deberta import ours


@pytest.fixture(scope="module")
def model():
    return ours("ForSequenceClassification", {"id2label": LABELS})


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    return tmp_path
