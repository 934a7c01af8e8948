// Handlers and launchers report failure by throwing. ffi/registry.cc turns that into ffi::Error.
#pragma once

#include <cuda_runtime_api.h>

#include <sstream>
#include <stdexcept>

namespace jaxops {

template <class... Words>
[[noreturn]] void refuse(const Words&... words) {
  std::ostringstream message;
  (message << ... << words);
  throw std::invalid_argument(message.str());
}

template <class... Words>
void require(bool condition, const Words&... words) {
  if (!condition) refuse(words...);
}

// The runtime keeps a failure until it is read, and would blame the thread's next launch for it.
inline void clear_error(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
}

inline void check(cudaError_t status) {
  clear_error(status);
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace jaxops
