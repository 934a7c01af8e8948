// For calls from Python, whose threads XLA has not given a GPU.
#pragma once

#include "common/driver.h"

namespace jaxops {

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

}  // namespace jaxops
