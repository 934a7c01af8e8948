// A way to a GPU and back for small arrays, on which the calling thread waits for no other.
#pragma once

#include <cuda_runtime_api.h>

namespace jaxops {

struct PinnedBuffer {
  void* memory;  // in the host's memory, where kernels can read it
  cudaStream_t stream;
};

// It is never closed, since freeing pinned memory would wait for all of the GPU's work.
PinnedBuffer open_pinned_buffer(int device, size_t bytes);

// Copies to the host's memory after what is queued on `stream`, and returns when that is done.
void fetch(void* to, const void* from, size_t bytes, int device, cudaStream_t stream);

}  // namespace jaxops
