import logging
import re

import jax
import pytest


@pytest.fixture
def compilations(caplog):
    """Lists the input shape of each program that has been compiled for a predictor."""
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield lambda: [
            tuple(map(int, shape))
            for shape in re.findall(r"Compiling .*int32\[3,(\d+),(\d+)\]", caplog.text)
        ]
