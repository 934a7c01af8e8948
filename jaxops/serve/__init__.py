"""The HTTP server behind `jaxops serve`. docs/server.md describes it."""

try:
    import httptools  # noqa: F401
    import orjson  # noqa: F401
    import prometheus_client  # noqa: F401
    import uvicorn  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(f"The server needs {error.name}: pip install 'jaxops[serve]'") from error

from jaxops.serve._models import Model
from jaxops.serve._server import serve
from jaxops.serve._settings import Settings

__all__ = ["Model", "Settings", "serve"]
