#include <algorithm>
#include <bit>

#include "attention_update/kernels.h"
#include "common/vector.cuh"

namespace jaxops::attention_update {
namespace {

constexpr int kThreads = 128;
constexpr int kFewParts = 8;
constexpr int kPartsInFlight = 4;

// The pointers travel as kernel parameters, so a list is never copied on the device.
template <int kCapacity>
struct PartList {
  Array arrays[kCapacity];

  explicit PartList(const std::vector<Array>& parts) { std::ranges::copy(parts, arrays); }
  __device__ Array operator[](int part) const { return arrays[part]; }
};

template <int kCapacity>
struct Inputs {
  PartList<kCapacity> lse, go;
  int parts, width;
  int64_t rows, run, lse_gap, go_gap;

  explicit Inputs(const Problem& problem)
      : lse(problem.lse.arrays),
        go(problem.go.arrays),
        parts(problem.go.arrays.size()),
        width(problem.width),
        rows(problem.rows),
        run(problem.run),
        lse_gap(problem.lse.run_stride - run),
        go_gap(problem.go.run_stride - run) {}

  __device__ int64_t runs_before(int64_t row) const { return run == rows ? 0 : row / run; }
  __device__ int64_t lse_index(int64_t row) const { return row + runs_before(row) * lse_gap; }
  __device__ int64_t go_index(int64_t row) const {
    return (row + runs_before(row) * go_gap) * width;
  }
};

// Either infinity marks an empty part.
__device__ float canonical(float lse) { return lse == INFINITY ? -INFINITY : lse; }

// exp(lse - top), and zero for an empty part even if all are.
__device__ float weight_of(float lse, float top) { return lse == -INFINITY ? 0 : expf(lse - top); }

// A thread merges N elements of a row, rescaling its sums as the maximum grows.
template <int kCapacity, int N>
__global__ __launch_bounds__(kThreads) void merge(const __grid_constant__ Inputs<kCapacity> in,
                                                  Array output, float* lse_m) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = thread / (in.width / N);
  const int column = thread * N - row * in.width;
  if (row >= in.rows) return;
  const int64_t lse_index = in.lse_index(row), go_index = in.go_index(row) + column;

  Floats<N> sum{};
  float top = -INFINITY, weights = 0;
  for (int first = 0; first < in.parts; first += kPartsInFlight) {
    AnyRaw<N> values[kPartsInFlight];
    AnyRaw<1> raw_logs[kPartsInFlight];
#pragma unroll
    for (int n = 0; n < kPartsInFlight; ++n) {
      const int part = min(first + n, in.parts - 1);
      values[n] = fetch<N>(in.go[part], go_index);
      raw_logs[n] = fetch<1>(in.lse[part], lse_index);
    }
    const auto logs = generate<kPartsInFlight>([&](int n) {
      return first + n < in.parts ? canonical(raw_logs[n].floats()[0]) : -INFINITY;
    });
    const float old_top = top;
    for (float log : logs.items) top = fmaxf(top, log);
    const float shrink = weight_of(old_top, top);
    sum = sum * shrink;
    weights *= shrink;
#pragma unroll
    for (int n = 0; n < kPartsInFlight; ++n) {
      if (logs[n] == -INFINITY) continue;
      const float weight = weight_of(logs[n], top);
      sum = sum + values[n].floats() * weight;
      weights += weight;
    }
  }
  store(output, row * in.width + column, sum * (weights == 0 ? 0 : 1 / weights));
  if (lse_m && column == 0) lse_m[row] = top + logf(weights);
}

// With shares w_p that sum to 1, and t_p = d_output . go_p:
//   d_go_p = w_p d_output        d_lse_p = w_p (t_p - sum of w t + d_lse_m)
// `lanes` lanes share a row.
template <int kCapacity, int N>
__global__ __launch_bounds__(kThreads) void split_gradient(
    const __grid_constant__ Inputs<kCapacity> in, Array d_output, const float* d_lse_m,
    const __grid_constant__ PartList<kCapacity> d_lse,
    const __grid_constant__ PartList<kCapacity> d_go, int lanes) {
  const int64_t wanted_row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / lanes;
  // Lanes past the last row stay for the shuffles, and write nothing.
  const bool writes = wanted_row < in.rows;
  const int64_t row = writes ? wanted_row : 0;
  const int64_t lse_index = in.lse_index(row), go_index = in.go_index(row);
  const int first_column = threadIdx.x % lanes * N;
  const auto log_of = [&](int part) { return canonical(read(in.lse[part], lse_index)); };
  const auto cotangent = [&](int column) {
    return fetch<N>(d_output, row * in.width + column).floats();
  };
  const auto dot = [&](int part) {
    float sum = 0;
    for (int column = first_column; column < in.width; column += lanes * N) {
      sum += total(fetch<N>(in.go[part], go_index + column).floats() * cotangent(column));
    }
    sum = warp_sum(sum, lanes);
    return log_of(part) == -INFINITY ? 0 : sum;
  };

  float top = -INFINITY, weights = 0, mean_dot = 0;
  for (int part = 0; part < in.parts; ++part) top = fmaxf(top, log_of(part));
  for (int part = 0; part < in.parts; ++part) {
    const float weight = weight_of(log_of(part), top);
    weights += weight;
    mean_dot += weight * dot(part);
  }
  const float scale = weights == 0 ? 0 : 1 / weights;
  const float baseline = mean_dot * scale - (d_lse_m ? d_lse_m[row] : 0);

  for (int part = 0; part < in.parts; ++part) {
    const float share = weight_of(log_of(part), top) * scale;
    if (d_lse[part]) {
      const float excess = dot(part) - baseline;
      const Floats<1> gradient{share == 0 ? 0 : share * excess};
      if (writes && first_column == 0) store(d_lse[part], lse_index, gradient);
    }
    if (!d_go[part] || !writes) continue;
    for (int column = first_column; column < in.width; column += lanes * N) {
      store(d_go[part], go_index + column, cotangent(column) * share);
    }
  }
}

bool each_aligned(const std::vector<Array>& parts) {
  return std::ranges::all_of(parts, [](Array part) { return is_aligned(part); });
}

// Calls `body.operator()<capacity, vector length>()`.
template <class Body>
void with_variant(const Problem& problem, bool others_aligned, Body body) {
  if (problem.width % 8 || !others_aligned || !each_aligned(problem.go.arrays)) {
    return body.template operator()<kMaxParts, 1>();
  }
  if (problem.go.arrays.size() > kFewParts) return body.template operator()<kMaxParts, 8>();
  body.template operator()<kFewParts, 8>();
}

}  // namespace

void forward(const Problem& problem, Array output, float* lse_m, cudaStream_t stream) {
  with_variant(problem, is_aligned(output), [&]<int kCapacity, int N>() {
    const Grid grid{ceil_div(problem.rows * (problem.width / N), kThreads), kThreads};
    launch(merge<kCapacity, N>, grid, stream, Inputs<kCapacity>(problem), output, lse_m);
  });
}

void backward(const Problem& problem, Array d_output, const float* d_lse_m,
              const std::vector<Array>& d_lse, const std::vector<Array>& d_go,
              cudaStream_t stream) {
  with_variant(problem, is_aligned(d_output) && each_aligned(d_go), [&]<int kCapacity, int N>() {
    const int lanes = std::min<int>(kWarpSize, std::bit_ceil<unsigned>(problem.width / N));
    launch(split_gradient<kCapacity, N>, {ceil_div(problem.rows * lanes, kThreads), kThreads},
           stream, Inputs<kCapacity>(problem), d_output, d_lse_m, PartList<kCapacity>(d_lse),
           PartList<kCapacity>(d_go), lanes);
  });
}

}  // namespace jaxops::attention_update
