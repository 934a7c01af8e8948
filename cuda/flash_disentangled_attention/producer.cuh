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
    for (int item = blockIdx.x; item < args_.items; item = next_item(item)) {
      // Heads vary fastest: their rows are neighbours in memory, and their tables' sums are apart.
      const int own_blocks = args_.own_side().tiles / C::kGroups;
      item_ = {.kind = Step::kItem,
               .tile = item / problem_.heads % own_blocks * C::kGroups,
               .entry = item / problem_.heads / own_blocks,
               .head = item % problem_.heads};
      announce(item_);
      feed_item();
    }
    announce({.kind = Step::kStop});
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
    const int tiles = args_.other_side().tiles;
    bool is_first = true;
    int run_continues_at = -1;
    // Each lane looks at one of the other side's tiles.
    for (int first = 0; first < tiles; first += kWarpSize) {
      const Overlap overlap = first + lane() < tiles ? overlap_with(first + lane()) : Overlap{};
      for (unsigned left = __ballot_sync(kWholeWarp, overlap.any); left; left &= left - 1) {
        const int index = __ffs(left) - 1, tile = first + index, ahead = tile - item_.tile;
        const Step::Kind kind = !problem_.has_tables() || own.is_far_before(ahead)
                                    ? Step::kFarBefore
                                : own.is_far_after(ahead - C::kGroups + 1) ? Step::kFarAfter
                                                                           : Step::kNear;
        const bool continues_run = kind == Step::kNear && tile == run_continues_at;
        const uint8_t masked_groups = __shfl_sync(kWholeWarp, overlap.masked_groups, index);
        announce({kind, continues_run, masked_groups, tile, item_.entry, item_.head});
        if (is_first) copy_own_tiles();
        is_first = false;
        copy_other_tile(0, tile);
        if (kind == Step::kNear) {
          run_continues_at = tile + 1;
          // The window of kGroups + 1 blocks slides by one a tile, up one table and down the other.
          for (int back = continues_run ? 0 : C::kGroups; back >= 0; --back) {
            copy_table_blocks(
                args_.table_block(C::kOwn, own, group, item_.head, ahead - back),
                args_.table_block(C::kOther, other, group, item_.head, back - ahead - 1));
          }
        }
        copy_other_tile(1, tile);
      }
    }
  }

  struct Overlap {
    bool any;
    int masked_groups;
  };

  __device__ __forceinline__ Overlap overlap_with(int tile) const {
    const auto summary = [&](const Side& side, int index) {
      return side.summaries[int64_t{item_.entry} * side.tiles + index];
    };
    const TileSummary other = summary(args_.other_side(), tile);
    Overlap overlap{};
#pragma unroll
    for (int group = 0; group < C::kGroups; ++group) {
      const TileSummary own = summary(args_.own_side(), item_.tile + group);
      const bool shares_ids = max(own.lowest, other.lowest) <= min(own.highest, other.highest);
      overlap.any |= shares_ids;
      overlap.masked_groups |= !(shares_ids && own.is_one_text && other.is_one_text) << group;
    }
    return overlap;
  }

  __device__ __forceinline__ void announce(const Step& step) {
    const bool needs_ids = step.is_tile() && step.masked_groups;
    const bool needs_statistics =
        step.is_tile() && (step.kind != Step::kNear || problem_.seeds || C::kPass == kKeyGradients);
    rings_.steps.push([&](StepSlot& slot, Barrier& full) {
      const Side& side = args_.other_side();
      if (lane() == 0) slot.step = step;
      Engine::expect(full,
                     needs_ids * sizeof slot.text_ids + needs_statistics * sizeof slot.statistics);
      if (needs_ids) {
        const int32_t* ids = side.text_ids + (int64_t{step.entry} * side.tiles + step.tile) * kTile;
        Engine::copy_bytes(slot.text_ids, ids, sizeof slot.text_ids, full);
      }
      if (needs_statistics) {
        Engine::copy_bytes(&slot.statistics,
                           statistics_of(problem_, side, step.entry, step.head, step.tile),
                           sizeof slot.statistics, full);
      }
      Engine::finish(full);
    });
  }

  __device__ __forceinline__ void copy_own_tiles() {
    rings_.own.push([&](auto& tiles, Barrier& full) {
      Engine::expect(full, sizeof tiles);
#pragma unroll
      for (int i = 0; i < C::kGroups * C::kOwnArrays; ++i) {
        const int group = i / C::kOwnArrays, array = i % C::kOwnArrays;
        copy_tile(tiles[group][array], args_.own[array], item_.tile + group, full);
      }
      Engine::finish(full);
    });
  }

  __device__ __forceinline__ void copy_other_tile(int array, int tile) {
    rings_.other.push([&](Tile& slot, Barrier& full) {
      Engine::expect(full, sizeof slot);
      copy_tile(slot, args_.other[array], tile, full);
      Engine::finish(full);
    });
  }

  __device__ __forceinline__ void copy_table_blocks(const void* own, const void* other) {
    if constexpr (Engine::kStagesTables) {
      rings_.tables.push([&](auto& pair, Barrier& full) {
        Engine::expect(full, sizeof pair);
        Engine::copy_bytes(&pair.own, own, sizeof(Tile), full);
        Engine::copy_bytes(&pair.other, other, sizeof(Tile), full);
        Engine::finish(full);
      });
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
  Step item_;
};

}  // namespace jaxops::flash
