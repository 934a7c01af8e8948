// A warp's 16 rows of a GEMM's sums, held in registers for a norm.
#pragma once

#include "gemm/ring.cuh"

namespace jaxops::gemm {

// Part of a row: its first element, how far its mean lies from that, and its variance. Apart from
// the first element, a constant row is exactly zero, and a large mean does not swamp the rest.
struct alignas(16) Moments {
  float first, offset, variance;

  // With as many elements more.
  __device__ __forceinline__ Moments joined(const Moments& other) const {
    const float half_gap = ((other.first - first) + (other.offset - offset)) / 2;
    return {first, offset + half_gap, (variance + other.variance) / 2 + half_gap * half_gap};
  }
};

// A thread has two rows, 8 apart, and 8 elements of each square of 16 x 16 along them.
template <int kColumns>
class RowSums {
 protected:
  static constexpr int kSquares = kColumns / 16;
  static constexpr int kPanelsInMatmul = kColumns == 4 * kPanel ? 4 : 3;
  static constexpr int kSquaresInMatmul = 4 * kPanelsInMatmul;

  __device__ RowSums() : warp_(warp_in_block()), lane_(threadIdx.x % kWarpSize) {}

  // Takes the first element off each row, and measures what is left in the same pass.
  __device__ __forceinline__ Vector<Moments, 2> shift_rows() {
    const Floats<2> first = generate<2>(
        [&](int row) { return __shfl_sync(kWholeWarp, sums_[0][2 * row], lane_ / 4 * 4); });
    Floats<2> sum{}, squares{};
    update([&](int, const Floats<8>& z) {
      return generate<8>([&](int i) {
        const float shifted = z[i] - first[row_of(i)];
        sum[row_of(i)] += shifted, squares[row_of(i)] += shifted * shifted;
        return shifted;
      });
    });
    const auto moments_of = [&](int row) {
      const auto mean = [&](const Floats<2>& terms) {
        return warp_sum(terms[row], 4) * (1.f / kColumns);
      };
      const float offset = mean(sum);
      return Moments{first[row], offset, mean(squares) - offset * offset};
    };
    return {moments_of(0), moments_of(1)};
  }

  __device__ static constexpr int row_of(int element) { return element / 2 % 2; }

  __device__ __forceinline__ static Floats<8> of_rows(const Floats<2>& values) {
    return generate<8>([&](int i) { return values[row_of(i)]; });
  }

  __device__ __forceinline__ Floats<8> of_columns(const Floats<2>* values, int square) const {
    const Floats<2> pairs[] = {values[8 * square + lane_ % 4], values[8 * square + 4 + lane_ % 4]};
    return generate<8>([&](int i) { return pairs[i / 4][i % 2]; });
  }

  __device__ __forceinline__ float& element(int square, int i) {
    return sums_[square / kSquaresInMatmul][square % kSquaresInMatmul * 8 + i];
  }

  __device__ __forceinline__ Floats<8> square_at(int square) {
    return generate<8>([&](int i) { return element(square, i); });
  }

  // Replaces each of `count` squares from `first` on by `change(its number, its values)`.
  template <class Change>
  __device__ __forceinline__ void update(Change change, int first = 0, int count = kSquares) {
#pragma unroll
    for (int square = first; square < first + count; ++square) {
      const Floats<8> changed = change(square, square_at(square));
#pragma unroll
      for (int i = 0; i < 8; ++i) element(square, i) = changed[i];
    }
  }

  const int warp_, lane_;
  float sums_[kSquares / kSquaresInMatmul][8 * kSquaresInMatmul];
};

}  // namespace jaxops::gemm
