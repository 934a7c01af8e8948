"""The README and every page in docs/: their Python runs, and their links lead somewhere."""

import pickle
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from retrieval_checkpoints import splade, stanford

from jaxops.core import backend
from jaxops.core.op import OPS

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
SERVING, RECIPES = ROOT / "docs" / "serving.md", ROOT / "docs" / "recipes.md"
RETRIEVAL = ROOT / "docs" / "retrieval.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)
CHECKPOINT = re.compile(r'"((?:cross-encoder|distilbert|dslim|sentence-transformers)/[\w.-]+)"')
# Python must not escape its test under another label, or under none.
LANGUAGES = {"python", "sh", "text", "toml", "yaml", "cpp"}


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


def needs_its_checkpoints(page):
    code = "".join(code for language, code in FENCE.findall(read(page)) if language == "python")
    return pytest.mark.hub(*set(CHECKPOINT.findall(code)))


def read(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    """Each block of Python, compiled so that a traceback gives its line in the page."""
    text = read(page)
    return [
        compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec")
        for block in FENCE.finditer(text)
        if block[1] == "python"
    ]


def run_examples(page):
    """Returns the names that they define."""
    names = {}
    # One page builds an op again, which must not replace the real one or its handlers.
    with mock.patch.dict(OPS), mock.patch.object(backend, "register"):
        for example in examples(page):
            exec(example, names)
    return names


@each(
    pytest.param(page, marks=needs_its_checkpoints(page))
    for page in PAGES
    if examples(page) and page not in (SERVING, RETRIEVAL, RECIPES)
)
def test_the_examples_run_in_order(page):
    run_examples(page)


@needs_its_checkpoints(SERVING)
def test_both_ways_of_serving_give_the_right_labels():
    names = run_examples(SERVING)
    assert names["labels"] == ["contradiction", "entailment"]
    np.testing.assert_allclose(names["in_input_order"], names["logits"], atol=1e-3)


def test_the_retrieval_examples_run_on_small_models(tmp_path, monkeypatch):
    """A folder of a repository's name is found before the repository."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(splade(), "prithivida/Splade_PP_en_v1")
    shutil.copytree(stanford(), "colbert-ir/colbertv2.0")
    names = run_examples(RETRIEVAL)
    assert (len(names["words"]), names["scores"].shape) == (32, (1, 2))


def run_recipe(module):
    """The page's first block, and then the one that imports `module`."""
    pytest.importorskip(module)
    start, *recipes = examples(RECIPES)
    (recipe,) = (x for x in recipes if any(name.startswith(module) for name in x.co_names))
    exec(start, names := {})
    exec(recipe, names)
    return names


@needs_its_checkpoints(RECIPES)
def test_the_scikit_learn_pipeline_can_be_cloned_and_pickled():
    names = run_recipe("sklearn")
    from sklearn.base import clone

    fitted = clone(names["classifier"]).fit(names["texts"], [0, 0, 1, 1])
    found = pickle.loads(pickle.dumps(fitted)).predict(["Fog at dawn.", "Profits rose."])
    assert found.tolist() == [0, 1]


@pytest.mark.full
@needs_its_checkpoints(RECIPES)
def test_the_langchain_store_finds_its_texts():
    (found,) = run_recipe("langchain_core")["store"].similarity_search("a tired kitten", k=1)
    assert found.page_content == "Cats sleep all day."


@pytest.mark.full
@needs_its_checkpoints(RECIPES)
def test_mteb_gives_the_scores_that_it_gives_sentence_transformers(monkeypatch):
    mteb, oracle = map(pytest.importorskip, ("mteb", "sentence_transformers"))
    from mteb.mocks.mock_tasks import MockRetrievalTask, MockSTSTask

    # These hold their own data, where the real tasks would download theirs.
    monkeypatch.setattr(mteb, "get_tasks", lambda names: [MockSTSTask(), MockRetrievalTask()])
    names = run_recipe("mteb")
    theirs = oracle.SentenceTransformer(names["embedder"].origin[0])
    expected = mteb.evaluate(theirs, mteb.get_tasks([]), cache=None).task_results
    assert names["scores"] == pytest.approx([result.get_score() for result in expected])


@each(PAGES)
def test_every_block_names_a_known_language(page):
    assert {language for language, _ in FENCE.findall(read(page))} <= LANGUAGES
    assert not re.search("```|~~~", FENCE.sub("", read(page)))


@each(PAGES)
def test_links_lead_somewhere(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(file)), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", read(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_names_every_op():
    table = read(README).partition("## Ops")[2].partition("##")[0]
    ops = {name for name, op in OPS.items() if not op.is_internal}
    assert ops <= set(re.findall(r"`(\w+)`", table))


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", read(README), re.MULTILINE)
    assert {ROOT / path for path in listed} == set(PAGES) - {README}
