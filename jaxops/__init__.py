"""CUDA kernels for encoder transformers, as JAX primitives."""

from jax.export import DisabledSafetyCheck as _DisabledSafetyCheck

from jaxops._describe import describe
from jaxops._version import __version__
from jaxops.core.op import OPS as _OPS
from jaxops.ops import _fp8, _layer_stack  # noqa: F401
from jaxops.ops._attention import joined as _joined  # noqa: F401
from jaxops.ops.attention_update import attention_update
from jaxops.ops.bert_emb_layer_norm import bert_emb_layer_norm
from jaxops.ops.bias_gelu import bias_gelu
from jaxops.ops.disentangled_attention import disentangled_attention
from jaxops.ops.embed_layer_norm import embed_layer_norm
from jaxops.ops.flash_attention import flash_attention
from jaxops.ops.flash_disentangled_attention import flash_disentangled_attention
from jaxops.ops.flax_attention import flax_attention
from jaxops.ops.max_sim import max_sim
from jaxops.ops.rms_norm import rms_norm
from jaxops.ops.rotary import rotary
from jaxops.ops.skip_layer_norm import skip_layer_norm
from jaxops.ops.skip_layer_norm_interleaved import (
    deinterleave,
    interleave,
    skip_layer_norm_interleaved,
)
from jaxops.ring import ring_disentangled_attention

#: What `jax.export.export` needs as `disabled_checks` to let the kernels' custom calls through.
EXPORT_CHECKS = tuple(
    _DisabledSafetyCheck.custom_call(target) for op in _OPS.values() for target in op.targets
)

__all__ = [
    "EXPORT_CHECKS",
    "__version__",
    "attention_update",
    "bert_emb_layer_norm",
    "bias_gelu",
    "deinterleave",
    "describe",
    "disentangled_attention",
    "embed_layer_norm",
    "flash_attention",
    "flash_disentangled_attention",
    "flax_attention",
    "interleave",
    "max_sim",
    "ring_disentangled_attention",
    "rms_norm",
    "rotary",
    "skip_layer_norm",
    "skip_layer_norm_interleaved",
]
