// What a block's producer warp and its consumer warpgroups share.
//
// Blocks are persistent. A work item is one head's `kGroups` neighbouring own tiles, one for each
// warpgroup. The producer picks items and the other side's tiles that they need, copies what they
// read into a pool of slots, and commits each as a `Step`. Consumers only follow: they wait for a
// step, and say when they are done with it.
#pragma once

#include "attention/bias/bands.cuh"

namespace jaxops::attention {

enum Pass { kForward, kQueryGradients, kKeyGradients };

enum BandIndex { kOwnBand, kOtherBand, kSpareBand };

// How a kernel spends its shared memory.
struct Sizes {
  int groups;  // consumer warpgroups
  int slots;   // in the pool, of two tiles each
  int steps;   // that can be in flight at once; a power of two
  int blocks_per_multiprocessor = 1;
  bool is_tiny = false;
};

// Three warpgroups hide each other's waits better than two, if a sequence has work for them all.
constexpr Sizes kTallForward{3, 10, 8};

// One, for a problem that is `is_small`.
constexpr Sizes small_forward(int panels) { return {1, 5, 8, panels == 1 ? 2 : 1}; }

constexpr Sizes kTinyForward{1, 1 + kTinyKeyTiles, 4, 1, true};

constexpr Sizes sizes_for(bool is_hopper, Pass pass, int panels) {
  if (is_hopper && pass == kForward) return panels == 1 ? Sizes{2, 11, 8} : Sizes{2, 5, 8};
  if (is_hopper) return panels == 1 ? Sizes{2, 8, 8} : Sizes{1, 5, 8};
  if (pass == kForward) return panels == 1 ? Sizes{1, 3, 4, 2} : Sizes{1, 2, 4};
  return panels == 1 ? Sizes{1, 3, 4} : Sizes{1, 2, 1};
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
  static constexpr int kOwnSlots = ceil_div(kGroups * kOwnArrays, 2);
  // The forward pass reads its own tiles into registers in an item's first step. So does the
  // backward pass if there is room, but it goes on needing q or k in shared memory as well.
  static constexpr bool kOwnInRegisters = kGroups == 2;
  static constexpr int kKeptOwnSlots = kPass == kForward ? 0 : 1;
  // For a problem that `is_small`, and one that moreover `is_tiny`.
  static constexpr bool kIsSmall = Engine::kStagesTables && kPass == kForward && kGroups == 1,
                        kIsTiny = kSizes.is_tiny;
  static constexpr int kWindowSlots = Engine::kStagesTables && !kIsTiny ? kGroups + 1 : 0;
  // Whether the next step can arrive before this one is done, unless it needs a whole new window.
  static constexpr bool kLooksAhead =
      Engine::kStagesTables && kSizes.slots >= kOwnSlots + kWindowSlots + 3;
  // Several warpgroups need most of the registers of one more, of which one warp produces.
  static constexpr int kConsumerRegisters = kGroups == 3 ? 160 : 240,
                       kProducerRegisters = kGroups == 3 ? 32 : 24;
  static constexpr int kThreads =
      kGroups * kGroupThreads + (kGroups > 1 ? kGroupThreads : kWarpSize);

  static_assert(kSizes.slots >= kOwnSlots + kWindowSlots + 1,
                "the pool must hold all that an item's first step reads");
};

struct alignas(16) Item {
  int first_tile, entry, head;
};

struct Place {
  int entry, tile;
};

// A short list of the pool's slots, with the newest first.
struct SlotList {
  uint32_t nibbles = 0;

  __device__ void push(int slot) { nibbles = nibbles << 4 | slot; }
  __device__ int operator[](int index) const { return nibbles >> 4 * index & 15; }
};

struct alignas(16) Step {
  // What a warpgroup does with the step's tile. It skips one that is neither near nor far.
  enum Flag : uint32_t {
    kNear = 1,
    kFar = 2,
    kFarAfter = 4,  // with kFar, the Edge
    kMasked = 8,    // it must compare text ids
    // A run is a sequence of near steps over neighbouring tiles.
    kStartsRun = 16,
    kEndsRun = 32,
    kDrops = 64,
    kEndsWindow = 128,  // every warpgroup's run ends
  };
  static constexpr int kFlagBits = 8;
  // Steps with no tile: one follows each item's last tile, and one the block's last item.
  static constexpr int kEndOfItem = -1, kStop = -2;

  int tile;        // of the other side
  uint32_t flags;  // those of each warpgroup, and then their union
  // Slot 0 holds the tile and its companion. The next kGroups + 1 are the window, each with a
  // block of the own table and a block of the other.
  SlotList slots;
  SlotList own_slots;

  __device__ uint32_t flags_of(int group) const { return flags >> kFlagBits * group & 255; }
};

// A step, with what it needs to know about the other side's tokens.
struct StageMetadata {
  Step step;
  Item item;
  int32_t text_ids[kTile];
  TokenStatistics statistics;
  Barrier ready;  // when all that the step reads has arrived
  Barrier done;   // when every consumer has finished reading
};

template <class C>
struct Arguments {
  using Tensor = typename C::Engine::Tensor;
  Tensor own[C::kOwnArrays], other[2];
  Tensor outputs[C::kPass == kKeyGradients ? 2 : 1];
  Problem problem;
  Gradients gradients;
  float scale_log2;
  int items, items_in_row;  // the latter of one entry and head
  // If each side has a single tile, a backward item is that of kGroups entries, as if they were one
  // sequence whose tiles meet only themselves.
  bool stacks_entries;

  // Heads vary fastest: their rows are neighbours in memory, and their tables' sums are apart.
  __device__ Item item(int index) const {
    return {.first_tile = index / problem.heads % items_in_row * C::kGroups,
            .entry = index / problem.heads / items_in_row * (stacks_entries ? C::kGroups : 1),
            .head = index % problem.heads};
  }

  // Where an item's tile lies. One that does not exist lies past the end of an entry that does.
  __device__ Place place(const Item& item, int tile) const {
    if (C::kPass == kForward || !stacks_entries) return {item.entry, tile};
    return item.entry + tile < problem.entries.size() ? Place{item.entry + tile, 0}
                                                      : Place{item.entry, 1};
  }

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

template <class C>
struct Shared {
  using Tile = uint16_t[C::kPanels][kPanelSize];
  struct Nothing {};

  // Tiles come first, since their swizzle needs addresses that are multiples of 1024. A tiny
  // problem keeps all the blocks of its tables behind the slots.
  Tile pool[C::kSizes.slots + C::kIsTiny * (kTinyKeyTiles + 1)][2];
  // The backward pass sends its sums out of the other side's band, and a spare one.
  Band bands[C::kPass != kForward && C::Engine::kStagesTables ? 3 : 2][C::kGroups];
  std::conditional_t<C::kPass == kForward, Nothing, GradientBand::Cells> gradient_bands[C::kGroups];
  StageMetadata stages[C::kSizes.steps];

  __device__ void init() {
    if (threadIdx.x < C::kSizes.steps) {
      stages[threadIdx.x].ready.init(C::Engine::kProducerArrivals + C::kIsTiny * kWarpSize);
      stages[threadIdx.x].done.init(C::kGroups * kGroupThreads);
      C::Engine::publish();
    }
    __syncthreads();
  }

  // Steps are numbered from 0 in each block, and take the stages in turn.
  __device__ StageMetadata& stage(uint32_t step) { return stages[step % C::kSizes.steps]; }
  __device__ static int lap_parity(uint32_t step) { return step / C::kSizes.steps % 2; }
};

}  // namespace jaxops::attention
