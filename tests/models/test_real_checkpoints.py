"""Published checkpoints of each family, against transformers in float32."""

import numpy as np
import pytest
from families import auto
from tiny_deberta import result, run

pytestmark = pytest.mark.filterwarnings("error:The checkpoint", "error:.*has no field")
PAIRS = [
    ("Where is the café?", "It stands by the Danube, in Budapest. " * 14),
    ("How many dogs?", "Two."),
]


def case(name, head="", *, is_small=False):
    marks = [pytest.mark.hub(name), *[pytest.mark.full] * (not is_small)]
    return pytest.param(name, head, marks=marks, id=name.partition("/")[2])


@pytest.mark.parametrize(
    ("name", "head"),
    [
        case("sentence-transformers/all-MiniLM-L6-v2", is_small=True),
        case("sentence-transformers/all-mpnet-base-v2"),
        case("intfloat/e5-small-v2"),
        case("ibm-granite/granite-embedding-small-english-r2", is_small=True),
        case("cross-encoder/ms-marco-MiniLM-L6-v2", "ForSequenceClassification"),
        case("mixedbread-ai/mxbai-rerank-xsmall-v1", "ForSequenceClassification"),
        case(
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "ForSequenceClassification",
        ),
        case("cross-encoder/nli-deberta-v3-xsmall", "ForSequenceClassification"),
        case("dslim/bert-base-NER", "ForTokenClassification"),
        case("distilbert/distilbert-base-cased-distilled-squad", "ForQuestionAnswering"),
        case("google-bert/bert-base-uncased", "ForMaskedLM"),
        case("FacebookAI/roberta-base", "ForMaskedLM"),
        case("FacebookAI/xlm-roberta-base"),
        case("answerdotai/ModernBERT-base", "ForMaskedLM"),
    ],
)
def test_real_tokens_agree(name, head):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(*map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt")
    with torch.no_grad():
        theirs = auto(head, transformers).from_pretrained(name, dtype=torch.float32)(**inputs)
    arrays = {name: x.numpy() for name, x in inputs.items()}
    ours = run(auto(head).from_pretrained(name, implementation="xla"), **arrays)
    for actual, expected in zip(result(ours), result(theirs), strict=True):
        real = ... if head == "ForSequenceClassification" else arrays["attention_mask"] != 0
        expected = expected.numpy()[real]
        size = np.abs(expected).max() if head == "ForMaskedLM" else 1
        np.testing.assert_allclose(actual[real], expected, 0, 1e-3 * size)
