"""Wall times of DeBERTa-v3-base beside transformers and the libraries of `peers`."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from encoders import bound, forward, forward_and_backward, random_model
from timing import ON_GPU, check_agreement, integers, wall_time

# Each with whether it takes gradients.
ROWS = [((32, 512), False), ((32, 512), True), ((4, 4096), False), ((1, 128), False)]


def _transformers(model: Any, length: int, backward: bool) -> Any:
    from torch_encoders import loaded_as
    from transformers import DebertaV2Model

    return loaded_as(DebertaV2Model, model)


def _with_torch_compile(model: Any, length: int, backward: bool) -> Any:
    loaded = _transformers(model, length, backward)
    for layer in loaded.encoder.layer:
        layer.compile(dynamic=False)
    return loaded


def _flashdeberta(model: Any, length: int, backward: bool) -> Any:
    from flashdeberta import FlashDebertaV2Model
    from torch_encoders import loaded_as

    return loaded_as(FlashDebertaV2Model, model)


def _disentangled_flash(model: Any, length: int, backward: bool) -> Any:
    from disentangled_flash import optimize_deberta

    options = {"inference": False} if backward else {"sequence_lengths": length}
    return optimize_deberta(_transformers(model, length, backward), assume_unpadded=True, **options)


# Each with the package that it needs.
PEERS: dict[str, tuple[Callable[[Any, int, bool], Any], str]] = {
    "transformers": (_transformers, "transformers"),
    "with torch.compile": (_with_torch_compile, "transformers"),
    "FlashDeBERTa": (_flashdeberta, "flashdeberta"),
    "DisentangledFlash": (_disentangled_flash, "disentangled_flash"),
}


def _time(peer: Any, ids: np.ndarray, backward: bool, ours: Any) -> str:
    import torch

    tokens = torch.tensor(ids, device="cuda")

    def run() -> Any:
        with torch.set_grad_enabled(backward):
            out = peer(tokens).last_hidden_state
        if backward:
            torch.autograd.grad(out, list(peer.parameters()), out.detach())
        torch.cuda.synchronize()
        return out.detach()

    check_agreement(ours, run().float().cpu(), 0.06)
    time = wall_time(run)
    torch.cuda.empty_cache()
    return f"{time:.0f}"


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["DeBERTa-v3-base", "Shape", "jaxops", *PEERS]
    for shape, backward in ROWS:
        row = ["forward and backward" if backward else "forward", f"{shape[0]}x{shape[1]}"]
        if not ON_GPU or not wanted(" ".join(row)):
            continue
        model, ids = random_model("DeBERTa-v3-base"), integers(shape, 30000)
        program = (forward_and_backward, model) if backward else (forward, model.for_inference())
        ours = bound(*program, ids)
        yield [*row, f"{wall_time(ours):.0f}"] + [
            _time(load(model, shape[1], backward), np.asarray(ids), backward, ours()[0])
            if importlib.util.find_spec(package)
            else "not installed"
            for load, package in PEERS.values()
        ]
