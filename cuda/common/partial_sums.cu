#include "common/partial_sums.h"

#include <algorithm>

#include "common/launch.cuh"

namespace jaxops {
namespace {

constexpr int kColumns = 16;
constexpr int kLanes = 64;  // threads that share one column's partial sums

__global__ __launch_bounds__(kColumns* kLanes) void add_rows(
    const float* partial_sums, int rows, int64_t width,
    const __grid_constant__ SumResults results) {
  __shared__ float sums[kLanes][kColumns];
  const unsigned strips = ceil_div(width, kColumns), vector = blockIdx.x / strips % results.count;
  const int64_t group = blockIdx.x / strips / results.count, pitch = results.count * width;
  const int64_t column = int64_t{blockIdx.x % strips} * kColumns + threadIdx.x;
  if (!results.vectors[vector]) return;
  const float* partial = partial_sums + group * rows * pitch + vector * width + column;

  float sum = 0;
  if (column < width) {
#pragma unroll 8
    for (int row = threadIdx.y; row < rows; row += kLanes) sum += partial[row * pitch];
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
  for (int lane = 1; lane < kLanes; ++lane) sum += sums[lane][threadIdx.x];
  results.vectors[vector].of(group).as<float>()[column] = sum;
}

}  // namespace

void add_partial_sums(const float* partial_sums, int64_t groups, int rows, int64_t width,
                      const SumResults& results, cudaStream_t stream) {
  if (std::ranges::none_of(results.vectors, [](Weight vector) { return bool(vector); })) return;
  const Grid grid{groups * results.count * ceil_div(width, kColumns), dim3(kColumns, kLanes)};
  launch(add_rows, grid, stream, partial_sums, rows, width, results);
}

}  // namespace jaxops
