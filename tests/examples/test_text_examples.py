"""The search example."""

import pytest

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.mark.hub(EMBEDDER, RERANKER)
def test_search_finds_the_paragraph_that_answers(run, tmp_path):
    (tmp_path / "pets.md").write_text("# Pets\n\nCats sleep all day.\n\nDogs need walks.\n")
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "rivers.txt").write_bytes(
        b"\xef\xbb\xbfRain.\r\n\r\nThe Seine is in Paris."
    )
    report = run("search.py", tmp_path, "Which river is in the French capital?", "--top", 1)
    assert report.endswith("rivers.txt\nThe Seine is in Paris.\n\n")
