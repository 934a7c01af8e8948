// What a block's producer warp and its consumer warpgroups share.
//
// Blocks are persistent. A work item is one head's `kGroups` neighbouring own tiles, one for each
// warpgroup. The producer picks items and the other side's tiles that they need, and announces each
// as a `Step`. Consumers only follow.
#pragma once

#include "flash_disentangled_attention/bands.cuh"
#include "flash_disentangled_attention/ring.cuh"

namespace jaxops::flash {

enum Pass { kForward, kQueryGradients, kKeyGradients };

// How a kernel spends its shared memory.
struct Sizes {
  int groups;       // consumer warpgroups
  int other_slots;  // tiles of the other side
  int table_slots;  // pairs of blocks, one of each table
  int step_slots;
  int blocks_per_multiprocessor = 1;
};

// Three warpgroups hide each other's waits better than two, if a sequence has work for them all.
constexpr Sizes kTallForward{3, 6, 5, 4};

constexpr Sizes sizes_for(bool is_hopper, Pass pass, int panels) {
  if (is_hopper && pass == kForward) return panels == 1 ? Sizes{2, 8, 6, 4} : Sizes{2, 3, 3, 3};
  if (is_hopper) return panels == 1 ? Sizes{2, 6, 4, 4} : Sizes{1, 4, 3, 2};
  if (pass == kForward) return panels == 1 ? Sizes{1, 4, 0, 3, 2} : Sizes{1, 3, 0, 3};
  return panels == 1 ? Sizes{1, 4, 0, 3} : Sizes{1, 2, 0, 2};
}

template <class Engine_, class T_, int kPanels_, Pass kPass_,
          Sizes kSizes_ = sizes_for(Engine_::kStagesTables, kPass_, kPanels_)>
struct Config {
  using Engine = Engine_;
  using T = T_;
  static constexpr int kPanels = kPanels_;
  static constexpr Pass kPass = kPass_;
  static constexpr SideIndex kOwn = kPass == kKeyGradients ? kKeys : kQueries,
                             kOther = opposite(kOwn);
  static constexpr Sizes kSizes = kSizes_;
  static constexpr int kGroups = kSizes.groups;
  // The backward pass keeps a companion beside each own tile: d_out for q, and v for k.
  static constexpr int kOwnArrays = kPass == kForward ? 1 : 2;
  // Several warpgroups need most of the registers of one more, of which one warp produces.
  static constexpr int kConsumerRegisters = kGroups == 3 ? 152 : kPass == kForward ? 208 : 224;
  static constexpr int kProducerRegisters = kGroups == 2 && kPass == kForward ? 88 : 56;
  static constexpr int kThreads =
      kGroups * kGroupThreads + (kGroups > 1 ? kGroupThreads : kWarpSize);
};

struct alignas(16) Item {
  int first_tile, entry, head;
};

struct alignas(16) Step {
  // kEmpty stands for an item that meets no tile.
  enum Kind { kFarBefore = kBefore, kFarAfter = kAfter, kNear, kEmpty, kStop };
  // A run is a sequence of near steps over neighbouring tiles.
  enum Flag { kStartsRun = 1, kEndsRun = 2, kEndsItem = 4 };

  Kind kind;  // kNear if it is for any warpgroup
  int tile;   // of the other side
  int flags;
  // Four bits a warpgroup: its own Kind, which is kEmpty if it can skip the tile, and kMasked if it
  // must compare text ids.
  int by_group;

  static constexpr int kMasked = 4;
  __device__ Kind kind_for(int group) const { return Kind(by_group >> 4 * group & 3); }
  __device__ bool is_masked_for(int group) const { return by_group >> 4 * group & kMasked; }
};

// A step, with what it needs to know about the other side's tokens.
struct StepSlot {
  Step step;
  Item item;
  int32_t text_ids[kTile];
  TokenStatistics statistics;
  // Completes when all that the step reads has arrived, in every ring: consumers wait once a step.
  Barrier ready;
};

template <class C>
struct Arguments {
  using Source = typename C::Engine::Source;
  Source own[C::kOwnArrays], other[2];
  Problem problem;
  Gradients gradients;
  int items, items_in_row;  // the latter of one entry and head

  __device__ const Side& own_side() const { return problem.sides[C::kOwn]; }
  __device__ const Side& other_side() const { return problem.sides[C::kOther]; }

  // Block `block` of the distances that `side` sees.
  __device__ const uint16_t* table_block(SideIndex side, const Distances& distances, int64_t group,
                                         int head, int block) const {
    return static_cast<const uint16_t*>(problem.sides[side].expanded_table) +
           ((group * problem.heads + head) * problem.blocks + block - distances.first_block) *
               (C::kPanels * kPanelSize);
  }
};

template <int kPanels>
struct TileSlot {
  uint16_t panels[kPanels][kPanelSize];

  __device__ SharedTile tile() const { return {shared_address(this)}; }
};

struct Nothing {};

template <class C>
struct Shared {
  using Tile = TileSlot<C::kPanels>;
  using OwnTiles = Tile[C::kGroups][C::kOwnArrays];
  struct TablePair {
    Tile own, other;
  };
  static constexpr bool kStagesTables = C::Engine::kStagesTables;
  static constexpr int kTableSlots = std::max(1, C::kSizes.table_slots);
  using TableSlot = std::conditional_t<kStagesTables, TablePair, Nothing>;

  // Tiles come first, since their swizzle needs addresses that are multiples of 1024.
  OwnTiles own[1];
  Tile other[C::kSizes.other_slots];
  TableSlot tables[kTableSlots];
  Band own_bands[C::kGroups], other_bands[C::kGroups];
  std::conditional_t<C::kPass == kForward, Nothing, GradientBand> gradient_bands[C::kGroups];
  StepSlot steps[C::kSizes.step_slots];
  Barriers<1> own_barriers;
  Barriers<C::kSizes.other_slots> other_barriers;
  Barriers<kTableSlots> table_barriers;
  Barriers<C::kSizes.step_slots> step_barriers;
};

// One warp's places in the four rings.
template <class C>
struct Rings {
  using S = Shared<C>;
  Ring<typename S::OwnTiles, 1, true> own;
  Ring<typename S::Tile, C::kSizes.other_slots, !S::kStagesTables> other;
  Ring<typename S::TableSlot, S::kTableSlots, false> tables;
  Ring<StepSlot, C::kSizes.step_slots, true> steps;

  __device__ static void init(S& shared) {
    if (threadIdx.x == 0) {
      constexpr int kWarps = 4 * C::kGroups;
      shared.own_barriers.init(kWarps * decltype(own)::kArrivalsPerWarp);
      shared.other_barriers.init(kWarps * decltype(other)::kArrivalsPerWarp);
      shared.table_barriers.init(kWarps * decltype(tables)::kArrivalsPerWarp);
      shared.step_barriers.init(kWarps * decltype(steps)::kArrivalsPerWarp);
      for (StepSlot& slot : shared.steps) slot.ready.init(C::Engine::kProducerArrivals);
      C::Engine::publish_barriers();
    }
    __syncthreads();
  }

  __device__ explicit Rings(S& shared)
      : own(shared.own, shared.own_barriers),
        other(shared.other, shared.other_barriers),
        tables(shared.tables, shared.table_barriers),
        steps(shared.steps, shared.step_barriers) {}
};

}  // namespace jaxops::flash
