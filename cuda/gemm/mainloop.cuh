// A GEMM whose sums go straight to an `Epilogue`.
//
// The two warpgroups take a block's tiles in turn, so that one's epilogue runs while the other has
// the tensor cores. A cluster's tiles lie above one another, and share the kernel's columns.
#pragma once

#include "gemm/ring.cuh"

namespace jaxops::gemm {

// A tile has kDown by kAcross panels. Each warp has a buffer for a strip of 16 of its rows.
template <int kDown_, int kAcross_>
struct Tiling {
  static constexpr int kDown = kDown_, kAcross = kAcross_;
  static constexpr int kRows = kDown * kPanel, kColumns = kAcross * kPanel;

  using Sums = float[kDown][kColumns / 2];
  using Stages = Ring<kDown, kAcross, kSharedPanels - kConsumers * kAcross>;

  // One instruction takes up to three panels, and this is its share of the sums.
  static constexpr int kAcrossInMatmul = kAcross > 3 ? 2 : kAcross;
  __device__ static auto& of_matmul(float* sums, int across) {
    return *reinterpret_cast<float (*)[kAcrossInMatmul * kPanel / 2]>(sums + across * kPanel / 2);
  }

  struct Shared {
    Row strips[kConsumerWarps][kAcross][kWarpRows];
    Stages ring;
    Barrier strips_filled[kConsumerWarps];
  };

  // Jobs go in row-major order, so x is read once and the kernel stays in L2.
  __device__ static int2 corner(unsigned job, unsigned jobs_across) {
    return {int(job % jobs_across * kColumns),
            int((job / jobs_across * kCluster + rank_in_cluster()) * kRows)};
  }

  static int64_t jobs(const Problem& problem) {
    return ceil_div(problem.width, kColumns) * ceil_div(problem.rows, kCluster * kRows);
  }

  // Time follows the panels that the busiest cluster fetches, and its last epilogue has no cover.
  static int64_t cost(const Problem& problem, int clusters) {
    return ceil_div(jobs(problem), clusters) * (kCluster * kDown + kAcross) + kDown * kAcross;
  }
};

// For kernels that may outgrow L2. Jobs go down each band of rows before they go across, so the
// kernel is read from memory once for a band, while the band of x stays in L2.
template <int kDown, int kAcross>
struct Banded : Tiling<kDown, kAcross> {
  static constexpr unsigned kJobsDown = 8;

  __device__ static unsigned in_row_major_order(unsigned job, unsigned jobs, unsigned jobs_across) {
    const unsigned within = job % (kJobsDown * jobs_across), first = job - within,
                   height = min(kJobsDown, (jobs - first) / jobs_across);
    return first + within % height * jobs_across + within / height;
  }
};

template <class Epilogue>
struct Arguments {
  Operands operands;
  typename Epilogue::Arguments of_epilogue;
  unsigned jobs, jobs_across;
};

template <class Epilogue, class Tiles = typename Epilogue::Tiles>
__device__ __forceinline__ int2 corner_of(const Arguments<Epilogue>& args, unsigned job) {
  if constexpr (requires { Tiles::kJobsDown; }) {
    job = Tiles::in_row_major_order(job, args.jobs, args.jobs_across);
  }
  return Tiles::corner(job, args.jobs_across);
}

// For an epilogue's own 16-bit kernel, `[depth, width]`, whose rows are `pitch` apart.
inline CUtensorMap part_of_kernel(Array kernel, int64_t depth, int64_t width, int64_t pitch) {
  return tma::tensor_map(kernel.data, {width, depth}, {pitch, depth}, {kPanel, kPanel / kCluster});
}

// The kernel that a tile's panel is read from. An epilogue may bring several of its own.
template <class Epilogue>
__device__ __forceinline__ const CUtensorMap& kernel_of(const Arguments<Epilogue>& args, int corner,
                                                        int across) {
  if constexpr (requires { Epilogue::kernel(args.of_epilogue, corner, across); }) {
    return Epilogue::kernel(args.of_epilogue, corner, across);
  } else {
    return args.operands.kernel;
  }
}

template <class Epilogue, class Tiles = typename Epilogue::Tiles>
__device__ __forceinline__ void produce(const Arguments<Epilogue>& args,
                                        typename Tiles::Stages& ring) {
  const int own_rows = rank_in_cluster() * (kPanel / kCluster);
  typename Tiles::Stages::Cursor at;
  for (unsigned job = first_job(); job < args.jobs; job += job_stride()) {
    const int2 corner = corner_of(args, job);
    for (int step = 0; step < args.operands.steps; ++step, at.advance()) {
      auto& stage = ring.claim(at);
      Barrier& filled = ring.filled[at.stage];
      tma::load(stage.x, args.operands.x, step * kPanel, corner.y, filled);
#pragma unroll
      for (int across = 0; across < Tiles::kAcross; ++across) {
        const int column = Epilogue::kernel_column(args.of_epilogue, corner.x, across),
                  depth = step * kPanel;
        const int2 from = Epilogue::kKernelOrder == wgmma::kRowMajor
                              ? int2{column, depth + own_rows}
                              : int2{depth, column + own_rows};
        tma::multicast<kCluster>(stage.kernel[across][own_rows], kernel_of(args, corner.x, across),
                                 from.x, from.y, filled);
      }
    }
  }
  ring.drain(at);
}

__device__ inline void await_turn(int group) { sync_named<kProducerThread>(1 + group); }
__device__ inline void give_turn(int group) { arrive_named<kProducerThread>(1 + group); }

template <class Epilogue, class Tiles = typename Epilogue::Tiles>
__device__ __forceinline__ void consume(const Arguments<Epilogue>& args,
                                        typename Tiles::Shared& shared) {
  constexpr wgmma::Order kOrder = Epilogue::kKernelOrder;
  const int warp = warp_in_block(), lane = threadIdx.x % kWarpSize, group = warp / 4;
  const int steps = args.operands.steps;
  const unsigned stride = job_stride();
  if (threadIdx.x == 0) tma::prefetch(args.of_epilogue.out);
  Epilogue epilogue(args.of_epilogue, shared, warp, lane);
  typename Tiles::Sums sums;
  typename Tiles::Stages::Cursor at;
  at.skip(group * steps);
  for (unsigned job = first_job() + group * stride; job < args.jobs; job += kConsumers * stride) {
    epilogue.begin(corner_of(args, job));
    if (job >= stride) await_turn(group);
    shared.ring.template multiply<kOrder>(at, steps, lane, [&](auto left, auto right, bool adds) {
#pragma unroll
      for (int down = 0; down < Tiles::kDown; ++down) {
#pragma unroll
        for (int across = 0; across < Tiles::kAcross; across += Tiles::kAcrossInMatmul) {
          wgmma::multiply<typename Epilogue::Operand, kOrder>(Tiles::of_matmul(sums[down], across),
                                                              left(down), right(across), adds);
        }
      }
    });
    if (job + stride < args.jobs) give_turn(group ^ 1);
    wgmma::wait<0>();
    shared.ring.release(at, lane);
    at.skip(1 + steps);
#pragma unroll
    for (auto& of_panels : sums) wgmma::pin(of_panels);
    epilogue.finish(sums);
  }
  tma::await_stores();
}

template <class Epilogue>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kCluster) void multiply(const __grid_constant__ Arguments<Epilogue> args) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<typename Epilogue::Tiles::Shared*>(bytes);
  const auto init = [&] {
    shared.ring.init(kConsumerWarps / kConsumers);
    if (threadIdx.x < kConsumerWarps) shared.strips_filled[threadIdx.x].init(1);
  };
  take_roles(
      args.operands, init, [&] { produce(args, shared.ring); }, [&] { consume(args, shared); });
}

// `more` is whatever else the epilogue's arguments are made from.
template <class Epilogue, class... More>
void launch_gemm(const Problem& problem, cudaStream_t stream, const More&... more) {
  using Tiles = typename Epilogue::Tiles;
  const int64_t jobs = Tiles::jobs(problem);
  const Arguments<Epilogue> args{
      .operands = {problem, Epilogue::kKernelOrder, Tiles::kRows, kPanel / kCluster},
      .of_epilogue = typename Epilogue::Arguments(problem, more...),
      .jobs = unsigned(jobs),
      .jobs_across = unsigned(ceil_div(problem.width, Tiles::kColumns))};
  launch(multiply<Epilogue>, grid_for<typename Tiles::Shared>(jobs), stream, args);
}

}  // namespace jaxops::gemm
