// A GEMM of rows with tokens, for an epilogue that keeps only maxima. On Hopper alone.
//
// A job is up to 256 rows, which a cluster's two blocks share, against a run of tokens for each
// block. The two warpgroups take half of the rows each. A `Work` says what the jobs are:
//
//   kTokens              how many a tile has
//   kBoxRows             how many rows one copy moves
//   jobs, job(index)     a `Job`, or an extension of one
//   first_row(job, box)  where in its array a box of a job's rows begins
//   Epilogue             a warp's, for one job. It gets `begin(first_token)` before each tile's
//                        matmuls, and `finish(sums)` after them.
#pragma once

#include <cstdlib>

#include "gemm/mainloop.cuh"
#include "row_maxima/maxima.cuh"

namespace jaxops::row_maxima {

using gemm::kCluster;
using gemm::kPanel;

constexpr int kJobRows = gemm::kConsumerWarps * kRows;

inline int knob(const char* name, int otherwise) {  // KNOB
  const char* value = getenv(name);
  return value ? atoi(value) : otherwise;
}

// Both blocks of a cluster must have the same `rows` and `tiles`.
struct Job {
  int rows, first_token, tiles;
};

template <class Work>
using Ring = gemm::Ring<kJobRows / kPanel, Work::kTokens / kPanel, gemm::kSharedPanels>;

template <class Work>
struct Arguments {
  gemm::Operands operands;
  Work work;
  int lead, prefetch;  // KNOB
};

template <class Work>
__device__ __forceinline__ void produce(const Arguments<Work>& args, Ring<Work>& ring) {
  using Stage = typename Ring<Work>::Stage;
  constexpr int kStages = Ring<Work>::kStages, kBoxRows = Work::kBoxRows;
  const auto& [operands, work, lead, prefetch] = args;
  // At such a depth a stage always gets the same channels, and so keeps its rows for a whole job.
  const bool do_rows_stay = kStages % operands.steps == 0;
  typename Ring<Work>::Cursor at;
  for (unsigned index = gemm::first_job(); index < work.jobs; index += gemm::job_stride()) {
    const auto job = work.job(index);
    int boxes = ceil_div(job.rows, kBoxRows), stale_stages = kStages;
    const int end = job.first_token + job.tiles * Work::kTokens;
    for (int token = job.first_token; token < end; token += Work::kTokens) {
      for (int step = 0; step < operands.steps; ++step, at.advance()) {
        if (prefetch && token + prefetch * Work::kTokens < end)  // KNOB
          tma::prefetch(operands.kernel, step * kPanel, token + prefetch * Work::kTokens);
        Stage& stage = ring.claim(at, sizeof(Stage::kernel) + boxes * sizeof(gemm::Row[kBoxRows]));
        Barrier& filled = ring.filled[at.stage];
        tma::load(stage.kernel, operands.kernel, step * kPanel, token, filled);
#pragma unroll 1
        for (int box = gemm::rank_in_cluster(); box < boxes; box += kCluster) {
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
  const auto& [operands, work, lead, prefetch] = args;
  const int warp = gemm::warp_in_block(), lane = threadIdx.x % kWarpSize, group = warp / 4;
  const int steps = operands.steps;
  // If the ring holds two tiles, one warpgroup's epilogue can run under all the other's matmuls.
  const bool takes_turns = lead;
  const int first_steps = lead ? min(lead, steps) : steps;
  Sums<Work::kTokens> sums;
  typename Ring<Work>::Cursor at;
  if (takes_turns && group == 1) gemm::give_turn(0);
  for (unsigned index = gemm::first_job(); index < work.jobs; index += gemm::job_stride()) {
    const auto job = work.job(index);
    const bool has_rows = warp * kRows < job.rows;
    typename Work::Epilogue epilogue(work, job, warp, lane);
    for (int tile = 0; tile < job.tiles; ++tile) {
      epilogue.begin(job.first_token + tile * Work::kTokens);
      if (takes_turns) gemm::await_turn(group);
      if (group * 4 * kRows >= job.rows) {
        if (takes_turns) gemm::give_turn(group ^ 1);
        for (int step = 0; step < steps; ++step, at.advance()) {
          ring.receive(at);
          ring.release(at, lane);
        }
        continue;
      }
      ring.template multiply<kOrder>(at, first_steps, lane, [&](auto left, auto right, bool adds) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          wgmma::multiply<T, kOrder>(sums[half], half_of(left(2 * group), half), right(0), adds);
        }
      });
      if (takes_turns) gemm::give_turn(group ^ 1);
      wgmma::wait<0>();
      ring.release(at, lane);
      at.advance();
      if (first_steps < steps) {  // KNOB
        ring.template multiply<kOrder>(
            at, steps - first_steps, lane, [&](auto left, auto right, bool) {
#pragma unroll
              for (int half = 0; half < 2; ++half) {
                wgmma::multiply<T, kOrder>(sums[half], half_of(left(2 * group), half), right(0),
                                           true);
              }
            });
        wgmma::wait<0>();
        ring.release(at, lane);
        at.advance();
      }
#pragma unroll
      for (auto& half : sums) wgmma::pin(half);
      if (has_rows) epilogue.finish(sums);
    }
  }
  if (takes_turns && group == 0) gemm::await_turn(0);
}

template <class T, class Work>
__global__ __launch_bounds__(gemm::kThreads, 1)
    __cluster_dims__(kCluster) void find_maxima(const __grid_constant__ Arguments<Work> args) {
  extern __shared__ __align__(1024) char bytes[];
  auto& ring = *reinterpret_cast<Ring<Work>*>(bytes);
  gemm::take_roles(
      args.operands, [&] { ring.init(gemm::kConsumerWarps); }, [&] { produce(args, ring); },
      [&] { row_maxima::consume<T>(args, ring); });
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
  const Arguments<Work> args{{problem, wgmma::kColumnMajor, Work::kBoxRows, Work::kTokens},
                             work,
                             knob("K_LEAD", depth <= 128 ? 2 : 0),
                             knob("K_PREFETCH", 0)};
  with_half_type(rows.data.dtype, [&]<class T>() {
    launch(find_maxima<T, Work>, gemm::grid_for<Ring<Work>>(work.jobs), stream, args);
  });
}

}  // namespace jaxops::row_maxima
