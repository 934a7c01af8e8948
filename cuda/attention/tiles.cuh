// 64 x 64 tiles, as a warpgroup holds them in registers and as they lie in shared memory.
//
// Each of the four warps has 16 rows. A thread has two of those, 8 apart, and in each a pair of
// columns out of every 8. wgmma and mma.sync agree on this.
#pragma once

#include "attention/geometry.cuh"
#include "common/wgmma.cuh"

namespace jaxops::attention {

using wgmma::kGroupThreads;
constexpr int kPanelBytes = 2 * kPanelSize;

// A consumer thread's place in its block.
struct ThreadPosition {
  int group, warp, lane;

  // The shuffles show the compiler which of these are the same across a warp, and stop it from
  // reading the slow thread index again inside loops.
  __device__ ThreadPosition()
      : group(__shfl_sync(kWholeWarp, threadIdx.x / kGroupThreads, 0)),
        warp(__shfl_sync(kWholeWarp, threadIdx.x / kWarpSize % 4, 0)),
        lane(__shfl_sync(kWholeWarp, threadIdx.x % kWarpSize, threadIdx.x)) {}

  // Stops the compiler from working out earlier what follows from the lane. Outside a loop that
  // would cost more in registers than it saves.
  __device__ void forget_lane() {
    asm volatile("" : "+r"(lane));
    __builtin_assume(lane >= 0 && lane < kWarpSize);
  }

  __device__ int row(int which) const { return warp * 16 + lane / 4 + 8 * which; }
  __device__ int first_column() const { return 2 * (lane % 4); }
  __device__ void sync_group() const { sync_named<kGroupThreads>(group + 1); }
};

// A thread's share of a float32 tile, or of its left half.
template <int kColumns_>
struct Sums {
  static constexpr int kColumns = kColumns_;
  float values[kColumns / 2];

  // `column` counts from the thread's first: 0, 1, 8, 9, 16...
  __device__ float& at(int row, int column) {
    return values[column / 8 * 4 + row * 2 + column % 2];
  }

  // The thread's share of the ith eight columns.
  __device__ Floats<4> quartet(int i) const {
    return generate<4>([&](int j) { return values[4 * i + j]; });
  }

  // Combines the thread's elements of a row, in a tree, whose steps can overlap.
  template <int kFirst = 0, int kCount = kColumns / 4, class Combine>
  __device__ __forceinline__ float fold(int row, Combine combine) {
    if constexpr (kCount == 1) {
      return at(row, kFirst / 2 * 8 + kFirst % 2);
    } else {
      return combine(fold<kFirst, kCount / 2>(row, combine),
                     fold<kFirst + kCount / 2, kCount / 2>(row, combine));
    }
  }

  // Calls `body(value, row, column)` for each element.
  template <class Body>
  __device__ __forceinline__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) body(values[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }
};

using Accumulator = Sums<kTile>;

// The same share as an Accumulator in 16 bits, which is what the tensor cores take as A.
struct Fragments {
  Fragment parts[4];

  __device__ uint32_t pair(int row, int column) const {
    return parts[column / 16][column / 8 % 2 * 2 + row];
  }

  // Whether any element is other than 0 or -0.
  __device__ bool any() const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) bits |= parts[i / 4][i % 4];
    return bits & 0x7fff7fff;
  }
};

template <class T, int kColumns>
__device__ __forceinline__ Fragment round_part(const Sums<kColumns>& tile, int part,
                                               float scale = 1) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* pair = tile.values + 8 * part + 2 * i;
    fragment[i] = pack<T>(pair[0] * scale, pair[1] * scale);
  }
  return fragment;
}

template <class T>
__device__ __forceinline__ Fragments round_tile(const Accumulator& tile, float scale = 1) {
  return {round_part<T>(tile, 0, scale), round_part<T>(tile, 1, scale),
          round_part<T>(tile, 2, scale), round_part<T>(tile, 3, scale)};
}

// Starts to copy 16 bytes, or to write as many zeros without reading.
__device__ __forceinline__ void copy_chunk(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

// The same for 4 bytes.
__device__ __forceinline__ void copy_word(void* to, const void* from, bool exists = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 4 : 0)
               : "memory");
}

__device__ __forceinline__ void await_chunks() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// 64 rows in shared memory, as panels of 64 columns in `swizzled_order`.
struct SharedTile {
  uint32_t address;

  __device__ SharedTile panel(int index) const { return {address + index * kPanelBytes}; }

  // The fragment whose corner is at 16 * (down, across).
  __device__ __forceinline__ Fragment fragment(int down, int across, int lane) const {
    return load_fragment(address_of(down, lane % 16, across * 16 + lane / 16 * 8));
  }

  // The same square as mma.sync's right operand, which is two pairs of neighbouring registers: one
  // for each 8 rows, or with kTransposed for each 8 columns.
  template <bool kTransposed>
  __device__ __forceinline__ Fragment operand(int down, int across) const {
    const int lane = threadIdx.x % kWarpSize, within = lane / 8 % 2 * 8, pair = lane / 16 * 8;
    return load_fragment<kTransposed>(address_of(down, lane % 8 + (kTransposed ? within : pair),
                                                 across * 16 + (kTransposed ? pair : within)));
  }

  __device__ __forceinline__ Fragments rows_of(const ThreadPosition& thread) const {
    const auto part = [&](int across) { return fragment(thread.warp, across, thread.lane); };
    return {part(0), part(1), part(2), part(3)};
  }

 private:
  __device__ uint32_t address_of(int down, int row, int column) const {
    return address + 2 * (down * 16 * kTile + swizzled_order(row, column));
  }
};

// A tile of kWidth columns that stays in registers.
template <int kWidth>
struct RegisterTile {
  Fragments panels[ceil_div(kWidth, kTile)];

  RegisterTile() = default;
  __device__ RegisterTile(SharedTile from, const ThreadPosition& thread) {
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i)
      panels[i / 4].parts[i % 4] = from.panel(i / 4).fragment(thread.warp, i % 4, thread.lane);
  }

  __device__ const Fragments& panel(int index) const { return panels[index]; }
};

// The four lanes of a quad share two rows.
__device__ __forceinline__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

__device__ __forceinline__ float quad_sum(float x) { return warp_sum(x, 4); }

}  // namespace jaxops::attention
