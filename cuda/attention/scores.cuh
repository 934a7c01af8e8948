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
      hash_[row] = !C::kSumsHeads && problem_.seeds ? this->own_statistics().hash[at] : 0;
    }
  }

  // Where an item has several heads of queries, this comes before the first step of each.
  __device__ __forceinline__ void read_hashes() {
#pragma unroll
    for (int row = 0; row < 2; ++row) hash_[row] = this->own_statistics().hash[thread_.row(row)];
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
