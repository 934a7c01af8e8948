// The forward pass: a warpgroup owns 64 queries, and takes a running softmax over the keys.
#pragma once

#include <functional>

#include "attention/bias/unprepared.cuh"
#include "attention/launch.cuh"
#include "attention/scores.cuh"

namespace jaxops::attention {

template <class C>
class Forward : Scorer<C> {
  using Base = Scorer<C>;
  using Base::problem_, Base::thread_;
  using typename Base::Engine, typename Base::T, typename Base::Rows;

 public:
  __device__ Forward(const Arguments<C>& arguments, Shared<C>& shared) : Base(arguments, shared) {}

  __device__ __forceinline__ void run() {
    if constexpr (C::kIsTiny) gather_tables(this->args_, this->shared_, thread_);
    this->for_each_item([&]() __attribute__((always_inline)) {
      Rows out = {};
      row_max_ = {kNoScore, kNoScore}, sum_ = {};
      if (this->has_tile()) attend_to_keys(out);
      this->leave_item();
      finish_item(out);
    });
  }

 private:
  static constexpr float kNoScore = -1e30f;  // finite, so that a masked score less it is not NaN

  __device__ __forceinline__ void attend_to_keys(Rows& out) {
    const RegisterTile<C::kPanels> queries(this->own_tile(0), thread_);
    this->for_each_tile(queries, [&]() __attribute__((always_inline)) {
      // mma.sync needs the registers for its operands.
      if constexpr (!Engine::kStagesTables) thread_.forget_lane();
      Accumulator scores;
      const Floats<2> of_rows = this->template find_scores<0>(scores, queries, [] {});
      if (this->has(Step::kMasked)) this->mask(scores, -INFINITY);
      Accumulator weights = to_weights(scores, of_rows, out);
      if (this->has(Step::kDrops)) this->drop(weights);
      this->accumulate(out, round_tile<T>(weights), this->other_tile(1));
      this->next_step([&] { this->await(out); });
    });
  }

  __device__ __forceinline__ float weight(float score, float row_max) const {
    const float scale = this->args_.scale_log2;
    // The second form is one instruction less. Its rounding is the same along a row, so it shows
    // only by pushing weights out of range: in bfloat16, not before scaled scores of 10^9.
    return fast_exp2(std::is_same_v<T, half> ? (score - row_max) * scale
                                             : fmaf(score, scale, -row_max * scale));
  }

  // Weights are relative to `row_max_`, which need only be near the largest score. So a step looks
  // for the maximum, and rescales what came before, only if its weights turn out large, or at the
  // start of a run, where they probably would.
  __device__ __forceinline__ Accumulator to_weights(Accumulator& scores, Floats<2> of_rows,
                                                    Rows& out) {
    constexpr float kLargeSum = 1024;  // well within float16
    Accumulator weights;
    Floats<2> sums;
    for (bool updates_max = this->has(Step::kStartsRun);; updates_max = true) {
      if (updates_max) update_row_max(scores, of_rows, out);
      weights.each([&](float& element, int row, int column) {
        element = weight(scores.at(row, column), row_max_[row] - of_rows[row]);
      });
      sums = generate<2>([&](int row) { return weights.fold(row, std::plus<float>()); });
      if (updates_max || !__any_sync(kWholeWarp, fmaxf(sums[0], sums[1]) > kLargeSum)) break;
    }
    sum_ = sum_ + sums;
    return weights;
  }

  __device__ __forceinline__ void update_row_max(Accumulator& scores, Floats<2> of_rows,
                                                 Rows& out) {
    const auto row_max = generate<2>([&](int row) {
      const float largest =
          quad_max(scores.fold(row, [](float a, float b) { return fmaxf(a, b); }));
      return fmaxf(row_max_[row], largest + of_rows[row]);
    });
    const auto shrink = generate<2>([&](int row) {
      return row_max[row] == row_max_[row] ? 1 : weight(row_max_[row], row_max[row]);
    });
    row_max_ = row_max;
    sum_ = sum_ * shrink;
    this->scale(out, shrink);
  }

  __device__ __forceinline__ void finish_item(Rows& out) {
    const int length = problem_.sides[kQueries].length;
    Floats<2> factors;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = quad_sum(sum_[row]);
      factors[row] = sum == 0 ? 0 : __fdividef(problem_.dropout_boost, sum);
      const int query = this->tile_ * kTile + thread_.row(row);
      if (thread_.first_column() == 0 && query < length) {
        problem_.lse[(int64_t{this->entry_} * length + query) * problem_.heads + this->head_] =
            row_max_[row] * problem_.scale + __logf(sum);
      }
    }
    this->scale(out, factors);
    problem_.out.dtype == Dtype::kFloat32 ? write_unrounded(out) : this->write(0, out);
  }

  __device__ __forceinline__ void write_unrounded(Rows& out) {
    const int length = problem_.sides[kQueries].length;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = this->tile_ * kTile + thread_.row(row);
      if (query >= length) continue;
      float* to = problem_.out.template as<float>() + thread_.first_column() +
                  row_index(problem_, length, this->entry_, query, this->head_);
#pragma unroll
      for (int channel = 0; channel < C::kPanels * kTile; channel += 8) {
        Accumulator& panel = out[channel / kTile];
        const Floats<2> pair{panel.at(row, channel % kTile), panel.at(row, channel % kTile + 1)};
        if (channel < problem_.head_dim) store(to + channel, pair);
      }
    }
  }

  // For each of the thread's rows: the score whose weight is 1, and its share of the weights' sum.
  Floats<2> row_max_, sum_;
};

// A step of three warpgroups takes about 5/4 of the time of a step of two.
inline bool is_taller_faster(const Problem& problem) {
  const auto waves = [&](int groups) {
    const int items_in_row = ceil_div(problem.sides[kQueries].tiles, groups);
    return ceil_div(problem.entries.size() * problem.heads * items_in_row, multiprocessors());
  };
  return 5 * waves(3) < 4 * waves(2);
}

template <class Engine>
void forward(const Problem& problem, cudaStream_t stream) {
  const Side &queries = problem.sides[kQueries], &keys = problem.sides[kKeys];
  with_tile_type(problem, [&]<class T, int kPanels>() {
    const auto run = [&]<class C>() {
      launch_pass<C, Forward<C>>(
          {.own = {{problem, queries.tokens, queries.length}},
           .other = {{problem, keys.tokens, keys.length}, {problem, problem.values, keys.length}},
           .outputs = {{problem, problem.out, queries.length, kWarpRows}},
           .problem = problem},
          stream);
    };
    if constexpr (Engine::kStagesTables && kPanels == 1) {
      using Tiny = Config<Engine, T, kPanels, kForward, kTinyForward>;
      if (is_tiny(problem)) return run.template operator()<Tiny>();
    }
    if constexpr (Engine::kStagesTables) {
      using Small = Config<Engine, T, kPanels, kForward, small_forward(kPanels)>;
      if (is_small(problem)) return run.template operator()<Small>();
    }
    if constexpr (Engine::kStagesTables && kPanels == 1) {
      using Tall = Config<Engine, T, kPanels, kForward, kTallForward>;
      if (is_taller_faster(problem)) return run.template operator()<Tall>();
    }
    run.template operator()<Config<Engine, T, kPanels, kForward>>();
  });
}

}  // namespace jaxops::attention
