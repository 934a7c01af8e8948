// For an epilogue that reads an array of the shape of its result.
//
// That comes in through the same strip as the result goes out, since a second would cost the ring a
// stage. Each half of the tile arrives while other work goes on.
#pragma once

#include "gemm/epilogues/epilogue.cuh"

namespace jaxops::gemm {

template <class Base>
class Reading : public Base {
  static_assert(Base::Tiles::kDown == 2, "a tile has an upper and a lower half");

 public:
  using Base::Base;

 protected:
  using Strip = Vector<Raw<typename Base::T, 8>, Base::kSquares>;

  // For `begin`. It requests the upper half, and brings the lower one as far as L2.
  __device__ __forceinline__ void start_reading(const CUtensorMap& from) {
    tma::await_stores();
    request(from, 0);
    if (this->lane_ == 0) {
      this->for_each_panel(1,
                           [&](void*, int column, int row) { tma::prefetch(from, column, row); });
    }
    __syncwarp();
  }

  __device__ __forceinline__ void request(const CUtensorMap& from, int half) {
    tma::publish_warp();
    if (this->lane_ > 0) return;
    filled().arrive_expecting(sizeof this->shared_.strips[0]);
    this->for_each_panel(
        half, [&](void* to, int column, int row) { tma::load(to, from, column, row, filled()); });
  }

  __device__ __forceinline__ Strip receive(int half) const {
    filled().wait(half);
    Strip strip;
#pragma unroll
    for (int i = 0; i < Base::kSquares; ++i) {
      strip[i] = {load_fragment(this->panel(i / 4), i % 4, this->lane_)};
    }
    return strip;
  }

 private:
  __device__ Barrier& filled() const { return this->shared_.strips_filled[this->warp_]; }
};

}  // namespace jaxops::gemm
