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

inline bool is_on_hopper() { return device_attribute(cudaDevAttrComputeCapabilityMajor) == 9; }

}  // namespace jaxops
