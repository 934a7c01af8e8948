// The warp that schedules a block's work and copies what it needs into shared memory.
#pragma once

#include "flash_disentangled_attention/pipeline.cuh"

namespace jaxops::flash {

template <class C>
class Producer {
  using Engine = typename C::Engine;
  using Tile = typename Shared<C>::Tile;

 public:
  __device__ Producer(const Arguments<C>& arguments, Shared<C>& shared)
      : args_(arguments), problem_(arguments.problem), rings_(shared) {}

  __device__ __forceinline__ void run() {
    for (int index = blockIdx.x; index < args_.items; index = next_item(index)) {
      // Heads vary fastest: their rows are neighbours in memory, and their tables' sums are apart.
      item_ = {.first_tile = index / problem_.heads % args_.items_in_row * C::kGroups,
               .entry = index / problem_.heads / args_.items_in_row,
               .head = index % problem_.heads};
      feed_item();
    }
    Engine::finish(announce({.kind = Step::kStop}, 0).ready);
    // A warp's cp.async operations must not outlive it.
    if constexpr (!Engine::kStagesTables) asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  // Masks make items unequal, so blocks take them as they become free, unless sums must repeat.
  __device__ int next_item(int item) const {
    if (args_.gradients.copies > 1) return item + gridDim.x;
    int taken;
    if (lane() == 0) taken = atomicAdd(args_.own_side().work_counter, 1);
    return gridDim.x + __shfl_sync(kWholeWarp, taken, 0);
  }

  __device__ __forceinline__ void feed_item() {
    const int64_t group = problem_.entries.group_of(item_.entry);
    const Distances own(problem_, C::kOwn, group), other(problem_, C::kOther, group);
    const Tables tables{args_.table_block(C::kOwn, own, group, item_.head, 0),
                        args_.table_block(C::kOther, other, group, item_.head, 0)};
    scanned_ = pending_ = 0;
    Step step = next_step(own);
    if (step.kind == Step::kEmpty) return Engine::finish(announce(step, 0).ready);
    step.flags = Step::kStartsRun;
    for (bool is_first = true; step.kind != Step::kEmpty; is_first = false) {
      Step next = next_step(own);
      if (next.kind != step.kind || next.tile != step.tile + 1) {
        step.flags |= Step::kEndsRun | (next.kind == Step::kEmpty ? Step::kEndsItem : 0);
        next.flags = Step::kStartsRun;
      }
      feed_step(step, is_first, tables);
      step = next;
    }
  }

  // The next of the other side's tiles that the item needs. Each lane looks at one tile of 32.
  __device__ __forceinline__ Step next_step(const Distances& own) {
    const int tiles = args_.other_side().tiles;
    for (; !pending_ && scanned_ < tiles; scanned_ += kWarpSize) {
      lane_step_ = plan(scanned_ + lane(), own);
      pending_ = __ballot_sync(kWholeWarp, lane_step_.kind != Step::kEmpty);
    }
    if (!pending_) return {.kind = Step::kEmpty};
    const int index = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    return {.kind = Step::Kind(__shfl_sync(kWholeWarp, int(lane_step_.kind), index)),
            .tile = scanned_ - kWarpSize + index,
            .by_group = __shfl_sync(kWholeWarp, lane_step_.by_group, index)};
  }

  __device__ __forceinline__ Step plan(int tile, const Distances& own) const {
    const auto summary = [&](const Side& side, int index) {
      constexpr TileSummary kNoText{.lowest = 1, .highest = 0};
      return index < side.tiles ? side.summaries[int64_t{item_.entry} * side.tiles + index]
                                : kNoText;
    };
    // The kind that own tiles from `first` to `last` have in common.
    const auto kind_of = [&](int first, int last) {
      return !problem_.has_tables() || own.is_far_before(tile - first) ? Step::kFarBefore
             : own.is_far_after(tile - last)                           ? Step::kFarAfter
                                                                       : Step::kNear;
    };
    const Step::Kind common = kind_of(item_.first_tile, item_.first_tile + C::kGroups - 1);
    const TileSummary other = summary(args_.other_side(), tile);
    Step step{.kind = Step::kEmpty};
#pragma unroll
    for (int group = 0; group < C::kGroups; ++group) {
      const int own_tile = item_.first_tile + group;
      const TileSummary own = summary(args_.own_side(), own_tile);
      const bool shares_ids = max(own.lowest, other.lowest) <= min(own.highest, other.highest);
      const bool is_one_text = shares_ids && own.is_one_text && other.is_one_text;
      // In the backward pass a band links a run's steps, so no warpgroup leaves one.
      const Step::Kind kind = C::kPass != kForward ? common
                              : shares_ids         ? kind_of(own_tile, own_tile)
                                                   : Step::kEmpty;
      step.by_group |= (kind | (is_one_text ? 0 : Step::kMasked)) << 4 * group;
      if (shares_ids) step.kind = common;
    }
    return step;
  }

  // Block 0 of each expanded table, which need not exist.
  struct Tables {
    const uint16_t *own, *other;
  };

  __device__ __forceinline__ void feed_step(const Step& step, bool is_first, Tables tables) {
    const bool is_near = step.kind == Step::kNear;
    bool needs_ids = false, needs_statistics = problem_.seeds || C::kPass == kKeyGradients;
#pragma unroll
    for (int group = 0; group < C::kGroups; ++group) {
      needs_ids |= step.is_masked_for(group);
      needs_statistics |= step.kind_for(group) < Step::kNear;
    }
    // The window of kGroups + 1 blocks slides by one a tile, up one table and down the other.
    const int new_blocks = !is_near || !Engine::kStagesTables ? 0
                           : step.flags & Step::kStartsRun    ? C::kGroups + 1
                                                              : 1;
    const int tiles = 2 + 2 * new_blocks + is_first * C::kGroups * C::kOwnArrays;
    StepSlot& slot = announce(step, tiles * sizeof(Tile) + needs_ids * sizeof(StepSlot::text_ids) +
                                        needs_statistics * sizeof(TokenStatistics));

    const Side& side = args_.other_side();
    if (needs_ids) {
      const int32_t* ids = side.text_ids + (int64_t{item_.entry} * side.tiles + step.tile) * kTile;
      Engine::copy_bytes(slot.text_ids, ids, sizeof slot.text_ids, slot.ready);
    }
    if (needs_statistics) {
      Engine::copy_bytes(&slot.statistics,
                         statistics_of(problem_, side, item_.entry, item_.head, step.tile),
                         sizeof slot.statistics, slot.ready);
    }
    for (const auto& source : args_.other)
      copy_tile(rings_.other.acquire(), source, step.tile, slot.ready);
    // The forward pass frees the own tiles early, and the backward pass last of all.
    if (is_first && C::kPass == kForward) copy_own_tiles(slot.ready);
    if constexpr (Engine::kStagesTables) {
      for (int block = step.tile - item_.first_tile - new_blocks + 1;
           block <= step.tile - item_.first_tile; ++block) {
        constexpr int kBlockSize = C::kPanels * kPanelSize;
        auto& pair = rings_.tables.acquire();
        Engine::copy_bytes(&pair.own, tables.own + int64_t{block} * kBlockSize, sizeof(Tile),
                           slot.ready);
        Engine::copy_bytes(&pair.other, tables.other - int64_t{block + 1} * kBlockSize,
                           sizeof(Tile), slot.ready);
      }
    }
    if (is_first && C::kPass != kForward) copy_own_tiles(slot.ready);
    Engine::finish(slot.ready);
  }

  __device__ __forceinline__ StepSlot& announce(const Step& step, int bytes) {
    StepSlot& slot = rings_.steps.acquire();
    if (lane() == 0) slot.step = step, slot.item = item_;
    Engine::expect(slot.ready, bytes);
    return slot;
  }

  __device__ __forceinline__ void copy_own_tiles(Barrier& ready) {
    auto& tiles = rings_.own.acquire();
#pragma unroll
    for (int i = 0; i < C::kGroups * C::kOwnArrays; ++i) {
      const int group = i / C::kOwnArrays, array = i % C::kOwnArrays;
      copy_tile(tiles[group][array], args_.own[array], item_.first_tile + group, ready);
    }
  }

  __device__ __forceinline__ void copy_tile(Tile& to, const typename Engine::Source& from, int tile,
                                            Barrier& full) {
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) {
      Engine::copy_panel(to.panels[panel], from, item_.entry, tile * kTile, item_.head,
                         panel * kTile, full);
    }
  }

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  const Arguments<C>& args_;
  const Problem& problem_;
  Rings<C> rings_;
  Item item_{};
  Step lane_step_;
  int scanned_;
  unsigned pending_;  // a bit for each of the last 32 scanned tiles that is yet to be a step
};

}  // namespace jaxops::flash
