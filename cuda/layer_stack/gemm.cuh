// A GEMM for few rows, spread over the multiprocessors.
//
// A block brings its whole tile of the weights into shared memory while earlier kernels run. After
// its wait it reads only x: all at once if that fits beside the weights, and else through a ring.
#pragma once

#include "common/gelu.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "layer_stack/chain.cuh"

namespace jaxops::layer_stack {

using wgmma::kGroupThreads;

constexpr int kGroupRows = 64, kMostGroups = 2, kStageDepth = 64;
constexpr int kFewestStages = 4, kMostStages = 32;
// A tile's panels are so narrow that none straddles two matrices, or the two halves of a gate.
constexpr int kPanels = 2, kPanelColumns = kWidthStep,
              kPanelBytes = 2 * kStageDepth * kPanelColumns;

// So some tiling always fits.
static_assert(std::max(kMostWidth, kMostDepth / kMostSplits) / kStageDepth * kPanels *
                  kPanelBytes <=
              128 * 1024);

// How a GEMM is cut into blocks. Each has `steps` of the depth, and room for `stages` of x's.
struct Tiles {
  int rows, steps, stages;

  __host__ __device__ int groups() const { return ceil_div(rows, kGroupRows); }
  __host__ __device__ int stage_bytes() const { return 2 * kStageDepth * rows; }
  __host__ __device__ int weight_bytes() const { return steps * kPanels * kPanelBytes; }
  // A warpgroup reads all its rows, and drops the sums of those that a stage lacks.
  __host__ __device__ int data_bytes() const {
    const int overrun = 2 * kStageDepth * (groups() * kGroupRows - rows);
    return stages * stage_bytes() + std::max(weight_bytes(), overrun);
  }
  __host__ __device__ int shared_bytes() const {
    return data_bytes() + 2 * kMostStages * sizeof(Barrier);
  }
  // Then the next kernel starts at once. Or else its blocks would crowd into the few free places.
  __device__ bool leaves_room() const { return 2 * shared_bytes() < kMostSharedBytes; }

  int splits(const Gemm& gemm) const { return ceil_div(gemm.weights.depth, steps * kStageDepth); }
  dim3 blocks(const Gemm& gemm) const {
    return dim3(ceil_div(gemm.weights.width(), kPanels * kPanelColumns), ceil_div(gemm.rows, rows),
                splits(gemm));
  }
};

struct GemmMaps {
  CUtensorMap x, weights[Matrices::kMost];
};

template <int N>
__device__ __forceinline__ Floats<N> activate(Activation activation, const Floats<N>& z) {
  const auto each = [&](auto function) {
    return generate<N>([&](int i) { return function(z[i]); });
  };
  if (activation == Activation::kNone) return z;
  if (activation == Activation::kGelu)
    return each([](float z) { return gelu<Accuracy::kHalf>(z); });
  if (activation == Activation::kSilu) return each([](float z) { return silu(z); });
  if (activation == Activation::kRelu) return each([](float z) { return z < 0 ? 0 : z; });
  return each([](float z) { return tanh_gelu(z); });
}

// One block's work. The grid is the tiles of columns, those of rows, and the splits of the depth.
template <class T, bool kIsGated>
struct GemmBlock {
  static constexpr int kOutPanels = kIsGated ? kPanels / 2 : kPanels;
  static constexpr int kOfPanel = kPanelColumns / 2;  // a thread's sums

  const Gemm& gemm;
  const Tiles& tiles;
  char* const stages;
  char* const weights = stages + tiles.stages * tiles.stage_bytes();
  Barrier* const filled = reinterpret_cast<Barrier*>(stages + tiles.data_bytes());
  Barrier* const released = filled + kMostStages;

  const int width = gemm.weights.width() / (kIsGated ? 2 : 1);
  const int first_column = blockIdx.x * kOutPanels * kPanelColumns;
  const int first_row = blockIdx.y * tiles.rows, first_step = blockIdx.z * tiles.steps;
  const int steps = min(tiles.steps, ceil_div(gemm.weights.depth, kStageDepth) - first_step);

  // Past the end, a panel repeats the last, and is not stored.
  __device__ int column_of(int panel) const {
    const int column = first_column + panel % kOutPanels * kPanelColumns;
    return min(column, width - kPanelColumns) + panel / kOutPanels * width;
  }

  __device__ void fetch(const GemmMaps& maps) const {
    // A stage's first phase also counts its step's weights, and the last stage's all the rest.
    const int at_once = min(steps, tiles.stages);
    for (int step = 0; step < steps; ++step) {
      const int counted = step + 1 < at_once ? 1 : steps - step;
      if (step < at_once)
        filled[step].arrive_expecting(tiles.stage_bytes() + counted * kPanels * kPanelBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const auto [matrix, column] = gemm.weights.locate(column_of(panel));
        tma::load(weights + (step * kPanels + panel) * kPanelBytes, maps.weights[matrix], column,
                  (first_step + step) * kStageDepth, filled[min(step, at_once - 1)]);
      }
    }
    const auto fetch_x = [&](int step, int stage) {
      tma::load(stages + stage * tiles.stage_bytes(), maps.x, (first_step + step) * kStageDepth,
                first_row, filled[stage]);
    };
    tma::prefetch(maps.x);

    await_previous(stages, at_once);
    if (!tiles.leaves_room()) start_next();
    for (int step = 0; step < at_once; ++step) fetch_x(step, step);
    for (int step = at_once; step < steps; ++step) {
      const int stage = step % at_once;
      released[stage].wait((step / at_once - 1) % 2);
      filled[stage].arrive_expecting(tiles.stage_bytes());
      fetch_x(step, stage);
    }
  }

  __device__ void compute() const {
    const int lane = threadIdx.x % kWarpSize, pair = lane % 4 * 2;
    float sums[kPanels * kOfPanel];
#pragma unroll
    for (int i = 0; i < kPanels * kOfPanel; i += 4) {
      const int column = column_of(i / kOfPanel) + 2 * (i % kOfPanel) + pair;
      const Floats<2> bias = fetch_if<2>(gemm.bias, gemm.bias + column).floats();
      sums[i] = sums[i + 2] = bias[0], sums[i + 1] = sums[i + 3] = bias[1];
    }
    const int group = __shfl_sync(kWholeWarp, threadIdx.x / kGroupThreads, 0);
    const uint32_t x = shared_address(stages) + group * 2 * kStageDepth * kGroupRows;
    const uint32_t panels = shared_address(weights);

    await_previous(stages);
    wgmma::pin(sums);
    for (int step = 0, stage = 0, parity = 0, previous = 0; step < steps; ++step) {
      filled[stage].wait(parity);
      wgmma::fence();
#pragma unroll
      for (int k = 0; k < kStageDepth; k += 16) {
        wgmma::multiply<T, wgmma::kRowMajor>(
            sums, wgmma::descriptor(x + stage * tiles.stage_bytes(), 2 * k),
            wgmma::descriptor<2 * kPanelColumns>(panels + step * kPanels * kPanelBytes,
                                                 2 * k * kPanelColumns, kPanelBytes),
            true);
      }
      wgmma::commit();
      wgmma::wait<1>();
      const bool is_refilled = step > 0 && step - 1 + tiles.stages < steps;
      if (is_refilled && lane == 0) released[previous].arrive();
      previous = stage;
      if (++stage == tiles.stages) stage = 0, parity ^= 1;
    }
    wgmma::await<0>(sums);
    finish(sums);
  }

  __device__ void finish(const float (&sums)[kPanels * kOfPanel]) const {
    constexpr int kCount = kOutPanels * kOfPanel;
    auto out = activate(gemm.activation, generate<kCount>([&](int i) { return sums[i]; }));
    if constexpr (kIsGated) out = out * generate<kCount>([&](int i) { return sums[kCount + i]; });
    const int lane = threadIdx.x % kWarpSize;
    const int upper_row = first_row + threadIdx.x / kWarpSize * kWarpRows + lane / 4;
    const auto store_all = [&](auto* to) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const int row = upper_row + i / 2 % 2 * 8, column = first_column + i / 4 * 8 + lane % 4 * 2;
        if (row < min(gemm.rows, first_row + tiles.rows) && column < width)
          store(to + row * width + column, Floats<2>{out[i], out[i + 1]});
      }
    };
    if (gemm.partial_sums) return store_all(gemm.partial_sums + blockIdx.z * gemm.rows * width);
    store_all(reinterpret_cast<T*>(gemm.out));
  }
};

// A warpgroup for each 64 rows, and then a warp that fetches.
template <class T, bool kIsGated>
__global__ __launch_bounds__(kMostGroups* kGroupThreads +
                             kWarpSize) void multiply(const __grid_constant__ GemmMaps maps,
                                                      const __grid_constant__ Gemm gemm,
                                                      const __grid_constant__ Tiles tiles) {
  extern __shared__ __align__(1024) char memory[];
  const GemmBlock<T, kIsGated> block{gemm, tiles, memory};
  if (tiles.leaves_room()) start_next();
  const int computing_threads = blockDim.x - kWarpSize;
  if (threadIdx.x < kMostStages) {
    block.filled[threadIdx.x].init(1);
    block.released[threadIdx.x].init(computing_threads / kWarpSize);
    tma::publish_shared();
  }
  __syncthreads();
  if (__shfl_sync(kWholeWarp, threadIdx.x, 0) < computing_threads) {
    block.compute();
  } else if (tma::is_elected()) {
    block.fetch(maps);
  }
}

// The cost counts the bytes that all blocks move, and those of x that the busiest multiprocessor
// waits for. Its factors were the best in a search over the timings of whole chains.
inline Tiles choose_tiles(const Gemm& gemm) {
  const int64_t processors = multiprocessors();
  Tiles best{};
  int64_t least = INT64_MAX;
  for (int splits = 1; splits <= (gemm.partial_sums ? kMostSplits : 1); ++splits) {
    for (int groups = 1; groups <= kMostGroups; ++groups) {
      const int rows = std::min(groups * kGroupRows, ceil_div(gemm.rows, 8) * 8);
      const int steps = ceil_div(gemm.weights.depth, splits * kStageDepth);
      Tiles tiles{rows, steps, std::min(steps, kMostStages)};
      while (tiles.stages > kFewestStages && tiles.shared_bytes() > kMostSharedBytes)
        --tiles.stages;
      if (tiles.shared_bytes() > kMostSharedBytes) continue;
      const dim3 grid = tiles.blocks(gemm);
      const int64_t blocks = grid.x * grid.y * grid.z, of_x = steps * tiles.stage_bytes();
      const int64_t sums = int64_t{grid.z} * gemm.rows * gemm.weights.width();
      const int64_t cost = 4 * blocks * (of_x + tiles.weight_bytes()) + 64 * sums +
                           ceil_div(blocks, processors) * processors * of_x;
      if (cost < least) least = cost, best = tiles;
    }
  }
  return best;
}

template <class T>
void add_gemm(Chain& chain, const Gemm& gemm, const Tiles& tiles) {
  const auto& [data, widths, depth] = gemm.weights;
  GemmMaps maps{.x = tma::tensor_map(const_cast<uint16_t*>(gemm.x), {depth, gemm.rows},
                                     {kStageDepth, tiles.rows})};
  for (int i = 0; i < Matrices::kMost && widths[i]; ++i) {
    maps.weights[i] = tma::tensor_map(const_cast<uint16_t*>(data[i]), {widths[i], depth},
                                      {kPanelColumns, kStageDepth});
  }
  auto* kernel = gemm.is_gated ? multiply<T, true> : multiply<T, false>;
  add_link(chain, kernel, tiles.blocks(gemm), tiles.groups() * kGroupThreads + kWarpSize,
           tiles.shared_bytes(), maps, gemm, tiles);
}

}  // namespace jaxops::layer_stack
