// Where tiles lie relative to each other, and where their rows lie in memory.
#pragma once

#include "attention/problem.h"
#include "common/vector.cuh"

namespace jaxops::attention {

__host__ __device__ constexpr SideIndex opposite(SideIndex side) { return SideIndex(1 - side); }

// Distances as one side sees them: x = the other token's index - its own. This is the x at which
// the two positions, with their offsets, are equal.
__device__ __forceinline__ int64_t centre_of(const Problem& problem, SideIndex side,
                                             int64_t group) {
  return int64_t{problem.sides[side].first_position(group)} -
         problem.sides[opposite(side)].first_position(group);
}

// Farther than any two indices are apart, with room left in an int.
__device__ __forceinline__ int within_sight(int64_t x) {
  constexpr int64_t kFarthest = 2 * kMaxLength;
  return max(-kFarthest, min(kFarthest, x));
}

// A tile that lies `ahead` tiles ahead of one's own holds these values of x.
__device__ __forceinline__ int lowest_x(int ahead) { return kTile * ahead - kTile + 1; }
__device__ __forceinline__ int highest_x(int ahead) { return kTile * ahead + kTile - 1; }

// The values of x that attend.
struct Window {
  int lowest, highest;

  __device__ static Window of(const Problem& problem, SideIndex side, int64_t group) {
    const int64_t centre = centre_of(problem, side, group);
    return {within_sight(centre - problem.sides[side].behind),
            within_sight(centre + problem.sides[side].ahead)};
  }

  __device__ bool meets(int ahead) const {
    return highest_x(ahead) >= lowest && lowest_x(ahead) <= highest;
  }
  __device__ bool covers(int ahead) const {
    return lowest_x(ahead) >= lowest && highest_x(ahead) <= highest;
  }
};

// The values of x over which a bias changes.
struct Distances {
  int centre;
  int sign;  // query position - key position = sign * (centre - x)
  int reach;

  Distances() = default;
  __device__ Distances(const Problem& problem, SideIndex side, int64_t group)
      : centre(within_sight(centre_of(problem, side, group))),
        sign(side == kQueries ? 1 : -1),
        reach(problem.reach) {}

  // Into anything that has an entry for each distance from -reach to reach.
  __device__ int index(int x) const { return reach + max(-reach, min(reach, sign * (centre - x))); }

  // Whether all of a tile is beyond that reach.
  __device__ bool is_far_before(int ahead) const { return highest_x(ahead) <= centre - reach; }
  __device__ bool is_far_after(int ahead) const { return lowest_x(ahead) >= centre + reach; }
};

// Whatever `key_tiles` holds, both ends are tiles that exist.
__device__ __forceinline__ TileRange range_of(const Problem& problem, SideIndex side, int entry,
                                              int tile) {
  const int tiles = problem.sides[opposite(side)].tiles;
  if (!problem.key_tiles) return {0, tiles - 1};
  const auto clamp = [&](int index) { return max(0, min(index, tiles - 1)); };
  const TileRange given = problem.key_tiles[entry * tiles + clamp(tile)];
  return {clamp(given.first), clamp(given.last)};
}

// A whole warp calls this.
__device__ __forceinline__ TileSummary summarise(const Side& side, int64_t entry, int tile) {
  int lowest = INT_MAX, highest = INT_MIN;
  bool has_padding = false;
#pragma unroll
  for (int row = 0; row < kTile; row += kWarpSize) {
    const int token = tile * kTile + row + threadIdx.x % kWarpSize;
    const int id = side.text_id(entry, token);
    has_padding |= id == 0 && token < side.length;
    if (id != 0) lowest = min(lowest, id), highest = max(highest, id);
  }
  lowest = __reduce_min_sync(kWholeWarp, lowest);
  highest = __reduce_max_sync(kWholeWarp, highest);
  has_padding = __any_sync(kWholeWarp, has_padding);
  const bool is_one_text = !has_padding && lowest == highest && (tile + 1) * kTile <= side.length;
  return {lowest, highest, is_one_text, has_padding};
}

// The index of the first element of a token's row in `out`, or in any array laid out like it.
__device__ __forceinline__ int64_t row_index(const Problem& problem, int length, int64_t entry,
                                             int token, int head) {
  return ((entry * length + token) * problem.heads + head) * problem.head_dim;
}

// The handler refuses a problem so large that these indices would not fit.
__device__ __forceinline__ TokenStatistics* statistics_of(const Problem& problem, const Side& side,
                                                          int entry, int head, int tile) {
  return side.statistics + ((entry * problem.heads + head) * side.tiles + tile);
}

}  // namespace jaxops::attention
