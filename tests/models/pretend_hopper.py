"""Lets a CPU take the engine's path for few tokens, with the op's definition for its kernels."""

import ctypes
import re
import types
import weakref

import jax.numpy as jnp
import numpy as np

from jaxops._engine import replay, replica, transfers
from jaxops.core.call import Slot, nest
from jaxops.ops._layer_stack import layer_stack


class _Buffer:
    def __init__(self, gpu, shape, user):
        self.on_host, self.user = np.full(shape, 2**30, np.int32), weakref.ref(user)

    def open(self):
        pass

    def on_gpu(self):
        return [jnp.array(self.on_host), jnp.zeros(1)]


class _Replay:
    def __init__(self, device, operands, results, attributes):
        named = re.findall(r"(\w+)(?:\[(\d+)])?", attributes["operand_names"])
        self.inputs = nest([Slot(name, part or None) for name, part in named], operands)
        self.out = results[attributes["result_names"].split().index("out")]
        self.attributes = {name: attributes[name] for name in layer_stack.spec.attributes}

    def launch(self):
        out = np.asarray(layer_stack(**self.inputs, **self.attributes, implementation="xla")["out"])
        ctypes.memmove(self.out.unsafe_buffer_pointer(), out.ctypes.data, out.nbytes)


def pretend(monkeypatch):
    backend = types.SimpleNamespace(
        nvidia_gpus=replica.jax.local_devices,
        machine_obstacle=lambda: None,
        extension=types.SimpleNamespace(StackReplay=_Replay),
    )
    for module in replica, replay:
        monkeypatch.setattr(module, "backend", backend)
    monkeypatch.setattr(replica, "sent", lambda result, mailbox: result)
    monkeypatch.setattr(replica, "taken_up", lambda hidden: hidden)
    monkeypatch.setattr(transfers, "PinnedBuffer", _Buffer)
    monkeypatch.setattr(transfers.PinnedLaunch, "copy_to", transfers.Launch.copy_to)
