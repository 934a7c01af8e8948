#include "ffi/staging.h"

#include <memory>

namespace jaxops {
namespace {

// Moves a buffer to memory that is allocated and freed in the stream's order, so nothing waits.
class Copy {
 public:
  Copy(Buffer& buffer, cudaStream_t stream)
      : original_(buffer.data()),
        bytes_(bytes_of(buffer.size(), buffer.dtype())),
        stream_(stream),
        memory_(allocate(), Free{stream}) {
    // Results are copied in too, so that what a kernel does not write stays as it was.
    check(cudaMemcpyAsync(memory_.get(), original_, bytes_, cudaMemcpyDeviceToDevice, stream_));
    buffer.move_to(memory_.get());
  }

  void write_back() const {
    check(cudaMemcpyAsync(original_, memory_.get(), bytes_, cudaMemcpyDeviceToDevice, stream_));
  }

 private:
  struct Free {
    cudaStream_t stream;
    void operator()(void* memory) const { clear_error(cudaFreeAsync(memory, stream)); }
  };

  void* allocate() const {
    void* memory;
    check(cudaMallocAsync(&memory, bytes_, stream_));
    return memory;
  }

  void* original_;
  size_t bytes_;
  cudaStream_t stream_;
  std::unique_ptr<void, Free> memory_;
};

std::vector<Copy> align(std::span<Buffer> buffers, cudaStream_t stream) {
  std::vector<Copy> copies;
  for (Buffer& buffer : buffers) {
    if (!is_aligned(buffer.data())) copies.emplace_back(buffer, stream);
  }
  return copies;
}

}  // namespace

void run_aligned(Handler handler, const Call& call) {
  Call staged = call;
  const std::vector<Copy> operands = align(staged.operands(), call.stream());
  const std::vector<Copy> results = align(staged.results(), call.stream());
  handler(staged);
  for (const Copy& result : results) result.write_back();
}

}  // namespace jaxops
