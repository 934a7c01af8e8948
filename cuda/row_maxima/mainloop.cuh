// A GEMM of rows with tokens, for an epilogue that keeps only maxima. On Hopper alone.
//
// A job is some rows, which a cluster's two blocks share, against a few runs of tokens. A `Work`
// says what the jobs are:
//
//   kRuns                1: a block has one run, and each warpgroup takes 128 of up to 256 rows.
//                        2: there are up to 128 rows, and each warpgroup has its own run.
//   kTokens              how many a tile has
//   kBoxRows             how many rows one copy moves
//   jobs                 how many there are
//   job(index, run)      a `Job` or an extension of one, for one of the cluster's runs
//   first_row(job, box)  where in its array a box of a job's rows begins
//   Epilogue             a warp's, for one job. It gets `begin(first_token)` before each tile's
//                        matmuls, and `finish(sums)` after them.
#pragma once

#include "gemm/ring.cuh"
#include "row_maxima/maxima.cuh"

namespace jaxops::row_maxima {

using gemm::kCluster;
using gemm::kPanel;

constexpr int kGroupRows = 4 * kRows;

constexpr int job_rows(int runs) { return gemm::kConsumers / runs * kGroupRows; }

// All the runs of a job must have the same `rows` and `tiles`.
struct Job {
  int rows, first_token, tiles;
};

// An even number of stages, so that rows of two panels can stay in them.
template <class Work, int kDown = job_rows(Work::kRuns) / kPanel,
          int kAcross = Work::kTokens / kPanel>
using Ring =
    gemm::Ring<kDown, kAcross, gemm::kSharedPanels - gemm::kSharedPanels % (2 * (kDown + kAcross))>;

template <class Work>
struct Arguments {
  gemm::Operands operands;
  Work work;
};

template <class Work>
__device__ __forceinline__ void produce(const Arguments<Work>& args, Ring<Work>& ring) {
  using Stage = typename Ring<Work>::Stage;
  constexpr int kStages = Ring<Work>::kStages, kRuns = Work::kRuns, kBoxRows = Work::kBoxRows;
  const auto& [operands, work] = args;
  const int rank = gemm::rank_in_cluster();
  // At such a depth a stage always gets the same channels, and so keeps its rows for a whole job.
  const bool do_rows_stay = kStages % operands.steps == 0;
  typename Ring<Work>::Cursor at;
  for (unsigned index = gemm::first_job(); index < work.jobs; index += gemm::job_stride()) {
    const auto job = work.job(index, rank * kRuns);
    const int apart = work.job(index, (rank + 1) * kRuns - 1).first_token - job.first_token;
    int boxes = ceil_div(job.rows, kBoxRows), stale_stages = kStages;
    for (unsigned turn = 0; turn < job.tiles * kRuns; ++turn) {
      const int token = job.first_token + turn % kRuns * apart + turn / kRuns * Work::kTokens;
      for (int step = 0; step < operands.steps; ++step, at.advance()) {
        Stage& stage = ring.claim(at, sizeof(Stage::kernel) + boxes * sizeof(gemm::Row[kBoxRows]));
        Barrier& filled = ring.filled[at.stage];
        tma::load(stage.kernel, operands.kernel, step * kPanel, token, filled);
#pragma unroll 1
        for (int box = rank; box < boxes; box += kCluster) {
          tma::multicast<kCluster>(stage.x[0] + box * kBoxRows, operands.x, step * kPanel,
                                   work.first_row(job, box), filled);
        }
        if (do_rows_stay && --stale_stages == 0) boxes = 0;
      }
    }
  }
  ring.drain(at);
}

// From the descriptor of 128 rows, that of every other 8 of them. Two matmuls then give each warp
// 32 rows that are adjacent in memory.
__device__ __forceinline__ uint64_t half_of(uint64_t rows, int half) {
  constexpr uint64_t kEightRows = sizeof(gemm::Row[8]) >> 4;
  return rows + half * kEightRows + (kEightRows << 32);
}

template <class T, class Work>
__device__ __forceinline__ void consume(const Arguments<Work>& args, Ring<Work>& ring) {
  constexpr wgmma::Order kOrder = wgmma::kColumnMajor;
  constexpr int kRuns = Work::kRuns, kWarpsInRun = gemm::kConsumerWarps / kRuns;
  const auto& [operands, work] = args;
  const unsigned warp_in_block = gemm::warp_in_block();
  const int own_run = warp_in_block / kWarpsInRun % kRuns, warp = warp_in_block % kWarpsInRun;
  const int lane = threadIdx.x % kWarpSize, group_row = warp / 4 * kGroupRows;
  Sums<Work::kTokens> sums;
  typename Ring<Work>::Cursor at;
  for (unsigned index = gemm::first_job(); index < work.jobs; index += gemm::job_stride()) {
    const auto job = work.job(index, gemm::rank_in_cluster() * kRuns + own_run);
    typename Work::Epilogue epilogue(work, job, warp, lane);
    for (unsigned turn = 0; turn < job.tiles * kRuns; ++turn) {
      if (turn % kRuns != own_run || group_row >= job.rows) {
#pragma unroll 1
        for (int step = 0; step < operands.steps; ++step, at.advance()) {
          ring.receive(at);
          ring.release(at, lane);
        }
        continue;
      }
      epilogue.begin(job.first_token + turn / kRuns * Work::kTokens);
      const auto matmuls = [&](auto left, auto right, bool adds) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          wgmma::multiply<T, kOrder>(sums[half], half_of(left(group_row / kPanel), half), right(0),
                                     adds);
        }
      };
      ring.template multiply<kOrder>(at, operands.steps, lane, matmuls);
      wgmma::wait<0>();
      ring.release(at, lane);
      at.advance();
#pragma unroll
      for (auto& half : sums) wgmma::pin(half);
      if (warp * kRows < job.rows) epilogue.finish(sums);
    }
  }
}

template <class T, class Work>
__global__ __launch_bounds__(gemm::kThreads, 1)
    __cluster_dims__(kCluster) void find_maxima(const __grid_constant__ Arguments<Work> args) {
  extern __shared__ __align__(1024) char bytes[];
  auto& ring = *reinterpret_cast<Ring<Work>*>(bytes);
  gemm::take_roles(
      args.operands, [&] { ring.init(gemm::kConsumerWarps); }, [&] { produce(args, ring); },
      [&] { consume<T>(args, ring); });
}

// A row-major array of `count` vectors.
struct Vectors {
  Array data;
  int64_t count;
};

// Both operands have one 16-bit dtype and start at a multiple of 16 bytes, and `depth` is a
// multiple of 8.
template <class Work>
void launch_gemm(Vectors rows, Vectors tokens, int64_t depth, const Work& work,
                 cudaStream_t stream) {
  const gemm::Problem problem{.rows = rows.count,
                              .depth = depth,
                              .width = tokens.count,
                              .x = rows.data,
                              .kernel = tokens.data};
  const Arguments<Work> args{{problem, wgmma::kColumnMajor, Work::kBoxRows, Work::kTokens}, work};
  with_half_type(rows.data.dtype, [&]<class T>() {
    launch(find_maxima<T, Work>, gemm::grid_for<Ring<Work>>(work.jobs), stream, args);
  });
}

}  // namespace jaxops::row_maxima
