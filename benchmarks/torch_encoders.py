"""The encoders written out in PyTorch, as fast as a user could make them, with our weights.

q, k and v are joined, each layer is compiled, attention is cuDNN's or for windows FlexAttention,
and a call is one CUDA graph. transformers' own modules are slower once captured.
"""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from flax import nnx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Weights = dict[str, torch.Tensor]
# Each kind of layer, shape and mode is compiled apart. Past this limit a layer would run eagerly.
torch._dynamo.config.recompile_limit = 64
# FlashAttention serves only where cuDNN has no kernel, as it may not for heads of 256.
_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
# Those of Llama's block, which have no biases here.
_JOINED = {
    "qkv": ("attn.q_proj", "attn.k_proj", "attn.v_proj"),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
}


def loaded_as(model_class: Any, model: Any) -> Any:
    """Our model in a class of transformers' kind, on the GPU."""
    return model_class.from_pretrained(_saved(model).name, dtype=torch.bfloat16).cuda()


@functools.cache
def _saved(model: Any) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    model.save_pretrained(folder.name)
    return folder


def weights_of(module: nnx.Module) -> Weights:
    parameters = nnx.to_flat_state(nnx.state(module, nnx.Param))
    arrays = {".".join(map(str, path)): np.asarray(x[...], np.float32) for path, x in parameters}
    if "attention.self.query.kernel" in arrays:
        for leaf in "kernel", "bias":
            parts = [arrays.pop(f"attention.self.{n}.{leaf}") for n in ("query", "key", "value")]
            arrays[f"qkv.{leaf}"] = np.concatenate(parts, -1)
    for name, parts in _JOINED.items():
        if f"{parts[0]}.kernel" in arrays:
            arrays[f"{name}.kernel"] = np.concatenate(
                [arrays.pop(f"{n}.kernel") for n in parts], -1
            )
    return {
        name: torch.tensor(x.T if name.endswith("kernel") else x)
        .contiguous()
        .to("cuda", torch.bfloat16)
        .requires_grad_()
        for name, x in arrays.items()
    }


def _dense(w: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, w[f"{name}.kernel"], w.get(f"{name}.bias"))


def _norm(w: Weights, name: str, x: torch.Tensor, eps: float) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:], w[f"{name}.scale"], w.get(f"{name}.bias"), eps)


@torch.compile(dynamic=False)
def _bert_embeddings(w: Weights, ids: torch.Tensor, eps: float) -> torch.Tensor:
    x = functional.embedding(ids, w["word_embeddings.embedding"])
    x = (
        x
        + w["position_embeddings.embedding"][: ids.shape[1]]
        + w["token_type_embeddings.embedding"][0]
    )
    return _norm(w, "LayerNorm", x, eps)


@torch.compile(dynamic=False)
def _bert_layer(w: Weights, x: torch.Tensor, heads: int, eps: float) -> torch.Tensor:
    q, k, v = _dense(w, "qkv", x).unflatten(-1, (3, heads, -1)).unbind(2)
    context = functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)))
    attended = _dense(w, "attention.output.dense", context.transpose(1, 2).flatten(2))
    x = _norm(w, "attention.output.LayerNorm", x + attended, eps)
    update = _dense(w, "output.dense", functional.gelu(_dense(w, "intermediate.dense", x)))
    return _norm(w, "output.LayerNorm", x + update, eps)


def bert(model: Any, length: int) -> tuple[Callable[[torch.Tensor], torch.Tensor], list[Weights]]:
    config, weights = model.config, [*map(weights_of, (model.embeddings, *model.encoder.layer))]

    def run(ids: torch.Tensor) -> torch.Tensor:
        x = _bert_embeddings(weights[0], ids, config.layer_norm_eps)
        for w in weights[1:]:
            x = _bert_layer(w, x, config.num_attention_heads, config.layer_norm_eps)
        return x

    return run, weights


def _turns(frequencies: np.ndarray, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    angles = torch.tensor(np.arange(length)[:, None, None] * frequencies).to("cuda", torch.float32)
    return angles.cos(), angles.sin()


def _rotate(t: torch.Tensor, turns: Any) -> torch.Tensor:
    (first, second), (cos, sin) = t.float().chunk(2, -1), turns
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(t.dtype)


def _window(reach: int, length: int) -> Any:
    return create_block_mask(lambda b, h, i, j: (i - j).abs() <= reach, None, None, length, length)


@torch.compile(dynamic=False)
def _modern_layer(
    w: Weights, x: torch.Tensor, update: Any, turns: Any, window: Any, heads: int, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    normal = x
    if update is not None:
        x = x + update
        normal = _norm(w, "attn_norm", x, eps)
    q, k, v = _dense(w, "attn.Wqkv", normal).unflatten(-1, (3, heads, -1)).unbind(2)
    q, k, v = (t.transpose(1, 2) for t in (_rotate(q, turns), _rotate(k, turns), v))
    if window is None:
        context = functional.scaled_dot_product_attention(q, k, v)
    else:
        context = flex_attention(q, k, v, block_mask=window)
    x = x + _dense(w, "attn.Wo", context.transpose(1, 2).flatten(2))
    values, gates = _dense(w, "mlp.Wi", _norm(w, "mlp_norm", x, eps)).chunk(2, -1)
    return x, _dense(w, "mlp.Wo", functional.gelu(values) * gates)


def modernbert(
    model: Any, length: int
) -> tuple[Callable[[torch.Tensor], torch.Tensor], list[Weights]]:
    config = model.config
    eps = model.config.layer_norm_eps
    first, last, *layers = map(
        weights_of, (model.embeddings, nnx.Dict(norm=model.final_norm), *model.layers)
    )
    steps = np.arange(0, config.head_dim, 2) / config.head_dim
    window = _window(config.local_attention // 2, length)
    kinds = {
        True: (_turns(config.global_rope_theta**-steps, length), None),
        False: (_turns(config.local_rope_theta**-steps, length), window),
    }

    def run(ids: torch.Tensor) -> torch.Tensor:
        x = _norm(first, "norm", functional.embedding(ids, first["tok_embeddings.embedding"]), eps)
        update = None
        for index, w in enumerate(layers):
            kind = kinds[config.is_global(index)]
            x, update = _modern_layer(w, x, update, *kind, config.num_attention_heads, eps)
        return _norm(last, "norm", x + update, eps)

    return run, [first, last, *layers]


def _rms_norm(w: Weights, name: str, x: torch.Tensor, eps: float, is_gemma: bool) -> torch.Tensor:
    scale = w[f"{name}.scale"].float() + is_gemma
    return functional.rms_norm(x.float(), x.shape[-1:], scale, eps).to(x.dtype)


@torch.compile(dynamic=False)
def _decoder_layer(
    w: Weights,
    x: torch.Tensor,
    update: Any,
    turns: Any,
    window: Any,
    heads: tuple[int, int, int],
    eps: float,
    is_gemma: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    def norm(name: str, t: torch.Tensor) -> torch.Tensor:
        return _rms_norm(w, name, t, eps, is_gemma) if f"{name}.scale" in w else t

    if update is not None:
        x = x + update
    q, k, v = _dense(w, "qkv", norm("attn_norm", x)).unflatten(-1, (sum(heads), -1)).split(heads, 2)
    q, k = _rotate(norm("attn.q_norm", q), turns), _rotate(norm("attn.k_norm", k), turns)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    if window is None:
        context = functional.scaled_dot_product_attention(
            q, k, v, is_causal=not is_gemma, enable_gqa=True
        )
    else:
        context = flex_attention(q, k, v, block_mask=window, enable_gqa=True)
    x = x + norm("attn_output_norm", _dense(w, "attn.o_proj", context.transpose(1, 2).flatten(2)))
    gates, values = _dense(w, "gate_up", norm("mlp_norm", x)).chunk(2, -1)
    gates = functional.gelu(gates, approximate="tanh") if is_gemma else functional.silu(gates)
    return x, norm("mlp_output_norm", _dense(w, "mlp.down_proj", gates * values))


def decoder(
    model: Any, length: int, windows: bool = True
) -> tuple[Callable[[torch.Tensor], torch.Tensor], list[Weights]]:
    """Qwen3 or EmbeddingGemma."""
    config, eps = model.config, model.config.layer_norm_eps
    is_gemma = config.model_type == "gemma3_text"
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    ends = nnx.Dict(word_embeddings=model.embed_tokens, norm=model.norm)
    first, *layers = map(weights_of, (ends, *model.layers))
    kinds = {
        is_local: (
            _turns(config.rope_of(is_local=is_local).frequencies, length),
            _window(config.window, length) if is_local and windows else None,
        )
        for is_local in set(map(config.is_local, range(len(layers))))
    }

    def run(ids: torch.Tensor) -> torch.Tensor:
        x, update = functional.embedding(ids, first["word_embeddings.embedding"]), None
        x = x * config.hidden_size**0.5 if is_gemma else x
        for index, w in enumerate(layers):
            kind = kinds[config.is_local(index)]
            x, update = _decoder_layer(w, x, update, *kind, heads, eps, is_gemma)
        return _rms_norm(first, "norm", x + update, eps, is_gemma)

    return run, [first, *layers]


_FAMILIES = {"bert": bert, "modernbert": modernbert, "qwen3": decoder, "gemma3_text": decoder}


def captured(
    model: Any, ids: np.ndarray, backward: bool, **options: bool
) -> tuple[Callable[[], None], list[Any]]:
    """A function that replays the model, and the hidden states and the word table's gradient."""
    run, weights = _FAMILIES[model.config.model_type](model, ids.shape[1], **options)
    tokens = torch.tensor(ids, device="cuda")

    def step() -> list[torch.Tensor]:
        with torch.set_grad_enabled(backward), sdpa_kernel(_BACKENDS, set_priority=True):
            out = run(tokens)
            if not backward:
                return [out]
            parameters = {f"{i}.{name}": x for i, w in enumerate(weights) for name, x in w.items()}
            found = torch.autograd.grad(out, list(parameters.values()), out.detach().roll(1, -1))
            return [out, dict(zip(parameters, found, strict=True))["0.word_embeddings.embedding"]]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    graph.replay()

    def replay(_alive: Any = (run, tokens, results)) -> None:
        graph.replay()

    return replay, [x.detach().float().cpu().numpy() for x in results]


wait = torch.cuda.synchronize
