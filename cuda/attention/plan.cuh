// Which of the other side's tiles an item needs, and what each warpgroup must do with them.
#pragma once

#include "attention/pipeline.cuh"

namespace jaxops::attention {

// It has no branch, so that the loads of several can be in flight together.
template <class C>
__device__ __forceinline__ TileSummary summary_of(const Arguments<C>& args, const Item& item,
                                                  const Side& side, int index) {
  const auto [entry, tile] = args.place(item, index);
  const bool exists = tile < side.tiles;
  // Until it is known better, a masked tile may hold any texts.
  TileSummary summary{.lowest = exists && side.mask ? INT_MIN : 1,
                      .highest = exists && side.mask ? INT_MAX : exists,
                      .is_one_text = !side.mask && (tile + 1) * kTile <= side.length};
  asm("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0,%1,%2,%3}, [%4];}"
      : "+r"(summary.lowest), "+r"(summary.highest), "+r"(summary.is_one_text),
        "+r"(summary.has_padding)
      : "l"(side.summaries + (entry * side.tiles + tile)),
        "r"(int(exists && side.mask && side.summaries)));
  return summary;
}

// That of the other side's tile. A warp asks for neighbouring ones.
template <class C>
__device__ __forceinline__ TileSummary other_summary(const Arguments<C>& args, const Item& item,
                                                     int tile) {
  const Side& side = args.other_side();
  TileSummary summary = summary_of(args, item, side, tile);
  constexpr bool kMayBeUnprepared = C::Bias::kHasTables ? C::kSizes.is_unprepared : C::kGroups == 1;
  if constexpr (C::kPass == kForward && kMayBeUnprepared) {
    if (!side.mask || side.summaries) return summary;
#pragma unroll
    for (int each = 0; each < kFewKeyTiles; ++each) {
      const TileSummary found = summarise(side, item.entry, each);
      if (each == tile) summary = found;
    }
  }
  return summary;
}

// The `Step::flags` of 32 neighbouring tiles, one a lane. Runs end with them.
template <class C>
__device__ __forceinline__ uint32_t plan(const Arguments<C>& args, const Item& item, int tile,
                                         const TileSummary& other, const Distances& distances,
                                         const Window& window) {
  using Bias = typename C::Bias;
  const int lane = threadIdx.x % kWarpSize;
  uint32_t flags = 0;
#pragma unroll
  for (int group = 0; group < C::kGroups; ++group) {
    const TileSummary own = summary_of(args, item, args.own_side(), item.first_tile + group);
    const int ahead = tile - item.first_tile - group;
    uint32_t of_group = !Bias::kHasReach || distances.is_far_before(ahead) ? Step::kFar
                        : distances.is_far_after(ahead) ? Step::kFar | Step::kFarAfter
                                                        : Step::kNear;
    if (!own.is_one_text || !other.is_one_text) of_group |= Step::kMasked;
    if (args.problem.seeds) of_group |= Step::kDrops;
    if (!Bias::kHasTables && !window.covers(ahead)) of_group |= Step::kCut;
    const bool shares_ids = max(own.lowest, other.lowest) <= min(own.highest, other.highest);
    const bool is_in_window = Bias::kHasTables || window.meets(ahead);
    const bool is_of_entry = !args.stacks_entries() || (tile ^ group) >> args.items.tile_bits == 0;
    if (!shares_ids || !is_in_window || !is_of_entry) of_group = 0;
    flags |= of_group << Step::kFlagBits * group;
    if constexpr (Bias::kHasTables) flags |= of_group << Step::kFlagBits * C::kGroups;
  }
  constexpr uint32_t kForAll = 0x01010101;
  const uint32_t runs = (Bias::kHasTables ? flags : flags | flags / Step::kFar) & kForAll;
  const uint32_t before = __shfl_up_sync(kWholeWarp, runs, 1) * (lane > 0);
  flags |= (runs & ~before) * Step::kStartsRun;
  if constexpr (Bias::kHasTables) {
    const uint32_t after = __shfl_down_sync(kWholeWarp, runs, 1) * (lane < kWarpSize - 1);
    const uint32_t ends = runs & ~after;
    flags |= ends * Step::kEndsRun |
             (ends >> Step::kFlagBits * C::kGroups) * Step::kEndsAllRuns * kForAll;
  }
  return flags;
}

// What any warpgroup does in a step.
template <class C>
__device__ __forceinline__ uint32_t union_of(const Step& step) {
  if constexpr (C::Bias::kHasTables) return step.flags_of(C::kGroups);
  const uint32_t halved = step.flags | step.flags >> 2 * Step::kFlagBits;
  return (halved | halved >> Step::kFlagBits) & 255;
}

}  // namespace jaxops::attention
