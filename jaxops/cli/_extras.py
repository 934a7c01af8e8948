"""What only some uses of the command need."""

import importlib
from typing import Any


def arrow(module: str = "pyarrow") -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Parquet needs pyarrow. Install it with: pip install 'jaxops[cli]'", name=error.name
        ) from error
