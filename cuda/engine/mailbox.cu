#include <algorithm>
#include <chrono>
#include <cstring>

#include "common/launch.cuh"
#include "engine/mailbox.h"

namespace jaxops {
namespace {

// A thread that has watched for this long had better sleep.
constexpr std::chrono::milliseconds kPatience{3};

__global__ void write_parts(const char* from, int bytes, Mailbox* mailbox) {
  const int at = blockIdx.x * Mailbox::kPartBytes + threadIdx.x * sizeof(uint4);
  char* const to = mailbox->contents;
  if (at + int(sizeof(uint4)) <= bytes) {
    *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(from + at);
  } else {
    for (int i = at; i < bytes; ++i) to[i] = from[i];
  }
  __syncthreads();
  if (threadIdx.x == 0)
    asm volatile("st.release.sys.b32 [%0], 1;" ::"l"(mailbox->flags + blockIdx.x) : "memory");
}

}  // namespace

void Mailbox::send(const void* from, int bytes, cudaStream_t stream) {
  launch(write_parts, {kParts, kPartBytes / sizeof(uint4)}, stream, static_cast<const char*>(from),
         bytes, this);
}

bool Mailbox::receive(void* to, int bytes) const {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (int part = 0; part < kParts; ++part) {
    while (!__atomic_load_n(flags + part, __ATOMIC_ACQUIRE)) {
      if (std::chrono::steady_clock::now() > deadline) return false;
    }
    if (const int at = part * kPartBytes; at < bytes)
      std::memcpy(static_cast<char*>(to) + at, contents + at, std::min(kPartBytes, bytes - at));
  }
  return true;
}

}  // namespace jaxops
