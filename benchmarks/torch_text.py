"""What makes sentence-transformers fastest on a GPU, with no package besides PyTorch."""

import inspect
from typing import Any
from unittest import mock

import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

# torch 2.11 takes grouped heads without being told, and lacks this keyword.
_GROUPING = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def _flattened_attention(
    module: Any, q: Any, k: Any, v: Any, mask: None, *, scaling: float, **batch: Any
) -> tuple[Any, None]:
    """PyTorch's own FlashAttention-2, on `[1, heads, tokens, D]` with the texts end to end."""
    offsets, longest = batch["cu_seq_lens_q"], batch["max_length_q"]
    qkv = (x[0].transpose(0, 1) for x in (q, k, v))
    options = {"scale": scaling, "window_size": (-1, 0 if module.is_causal else -1), **_GROUPING}
    return varlen_attn(*qkv, offsets, offsets, longest, longest, **options)[None], None


AttentionInterface.register("varlen", _flattened_attention)


def unpad(model: Any) -> None:
    """The library flattens its inputs only if it finds the package flash-attn, so it is told so."""
    encoder, found = model[0], ((None, varlen_attn), None)
    encoder.model.set_attn_implementation("varlen")
    encoder.model.config.use_cache = False
    with (
        mock.patch.object(encoder, "_is_flash_attention_requested", return_value=True),
        mock.patch(
            "transformers.modeling_flash_attention_utils.lazy_import_flash_attention",
            return_value=found,
        ),
    ):
        encoder.unpad_inputs = True
    if not encoder.can_flatten_inputs:
        raise AssertionError("sentence-transformers still pads.")
    if isinstance(model[1], Pooling) and encoder.model.dtype == torch.bfloat16:
        model[1].register_forward_pre_hook(_widen_tokens)


def _widen_tokens(pooling: Any, arguments: tuple[dict[str, Any]]) -> None:
    """Flattened tokens are summed in their own type, which in bfloat16 puts a mean 6% out."""
    arguments[0]["token_embeddings"] = arguments[0]["token_embeddings"].float()


def compile_layers(model: Any) -> None:
    """All share one program, for any number of tokens."""
    for layers in model[0].model.modules():
        for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
            layer.compile(dynamic=True)
