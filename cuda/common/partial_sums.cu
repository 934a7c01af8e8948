#include "common/partial_sums.h"

#include <algorithm>

#include "common/vector.cuh"

namespace jaxops {
namespace {

constexpr int kColumns = kWarpSize / 2;
constexpr int kLanes = 64;  // threads that share one column's partial sums
constexpr int kInFlight = 8;

__global__ __launch_bounds__(kColumns* kLanes,
                             2) void add_rows(const float* partial_sums, int rows, int64_t width,
                                              const __grid_constant__ SumResults results) {
  __shared__ float of_warp[kLanes / 2][kColumns];
  const unsigned strips = ceil_div(width, kColumns), vector = blockIdx.x / strips % results.count;
  const int64_t group = blockIdx.x / strips / results.count, pitch = results.count * width;
  const int64_t column = int64_t{blockIdx.x % strips} * kColumns + threadIdx.x;
  if (!results.vectors[vector]) return;
  const float* partial = partial_sums + group * rows * pitch + vector * width + column;

  float sum = 0;
  if (column < width) {
    for (int first = threadIdx.y; first < rows; first += kInFlight * kLanes) {
      sum += total(generate<kInFlight>([&](int n) {
        const int row = first + n * kLanes;
        return row < rows ? partial[row * pitch] : 0;
      }));
    }
  }
  sum += __shfl_xor_sync(kWholeWarp, sum, kColumns);
  if (threadIdx.y % 2 == 0) of_warp[threadIdx.y / 2][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
#pragma unroll
  for (int warp = 1; warp < kLanes / 2; ++warp) sum += of_warp[warp][threadIdx.x];
  store(results.vectors[vector].of(group), column, Floats<1>{sum});
}

}  // namespace

void add_partial_sums(const float* partial_sums, int64_t groups, int rows, int64_t width,
                      const SumResults& results, cudaStream_t stream) {
  if (std::ranges::none_of(results.vectors, [](Weight vector) { return bool(vector); })) return;
  const Grid grid{groups * results.count * ceil_div(width, kColumns), dim3(kColumns, kLanes)};
  launch(add_rows, grid, stream, partial_sums, rows, width, results);
}

}  // namespace jaxops
