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


@torch.compile(dynamic=False)
def _modern_layer(
    w: Weights, x: torch.Tensor, update: Any, turns: Any, window: Any, heads: int, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    def rotate(t: torch.Tensor) -> torch.Tensor:
        (first, second), (cos, sin) = t.float().chunk(2, -1), turns
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(t.dtype)

    normal = x
    if update is not None:
        x = x + update
        normal = _norm(w, "attn_norm", x, eps)
    q, k, v = _dense(w, "attn.Wqkv", normal).unflatten(-1, (3, heads, -1)).unbind(2)
    q, k, v = (t.transpose(1, 2) for t in (rotate(q), rotate(k), v))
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
    reach = model.config.local_attention // 2
    first, last, *layers = map(
        weights_of, (model.embeddings, nnx.Dict(norm=model.final_norm), *model.layers)
    )
    window = create_block_mask(
        lambda b, h, i, j: (i - j).abs() <= reach, None, None, length, length
    )

    def turns(base: float) -> tuple[torch.Tensor, torch.Tensor]:
        steps = torch.arange(0, config.head_dim, 2, device="cuda") / config.head_dim
        angles = torch.arange(length, device="cuda")[:, None, None] / base**steps
        return angles.cos(), angles.sin()

    kinds = {
        True: (turns(config.global_rope_theta), None),
        False: (turns(config.local_rope_theta), window),
    }

    def run(ids: torch.Tensor) -> torch.Tensor:
        x = _norm(first, "norm", functional.embedding(ids, first["tok_embeddings.embedding"]), eps)
        update = None
        for index, w in enumerate(layers):
            kind = kinds[config.is_global(index)]
            x, update = _modern_layer(w, x, update, *kind, config.num_attention_heads, eps)
        return _norm(last, "norm", x + update, eps)

    return run, [first, last, *layers]


def captured(model: Any, ids: np.ndarray, backward: bool) -> tuple[Callable[[], None], list[Any]]:
    """A function that replays the model, and the hidden states and the word table's gradient."""
    run, weights = (modernbert if model.config.model_type == "modernbert" else bert)(
        model, ids.shape[1]
    )
    tokens = torch.tensor(ids, device="cuda")

    def step() -> list[torch.Tensor]:
        with torch.set_grad_enabled(backward), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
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
