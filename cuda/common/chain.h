// Kernels under programmatic dependent launch: each may start while those before it still run.
#pragma once

#include <memory>
#include <tuple>
#include <vector>

#include "common/error.h"

namespace jaxops {

class Chain {
 public:
  template <class... Parameters>
  void add(void (*kernel)(Parameters...), dim3 blocks, int threads, int shared_bytes,
           const std::type_identity_t<Parameters>&... arguments) {
    const auto values = std::make_shared<std::tuple<Parameters...>>(arguments...);
    const auto addresses = [](auto&... value) { return std::vector<void*>{&value...}; };
    links_.push_back({reinterpret_cast<void*>(kernel), blocks, dim3(threads),
                      unsigned(shared_bytes), values, std::apply(addresses, *values)});
  }

  // The first kernel waits as usual, since the one before it may be writing the operands.
  void launch(cudaStream_t stream) const;
  // Node by node, since a stream's capture would fail another thread that waits for the whole GPU.
  cudaGraphExec_t instantiate() const;

 private:
  struct Link {
    void* kernel;
    dim3 blocks, threads;
    unsigned shared_bytes;
    std::shared_ptr<void> values;
    mutable std::vector<void*> arguments;
  };
  std::vector<Link> links_;
};

}  // namespace jaxops
