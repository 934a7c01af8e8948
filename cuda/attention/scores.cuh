// Tiles of scores: their position terms, their masks and their dropout.
#pragma once

#include "attention/consumer.cuh"

namespace jaxops::attention {

template <class C>
class Scorer : protected Consumer<C> {
 protected:
  using Base = Consumer<C>;
  using Base::args_, Base::entry_, Base::head_, Base::kPanels, Base::problem_, Base::thread_,
      Base::step_, Base::tile_;
  using Base::stage, Base::band, Base::has, Base::has_tile, Base::next_step, Base::other_statistics,
      Base::other_tile, Base::own_statistics, Base::pooled;
  using typename Base::Engine, typename Base::T;

  __device__ Scorer(const Arguments<C>& arguments, Shared<C>& shared) : Base(arguments, shared) {}

  // Calls `body()` for each of the item's tiles that this warpgroup needs. It must call
  // `next_step`.
  template <class Own, class Body>
  __device__ __forceinline__ void for_each_tile(const Own& own, Body body) {
    read_own_tokens();
    do {
      const uint32_t flags = step_.flags;
      // Each branch gets its own copy of the body, less what the flags rule out.
      if (has(Step::kNear)) {
        start_run(own);
        for (bool goes_on = true; goes_on;) {
          goes_on = !has(Step::kEndsRun);
          __builtin_assume(has(Step::kNear));
          body();
        }
      } else if (has(Step::kFar)) {
        face_edge(own);
        if (!has(Step::kMasked | Step::kDrops | Step::kEndsWindow)) {
          do {
            step_.flags = Step::kFar;
            body();
          } while (step_.flags == flags);
        } else {
          do {
            step_.flags &= ~(Step::kNear | Step::kStartsRun);
            body();
          } while (step_.flags == flags);
        }
      } else {
        next_step([] {});
      }
    } while (has_tile());
    thread_.forget_lane();
  }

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

  // Computes the step's unscaled scores, but for a part that is the same along each row, which it
  // returns. `start_more` starts kMore further matmuls, which may still be running afterwards.
  template <int kMore, class Own, class StartMore>
  __device__ __forceinline__ Floats<2> find_scores(Accumulator& scores, const Own& own,
                                                   StartMore start_more) {
    if (has(Step::kNear)) {
      near_scores<kMore>(scores, own, start_more);
      return {};
    }
    const Floats<2> of_rows = far_bias(scores);
    Engine::template multiply_transposed<T, kPanels>(scores, own, other_tile(0), true);
    start_more();
    Engine::template await<kMore>(scores);
    return of_rows;
  }

  // Replaces the elements whose two tokens are not of one text. They may hold NaN.
  __device__ __forceinline__ void mask(Accumulator& tile, float filler) const {
    with_columns(tile, stage().text_ids, [&](float& element, int row, int32_t id) {
      if (id != text_id_[row] || id == 0) element = filler;
    });
  }

  // The product of two random odd numbers is as good as a hash of the pair, in its high bits.
  __device__ bool is_dropped(int row, uint32_t column_hash) const {
    return hash_[row] * column_hash < problem_.dropout_threshold;
  }

  __device__ __forceinline__ void drop(Accumulator& tile) const {
    with_columns(tile, other_statistics().hash, [&](float& element, int row, uint32_t hash) {
      if (is_dropped(row, hash)) element = 0;
    });
  }

  // A block of the step's window of either table.
  template <SideIndex kSide>
  __device__ __forceinline__ auto table_block(Half half) const {
    constexpr bool kIsOwn = kSide == C::kOwn;
    if constexpr (C::kIsTiny) {
      return pooled(C::kSizes.slots + step_.tile + (kIsOwn ? half : 1 - half), !kIsOwn);
    } else if constexpr (Engine::kStagesTables) {
      return pooled(step_.slots[1 + thread_.group + (kIsOwn ? 1 - half : half)], !kIsOwn);
    } else {
      const int64_t group = problem_.entries.group_of(entry_);
      const int ahead = step_.tile - tile_, block = (kIsOwn ? ahead : -ahead) + half - 1;
      const auto* data =
          args_.table_block(kSide, Distances(problem_, kSide, group), group, head_, block);
      return GlobalTile{reinterpret_cast<const Fragment*>(data)};
    }
  }

  int edge_;  // of the last far step

 private:
  __device__ __forceinline__ void read_own_tokens() {
    const Side& side = args_.own_side();
    const TokenStatistics& statistics = own_statistics();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int at = thread_.row(row);
      text_id_[row] = side.text_id(entry_, tile_ * kTile + at);
      hash_[row] = problem_.seeds ? statistics.hash[at] : 0;
    }
  }

  __device__ static float half_of(uint32_t pair, int which) {
    return which ? unpack<T>(pair).y : unpack<T>(pair).x;
  }

  __device__ __forceinline__ Fragments skewed(const Accumulator& product, Shifter& shifter) const {
    return Band::skew(thread_, round_tile<T>(product, band_scale<T>(problem_)), shifter);
  }

  // The own tokens stay, so within a run one step's upper product is the next step's lower one.
  template <class Own>
  __device__ __forceinline__ void start_run(const Own& own) {
    Accumulator product;
    Engine::template multiply_transposed<T, kPanels>(product, own, table_block<C::kOwn>(kLower),
                                                     false);
    Engine::await(product);
    Engine::await_stores();
    own_shifter_ = {};
    band(kOwnBand).template store<kLower>(thread_, skewed(product, own_shifter_));
  }

  // Each position term is one side's tokens times its table's window, read back along diagonals.
  // While one product goes through its band, the next is running.
  template <int kMore, class Own, class StartMore>
  __device__ __forceinline__ void near_scores(Accumulator& scores, const Own& own,
                                              StartMore start_more) {
    Band &own_band = band(kOwnBand), &other_band = band(kOtherBand);
    const float grow = 1 / band_scale<T>(problem_);
    const auto start = [&](Accumulator& product, const auto& tokens, auto block) {
      Engine::template multiply_transposed<T, kPanels>(product, tokens, block, false);
    };
    Accumulator product;
    const SharedTile other = other_tile(0);
    start(product, other, table_block<C::kOther>(kLower));
    start(scores, other, table_block<C::kOther>(kUpper));
    // The other band must be free: of its readers, or of the sums that it has held since.
    C::kPass == kForward ? thread_.sync_group() : Engine::template await_stores<1>();
    Shifter shifter;
    Engine::template await<1>(product);
    other_band.store<kLower>(thread_, skewed(product, shifter));
    start(product, own, table_block<C::kOwn>(kUpper));
    Engine::template await<1>(scores);
    other_band.store<kUpper>(thread_, skewed(scores, shifter));
    thread_.sync_group();
    const Fragments other_term = other_band.by_column(thread_);
    scores.each([&](float& element, int row, int column) {
      element = grow * half_of(other_term.pair(column / 8 % 2, paired_order(column)), row);
    });
    Engine::template multiply_transposed<T, kPanels>(scores, own, other_tile(0), true);

    Engine::template await<1>(product);
    const Fragments upper = skewed(product, own_shifter_);
    own_band.store<kUpper>(thread_, upper);
    start_more();
    __syncwarp();  // a warp's rows of the own band are its alone
    const Fragments own_term = own_band.by_row(thread_);
    __syncwarp();
    own_band.store<kLower>(thread_, upper);
    Engine::template await<kMore>(scores);
    scores.each([&](float& element, int row, int column) {
      element += grow * half_of(own_term.pair(row, paired_order(column)), column / 8 % 2);
    });
  }

  // Beyond the tables' reach, each term is one number a token.
  template <class Own>
  __device__ __forceinline__ void face_edge(const Own& own) {
    edge_ = has(Step::kFarAfter) ? kAfter : kBefore;
    if constexpr (C::kIsSmall) other_last_row_ = repeated_last_row(C::kOther, 1 - edge_);
    if constexpr (C::kPass == kForward) {
      const Floats<2> dots = row_dots<T>(own, repeated_last_row(C::kOwn, edge_));
      // Padding's may be infinite, and it is added after the mask.
      own_far_bias_ = as_if_banded<T>(
          problem_, generate<2>([&](int row) { return text_id_[row] ? dots[row] : 0; }));
    } else {
      own_far_bias_ =
          generate<2>([&](int row) { return own_statistics().far_bias[edge_][thread_.row(row)]; });
    }
  }

  __device__ __forceinline__ RegisterTile<kPanels> repeated_last_row(SideIndex side,
                                                                     int edge) const {
    const T* row = last_row_of<T>(problem_, side, problem_.entries.group_of(entry_), head_, edge);
    const int channels = problem_.sides[side].table ? problem_.head_dim : 0;
    RegisterTile<kPanels> tile;
#pragma unroll
    for (int channel = 0; channel < kPanels * kTile; channel += 8) {
      Fragment& part = tile.panels[channel / kTile].parts[channel % kTile / 16];
      part[channel % 16 / 4] = part[channel % 16 / 4 + 1] =
          fetch_if<2>(channel < channels, row + channel + thread_.first_column()).bits[0];
    }
    return tile;
  }

  // Sets `bias` to the other tokens' term, and returns the own tokens'.
  __device__ __forceinline__ Floats<2> far_bias(Accumulator& bias) {
    // Where rows are queries, the softmax can add their term along with their other constants.
    constexpr bool kAddsOwn = C::kOwn == kKeys;
    if constexpr (C::kIsSmall) {
      Engine::template multiply_transposed<T, kPanels>(bias, other_last_row_, other_tile(0), false);
      Engine::await(bias);
#pragma unroll
      for (int i = 0; i < 32; i += 4) {
        const Floats<2> pair = as_if_banded<T>(problem_, {bias.values[i], bias.values[i + 1]});
#pragma unroll
        for (int j = 0; j < 4; ++j) bias.values[i + j] = pair[j % 2];
      }
    } else {
      with_columns(bias, other_statistics().far_bias[1 - edge_],
                   [&](float& element, int row, float other) {
                     element = kAddsOwn ? other + own_far_bias_[row] : other;
                   });
    }
    return kAddsOwn ? Floats<2>{} : own_far_bias_;
  }

  Shifter own_shifter_;
  int32_t text_id_[2];
  uint32_t hash_[2];
  Floats<2> own_far_bias_;
  RegisterTile<kPanels> other_last_row_;
};

}  // namespace jaxops::attention
