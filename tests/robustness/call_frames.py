"""Calls a handler as XLA would, but with any buffers."""

import ctypes
import dataclasses
from collections.abc import Mapping
from ctypes import (
    CFUNCTYPE,
    POINTER,
    addressof,
    c_char,
    c_char_p,
    c_int,
    c_int64,
    c_void_p,
)
from typing import Any

import ffi_structures as ffi
import numpy as np

INVALID_ARGUMENT, INTERNAL = 3, 13

_EXECUTE_STAGE, _BUFFER = 3, 1


def _sized(structure, **fields):
    return structure(struct_size=ctypes.sizeof(structure), **fields)


_ErrorRequest = ffi.structure(**ffi.HEADER, message=c_char_p, code=c_int)
_StreamRequest = ffi.structure(**ffi.HEADER, context=c_void_p, stream=c_void_p)
_CreateError = CFUNCTYPE(c_void_p, POINTER(_ErrorRequest))
_GetStream = CFUNCTYPE(c_void_p, POINTER(_StreamRequest))
_Api = ffi.structure(
    **ffi.HEADER,
    version=ffi.Version,
    internal_api=c_void_p,
    create_error=_CreateError,
    unused=c_void_p * 3,
    get_stream=_GetStream,
)

_open_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class HandlerError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


@dataclasses.dataclass(frozen=True)
class Buffer:
    dims: tuple[int, ...]
    dtype: str
    address: int = 0


@dataclasses.dataclass(frozen=True)
class CallFrame:
    """An attribute of None is left out."""

    capsule: Any
    operands: Mapping[str, Buffer]
    results: Mapping[str, Buffer]
    attributes: Mapping[str, Any]

    @property
    def buffers(self):
        return {**self.operands, **self.results}

    def with_buffer(self, name, **changes):
        kind = "operands" if name in self.operands else "results"
        changed = dataclasses.replace(self.buffers[name], **changes)
        return dataclasses.replace(self, **{kind: getattr(self, kind) | {name: changed}})

    def without(self, name):
        operands, results = (
            {key: buffer for key, buffer in buffers.items() if key != name}
            for buffers in (self.operands, self.results)
        )
        return dataclasses.replace(self, operands=operands, results=results)

    def with_attributes(self, **attributes):
        return dataclasses.replace(self, attributes=self.attributes | attributes)

    def run(self, stream=None):
        """Raises what the handler returns, if that is an error."""
        errors = []

        def create_error(request):
            errors.append(HandlerError(request[0].code, request[0].message.decode()))
            return len(errors)  # any pointer but null

        def get_stream(request):
            request[0].stream = stream

        api = _sized(
            _Api, create_error=_CreateError(create_error), get_stream=_GetStream(get_stream)
        )
        names = {"operand_names": " ".join(self.operands), "result_names": " ".join(self.results)}
        memory = _Memory()
        frame = _sized(
            ffi.Frame,
            api=addressof(api),
            stage=_EXECUTE_STAGE,
            operands=memory.buffers(self.operands.values()),
            results=memory.buffers(self.results.values()),
            attributes=memory.attributes(names | self.attributes),
        )
        handler = CFUNCTYPE(c_void_p, c_void_p)(_open_capsule(self.capsule, None))
        if handler(addressof(frame)):
            raise errors[0]


class _Memory(list):
    """Keeps alive what a frame points to."""

    def address(self, value):
        self.append(value)
        return value.ctypes.data if isinstance(value, np.ndarray) else addressof(value)

    def array(self, items, item_type):
        self.append((item_type * len(items))(*items))
        return self[-1]

    def text(self, text):
        return self.address(ffi.Text(addressof(self.array(text.encode(), c_char)), len(text)))

    def buffers(self, buffers):
        items = [
            _sized(
                ffi.Buffer,
                dtype=ffi.DTYPES[buffer.dtype],
                data=buffer.address,
                rank=len(buffer.dims),
                dims=self.array(buffer.dims, c_int64),
            )
            for buffer in buffers
        ]
        return _sized(
            ffi.Buffers,
            size=len(items),
            types=self.array([_BUFFER] * len(items), c_int),
            items=self.array(list(map(self.address, items)), c_void_p),
        )

    def attribute(self, value):
        if isinstance(value, str):
            return self.text(value)
        scalar = np.array(value)
        return self.address(ffi.Scalar(ffi.DTYPES[scalar.dtype.name], self.address(scalar)))

    def attributes(self, attributes):
        # Handlers find them by bisection.
        given = {name: x for name, x in sorted(attributes.items()) if x is not None}
        types = [
            ffi.STRING_ATTRIBUTE if isinstance(x, str) else ffi.SCALAR_ATTRIBUTE
            for x in given.values()
        ]
        return _sized(
            ffi.Attributes,
            size=len(given),
            types=self.array(types, c_int),
            names=self.array(list(map(self.text, given)), c_void_p),
            items=self.array(list(map(self.attribute, given.values())), c_void_p),
        )
