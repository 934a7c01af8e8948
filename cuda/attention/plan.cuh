// Which of the other side's tiles an item needs, and what each warpgroup must do with them.
#pragma once

#include "attention/pipeline.cuh"

namespace jaxops::attention {

// The `Step::flags` of 32 neighbouring tiles, one a lane. Runs end with them.
template <class C>
__device__ __forceinline__ uint32_t plan(const Arguments<C>& args, const Item& item, int tile,
                                         const Distances& distances) {
  const Problem& problem = args.problem;
  const int lane = threadIdx.x % kWarpSize;
  const auto summary = [&](const Side& side, int index) {
    constexpr TileSummary kNoText{.lowest = 1, .highest = 0};
    const auto [entry, tile] = args.place(item, index);
    if (tile >= side.tiles) return kNoText;
    if (C::kIsTiny) return TileSummary{1, 1, !side.mask && (tile + 1) * kTile <= side.length};
    return side.summaries[entry * side.tiles + tile];
  };
  const TileSummary other = summary(args.other_side(), tile);
  uint32_t flags = 0;
#pragma unroll
  for (int group = 0; group < C::kGroups; ++group) {
    const TileSummary own = summary(args.own_side(), item.first_tile + group);
    const int ahead = tile - item.first_tile - group;
    uint32_t of_group = !problem.has_tables() || distances.is_far_before(ahead) ? Step::kFar
                        : distances.is_far_after(ahead) ? Step::kFar | Step::kFarAfter
                                                        : Step::kNear;
    if (!own.is_one_text || !other.is_one_text) of_group |= Step::kMasked;
    if (problem.seeds) of_group |= Step::kDrops;
    const bool shares_ids = max(own.lowest, other.lowest) <= min(own.highest, other.highest);
    if (!shares_ids || (args.stacks_entries && ahead != 0)) of_group = 0;
    flags |= of_group << Step::kFlagBits * group | of_group << Step::kFlagBits * C::kGroups;
  }
  constexpr uint32_t kForAll = 0x01010101;
  const uint32_t near = flags & Step::kNear * kForAll;
  const uint32_t before = __shfl_up_sync(kWholeWarp, near, 1) * (lane > 0);
  const uint32_t after = __shfl_down_sync(kWholeWarp, near, 1) * (lane < kWarpSize - 1);
  const uint32_t starts = near & ~before, ends = near & ~after;
  return flags | starts * Step::kStartsRun | ends * Step::kEndsRun |
         (ends >> Step::kFlagBits * C::kGroups) * Step::kEndsWindow * kForAll;
}

}  // namespace jaxops::attention
