import logging
import re

import jax
import pytest


@pytest.fixture
def compilations(caplog):
    """Counts the programs that have been compiled for batches."""
    jax.config.update("jax_log_compiles", True)  # For all threads.
    with caplog.at_level(logging.WARNING):
        yield lambda: len(re.findall(r"Compiling (?:jit\()?run_batch\b", caplog.text))
    jax.config.update("jax_log_compiles", False)
