// The backward pass of one side. With P the softmax, dP = d_out v^T and dS = P (dP - delta):
//
//   d_own   = dS other + (dS by distance) table
//   d_table = (dS by distance)^T own
//   d_v     = P^T d_out, when the keys are the own side
//
// Running it for each side computes the scores twice, but no token's gradient needs an atomic.
#pragma once

#include <functional>

#include "attention/launch.cuh"
#include "attention/scores.cuh"

namespace jaxops::attention {

template <class C>
class Backward : Scorer<C> {
  using Base = Scorer<C>;
  using Base::args_, Base::problem_, Base::thread_, Base::step_, Base::kPanels, Base::has,
      Base::own_tile, Base::other_tile;
  using typename Base::Engine, typename Base::T, typename Base::Rows;
  static constexpr bool kOwnsKeys = C::kOwn == kKeys;

 public:
  __device__ Backward(const Arguments<C>& arguments, Shared<C>& shared)
      : Base(arguments, shared), band_(shared.gradient_bands[thread_.group]) {}

  __device__ __forceinline__ void run() {
    this->for_each_item([&]() __attribute__((always_inline)) {
      Rows d_own = {}, d_values = {};
      if (this->has_tile()) {
        locate_item();
        find_operands();
        this->for_each_tile(own_,
                            [&]() __attribute__((always_inline)) { take_step(d_own, d_values); });
        add_far_terms(d_own);
      }
      this->leave_item();
      if (wanted().d_tokens) write(0, d_own, problem_.scale);
      if (kOwnsKeys && args_.gradients.d_values) write(1, d_values, problem_.dropout_boost);
    });
  }

 private:
  __device__ const SideGradients& wanted() const { return args_.gradients.sides[C::kOwn]; }

  __device__ __forceinline__ void write(int output, Rows& rows, float factor) {
    this->scale(rows, {factor, factor});
    Base::write(output, rows);
  }

  __device__ __forceinline__ void find_operands() {
    if constexpr (C::kOwnInRegisters) {
      own_ = {own_tile(0), thread_}, companion_ = {own_tile(1), thread_};
    } else {
      own_ = own_tile(0), companion_ = own_tile(1);
    }
  }

  __device__ __forceinline__ void locate_item() {
    const int64_t group = problem_.entries.group_of(this->entry_);
    const int copy =
        args_.gradients.copies > 1 ? blockIdx.x / problem_.heads * C::kGroups + thread_.group : 0;
    sums_ = wanted().sums + sums_index(problem_, args_.gradients, group, this->head_, copy);
    first_block_ = Distances(problem_, C::kOwn, group).first_block;
    far_sums_[kBefore] = far_sums_[kAfter] = {};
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
    if constexpr (!C::kOwnInRegisters) thread_.forget_lane(), find_operands();
    Accumulator weights, d_scores;
    const Floats<2> of_rows = this->template find_scores<1>(weights, own_, [&] {
      Engine::template multiply_transposed<T, kPanels>(d_scores, companion_, other_tile(1), false);
    });
    const float scale = args_.scale_log2;
    with_queries(weights, this->other_statistics().lse_log2, lse_log2_,
                 [&](float& score, int row, float lse) {
                   if (!kOwnsKeys) lse -= of_rows[row] * scale;
                   score = fast_exp2(score * scale - lse);
                 });
    Engine::await(d_scores);
    if (has(Step::kDrops)) this->drop(d_scores);
    with_queries(d_scores, this->other_statistics().delta, delta_,
                 [&](float& d_weight, int, float delta) {
                   d_weight = d_weight * problem_.dropout_boost - delta;
                 });
    d_scores.each([&](float& element, int row, int column) { element *= weights.at(row, column); });
    if (has(Step::kMasked)) this->mask(d_scores, 0);

    const Fragments rounded = round_tile<T>(d_scores);
    if constexpr (kOwnsKeys) {
      if (has(Step::kMasked)) this->mask(weights, 0);
      if (has(Step::kDrops)) this->drop(weights);
      this->accumulate(d_values, round_tile<T>(weights), other_tile(1));
    }
    this->accumulate(d_own, rounded, other_tile(0));
    const auto finish = [&] {
      this->await(d_own);
      if constexpr (kOwnsKeys) this->await(d_values);
    };
    if (!has(Step::kNear)) {
      sum_far_tile(d_scores);
      return this->next_step(finish);
    }
    // Tiles of zeros stand for those that a run lacks at either end.
    if (has(Step::kStartsRun)) {
      Engine::order_stores();  // an earlier run may have added to the same blocks
      band_.push(thread_, {});
    }
    band_.push(thread_, rounded);
    finish();
    use_band(d_own, kLower);
    if (has(Step::kEndsRun)) {
      thread_.sync_group();  // all have read the band
      band_.push(thread_, {});
      use_band(d_own, kUpper);
    }
    this->next_step([] {});
  }

  // For the block of the window that the band has just completed.
  __device__ __forceinline__ void use_band(Rows& d_own, Half half) {
    thread_.sync_group();
    const Fragments by_token = band_.by_token(thread_), by_distance = band_.by_distance(thread_);
    // Short texts leave most distances without a gradient.
    const bool adds = wanted().d_table && __any_sync(kWholeWarp, by_distance.any());
    float* block =
        sums_ + (step_.tile - this->tile_ + half - 1 - first_block_) * (kPanels * kPanelSize);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Accumulator d_table;
      Engine::template multiply<T>(d_table, by_distance, own_tile(0).panel(panel), false);
      Engine::template multiply<T>(d_own[panel], by_token,
                                   this->template table_block<C::kOwn>(half).panel(panel), true);
      Engine::template await<1>(d_table);
      if (!adds) continue;
      Engine::add_rows(block + panel * kPanelSize + accumulator_order(kWarpRows * thread_.warp, 0),
                       d_table, thread_.lane, [&](int i) {
                         return this->band(i ? kSpareBand : kOtherBand).part_of(thread_);
                       });
    }
    this->await(d_own);
  }

  // All of a far tile has one slot, so only the sums of its rows matter to the tables.
  __device__ __forceinline__ void sum_far_tile(Accumulator& d_scores) {
    const auto sums = generate<2>([&](int row) { return d_scores.fold(row, std::plus<float>()); });
    if (this->edge_ == kBefore) {
      far_sums_[kBefore] = far_sums_[kBefore] + sums;
    } else {
      far_sums_[kAfter] = far_sums_[kAfter] + sums;
    }
  }

  __device__ __forceinline__ void add_far_terms(Rows& d_own) {
#pragma unroll 1
    for (int edge = kBefore; edge <= kAfter; ++edge) {
      const Floats<2> shares = edge == kBefore ? far_sums_[kBefore] : far_sums_[kAfter];
      if (!args_.own_side().table || __all_sync(kWholeWarp, shares[0] == 0 && shares[1] == 0))
        continue;
      const Floats<2> sums{quad_sum(shares[0]), quad_sum(shares[1])};
      const int64_t group = problem_.entries.group_of(this->entry_);
      const T* last_row = last_row_of<T>(problem_, C::kOwn, group, this->head_, edge);
      float* d_last_row =
          sums_ + problem_.blocks * (kPanels * kPanelSize) + (edge * 4 + thread_.warp) * kTile;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Fragments own = own_tile(0).panel(panel).rows_of(thread_);
        d_own[panel].each([&](float& element, int row, int column) {
          const int channel = panel * kTile + thread_.first_column() + column;
          element +=
              sums[row] * fetch_if<1>(channel < problem_.head_dim, last_row + channel).floats()[0];
        });
#pragma unroll
        for (int column = 0; column < kTile; column += 8) {
          const float2 upper = unpack<T>(own.pair(0, column)),
                       lower = unpack<T>(own.pair(1, column));
          const Floats<2> sum = sum_across<4>(Floats<2>{upper.x, upper.y} * sums[0] +
                                              Floats<2>{lower.x, lower.y} * sums[1]);
          if (wanted().d_table && thread_.lane < 4) {
            atomic_add(d_last_row + panel * kPanelSize + thread_.first_column() + column, sum);
          }
        }
      }
    }
  }

  std::conditional_t<C::kOwnInRegisters, RegisterTile<kPanels>, SharedTile> own_, companion_;
  GradientBand band_;
  float* sums_;
  int first_block_;
  Floats<2> far_sums_[2];       // by Edge, the thread's share of each of its rows
  Floats<2> lse_log2_, delta_;  // of the own queries
};

template <class Engine>
void backward(const Problem& problem, const Gradients& gradients, cudaStream_t stream) {
  using Tensor = typename Engine::Tensor;
  const int queries = problem.sides[kQueries].length, keys = problem.sides[kKeys].length;
  const Tensor q(problem, problem.sides[kQueries].tokens, queries),
      d_out(problem, gradients.rounded_d_out, queries);
  const Tensor k(problem, problem.sides[kKeys].tokens, keys), v(problem, problem.values, keys);
  const Tensor d_q(problem, gradients.sides[kQueries].d_tokens, queries, kWarpRows),
      d_k(problem, gradients.sides[kKeys].d_tokens, keys, kWarpRows),
      d_v(problem, gradients.d_values, keys, kWarpRows);
  with_tile_type(problem, [&]<class T, int kPanels>() {
    using OfQueries = Config<Engine, T, kPanels, kQueryGradients>;
    using OfKeys = Config<Engine, T, kPanels, kKeyGradients>;
    if (gradients.needs(kQueries)) {
      launch_pass<OfQueries, Backward<OfQueries>>({{q, d_out}, {k, v}, {d_q}, problem, gradients},
                                                  stream);
    }
    if (gradients.needs(kKeys)) {
      launch_pass<OfKeys, Backward<OfKeys>>({{k, v}, {q, d_out}, {d_k, d_v}, problem, gradients},
                                            stream);
    }
  });
}

}  // namespace jaxops::attention
