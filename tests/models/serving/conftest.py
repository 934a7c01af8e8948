import logging
import re

import jax
import pytest


@pytest.fixture
def compilations(caplog):
    """Counts the programs that have been compiled for batches."""
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield lambda: len(re.findall(r"Compiling (?:jit\()?run_batch\b", caplog.text))
