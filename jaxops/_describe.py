"""What is installed, and what will run."""

from typing import Any

import jax

from jaxops._version import __version__
from jaxops.core import backend
from jaxops.core.op import OPS
from jaxops.ops._gemm import fusion
from jaxops.ops._layer_stack import MOST_TOKENS, layer_stack, most_tokens


def describe(model: Any = None) -> None:
    """Prints the version, the kernels' targets, the device, each op's path and the fusions.

    Args:
        model: one of `jaxops.models`, to learn whether few tokens run as one chain of kernels.
    """
    stack_path = _stack_path(model)
    device = jax.devices()[0]
    architectures = backend.extension.architectures if backend.extension else "none"
    print(f"jaxops {__version__} on jax {jax.__version__}")
    print(f"kernels: {architectures}")
    print(f"device: {device.device_kind} ({device.platform}, {jax.device_count()} in all)")
    if not backend.nvidia_gpus():
        path = "xla, because the device is not an NVIDIA GPU"
    elif error := backend.machine_obstacle():
        path = f"xla, because {error}"
    else:
        path = "cuda"
    for name, op in OPS.items():
        if op is layer_stack or any(op is fused.op for fused in fusion.FUSIONS):
            continue
        if not op.spec.has_kernel:
            print(f"{name}: xla, because it has no kernel")
            continue
        limits = " and ".join(str(limit.that) for limit in op.spec.kernel_limits)
        if name.startswith("fp8") and path == "cuda" and not fusion.is_on_hopper():
            print(f"{name}: refused, because FP8 needs {fusion.HOPPER}")
            continue
        print(f"{name}: {path}" + (f" if {limits}, else xla" if path == "cuda" and limits else ""))
    for fused in fusion.FUSIONS:
        purpose = fused.purpose.replace("_", " ")
        print(f"{fused.op.spec.name}, for {purpose}: {_fusion_path(fused)}")
    print(f"{layer_stack.spec.name}, for few tokens: {stack_path}")


def _fusion_path(fused: fusion.Fusion) -> str:
    if not fusion.is_on_hopper():
        return f"separate steps, because the fused kernel needs {fusion.HOPPER}"
    conditions = [f"a device has at least {fused.fewest_rows} tokens in 16 bits"]
    if fused.least_fill:
        conditions.append(f"they fill {fused.least_fill:.0%} of the kernel's waves")
    conditions += [str(limit.that) for limit in fused.op.spec.kernel_limits]
    return f"fused if {' and '.join(conditions)}, else separate steps"


def _stack_path(model: Any) -> str:
    fused = "fused in a Predictor's or a text class's batches of up to {} tokens"
    if model is not None:
        from jaxops._layers import stack  # It needs Flax.

        if obstacle := stack.obstacle(model):
            return f"separate steps, because {obstacle}"
        return fused.format(most_tokens(model.config.hidden_size))
    if not fusion.is_on_hopper():
        return f"separate steps, because the kernels need {fusion.HOPPER}"
    limits = " or ".join(map(str, sorted(MOST_TOKENS.values())))
    return f"{fused.format(limits)} if describe(model) says so, else separate steps"
