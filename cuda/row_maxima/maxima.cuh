// The largest of a matmul's sums along each row, and where it lies.
//
// The columns are tokens. They lie along a thread's registers, so a maximum costs one instruction
// for each sum, and lanes need meet only where a text ends.
#pragma once

#include "common/vector.cuh"

namespace jaxops::row_maxima {

// A warp has 32 rows, in two halves that take turns every 8. Each half is laid out as the tensor
// cores leave it: a thread has two rows, and in each a pair of columns out of every 8.
constexpr int kRows = kWarpSize;

template <int kColumns>
using Sums = float[2][kColumns / 2];

// Which of a warp's rows a thread's sums in one of its four `slot`s belong to.
__device__ inline int row_of(int slot, int lane) { return 8 * slot + lane / 4; }

// The row whose maximum a lane ends up with.
__device__ inline int own_row(int lane) { return row_of(lane % 4, lane); }

// The warp's number for a thread's column `i`.
__device__ inline int column_of(int i, int lane) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }

template <class Halves>
__device__ __forceinline__ auto& element(Halves& sums, int slot, int i) {
  return sums[slot % 2][i / 2 * 4 + slot / 2 * 2 + i % 2];
}

// `fmaxf` would drop a NaN.
__device__ __forceinline__ float larger(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// A bit for each of kColumns, the same across a warp.
template <int kColumns>
struct Mask {
  static constexpr int kWords = kColumns / kWarpSize;
  uint32_t words[kWords];

  // Each lane says whether its column of a word `is_set(word)`.
  template <class IsSet>
  __device__ __forceinline__ explicit Mask(IsSet is_set) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) words[word] = __ballot_sync(kWholeWarp, is_set(word));
  }

  __device__ __forceinline__ bool any() const {
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t word : words) bits |= word;
    return bits;
  }

  __device__ __forceinline__ bool all() const {
    uint32_t bits = kWholeWarp;
#pragma unroll
    for (uint32_t word : words) bits &= word;
    return bits == kWholeWarp;
  }

  // Calls `visit(i, is_set)` for a thread's columns from the last to the first, but for empty
  // words.
  template <class Visit>
  __device__ __forceinline__ void for_each(int lane, Visit visit) const {
    if (all()) {
#pragma unroll
      for (int i = 8 * kWords - 1; i >= 0; --i) visit(i, true);
      return;
    }
#pragma unroll
    for (int word = kWords - 1; word >= 0; --word) {
      if (!words[word]) continue;
      const uint32_t own = words[word] >> column_of(0, lane);
#pragma unroll
      for (int i = 7; i >= 0; --i) visit(8 * word + i, own >> column_of(i, 0) & 1);
    }
  }
};

struct Maximum {
  static constexpr unsigned kNowhere = INT_MAX;

  float value = -INFINITY;
  unsigned place = kNowhere;

  // Whatever is below this has lost. Against a NaN that is every finite number, but no other NaN.
  __device__ float bar() const { return fminf(value, INFINITY); }

  // Of equal ones, the first wins.
  __device__ friend Maximum larger(const Maximum& a, const Maximum& b) {
    Maximum both{larger(a.value, b.value)};
    both.place =
        min(a.value < both.bar() ? kNowhere : a.place, b.value < both.bar() ? kNowhere : b.place);
    return both;
  }
};

// Of a warp's rows, over the tokens of one text.
template <bool kFindsPlaces>
class Maxima {
 public:
  __device__ bool is_empty() const { return is_empty_; }

  // Takes in the columns of `mask`. Column 0 has the place `first`.
  template <int kColumns>
  __device__ __forceinline__ void take(const Sums<kColumns>& sums, const Mask<kColumns>& mask,
                                       int first, int lane) {
    is_empty_ &= !mask.any();
    Maximum found[4];
    mask.for_each(lane, [&](int i, bool is_set) {
#pragma unroll
      for (int slot = 0; slot < 4; ++slot) {
        if (is_set) found[slot].value = larger(found[slot].value, element(sums, slot, i));
      }
    });
    if constexpr (kFindsPlaces) find_places(found, sums, mask, first, lane);
#pragma unroll
    for (int slot = 0; slot < 4; ++slot) slots_[slot] = larger(slots_[slot], found[slot]);
  }

  // Of `own_row(lane)`. The four lanes that share four rows leave with one each.
  __device__ __forceinline__ Maximum of_own_row(int lane) const {
    return trade(trade(slots_[0], slots_[1], 1, lane), trade(slots_[2], slots_[3], 1, lane), 2,
                 lane);
  }

 private:
  template <int kColumns>
  __device__ __forceinline__ static void find_places(Maximum (&found)[4],
                                                     const Sums<kColumns>& sums,
                                                     const Mask<kColumns>& mask, int first,
                                                     int lane) {
    const Floats<4> bars = generate<4>([&](int slot) { return found[slot].bar(); });
    mask.for_each(lane, [&](int i, bool is_set) {
#pragma unroll
      for (int slot = 0; slot < 4; ++slot) {
        const bool loses = !is_set | (element(sums, slot, i) < bars[slot]);
        found[slot].place = loses ? found[slot].place : column_of(i, 0);
      }
    });
#pragma unroll
    for (Maximum& maximum : found) {
      if (maximum.place != Maximum::kNowhere) maximum.place += first + column_of(0, lane);
    }
  }

  // Of two lanes that differ in `bit`, the lower gets the maximum of both `a`, and the other of
  // `b`.
  __device__ __forceinline__ static Maximum trade(Maximum a, Maximum b, int bit, int lane) {
    const Maximum kept = lane & bit ? b : a;
    Maximum traded = lane & bit ? a : b;
    traded.value = __shfl_xor_sync(kWholeWarp, traded.value, bit);
    if constexpr (kFindsPlaces) traded.place = __shfl_xor_sync(kWholeWarp, traded.place, bit);
    return larger(kept, traded);
  }

  Maximum slots_[4];
  bool is_empty_ = true;
};

}  // namespace jaxops::row_maxima
