// Checked launches, and the step from a run-time dtype to a template argument.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <climits>
#include <type_traits>

#include "common/arrays.h"
#include "common/device.h"
#include "common/modules.h"

namespace jaxops {

using bfloat16 = __nv_bfloat16;

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = ~0u;

// Each file that launches kernels gets its own copy of these two.
static __global__ void module_anchor() {}
[[maybe_unused]] static const bool kHasModule = add_module(module_anchor);

// Grids have one dimension, since the other two stop at 65,535.
struct Grid {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT_MAX, "the arrays need ", grid.blocks, " blocks, above CUDA's limit");
  if (grid.shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.shared_bytes));
  }
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, stream>>>(arguments...);
  check(cudaGetLastError());
}

// How many blocks of `kernel` the whole GPU runs at once.
template <class Kernel>
int resident_blocks(Kernel kernel, int threads) {
  int blocks;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, 0));
  return blocks * multiprocessors();
}

template <class T>
constexpr Dtype kDtypeOf = std::is_same_v<T, half>       ? Dtype::kFloat16
                           : std::is_same_v<T, bfloat16> ? Dtype::kBfloat16
                                                         : Dtype::kFloat32;

// Calls `body.operator()<T>()` with the C++ type of a 16-bit float dtype.
template <class Body>
void with_half_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) return body.template operator()<half>();
  require(dtype == Dtype::kBfloat16, "the kernel is not built for this dtype");
  body.template operator()<bfloat16>();
}

template <class Body>
void with_float_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) return body.template operator()<float>();
  with_half_type(dtype, body);
}

}  // namespace jaxops
