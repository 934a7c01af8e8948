#include "common/modules.h"

#include <array>
#include <mutex>
#include <vector>

#include "common/driver.h"

namespace jaxops {
namespace {

std::vector<void (*)()>& anchors() {
  static std::vector<void (*)()> anchors;
  return anchors;
}

std::vector<CUfunction> all_kernels() {
  std::vector<CUfunction> kernels;
  for (auto anchor : anchors()) {
    cudaFunction_t function;
    const cudaError_t status = cudaGetFuncBySymbol(&function, reinterpret_cast<void*>(anchor));
    if (status == cudaErrorNoKernelImageForDevice) {  // Hopper's own, on another card
      clear_error(status);
      continue;
    }
    check(status);
    CUmodule module;
    unsigned count;
    check(JAXOPS_DRIVER(cuFuncGetModule)(&module, function));
    check(JAXOPS_DRIVER(cuModuleGetFunctionCount)(&count, module));
    kernels.resize(kernels.size() + count);
    check(JAXOPS_DRIVER(cuModuleEnumerateFunctions)(&*(kernels.end() - count), count, module));
  }
  return kernels;
}

}  // namespace

bool add_module(void (*kernel)()) {
  anchors().push_back(kernel);
  return true;
}

void load_kernels() {
  static std::array<std::once_flag, 256> loaded;
  int device;
  check(cudaGetDevice(&device));
  std::call_once(loaded.at(device), [] {
    for (CUfunction kernel : all_kernels()) check(JAXOPS_DRIVER(cuFuncLoad)(kernel));
  });
}

KernelCount count_kernels() {
  KernelCount count{};
  for (CUfunction kernel : all_kernels()) {
    CUfunctionLoadingState state;
    check(JAXOPS_DRIVER(cuFuncIsLoaded)(&state, kernel));
    ++count.all, count.loaded += state == CU_FUNCTION_LOADING_STATE_LOADED;
  }
  return count;
}

}  // namespace jaxops
