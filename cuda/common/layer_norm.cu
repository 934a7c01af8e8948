#include "common/layer_norm.cuh"

namespace jaxops::layer_norm {
namespace {

constexpr int kColumns = 16;
constexpr int kLanes = 64;  // threads that share one column's partial sums

__global__ __launch_bounds__(kColumns* kLanes) void add_partial_sums(LayerNormGradients to,
                                                                     int64_t width, int blocks) {
  __shared__ float sums[kLanes][kColumns];
  const int64_t strips = ceil_div(3 * width, kColumns), group = blockIdx.x / strips;
  const int64_t column = blockIdx.x % strips * kColumns + threadIdx.x;
  const bool is_inside = column < 3 * width;
  const float* partial = to.partial_sums + group * blocks * 3 * width + column;

  float sum = 0;
  if (is_inside) {
#pragma unroll 8
    for (int block = threadIdx.y; block < blocks; block += kLanes)
      sum += partial[block * 3 * width];
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !is_inside) return;
  for (int lane = 1; lane < kLanes; ++lane) sum += sums[lane][threadIdx.x];
  const Weight result = column < width ? to.d_gamma : column < 2 * width ? to.d_beta : to.d_bias;
  if (result) result.of(group).as<float>()[column % width] = sum;
}

}  // namespace

void finish_gradients(const LayerNorm& norm, const LayerNormGradients& to, int blocks,
                      cudaStream_t stream) {
  if (!to.d_gamma && !to.d_beta && !to.d_bias) return;
  const Grid grid{norm.rows.groups * ceil_div(3 * norm.width, kColumns), dim3(kColumns, kLanes)};
  launch(add_partial_sums, grid, stream, to, norm.width, blocks);
}

}  // namespace jaxops::layer_norm
