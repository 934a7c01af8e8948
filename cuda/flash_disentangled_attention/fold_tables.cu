// Adds the tables' gradients up from distances to slots, in a fixed order.
#include "flash_disentangled_attention/geometry.cuh"

namespace jaxops::flash {
namespace {

constexpr int kLanes = 4;  // threads that share one element's distances

// A block gives one row of one head of one table.
__global__ void fold(const __grid_constant__ Problem problem,
                     const __grid_constant__ Gradients gradients) {
  __shared__ float shares[kLanes][2 * kTile];
  const SideIndex side = SideIndex(blockIdx.x % 2);
  const SideGradients& to = gradients.sides[side];
  if (!to.d_table) return;
  const int head = blockIdx.x / 2 % problem.heads,
            slot = blockIdx.x / 2 / problem.heads % problem.slots;
  const int group = blockIdx.x / 2 / problem.heads / problem.slots;
  const int channel = threadIdx.x, panel_start = channel / kTile * kPanelSize;

  const Distances distances(problem, side, group);
  const int nearest = gradients.starts[slot], end = gradients.starts[slot + 1];
  const int origin = distances.centre - distances.first_block * kTile;
  const int first_row = max(0, origin + (side == kQueries ? 1 - end : nearest));
  const int end_row = min(problem.blocks * kTile, origin + (side == kQueries ? 1 - nearest : end));

  float sum = 0;
  for (int copy = 0; copy < gradients.copies; ++copy) {
    const float* sums = to.sums + sums_index(problem, gradients, group, head, copy) + panel_start;
#pragma unroll 8
    for (int row = first_row + threadIdx.y; row < end_row; row += kLanes) {
      sum += sums[row / kTile * problem.block_size() +
                  accumulator_order(row % kTile, channel % kTile)];
    }
    // Far tiles leave one row for each edge and each of a warpgroup's four warps.
    const float* far = sums + problem.blocks * problem.block_size() + channel % kTile;
    for (int edge : {kBefore, kAfter}) {
      if (slot == distances.edge_slot(problem, edge)) sum += far[(edge * 4 + threadIdx.y) * kTile];
    }
  }
  shares[threadIdx.y][channel] = sum;
  __syncthreads();
  if (threadIdx.y > 0) return;
  for (int lane = 1; lane < kLanes; ++lane) sum += shares[lane][channel];
  to.d_table.of(group).as<float>()[row_index(problem, 0, 0, slot, head) + channel] =
      sum * problem.scale;
}

}  // namespace

void fold_tables(const Problem& problem, const Gradients& gradients, cudaStream_t stream) {
  if (!gradients.sides[kQueries].d_table && !gradients.sides[kKeys].d_table) return;
  const int64_t rows = problem.entries.groups * problem.slots * problem.heads * 2;
  launch(fold, {rows, dim3(problem.head_dim, kLanes)}, stream, problem, gradients);
}

}  // namespace jaxops::flash
