// A GEMM for few rows, spread over every multiprocessor.
//
// A block brings its whole tile of the weights into shared memory while earlier kernels run. Its
// warps then take 32 rows each and share out the depth. They read x straight into registers, 16
// bytes a lane, which permutes each step of 32 along the depth. So the weights are permuted alike.
#pragma once

#include "attention/ampere.cuh"
#include "common/gelu.cuh"
#include "common/tma.cuh"
#include "layer_stack/chain.cuh"

namespace jaxops::layer_stack {

constexpr int kRowsPerWarp = 32;
constexpr int kSumsPadding = 4;
// TMA's swizzle repeats after so many bytes.
constexpr int kTileAlignment = 512;

// A tile lies in panels of 16 or 32 columns, none of which straddles two matrices or halves.
__host__ __device__ constexpr int panel_columns(int columns, bool is_gated) {
  return columns % (is_gated ? 64 : 32) == 0 ? 32 : 16;
}

struct WeightMaps {
  CUtensorMap of[Matrices::kMost];
};

// A box is a panel. Row `8 a + 2 b + c` of each step arrives as row `8 b + 2 a + c`.
inline CUtensorMap permuting_map(const uint16_t* data, int depth, int width, int panel, int steps) {
  static const auto encode = JAXOPS_DRIVER(cuTensorMapEncodeTiled);
  const cuuint64_t row = 2 * width, strides[] = {row, 8 * row, 2 * row, kDepthStep * row};
  const cuuint64_t sizes[] = {cuuint64_t(width), 2, 4, 4, cuuint64_t(depth / kDepthStep)};
  const cuuint32_t box[] = {cuuint32_t(panel), 2, 4, 4, cuuint32_t(steps)},
                   ones[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  check(encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<uint16_t*>(data), sizes, strides,
               box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE,
               panel == 32 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

__device__ __forceinline__ void load_panel(void* to, const CUtensorMap& from, int column, int step,
                                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2,%3,%3,%3,%4}], [%5];" ::"r"(shared_address(to)),
      "l"(&from), "r"(column), "r"(0), "r"(step), "r"(barrier.address())
      : "memory");
}

__device__ __forceinline__ Floats<4> activate(Activation activation, const Floats<4>& z) {
  const auto each = [&](auto function) {
    return generate<4>([&](int i) { return function(z[i]); });
  };
  const auto sigmoid = [](float z) { return __fdividef(1, 1 + fast_exp2(-kLog2E * z)); };
  if (activation == Activation::kNone) return z;
  if (activation == Activation::kGelu)
    return each([](float z) { return gelu<Accuracy::kHalf>(z); });
  if (activation == Activation::kSilu) return z * each(sigmoid);
  if (activation == Activation::kRelu) return each([](float z) { return z < 0 ? 0 : z; });
  return z * each([&](float z) { return sigmoid(z * (1.59576912f + 0.0713548163f * z * z)); });
}

// The grid is the tiles of columns, the tiles of rows, and the splits of the depth. Each split has
// `most_steps` of it, but for the last.
template <class T, int kColumns, bool kIsGated>
__global__ __launch_bounds__(kThreads, 2) void multiply(const __grid_constant__ WeightMaps maps,
                                                        const Gemm gemm, int row_warps,
                                                        int most_steps) {
  constexpr int kPairs = kColumns / 16, kOutColumns = kIsGated ? kColumns / 2 : kColumns;
  constexpr int kPanel = panel_columns(kColumns, kIsGated), kStepBytes = 2 * kDepthStep * kPanel;
  constexpr int kAhead = kColumns <= 32 ? 4 : kColumns <= 48 ? 3 : 2;
  constexpr int kSumsStride = kColumns + kSumsPadding;
  extern __shared__ char memory[];
  __shared__ Floats<4> biases[kColumns / 4];
  __shared__ Barrier has_weights;

  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int depth = gemm.weights.depth, width = gemm.weights.width() / (kIsGated ? 2 : 1);
  const int first_step = blockIdx.z * most_steps;
  const int steps = min(most_steps, depth / kDepthStep - first_step);
  const int first_row = blockIdx.y * row_warps * kRowsPerWarp;
  const int first_column = blockIdx.x * kOutColumns;
  // Past their ends, columns and rows repeat the last, and are not stored.
  const auto column_of = [&](int column, int count) {
    return min(first_column + column % kOutColumns, width - count) + column / kOutColumns * width;
  };
  char* const tile = memory + -shared_address(memory) % kTileAlignment;
  const int panel_bytes = most_steps * kStepBytes;

  if (threadIdx.x == 0) {
    has_weights.init(1);
    tma::publish_shared();
    has_weights.arrive_expecting(kColumns / kPanel * panel_bytes);
#pragma unroll
    for (int panel = 0; panel < kColumns / kPanel; ++panel) {
      const auto [matrix, column] = gemm.weights.locate(column_of(panel * kPanel, kPanel));
      load_panel(tile + panel * panel_bytes, maps.of[matrix], column, first_step, has_weights);
    }
  }
  if (const int own = threadIdx.x - kWarpSize; 0 <= own && own < kColumns / 4)
    biases[own] = fetch_if<4>(gemm.bias, gemm.bias + column_of(4 * own, 4)).floats();
  __syncthreads();

  const int depth_warps = kWarps / row_warps, depth_warp = warp / row_warps;
  const int own_first = steps * depth_warp / depth_warps;
  int left = steps * (depth_warp + 1) / depth_warps - own_first;
  const uint16_t* x[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first_row + warp % row_warps * kRowsPerWarp + 8 * i + lane / 4;
    x[i] = gemm.x + min(row, gemm.rows - 1) * depth + (first_step + own_first) * kDepthStep +
           lane % 4 * 8;
  }
  // For each 16 columns, this lane's row for ldmatrix.
  uint32_t weights[kPairs];
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    const int column = 16 * pair + lane / 8 % 2 * 8, row = lane / 16 * 8 + lane % 8;
    const int chunk = (row * kPanel + column % kPanel) / 8;
    weights[pair] = shared_address(tile) + column / kPanel * panel_bytes + own_first * kStepBytes +
                    16 * (chunk ^ chunk / 8 % (kPanel / 8));
  }
  Fragment ahead[kAhead][4];
  const auto fetch_step = [&](int step) {
    if (step >= left) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) ahead[step % kAhead][i] = read_result<4>(x[i] + step * kDepthStep);
  };

  await_previous(x[0], x[1], x[2], x[3], left, weights[0], weights[kPairs - 1]);
  start_next();  // Any sooner, and waiting blocks would crowd those with work to do.
#pragma unroll
  for (int step = 0; step < kAhead; ++step) fetch_step(step);
  has_weights.wait(0);

  // The weights are the left operand, so that x is multiplied in the registers that it came to.
  float sums[kPairs][4][4] = {};
#pragma unroll 1
  for (; left > 0; left -= kAhead) {
#pragma unroll
    for (int step = 0; step < kAhead && step < left; ++step) {
#pragma unroll
      for (int j = 0; j < 2 * kPairs; ++j) {
        const int pair = j % kPairs, half = j / kPairs;
        const Fragment a = load_fragment<true>(weights[pair] + (2 * step + half) * kStepBytes / 2);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Fragment& b = ahead[step][i];
          attention::Ampere::step<T>(sums[pair][i], a, b[2 * half], b[2 * half + 1]);
        }
      }
      fetch_step(step + kAhead);
    }
#pragma unroll
    for (auto& row : x) row += kAhead * kDepthStep;
#pragma unroll
    for (auto& row : weights) row += kAhead * kStepBytes;
  }

  // The warps' sums take the place of the weights, and are added up in a fixed order.
  __syncthreads();
  float* const shared_sums = reinterpret_cast<float*>(tile);
  float* const own = shared_sums + (warp * kRowsPerWarp + lane % 4 * 2) * kSumsStride + lane / 4;
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    const int pair = i / 16, rows = i / 4 % 4, corner = i % 4;
    own[(8 * rows + corner % 2) * kSumsStride + 16 * pair + corner / 2 * 8] =
        sums[pair][rows][corner];
  }
  __syncthreads();

  const auto finish = [&]<int kRows>(std::integral_constant<int, kRows>) {
    constexpr unsigned kAcross = kOutColumns / 4;
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < kRows * kAcross; item += kThreads) {
      const int row = item / kAcross, column = item % kAcross * 4;
      const auto total = [&](int column) {
        Floats<4> sum = biases[column / 4];
#pragma unroll
        for (int other = 0; other < kWarps * kRowsPerWarp; other += kRows) {
          const float* part = shared_sums + (other + row) * kSumsStride + column;
          sum = sum + *reinterpret_cast<const Floats<4>*>(part);
        }
        return sum;
      };
      if (first_row + row >= gemm.rows || first_column + column >= width) continue;
      const int at = (first_row + row) * width + first_column + column;
      const Floats<4> sum = total(column);
      if constexpr (kIsGated) {
        const Floats<4> values = total(kOutColumns + column);
        store(reinterpret_cast<T*>(gemm.out) + at, activate(gemm.activation, sum) * values);
      } else if (gemm.partial_sums) {
        store(gemm.partial_sums + blockIdx.z * gemm.rows * width + at, sum);
      } else {
        store(reinterpret_cast<T*>(gemm.out) + at, activate(gemm.activation, sum));
      }
    }
  };
  if (row_warps == 1) return finish(std::integral_constant<int, kRowsPerWarp>{});
  if (row_warps == 2) return finish(std::integral_constant<int, 2 * kRowsPerWarp>{});
  finish(std::integral_constant<int, 4 * kRowsPerWarp>{});
}

// How a GEMM is cut into blocks. Each has `steps` of the depth.
struct Tiles {
  int columns, row_warps, steps;

  int splits(const Gemm& gemm) const { return ceil_div(gemm.weights.depth / kDepthStep, steps); }
  dim3 blocks(const Gemm& gemm) const {
    return dim3(ceil_div(gemm.weights.width(), columns),
                ceil_div(gemm.rows, row_warps * kRowsPerWarp), splits(gemm));
  }
  int shared_bytes() const {
    const int of_sums = 4 * kWarps * kRowsPerWarp * (columns + kSumsPadding);
    return std::max(2 * steps * kDepthStep * columns, of_sums) + kTileAlignment;
  }
};

// Costs count elements of x that the busiest multiprocessor reads. The factors for the weights, for
// adding up the warps' sums and for partial sums are fitted to timings of whole chains.
inline Tiles choose_tiles(const Gemm& gemm) {
  const int processors = multiprocessors(), width = gemm.weights.width();
  Tiles best{};
  float least = INFINITY;
  for (int splits = 1; splits <= (gemm.partial_sums ? kMostSplits : 1); ++splits) {
    for (int columns = gemm.is_gated ? 32 : 16; columns <= 64; columns += gemm.is_gated ? 32 : 16) {
      for (int row_warps : {1, 2, 4}) {
        const Tiles tiles{columns, row_warps, ceil_div(gemm.weights.depth / kDepthStep, splits)};
        if (tiles.shared_bytes() > kMostSharedBytes) continue;
        const dim3 grid = tiles.blocks(gemm);
        const float of_weights = (panel_columns(columns, gemm.is_gated) == 32 ? 0.5f : 1) * columns;
        const float of_block =
            tiles.steps * kDepthStep * (row_warps * kRowsPerWarp + of_weights) + 500 * columns;
        const float cost = ceil_div(grid.x * grid.y * grid.z, processors) * of_block +
                           5.f * grid.z * gemm.rows * width / processors;
        if (cost < least) least = cost, best = tiles;
      }
    }
  }
  return best;
}

template <class T>
auto* gemm_kernel(int columns, bool is_gated) {
  if (is_gated) return columns == 32 ? multiply<T, 32, true> : multiply<T, 64, true>;
  return columns == 16   ? multiply<T, 16, false>
         : columns == 32 ? multiply<T, 32, false>
         : columns == 48 ? multiply<T, 48, false>
                         : multiply<T, 64, false>;
}

template <class T>
void add_gemm(Chain& chain, const Gemm& gemm, const Tiles& tiles) {
  const auto& [data, widths, depth] = gemm.weights;
  const int panel = panel_columns(tiles.columns, gemm.is_gated);
  WeightMaps maps{};
  for (int i = 0; i < Matrices::kMost && widths[i]; ++i)
    maps.of[i] = permuting_map(data[i], depth, widths[i], panel, tiles.steps);
  add_link(chain, gemm_kernel<T>(tiles.columns, gemm.is_gated), tiles.blocks(gemm), kThreads,
           tiles.shared_bytes(), maps, gemm, tiles.row_warps, tiles.steps);
}

}  // namespace jaxops::layer_stack
