// The engine for every GPU from sm_80 on: cp.async copies tiles, and mma.sync multiplies them.
// hopper.cuh says what each function does.
#pragma once

#include "attention/tiles.cuh"

namespace jaxops::attention {

struct Ampere {
  // One for each lane's copies, and one for what the first lane stores itself.
  static constexpr int kProducerArrivals = kWarpSize + 1;
  static constexpr bool kIsHopper = false;

  struct Tensor {
    uint16_t* data;
    int length, head_dim;
    unsigned stride;

    Tensor() = default;
    Tensor(const Problem& problem, const Tokens& tokens, int = kTile)
        : data(tokens.as<uint16_t>()),
          length(tokens.length),
          head_dim(problem.head_dim),
          stride(tokens.stride * head_dim) {}

    __device__ uint16_t* at(int entry, int token, int head, int channel) const {
      return data + (int64_t{entry} * length + token) * stride + head * head_dim + channel;
    }
    __device__ int rows_from(int token, int channel) const {
      return channel < head_dim ? length - token : 0;
    }
  };

  __device__ static void prefetch(const Tensor&) {}
  __device__ static void publish() {}

  __device__ static void copy_panel(void* to, const Tensor& from, int entry, int token, int head,
                                    int channel, Barrier&) {
    // One warp issues every copy of its block, so each gets as few instructions as it can.
    const unsigned row = threadIdx.x % kWarpSize / 8, column = threadIdx.x % 8 * 8;
    const uint16_t* first = opaque(from.at(entry, token + row, head, channel + column));
    const int rows = from.rows_from(token + row, channel + column);
#pragma unroll
    for (int down = 0; down < kTile; down += kWarpSize / 8) {
      uint16_t* chunk = static_cast<uint16_t*>(to) + swizzled_order(row + down % 8, column);
      copy_chunk(chunk + down / 8 * 8 * kTile, first + down * from.stride, down < rows);
    }
  }

  __device__ static void copy_bytes(void* to, const void* from, int bytes, Barrier&) {
    for (int at = threadIdx.x % kWarpSize * 16; at < bytes; at += kWarpSize * 16) {
      copy_chunk(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, true);
    }
  }

  template <class Write>
  __device__ static void finish(Barrier& barrier, int, Write write) {
    if (threadIdx.x % kWarpSize == 0) write(), barrier.arrive();
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier.address())
                 : "memory");
  }

  __device__ static void store_rows(const uint16_t* from, const Tensor& to, int entry, int token,
                                    int head, int channel) {
    const int lane = threadIdx.x % kWarpSize, column = lane % 8 * 8;
    uint16_t* corner = to.at(entry, token, head, channel + column);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 4 * i + lane / 8;
      const uint4 chunk = *reinterpret_cast<const uint4*>(from + swizzled_order(row, column));
      if (row < to.rows_from(token, channel + column)) store_whole(corner + row * to.stride, chunk);
    }
  }

  template <class Buffers>
  __device__ __forceinline__ static void add_rows(float* to, const Accumulator& rows, int lane,
                                                  Buffers) {
#pragma unroll
    for (int i = 0; i < 8; ++i) atomic_add(to + (i * kWarpSize + lane) * 4, rows.quartet(i));
  }

  template <int kPending = 0>
  __device__ static void await_stores() {
    __syncwarp();
  }

  __device__ static void order_stores() {}

  template <class T, int kWidth, class Left, class Right>
  __device__ __forceinline__ static void multiply_transposed(Accumulator& d, const Left& a, Right b,
                                                             bool accumulate) {
    if (!accumulate) d = {};
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      const Fragment left = part(a.panel(k / 4), k % 4);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        step_twice<T>(d.values + 8 * n, left, b.panel(k / 4).template operand<false>(n, k % 4));
      }
    }
  }

  template <class T, int kColumns, class Right>
  __device__ __forceinline__ static void multiply(Sums<kColumns>& d, const Fragments& a, Right b,
                                                  bool accumulate) {
    if (!accumulate) d = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int n = 0; n < kColumns / 16; ++n) {
        step_twice<T>(d.values + 8 * n, a.parts[k], b.template operand<true>(k, n));
      }
    }
  }

  template <int kPending = 0, int kColumns>
  __device__ static void await(Sums<kColumns>&) {}

  // d += a b, for 16 rows and 8 columns of d.
  template <class T>
  __device__ __forceinline__ static void step(float* d, const Fragment& a, uint32_t b_low,
                                              uint32_t b_high) {
#define JAXOPS_MMA(type)                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
    if constexpr (std::is_same_v<T, half>) {
      JAXOPS_MMA("f16");
    } else {
      JAXOPS_MMA("bf16");
    }
#undef JAXOPS_MMA
  }

 private:
  template <class T>
  __device__ __forceinline__ static void step_twice(float* d, const Fragment& a,
                                                    const Fragment& b) {
    step<T>(d, a, b[0], b[1]);
    step<T>(d + 4, a, b[2], b[3]);
  }

  __device__ static Fragment part(const Fragments& a, int k) { return a.parts[k]; }
  __device__ static Fragment part(SharedTile a, int k) {
    return a.fragment(threadIdx.x / kWarpSize % 4, k, threadIdx.x % kWarpSize);
  }
};

}  // namespace jaxops::attention
