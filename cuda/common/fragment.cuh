// The tensor cores' unit of 16-bit data, and its way to and from shared memory.
#pragma once

#include "common/barrier.cuh"
#include "common/vector.cuh"

namespace jaxops {

constexpr int kWarpRows = 16;

// A 16 x 16 tile as a warp holds it: its upper left, lower left, upper right and lower right.
using Fragment = Vector<uint32_t, 4>;

// A panel has rows of 64 elements, whose 16-byte chunks are swizzled across the banks.
__device__ __forceinline__ int swizzled_order(int row, int column) {
  return row * 64 + (column ^ row % 8 * 8);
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

// Reads a fragment from a panel, 16 * `across` columns from `corner`.
__device__ __forceinline__ Fragment load_fragment(const uint16_t* corner, int across, int lane) {
  return load_fragment(
      shared_address(corner + swizzled_order(lane % 16, 16 * across + lane / 16 * 8)));
}

// Writes one there.
__device__ __forceinline__ void store_fragment(uint16_t* corner, int across, const Fragment& f,
                                               int lane) {
#if __CUDA_ARCH__ >= 900
  const uint16_t* row = corner + swizzled_order(lane % 16, 16 * across + lane / 16 * 8);
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
      "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3])
      : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = swizzled_order(lane / 4 + i % 2 * 8, 16 * across + i / 2 * 8 + lane % 4 * 2);
    *reinterpret_cast<uint32_t*>(corner + at) = f[i];
  }
#endif
}

}  // namespace jaxops
