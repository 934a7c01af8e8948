#include "common/pinned_buffer.h"

#include "common/driver.h"

namespace jaxops {
namespace {

// Puts the thread's context back afterwards, since XLA and PyTorch rely on what they last set.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    static const auto get_context = JAXOPS_DRIVER(cuCtxGetCurrent);
    static const auto set_context = JAXOPS_DRIVER(cuCtxSetCurrent);
    set_context_ = set_context;
    check(get_context(&previous_));
    check(cudaSetDevice(device));
  }
  ~OnDevice() { set_context_(previous_); }

 private:
  decltype(&cuCtxSetCurrent) set_context_;
  CUcontext previous_;
};

}  // namespace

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
