// What a consumer warpgroup does in every pass: follow the steps, and write its rows out.
#pragma once

#include "attention/pipeline.cuh"

namespace jaxops::attention {

template <class C>
class Consumer {
 protected:
  using Engine = typename C::Engine;
  using T = typename C::T;
  static constexpr int kPanels = C::kPanels;
  using Rows = typename C::Rows;

  __device__ Consumer(const Arguments<C>& arguments, Shared<C>& shared)
      : args_(arguments), problem_(arguments.problem), shared_(shared) {
    if (C::kGroups == 1) thread_.group = 0;
  }

  // Calls `body()` at each item's first step. It must call `leave_item` at the last.
  template <class Body>
  __device__ __forceinline__ void for_each_item(Body body) {
    for (wait_for_step(); step_.tile != Step::kStop; wait_for_step()) {
      begin_item();
      body();
    }
    Engine::await_stores();
  }

  __device__ bool has_tile() const { return step_.tile >= 0; }
  __device__ bool has(uint32_t flags) const { return step_.flags & flags; }

  // `finish()` waits for the last matmuls that read this step's tiles.
  template <class Finish>
  __device__ __forceinline__ void next_step(Finish finish) {
    const bool looks_ahead = C::kLooksAhead && !(C::Bias::kHasTables && has(Step::kEndsAllRuns));
    Barrier& done = stage().done;
    ++step_number_;
    if (looks_ahead) wait_for_step();
    finish();
    done.arrive();
    if (!looks_ahead) wait_for_step();
  }

  __device__ __forceinline__ void leave_item() {
    stage().done.arrive();
    ++step_number_;
  }

  __device__ StageMetadata<C>& stage() const { return shared_.stage(step_number_); }

  __device__ SharedTile pooled(int slot, int index) const {
    return {shared_address(shared_.pool[slot][index])};
  }

  // Array 0 is q or k, and array 1 its companion.
  __device__ SharedTile other_tile(int array) const { return pooled(step_.slots[0], array); }
  __device__ SharedTile own_tile(int array) const {
    const int index = array * C::kGroups + thread_.group;
    return pooled(step_.own_slots[index / 2], index % 2);
  }

  __device__ __forceinline__ typename C::OwnTile own_operand(int array) const {
    if constexpr (C::kSizes.own_in_registers) {
      return {own_tile(array), thread_};
    } else {
      return own_tile(array);
    }
  }

  __device__ const TokenStatistics& own_statistics() const {
    const int head = C::kSumsHeads ? stage().item.head : head_;
    return *statistics_of(problem_, args_.own_side(), entry_, head,
                          min(tile_, args_.own_side().tiles - 1));
  }

  __device__ const TokenStatistics& other_statistics() const { return stage().statistics; }

  // Calls `body(element, row, values[its column])` for each element of the thread's share.
  template <class Value, class Body>
  __device__ __forceinline__ void with_columns(Accumulator& tile, const Value* values,
                                               Body body) const {
    const auto* pairs = reinterpret_cast<const Vector<Value, 2>*>(values + thread_.first_column());
#pragma unroll
    for (int column = 0; column < kTile; column += 8) {
      const Vector<Value, 2> pair = pairs[column / 2];
#pragma unroll
      for (int i = 0; i < 4; ++i) body(tile.at(i / 2, column + i % 2), i / 2, pair[i % 2]);
    }
  }

  // Starts scores (+)= own x the step's tile, transposed.
  template <class Own>
  __device__ __forceinline__ void start_scores(Accumulator& scores, const Own& own, bool adds) {
    Engine::template multiply_transposed<T, C::kWidth>(scores, own, other_tile(0), adds);
  }

  // rows += left x the tile `right`
  template <class Right>
  __device__ __forceinline__ void accumulate(Rows& rows, const Fragments& left, Right right) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Engine::template multiply<T>(rows[panel], left, right.panel(panel), true);
    }
  }

  __device__ __forceinline__ void await(Rows& rows) {
#pragma unroll
    for (auto& panel : rows) Engine::await(panel);
  }

  __device__ __forceinline__ static void scale(Rows& rows, Floats<2> factors) {
#pragma unroll
    for (auto& panel : rows)
      panel.each([&](float& element, int row, int) { element *= factors[row]; });
  }

  // Rounds the rows and writes them to the own tokens' place in an output.
  __device__ __forceinline__ void write(int output, Rows& rows) {
    uint16_t* staged = shared_.outgoing[thread_.group][thread_.warp];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      constexpr int kParts = std::min(C::kWidth, kTile) / 16;
      Fragments rounded;
#pragma unroll
      for (int i = 0; i < kParts; ++i) rounded.parts[i] = round_part<T>(rows[panel], i);
      Engine::await_stores();
#pragma unroll
      for (int i = 0; i < kParts; ++i) store_fragment(staged, i, rounded.parts[i], thread_.lane);
      Engine::store_rows(staged, args_.outputs[output], entry_, tile_ * kTile + 16 * thread_.warp,
                         head_, panel * kTile);
    }
  }

  const Arguments<C>& args_;
  const Problem& problem_;
  Shared<C>& shared_;
  ThreadPosition thread_;
  Step step_;                // with this warpgroup's flags
  int entry_, head_, tile_;  // of the own tokens
  int32_t text_id_[2];       // of the thread's two rows

 private:
  __device__ __forceinline__ void begin_item() {
    thread_.forget_lane();
    const Item item = stage().item;
    const Place place = args_.place(item, item.first_tile + thread_.group);
    entry_ = place.entry, head_ = args_.head_of(item, C::kOwn), tile_ = place.tile;
  }

  __device__ __forceinline__ void wait_for_step() {
    stage().ready.wait(shared_.lap_parity(step_number_));
    step_ = stage().step;
    step_.flags = step_.flags_of(thread_.group);
  }

  uint32_t step_number_ = 0;
};

}  // namespace jaxops::attention
