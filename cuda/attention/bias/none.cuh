// Attention with nothing added to its scores, and so the least that a bias must provide.
#pragma once

#include "attention/items.cuh"
#include "attention/scores.cuh"

namespace jaxops::attention {

struct NoBias {
  static constexpr bool kHasReach = false;   // whether some tiles are near, and not far
  static constexpr bool kHasTables = false;  // whether it multiplies tokens by tables, in runs
  static constexpr int kNarrowest = 32;      // the least width that a head is computed at

  // Calls `with(Choice<sizes>())` for those that suit the problem.
  template <class Engine, int kWidth, Pass kPass, class Run>
  static void choose_sizes(const Problem& problem, Run with) {
    constexpr bool kIsWide = kWidth > kTile;
    if constexpr (!Engine::kIsHopper && kPass == kForward) {
      with(Choice<Sizes{2, kIsWide ? 2 : 4, 4}>());
    } else if constexpr (!Engine::kIsHopper) {
      with(Choice<Sizes{
               .groups = 1, .slots = kIsWide ? 2 : 4, .steps = 4, .own_in_registers = false}>());
    } else if constexpr (kPass != kForward) {
      constexpr Sizes kTwo{
          .groups = 2, .slots = kIsWide ? 5 : 10, .steps = 8, .own_in_registers = !kIsWide};
      // The keys' two sums would not fit beside a third warpgroup.
      if constexpr (kPass == kQueryGradients && !kIsWide) {
        if (suits_three_groups<NoBias>(problem)) return with(Choice<Sizes{3, 9, 8}>());
      }
      with(Choice<kTwo>());
    } else if constexpr (kWidth > kMaxHeadDim) {
      // The sums take half of the registers, so the queries keep one of the three slots that fit.
      constexpr Sizes kOne{.groups = 1, .slots = 3, .steps = 4, .own_in_registers = false};
      constexpr Sizes kTwo{.groups = 2, .slots = 3, .steps = 4, .own_in_registers = false};
      is_small(problem) ? with(Choice<kOne>()) : with(Choice<kTwo>());
    } else if constexpr (kIsWide) {
      if (is_small(problem)) return with(Choice<Sizes{1, 5, 8}>());
      // Three warpgroups have fewer registers each, so their queries stay in shared memory.
      constexpr Sizes kThree{.groups = 3, .slots = 6, .steps = 4, .own_in_registers = false};
      suits_three_groups<NoBias>(problem) ? with(Choice<kThree>()) : with(Choice<Sizes{2, 5, 8}>());
    } else {
      // Four warpgroups hide each other's waits best, and three blocks of one waste the least.
      constexpr Sizes kFour{.groups = 4, .slots = 10, .steps = 8, .own_in_registers = false};
      constexpr Sizes kSingle{.groups = 1, .slots = 3, .steps = 4, .blocks_per_multiprocessor = 3};
      const bool is_full =
          11 * waves<NoBias>(problem, kFour) < 10 * waves<NoBias>(problem, kSingle);
      // Short, narrow entries are too little work for one producer to feed four.
      const bool is_light =
          kWidth < kTile && items_of<NoBias>(problem, kForward, kFour.groups).stacked > 1;
      is_full && !is_light ? with(Choice<kFour>()) : with(Choice<kSingle>());
    }
  }

  // Shared memory: tiles behind the pool's, anything else for a block, and anything for each step.
  template <class C>
  static constexpr int kExtraSlots = 0;
  template <class C>
  struct Shared {};
  template <class C>
  struct Stage {};

  // The producer makes one for each item.
  template <class C>
  struct Loader {
    static constexpr bool kNeedsFarBias = false;  // of the other side's TokenStatistics

    __device__ Loader(const Arguments<C>&, const Item&, int64_t /*group*/) {}
    // Comes before a step takes any slot. `flags` is the union of the warpgroups'.
    template <class Producer>
    __device__ void keep_slots(Producer&, uint32_t /*flags*/) {}
    // Starts the step's copies, and returns the slots that they go to.
    template <class Producer>
    __device__ SlotList load(Producer&, int /*tile*/, uint32_t /*flags*/) {
      return {};
    }
  };

  template <class C>
  class Scores : protected Consumer<C> {
   protected:
    using Base = Consumer<C>;
    using Base::Base, Base::has, Base::step_;

    static constexpr bool kHasRowTerm = false;  // whether `find_scores` returns anything but 0

    // Comes before the first item.
    __device__ void begin_kernel() {}

    // Calls `body()` at each of the item's steps that this warpgroup needs. It must move on.
    template <class Own, class Body>
    __device__ __forceinline__ void for_each_tile(const Own&, Body body) {
      constexpr uint32_t kPlace = Step::kNear | Step::kFar | Step::kFarAfter;
      const auto is_ordinary = [&] { return step_.flags && !has(~kPlace); };
      do {
        if (!has(Step::kNear | Step::kFar)) {
          this->next_step([] {});
        } else if (!is_ordinary()) {
          body();
        } else {
          do {  // This copy of the body lacks all that the flags rule out.
            step_.flags &= kPlace;
            body();
          } while (is_ordinary());
        }
      } while (this->has_tile());
    }

    // Computes the step's unscaled scores, but for a part that is the same along each row, which
    // it returns. `start_more` starts kMore further matmuls, which may still be running afterwards.
    template <int kMore, class Own, class StartMore>
    __device__ __forceinline__ Floats<2> find_scores(Accumulator& scores, const Own& own,
                                                     StartMore start_more) {
      this->start_scores(scores, own, false);
      start_more();
      C::Engine::template await<kMore>(scores);
      return {};
    }
  };

  template <class C>
  class Gradient : protected Scorer<C> {
   protected:
    using Scorer<C>::Scorer;

    __device__ void begin_gradient() {}

    // Takes a tile of the scores' gradient, and moves on. `finish()` waits for the step's matmuls.
    template <class Finish>
    __device__ __forceinline__ void end_step(typename C::Rows& /*d_own*/, Accumulator& /*d_scores*/,
                                             const Fragments& /*rounded*/, Finish finish) {
      this->next_step(finish);
    }

    __device__ void end_gradient(typename C::Rows& /*d_own*/) {}
  };
};

}  // namespace jaxops::attention
