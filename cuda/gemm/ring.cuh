// The ring of stages that carries a GEMM's operands from memory to the tensor cores.
//
// A block stays on its multiprocessor and takes job after job. One thread fills the stages, and two
// warpgroups multiply. Blocks work in clusters of two that share one operand: each fetches half of
// it, for both.
//
// 8-bit operands move in pairs, as if they were of 16 bits and half as deep.
#pragma once

#include <algorithm>

#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "gemm/kernels.h"

namespace jaxops::gemm {

using wgmma::kGroupThreads;

constexpr int kPanel = 64;  // the side of the squares that tiles and stages are made of
constexpr int kCluster = 2;
constexpr int kConsumers = 2;
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr int kProducerThread = kConsumers * kGroupThreads;
constexpr int kThreads = kProducerThread + kGroupThreads;
constexpr int kSharedPanels = 28;

using Row = uint16_t[kPanel];
using Panel = Row[kPanel];

// A job is a tile for each block of a cluster.
__device__ inline unsigned first_job() { return blockIdx.x / kCluster; }
__device__ inline unsigned job_stride() { return gridDim.x / kCluster; }
__device__ inline int rank_in_cluster() { return blockIdx.x % kCluster; }

// The shuffle shows the compiler that this is the same across a warp.
__device__ inline int warp_in_block() {
  return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
}

// For tiles of kDown by kAcross panels, in at most kPanels of shared memory.
template <int kDown, int kAcross, int kPanels>
struct Ring {
  static constexpr int kStages = kPanels / (kDown + kAcross);

  struct Stage {
    Panel x[kDown], kernel[kAcross];
  };

  struct Cursor {
    int stage = 0, parity = 0;

    __device__ void advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
    __device__ void skip(unsigned count) {
      parity ^= (stage + count) / kStages % 2;
      stage = (stage + count) % kStages;
    }
  };

  Stage stages[kStages];
  Barrier filled[kStages], released[kStages];

  // Each stage is read by that many `warps` of each block.
  __device__ void init(int warps) {
    if (threadIdx.x >= kStages) return;
    filled[threadIdx.x].init(1);
    released[threadIdx.x].init(warps * kCluster);
  }

  // Waits until both blocks are done with a stage, for which `bytes` are then due.
  __device__ __forceinline__ Stage& claim(Cursor at, int bytes = sizeof(Stage)) {
    released[at.stage].wait(at.parity ^ 1);
    filled[at.stage].arrive_expecting(bytes);
    return stages[at.stage];
  }

  // A block must outlive its neighbour's arrivals at its barriers.
  __device__ __forceinline__ void drain(Cursor at) {
    for (int stage = 0; stage < kStages; ++stage, at.advance()) {
      released[at.stage].wait(at.parity ^ 1);
    }
  }

  __device__ __forceinline__ Stage& receive(Cursor at) {
    filled[at.stage].wait(at.parity);
    return stages[at.stage];
  }

  __device__ __forceinline__ void release(Cursor at, int lane) {
    if (lane < kCluster) released[at.stage].arrive_in(lane);
  }

  // Calls `matmuls(left, right, accumulate)` for each 16 of the depth. `left(down)` and
  // `right(across)` describe the operands from those panels on. On return the stage `at` is still
  // being multiplied.
  template <wgmma::Order kKernelOrder, class Matmuls>
  __device__ __forceinline__ void multiply(Cursor& at, int steps, int lane, Matmuls matmuls) {
    start_step<kKernelOrder>(at, false, matmuls);
    for (int step = 1; step < steps; ++step) {
      const Cursor previous = at;
      at.advance();
      start_step<kKernelOrder>(at, true, matmuls);
      wgmma::wait<1>();
      release(previous, lane);
    }
  }

 private:
  template <wgmma::Order kKernelOrder, class Matmuls>
  __device__ __forceinline__ void start_step(Cursor at, bool accumulate, Matmuls matmuls) {
    constexpr int kDepthBytes = kKernelOrder == wgmma::kRowMajor ? sizeof(Row) : sizeof(uint16_t);
    const uint32_t x = wgmma::address_in_block(stages[at.stage].x),
                   kernel = wgmma::address_in_block(stages[at.stage].kernel);
    receive(at);
    wgmma::fence();
#pragma unroll
    for (int k = 0; k < kPanel; k += 16) {
      const auto left = [&](int down) {
        return wgmma::descriptor(x, down * sizeof(Panel) + k * sizeof(uint16_t));
      };
      const auto right = [&](int across) {
        return wgmma::descriptor(kernel, across * sizeof(Panel) + k * kDepthBytes, sizeof(Panel));
      };
      matmuls(left, right, accumulate || k > 0);
    }
    wgmma::commit();
  }
};

// Where the stages come from. A copy moves `x_rows` of x, or `kernel_rows` of the kernel as it
// lies.
struct Operands {
  CUtensorMap x, kernel;
  int steps;

  Operands(const Problem& problem, wgmma::Order kernel_order, int x_rows, int kernel_rows) {
    const int64_t width = problem.width, depth = bytes_of(problem.depth, problem.x.dtype) / 2;
    require(is_on_hopper(), "the GPU is not a Hopper");
    require(std::max({problem.rows, depth, width}) <= INT_MAX / 2,
            "TMA cannot address more than 2^30 rows or columns");
    const bool is_row_major = kernel_order == wgmma::kRowMajor;
    x = tma::tensor_map(problem.x.data, {depth, problem.rows}, {kPanel, x_rows});
    kernel = tma::tensor_map(problem.kernel.data,
                             {is_row_major ? width : depth, is_row_major ? depth : width},
                             {kPanel, kernel_rows});
    steps = ceil_div(depth, kPanel);
  }
};

// For copies of a warp's rows of one panel.
inline CUtensorMap strips_of(Array array, int64_t rows, int64_t width) {
  return tma::tensor_map(array.data, {bytes_of(width, array.dtype) / 2, rows}, {kPanel, kWarpRows});
}

// The sums of squares of a thread's two rows, over the kColumns of a matmul that start at `sums`.
template <int kColumns>
__device__ __forceinline__ Floats<2> sum_of_squares(const float* sums) {
  Floats<4> chains{};
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) chains[i % 4] += sums[i] * sums[i];
  return generate<2>([&](int row) { return warp_sum(chains[2 * row] + chains[2 * row + 1], 4); });
}

inline int clusters() { return multiprocessors() / kCluster; }

template <class Shared>
Grid grid_for(int64_t jobs) {
  return {std::min<int64_t>(jobs, clusters()) * kCluster, kThreads, sizeof(Shared)};
}

// Once the first warp has run `init`, one thread runs `produce`, and two warpgroups `consume`.
template <class Init, class Produce, class Consume>
__device__ __forceinline__ void take_roles(const Operands& operands, Init init, Produce produce,
                                           Consume consume) {
  if (threadIdx.x < kWarpSize) init(), tma::publish_shared();
  if (threadIdx.x == kProducerThread) tma::prefetch(operands.x), tma::prefetch(operands.kernel);
  share_barriers_with_cluster();
  if (threadIdx.x >= kProducerThread) {
    wgmma::shrink_registers<24>();
    if (threadIdx.x == kProducerThread) produce();
  } else {
    wgmma::grow_registers<240>();
    consume();
  }
}

}  // namespace jaxops::gemm
