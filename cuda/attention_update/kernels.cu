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

  // Spare places repeat the last part, so that a run of loads needs no branch.
  explicit PartList(const std::vector<Array>& parts) {
    std::fill(std::ranges::copy(parts, arrays).out, std::end(arrays), parts.back());
  }
  __device__ Array operator[](int part) const { return arrays[part]; }
};

// With a T, every go has that type and every lse is float32. All parts are then loaded at once.
template <int kCapacity, class T = void>
struct Inputs {
  static constexpr bool kIsTyped = !std::is_void_v<T>;
  static constexpr int kInFlight = kIsTyped ? kCapacity : kPartsInFlight;
  using List = PartList<kCapacity>;

  List lse, go;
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

  // A part or its gradient, with a dtype that the compiler knows if it can.
  __device__ static Array as_go(Array part) {
    return {part.data, kIsTyped ? kDtypeOf<T> : part.dtype};
  }
  __device__ static Array as_lse(Array part) {
    return {part.data, kIsTyped ? Dtype::kFloat32 : part.dtype};
  }
  // Of a loop over runs of parts.
  __device__ int end() const { return kIsTyped ? kCapacity : parts; }

  __device__ int64_t runs_before(int64_t row) const { return run == rows ? 0 : row / run; }
  __device__ int64_t lse_index(int64_t row) const { return row + runs_before(row) * lse_gap; }
  __device__ int64_t go_index(int64_t row) const {
    return (row + runs_before(row) * go_gap) * width;
  }
};

// Either infinity marks an empty part.
__device__ float canonical(float lse) { return lse == INFINITY ? -INFINITY : lse; }

// exp(lse - top), and zero for an empty part even if all are.
__device__ float weight_of(float lse, float top) {
  return expf(lse == -INFINITY ? lse : lse - top);
}

// The sum of the parts' weights so far, relative to the largest.
struct Weights {
  float top = -INFINITY, sum = 0;

  // Takes more parts in, and returns the factor by which all earlier weights shrink.
  template <int kCount>
  __device__ __forceinline__ float add(const Floats<kCount>& logs) {
    const float old_top = top;
    for (float log : logs.items) top = fmaxf(top, log);
    const float shrink = weight_of(old_top, top);
    sum = sum * shrink + total(of(logs));
    return shrink;
  }

  template <int kCount>
  __device__ __forceinline__ Floats<kCount> of(const Floats<kCount>& logs) const {
    return generate<kCount>([&](int n) { return weight_of(logs[n], top); });
  }

  __device__ float scale() const { return sum == 0 ? 0 : 1 / sum; }
};

// The kInFlight parts from `first` on, at one row and column. Those past the last are empty.
template <class In, int N>
struct Run {
  AnyRaw<N> values[In::kInFlight];
  Floats<In::kInFlight> logs;

  __device__ __forceinline__ Run(const In& in, int first, int64_t lse_index, int64_t go_index) {
    AnyRaw<1> raw_logs[In::kInFlight];
#pragma unroll
    for (int n = 0; n < In::kInFlight; ++n) {
      values[n] = fetch<N>(In::as_go(in.go[first + n]), go_index);
      raw_logs[n] = fetch<1>(In::as_lse(in.lse[first + n]), lse_index);
    }
    logs = generate<In::kInFlight>([&](int n) {
      return first + n < in.parts ? canonical(raw_logs[n].floats()[0]) : -INFINITY;
    });
  }
};

// A thread merges N elements of a row, rescaling its sums as the maximum grows.
template <class In, int N>
__global__ __launch_bounds__(kThreads) void merge(const __grid_constant__ In in, Array output,
                                                  float* lse_m) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = thread / (in.width / N);
  const int column = thread * N - row * in.width;
  if (row >= in.rows) return;
  const int64_t lse_index = in.lse_index(row), go_index = in.go_index(row) + column;

  Floats<N> sum{};
  Weights weights;
  for (int first = 0; first < in.end(); first += In::kInFlight) {
    const Run<In, N> run(in, first, lse_index, go_index);
    sum = sum * weights.add(run.logs);
    const auto weight = weights.of(run.logs);
#pragma unroll
    for (int n = 0; n < In::kInFlight; ++n) {
      if (run.logs[n] != -INFINITY) sum = sum + run.values[n].floats() * weight[n];
    }
  }
  store(output, row * in.width + column, sum * weights.scale());
  if (lse_m && column == 0) lse_m[row] = weights.top + logf(weights.sum);
}

// With shares w_p that sum to 1, and t_p = d_output . go_p:
//   d_go_p = w_p d_output        d_lse_p = w_p (t_p - sum of w t + d_lse_m)
// `lanes` lanes share a row.
template <class In, int N>
__global__ __launch_bounds__(kThreads) void split_gradient(
    const __grid_constant__ In in, Array d_output, const float* d_lse_m,
    const __grid_constant__ typename In::List d_lse, const __grid_constant__ typename In::List d_go,
    int lanes) {
  const int64_t wanted_row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / lanes;
  // Lanes past the last row stay for the shuffles, and write nothing.
  const bool writes = wanted_row < in.rows;
  const int64_t row = writes ? wanted_row : 0;
  const int64_t lse_index = in.lse_index(row), go_index = in.go_index(row);
  const int first_column = threadIdx.x % lanes * N;
  const auto cotangent = [&](int column) {
    return fetch<N>(d_output, row * in.width + column).floats();
  };

  Floats<In::kInFlight> logs{}, dots;
  const auto read_run = [&](int first) {
    dots = {};
    for (int column = first_column; column < in.width; column += lanes * N) {
      const auto raw = fetch<N>(d_output, row * in.width + column);
      const Run<In, N> run(in, first, lse_index, go_index + column);
      const auto d = raw.floats();
      dots =
          dots + generate<In::kInFlight>([&](int n) { return total(run.values[n].floats() * d); });
      logs = run.logs;
    }
#pragma unroll 1
    for (int step = lanes / 2; step > 0; step /= 2) dots = dots + exchange(dots, step);
    dots = generate<In::kInFlight>([&](int n) { return logs[n] == -INFINITY ? 0 : dots[n]; });
  };

  Weights weights;
  float mean_dot = 0;
  for (int first = 0; first < in.end(); first += In::kInFlight) {
    read_run(first);
    mean_dot *= weights.add(logs);
    mean_dot += total(weights.of(logs) * dots);
  }
  const float baseline = mean_dot * weights.scale() - (d_lse_m ? d_lse_m[row] : 0);

  for (int first = 0; first < in.end(); first += In::kInFlight) {
    if (in.end() > In::kInFlight) read_run(first);
    const auto shares = weights.of(logs) * weights.scale();
    for (int column = first_column; writes && column < in.width; column += lanes * N) {
      const auto d = cotangent(column);
#pragma unroll
      for (int n = 0; n < In::kInFlight; ++n) {
        const int part = first + n;
        if (part >= in.parts) break;
        if (d_go[part]) store(In::as_go(d_go[part]), go_index + column, d * shares[n]);
        const Floats<1> gradient{shares[n] == 0 ? 0 : shares[n] * (dots[n] - baseline)};
        if (d_lse[part] && column == 0) store(In::as_lse(d_lse[part]), lse_index, gradient);
      }
    }
  }
}

bool each_aligned(const std::vector<Array>& parts) {
  return std::ranges::all_of(parts, [](Array part) { return is_aligned(part); });
}

// Absent gradients have any dtype.
bool each_is(Dtype dtype, const std::vector<Array>& parts) {
  return std::ranges::all_of(parts, [&](Array part) { return !part || part.dtype == dtype; });
}

// Calls `body.operator()<inputs, vector length>()`.
template <class Body>
void with_variant(const Problem& problem, Array merged, const std::vector<Array>& d_lse,
                  const std::vector<Array>& d_go, Body body) {
  const auto& go = problem.go.arrays;
  if (problem.width % 8 || !is_aligned(merged) || !each_aligned(go) || !each_aligned(d_go)) {
    return body.template operator()<Inputs<kMaxParts>, 1>();
  }
  if (go.size() > kFewParts) return body.template operator()<Inputs<kMaxParts>, 8>();
  if (!each_is(go[0].dtype, go) || !each_is(go[0].dtype, d_go) ||
      !each_is(Dtype::kFloat32, problem.lse.arrays) || !each_is(Dtype::kFloat32, d_lse)) {
    return body.template operator()<Inputs<kFewParts>, 8>();
  }
  with_float_type(go[0].dtype, [&]<class T>() {
    if (go.size() <= kPartsInFlight)
      return body.template operator()<Inputs<kPartsInFlight, T>, 8>();
    body.template operator()<Inputs<kFewParts, T>, 8>();
  });
}

}  // namespace

void forward(const Problem& problem, Array output, float* lse_m, cudaStream_t stream) {
  with_variant(problem, output, {}, {}, [&]<class In, int N>() {
    const Grid grid{ceil_div(problem.rows * (problem.width / N), kThreads), kThreads};
    launch(merge<In, N>, grid, stream, In(problem), output, lse_m);
  });
}

void backward(const Problem& problem, Array d_output, const float* d_lse_m,
              const std::vector<Array>& d_lse, const std::vector<Array>& d_go,
              cudaStream_t stream) {
  with_variant(problem, d_output, d_lse, d_go, [&]<class In, int N>() {
    const int lanes = std::min<int>(kWarpSize, std::bit_ceil<unsigned>(problem.width / N));
    launch(split_gradient<In, N>, {ceil_div(problem.rows * lanes, kThreads), kThreads}, stream,
           In(problem), d_output, d_lse_m, typename In::List(d_lse), typename In::List(d_go),
           lanes);
  });
}

}  // namespace jaxops::attention_update
