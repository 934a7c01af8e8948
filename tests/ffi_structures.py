"""The start of each structure in XLA's `xla/ffi/api/c_api.h` that a handler is called with."""

import ctypes
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p

DTYPES = {"bool": 1, "int8": 2, "int32": 4, "int64": 5, "uint8": 6, "uint32": 8}
DTYPES |= {"float16": 10, "float32": 11, "float64": 12, "bfloat16": 16, "float8_e4m3fn": 20}
SCALAR_ATTRIBUTE, STRING_ATTRIBUTE = 3, 4


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


HEADER = {"struct_size": c_size_t, "extension": c_void_p}
Version = structure(**HEADER, major=c_int, minor=c_int)
Buffer = structure(**HEADER, dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
Buffers = structure(**HEADER, size=c_int64, types=POINTER(c_int), items=POINTER(c_void_p))
Text = structure(data=c_void_p, size=c_size_t)
Scalar = structure(dtype=c_int, data=c_void_p)
Attributes = structure(
    **HEADER, size=c_int64, types=POINTER(c_int), names=POINTER(c_void_p), items=POINTER(c_void_p)
)
Frame = structure(
    **HEADER,
    api=c_void_p,
    context=c_void_p,
    stage=c_int,
    operands=Buffers,
    results=Buffers,
    attributes=Attributes,
)
