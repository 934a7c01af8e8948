// Pinned memory to which a program's last kernel writes a small result, and which the host watches.
// That is sooner done than a copy that the host starts, and waits for, through the driver.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jaxops {

struct Mailbox {
  static constexpr int kParts = 32, kPartBytes = 8192;

  // Whether each part has arrived.
  int32_t flags[kParts];
  alignas(16) char contents[kParts * kPartBytes];

  // Queues the writing of `bytes`, from aligned memory on the GPU.
  void send(const void* from, int bytes, cudaStream_t stream);
  // Watches for all that was sent, and copies out its start. False if that takes too long.
  bool receive(void* to, int bytes) const;
};

}  // namespace jaxops
