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
        stages = {"initialize": extension.load_kernels, "execute": extension.handlers()[handler]}
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return target


def nvidia_gpus() -> list[Any]:
    """This process's devices, if those are NVIDIA GPUs."""
    devices = jax.local_devices()
    return devices if "cuda" in devices[0].client.platform_version.lower() else []


def machine_obstacle() -> Exception | None:
    """Why no kernel can run here, if none can. A machine with no GPU may still compile for one."""
    if not extension:
        return RuntimeError(
            f"the jaxops in {Path(__file__).parents[1]} has no compiled kernels. Install a wheel "
            "built with CUDA; if that folder is a checkout that shadows one, run from elsewhere."
        )
    # A program is lowered before it is known which of them will run it.
    return next(filter(None, map(_card_obstacle, nvidia_gpus())), None)


def _card_obstacle(gpu: Any) -> Exception | None:
    card = int(gpu.compute_capability.replace(".", ""))
    if card < 80:
        return RuntimeError(
            f"the kernels need compute capability 8.0 (Ampere) or later, and the {gpu.device_kind} "
            f"has {gpu.compute_capability}."
        )
    # Machine code also runs on the later cards of its generation, and PTX on all later cards.
    has_code = any(card // 10 * 10 <= built <= card for built in extension.cubins)
    if not has_code and not any(built <= card for built in extension.ptx):
        return RuntimeError(
            f"the kernels were built for {extension.architectures}, and the {gpu.device_kind} is "
            f"sm_{card}. Install jaxops again without JAXOPS_ARCH, or with JAXOPS_ARCH={card}."
        )
    # Any driver of the compiler's major version runs its machine code, but not its PTX.
    needed = extension.runtime_version // 1000 * 1000 if has_code else extension.runtime_version
    if (found := extension.driver_version()) < needed:
        return RuntimeError(
            f"the kernels need a driver for CUDA {_dotted(needed)}, and this one is for CUDA "
            f"{_dotted(found)}. Update the NVIDIA driver."
        )
    return None


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def has_wgmma() -> bool:
    """Whether neither the build nor any GPU here rules Hopper's kernels out."""
    is_built = not extension or 90 in extension.cubins
    return is_built and all(gpu.compute_capability == "9.0" for gpu in nvidia_gpus())


def obstacle(frame: Frame, devices: int = 1) -> Exception | None:
    """Why no kernel serves this call, if none does, when XLA may split it over `devices`."""
    # GSPMD ignores the sharding rule, and would hand a kernel padded shards.
    if devices > 1 and not jax.config.values.get("jax_use_shardy_partitioner", True):
        return RuntimeError("only Shardy can shard the kernels. Set jax_use_shardy_partitioner.")
    if any(t.dtype == "float64" for t in (*frame.types.values(), *frame.result_types)):
        return TypeError("the kernels do not compute in float64. Cast to float32 or narrower.")
    spec, limits = frame.call.spec, frame.call.spec.kernel_limits
    if spec.backward and any(slot.derivative for slot in frame.call.results):
        limits += spec.backward.kernel_limits
    frame.scope["has_wgmma"] = has_wgmma()
    return frame.scope.first_broken(limits) or machine_obstacle()


def refusal(op: str, error: Exception) -> Exception:
    return type(error)(f'{op}: implementation="cuda" fails because {error}')


@functools.cache
def warn_once(op: str, reason: str) -> None:
    warnings.warn(
        f"{op} takes the portable path on the GPU, because {reason} "
        'Pass implementation="xla" to choose that path without this warning.',
        RuntimeWarning,
        stacklevel=1,
    )
