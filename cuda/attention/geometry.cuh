// Where tiles lie relative to each other and to the position tables, and how scratch is laid out.
#pragma once

#include "attention/problem.h"
#include "common/vector.cuh"

namespace jaxops::attention {

__host__ __device__ constexpr SideIndex opposite(SideIndex side) { return SideIndex(1 - side); }

// Distances as one side sees them: x = the other token's index - its own. A side's table is
// expanded along x, in blocks of 64. A tile that lies n tiles ahead of one's own touches blocks n -
// 1 and n.
struct Distances {
  int centre;  // the x at which the two positions, with their offsets, are equal
  int sign;    // query position - key position = sign * (centre - x)
  int reach;
  int first_block;  // of the expanded table

  __device__ Distances(const Problem& problem, SideIndex side, int64_t group)
      : sign(side == kQueries ? 1 : -1), reach(problem.reach) {
    const auto offset = [&](SideIndex of) { return problem.sides[of].first_position(group); };
    constexpr int64_t kOutOfReach = 1 << 29;
    centre = max(-kOutOfReach, min(kOutOfReach, int64_t{offset(side)} - offset(opposite(side))));
    first_block =
        max((centre >> 6) - problem.block_radius(), 1 - kMaxGroups - problem.sides[side].tiles);
  }

  __device__ int slot(const Problem& problem, int x) const {
    const int distance = max(-reach, min(reach, sign * (centre - x)));
    return min(unsigned(problem.slot_table[reach + distance]), problem.slots - 1);
  }

  __device__ int edge_slot(const Problem& problem, int edge) const {
    return slot(problem, edge == kBefore ? centre - reach : centre + reach);
  }

  // Whether all of a tile that lies `ahead` tiles ahead is beyond the tables' reach.
  __device__ bool is_far_before(int ahead) const {
    return kTile * ahead + kTile - 1 <= centre - reach;
  }
  __device__ bool is_far_after(int ahead) const {
    return kTile * ahead - kTile + 1 >= centre + reach;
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

// The index of the first element of a token's row in q, k, v or their like.
__device__ __forceinline__ int64_t row_index(const Problem& problem, int length, int64_t entry,
                                             int token, int head) {
  return ((entry * length + token) * problem.heads + head) * problem.head_dim;
}

// The row of a side's table for all that lies beyond its reach at this edge.
template <class T>
__device__ __forceinline__ const T* last_row_of(const Problem& problem, SideIndex side,
                                                int64_t group, int head, int edge) {
  const int slot = Distances(problem, side, group).edge_slot(problem, edge);
  return problem.sides[side].table.of(group).as<T>() + row_index(problem, 0, 0, slot, head);
}

// `prepare` refuses a problem so large that these indices would not fit.
__device__ __forceinline__ TokenStatistics* statistics_of(const Problem& problem, const Side& side,
                                                          int entry, int head, int tile) {
  return side.statistics + ((entry * problem.heads + head) * side.tiles + tile);
}

__device__ __forceinline__ int32_t* text_ids_of(const Side& side, int entry, int tile) {
  return side.text_ids + int64_t{entry * side.tiles + tile} * kTile;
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

}  // namespace jaxops::attention
