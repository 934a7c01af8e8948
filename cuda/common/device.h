// What the current GPU is.
#pragma once

#include "common/error.h"

namespace jaxops {

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// In bytes. A build for tests can act as a card with less.
inline int shared_memory_per_multiprocessor() {
#ifdef JAXOPS_SHARED_KB
  return JAXOPS_SHARED_KB * 1024;
#else
  return device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
#endif
}

inline bool is_on_hopper() { return device_attribute(cudaDevAttrComputeCapabilityMajor) == 9; }

}  // namespace jaxops
