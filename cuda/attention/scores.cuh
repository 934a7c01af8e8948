// Tiles of scores, whatever their bias: their masks, their window and their dropout.
#pragma once

#include "attention/consumer.cuh"

namespace jaxops::attention {

template <class C>
class Scorer : protected C::Bias::template Scores<C> {
 protected:
  using Base = typename C::Bias::template Scores<C>;
  using Base::args_, Base::has, Base::problem_, Base::stage, Base::step_, Base::text_id_,
      Base::thread_;
  using typename Base::Engine, typename Base::T;

  __device__ Scorer(const Arguments<C>& arguments, Shared<C>& shared) : Base(arguments, shared) {}

  // Comes before an item's first step.
  __device__ __forceinline__ void read_own_tokens() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int at = thread_.row(row);
      text_id_[row] = args_.own_side().text_id(this->entry_, this->tile_ * kTile + at);
      hash_[row] = problem_.seeds ? this->own_statistics().hash[at] : 0;
    }
  }

  // Replaces the elements whose query may not attend to their key. They may hold NaN.
  __device__ __forceinline__ void exclude(Accumulator& tile, float filler) const {
    if (has(Step::kMasked)) {
      this->with_columns(tile, stage().text_ids, [&](float& element, int row, int32_t id) {
        if (id != text_id_[row] || text_id_[row] == 0) element = filler;
      });
    }
    if (!C::Bias::kHasTables && has(Step::kCut)) {
      const Window window = stage().window;
      const int corner = kTile * (step_.tile - this->tile_) + thread_.first_column() -
                         thread_.row(0) - window.lowest;
      tile.each([&](float& element, int row, int column) {
        if (unsigned(corner + (column - 8 * row)) > window.highest - window.lowest)
          element = filler;
      });
    }
  }

  // A weight of 0 does not stop a NaN in a matmul. So where the other side's padding holds one in
  // these arrays, it is zeroed. Each warpgroup looks for itself, and all would write the same.
  template <int... kArrays>
  __device__ __forceinline__ void clear_other_padding() {
    if (!has(Step::kPadded)) return;
    const int32_t* ids = stage().text_ids;
    const int32_t own_ids[] = {ids[thread_.row(0)], ids[thread_.row(1)]};
    (clear_padding(this->shared_.pool[step_.slots[0]][kArrays], own_ids), ...);
    thread_.sync_group();
  }

  // Looks at the thread's share of its two rows of a tile, which have these text ids.
  __device__ __forceinline__ void clear_padding(typename Shared<C>::Tile& tile,
                                                const int32_t (&ids)[2]) const {
    constexpr int kChunks = C::kWidth / 32;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (ids[row] != 0) continue;
      const auto chunk = [&](int i) -> uint4& {
        const int at =
            swizzled_order(thread_.row(row), C::kWidth == 32 ? thread_.lane % 4 * 8
                                                             : thread_.lane % 4 * 16 + i % 2 * 8);
        return reinterpret_cast<uint4&>(tile[i / 2][at]);
      };
      bool is_finite = true;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) is_finite &= all_finite<T>(chunk(i));
      if (is_finite) continue;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) chunk(i) = {};
      Engine::publish();
    }
  }

  __device__ __forceinline__ void drop(Accumulator& tile) const {
    if (!has(Step::kDrops)) return;
    // The product of two random odd numbers is as good as a hash of the pair, in its high bits.
    this->with_columns(tile, stage().statistics.hash, [&](float& element, int row, uint32_t hash) {
      if (hash_[row] * hash < problem_.dropout_threshold) element = 0;
    });
  }

 private:
  uint32_t hash_[2];
};

}  // namespace jaxops::attention
