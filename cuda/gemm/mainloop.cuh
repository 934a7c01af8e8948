// A GEMM whose sums go straight to an `Epilogue`.
//
// A block stays on its multiprocessor and takes tile after tile of the result. One thread copies
// their operands into a ring of stages. Two warpgroups take the tiles in turn, so that one's
// epilogue runs while the other has the tensor cores.
//
// Blocks work in clusters of two, on tiles that lie above one another. Each fetches half of the
// kernel's columns that they share, for both.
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

// A tile has kDown by kAcross panels. Each warp has a buffer for a strip of 16 of its rows.
template <int kDown_, int kAcross_>
struct Tiling {
  static constexpr int kDown = kDown_, kAcross = kAcross_;
  static constexpr int kRows = kDown * kPanel, kColumns = kAcross * kPanel;
  static constexpr int kStages = (kSharedPanels - kConsumers * kAcross) / (kDown + kAcross);

  using Sums = float[kDown][kColumns / 2];

  struct Shared {
    struct {
      Panel x[kDown], kernel[kAcross];
    } stages[kStages];
    Row strips[kConsumerWarps][kAcross][kWarpRows];
    Barrier filled[kStages], released[kStages], strips_filled[kConsumerWarps];
  };

  // A place in the ring.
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

  // Jobs go in row-major order, so x is read once and the kernel stays in L2.
  __device__ static int2 corner(unsigned job, unsigned jobs_across) {
    return {int(job % jobs_across * kColumns),
            int((job / jobs_across * kCluster + blockIdx.x % kCluster) * kRows)};
  }

  static int64_t jobs(const Problem& problem) {
    return ceil_div(problem.width, kColumns) * ceil_div(problem.rows, kCluster * kRows);
  }

  // Time follows the panels that the busiest cluster fetches, and its last epilogue has no cover.
  static int64_t cost(const Problem& problem, int clusters) {
    return ceil_div(jobs(problem), clusters) * (kCluster * kDown + kAcross) + kDown * kAcross;
  }
};

// A job is a tile for each block of a cluster.
__device__ inline unsigned first_job() { return blockIdx.x / kCluster; }
__device__ inline unsigned job_stride() { return gridDim.x / kCluster; }

template <class Epilogue>
struct Arguments {
  CUtensorMap x, kernel;
  typename Epilogue::Arguments of_epilogue;
  int steps;
  unsigned jobs, jobs_across;
};

template <class Epilogue, class Tiles = typename Epilogue::Tiles>
__device__ __forceinline__ void produce(const Arguments<Epilogue>& args,
                                        typename Tiles::Shared& shared) {
  const int own_rows = blockIdx.x % kCluster * (kPanel / kCluster);
  typename Tiles::Cursor at;
  for (unsigned job = first_job(); job < args.jobs; job += job_stride()) {
    const int2 corner = Tiles::corner(job, args.jobs_across);
    for (int step = 0; step < args.steps; ++step, at.advance()) {
      auto& stage = shared.stages[at.stage];
      Barrier& filled = shared.filled[at.stage];
      shared.released[at.stage].wait(at.parity ^ 1);
      filled.arrive_expecting(sizeof stage);
      tma::load(stage.x, args.x, step * kPanel, corner.y, filled);
#pragma unroll
      for (int across = 0; across < Tiles::kAcross; ++across) {
        const int column = Epilogue::kernel_column(args.of_epilogue, corner.x, across),
                  depth = step * kPanel;
        const int2 from = Epilogue::kKernelOrder == wgmma::kRowMajor
                              ? int2{column, depth + own_rows}
                              : int2{depth, column + own_rows};
        tma::multicast<kCluster>(stage.kernel[across][own_rows], args.kernel, from.x, from.y,
                                 filled);
      }
    }
  }
  // A block must outlive its neighbour's arrivals at its barriers.
  for (int stage = 0; stage < Tiles::kStages; ++stage, at.advance()) {
    shared.released[at.stage].wait(at.parity ^ 1);
  }
}

template <class Epilogue>
class Consumer {
  using Operand = typename Epilogue::Operand;
  using Tiles = typename Epilogue::Tiles;

 public:
  // The shuffle shows the compiler that `warp_` is the same across a warp.
  __device__ Consumer(const Arguments<Epilogue>& args, typename Tiles::Shared& shared)
      : args_(args),
        shared_(shared),
        warp_(__shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0)),
        lane_(threadIdx.x % kWarpSize) {}

  __device__ __forceinline__ void run() {
    const int group = warp_ / 4;
    const unsigned stride = job_stride();
    Epilogue epilogue(args_.of_epilogue, shared_, warp_, lane_);
    at_.skip(group * args_.steps);
    for (unsigned job = first_job() + group * stride; job < args_.jobs;
         job += kConsumers * stride) {
      epilogue.begin(Tiles::corner(job, args_.jobs_across));
      if (job >= stride) await_turn(group);
      start_step(false);
      for (int step = 1; step < args_.steps; ++step) {
        const int previous = at_.stage;
        at_.advance();
        start_step(true);
        wgmma::wait<1>();
        release(previous);
      }
      if (job + stride < args_.jobs) give_turn(group ^ 1);
      wgmma::wait<0>();
      release(at_.stage);
      at_.skip(1 + args_.steps);
#pragma unroll
      for (auto& sums : sums_) wgmma::pin(sums);
      epilogue.finish(sums_);
    }
    tma::await_stores();
  }

 private:
  __device__ static void await_turn(int group) {
    sync_named<kConsumers * kGroupThreads>(1 + group);
  }

  __device__ static void give_turn(int group) {
    arrive_named<kConsumers * kGroupThreads>(1 + group);
  }

  __device__ __forceinline__ void start_step(bool accumulate) {
    const auto& stage = shared_.stages[at_.stage];
    constexpr uint32_t kWithinBlock = 0x3ffff;  // higher bits number the blocks of a cluster
    const uint32_t x = shared_address(stage.x) & kWithinBlock,
                   kernel = shared_address(stage.kernel) & kWithinBlock;
    shared_.filled[at_.stage].wait(at_.parity);
    wgmma::fence();
#pragma unroll
    for (int k = 0; k < kPanel; k += 16) {
      constexpr wgmma::Order kOrder = Epilogue::kKernelOrder;
      const uint64_t right = wgmma::descriptor(
          kernel, k * (kOrder == wgmma::kRowMajor ? sizeof(Row) : sizeof(uint16_t)), sizeof(Panel));
#pragma unroll
      for (int down = 0; down < Tiles::kDown; ++down) {
        const uint64_t left = wgmma::descriptor(x, down * sizeof(Panel) + k * sizeof(uint16_t));
        wgmma::multiply<Operand, kOrder>(sums_[down], left, right, accumulate || k > 0);
      }
    }
    wgmma::commit();
  }

  __device__ __forceinline__ void release(int stage) {
    if (lane_ < kCluster) shared_.released[stage].arrive_in(lane_);
  }

  const Arguments<Epilogue>& args_;
  typename Tiles::Shared& shared_;
  const int warp_, lane_;
  typename Tiles::Cursor at_;
  typename Tiles::Sums sums_;
};

template <class Epilogue>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kCluster) void multiply(const __grid_constant__ Arguments<Epilogue> args) {
  using Tiles = typename Epilogue::Tiles;
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<typename Tiles::Shared*>(bytes);
  if (threadIdx.x < kWarpSize) {
    if (threadIdx.x < Tiles::kStages) {
      shared.filled[threadIdx.x].init(1);
      shared.released[threadIdx.x].init(4 * kCluster);
    }
    if (threadIdx.x < kConsumerWarps) shared.strips_filled[threadIdx.x].init(1);
    tma::publish_shared();
  }
  if (threadIdx.x == kProducerThread) {
    tma::prefetch(args.x), tma::prefetch(args.kernel), tma::prefetch(args.of_epilogue.out);
  }
  share_barriers_with_cluster();
  if (threadIdx.x >= kProducerThread) {
    wgmma::shrink_registers<24>();
    if (threadIdx.x == kProducerThread) produce(args, shared);
  } else {
    wgmma::grow_registers<240>();
    Consumer<Epilogue>(args, shared).run();
  }
}

inline int clusters() { return multiprocessors() / kCluster; }

template <class Epilogue>
void launch_gemm(const Problem& problem, cudaStream_t stream) {
  using Tiles = typename Epilogue::Tiles;
  const int64_t rows = problem.rows, width = problem.width,
                depth = bytes_of(problem.depth, problem.x.dtype) / 2;
  require(is_on_hopper(), "the GPU is not a Hopper");
  require(std::max({rows, depth, width}) <= INT_MAX / 2,
          "TMA cannot address more than 2^30 rows or columns");
  const bool is_row_major = Epilogue::kKernelOrder == wgmma::kRowMajor;
  const int64_t jobs = Tiles::jobs(problem);
  const Arguments<Epilogue> args{
      .x = tma::tensor_map(problem.x.data, {depth, rows}, {kPanel, Tiles::kRows}),
      .kernel = tma::tensor_map(problem.kernel.data,
                                {is_row_major ? width : depth, is_row_major ? depth : width},
                                {kPanel, kPanel / kCluster}),
      .of_epilogue = typename Epilogue::Arguments(problem),
      .steps = int(ceil_div(depth, kPanel)),
      .jobs = unsigned(jobs),
      .jobs_across = unsigned(ceil_div(width, Tiles::kColumns))};
  const Grid grid{std::min<int64_t>(jobs, clusters()) * kCluster, kThreads,
                  sizeof(typename Tiles::Shared)};
  launch(multiply<Epilogue>, grid, stream, args);
}

}  // namespace jaxops::gemm
