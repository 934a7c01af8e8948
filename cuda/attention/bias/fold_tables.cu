// Adds the tables' gradients up from distances to slots, in a fixed order.
#include <utility>

#include "attention/bias/tables.cuh"

namespace jaxops::attention {
namespace {

constexpr int kWarps = 4;

// A warp gives one panel of one head's row of one table, two channels a lane.
__global__ __launch_bounds__(kWarps* kWarpSize,
                             8) void fold(const __grid_constant__ Problem problem,
                                          const __grid_constant__ Gradients gradients) {
  const int slot = blockIdx.x % ceil_div(problem.slots, kWarps) * kWarps + threadIdx.y;
  unsigned rest = blockIdx.x / ceil_div(problem.slots, kWarps);
  const auto take = [&](unsigned count) { return std::exchange(rest, rest / count) % count; };
  const SideIndex side = SideIndex(take(2));
  const int panel = take(problem.panels()), head = take(problem.heads), group = rest;
  const int column = 2 * threadIdx.x, channel = panel * kTile + column;
  const SideGradients& to = gradients.sides[side];
  if (!to.d_table || slot >= problem.slots || channel >= problem.head_dim) return;

  const int nearest = gradients.starts[slot], end = gradients.starts[slot + 1];
  const TableDistances distances(problem, side, group);
  const int origin = distances.centre - distances.first_block * kTile;
  const int first_row = max(0, origin + (side == kQueries ? 1 - end : nearest));
  const int end_row = min(problem.blocks * kTile, origin + (side == kQueries ? 1 - nearest : end));

  Floats<2> sum{};
  for (int copy = 0; copy < gradients.copies; ++copy) {
    const float* sums =
        to.sums + sums_index(problem, gradients, group, head, copy) + panel * kPanelSize;
    // The two outermost slots have hundreds of rows.
    constexpr int kInFlight = 16;
    for (int first = first_row; first < end_row; first += kInFlight) {
      Raw<float, 2> terms[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const unsigned row = first + n;
        const int at = row / kTile * problem.block_size() +
                       accumulator_order(paired_order(row % kTile), column);
        terms[n] = fetch_if<2>(row < end_row, sums + at);
      }
#pragma unroll
      for (const auto& term : terms) sum = sum + term.floats();
    }
    // Far tiles leave one row for each edge and each of a warpgroup's four warps.
    const float* far = sums + problem.blocks * problem.block_size() + column;
    for (int edge : {kBefore, kAfter}) {
      const int distance = (edge == kBefore ? 1 : -1) * distances.sign * problem.reach;
      if (distance < nearest || distance >= end) continue;
#pragma unroll
      for (int warp = 0; warp < 4; ++warp)
        sum = sum + fetch<2>(far + (edge * 4 + warp) * kTile).floats();
    }
  }
  store(to.d_table.of(group), row_index(problem, 0, 0, slot, head) + channel, sum * problem.scale);
}

}  // namespace

void fold_tables(const Problem& problem, const Gradients& gradients, cudaStream_t stream) {
  if (!gradients.sides[kQueries].d_table && !gradients.sides[kKeys].d_table) return;
  const int64_t blocks = problem.entries.groups * problem.heads * problem.panels() * 2 *
                         ceil_div(problem.slots, kWarps);
  launch(fold, {blocks, dim3(kWarpSize, kWarps)}, stream, problem, gradients);
}

}  // namespace jaxops::attention
