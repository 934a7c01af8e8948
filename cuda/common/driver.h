// The driver's functions, without linking to its library, which a machine with no GPU lacks.
#pragma once

#include <cuda.h>

#include "common/error.h"

namespace jaxops {

template <class Function>
Function* driver_function(const char* name) {
  constexpr int kVersion = 12040;
  void* function;
  check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault));
  require(function != nullptr, "the driver has no ", name);
  return reinterpret_cast<Function*>(function);
}

#define JAXOPS_DRIVER(name) ::jaxops::driver_function<decltype(name)>(#name)

inline void check(CUresult status) {
  if (status != CUDA_SUCCESS) throw std::runtime_error("driver error " + std::to_string(status));
}

}  // namespace jaxops
