// 64 x 64 tiles, as a warpgroup holds them in registers and as they lie in shared memory.
//
// Each of the four warps has 16 rows. A thread has two of those, 8 apart, and in each a pair of
// columns out of every 8. wgmma and mma.sync agree on this.
#pragma once

#include "flash_disentangled_attention/geometry.cuh"

namespace jaxops::flash {

constexpr int kGroupThreads = 4 * kWarpSize;
constexpr int kPanelBytes = 2 * kPanelSize;

// A consumer thread's place in its block.
struct Seat {
  int group, warp, lane;

  // The shuffles show the compiler which of these are the same across a warp, and stop it from
  // reading the slow thread index again inside loops.
  __device__ Seat()
      : group(__shfl_sync(kWholeWarp, threadIdx.x / kGroupThreads, 0)),
        warp(__shfl_sync(kWholeWarp, threadIdx.x / kWarpSize % 4, 0)),
        lane(__shfl_sync(kWholeWarp, threadIdx.x % kWarpSize, threadIdx.x)) {}

  __device__ int row(int which) const { return warp * 16 + lane / 4 + 8 * which; }
  __device__ int first_column() const { return 2 * (lane % 4); }
  __device__ void sync_group() const {
    asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(kGroupThreads) : "memory");
  }
};

// A thread's share of a float32 tile.
struct Accumulator {
  float values[32];

  // `column` counts from the thread's first: 0, 1, 8, 9, 16...
  __device__ float& at(int row, int column) {
    return values[column / 8 * 4 + row * 2 + column % 2];
  }

  // Combines the thread's elements of a row, in a tree, whose steps can overlap.
  template <int kFirst = 0, int kCount = 16, class Combine>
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
    for (int i = 0; i < 32; ++i) body(values[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }
};

// A 16 x 16 tile as a warp holds it: its upper left, lower left, upper right and lower right.
using Fragment = Vector<uint32_t, 4>;

// The same share as an Accumulator in 16 bits, which is what the tensor cores take as A.
struct Fragments {
  Fragment parts[4];

  __device__ uint32_t pair(int row, int column) const {
    return parts[column / 16][column / 8 % 2 * 2 + row];
  }
};

template <class T>
__device__ __forceinline__ Fragment round_part(const Accumulator& tile, int part, float scale = 1) {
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

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Lane l gives the address of row l % 16, from column l / 16 * 8 on. With kTransposed, each quarter
// of the fragment is transposed in its place.
template <bool kTransposed = false>
__device__ __forceinline__ Fragment load_fragment(uint32_t row) {
  Fragment f;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(row)
                 : "memory");
  }
  return f;
}

// Writes a fragment to rows that are kPitch elements apart. `wanted` is the same across the warp,
// and costs no branch.
template <int kPitch>
__device__ __forceinline__ void store_fragment(uint16_t* corner, const Fragment& f, int lane,
                                               bool wanted = true) {
#if __CUDA_ARCH__ >= 900
  const uint32_t row = shared_address(corner) + 2 * (lane % 16 * kPitch + lane / 16 * 8);
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], "
      "{%1,%2,%3,%4};}" ::"r"(row),
      "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3]), "r"(int(wanted))
      : "memory");
#else
  auto* pairs = reinterpret_cast<uint32_t*>(corner + lane / 4 * kPitch) + lane % 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (wanted) pairs[i % 2 * 4 * kPitch + i / 2 * 4] = f[i];
  }
#endif
}

// 64 rows in shared memory, as panels of 64 columns in `swizzled_order`.
struct SharedTile {
  uint32_t address;

  __device__ SharedTile panel(int index) const { return {address + index * kPanelBytes}; }

  // The fragment whose corner is at 16 * (down, across).
  template <bool kTransposed = false>
  __device__ __forceinline__ Fragment fragment(int down, int across) const {
    const int lane = threadIdx.x % kWarpSize;
    const int offset = down * 16 * kTile + swizzled_order(lane % 16, across * 16 + lane / 16 * 8);
    return load_fragment<kTransposed>(address + 2 * offset);
  }

  __device__ __forceinline__ Fragments rows_of(int warp) const {
    return {fragment(warp, 0), fragment(warp, 1), fragment(warp, 2), fragment(warp, 3)};
  }
};

// A tile that stays in registers.
template <int kPanels>
struct RegisterTile {
  Fragments panels[kPanels];

  __device__ RegisterTile(SharedTile from, int warp) {
#pragma unroll
    for (int index = 0; index < kPanels; ++index) panels[index] = from.panel(index).rows_of(warp);
  }

  __device__ const Fragments& panel(int index) const { return panels[index]; }
};

// The four lanes of a quad share two rows.
__device__ __forceinline__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

__device__ __forceinline__ float quad_sum(float x) { return warp_sum(x, 4); }

}  // namespace jaxops::flash
