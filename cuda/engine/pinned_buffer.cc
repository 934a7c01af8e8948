#include "engine/pinned_buffer.h"

#include "engine/on_device.h"

namespace jaxops {

PinnedBuffer open_pinned_buffer(int device, size_t bytes) {
  const OnDevice scope(device);
  PinnedBuffer buffer;
  check(cudaHostAlloc(&buffer.memory, bytes, cudaHostAllocMapped));
  check(cudaStreamCreateWithFlags(&buffer.stream, cudaStreamNonBlocking));
  return buffer;
}

void fetch(void* to, const void* from, size_t bytes, int device, cudaStream_t stream) {
  const OnDevice scope(device);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
}

}  // namespace jaxops
