"""Whether by the table of words or from an excerpt, a text's ids are those of the whole text."""

import itertools
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from packaging.version import Version
from processes import child_environment
from published_layouts import LAYOUTS, tokenizer_folder
from tokenizer_cases import (
    CHINESE,
    as_lists,
    assert_same,
    each_family,
    each_published,
    edit,
    new_folder,
    ours,
    published_folder,
    random_texts,
    theirs,
)
from tokenizers import AddedToken

from jaxops.core import backend
from jaxops.text import _word_table
from jaxops.text._tokenizer_steps import LLAMA_WORDS

needs_table = pytest.mark.skipif(not _word_table.extension, reason="needs the compiled extension")
each_side = pytest.mark.parametrize("side", ["right", "left"])
# Before this version, the library cut each text to the limit first, and so lost which was longer.
KNOWS_THE_LONGER = Version(tokenizers.__version__) >= Version("0.23.3")

ADDED = {
    "none": [],
    "stripping": [
        AddedToken("<l>", lstrip=True),
        AddedToken("<r>", rstrip=True, normalized=False),
        AddedToken("cat", lstrip=True, rstrip=True),
        AddedToken("abca"),
    ],
    "with spaces": [
        AddedToken("New York"),
        AddedToken("café x", normalized=False),
        AddedToken("\t\t", normalized=False),
        AddedToken("北京"),
        AddedToken("the", single_word=True),
    ],
}


@pytest.fixture(params=[pytest.param("table", marks=needs_table), "library"])
def build(request, monkeypatch):
    if request.param == "library":
        monkeypatch.setattr(_word_table, "extension", None)
    return ours


def check_random_texts(folder, count, monkeypatch, has_table=True):
    """With the table and without, and from eight threads that meet the same new words at once."""
    oracle, with_table = theirs(folder), ours(folder)
    assert bool(with_table._table) == bool(_word_table.extension and has_table)
    monkeypatch.setattr(_word_table, "extension", None)
    both, tokens = [with_table, ours(folder)], sorted(oracle.get_added_vocab())

    def check(texts, whole, seed):
        draw = random.Random(seed)
        limit, side = draw.choice([1, 7, 30, 200, 10**6]), draw.choice(["left", "right"])
        found = as_lists(both[seed % 4 == 0].pieces(texts, limit, side))
        for text, ids, expected in zip(texts, found, whole, strict=True):
            assert ids == (expected[-limit:] if side == "left" else expected[:limit]), ascii(text)

    with ThreadPoolExecutor(8) as pool:
        for start in range(0, count, 300):
            texts = random_texts(min(300, count - start), tokens, seed=start)
            whole = oracle(texts, add_special_tokens=False, verbose=False)["input_ids"]
            for done in [pool.submit(check, texts, whole, start + seed) for seed in range(8)]:
                done.result()


@each_family
@pytest.mark.parametrize("added", ADDED)
def test_random_texts(family, added, request, monkeypatch):
    folder = new_folder(family, ADDED[added])
    check_random_texts(folder, request.config.getoption("texts") // 3, monkeypatch)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"do_lower_case": False, "tokenize_chinese_chars": False}),
        ("roberta", {"add_prefix_space": True}),
        ("qwen3", {"add_prefix_space": True}),
        ("xlm-roberta", {"add_prefix_space": False}),
        ("deberta-v2", {"split_by_punct": True, "add_prefix_space": False, "do_lower_case": True}),
        ("llama", {"legacy": True}),
        ("llama", {"add_prefix_space": False}),
    ],
)
def test_random_texts_under_other_settings(family, options, request, monkeypatch):
    folder = new_folder(family)
    edit(folder, **options)
    check_random_texts(folder, request.config.getoption("texts") // 3, monkeypatch)


@each_published
def test_random_texts_for_published_tokenizers(name, request, monkeypatch):
    folder = published_folder(name)
    assert_same(ours(folder), theirs(folder), [("Who is  1?", CHINESE), ("a", "b c")])
    check_random_texts(folder, request.config.getoption("texts"), monkeypatch)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokenizers_laid_out_as_the_newer_families_publish_them(layout, request, monkeypatch):
    folder = tokenizer_folder(layout)
    tokenizer, oracle = ours(folder), theirs(folder)
    texts = ["a", " The cat,\n\nit's  1887 ", f"{CHINESE} " * 300, "the cat " * 900]
    for max_length, side in itertools.product([4096, 9], ["left", "right"]):
        assert_same(tokenizer, oracle, texts, max_length, prefix="New:", side=side)
        assert_same(tokenizer, oracle, [("a b", text) for text in texts], max_length, side=side)
    # The space that Mistral's normalizer puts first would go before each word.
    count, has_table = request.config.getoption("texts") // 3, layout != "e5-mistral"
    check_random_texts(folder, count, monkeypatch, has_table=has_table)


def test_random_texts_with_digits_in_threes(request, monkeypatch):
    """As in Llama 3, where a run's last tokens depend on where it starts."""
    folder, words = new_folder("qwen3"), {"Regex": LLAMA_WORDS}
    splitter = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]
    splitter["pretokenizers"][0]["pattern"] = words
    edit(folder, "tokenizer.json", pre_tokenizer=splitter)
    edit(folder, tokenizer_class="PreTrainedTokenizerFast")
    texts = ["1" * extra + "1887" * 500 for extra in range(3)]
    assert_same(ours(folder), theirs(folder), texts, 9, side="left")
    check_random_texts(folder, request.config.getoption("texts") // 3, monkeypatch)


@each_side
def test_runs_whose_tokens_depend_on_their_far_end(build, side):
    folder = new_folder("roberta", ADDED["stripping"])
    texts = ["abc" * (700 + extra) for extra in range(3)] + ["." * 2001, "." * 2002]
    texts += ["a" + " " * 3000 + "<l>", "<r>" + " " * 3000 + "a"]
    assert_same(build(folder), theirs(folder), texts, 9, side=side)


@each_side
def test_a_tie_between_tokens_that_rounding_breaks(build, side):
    """Whether "aaa" starts or ends with "aa" depends on the sum of all the scores before it."""
    folder = new_folder("xlm-roberta")
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    kept = [[token, score] for token, score in model["vocab"] if score == 0]
    model["vocab"] = [*kept, ["▁", -2.1], ["a", -3.39], ["aa", -4.62], ["b", -2.9]]
    edit(folder, "tokenizer.json", model=model)
    assert_same(build(folder), theirs(folder), ["aaab" * 755], 21, side=side)


def test_punctuation_that_composes_with_a_mark_stays_in_its_word(build):
    folder = new_folder("bert")
    edit(folder, tokenizer_class="PreTrainedTokenizerFast")
    edit(folder, "tokenizer.json", normalizer={"type": "NFC"})
    assert_same(build(folder), theirs(folder), [f"cat{sign}\u0338a" for sign in "<=>,"])


def replace(pattern, content):
    return {"normalizer": {"type": "Replace", "pattern": pattern, "content": content}}


@pytest.mark.parametrize(
    "parts",
    [
        replace({"String": "the cat"}, "a"),
        replace({"Regex": "a.*b"}, "x"),
        {"normalizer": {"type": "Prepend", "prepend": "x"}},
        {"normalizer": {"type": "Strip", "strip_left": True, "strip_right": False}},
        {"pre_tokenizer": {"type": "FixedLength", "length": 5}},
        {"pre_tokenizer": None},
    ],
)
@each_side
def test_steps_that_act_across_a_space(parts, side):
    folder = new_folder("modernbert")
    edit(folder, "tokenizer.json", **parts)
    texts = ["the cat " * 3, "a the cat" + " York" * 400 + " b"]
    texts += [f"a{text}" for text in random_texts(40)]
    assert_same(ours(folder), theirs(folder), texts, 30, side=side)


@pytest.mark.parametrize("family", ["bert", "roberta", "deberta-v2"])
@each_side
def test_prefixes_pairs_and_what_is_cut(build, family, side):
    folder = new_folder(family)
    tokenizer, oracle = build(folder), theirs(folder)
    texts = [" ".join("ab"[i % 3 == 0] for i in range(n)) for n in (1, 8, 9, 10, 17, 18, 19)]
    texts += [text + " cat" * 100 for text in texts[:2]] * KNOWS_THE_LONGER
    for max_length, prefix in [(20, ""), (21, "the"), (22, "New "), (23, "")]:
        options = {"prefix": prefix, "side": side}
        assert_same(tokenizer, oracle, [*texts, "", " "], max_length, **options)
        chosen = texts if KNOWS_THE_LONGER else texts[:3]
        pairs = [(first, second) for first in chosen for second in chosen]
        assert_same(tokenizer, oracle, pairs, max_length, **options)


def test_a_lone_surrogate_is_a_replacement_character(build):
    folder = new_folder("roberta")
    found = build(folder).pieces(["cat", "a\ud800b", "the \udfff" * 900, "York"], 20)
    texts = ["cat", "a\ufffdb", "the \ufffd" * 900, "York"]
    expected = theirs(folder)(texts, add_special_tokens=False)["input_ids"]
    assert as_lists(found) == [ids[:20] for ids in expected]


class Counting:
    """Stands for the library, and adds up how many characters it is given."""

    def __init__(self, tokenizer):
        self.library, self.characters = tokenizer.library, 0
        for user in filter(None, (tokenizer._excerpts, tokenizer._table)):
            user._library = self

    def __getattr__(self, name):
        def count(inputs, **options):
            self.characters += sum(len("".join(each)) for each in inputs)
            return getattr(self.library, name)(inputs, **options)

        return count if name.startswith("encode") else getattr(self.library, name)


@pytest.mark.parametrize("family", ["bert", "qwen3", "deberta-v2", "gemma3_text"])
@pytest.mark.parametrize("part", ["It's the cat, in 1887. ", CHINESE, "cat,York,"], ids=len)
@each_side
def test_the_library_sees_little_more_of_a_text_than_is_kept(build, family, part, side):
    folder = new_folder(family)
    tokenizer, oracle, huge = build(folder), theirs(folder), part * (10**7 // len(part))
    oracle.truncation_side, counting = side, Counting(tokenizer)
    documents = [f"cat {number} " * 30 for number in range(5)]

    def check(items, shorter):
        (ids, *_), is_long = tokenizer.encode(items, 64, side=side)
        assert as_lists(ids) == oracle(shorter, truncation=True, max_length=64)["input_ids"]
        assert is_long.all()

    check([huge], [part * 100])
    if KNOWS_THE_LONGER:
        check([(huge, each) for each in documents], [(part * 100, each) for each in documents])
    assert counting.characters < 60_000


@needs_table
def test_the_library_sees_each_word_once():
    tokenizer = ours(new_folder("roberta"))
    counting = Counting(tokenizer)
    for _ in range(2):
        tokenizer.encode(["the cat cat", "the York cat"] * 50, 64)
    assert counting.characters == len("the cat York")


def test_a_build_with_kernels_has_the_table():
    assert _word_table.extension or not backend.extension


@needs_table
def test_what_is_no_text_is_an_error_and_not_a_crash():
    with pytest.raises(TypeError):
        ours(new_folder("bert")).pieces(["cat", b"cat"])


def test_ids_that_the_model_lacks_are_refused(build):
    with pytest.raises(ValueError, match="the model has 12 words"):
        build(new_folder("bert"), vocab_size=12).encode(["cat"], 8)


def test_a_text_that_the_model_cannot_take_is_named():
    gemma = tokenizer_folder("embeddinggemma")
    tokenizer = ours(gemma, vocab_size=len(theirs(gemma)) - 1)
    with pytest.raises(ValueError, match="index 1 has the token '<image_soft_token>'"):
        tokenizer.encode(["cat", "<image_soft_token>", "a"], 8)
    with pytest.raises(ValueError, match="index 2 is empty"):
        ours(tokenizer_folder("qwen3-reranker")).encode(["cat", "a", ""], 8)


def output_of(program):
    """Runs it in a new process, which must end with status 0."""
    return subprocess.check_output([sys.executable, "-c", program], env=child_environment())


@needs_table
@pytest.mark.full
def test_memory_stays_bounded_over_ten_million_distinct_words():
    program = f"""import pathlib, resource, tokenizer_cases
tokenizer = tokenizer_cases.ours(pathlib.Path({str(new_folder("bert"))!r}))
for start in range(0, 10**7, 50_000):
    words = [f"w{{number}}" for number in range(start, start + 50_000)]
    texts = [" ".join(words[at : at + 100]) for at in range(0, len(words), 100)]
    found = tokenizer.pieces(texts).of(499).tolist()
    assert found == tokenizer.library.encode(texts[499], add_special_tokens=False).ids
    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())"""
    sizes = list(map(int, output_of(program).split()))
    # Ten million entries would take over 300 MB.
    assert len(sizes) == 200 and max(sizes) - sizes[1] < 100 * 2**20


@needs_table
def test_a_process_ends_cleanly_while_a_daemon_thread_tokenises():
    program = f"""import itertools, pathlib, threading, tokenizer_cases
tokenizer = tokenizer_cases.ours(pathlib.Path({str(new_folder("bert"))!r}))
started = threading.Barrier(3)
def work(step):
    started.wait()
    for number in itertools.count(0, step):
        tokenizer.pieces([f"the cat{{number}} sat " * 20] * 300)
for step in 0, 1:
    threading.Thread(target=work, args=[step], daemon=True).start()
started.wait()
threading.Event().wait(0.2)"""
    output_of(program)
