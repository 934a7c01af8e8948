// The engine for sm_90a: TMA copies tiles, and wgmma multiplies them while the warps go on.
#pragma once

#include "attention/tiles.cuh"
#include "common/tma.cuh"

namespace jaxops::attention {

struct Hopper {
  static constexpr int kProducerArrivals = 1;
  // Its matmuls run while the warps go on, and read their right operand from shared memory only.
  static constexpr bool kIsHopper = true;

  // Tokens to copy `rows` rows of at a time.
  struct Tensor {
    CUtensorMap map;

    Tensor() = default;
    Tensor(const Problem& problem, const Tokens& tokens, int rows = kTile) {
      if (!tokens) return;
      map = tma::tensor_map(
          tokens.data, {problem.head_dim, tokens.heads, tokens.length, problem.entries.size()},
          {problem.head_dim, tokens.stride, tokens.length, problem.entries.size()},
          {kTile, 1, rows, 1});
    }
  };

  __device__ static void prefetch(const Tensor& tensor) { tma::prefetch(tensor.map); }
  __device__ static void publish() { tma::publish_shared(); }

  __device__ static void copy_panel(void* to, const Tensor& from, int entry, int token, int head,
                                    int channel, Barrier& barrier) {
    if (tma::is_elected()) tma::load(to, from.map, {channel, head, token, entry}, barrier);
  }

  __device__ static void copy_bytes(void* to, const void* from, int bytes, Barrier& barrier) {
    if (tma::is_elected()) tma::load_bytes(to, from, bytes, barrier);
  }

  // Follows the copies. The barrier completes when they have arrived, and one lane has run `write`.
  template <class Write>
  __device__ static void finish(Barrier& barrier, int bytes, Write write) {
    if (!tma::is_elected()) return;
    write();
    barrier.arrive_expecting(bytes);
  }

  // Starts to copy out 16 rows of a panel, which this warp has written.
  __device__ static void store_rows(const uint16_t* from, const Tensor& to, int entry, int token,
                                    int head, int channel) {
    tma::publish_warp();
    if (tma::is_elected()) {
      tma::store(to.map, {channel, head, token, entry}, from);
      tma::commit_stores();
    }
  }

  // Starts to add a warp's 16 rows to `to`, in `accumulator_order`, as a store from each of two
  // buffers. Atomic instructions would hold up every shared-memory access behind them.
  template <class Buffers>
  __device__ __forceinline__ static void add_rows(float* to, const Accumulator& rows, int lane,
                                                  Buffers buffer) {
    constexpr int kHalf = kWarpRows * kTile / 2;
    await_stores();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      static_cast<Floats<4>*>(buffer(i / 4))[i % 4 * kWarpSize + lane] = rows.quartet(i);
    }
    tma::publish_warp();
    if (tma::is_elected()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        tma::add_floats(to + kHalf * i, buffer(i), kHalf);
        tma::commit_stores();
      }
    }
  }

  // Waits until all but the last kPending of this warp's stores have read their buffers.
  template <int kPending = 0>
  __device__ static void await_stores() {
    tma::await_warp_stores<kPending>();
  }

  // Puts this warp's earlier stores before its later ones.
  __device__ static void order_stores() { tma::complete_stores(); }

  // Starts d (+)= a b^T, where both have kWidth columns.
  template <class T, int kWidth, class Left>
  __device__ __forceinline__ static void multiply_transposed(Accumulator& d, const Left& a,
                                                             SharedTile b, bool accumulate) {
    wgmma::begin(d.values);
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      wgmma::multiply<T, wgmma::kColumnMajor>(d.values, part(a.panel(k / 4), k % 4),
                                              part(b.panel(k / 4), k % 4), accumulate || k);
    }
    wgmma::commit();
  }

  // Starts d (+)= a b, for one panel of b.
  template <class T, int kColumns>
  __device__ __forceinline__ static void multiply(Sums<kColumns>& d, const Fragments& a,
                                                  SharedTile b, bool accumulate) {
    wgmma::begin(d.values);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wgmma::multiply<T, wgmma::kRowMajor>(
          d.values, a.parts[k], wgmma::descriptor(b.address, k * kPanelBytes / 4), accumulate || k);
    }
    wgmma::commit();
  }

  // Waits until all but the last kPending matmuls are done. `d` must not be one of those.
  template <int kPending = 0, int kColumns>
  __device__ __forceinline__ static void await(Sums<kColumns>& d) {
    wgmma::await<kPending>(d.values);
  }

 private:
  // The kth 16 columns of a panel.
  __device__ static const Fragment& part(const Fragments& panel, int k) { return panel.parts[k]; }
  __device__ static uint64_t part(SharedTile panel, int k) {
    return wgmma::descriptor(panel.address, 32 * k);
  }
};

}  // namespace jaxops::attention
