// The forward pass: a warpgroup owns 64 queries, and takes a running softmax over the keys.
#pragma once

#include <functional>

#include "flash_disentangled_attention/consumer.cuh"

namespace jaxops::flash {

template <class C>
class Forward : Consumer<C> {
  using Base = Consumer<C>;
  using Base::problem_, Base::rings_, Base::seat_, Base::step_;
  using typename Base::Engine, typename Base::T, typename Base::Rows;

 public:
  __device__ Forward(const Arguments<C>& arguments, Shared<C>& shared) : Base(arguments, shared) {}

  __device__ __forceinline__ void run() {
    while (this->begin_item()) {
      Rows out = {};
      origin_ = {kNoScore, kNoScore}, sum_ = {};
      if (step_.kind != Step::kEmpty) {
        const RegisterTile<C::kPanels> queries(rings_.own[0][seat_.group][0].tile(), seat_.warp);
        rings_.own.release();
        this->for_each_step([&] {
          if (this->kind() != Step::kEmpty) {
            take_step(out, queries);
          } else {
            release_keys();
          }
          rings_.other.release();
        });
      }
      finish_item(out);
    }
  }

 private:
  static constexpr float kNoScore = -1e30f;  // finite, so that a masked score less it is not NaN

  __device__ __forceinline__ void take_step(Rows& out, const RegisterTile<C::kPanels>& queries) {
    Accumulator scores;
    this->start_scores(scores, queries, rings_.other[0].tile());
    Engine::await(scores);
    release_keys();
    if (this->is_masked()) this->mask(scores, -INFINITY);
    to_weights(scores, out);
    if (problem_.seeds) this->drop(scores);
    this->accumulate(out, round_tile<T>(scores), rings_.other[0].tile());
    this->await(out);
  }

  __device__ __forceinline__ void release_keys() {
    rings_.other.release();
    if (step_.kind != Step::kNear) return;
    this->release_tables(1);
    if (step_.flags & Step::kEndsRun) this->release_tables(C::kGroups);
  }

  __device__ __forceinline__ float weight(float score, float origin) const {
    const float scale = problem_.scale * kLog2E;
    // The second form is one instruction less. Its rounding shows only in float16, at huge scores.
    return fast_exp2(std::is_same_v<T, half> ? (score - origin) * scale
                                             : fmaf(score, scale, -origin * scale));
  }

  // Turns scores into weights relative to `origin_`. That follows the largest score only when it
  // has fallen far behind, so most steps need not rescale what came before.
  __device__ __forceinline__ void to_weights(Accumulator& scores, Rows& out) {
    constexpr float kSlack = 5;  // weights stay below e^5, which float16 holds
    const auto largest = generate<2>(
        [&](int row) { return scores.fold(row, [](float a, float b) { return fmaxf(a, b); }); });
    const float lead = fmaxf(largest[0] - origin_[0], largest[1] - origin_[1]);
    if (__any_sync(kWholeWarp, lead * problem_.scale > kSlack)) {
      const auto origin =
          generate<2>([&](int row) { return fmaxf(origin_[row], quad_max(largest[row])); });
      const auto shrink = generate<2>([&](int row) {
        return origin[row] == origin_[row] ? 1 : weight(origin_[row], origin[row]);
      });
      origin_ = origin;
      sum_ = sum_ * shrink;
#pragma unroll
      for (Accumulator& panel : out)
        panel.each([&](float& element, int row, int) { element *= shrink[row]; });
    }
    scores.each([&](float& score, int row, int) { score = weight(score, origin_[row]); });
    sum_ = sum_ + generate<2>([&](int row) { return scores.fold(row, std::plus<float>()); });
  }

  __device__ __forceinline__ void finish_item(Rows& out) {
    const int length = problem_.sides[kQueries].length;
    Floats<2> factors;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = quad_sum(sum_[row]);
      factors[row] = sum == 0 ? 0 : __fdividef(problem_.dropout_boost, sum);
      const int query = this->tile_ * kTile + seat_.row(row);
      if (seat_.first_column() == 0 && query < length) {
        problem_.lse[(int64_t{this->entry_} * length + query) * problem_.heads + this->head_] =
            origin_[row] * problem_.scale + __logf(sum);
      }
    }
    this->write(problem_.out, out, factors);
  }

  // For each of the thread's rows: the score whose weight is 1, and its share of the weights' sum.
  Floats<2> origin_, sum_;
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
           .problem = problem},
          stream);
    };
    if constexpr (Engine::kStagesTables && kPanels == 1) {
      using Tall = Config<Engine, T, kPanels, kForward, kTallForward>;
      if (is_taller_faster(problem)) return run.template operator()<Tall>();
    }
    run.template operator()<Config<Engine, T, kPanels, kForward>>();
  });
}

}  // namespace jaxops::flash
