"""An XLA FFI handler in Python, so that the kernels' calling convention can run on a CPU."""

import ctypes
import math
from ctypes import POINTER, c_int, c_size_t, c_void_p

import ffi_structures as ffi
import jax
import numpy as np

_API_VERSION = (0, 3)
_METADATA_EXTENSION = 1
_DTYPES = {code: name for name, code in ffi.DTYPES.items()}

_Metadata = ffi.structure(struct_size=c_size_t, version=ffi.Version)
_Extension = ffi.structure(size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata))

# XLA holds only the addresses.
_alive = []


def handler(function):
    """Wraps `function(buffers, attributes)`, whose buffers are `(dims, flat memory)` by name."""

    @ctypes.CFUNCTYPE(c_void_p, POINTER(ffi.Frame))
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
    for buffer in map(ffi.Buffer.from_address, buffers.items[: buffers.size]):
        dims = tuple(buffer.dims[: buffer.rank])
        yield dims, _memory(buffer.data, buffer.dtype, math.prod(dims))


def _read_attributes(attributes):
    def text(address):
        span = ffi.Text.from_address(address)
        return ctypes.string_at(span.data, span.size).decode()

    def value(index):
        if attributes.types[index] == ffi.STRING_ATTRIBUTE:
            return text(attributes.items[index])
        scalar = ffi.Scalar.from_address(attributes.items[index])
        return _memory(scalar.data, scalar.dtype, 1).item()

    return {text(attributes.names[index]): value(index) for index in range(attributes.size)}
