// What a consumer warpgroup does in every pass: follow the steps, and compute tiles of scores.
#pragma once

#include "flash_disentangled_attention/producer.cuh"

namespace jaxops::flash {

template <class C>
class Consumer {
 protected:
  using Engine = typename C::Engine;
  using T = typename C::T;
  static constexpr int kPanels = C::kPanels;
  using Rows = Accumulator[kPanels];  // a warpgroup's 64 rows of an output

  __device__ Consumer(const Arguments<C>& arguments, Shared<C>& shared)
      : args_(arguments), problem_(arguments.problem), shared_(shared) {}

  // Calls `body()` at each item's first step. It must call `leave_item` at the last.
  template <class Body>
  __device__ __forceinline__ void for_each_item(Body body) {
    for (wait_for_step(); step_.tile != Step::kStop; wait_for_step()) {
      begin_item();
      body();
    }
    Engine::await_stores();
  }

  __device__ __forceinline__ void begin_item() {
    seat_.forget_lane();
    const Item item = announcement().item;
    const Place place = args_.place(item, item.first_tile + seat_.group);
    entry_ = place.entry, head_ = item.head, tile_ = place.tile;
    const Side& side = args_.own_side();
    const TokenStatistics& statistics = own_statistics();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int at = seat_.row(row);
      text_id_[row] = tile_ < side.tiles ? text_ids_of(side, entry_, tile_)[at] : 0;
      hash_[row] = problem_.seeds ? statistics.hash[at] : 0;
    }
  }

  __device__ bool has_tile() const { return step_.tile >= 0; }
  __device__ bool has(uint32_t flags) const { return step_.flags & flags; }

  // Calls `body()` for each of the item's tiles that this warpgroup needs. It must call
  // `next_step`.
  template <class Own, class Body>
  __device__ __forceinline__ void for_each_tile(const Own& own, Body body) {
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
        if (Engine::kStagesTables && !has(Step::kMasked | Step::kDrops | Step::kEndsWindow)) {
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
    seat_.forget_lane();
  }

  // `finish()` waits for the last products that read this step's tiles.
  template <class Finish>
  __device__ __forceinline__ void next_step(Finish finish) {
    const bool looks_ahead = C::kLooksAhead && !has(Step::kEndsWindow);
    Barrier& done = announcement().done;
    ++step_number_;
    if (looks_ahead) wait_for_step();
    finish();
    done.arrive();
    if (!looks_ahead) wait_for_step();
  }

  __device__ __forceinline__ void leave_item() {
    announcement().done.arrive();
    ++step_number_;
  }

  __device__ Band& band(BandIndex index) const { return shared_.bands[index][seat_.group]; }

  // Array 0 is q or k, and array 1 its companion.
  __device__ SharedTile other_tile(int array) const { return pooled(step_.slots[0], array); }
  __device__ SharedTile own_tile(int array) const {
    const int index = array * C::kGroups + seat_.group;
    return pooled(step_.own_slots[index / 2], index % 2);
  }

  __device__ const TokenStatistics& own_statistics() const {
    return *statistics_of(problem_, args_.own_side(), entry_, head_,
                          min(tile_, args_.own_side().tiles - 1));
  }

  __device__ const TokenStatistics& other_statistics() const { return announcement().statistics; }

  // Calls `body(element, row, values[its column])` for each element of the thread's share.
  template <class Value, class Body>
  __device__ __forceinline__ void with_columns(Accumulator& tile, const Value* values,
                                               Body body) const {
    const auto* pairs = reinterpret_cast<const Vector<Value, 2>*>(values + seat_.first_column());
#pragma unroll
    for (int column = 0; column < kTile; column += 8) {
      const Vector<Value, 2> pair = pairs[column / 2];
#pragma unroll
      for (int i = 0; i < 4; ++i) body(tile.at(i / 2, column + i % 2), i / 2, pair[i % 2]);
    }
  }

  // Computes the step's unscaled scores, but for a part that is the same along each row, which it
  // returns. `start_more` starts kMore further products, which may still be running afterwards.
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
    with_columns(tile, announcement().text_ids, [&](float& element, int row, int32_t id) {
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
    if constexpr (Engine::kStagesTables) {
      return pooled(step_.slots[1 + seat_.group + (kIsOwn ? 1 - half : half)], !kIsOwn);
    } else {
      const int64_t group = problem_.entries.group_of(entry_);
      const int ahead = step_.tile - tile_, block = (kIsOwn ? ahead : -ahead) + half - 1;
      const auto* data =
          args_.table_block(kSide, Distances(problem_, kSide, group), group, head_, block);
      return GlobalTile{reinterpret_cast<const Fragment*>(data)};
    }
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
    for (Accumulator& panel : rows) Engine::await(panel);
  }

  __device__ __forceinline__ static void scale(Rows& rows, Floats<2> factors) {
#pragma unroll
    for (Accumulator& panel : rows)
      panel.each([&](float& element, int row, int) { element *= factors[row]; });
  }

  // Rounds the rows and writes them to the own tokens' place in an output, by way of the band.
  __device__ __forceinline__ void write(int output, Rows& rows) {
    auto* staged = static_cast<uint16_t*>(band(kOwnBand).part_of(seat_));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const Fragments rounded = round_tile<T>(rows[panel]);
      Engine::await_stores();
#pragma unroll
      for (int i = 0; i < 4; ++i) store_fragment(staged, i, rounded.parts[i], seat_.lane);
      Engine::store_rows(staged, args_.outputs[output], entry_, tile_ * kTile + 16 * seat_.warp,
                         head_, panel * kTile);
    }
  }

  const Arguments<C>& args_;
  const Problem& problem_;
  Shared<C>& shared_;
  Seat seat_;
  Step step_;  // with this warpgroup's flags
  int entry_, head_, tile_;
  int edge_;  // of the last far step

 private:
  __device__ Announcement& announcement() const { return shared_.announcement(step_number_); }

  __device__ SharedTile pooled(int slot, int index) const {
    return {shared_address(shared_.pool[slot][index])};
  }

  __device__ __forceinline__ void wait_for_step() {
    announcement().ready.wait(shared_.lap_parity(step_number_));
    step_ = announcement().step;
    step_.flags = step_.flags_of(seat_.group);
  }

  __device__ static float half_of(uint32_t pair, int which) {
    return which ? unpack<T>(pair).y : unpack<T>(pair).x;
  }

  __device__ __forceinline__ Fragments skewed(const Accumulator& product, Shifter& shifter) const {
    return Band::skew(seat_, round_tile<T>(product, band_scale<T>(problem_)), shifter);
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
    band(kOwnBand).template store<kLower>(seat_, skewed(product, own_shifter_));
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
    C::kPass == kForward ? seat_.sync_group() : Engine::template await_stores<1>();
    Shifter shifter;
    Engine::template await<1>(product);
    other_band.store<kLower>(seat_, skewed(product, shifter));
    start(product, own, table_block<C::kOwn>(kUpper));
    Engine::template await<1>(scores);
    other_band.store<kUpper>(seat_, skewed(scores, shifter));
    seat_.sync_group();
    const Fragments other_term = other_band.by_column(seat_);
    scores.each([&](float& element, int row, int column) {
      element = grow * half_of(other_term.pair(column / 8 % 2, paired_order(column)), row);
    });
    Engine::template multiply_transposed<T, kPanels>(scores, own, other_tile(0), true);

    Engine::template await<1>(product);
    const Fragments upper = skewed(product, own_shifter_);
    own_band.store<kUpper>(seat_, upper);
    start_more();
    __syncwarp();  // a warp's rows of the own band are its alone
    const Fragments own_term = own_band.by_row(seat_);
    __syncwarp();
    own_band.store<kLower>(seat_, upper);
    Engine::template await<kMore>(scores);
    scores.each([&](float& element, int row, int column) {
      element += grow * half_of(own_term.pair(row, paired_order(column)), column / 8 % 2);
    });
  }

  // Beyond the tables' reach, each term is one number a token.
  template <class Own>
  __device__ __forceinline__ void face_edge(const Own& own) {
    edge_ = has(Step::kFarAfter) ? kAfter : kBefore;
    if constexpr (C::kFindsFarBias) other_last_row_ = repeated_last_row(C::kOther, 1 - edge_);
    if constexpr (C::kPass == kForward) {
      own_far_bias_ =
          as_if_banded<T>(problem_, row_dots<T>(own, repeated_last_row(C::kOwn, edge_)));
    } else {
      own_far_bias_ =
          generate<2>([&](int row) { return own_statistics().far_bias[edge_][seat_.row(row)]; });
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
          fetch_if<2>(channel < channels, row + channel + seat_.first_column()).bits[0];
    }
    return tile;
  }

  // Sets `bias` to the other tokens' term, and returns the own tokens'.
  __device__ __forceinline__ Floats<2> far_bias(Accumulator& bias) {
    // Where rows are queries, the softmax can add their term along with their other constants.
    constexpr bool kAddsOwn = C::kOwn == kKeys;
    if constexpr (C::kFindsFarBias) {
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

  uint32_t step_number_ = 0;
  Shifter own_shifter_;
  int32_t text_id_[2];
  uint32_t hash_[2];
  Floats<2> own_far_bias_;
  RegisterTile<kPanels> other_last_row_;
};

// `Worker` is the pass's consumer.
template <class C, class Worker>
__global__ __launch_bounds__(C::kThreads, C::kSizes.blocks_per_multiprocessor) void attend(
    const __grid_constant__ Arguments<C> arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  shared.init();
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < 4 * C::kGroups) {
    if constexpr (C::kGroups > 1) wgmma::grow_registers<C::kConsumerRegisters>();
    Worker(arguments, shared).run();
  } else {
    if constexpr (C::kGroups > 1) wgmma::shrink_registers<C::kProducerRegisters>();
    if (warp == 4 * C::kGroups) Producer<C>(arguments, shared).run();
  }
}

template <class C, class Worker>
void launch_pass(Arguments<C> arguments, cudaStream_t stream) {
  constexpr int kSharedLimit = (C::Engine::kStagesTables ? 227 : 99) * 1024;
  static_assert(sizeof(Shared<C>) <= kSharedLimit,
                "the smallest GPU of this engine has less shared memory");
  const Problem& problem = arguments.problem;
  arguments.scale_log2 = problem.scale * kLog2E;
  arguments.items_in_row = ceil_div(problem.sides[C::kOwn].tiles, C::kGroups);
  const Batch& entries = problem.entries;
  arguments.stacks_entries = C::kPass != kForward && problem.sides[0].tiles == 1 &&
                             problem.sides[1].tiles == 1 &&
                             (entries.groups == 1 || entries.group_size % C::kGroups == 0);
  const int rows = ceil_div(entries.size(), arguments.stacks_entries ? C::kGroups : 1);
  arguments.items = rows * problem.heads * arguments.items_in_row;
  // For sums that repeat, a block stays with one head and each warpgroup with one copy.
  const int copies = arguments.gradients.copies;
  const int blocks = copies > 1 ? problem.heads * (copies / C::kGroups)
                                : multiprocessors() * C::kSizes.blocks_per_multiprocessor;
  launch(attend<C, Worker>, {std::min(blocks, arguments.items), C::kThreads, sizeof(Shared<C>)},
         stream, arguments);
}

// Calls `body.operator()<T, panels>()`.
template <class Body>
void with_tile_type(const Problem& problem, Body body) {
  with_half_type(problem.values.dtype, [&]<class T>() {
    problem.panels() == 1 ? body.template operator()<T, 1>() : body.template operator()<T, 2>();
  });
}

}  // namespace jaxops::flash
