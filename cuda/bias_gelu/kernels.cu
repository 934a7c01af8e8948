// A thread keeps one vector of columns, and so its bias, and goes down the rows.
#include <algorithm>

#include "bias_gelu/kernels.h"
#include "common/partial_sums.h"
#include "common/vector.cuh"

namespace jaxops::bias_gelu {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 4;

struct Normal {
  float distribution, density;
};

// Abramowitz and Stegun's formula 26.2.17, whose error is below 7.5e-8. It takes half the
// instructions of erff, which would limit the 16-bit kernels, and gives the density too.
__device__ __forceinline__ Normal standard_normal(float z) {
  const float density = 0.39894228f * fast_exp2(-0.72134752f * z * z);
  float t;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(t) : "f"(1 + 0.2316419f * fabsf(z)));
  const float series =
      0.31938153f + t * (-0.35656378f + t * (1.78147794f + t * (-1.82125598f + t * 1.33027443f)));
  const float tail = density * t * series;
  return {z > 0 ? 1 - tail : tail, density};
}

// The part of the array that a thread covers. Of a group's `turns` blocks over the same columns,
// each takes kRowsInFlight rows in turn.
template <int N>
struct Share {
  int64_t group, turn, column, end_row, stride;

  __device__ Share(const Problem& problem, unsigned turns)
      : stride(int64_t{turns} * kRowsInFlight) {
    const unsigned strips = ceil_div(problem.width, kThreads * N);
    group = blockIdx.x / strips / turns;
    turn = blockIdx.x / strips % turns;
    column = (int64_t{blockIdx.x % strips} * kThreads + threadIdx.x) * N;
    end_row = (group + 1) * problem.rows.group_size;
  }

  // Calls `use(index, x + bias, load(index))` for each vector, with several rows' loads in flight.
  template <class T, class Load, class Use>
  __device__ __forceinline__ void each(const Problem& problem, Load load, Use use) const {
    const Floats<N> bias =
        problem.bias ? fetch<N>(problem.bias.of(group), column).floats() : Floats<N>{};
    for (int64_t row = end_row - problem.rows.group_size + turn * kRowsInFlight; row < end_row;
         row += stride) {
      Raw<T, N> x[kRowsInFlight];
      decltype(load(0)) loaded[kRowsInFlight];
#pragma unroll
      for (int n = 0; n < kRowsInFlight; ++n) {
        const int64_t index = min(row + n, end_row - 1) * problem.width + column;
        x[n] = fetch<N>(problem.x.as<T>() + index);
        loaded[n] = load(index);
      }
#pragma unroll
      for (int n = 0; n < kRowsInFlight; ++n) {
        if (row + n < end_row)
          use((row + n) * problem.width + column, x[n].floats() + bias, loaded[n]);
      }
    }
  }
};

template <class T, int N>
__global__ __launch_bounds__(kThreads) void activate(Problem problem, T* out, unsigned turns) {
  const Share<N> share(problem, turns);
  if (share.column >= problem.width) return;
  share.template each<T>(
      problem, [](int64_t) { return 0; },
      [&](int64_t index, const Floats<N>& z, int) {
        store(out + index,
              generate<N>([&](int i) { return z[i] * standard_normal(z[i]).distribution; }));
      });
}

template <class T, int N>
__global__ __launch_bounds__(kThreads) void differentiate(Problem problem, Gradients to,
                                                          unsigned turns) {
  const Share<N> share(problem, turns);
  if (share.column >= problem.width) return;
  Floats<N> d_bias{};
  share.template each<T>(
      problem, [&](int64_t index) { return fetch<N>(to.d_out.as<T>() + index); },
      [&](int64_t index, const Floats<N>& z, const Raw<T, N>& d_out) {
        const auto dz = d_out.floats() * generate<N>([&](int i) {
                          const Normal normal = standard_normal(z[i]);
                          return normal.distribution + z[i] * normal.density;
                        });
        if (to.d_x) store(to.d_x.as<T>() + index, dz);
        d_bias = d_bias + dz;
      });
  if (to.d_bias)
    store(to.partial_sums + (share.group * turns + share.turn) * problem.width + share.column,
          d_bias);
}

// Calls `body.operator()<T, vector length>(blocks across a row)`.
template <class Body>
void with_variant(const Problem& problem, bool others_aligned, Body body) {
  with_float_type(problem.x.dtype, [&]<class T>() {
    if (problem.width % 8 == 0 && others_aligned && all_aligned(problem.x, problem.bias)) {
      body.template operator()<T, 8>(ceil_div(problem.width, kThreads * 8));
    } else {
      body.template operator()<T, 1>(ceil_div(problem.width, kThreads));
    }
  });
}

}  // namespace

void forward(const Problem& problem, Array out, cudaStream_t stream) {
  with_variant(problem, is_aligned(out), [&]<class T, int N>(int64_t strips) {
    const int64_t turns = ceil_div(problem.rows.group_size, kRowsInFlight);
    launch(activate<T, N>, {problem.rows.groups * turns * strips, kThreads}, stream, problem,
           out.as<T>(), turns);
  });
}

void backward(const Problem& problem, const Gradients& to, cudaStream_t stream) {
  with_variant(
      problem, all_aligned(to.d_out, to.d_x, to.partial_sums), [&]<class T, int N>(int64_t strips) {
        const int64_t groups = problem.rows.groups;
        int64_t turns = ceil_div(problem.rows.group_size, kRowsInFlight);
        if (to.d_bias) {
          const int64_t resident =
              resident_blocks(differentiate<T, N>, kThreads) / (groups * strips);
          turns = std::clamp<int64_t>(resident, 1, to.partial_rows);
        }
        launch(differentiate<T, N>, {groups * turns * strips, kThreads}, stream, problem, to,
               turns);
        add_partial_sums(to.partial_sums, groups, turns, problem.width, {{to.d_bias}, 1}, stream);
      });
}

}  // namespace jaxops::bias_gelu
