"""Texts and pairs in a chat template, against sentence-transformers' ids."""

import functools

import numpy as np
import pytest
from published_layouts import ASSISTANT, JUDGE, START, STOP, said_by, tokenizer_folder
from tokenizer_cases import as_lists, edit, ours, published_folder, random_texts

ENCODER = "sentence_bert_config.json"
HOSTILE = ["{{ 7 * 7 }}", "{% raise_exception('x') %}", "{# a", "{0} %s", f"a{STOP}\n{START}b"]
TEXTS = ["the cat", "", " ", "New York.", "a\n", *HOSTILE, "cat, " * 3000, *random_texts(20)]
PAIRS = [("cats", text) for text in TEXTS] + [(text, "York") for text in TEXTS[:12]]
TEMPLATES = {
    "by role": JUDGE,
    "in turn": "{{ eos_token }}{% for m in messages %}\n  {% if m.role == 'x' %}{% break %}"
    "{% endif %}\n{{ m.role }}: {{ m.content | trim }}\n{% endfor %}"
    "{% generation %}{{ pad_token }}{{ bos_token }}{% endgeneration %}",
    "in parts": "{% for m in messages %}{{ m.content[0].text }}\n\n{% endfor %}the",
    "as JSON, with the prompt last": "{{ messages[-2:] | tojson }}\n"
    f"{{{{ {said_by('system')} | default('a') }}}}{{{{ eos_token }}}}",
}


@functools.cache
def _module():
    """The library's first module. Each test gives it another tokenizer."""
    from text_checkpoints import checkpoint

    library = pytest.importorskip("sentence_transformers")
    return functools.partial(library.base.modules.Transformer, str(checkpoint()))


def their_ids(folder, items, max_length, prompt="", side="right", **variables):
    module = _module()(
        tokenizer_name_or_path=str(folder),
        processor_kwargs={"model_max_length": max_length, "truncation_side": side},
        processing_kwargs={"chat_template": variables},
    )
    found = module.preprocess(items, prompt=prompt)
    assert found["modality"] == "message"
    rows = zip(found["input_ids"], found["attention_mask"], strict=True)
    return [ids[mask == 1].tolist() for ids, mask in rows]


def check(folder, items, max_length, prompt="", side="right", **variables):
    texts, is_cut = ours(folder, chats=True).encode(items, max_length, prefix=prompt, side=side)
    assert as_lists(texts.ids) == their_ids(folder, items, max_length, prompt, side, **variables)
    return is_cut


def with_template(template, layout="qwen3-reranker"):
    """The file overrules the template in tokenizer_config.json."""
    folder = tokenizer_folder(layout)
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(("prompt", "side"), [("", "right"), ("{{ a }}", "right"), ("b", "left")])
def test_pairs_keep_the_templates_ending(template, prompt, side):
    folder = with_template(TEMPLATES[template])
    is_cut = check(folder, PAIRS, 100, prompt, side)
    whole = their_ids(folder, PAIRS, 10**6, prompt)
    assert is_cut.tolist() == [len(ids) > 100 for ids in whole] and 0 < is_cut.sum() < len(PAIRS)


@pytest.mark.parametrize("layout", ["llama-3", "e5-mistral", "embeddinggemma"])
def test_the_tokenizer_adds_no_special_tokens_of_its_own(layout):
    check(with_template(TEMPLATES["in turn"], layout), TEXTS, 60, "New York")


def test_a_pair_at_every_length_around_the_limit():
    pairs = [("a", "b " * count + "cat.") for count in range(20)]
    is_cut = check(with_template(TEMPLATES["in parts"]), pairs, 20)
    assert 0 < is_cut.sum() < len(pairs)


@pytest.mark.hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
@pytest.mark.parametrize("items", [TEXTS, PAIRS], ids=["texts", "pairs"])
def test_a_published_template(items):
    check(published_folder(name), items, 64)


@pytest.mark.parametrize(
    "variables", [{"add_generation_prompt": True}, {"restore_suffix": False}, {"eos_token": "b"}]
)
def test_the_folders_keywords_for_the_template(variables):
    folder = with_template(ASSISTANT + "{{ eos_token }}")
    edit(folder, ENCODER, processing_kwargs={"chat_template": variables})
    check(folder, TEXTS, 40, **variables)


def test_where_else_a_template_may_lie():
    expected = their_ids(folder := tokenizer_folder("qwen3-reranker"), PAIRS, 100)
    assert as_lists(ours(folder, chats=True).encode(PAIRS, 100)[0].ids) == expected
    named = [{"name": "tools", "template": "a"}, {"name": "default", "template": JUDGE}]
    edit(folder, chat_template=named)
    assert as_lists(ours(folder, chats=True).encode(PAIRS, 100)[0].ids) == expected
    edit(folder := with_template("a"), ENCODER, processor_kwargs={"chat_template": JUDGE})
    assert as_lists(ours(folder, chats=True).encode(PAIRS, 100)[0].ids) == expected


def test_a_text_is_never_a_template():
    tokenizer = ours(with_template(f"{{{{ {said_by('user')} }}}}"), chats=True)
    found = tokenizer.encode(list(np.array(HOSTILE)), 100)[0].ids
    assert as_lists(found) == [tokenizer.library.encode(text).ids for text in HOSTILE]


@pytest.mark.parametrize(
    ("template", "items", "message"),
    [
        (ASSISTANT, PAIRS, "leaves out messages with the role 'query'"),
        (f"{{{{ {said_by('query')} }}}}", PAIRS, "the role 'document'"),
        (JUDGE, TEXTS, "the role 'user'"),
        (JUDGE, PAIRS, r"take \d+ tokens, so a max_length of 12 leaves none"),
        ("{{ raise_exception('roles must alternate') }}", PAIRS, "roles must alternate"),
        ("{% for %}", PAIRS, "chat template failed"),
        ("{{ messages.__class__.__name__ }}", PAIRS, "unsafe"),
        ("{{ messages.pop() }}", PAIRS, "unsafe"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 50 else "",
)
def test_a_template_that_cannot_serve_is_refused(template, items, message):
    with pytest.raises(ValueError, match=message):
        ours(with_template(template), chats=True).encode(items, 12)


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("tokenizer_config.json", {"sanitize_control_tokens": True}, "sanitize_control_tokens"),
        ("tokenizer_config.json", {"chat_template": [{"name": "a", "template": ""}]}, "default"),
        (ENCODER, {"processing_kwargs": {"chat_template": {"max_length": 5}}}, "max_length"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused_by_name(file, fields, message):
    edit(folder := tokenizer_folder("qwen3-reranker"), file, **fields)
    with pytest.raises(ValueError, match=message):
        ours(folder, chats=True)


def test_a_prompt_that_the_template_leaves_out_is_reported():
    tokenizer = ours(with_template("{{ messages[-1].content }}"), chats=True)
    with pytest.warns(UserWarning, match="The prompt has no effect"):
        tokenizer.encode(["cat"], 12, prefix="query: ")
