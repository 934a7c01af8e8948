// The backward pass of one side. With P the softmax, dP = d_out v^T and dS = P (dP - baseline):
//
//   d_own   = dS other + (dS by distance) table
//   d_table = (dS by distance)^T own
//   d_v     = P^T d_out, when the keys are the own side
//
// Running it for each side computes the scores twice, but no token's gradient needs an atomic.
#pragma once

#include <functional>

#include "flash_disentangled_attention/consumer.cuh"

namespace jaxops::flash {

template <class C>
class Backward : Consumer<C> {
  using Base = Consumer<C>;
  using Base::args_, Base::problem_, Base::rings_, Base::seat_, Base::step_, Base::kPanels;
  using typename Base::Engine, typename Base::T, typename Base::Rows;
  static constexpr bool kOwnsKeys = C::kOwn == kKeys;

 public:
  __device__ Backward(const Arguments<C>& arguments, Shared<C>& shared)
      : Base(arguments, shared), band_(shared.gradient_bands[seat_.group]) {}

  __device__ __forceinline__ void run() {
    while (this->begin_item()) {
      Rows d_own = {}, d_values = {};
      if (step_.kind != Step::kEmpty) {
        locate_item();
        do {
          take_step(d_own, d_values);
        } while (this->next_step());
        add_far_terms(d_own);
        rings_.own.release();
      }
      this->write(wanted().d_tokens, d_own, {problem_.scale, problem_.scale});
      if constexpr (kOwnsKeys) {
        this->write(args_.gradients.d_values, d_values,
                    {problem_.dropout_boost, problem_.dropout_boost});
      }
    }
  }

 private:
  __device__ const SideGradients& wanted() const { return args_.gradients.sides[C::kOwn]; }
  __device__ SharedTile own_tile(int array = 0) const {
    return rings_.own[0][seat_.group][array].tile();
  }

  __device__ __forceinline__ void locate_item() {
    const int64_t group = problem_.entries.group_of(this->entry_);
    const int copy =
        args_.gradients.copies > 1 ? blockIdx.x / problem_.heads * C::kGroups + seat_.group : 0;
    sums_ = wanted().sums + sums_index(problem_, args_.gradients, group, this->head_, copy);
    first_block_ = Distances(problem_, C::kOwn, group).first_block;
    far_sums_[kBefore] = far_sums_[kAfter] = {};
    if constexpr (!kOwnsKeys) {
      const TokenStatistics& statistics = this->own_statistics();
      lse_log2_ = generate<2>([&](int row) { return statistics.lse_log2[seat_.row(row)]; });
      baseline_ = generate<2>([&](int row) { return statistics.baseline[seat_.row(row)]; });
    }
  }

  // Calls `body(element, a statistic of its query)` for each element.
  template <class Body>
  __device__ __forceinline__ void with_queries(Accumulator& tile, const float* of_other,
                                               const Floats<2>& of_own, Body body) const {
    if constexpr (kOwnsKeys) {
      this->with_columns(tile, of_other,
                         [&](float& element, int, float value) { body(element, value); });
    } else {
      tile.each([&](float& element, int row, int) { body(element, of_own[row]); });
    }
  }

  __device__ __forceinline__ void take_step(Rows& d_own, Rows& d_values) {
    const SharedTile other = rings_.other[0].tile(), companion = rings_.other[1].tile();
    Accumulator weights, d_scores;
    this->start_scores(weights, own_tile(), other);
    Engine::template multiply_transposed<T, kPanels>(d_scores, own_tile(1), companion, false);

    Engine::template await<1>(weights);
    const float scale = problem_.scale * kLog2E;
    with_queries(weights, this->other_statistics().lse_log2, lse_log2_,
                 [&](float& score, float lse) { score = fast_exp2(score * scale - lse); });
    Engine::await(d_scores);
    if (problem_.seeds) this->drop(d_scores);
    with_queries(d_scores, this->other_statistics().baseline, baseline_,
                 [&](float& d_weight, float baseline) {
                   d_weight = d_weight * problem_.dropout_boost - baseline;
                 });
    d_scores.each([&](float& element, int row, int column) { element *= weights.at(row, column); });
    if (this->is_masked()) this->mask(d_scores, 0);

    const Step::Kind kind = step_.kind;
    if (kind != Step::kNear) sum_far_tile(d_scores);
    const Fragments rounded = round_tile<T>(d_scores);
    if constexpr (kOwnsKeys) {
      if (this->is_masked()) this->mask(weights, 0);
      if (problem_.seeds) this->drop(weights);
      this->accumulate(d_values, round_tile<T>(weights), companion);
    }
    this->accumulate(d_own, rounded, other);
    if (kind == Step::kNear) {
      if (step_.flags & Step::kStartsRun) band_.template store<kUpper>(seat_, Fragments{});
      band_.template store<kLower>(seat_, rounded);
    }
    this->await(d_own);
    if constexpr (kOwnsKeys) this->await(d_values);
    rings_.other.release();
    rings_.other.release();
    if (kind != Step::kNear) return;

    const int ahead = step_.tile - this->tile_;
    use_band(d_own, ahead);
    this->slide_window();
    band_.template store<kUpper>(seat_, rounded);
    if (step_.flags & Step::kEndsRun) {
      // No tile follows to complete the last block.
      band_.template store<kLower>(seat_, Fragments{});
      use_band(d_own, ahead + 1);
      this->close_window();
    }
  }

  // The band holds the whole lower block of a tile that lies `ahead` tiles ahead.
  __device__ __forceinline__ void use_band(Rows& d_own, int ahead) {
    seat_.sync_group();
    const Fragments by_token = band_.by_token(seat_), by_distance = band_.by_distance(seat_);
    this->accumulate(d_own, by_token, this->template table_block<C::kOwn>(kLower, ahead));
    float* block = sums_ + (ahead - 1 - first_block_) * (kPanels * kPanelSize);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Accumulator d_table;
      Engine::template multiply<T>(d_table, by_distance, own_tile().panel(panel), false);
      if (panel == 0) seat_.sync_group();  // all have read the band
      Engine::await(d_table);
      if (!wanted().d_table) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        atomic_add(block + panel * kPanelSize +
                       accumulator_order(seat_.row(0), 8 * i + seat_.first_column()),
                   generate<4>([&](int j) { return d_table.values[4 * i + j]; }));
      }
    }
    this->await(d_own);
  }

  // All of a far tile has one slot, so only the sums of its rows matter to the tables.
  __device__ __forceinline__ void sum_far_tile(Accumulator& d_scores) {
    const auto sums = generate<2>([&](int row) { return d_scores.fold(row, std::plus<float>()); });
    if (step_.kind == Step::kFarBefore) {
      far_sums_[kBefore] = far_sums_[kBefore] + sums;
    } else {
      far_sums_[kAfter] = far_sums_[kAfter] + sums;
    }
  }

  __device__ __forceinline__ void add_far_terms(Rows& d_own) {
    const Weight& table = args_.own_side().table;
#pragma unroll 1
    for (int edge = kBefore; edge <= kAfter; ++edge) {
      const Floats<2> shares = edge == kBefore ? far_sums_[kBefore] : far_sums_[kAfter];
      if (!table || __all_sync(kWholeWarp, shares[0] == 0 && shares[1] == 0)) continue;
      const Floats<2> sums{quad_sum(shares[0]), quad_sum(shares[1])};
      const int64_t group = problem_.entries.group_of(this->entry_);
      const int slot = Distances(problem_, C::kOwn, group).edge_slot(problem_, edge);
      const T* last_row = table.of(group).as<T>() + row_index(problem_, 0, 0, slot, this->head_);
      float* d_last_row =
          sums_ + problem_.blocks * (kPanels * kPanelSize) + (edge * 4 + seat_.warp) * kTile;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Fragments own = own_tile().panel(panel).rows_of(seat_.warp);
        d_own[panel].each([&](float& element, int row, int column) {
          const int channel = panel * kTile + seat_.first_column() + column;
          element +=
              sums[row] * fetch_if<1>(channel < problem_.head_dim, last_row + channel).floats()[0];
        });
#pragma unroll
        for (int column = 0; column < kTile; column += 8) {
          const float2 upper = unpack<T>(own.pair(0, column)),
                       lower = unpack<T>(own.pair(1, column));
          const Floats<2> sum{sum_over_quads(sums[0] * upper.x + sums[1] * lower.x),
                              sum_over_quads(sums[0] * upper.y + sums[1] * lower.y)};
          if (wanted().d_table && seat_.lane < 4) {
            atomic_add(d_last_row + panel * kPanelSize + seat_.first_column() + column, sum);
          }
        }
      }
    }
  }

  __device__ static float sum_over_quads(float x) {
#pragma unroll
    for (int step = 4; step < kWarpSize; step *= 2) x += __shfl_xor_sync(kWholeWarp, x, step);
    return x;
  }

  GradientBand& band_;
  float* sums_;
  int first_block_;
  Floats<2> far_sums_[2];          // by Edge, the thread's share of each of its rows
  Floats<2> lse_log2_, baseline_;  // of the own queries
};

template <class Engine>
void backward(const Problem& problem, const Gradients& gradients, cudaStream_t stream) {
  using Source = typename Engine::Source;
  const int queries = problem.sides[kQueries].length, keys = problem.sides[kKeys].length;
  const Source q(problem, problem.sides[kQueries].tokens, queries),
      d_out(problem, gradients.rounded_d_out, queries);
  const Source k(problem, problem.sides[kKeys].tokens, keys), v(problem, problem.values, keys);
  with_tile_type(problem, [&]<class T, int kPanels>() {
    using OfQueries = Config<Engine, T, kPanels, kQueryGradients>;
    using OfKeys = Config<Engine, T, kPanels, kKeyGradients>;
    if (gradients.needs(kQueries)) {
      launch_pass<OfQueries, Backward<OfQueries>>({{q, d_out}, {k, v}, problem, gradients}, stream);
    }
    if (gradients.needs(kKeys)) {
      launch_pass<OfKeys, Backward<OfKeys>>({{k, v}, {q, d_out}, problem, gradients}, stream);
    }
  });
}

}  // namespace jaxops::flash
