// What a block's producer warp and its consumer warpgroups share.
//
// Blocks are persistent. A work item is one head's `kGroups` neighbouring own tiles, one for each
// warpgroup. The producer picks items and the other side's tiles that they need, copies what they
// read into a pool of slots, and commits each as a `Step`. Consumers only follow: they wait for a
// step, and say when they are done with it.
//
// What is added to the scores is a `Bias`, which the pipeline calls at fixed points.
// bias/none.cuh lists them.
#pragma once

#include "attention/tiles.cuh"
#include "common/divisor.cuh"

namespace jaxops::attention {

enum Pass { kForward, kQueryGradients, kKeyGradients };

// How a kernel spends its shared memory and its registers.
struct Sizes {
  int groups;  // consumer warpgroups
  int slots;   // in the pool, of two tiles each
  int steps;   // that can be in flight at once; a power of two
  int blocks_per_multiprocessor = 1;
  bool own_in_registers = true;  // or else the own tiles keep their slots
  bool is_unprepared = false;    // if that takes other code
};

template <Sizes>
struct Choice {};

// kWidth is the head dim as it is computed, which may be with zeros on its end.
template <class Engine_, class Bias_, class T_, int kWidth_, Pass kPass_, Sizes kSizes_>
struct Config {
  using Engine = Engine_;
  using Bias = Bias_;
  using T = T_;
  static constexpr int kWidth = kWidth_, kPanels = ceil_div(kWidth, kTile);
  static constexpr Pass kPass = kPass_;
  static constexpr SideIndex kOwn = kPass == kKeyGradients ? kKeys : kQueries,
                             kOther = opposite(kOwn);
  static constexpr Sizes kSizes = kSizes_;
  static constexpr int kGroups = kSizes.groups;
  // Whether an item is a head of keys, with all the heads of queries that share it.
  static constexpr bool kSumsHeads = kOwn == kKeys && !Bias::kHasTables;
  // The backward pass keeps a companion beside each own tile: d_out for q, and v for k.
  static constexpr int kOwnArrays = kPass == kForward ? 1 : 2;
  static constexpr int kOwnSlots = ceil_div(kGroups * kOwnArrays, 2);
  // Those that outlast an item's first step. A table's gradient goes on needing q or k.
  static constexpr int kKeptOwnSlots = !kSizes.own_in_registers ? kOwnSlots
                                       : kPass != kForward && Bias::kHasTables
                                           ? ceil_div(kGroups, 2)
                                           : 0;
  static constexpr int kTableSlots =
      Bias::kHasTables && Engine::kIsHopper && !kSizes.is_unprepared ? kGroups + 1 : 0;
  // Whether the next step can arrive before this one is done, unless it needs all its tables anew.
  static constexpr bool kLooksAhead =
      Engine::kIsHopper && kSizes.slots >= kOwnSlots + kTableSlots + 3;
  // Several warpgroups take most of the registers of one more, of which one warp produces.
  static constexpr bool kMovesRegisters = Engine::kIsHopper && kGroups > 1;
  static constexpr int kProducerRegisters = kGroups > 2        ? 32
                                            : Bias::kHasTables ? 24
                                                               : 40,
                       kConsumerRegisters = kGroups == 4   ? 112
                                            : kGroups == 3 ? 160
                                                           : (504 - kProducerRegisters) / 2;
  static constexpr int kThreads =
      kGroups * kGroupThreads + (kMovesRegisters ? kGroupThreads : kWarpSize);

  using OwnTile = std::conditional_t<kSizes.own_in_registers, RegisterTile<kWidth>, SharedTile>;
  using Rows = Sums<std::min(kWidth, kTile)>[kPanels];  // a warpgroup's 64 rows of an output

  static_assert(kSizes.slots >= kOwnSlots + kTableSlots + 1,
                "the pool must hold all that an item's first step reads");
  static_assert(!Bias::kHasTables || kGroups <= kMaxGroups);
};

struct alignas(16) Item {
  int first_tile, entry;
  int head;  // of the step's queries
};

struct Items {
  int count;
  Divisor heads;   // of the own side
  Divisor in_row;  // of one entry and head
  int stacked;     // entries in each
  int tile_bits;   // if that is more than 1, the logarithm of an entry's tiles
  Divisor heads_per_key;
  // In a lopsided problem each row starts with its longest item, and so do the last rows together.
  bool runs_backwards;
  int early_rows;
  Divisor last_rows;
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
    kFar = 2,       // the bias is past its reach, or there is none
    kFarAfter = 4,  // with kFar, the Edge
    kMasked = 8,    // it must compare text ids
    // A run is a sequence of steps over neighbouring tiles. With tables, only near ones count.
    kStartsRun = 16,
    kDrops = 32,
    // With tables:
    kEndsRun = 64,
    kEndsAllRuns = 128,  // those of every warpgroup
    // Without:
    kCut = 64,  // the window leaves some of the tile out
  };
  static constexpr int kFlagBits = 8;
  // Steps with no tile: one follows each item's last tile, and one the block's last item.
  static constexpr int kEndOfItem = -1, kStop = -2;

  int tile;        // of the other side
  uint32_t flags;  // those of each warpgroup, and then with tables their union
  // Slot 0 holds the tile and its companion. Any others are the bias's.
  SlotList slots;
  SlotList own_slots;

  __device__ uint32_t flags_of(int group) const { return flags >> kFlagBits * group & 255; }
};

// A step, with what it needs to know about the other side's tokens.
template <class C>
struct StageMetadata {
  Step step;
  Item item;
  int32_t text_ids[kTile];
  TokenStatistics statistics;
  Barrier ready;  // when all that the step reads has arrived
  Barrier done;   // when every consumer has finished reading
  Window window;
  typename C::Bias::template Stage<C> bias;
};

template <class C>
struct Arguments {
  using Tensor = typename C::Engine::Tensor;
  Tensor own[C::kOwnArrays], other[2];
  Tensor outputs[C::kPass == kKeyGradients ? 2 : 1];
  Problem problem;
  Gradients gradients;
  float scale_log2, inverse_scale;
  Items items;
  // Whether blocks take items as they become free, or else in turn.
  bool shares_work;

  // Heads vary fastest: their rows are neighbours in memory, and their tables' sums are apart.
  __device__ Item item(int index) const {
    const int head = index % items.heads, turn = index / items.heads;
    int row = turn / items.in_row, along = turn % items.in_row;
    if constexpr (!C::Bias::kHasTables) {
      if (row >= items.early_rows) {
        const int late = turn - items.early_rows * items.in_row.value();
        row = items.early_rows + late % items.last_rows, along = late / items.last_rows;
      }
      if (items.runs_backwards) along = items.in_row.value() - 1 - along;
    }
    return {.first_tile = along * C::kGroups,
            .entry = row * items.stacked,
            .head = C::kSumsHeads ? head * problem.heads_per_key : head};
  }

  __device__ int head_of(const Item& item, SideIndex side) const {
    return side == kKeys && !C::Bias::kHasTables ? item.head / items.heads_per_key : item.head;
  }

  __device__ bool stacks_entries() const {
    return C::kGroups > 1 && !(C::Bias::kHasTables && C::kPass == kForward) && items.stacked > 1;
  }

  // Where an item's tile lies. One that does not exist lies past the end of an entry that does.
  __device__ Place place(const Item& item, int tile) const {
    if (!stacks_entries()) return {item.entry, tile};
    const int entry = item.entry + (tile >> items.tile_bits);
    return entry < problem.entries.size() ? Place{entry, tile & items.tile_bits}
                                          : Place{item.entry, 1 + items.tile_bits};
  }

  __device__ const Side& own_side() const { return problem.sides[C::kOwn]; }
  __device__ const Side& other_side() const { return problem.sides[C::kOther]; }
};

template <class C>
struct Shared {
  using Tile = uint16_t[C::kPanels][kPanelSize];

  // Tiles come first, since their swizzle needs addresses that are multiples of 1024.
  Tile pool[C::kSizes.slots + C::Bias::template kExtraSlots<C>][2];
  // Each warp's 16 rows of a panel, on their way out. Between times the bias may use them.
  uint16_t outgoing[C::kGroups][4][kWarpRows * kTile];
  typename C::Bias::template Shared<C> bias;
  StageMetadata<C> stages[C::kSizes.steps];
  // Steps with padding take these in turn. padding.cuh says why.
  struct {
    Barrier landed;
    uint32_t step;
  } padded_steps[C::kSizes.steps];
  Barrier cleaned;

  __device__ void init() {
    if (threadIdx.x < C::kSizes.steps) {
      stages[threadIdx.x].ready.init(C::Engine::kProducerArrivals);
      stages[threadIdx.x].done.init(C::kGroups * kGroupThreads);
      padded_steps[threadIdx.x].landed.init(C::Engine::kProducerArrivals);
      if (threadIdx.x == 0) cleaned.init(kWarpSize);
      C::Engine::publish();
    }
    __syncthreads();
  }

  // Steps are numbered from 0 in each block, and take the stages in turn.
  __device__ StageMetadata<C>& stage(uint32_t step) { return stages[step % C::kSizes.steps]; }
  __device__ auto& padded_step(uint32_t number) { return padded_steps[number % C::kSizes.steps]; }
  __device__ static int lap_parity(uint32_t step) { return step / C::kSizes.steps % 2; }
};

}  // namespace jaxops::attention
