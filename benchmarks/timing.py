"""How everything here is timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

ON_GPU = jax.default_backend() == "gpu"
REPEATS = 9


def wall_time(function: Callable[..., Any], *arguments: Any, repeats: int = REPEATS) -> float:
    """The median microseconds from a warmed-up call to its result."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def microseconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The sum of a jitted call's kernel times on a GPU, and its wall time elsewhere."""
    if not isinstance(function, jax.stages.Compiled):
        function = jax.jit(function)
    if not ON_GPU:
        return wall_time(function, *arguments)
    measure = profiler.Cupti(finalize=False).measure(function, iterations=REPEATS)
    return 1e3 * statistics.median(measure(*arguments)[1])


def check_agreement(ours: Any, theirs: Any, tolerance: float = 0.03) -> None:
    """A baseline counts only if it computes what we do, up to rounding."""
    ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    if not error <= tolerance:
        raise AssertionError(f"The baseline's output is {error:.1%} from ours.")


def compared(name: str, shape: str, time: float, baseline: float) -> list[str]:
    """A row of a table."""
    return [name, shape, f"{time:.0f}", f"{baseline:.0f}", f"{time / baseline:.3g}"]


def copy_rate() -> float:
    """Bytes read and written per microsecond, by a kernel that copies 1 GiB."""
    x = random((2**28,), jnp.float32)
    return 2 * x.nbytes / microseconds(jnp.negative, x)


_rng = np.random.default_rng(0)
_NOISE = _rng.standard_normal(2**22 + 15, np.float32)


def random(shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> jax.Array:
    """Normal values. They repeat with an odd period, which is far quicker than drawing them all."""
    values = (np.roll(_NOISE, _rng.integers(_NOISE.size)) * scale).astype(dtype)
    return jax.device_put(np.resize(values, shape))


def integers(shape: tuple[int, ...], end: int) -> jax.Array:
    return jax.device_put(_rng.integers(end, size=shape, dtype=np.int32))
