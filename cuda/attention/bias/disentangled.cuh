// DeBERTa's two position terms: each side's tokens times a table, at the slot of their distance.
//
// docs/attention.md explains the bands through which a near tile's terms go. none.cuh says when the
// pipeline calls each part.
#pragma once

#include <functional>

#include "attention/bias/bands.cuh"
#include "attention/bias/gather_tables.cuh"
#include "attention/items.cuh"
#include "attention/scores.cuh"

namespace jaxops::attention {

// The dot product of each of the thread's two rows in one tile with the same row of another.
template <class T, int kWidth>
__device__ __forceinline__ Floats<2> row_dots(const RegisterTile<kWidth>& a,
                                              const RegisterTile<kWidth>& b) {
  return generate<2>([&](int row) {
    float sum = 0;
#pragma unroll
    for (int channel = 0; channel < kWidth; channel += 8) {
      const float2 x = unpack<T>(a.panel(channel / kTile).pair(row, channel % kTile)),
                   y = unpack<T>(b.panel(channel / kTile).pair(row, channel % kTile));
      sum += x.x * y.x + x.y * y.y;
    }
    return quad_sum(sum);
  });
}

enum BandIndex { kOwnBand, kOtherBand, kSpareBand };

// The kernel of a problem that `is_small`.
template <class C>
constexpr bool kIsSmall = C::Engine::kIsHopper && C::kPass == kForward && C::kGroups == 1;

// A block of the distances that `side` sees.
template <class C>
__device__ __forceinline__ const uint16_t* block_of(const Problem& problem, SideIndex side,
                                                    int64_t group, int head, int block) {
  const int first_block = TableDistances(problem, side, group).first_block;
  return static_cast<const uint16_t*>(problem.sides[side].expanded_table) +
         ((group * problem.heads + head) * problem.blocks + block - first_block) *
             (C::kPanels * kPanelSize);
}

struct DisentangledBias {
  static constexpr bool kHasReach = true;
  static constexpr bool kHasTables = true;
  static constexpr int kNarrowest = kTile;

  template <class Engine, int kWidth, Pass kPass, class Run>
  static void choose_sizes(const Problem& problem, Run with) {
    constexpr bool kIsWide = kWidth > kTile;
    if constexpr (kPass != kForward) {
      constexpr Sizes kOnHopper = kIsWide ? Sizes{1, 5, 8, 1, false} : Sizes{2, 8, 8};
      constexpr Sizes kElsewhere = kIsWide ? Sizes{1, 2, 1, 1, false} : Sizes{1, 3, 4, 1, false};
      with(Choice<(Engine::kIsHopper ? kOnHopper : kElsewhere)>());
    } else if constexpr (kIsWide && Engine::kIsHopper) {
      is_small(problem) ? with(Choice<Sizes{1, 5, 8}>()) : with(Choice<Sizes{2, 5, 8}>());
    } else if constexpr (kIsWide) {
      with(Choice<Sizes{1, 2, 4}>());
    } else if constexpr (Engine::kIsHopper) {
      constexpr Sizes kUnprepared{
          .groups = 1, .slots = 1 + kFewKeyTiles, .steps = 4, .is_unprepared = true};
      if (is_unprepared(problem)) return with(Choice<kUnprepared>());
      if (is_small(problem)) return with(Choice<Sizes{1, 5, 8, 2}>());
      suits_three_groups<DisentangledBias>(problem) ? with(Choice<Sizes{3, 10, 8}>())
                                                    : with(Choice<Sizes{2, 11, 8}>());
    } else {
      // Where two blocks do not fit, two warpgroups of one share their slots.
      constexpr int kTwoBlocks = 144 * 1024;
      shared_memory_per_multiprocessor() >= kTwoBlocks ? with(Choice<Sizes{1, 3, 4, 2}>())
                                                       : with(Choice<Sizes{2, 3, 4}>());
    }
  }

  // A problem that `is_unprepared` keeps all the blocks of its tables.
  template <class C>
  static constexpr int kExtraSlots = C::kSizes.is_unprepared * (kFewKeyTiles + 1);

  template <class C>
  struct ForwardShared {
    Band bands[1][C::kGroups];
  };
  template <class C>
  struct BackwardShared {
    // On Hopper the sums go out through the other side's band, and a spare one.
    Band bands[C::Engine::kIsHopper ? 2 : 1][C::kGroups];
    GradientBand::Cells gradient_bands[C::kGroups];
  };
  template <class C>
  using Shared = std::conditional_t<C::kPass == kForward, ForwardShared<C>, BackwardShared<C>>;
  template <class C>
  struct Stage {};

  // On Hopper a step has kGroups + 1 more slots, each with a block of the own table and one of the
  // other. They slide by one a tile, up one table and down the other. Other cards read the tables
  // through L1, which leaves the backward pass room in 99 KB of shared memory.
  template <class C>
  class Loader {
   public:
    static constexpr bool kNeedsFarBias = !kIsSmall<C>;

    __device__ Loader(const Arguments<C>& args, const Item& item, int64_t group)
        : own_(block_of<C>(args.problem, C::kOwn, group, item.head, 0)),
          other_(block_of<C>(args.problem, C::kOther, group, item.head, 0)) {}

    template <class Producer>
    __device__ __forceinline__ void keep_slots(Producer& producer, uint32_t flags) {
      if (new_blocks(flags) == 1) producer.template keep<C::kGroups>(slots_);
    }

    template <class Producer>
    __device__ __forceinline__ SlotList load(Producer& producer, int tile, uint32_t flags) {
      const int newest = tile - producer.item().first_tile;
#pragma unroll 1
      for (int block = newest - new_blocks(flags) + 1; block <= newest; ++block) {
        constexpr int kBlockSize = C::kPanels * kPanelSize;
        slots_.push(producer.take_slot());
        auto& pair = producer.tiles_in(slots_[0]);
        producer.copy(pair[0], own_ + int64_t{block} * kBlockSize);
        producer.copy(pair[1], other_ - int64_t{block + 1} * kBlockSize);
      }
      return slots_;
    }

   private:
    __device__ static int new_blocks(uint32_t flags) {
      if (!(flags & Step::kNear) || !C::kTableSlots) return 0;
      return flags & Step::kStartsRun ? C::kTableSlots : 1;
    }

    const uint16_t *own_, *other_;  // block 0 of each expanded table, which need not exist
    SlotList slots_;
  };

  template <class C>
  class Scores : protected Consumer<C> {
   protected:
    using Base = Consumer<C>;
    using Base::args_, Base::entry_, Base::head_, Base::kPanels, Base::problem_, Base::step_,
        Base::text_id_, Base::thread_, Base::tile_;
    using Base::Base, Base::has, Base::has_tile, Base::next_step, Base::other_statistics,
        Base::other_tile, Base::own_statistics, Base::pooled;
    using typename Base::Engine, typename Base::T;
    // Where rows are queries, the softmax can add their term along with their other constants.
    static constexpr bool kHasRowTerm = C::kOwn == kQueries;

    __device__ __forceinline__ void begin_kernel() {
      if constexpr (C::kSizes.is_unprepared) gather_tables(args_, this->shared_, thread_);
    }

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
          if (!has(Step::kMasked | Step::kDrops | Step::kEndsAllRuns)) {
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
    }

    template <int kMore, class Own, class StartMore>
    __device__ __forceinline__ Floats<2> find_scores(Accumulator& scores, const Own& own,
                                                     StartMore start_more) {
      if (has(Step::kNear)) {
        near_scores<kMore>(scores, own, start_more);
        return {};
      }
      const Floats<2> of_rows = far_bias(scores);
      this->start_scores(scores, own, true);
      start_more();
      Engine::template await<kMore>(scores);
      return of_rows;
    }

    __device__ Band& band(BandIndex index) const {
      auto& shared = this->shared_;
      return index == kOwnBand ? reinterpret_cast<Band&>(shared.outgoing[thread_.group])
                               : shared.bias.bands[index - kOtherBand][thread_.group];
    }

    // A block of the step's part of either table.
    template <SideIndex kSide>
    __device__ __forceinline__ auto table_block(Half half) const {
      constexpr bool kIsOwn = kSide == C::kOwn;
      if constexpr (C::kSizes.is_unprepared) {
        return pooled(C::kSizes.slots + step_.tile + (kIsOwn ? half : 1 - half), !kIsOwn);
      } else if constexpr (Engine::kIsHopper) {
        return pooled(step_.slots[1 + thread_.group + (kIsOwn ? 1 - half : half)], !kIsOwn);
      } else {
        const int64_t group = problem_.entries.group_of(entry_);
        const int ahead = step_.tile - tile_, block = (kIsOwn ? ahead : -ahead) + half - 1;
        const auto* data = block_of<C>(problem_, kSide, group, head_, block);
        return GlobalTile{reinterpret_cast<const Fragment*>(data)};
      }
    }

    int edge_;  // of the last far step

   private:
    __device__ static float half_of(uint32_t pair, int which) {
      return which ? unpack<T>(pair).y : unpack<T>(pair).x;
    }

    __device__ __forceinline__ Fragments skewed(const Accumulator& product,
                                                Shifter& shifter) const {
      return Band::skew(thread_, round_tile<T>(product, band_scale<T>(problem_)), shifter);
    }

    // The own tokens stay, so within a run one step's upper product is the next step's lower one.
    template <class Own>
    __device__ __forceinline__ void start_run(const Own& own) {
      Accumulator product;
      Engine::template multiply_transposed<T, C::kWidth>(product, own, table_block<C::kOwn>(kLower),
                                                         false);
      Engine::await(product);
      Engine::await_stores();
      own_shifter_ = {};
      band(kOwnBand).template store<kLower>(thread_, skewed(product, own_shifter_));
    }

    // Each position term is one side's tokens times its table's two blocks, read back along
    // diagonals. While one product goes through its band, the next is running.
    template <int kMore, class Own, class StartMore>
    __device__ __forceinline__ void near_scores(Accumulator& scores, const Own& own,
                                                StartMore start_more) {
      Band &own_band = band(kOwnBand), &other_band = band(kOtherBand);
      const float grow = 1 / band_scale<T>(problem_);
      const auto start = [&](Accumulator& product, const auto& tokens, auto block) {
        Engine::template multiply_transposed<T, C::kWidth>(product, tokens, block, false);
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
      this->start_scores(scores, own, true);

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
      if constexpr (kIsSmall<C>) other_last_row_ = repeated_last_row(C::kOther, 1 - edge_);
      if constexpr (C::kPass == kForward) {
        const Floats<2> dots = row_dots<T>(own, repeated_last_row(C::kOwn, edge_));
        // Padding's may be infinite, and it is added after the mask.
        own_far_bias_ = as_if_banded<T>(
            problem_, generate<2>([&](int row) { return text_id_[row] ? dots[row] : 0; }));
      } else {
        own_far_bias_ = generate<2>(
            [&](int row) { return own_statistics().far_bias[edge_][thread_.row(row)]; });
      }
    }

    __device__ __forceinline__ RegisterTile<C::kWidth> repeated_last_row(SideIndex side,
                                                                         int edge) const {
      const T* row = last_row_of<T>(problem_, side, problem_.entries.group_of(entry_), head_, edge);
      const int channels = problem_.sides[side].table ? problem_.head_dim : 0;
      RegisterTile<C::kWidth> tile;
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
      constexpr bool kAddsOwn = !kHasRowTerm;
      if constexpr (kIsSmall<C>) {
        Engine::template multiply_transposed<T, C::kWidth>(bias, other_last_row_, other_tile(0),
                                                           false);
        Engine::await(bias);
#pragma unroll
        for (int i = 0; i < 32; i += 4) {
          const Floats<2> pair = as_if_banded<T>(problem_, {bias.values[i], bias.values[i + 1]});
#pragma unroll
          for (int j = 0; j < 4; ++j) bias.values[i + j] = pair[j % 2];
        }
      } else {
        this->with_columns(bias, other_statistics().far_bias[1 - edge_],
                           [&](float& element, int row, float other) {
                             element = kAddsOwn ? other + own_far_bias_[row] : other;
                           });
      }
      return kAddsOwn ? Floats<2>{} : own_far_bias_;
    }

    Shifter own_shifter_;
    Floats<2> own_far_bias_;
    RegisterTile<C::kWidth> other_last_row_;
  };

  // d_own += (dS by distance) table, and d_table = (dS by distance)^T own.
  template <class C>
  class Gradient : protected Scorer<C> {
   protected:
    using Base = Scorer<C>;
    using Base::args_, Base::has, Base::kPanels, Base::own_tile, Base::problem_, Base::step_,
        Base::thread_;
    using typename Base::Engine, typename Base::Rows, typename Base::T;

    __device__ Gradient(const Arguments<C>& arguments, attention::Shared<C>& shared)
        : Base(arguments, shared), band_(shared.bias.gradient_bands[thread_.group]) {}

    __device__ __forceinline__ void begin_gradient() {
      const int64_t group = problem_.entries.group_of(this->entry_);
      const int copy =
          args_.gradients.copies > 1 ? blockIdx.x / problem_.heads * C::kGroups + thread_.group : 0;
      sums_ = wanted().sums + sums_index(problem_, args_.gradients, group, this->head_, copy);
      first_block_ = TableDistances(problem_, C::kOwn, group).first_block;
      far_sums_[kBefore] = far_sums_[kAfter] = {};
      clear_own_padding();
    }

    template <class Finish>
    __device__ __forceinline__ void end_step(Rows& d_own, Accumulator& d_scores,
                                             const Fragments& rounded, Finish finish) {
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

    __device__ __forceinline__ void end_gradient(Rows& d_own) { add_far_terms(d_own); }

   private:
    __device__ const SideGradients& wanted() const { return args_.gradients.sides[C::kOwn]; }

    // The table's gradient sums over the own tokens, where a factor of 0 would not stop a NaN.
    __device__ __forceinline__ void clear_own_padding() {
      const bool has_padding = !this->text_id_[0] || !this->text_id_[1];
      if (!args_.own_side().mask || !__any_sync(kWholeWarp, has_padding)) return;
      __syncwarp();
      auto& tile = this->shared_.pool[step_.own_slots[thread_.group / 2]][thread_.group % 2];
#pragma unroll
      for (int i = 0; i < 4 * kPanels; ++i) {
        const int at = swizzled_order(thread_.row(i % 2), thread_.lane % 4 * 16 + i / 2 % 2 * 8);
        if (!this->text_id_[i % 2]) reinterpret_cast<uint4&>(tile[i / 4][at]) = {};
      }
      Engine::publish();
      __syncwarp();
    }

    // For the block of the table that the band has just completed.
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
        Engine::add_rows(
            block + panel * kPanelSize + accumulator_order(kWarpRows * thread_.warp, 0), d_table,
            thread_.lane,
            [&](int i) { return this->band(i ? kSpareBand : kOtherBand).part_of(thread_); });
      }
      this->await(d_own);
    }

    // All of a far tile has one slot, so only the sums of its rows matter to the tables.
    __device__ __forceinline__ void sum_far_tile(Accumulator& d_scores) {
      const auto sums =
          generate<2>([&](int row) { return d_scores.fold(row, std::plus<float>()); });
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
            element += sums[row] *
                       fetch_if<1>(channel < problem_.head_dim, last_row + channel).floats()[0];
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

    GradientBand band_;
    float* sums_;
    int first_block_;
    Floats<2> far_sums_[2];  // by Edge, the thread's share of each of its rows
  };
};

}  // namespace jaxops::attention
