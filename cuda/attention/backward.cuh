// The backward pass of one side. With P the softmax, dP = d_out v^T and dS = P (dP - delta):
//
//   d_own = dS other, and whatever the bias adds
//   d_v   = P^T d_out, when the keys are the own side
//
// Running it for each side computes the scores twice, but no token's gradient needs an atomic.
// Keys that several heads of queries share meet one after another, and keep their sums meanwhile.
#pragma once

#include "attention/launch.cuh"
#include "attention/scores.cuh"

namespace jaxops::attention {

template <class C>
class Backward : C::Bias::template Gradient<C> {
  using Base = typename C::Bias::template Gradient<C>;
  using Base::args_, Base::other_tile, Base::problem_, Base::thread_;
  using Engine = typename C::Engine;
  using Rows = typename C::Rows;
  using T = typename C::T;
  static constexpr bool kOwnsKeys = C::kOwn == kKeys;

 public:
  __device__ Backward(const Arguments<C>& arguments, Shared<C>& shared) : Base(arguments, shared) {}

  __device__ __forceinline__ void run() {
    this->for_each_item([&]() __attribute__((always_inline)) {
      Rows d_own = {}, d_values = {};
      if (this->has_tile()) {
        read_queries();
        this->read_own_tokens();
        find_operands();
        this->begin_gradient();
        this->for_each_tile(own_,
                            [&]() __attribute__((always_inline)) { take_step(d_own, d_values); });
        thread_.forget_lane();
        this->end_gradient(d_own);
      }
      this->leave_item();
      if (args_.gradients.sides[C::kOwn].d_tokens) write(0, d_own, problem_.scale);
      if (kOwnsKeys && args_.gradients.d_values) write(1, d_values, problem_.dropout_boost);
    });
  }

 private:
  __device__ __forceinline__ void write(int output, Rows& rows, float factor) {
    this->scale(rows, {factor, factor});
    Base::write(output, rows);
  }

  __device__ __forceinline__ void find_operands() {
    own_ = this->own_operand(0), companion_ = this->own_operand(1);
  }

  __device__ __forceinline__ void read_queries() {
    if constexpr (!kOwnsKeys) {
      const TokenStatistics& statistics = this->own_statistics();
      lse_log2_ = generate<2>([&](int row) { return statistics.lse_log2[thread_.row(row)]; });
      delta_ = generate<2>([&](int row) { return statistics.delta[thread_.row(row)]; });
    }
  }

  // Calls `body(element, row, a statistic of its query)` for each element.
  template <class Body>
  __device__ __forceinline__ void with_queries(Accumulator& tile, const float* of_other,
                                               const Floats<2>& of_own, Body body) const {
    if constexpr (kOwnsKeys) {
      this->with_columns(tile, of_other, body);
    } else {
      tile.each([&](float& element, int row, int) { body(element, row, of_own[row]); });
    }
  }

  __device__ __forceinline__ void take_step(Rows& d_own, Rows& d_values) {
    // Addresses that were kept from step to step would crowd out the sums.
    if constexpr (!C::kSizes.own_in_registers) thread_.forget_lane(), find_operands();
    // Each head of queries starts a run, and has a dropout of its own.
    if (C::kSumsHeads && this->has(Step::kDrops) && this->has(Step::kStartsRun))
      this->read_hashes();
    Accumulator weights, d_scores;
    const Floats<2> of_rows = this->template find_scores<1>(weights, own_, [&] {
      Engine::template multiply_transposed<T, C::kWidth>(d_scores, companion_, other_tile(1),
                                                         false);
    });
    const float scale = args_.scale_log2;
    with_queries(weights, this->other_statistics().lse_log2, lse_log2_,
                 [&](float& score, int row, float lse) {
                   if (Base::kHasRowTerm) lse -= of_rows[row] * scale;
                   score = fast_exp2(score * scale - lse);
                 });
    Engine::await(d_scores);
    this->drop(d_scores);
    with_queries(d_scores, this->other_statistics().delta, delta_,
                 [&](float& d_weight, int, float delta) {
                   d_weight = d_weight * problem_.dropout_boost - delta;
                 });
    d_scores.each([&](float& element, int row, int column) { element *= weights.at(row, column); });
    this->exclude(d_scores, 0);

    const Fragments rounded = round_tile<T>(d_scores);
    if constexpr (kOwnsKeys) {
      this->exclude(weights, 0);
      this->drop(weights);
      this->accumulate(d_values, round_tile<T>(weights), other_tile(1));
    }
    this->accumulate(d_own, rounded, other_tile(0));
    this->end_step(d_own, d_scores, rounded, [&] {
      this->await(d_own);
      if constexpr (kOwnsKeys) this->await(d_values);
    });
  }

  typename C::OwnTile own_, companion_;
  Floats<2> lse_log2_, delta_;  // of the own queries
};

template <class Engine, class Bias>
void backward(const Problem& problem, const Gradients& gradients, cudaStream_t stream) {
  using Tensor = typename Engine::Tensor;
  const Tensor q(problem, problem.sides[kQueries].tokens), k(problem, problem.sides[kKeys].tokens),
      v(problem, problem.values), d_out(problem, problem.like_out(gradients.rounded_d_out));
  const Tensor d_q(problem, gradients.sides[kQueries].d_tokens, kWarpRows),
      d_k(problem, gradients.sides[kKeys].d_tokens, kWarpRows),
      d_v(problem, gradients.d_values, kWarpRows);
  with_tile_type<Bias::kNarrowest, kMaxHeadDim>(problem, [&]<class T, int kWidth>() {
    const auto for_queries = [&]<Sizes kSizes>(Choice<kSizes>) {
      using C = Config<Engine, Bias, T, kWidth, kQueryGradients, kSizes>;
      launch_pass<C, Backward<C>>({{q, d_out}, {k, v}, {d_q}, problem, gradients}, stream);
    };
    const auto for_keys = [&]<Sizes kSizes>(Choice<kSizes>) {
      using C = Config<Engine, Bias, T, kWidth, kKeyGradients, kSizes>;
      launch_pass<C, Backward<C>>({{k, v}, {q, d_out}, {d_k, d_v}, problem, gradients}, stream);
    };
    if (gradients.needs(kQueries))
      Bias::template choose_sizes<Engine, kWidth, kQueryGradients>(problem, for_queries);
    if (gradients.needs(kKeys))
      Bias::template choose_sizes<Engine, kWidth, kKeyGradients>(problem, for_keys);
  });
}

}  // namespace jaxops::attention
