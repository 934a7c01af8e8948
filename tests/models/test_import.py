"""What `import jaxops.models` says when Flax is missing, or does not fit the installed jax."""

import importlib.metadata
import subprocess
import sys

import jax
import pytest


def last_error(program):
    run = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    return run.stderr.splitlines()[-1]


def test_a_missing_flax_names_the_extra():
    error = last_error("import sys; sys.modules['flax'] = None; import jaxops.models")
    assert error.startswith("ModuleNotFoundError: jaxops.models needs Flax")
    assert "jaxops[models]" in error


@pytest.mark.parametrize("line", ["from jax import withdrawn", "import jax; jax.withdrawn"])
def test_a_flax_that_trails_jax_names_both_versions(tmp_path, line):
    (tmp_path / "flax").mkdir()
    (tmp_path / "flax" / "__init__.py").touch()
    (tmp_path / "flax" / "nnx.py").write_text(line)
    error = last_error(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import jaxops.models")
    assert error.startswith("ImportError: jaxops.models needs Flax")
    assert f"Flax {importlib.metadata.version('flax')} " in error
    assert f"jax {jax.__version__}:" in error
    assert "withdrawn" in error
