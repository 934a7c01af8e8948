// The warp that schedules a block's work and copies what it needs into shared memory.
#pragma once

#include "attention/plan.cuh"

namespace jaxops::attention {

template <class C>
class Producer {
  using Engine = typename C::Engine;
  using Tile = typename Shared<C>::Tile;
  static constexpr int kSteps = C::kSizes.steps;

 public:
  __device__ Producer(const Arguments<C>& arguments, Shared<C>& shared)
      : args_(arguments), problem_(arguments.problem), shared_(shared) {}

  __device__ __forceinline__ void run() {
    for (int index = blockIdx.x; index < args_.items; index = next_item(index)) {
      item_ = args_.item(index);
      feed_item();
    }
    begin_step();
    commit({.tile = Step::kStop});
    // A warp's cp.async operations must not outlive it.
    if (!Engine::kStagesTables) await_chunks();
  }

 private:
  // Block 0 of each expanded table, which need not exist.
  struct Tables {
    const uint16_t *own, *other;
  };

  // Masks make items unequal, so blocks take them as they become free, unless sums must repeat, or
  // nothing has zeroed the counter.
  __device__ int next_item(int item) const {
    if (args_.gradients.copies > 1 || C::kIsTiny) return item + gridDim.x;
    int taken;
    if (lane_ == 0) taken = atomicAdd(args_.own_side().work_counter, 1);
    return gridDim.x + __shfl_sync(kWholeWarp, taken, 0);
  }

  __device__ __forceinline__ void feed_item() {
    const int64_t group = problem_.entries.group_of(item_.entry);
    const Distances own(problem_, C::kOwn, group), other(problem_, C::kOther, group);
    const Tables tables{args_.table_block(C::kOwn, own, group, item_.head, 0),
                        args_.table_block(C::kOther, other, group, item_.head, 0)};
    has_own_tiles_ = false;
    for (int first = 0; first < args_.other_side().tiles; first += kWarpSize) {
      const uint32_t flags = plan(args_, item_, first + lane_, own);
      for (uint32_t needed = __ballot_sync(kWholeWarp, flags); needed; needed &= needed - 1) {
        const int index = __ffs(needed) - 1;
        feed_step({.tile = first + index, .flags = __shfl_sync(kWholeWarp, flags, index)}, tables);
      }
    }
    begin_step();
    commit({.tile = Step::kEndOfItem, .own_slots = own_slots_});
  }

  __device__ __forceinline__ void feed_step(Step step, Tables tables) {
    begin_step();
    const uint32_t flags = step.flags_of(C::kGroups);
    // The window of kGroups + 1 blocks slides by one a tile, up one table and down the other.
    const int new_blocks = !(flags & Step::kNear) || !C::kWindowSlots ? 0
                           : flags & Step::kStartsRun                 ? C::kGroups + 1
                                                                      : 1;
    if (new_blocks == 1) keep<C::kGroups>(window_);
    if (!has_own_tiles_) copy_own_tiles();

    const int slot = take_slot();
    const Place place = args_.place(item_, step.tile);
#pragma unroll
    for (int i = 0; i < 2; ++i) copy_tile(shared_.pool[slot][i], args_.other[i], place);
    StageMetadata& to = shared_.stage(step_number_);
    const Side& side = args_.other_side();
    if (flags & Step::kMasked) copy_text_ids(to.text_ids, place);
    const bool needs_far_bias = flags & Step::kFar && !C::kIsSmall;
    const int wanted = C::kPass == kKeyGradients ? sizeof(TokenStatistics)
                       : flags & Step::kDrops    ? offsetof(TokenStatistics, lse_log2)
                                                 : needs_far_bias * offsetof(TokenStatistics, hash);
    if (wanted)
      copy(to.statistics, statistics_of(problem_, side, place.entry, item_.head, place.tile),
           wanted);

    const int newest = step.tile - item_.first_tile;
#pragma unroll 1
    for (int block = newest - new_blocks + 1; block <= newest; ++block) {
      constexpr int kBlockSize = C::kPanels * kPanelSize;
      window_.push(take_slot());
      auto& pair = shared_.pool[window_[0]];
      copy(pair[0], tables.own + int64_t{block} * kBlockSize);
      copy(pair[1], tables.other - int64_t{block + 1} * kBlockSize);
    }
    step.tile = place.tile, step.slots = window_, step.own_slots = own_slots_;
    step.slots.push(slot);
    commit(step);
  }

  // Last to first, so that tile i is in `own_slots_[i / 2]`.
  __device__ __forceinline__ void copy_own_tiles() {
#pragma unroll
    for (int i = C::kGroups * C::kOwnArrays - 1; i >= 0; --i) {
      if (i % 2 || i == C::kGroups * C::kOwnArrays - 1) own_slots_.push(take_slot());
      copy_tile(shared_.pool[own_slots_[0]][i % 2], args_.own[i / C::kGroups],
                args_.place(item_, item_.first_tile + i % C::kGroups));
    }
    has_own_tiles_ = true;
  }

  __device__ __forceinline__ void begin_step() {
    wait_until_done(step_number_ - kSteps);
    idle_steps_ = min(idle_steps_ + 1, kSteps);
    bytes_ = 0;
    if (has_own_tiles_) keep<C::kKeptOwnSlots>(own_slots_);
  }

  __device__ __forceinline__ void commit(const Step& step) {
    StageMetadata& to = shared_.stage(step_number_++);
    if constexpr (C::kIsTiny) to.ready.arrive();  // each lane may have written text ids
    Engine::finish(to.ready, bytes_, [&] { to.step = step, to.item = item_; });
  }

  // Returns at once for the steps before the first.
  __device__ __forceinline__ void wait_until_done(uint32_t step) {
    shared_.stage(step).done.wait(shared_.lap_parity(step));
  }

  // The slot that has gone unused the longest, once consumers have left it.
  __device__ __forceinline__ int take_slot() {
    const int best =
        __reduce_max_sync(kWholeWarp, lane_ < C::kSizes.slots ? idle_steps_ * 16 + lane_ : 0);
    wait_until_done(step_number_ - best / 16);
    if (lane_ == best % 16) idle_steps_ = 0;
    return best % 16;
  }

  // Notes that this step, too, reads the first kCount of these slots.
  template <int kCount>
  __device__ __forceinline__ void keep(SlotList slots) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (lane_ == slots[i]) idle_steps_ = 0;
    }
  }

  template <class Target>
  __device__ __forceinline__ void copy(Target& to, const void* from, int bytes = sizeof(Target)) {
    Engine::copy_bytes(&to, from, bytes, shared_.stage(step_number_).ready);
    bytes_ += bytes;
  }

  __device__ __forceinline__ void copy_text_ids(int32_t (&to)[kTile], Place place) {
    const Side& side = args_.other_side();
    if constexpr (C::kIsTiny) {
      for (int row = lane_; row < kTile; row += kWarpSize)
        to[row] = side.text_id(place.entry, place.tile * kTile + row);
    } else {
      copy(to, text_ids_of(side, place.entry, place.tile));
    }
  }

  __device__ __forceinline__ void copy_tile(Tile& to, const typename Engine::Tensor& from,
                                            Place place) {
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) {
      Engine::copy_panel(to[panel], from, place.entry, place.tile * kTile, item_.head,
                         panel * kTile, shared_.stage(step_number_).ready);
    }
    bytes_ += sizeof to;
  }

  const Arguments<C>& args_;
  const Problem& problem_;
  Shared<C>& shared_;
  const int lane_ = threadIdx.x % kWarpSize;
  Item item_{};
  uint32_t step_number_ = 0;
  int bytes_;                // that the step has begun to copy
  int idle_steps_ = kSteps;  // lane i knows how many steps ago slot i was last read
  SlotList window_, own_slots_;
  bool has_own_tiles_ = false;
};

}  // namespace jaxops::attention
