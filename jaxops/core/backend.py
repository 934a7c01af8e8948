"""The compiled extension: its handlers, and whether they can serve a call."""

import functools
import importlib
import importlib.util
import warnings
from pathlib import Path
from typing import Any

import jax

from jaxops._version import __version__
from jaxops.core.frame import Frame

_MODULE = "jaxops._cuda"
# Only an extension that is absent means "built without CUDA". One that fails to load is an error.
extension: Any = importlib.import_module(_MODULE) if importlib.util.find_spec(_MODULE) else None


def register(handler: str) -> str:
    """Makes a handler known to XLA, and returns its FFI target name.

    Exports and compilation caches hold that name, so it carries the release.
    """
    target = f"jaxops_{handler}_v{__version__.replace('.', '_')}"
    if extension:
        jax.ffi.register_ffi_target(target, extension.handlers()[handler], platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return target


def nvidia_gpu() -> Any:
    """This process's first device, if that is an NVIDIA GPU."""
    device = jax.local_devices()[0]
    return device if "cuda" in device.client.platform_version.lower() else None


def machine_obstacle() -> Exception | None:
    """Why no kernel can run here, if none can. A machine with no GPU may still compile for one."""
    if not extension:
        return RuntimeError(
            f"the jaxops in {Path(__file__).parents[1]} has no compiled kernels. Install a wheel "
            "built with CUDA; if that folder is a checkout that shadows one, run from elsewhere."
        )
    if not (gpu := nvidia_gpu()):
        return None
    if float(gpu.compute_capability) < 8:
        return RuntimeError(
            f"the kernels need compute capability 8.0 (Ampere) or later, and the {gpu.device_kind} "
            f"has {gpu.compute_capability}."
        )
    needed, found = extension.runtime_version // 1000, extension.driver_version() // 1000
    if found < needed:
        return RuntimeError(
            f"the kernels need a driver for CUDA {needed}, and this one is for CUDA {found}. "
            "Update the NVIDIA driver."
        )
    card = int(gpu.compute_capability.replace(".", ""))
    if not _is_built_for(card):
        return RuntimeError(
            f"the kernels were built for {extension.architectures}, and the {gpu.device_kind} is "
            f"sm_{card}. Install jaxops again without JAXOPS_ARCH, or with JAXOPS_ARCH={card}."
        )
    return None


def _is_built_for(card: int) -> bool:
    """Machine code also runs on the later cards of its generation, and PTX on all later cards."""
    same_generation = [built for built in extension.cubins if built // 10 == card // 10]
    return any(built <= card for built in (*same_generation, *extension.ptx))


def obstacle(frame: Frame, devices: int = 1) -> Exception | None:
    """Why no kernel serves this call, if none does, when XLA may split it over `devices`."""
    # GSPMD ignores the sharding rule, and would hand a kernel padded shards.
    if devices > 1 and not jax.config.values.get("jax_use_shardy_partitioner", True):
        return RuntimeError("only Shardy can shard the kernels. Set jax_use_shardy_partitioner.")
    if any(t.dtype == "float64" for t in (*frame.types.values(), *frame.result_types)):
        return TypeError("the kernels do not compute in float64. Cast to float32 or narrower.")
    return frame.scope.first_broken(frame.call.spec.kernel_limits) or machine_obstacle()


def refusal(op: str, error: Exception) -> Exception:
    return type(error)(f'{op}: implementation="cuda" fails because {error}')


@functools.cache
def warn_once(op: str, reason: str) -> None:
    warnings.warn(
        f"{op} takes the portable path on this GPU, because {reason} "
        'Pass implementation="xla" to choose that path without this warning.',
        RuntimeWarning,
        stacklevel=1,
    )
