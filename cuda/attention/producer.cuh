// The warp that schedules a block's work and copies what it needs into shared memory.
#pragma once

#include "attention/padding.cuh"
#include "attention/plan.cuh"

namespace jaxops::attention {

// The text id of every token of a side that has no mask.
static __device__ const int32_t kOnlyText = 1;

template <class C>
class Producer {
  using Engine = typename C::Engine;
  using Tile = typename Shared<C>::Tile;
  using Loader = typename C::Bias::template Loader<C>;
  static constexpr int kSteps = C::kSizes.steps;

 public:
  __device__ Producer(const Arguments<C>& arguments, Shared<C>& shared)
      : args_(arguments), problem_(arguments.problem), shared_(shared) {}

  __device__ __forceinline__ void run() {
    for (int index = blockIdx.x; index < args_.items.count; index = next_item(index)) {
      item_ = args_.item(index);
      feed_item();
    }
    begin_step();
    is_padded_ = C::kMovesRegisters;  // so that the cleaning warp stops too
    commit({.tile = Step::kStop});
    // A warp's cp.async operations must not outlive it.
    await_chunks();
  }

  // What a bias's loader may use.

  __device__ const Item& item() const { return item_; }
  __device__ auto& tiles_in(int slot) const { return shared_.pool[slot]; }
  __device__ StageMetadata<C>& stage() const { return shared_.stage(step_number_); }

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
    Engine::copy_bytes(&to, from, bytes, arrivals());
    bytes_ += bytes;
  }

  // Follows `copy_word`, whose bytes the step does not count.
  __device__ __forceinline__ void expect_words() {
    if constexpr (Engine::kIsHopper) arrivals().expect_chunks(), __syncwarp();
  }

 private:
  __device__ int next_item(int item) const {
    if (!args_.shares_work) return item + gridDim.x;
    int taken;
    if (lane_ == 0) taken = atomicAdd(args_.own_side().work_counter, 1);
    return gridDim.x + __shfl_sync(kWholeWarp, taken, 0);
  }

  __device__ __forceinline__ void feed_item() {
    const int64_t group = problem_.entries.group_of(item_.entry);
    const Distances distances(problem_, C::kOwn, group);
    int first = 0, end = args_.other_side().tiles;
    if constexpr (!C::Bias::kHasTables) {
      window_ = Window::of(problem_, C::kOwn, group);
      if (!args_.stacks_entries()) {
        first = max(first, item_.first_tile + (window_.lowest >> 6));
        end = min(end, item_.first_tile + C::kGroups + (window_.highest + kTile - 1 >> 6));
      }
    }
    // One turn of the loop below costs no more than reading the range would.
    if (problem_.key_tiles && end - first > kWarpSize) {
      const TileRange range =
          range_of(problem_, C::kOwn, item_.entry, item_.first_tile + lane_ % C::kGroups);
      first = max(first, __reduce_min_sync(kWholeWarp, range.first));
      end = min(end, __reduce_max_sync(kWholeWarp, range.last) + 1);
    }
    has_own_tiles_ = false;
    for (;; ++item_.head) {
      feed_head(first, end, group, distances);
      if (!C::kSumsHeads || (item_.head + 1) % args_.items.heads_per_key == 0) break;
    }
    begin_step();
    commit({.tile = Step::kEndOfItem, .own_slots = own_slots_});
  }

  __device__ __forceinline__ void feed_head(int first, int end, int64_t group,
                                            const Distances& distances) {
    Loader loader(args_, item_, group);
    for (; first < end; first += kWarpSize) {
      const TileSummary summary = other_summary(args_, item_, first + lane_);
      const uint32_t flags = plan(args_, item_, first + lane_, summary, distances, window_);
      const uint32_t padded = __ballot_sync(kWholeWarp, summary.has_padding);
      for (uint32_t needed = __ballot_sync(kWholeWarp, flags); needed; needed &= needed - 1) {
        const int index = __ffs(needed) - 1;
        is_padded_ = padded >> index & 1;
        feed_step({.tile = first + index, .flags = __shfl_sync(kWholeWarp, flags, index)}, loader);
      }
    }
  }

  __device__ __forceinline__ void feed_step(Step step, Loader& loader) {
    begin_step();
    const uint32_t flags = union_of<C>(step);
    loader.keep_slots(*this, flags);
    if (!has_own_tiles_) copy_own_tiles();

    const int slot = take_slot();
    const Place place = args_.place(item_, step.tile);
#pragma unroll
    for (int i = 0; i < 2; ++i) copy_tile(shared_.pool[slot][i], args_.other[i], C::kOther, place);
    if (flags & Step::kMasked) copy_text_ids(place);
    copy_statistics(place, flags);
    step.slots = loader.load(*this, step.tile, flags);
    step.slots.push(slot);
    step.tile = place.tile, step.own_slots = own_slots_;
    commit(step);
  }

  // Where the step's copies report.
  __device__ Barrier& arrivals() const {
    return is_padded_ ? shared_.padded_step(padded_steps_).landed : stage().ready;
  }

  // Last to first, so that tile i is in `own_slots_[i / 2]`.
  __device__ __forceinline__ void copy_own_tiles() {
#pragma unroll
    for (int i = C::kGroups * C::kOwnArrays - 1; i >= 0; --i) {
      if (i % 2 || i == C::kGroups * C::kOwnArrays - 1) own_slots_.push(take_slot());
      copy_tile(shared_.pool[own_slots_[0]][i % 2], args_.own[i / C::kGroups], C::kOwn,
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
    StageMetadata<C>& to = stage();
    Engine::finish(arrivals(), bytes_, [&] {
      if (is_padded_) shared_.padded_step(padded_steps_).step = step_number_;
      to.step = step, to.item = item_;
      if constexpr (!C::Bias::kHasTables) to.window = window_;
    });
    if (is_padded_ && !C::kMovesRegisters) clean_step(shared_, padded_steps_);
    ++step_number_, padded_steps_ += is_padded_, is_padded_ = false;
  }

  // Returns at once for the steps before the first.
  __device__ __forceinline__ void wait_until_done(uint32_t step) {
    shared_.stage(step).done.wait(shared_.lap_parity(step));
  }

  __device__ __forceinline__ void copy_text_ids(Place place) {
    const Side& side = args_.other_side();
    const int32_t* of_entry = side.mask + int64_t{place.entry} * side.length;
    const bool is_whole_and_aligned =
        (place.tile + 1) * kTile <= side.length && side.length % 4 == 0;
    if (side.mask && is_whole_and_aligned)
      return copy(stage().text_ids, of_entry + place.tile * kTile);
#pragma unroll 1
    for (int row = lane_; row < kTile; row += kWarpSize) {
      const int token = place.tile * kTile + row;
      const int32_t* id = side.mask ? of_entry + min(token, side.length - 1) : &kOnlyText;
      copy_word(stage().text_ids + row, id, token < side.length);
    }
    expect_words();
  }

  __device__ __forceinline__ void copy_statistics(Place place, uint32_t flags) {
    constexpr int kHash = offsetof(TokenStatistics, hash);
    constexpr int kStart = Loader::kNeedsFarBias ? 0 : kHash;
    const int end = C::kPass == kKeyGradients ? sizeof(TokenStatistics)
                    : problem_.seeds          ? offsetof(TokenStatistics, lse_log2)
                    : flags & Step::kFar      ? kHash
                                              : kStart;
    if (end == kStart) return;
    const void* from =
        statistics_of(problem_, args_.other_side(), place.entry, item_.head, place.tile);
    copy(reinterpret_cast<char*>(&stage().statistics)[kStart],
         static_cast<const char*>(from) + kStart, end - kStart);
  }

  __device__ __forceinline__ void copy_tile(Tile& to, const typename Engine::Tensor& from,
                                            SideIndex side, Place place) {
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) {
      Engine::copy_panel(to[panel], from, place.entry, place.tile * kTile,
                         args_.head_of(item_, side), panel * kTile, arrivals());
    }
    bytes_ += sizeof to;
  }

  const Arguments<C>& args_;
  const Problem& problem_;
  Shared<C>& shared_;
  const int lane_ = threadIdx.x % kWarpSize;
  Item item_{};
  uint32_t step_number_ = 0, padded_steps_ = 0;
  int bytes_;                // that the step has begun to copy
  int idle_steps_ = kSteps;  // lane i knows how many steps ago slot i was last read
  SlotList own_slots_;
  Window window_{};
  bool has_own_tiles_ = false, is_padded_ = false;
};

}  // namespace jaxops::attention
