"""Serves embeddings as OpenAI's API does, and reranking, on this machine alone.

    pip install '.[models]' fastapi uvicorn
    python examples/server.py
    curl localhost:8000/v1/embeddings --json '{"input": ["It rained."]}'
    curl localhost:8000/rerank --json '{"query": "weather", "documents": ["It rained.", "Hello"]}'

Each request has a thread, and those that come together share a batch.
"""

import argparse
import base64
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from jaxops.text import Embedder, Reranker

MOST_BYTES, MOST_TEXTS = 2**22, 2048
Texts = Annotated[list[str], Field(min_length=1, max_length=MOST_TEXTS)]


class EmbeddingRequest(BaseModel):
    input: str | Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(gt=0)] | None = None


class RerankRequest(BaseModel):
    query: str
    documents: Texts
    top_n: Annotated[int, Field(gt=0)] | None = None


def make_app(name: str, embedder: Embedder, reranker: Reranker) -> FastAPI:
    app = FastAPI()

    @app.middleware("http")
    async def limit_size(
        request: Request, proceed: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        """Before the body is read. One that comes in chunks has no size to go by."""
        if "transfer-encoding" in request.headers:
            return JSONResponse({"detail": "Send a Content-Length."}, 411)
        if int(request.headers.get("content-length", 0)) > MOST_BYTES:
            return JSONResponse({"detail": f"A request may have at most {MOST_BYTES} bytes."}, 413)
        return await proceed(request)

    @app.post("/v1/embeddings")
    def embed(request: EmbeddingRequest) -> JSONResponse:
        texts = [request.input] if isinstance(request.input, str) else request.input
        vectors = embedder.encode(texts, truncate_dim=request.dimensions, normalize_embeddings=True)
        is_float = request.encoding_format == "float"
        encoded = vectors.tolist() if is_float else [base64.b64encode(v).decode() for v in vectors]
        data = [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(encoded)]
        return JSONResponse({"object": "list", "model": name, "data": data})

    @app.post("/rerank")
    def rerank(request: RerankRequest) -> dict[str, Any]:
        hits = reranker.rank(request.query, request.documents, request.top_n)
        return {"results": [{"index": h["corpus_id"], "relevance_score": h["score"]} for h in hits]}

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    embedder, reranker = Embedder(arguments.embedder), Reranker(arguments.reranker)
    embedder.warmup()
    reranker.warmup()
    uvicorn.run(
        make_app(arguments.embedder, embedder, reranker), host="127.0.0.1", port=arguments.port
    )


if __name__ == "__main__":
    main()
