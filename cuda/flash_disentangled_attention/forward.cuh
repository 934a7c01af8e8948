// The forward pass: a warpgroup owns 64 queries, and takes a running softmax over the keys.
#pragma once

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
    while (step_.kind == Step::kItem) {
      this->begin_item();
      Rows out = {};
      top_ = {-INFINITY, -INFINITY}, sum_ = {};
      if (step_.is_tile()) attend_to_keys(out);
      finish_item(out);
    }
  }

 private:
  __device__ __forceinline__ void attend_to_keys(Rows& out) {
    const RegisterTile<C::kPanels> queries(rings_.own.wait()[seat_.group][0].tile(), seat_.warp);
    rings_.own.release();
    do {
      const bool is_near = step_.kind == Step::kNear;
      Accumulator scores;
      this->compute_scores(scores, queries, rings_.other.wait().tile());
      Engine::await(scores);
      rings_.other.release();
      if (is_near) this->release_tables(1);

      if (this->is_masked()) this->mask(scores, -INFINITY);
      to_weights(scores, out);
      if (problem_.seeds) this->drop(scores);
      this->accumulate(out, round_tile<T>(scores), rings_.other.wait().tile());
      this->await(out);
      rings_.other.release();

      this->next_step();
      if (is_near && !step_.continues_run) this->release_tables(C::kGroups);
    } while (step_.is_tile());
  }

  // Turns scores into weights relative to the largest score so far, and rescales what came before.
  __device__ __forceinline__ void to_weights(Accumulator& scores, Rows& out) {
    const float scale = problem_.scale * kLog2E;
    Floats<2> largest{-INFINITY, -INFINITY}, origin, shrink;
    scores.each([&](float score, int row, int) { largest[row] = fmaxf(largest[row], score); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float top = fmaxf(top_[row], quad_max(largest[row]) * scale);
      origin[row] = top == -INFINITY ? 0 : top;
      shrink[row] = fast_exp2(top_[row] - origin[row]);
      top_[row] = top;
      sum_[row] *= shrink[row];
    }
    scores.each([&](float& score, int row, int) {
      score = fast_exp2(score * scale - origin[row]);
      sum_[row] += score;
    });
#pragma unroll
    for (Accumulator& panel : out)
      panel.each([&](float& element, int row, int) { element *= shrink[row]; });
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
            (top_[row] + __log2f(sum)) * (1 / kLog2E);
      }
    }
    this->write(problem_.out, out, factors);
  }

  // For each of the thread's rows: the largest score in units of log 2, and its share of the sum.
  Floats<2> top_, sum_;
};

template <class Engine>
void forward(const Problem& problem, cudaStream_t stream) {
  const Side &queries = problem.sides[kQueries], &keys = problem.sides[kKeys];
  with_tile_type(problem, [&]<class T, int kPanels>() {
    using C = Config<Engine, T, kPanels, kForward>;
    launch_pass<C, Forward<C>>(
        {.own = {{problem, queries.tokens, queries.length}},
         .other = {{problem, keys.tokens, keys.length}, {problem, problem.values, keys.length}},
         .problem = problem},
        stream);
  });
}

}  // namespace jaxops::flash
