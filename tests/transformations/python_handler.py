"""An XLA FFI handler written in Python, so that the kernels' calling convention can run on a CPU.

The structures mirror the start of those in `xla/ffi/api/c_api.h`.
"""

import ctypes
import math
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p

import jax
import numpy as np

_API_VERSION = (0, 3)
_METADATA_EXTENSION = 1
_STRING_ATTRIBUTE = 4
_DTYPES = {4: np.int32, 5: np.int64, 11: np.float32}


def _structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_HEADER = {"struct_size": c_size_t, "extension": c_void_p}
_Version = _structure(**_HEADER, major=c_int, minor=c_int)
_Metadata = _structure(struct_size=c_size_t, version=_Version)
_Extension = _structure(size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Buffer = _structure(**_HEADER, dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _structure(**_HEADER, size=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Text = _structure(data=c_void_p, size=c_size_t)
_Scalar = _structure(dtype=c_int, data=c_void_p)
_Attributes = _structure(
    **_HEADER, size=c_int64, types=POINTER(c_int), names=POINTER(c_void_p), items=POINTER(c_void_p)
)
_Frame = _structure(
    **_HEADER,
    api=c_void_p,
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)

# XLA holds only the addresses.
_alive = []


def handler(function):
    """Wraps `function(buffers, attributes)`, whose buffers are `(dims, flat memory)` by name."""

    @ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
    def entry(pointer):
        frame = pointer.contents
        extension = frame.extension and _Extension.from_address(frame.extension)
        if extension and extension.type == _METADATA_EXTENSION:
            version = extension.metadata.contents.version
            version.major, version.minor = _API_VERSION
            return
        attributes = _read_attributes(frame.attributes)
        names = f"{attributes['operand_names']} {attributes['result_names']}".split()
        buffers = [*_read_buffers(frame.operands), *_read_buffers(frame.results)]
        function(dict(zip(names, buffers, strict=True)), attributes)

    _alive.append(entry)
    return jax.ffi.pycapsule(entry)


def _memory(address, dtype, count):
    raw = (ctypes.c_char * (count * np.dtype(_DTYPES[dtype]).itemsize)).from_address(address)
    return np.frombuffer(raw, _DTYPES[dtype])


def _read_buffers(buffers):
    for item in buffers.items[: buffers.size]:
        dims = tuple(item.contents.dims[: item.contents.rank])
        yield dims, _memory(item.contents.data, item.contents.dtype, math.prod(dims))


def _read_attributes(attributes):
    def text(address):
        span = _Text.from_address(address)
        return ctypes.string_at(span.data, span.size).decode()

    def value(index):
        if attributes.types[index] == _STRING_ATTRIBUTE:
            return text(attributes.items[index])
        scalar = _Scalar.from_address(attributes.items[index])
        return _memory(scalar.data, scalar.dtype, 1).item()

    return {text(attributes.names[index]): value(index) for index in range(attributes.size)}
