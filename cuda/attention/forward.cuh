// The forward pass: a warpgroup owns 64 queries, and takes a running softmax over the keys.
#pragma once

#include <functional>

#include "attention/launch.cuh"
#include "attention/scores.cuh"
#include "common/fp8.cuh"

namespace jaxops::attention {

template <class C>
class Forward : Scorer<C> {
  using Base = Scorer<C>;
  using Base::problem_, Base::thread_;
  using typename Base::Engine, typename Base::T, typename Base::Rows;

 public:
  __device__ Forward(const Arguments<C>& arguments, Shared<C>& shared) : Base(arguments, shared) {}

  __device__ __forceinline__ void run() {
    this->begin_kernel();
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
    const typename C::OwnTile queries = this->own_operand(0);
    this->read_own_tokens();
    this->for_each_tile(queries, [&]() __attribute__((always_inline)) {
      // mma.sync needs the registers for its operands.
      if constexpr (!Engine::kIsHopper) thread_.forget_lane();
      Accumulator scores;
      const Floats<2> of_rows = this->template find_scores<0>(scores, queries, [] {});
      this->exclude(scores, -INFINITY);
      Accumulator weights = to_weights(scores, of_rows, out);
      this->drop(weights);
      this->accumulate(out, round_tile<T>(weights), this->other_tile(1));
      this->next_step([&] { this->await(out); });
    });
    thread_.forget_lane();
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
  // start of a run or a text, where they probably would.
  __device__ __forceinline__ Accumulator to_weights(Accumulator& scores, Floats<2> of_rows,
                                                    Rows& out) {
    constexpr float kLargeSum = 1024;  // well within float16
    Accumulator weights;
    Floats<2> sums;
    for (bool updates_max = this->has(Step::kStartsRun) || lacks_a_max();; updates_max = true) {
      if (updates_max) this->scale(out, update_row_max(scores, of_rows));
      weights.each([&](float& element, int row, int column) {
        element = weight(scores.at(row, column), row_max_[row] - of_rows[row]);
      });
      sums = generate<2>([&](int row) { return weights.fold(row, std::plus<float>()); });
      if (updates_max || !__any_sync(kWholeWarp, fmaxf(sums[0], sums[1]) > kLargeSum)) break;
    }
    sum_ = sum_ + sums;
    return weights;
  }

  __device__ __forceinline__ bool lacks_a_max() const {
    if (C::Bias::kHasTables || !this->has(Step::kMasked)) return false;
    const auto lacks = [&](int row) { return row_max_[row] == kNoScore && this->text_id_[row]; };
    return __any_sync(kWholeWarp, lacks(0) || lacks(1));
  }

  // Returns the factors by which all earlier weights shrink.
  __device__ __forceinline__ Floats<2> update_row_max(Accumulator& scores, Floats<2> of_rows) {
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
    return shrink;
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
    if (problem_.out.dtype == kDtypeOf<T>) [[likely]]
      return this->write(0, out);
    if (Engine::kIsHopper && problem_.out.dtype == Dtype::kFloat8) return write_float8(out);
    write_unrounded(out);
  }

  // By way of shared memory, so that each lane has 16 bytes of a row to store.
  __device__ __forceinline__ void write_float8(Rows& out) {
    constexpr int kChunks = std::min(C::kWidth, kTile) / 16, kStride = 5;  // clear of conflicts
    const int length = problem_.sides[kQueries].length, lane = thread_.lane;
    uint16_t* pairs = this->shared_.outgoing[thread_.group][thread_.warp];
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) {
      Engine::await_stores();
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) {
        const int row = i % 2, column = i / 2 * 8;
        pairs[(lane / 4 + 8 * row) * 8 * kStride + column / 2 + lane % 4] =
            pack_float8(out[panel].at(row, column), out[panel].at(row, column + 1));
      }
      __syncwarp();
#pragma unroll
      for (int first = 0; first < kWarpRows * kChunks; first += kWarpSize) {
        const int row = (first + lane) / kChunks, chunk = lane % kChunks;
        const int query = this->tile_ * kTile + kWarpRows * thread_.warp + row,
                  channel = panel * kTile + 16 * chunk;
        if (query >= length || channel >= problem_.head_dim) continue;
        const Array to =
            problem_.out + row_index(problem_, length, this->entry_, query, this->head_);
        store_whole(to.as<float8>() + channel,
                    reinterpret_cast<uint4*>(pairs)[row * kStride + chunk]);
      }
    }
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
      for (int channel = 0; channel < C::kWidth; channel += 8) {
        auto& panel = out[channel / kTile];
        const Floats<2> pair{panel.at(row, channel % kTile), panel.at(row, channel % kTile + 1)};
        if (channel < problem_.head_dim) store(to + channel, pair);
      }
    }
  }

  // For each of the thread's rows: the score whose weight is 1, and its share of the weights' sum.
  Floats<2> row_max_, sum_;
};

template <class Engine, class Bias>
void forward(const Problem& problem, cudaStream_t stream) {
  constexpr int kWidest = Engine::kIsHopper && !Bias::kHasTables ? kMaxForwardHeadDim : kMaxHeadDim;
  const bool is_rounded = problem.out.dtype == problem.values.dtype;
  const Tokens out = problem.like_out(is_rounded ? problem.out : Array{});
  with_tile_type<Bias::kNarrowest, kWidest>(problem, [&]<class T, int kWidth>() {
    const auto run = [&]<Sizes kSizes>(Choice<kSizes>) {
      using C = Config<Engine, Bias, T, kWidth, kForward, kSizes>;
      launch_pass<C, Forward<C>>(
          {.own = {{problem, problem.sides[kQueries].tokens}},
           .other = {{problem, problem.sides[kKeys].tokens}, {problem, problem.values}},
           .outputs = {{problem, out, kWarpRows}},
           .problem = problem},
          stream);
    };
    Bias::template choose_sizes<Engine, kWidth, kForward>(problem, run);
  });
}

}  // namespace jaxops::attention
