"""What is installed, and what will run."""

import jax

from jaxops._version import __version__
from jaxops.core import backend
from jaxops.core.op import OPS


def describe() -> None:
    """Prints the version, the kernels' architectures, the device and the path of each op."""
    device = jax.devices()[0]
    architectures = backend.extension.architectures if backend.extension else "none"
    print(f"jaxops {__version__} on jax {jax.__version__}")
    print(f"kernels: {architectures}")
    print(f"device: {device.device_kind} ({device.platform}, {jax.device_count()} in all)")
    if not backend.nvidia_gpu():
        path = "xla, because the device is not an NVIDIA GPU"
    elif error := backend.machine_obstacle():
        path = f"xla, because {error}"
    else:
        path = "cuda"
    for name, op in OPS.items():
        limits = " and ".join(str(limit.that) for limit in op.spec.kernel_limits)
        print(f"{name}: {path}" + (f" if {limits}, else xla" if path == "cuda" and limits else ""))
