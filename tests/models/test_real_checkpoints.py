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


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.full
@pytest.mark.hub(SMOL)
def test_a_decoder_agrees_and_is_as_exact_in_bfloat16(implementation):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    inputs = tokenizer([" ".join(pair) for pair in PAIRS], padding=True, return_tensors="pt")
    ids, mask = inputs["input_ids"].numpy(), inputs["attention_mask"].numpy()

    def theirs(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
        with torch.no_grad():
            output = model(**inputs, output_hidden_states=True, logits_to_keep=1)
        return output.hidden_states[-1].float().numpy()[mask != 0], output.logits[
            :, 0
        ].float().numpy()

    def ours(dtype, implementation):
        options = {"dtype": dtype, "param_dtype": dtype, "implementation": implementation}
        model = auto("ForCausalLM").from_pretrained(SMOL, **options)
        output = run(model, ids, mask, output_hidden_states=True)
        return np.float32(output.hidden_states[-1])[mask != 0], np.asarray(output.logits)

    sides = (
        theirs("float32"),
        ours("float32", "xla"),
        theirs("bfloat16"),
        ours("bfloat16", implementation),
    )
    for exact, wide, their_narrow, narrow in zip(*sides, strict=True):
        np.testing.assert_allclose(wide, exact, 0, 1e-3)
        assert np.linalg.norm(narrow - exact) <= 1.5 * np.linalg.norm(their_narrow - exact)
