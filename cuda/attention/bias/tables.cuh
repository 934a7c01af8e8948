// How the position tables are expanded from slots to distances, and how their sums are laid out.
#pragma once

#include "attention/tiles.cuh"

namespace jaxops::attention {

// A side's table is expanded along x, in blocks of 64. A tile that lies n tiles ahead of one's own
// touches blocks n - 1 and n.
struct TableDistances : Distances {
  int first_block;  // of the expanded table

  __device__ TableDistances(const Problem& problem, SideIndex side, int64_t group)
      : Distances(problem, side, group),
        first_block(max((centre >> 6) - problem.block_radius(),
                        1 - kMaxGroups - problem.sides[side].tiles)) {}

  __device__ int slot(const Problem& problem, int x) const {
    return min(unsigned(problem.slot_table[index(x)]), problem.slots - 1);
  }

  __device__ int edge_slot(const Problem& problem, int edge) const {
    return slot(problem, edge == kBefore ? centre - reach : centre + reach);
  }
};

// What a position term is multiplied by before it is rounded to T: float16 has too little range for
// unscaled scores.
template <class T>
__device__ __forceinline__ float band_scale(const Problem& problem) {
  return std::is_same_v<T, half> ? fminf(1, problem.scale) : 1;
}

// A far tile's term, rounded as it would be in a band: a constant term must stay constant from near
// tiles to far ones, however large it is.
template <class T>
__device__ __forceinline__ Floats<2> as_if_banded(const Problem& problem, Floats<2> terms) {
  const float shrink = band_scale<T>(problem);
  return round_all<2, T>(terms * shrink).floats() * (1 / shrink);
}

// The row of a side's table for all that lies beyond its reach at this edge.
template <class T>
__device__ __forceinline__ const T* last_row_of(const Problem& problem, SideIndex side,
                                                int64_t group, int head, int edge) {
  const int slot = TableDistances(problem, side, group).edge_slot(problem, edge);
  return problem.sides[side].table.of(group).as<T>() + row_index(problem, 0, 0, slot, head);
}

// Where the sums of one head and copy start.
__device__ __forceinline__ int64_t sums_index(const Problem& problem, const Gradients& gradients,
                                              int64_t group, int head, int copy) {
  return ((group * problem.heads + head) * gradients.copies + copy) * (problem.blocks + 1) *
         problem.block_size();
}

// A panel of sums lies in the order of each warp's accumulators, four floats a lane at a time.
__device__ __forceinline__ int accumulator_order(int row, int column) {
  const int lane = row % 8 * 4 + column % 8 / 2;
  return ((row / 16 * 8 + column / 8) * kWarpSize + lane) * 4 + row / 8 % 2 * 2 + column % 2;
}

// Within a block of a table, distances that are 8 apart are neighbours. This is its own inverse.
__host__ __device__ constexpr int paired_order(int distance) {
  return distance & ~9 | distance >> 3 & 1 | distance << 3 & 8;
}

// mma.sync reads tables from global memory, in the order in which each lane needs them.
__device__ __forceinline__ int fragment_order(int row, int column) {
  const int lane = row % 8 * 4 + column % 8 / 2, matrix = row / 8 % 2 * 2 + column / 8 % 2;
  return (((row / 16 * 4 + column / 16) * 32 + lane) * 4 + matrix) * 2 + column % 2;
}

// A block of an expanded table in global memory, in `fragment_order`.
struct GlobalTile {
  const Fragment* fragments;

  __device__ GlobalTile panel(int index) const {
    return {fragments + index * kPanelBytes / sizeof(Fragment)};
  }

  template <bool kTransposed>
  __device__ __forceinline__ Fragment operand(int down, int across) const {
    const Fragment* from = fragments + (down * 4 + across) * kWarpSize + threadIdx.x % kWarpSize;
    const uint4 words = __ldg(reinterpret_cast<const uint4*>(from));
    if constexpr (!kTransposed) return {words.x, words.y, words.z, words.w};
    Fragment f{words.x, words.z, words.y, words.w};
#pragma unroll
    for (uint32_t& quarter : f.items)
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
    return f;
  }
};

}  // namespace jaxops::attention
