"""Memory, a stream and graphs on the first GPU, straight from the driver."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import numpy as np

_NON_BLOCKING = 1
_CAPTURE_THIS_THREAD = 1


@functools.cache
def _library():
    return ctypes.CDLL("libcuda.so.1")


def _call(function, *arguments):
    if status := getattr(_library(), function)(*arguments):
        name = c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"{function} failed with {name.value}")


def _create(function, *arguments):
    handle = c_void_p()
    _call(function, byref(handle), *arguments)
    return handle


@functools.cache
def _context():
    device = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), 0)
    return _create("cuDevicePrimaryCtxRetain", device)


class Stream(contextlib.ExitStack):
    """A stream of this thread's own. Leaving it frees what it allocated."""

    def __enter__(self):
        _call("cuCtxPushCurrent_v2", _context())
        self.callback(_create, "cuCtxPopCurrent_v2")
        self._stream = _create("cuStreamCreate", _NON_BLOCKING)
        self.callback(_call, "cuStreamDestroy_v2", self._stream)
        return self

    @property
    def handle(self):
        return self._stream.value

    def allocate(self, size):
        """Memory that is not from a pool, so that compute-sanitizer knows where it ends."""
        memory = _create("cuMemAlloc_v2", c_size_t(size))
        self.callback(_call, "cuMemFree_v2", memory)
        return memory.value

    def write(self, address, array):
        data = array.tobytes()
        _call("cuMemcpyHtoDAsync_v2", c_void_p(address), data, c_size_t(len(data)), self._stream)
        self.wait()

    def fill(self, address, size, byte):
        _call("cuMemsetD8Async", c_void_p(address), byte, c_size_t(size), self._stream)

    def read(self, address, size):
        data = np.empty(size, np.uint8)
        host = c_void_p(data.ctypes.data)
        _call("cuMemcpyDtoHAsync_v2", host, c_void_p(address), c_size_t(size), self._stream)
        self.wait()
        return data

    def wait(self):
        _call("cuStreamSynchronize", self._stream)

    def capture(self, enqueue):
        """A function that replays, as a CUDA graph, the work that `enqueue()` gives this stream."""
        graph = c_void_p()
        _call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_THIS_THREAD)
        try:
            enqueue()
        finally:
            _call("cuStreamEndCapture", self._stream, byref(graph))
        self.callback(_call, "cuGraphDestroy", graph)
        runnable = _create("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        self.callback(_call, "cuGraphExecDestroy", runnable)
        return functools.partial(_call, "cuGraphLaunch", runnable, self._stream)
