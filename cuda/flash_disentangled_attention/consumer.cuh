// What a consumer warpgroup does in every pass: follow the steps, and compute tiles of scores.
#pragma once

#include "flash_disentangled_attention/ampere.cuh"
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
      : args_(arguments), problem_(arguments.problem), shared_(shared), rings_(shared) {}

  __device__ __forceinline__ void wait_for_step() {
    StepSlot& slot = rings_.steps[0];
    slot.ready.wait(rings_.steps.lap_parity());
    step_ = slot.step;
  }

  // Leaves the current step, and waits for the item's next one. False if there is none.
  __device__ __forceinline__ bool next_step() {
    rings_.steps.release();
    if (step_.flags & Step::kEndsItem) return false;
    wait_for_step();
    return true;
  }

  // Waits for the first step of the next item. False if there is none.
  __device__ __forceinline__ bool begin_item() {
    wait_for_step();
    if (step_.kind == Step::kStop) return false;
    const Item item = rings_.steps[0].item;
    entry_ = item.entry, head_ = item.head, tile_ = item.first_tile + seat_.group;
    const Side& side = args_.own_side();
    const TokenStatistics& statistics = own_statistics();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int at = seat_.row(row);
      text_id_[row] = tile_ < side.tiles
                          ? side.text_ids[(int64_t{entry_} * side.tiles + tile_) * kTile + at]
                          : 0;
      hash_[row] = problem_.seeds ? statistics.hash[at] : 0;
    }
    far_edge_ = carried_for_ = -1;
    if (step_.kind == Step::kEmpty) rings_.steps.release();
    return true;
  }

  __device__ const TokenStatistics& own_statistics() const {
    return *statistics_of(problem_, args_.own_side(), entry_, head_,
                          min(tile_, args_.own_side().tiles - 1));
  }

  __device__ const TokenStatistics& other_statistics() const { return rings_.steps[0].statistics; }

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

  // Starts to compute the unscaled scores of the current step.
  template <class Own>
  __device__ __forceinline__ void start_scores(Accumulator& scores, const Own& own,
                                               SharedTile other) {
    if (kind() == Step::kNear) {
      near_bias(scores, own, other);
    } else {
      if constexpr (C::kPass == kForward) pass_over_tables();
      far_bias(scores);
    }
    Engine::template multiply_transposed<T, kPanels>(scores, own, other, true);
  }

  __device__ Step::Kind kind() const { return step_.kind_for(seat_.group); }
  __device__ bool is_masked() const { return step_.is_masked_for(seat_.group); }

  // Replaces the elements whose two tokens are not of one text. They may hold NaN.
  __device__ __forceinline__ void mask(Accumulator& tile, float filler) const {
    with_columns(tile, rings_.steps[0].text_ids, [&](float& element, int row, int32_t id) {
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

  // A block of the window of either table, for a tile that lies `ahead` tiles ahead.
  template <SideIndex kSide>
  __device__ __forceinline__ auto table_block(Half half, int ahead) const {
    constexpr bool kIsOwn = kSide == C::kOwn;
    if constexpr (Engine::kStagesTables) {
      const auto& pair = rings_.tables[kIsOwn ? half : 1 - half];
      return (kIsOwn ? pair.own : pair.other).tile();
    } else {
      const int64_t group = problem_.entries.group_of(entry_);
      const int block = (kIsOwn ? ahead : -ahead) + half - 1;
      const auto* data =
          args_.table_block(kSide, Distances(problem_, kSide, group), group, head_, block);
      return GlobalTile{reinterpret_cast<const Fragment*>(data)};
    }
  }

  // A run starts with kGroups + 1 blocks in the ring, and each step brings one more. A warpgroup
  // passes over those that only others need, so that its window is the oldest two that it holds.
  __device__ __forceinline__ void open_window() {
    if (step_.flags & Step::kStartsRun) release_tables(C::kGroups - 1 - seat_.group);
  }
  __device__ __forceinline__ void slide_window() { release_tables(1); }
  __device__ __forceinline__ void close_window() {
    if (step_.flags & Step::kEndsRun) release_tables(1 + seat_.group);
  }

  __device__ __forceinline__ void release_tables(int count) {
    if constexpr (Engine::kStagesTables) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) rings_.tables.release();
    }
  }

  // For a step in which this warpgroup has no use for the tables.
  __device__ __forceinline__ void pass_over_tables() {
    if (step_.kind != Step::kNear) return;
    open_window();
    slide_window();
    close_window();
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

  // Writes each row times its factor to the own tokens' place in `to`, if that is present.
  __device__ __forceinline__ void write(Array to, Rows& rows, Floats<2> factors) {
    if (!to) return;
    const int length = args_.own_side().length, first_token = tile_ * kTile + seat_.warp * 16;
    const int64_t corner = row_index(problem_, length, entry_, first_token, head_);
    const int stride = problem_.heads * problem_.head_dim;
    const auto exists = [&](int row, int channel) {
      return first_token + row < length && channel < problem_.head_dim;
    };
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Accumulator& tile = rows[panel];
      tile.each([&](float& element, int row, int) { element *= factors[row]; });
      if (C::kPass == kForward && to.dtype == Dtype::kFloat32) {
#pragma unroll
        for (int i = 0; i < 32; i += 2) {
          const int row = seat_.lane / 4 + i / 2 % 2 * 8;
          const int channel = panel * kTile + i / 4 * 8 + seat_.first_column();
          const Floats<2> pair{tile.values[i], tile.values[i + 1]};
          if (exists(row, channel)) store(to.as<float>() + corner + row * stride + channel, pair);
        }
        continue;
      }
      // By way of this warp's rows of the band, so that each store is 16 bytes.
      uint16_t* staged = shared_.own_bands[seat_.group].rows_of(seat_);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_fragment<Band::kPitch>(staged + 16 * i, round_part<T>(tile, i), seat_.lane);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 4 * i + seat_.lane / 8, column = seat_.lane % 8 * 8,
                  channel = panel * kTile + column;
        const uint4 chunk = *reinterpret_cast<const uint4*>(staged + row * Band::kPitch + column);
        if (exists(row, channel))
          *reinterpret_cast<uint4*>(to.as<T>() + corner + row * stride + channel) = chunk;
      }
    }
  }

  const Arguments<C>& args_;
  const Problem& problem_;
  Shared<C>& shared_;
  Rings<C> rings_;
  const Seat seat_;
  Step step_;
  int entry_, head_, tile_;

 private:
  // A position term is one side's tokens times its table's window, read back along diagonals.
  template <class Own>
  __device__ __forceinline__ void near_bias(Accumulator& bias, const Own& own, SharedTile other) {
    const float shrink = band_scale<T>(problem_), grow = 1 / shrink;
    const int ahead = step_.tile - tile_;
    Band &own_band = shared_.own_bands[seat_.group], &other_band = shared_.other_bands[seat_.group];
    const auto start = [&](Accumulator& product, const auto& tokens, auto block) {
      Engine::template multiply_transposed<T, kPanels>(product, tokens, block, false);
    };
    const auto rounded = [&](const Accumulator& product) {
      return [&](int part) { return round_part<T>(product, part, shrink); };
    };
    const auto carried = [&](int part) { return carried_.parts[part]; };

    Accumulator first, second;
    open_window();
    // The own tokens stay, so one step's upper product is the next step's lower one.
    if (carried_for_ != step_.tile) {
      start(first, own, table_block<C::kOwn>(kLower, ahead));
      Engine::await(first);
      carried_ = round_tile<T>(first, shrink);
    }
    start(first, other, table_block<C::kOther>(kLower, ahead));
    __syncwarp();  // a warp's rows of the own band are its alone
    own_band.store<kLower>(seat_, carried);
    start(second, other, table_block<C::kOther>(kUpper, ahead));
    seat_.sync_group();  // all have read the last step's other band
    Engine::template await<1>(first);
    other_band.store<kLower>(seat_, rounded(first));
    start(first, own, table_block<C::kOwn>(kUpper, ahead));
    Engine::template await<1>(second);
    other_band.store<kUpper>(seat_, rounded(second));
    Engine::await(first);
    carried_ = round_tile<T>(first, shrink);
    carried_for_ = step_.tile + 1;
    own_band.store<kUpper>(seat_, carried);
    if constexpr (C::kPass == kForward) slide_window(), close_window();
    seat_.sync_group();

    bias.each([&](float& element, int row, int column) {
      element = grow * (unpack<T>(own_band.by_row(seat_, row, column)).x +
                        unpack<T>(other_band.by_column(seat_, row, column)).x);
    });
  }

  // Beyond the tables' reach, each term is one number a token.
  __device__ __forceinline__ void far_bias(Accumulator& bias) {
    if (far_edge_ != kind()) {
      far_edge_ = kind();
      own_far_bias_ = generate<2>(
          [&](int row) { return own_statistics().far_bias[far_edge_][seat_.row(row)]; });
    }
    with_columns(
        bias, other_statistics().far_bias[1 - far_edge_],
        [&](float& element, int row, float other) { element = own_far_bias_[row] + other; });
  }

  Fragments carried_;
  int carried_for_;  // the tile whose lower product `carried_` is
  int32_t text_id_[2];
  uint32_t hash_[2];
  int far_edge_;
  Floats<2> own_far_bias_;
};

// `Worker` is the pass's consumer.
template <class C, class Worker>
__global__ __launch_bounds__(C::kThreads, C::kSizes.blocks_per_multiprocessor) void attend(
    const __grid_constant__ Arguments<C> arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  Rings<C>::init(shared);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < 4 * C::kGroups) {
    if constexpr (C::kGroups > 1)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(C::kConsumerRegisters));
    Worker(arguments, shared).run();
  } else {
    if constexpr (C::kGroups > 1)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(C::kProducerRegisters));
    if (warp == 4 * C::kGroups) Producer<C>(arguments, shared).run();
  }
}

template <class C, class Worker>
void launch_pass(Arguments<C> arguments, cudaStream_t stream) {
  constexpr int kSharedLimit = (C::Engine::kStagesTables ? 227 : 99) * 1024;
  static_assert(sizeof(Shared<C>) <= kSharedLimit,
                "the smallest GPU of this engine has less shared memory");
  const Problem& problem = arguments.problem;
  arguments.items_in_row = ceil_div(problem.sides[C::kOwn].tiles, C::kGroups);
  arguments.items = problem.entries.size() * problem.heads * arguments.items_in_row;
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
