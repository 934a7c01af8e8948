// A bias that depends on the head and the distance alone, and stays the same beyond its reach.
//
// A tile's diagonals are its 127 distances, and a thread's 32 elements lie on only 18 of them.
#pragma once

#include <functional>

#include "attention/bias/none.cuh"

namespace jaxops::attention {

struct DistanceBias : NoBias {
  static constexpr bool kHasReach = true;
  static constexpr int kRowWidth = kTile + 8;  // the diagonals that a quad's two rows meet

  template <class C>
  struct Diagonals {
    float rows[C::kGroups][4][8][kRowWidth];  // for each quad of each warp
  };
  template <class C>
  using Shared = std::conditional_t<C::kPass == kQueryGradients, Diagonals<C>, NoBias::Shared<C>>;

  template <class C>
  struct Stage {
    float edges[2];
    // By x, from kGroups tiles before the corner of the first warpgroup's tile.
    float by_x[(C::kGroups + 1) * kTile];
  };

  template <class C>
  class Loader : public NoBias::Loader<C> {
   public:
    __device__ Loader(const Arguments<C>& args, const Item& item, int64_t group)
        : NoBias::Loader<C>(args, item, group),
          distances_(args.problem, C::kOwn, group),
          bias_(row_of(args.problem, args.problem.distance_bias, group, item.head)) {}

    template <class Producer>
    __device__ __forceinline__ SlotList load(Producer& producer, int tile, uint32_t flags) {
      Stage<C>& to = producer.stage().bias;
      const int lane = threadIdx.x % kWarpSize;
      if (flags & Step::kNear) {
        const int first = kTile * (tile - producer.item().first_tile - C::kGroups);
#pragma unroll 2
        for (int i = lane; i < std::size(to.by_x); i += kWarpSize)
          copy_word(to.by_x + i, bias_ + distances_.index(first + i));
      }
      if (lane < 2) copy_word(to.edges + lane, bias_ + edge_index(distances_, lane));
      producer.expect_words();
      return {};
    }

   private:
    const Distances distances_;
    const float* bias_;
  };

  template <class C>
  class Scores : protected NoBias::Scores<C> {
   protected:
    using Base = NoBias::Scores<C>;
    using Base::Base, Base::has, Base::thread_;

    template <int kMore, class Own, class StartMore>
    __device__ __forceinline__ Floats<2> find_scores(Accumulator& scores, const Own& own,
                                                     StartMore start_more) {
      const Stage<C>& bias = this->stage().bias;
      const float unscale = this->args_.inverse_scale;
      if (has(Step::kNear)) {
        const float* corner = bias.by_x + kTile * (C::kGroups - thread_.group) +
                              thread_.first_column() - thread_.row(0);
        scores.each([&](float& element, int row, int column) {
          element = corner[column - 8 * row] * unscale;
        });
      } else {
        const float edge = bias.edges[has(Step::kFarAfter)] * unscale;
        scores.each([&](float& element, int, int) { element = edge; });
      }
      this->start_scores(scores, own, true);
      start_more();
      C::Engine::template await<kMore>(scores);
      return {};
    }
  };

  // The pass that owns the queries adds the scores' gradient up along diagonals.
  template <class C>
  class Gradient : protected Scorer<C> {
   protected:
    using Base = Scorer<C>;
    using Base::Base, Base::args_, Base::has, Base::problem_, Base::thread_;

    __device__ __forceinline__ void begin_gradient() {
      if (!is_wanted()) return;
      const int64_t group = problem_.entries.group_of(this->entry_);
      distances_ = Distances(problem_, kQueries, group);
      sums_ = row_of(problem_, args_.gradients.d_distance_bias, group, this->head_);
      before_ = after_ = 0;
    }

    template <class Finish>
    __device__ __forceinline__ void end_step(typename C::Rows&, Accumulator& d_scores,
                                             const Fragments&, Finish finish) {
      if constexpr (C::kOwn == kQueries) {
        if (is_wanted() && has(Step::kNear)) {
          add_diagonals(d_scores);
        } else if (is_wanted()) {
          const float sum =
              d_scores.fold(0, std::plus<float>()) + d_scores.fold(1, std::plus<float>());
          add_to_edge(has(Step::kFarAfter), sum);
        }
      }
      this->next_step(finish);
    }

    __device__ __forceinline__ void end_gradient(typename C::Rows&) {
      if (!is_wanted()) return;
      const float before = warp_sum(before_), after = warp_sum(after_);
      const float sum = thread_.lane == kBefore ? before : after;
      if (thread_.lane < 2 && sum != 0)
        atomicAdd(sums_ + edge_index(distances_, thread_.lane), sum);
    }

   private:
    __device__ bool is_wanted() const {
      return C::kOwn == kQueries && args_.gradients.d_distance_bias;
    }

    __device__ void add_to_edge(bool is_after, float sum) {
      before_ += is_after ? 0 : sum, after_ += is_after ? sum : 0;
    }

    // Each quad adds its two rows, and then each lane three diagonals of the warp's eight sums.
    __device__ __forceinline__ void add_diagonals(Accumulator& d_scores) {
      auto& rows = this->shared_.bias.rows[thread_.group][thread_.warp];
      __syncwarp();
#pragma unroll
      for (int column = 0; column < kRowWidth; column += 8) {
        const Floats<2> pair = generate<2>([&](int i) {
          return (column > 0 ? d_scores.at(0, column - 8 + i) : 0) +
                 (column < kTile ? d_scores.at(1, column + i) : 0);
        });
        reinterpret_cast<Floats<2>&>(rows[thread_.lane / 4][column + thread_.first_column()]) =
            pair;
      }
      __syncwarp();
      const int first_x =
          kTile * (this->step_.tile - this->tile_) - kWarpRows * (thread_.warp + 1) + 1;
#pragma unroll
      for (int round = 0; round < 3; ++round) {
        const int diagonal = round * kWarpSize + thread_.lane, x = first_x + diagonal;
        float sum = 0;
#pragma unroll
        for (int quad = 0; quad < 8; ++quad) {
          const int column = diagonal + quad - 7;
          if (0 <= column && column < kRowWidth) sum += rows[quad][column];
        }
        // Many lanes would queue up for the two ends.
        if (abs(x - distances_.centre) >= problem_.reach) {
          add_to_edge(x > distances_.centre, sum);
        } else if (sum != 0) {
          atomicAdd(sums_ + distances_.index(x), sum);
        }
      }
    }

    Distances distances_;
    float* sums_;
    float before_, after_;  // the thread's share of the two ends
  };

 private:
  __device__ static float* row_of(const Problem& problem, Weight bias, int64_t group, int head) {
    return bias.of(group).as<float>() + int64_t{head} * (2 * problem.reach + 1);
  }

  __device__ static int edge_index(const Distances& distances, int edge) {
    return distances.reach + (edge == kBefore ? 1 : -1) * distances.sign * distances.reach;
  }
};

}  // namespace jaxops::attention
