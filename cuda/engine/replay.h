// A chain of kernels as a CUDA graph, which starts far sooner than a program of JAX's does.
#pragma once

#include <functional>

#include "common/chain.h"

namespace jaxops {

// Each GPU has one stream for its replays, apart from XLA's.
class Replay {
 public:
  Replay(int device, const std::function<Chain()>& make_chain);
  Replay(const Replay&) = delete;
  // Waits for it to end, so that its buffers may then be freed.
  ~Replay();

  void launch() const;

 private:
  int device_;
  cudaStream_t stream_;
  cudaGraphExec_t graph_;
};

// Makes `stream` wait for the replays that have been launched on the current GPU.
void await_replays(cudaStream_t stream);

}  // namespace jaxops
