import pytest
from servers import serving


@pytest.fixture(scope="session")
def server():
    with serving("embedder", "reranker", "classifier", "tagger") as server:
        yield server
