// A thread keeps one vector of columns, and so its bias, and goes down the rows.
#include <algorithm>

#include "bias_gelu/kernels.h"
#include "common/divisor.cuh"
#include "common/gelu.cuh"
#include "common/partial_sums.h"

namespace jaxops::bias_gelu {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kSummingBlocks = 1536;  // a few waves; more would only make more partial sums
// Up to here a launch costs more than the work, and so does a second kernel to add sums up.
constexpr int kFewElements = 1 << 19, kFewRows = 512;
// Up to here the time is that of one thread's instructions, so each gets few elements.
constexpr int kTinyElements = 1 << 17, kTinyRows = 64;

// A block is kAcross threads wide. Each takes kInFlight rows of N columns at a time.
template <int N_, int kAcross_, int kInFlight_>
struct Shape {
  static constexpr int N = N_, kAcross = kAcross_, kInFlight = kInFlight_;
  static constexpr int kColumns = kAcross * N, kRows = kThreads / kAcross * kInFlight;
};

using Wide = Shape<8, 16, 2>;
using Brief = Shape<8, 16, 1>;
using Tall = Shape<8, 4, 2>;
using Tiny = Shape<4, 8, 1>;
using Unaligned = Shape<1, 256, 8>;

// A block covers a strip of columns. Of a group's `turns` blocks over the same strip, each takes
// kRows rows in turn.
struct Blocks {
  Divisor strips, turns;
};

// The part of the array that a thread covers.
template <class S>
struct Share {
  static constexpr int N = S::N;
  int64_t group, turn, first_column, stride;

  __device__ explicit Share(const Blocks& blocks)
      : group(blockIdx.x / blocks.strips / blocks.turns),
        turn(blockIdx.x / blocks.strips % blocks.turns),
        first_column(int64_t{blockIdx.x % blocks.strips} * S::kColumns),
        stride(int64_t{blocks.turns.value()} * S::kRows) {}

  // Calls `use(index, x + bias, load(index))` for each vector, with several rows' loads in flight.
  template <class T, class Load, class Use>
  __device__ __forceinline__ void each(const Problem& problem, Load load, Use use) const {
    const int64_t column = first_column + threadIdx.x % S::kAcross * N;
    if (column >= problem.width) return;
    const int64_t top = group * problem.rows.group_size, end = top + problem.rows.group_size;
    const int64_t first = top + turn * S::kRows + threadIdx.x / S::kAcross * S::kInFlight;
#pragma unroll 1
    for (int64_t row = first; row < end; row += stride) {
      Raw<T, N> x[S::kInFlight];
      decltype(load(0)) loaded[S::kInFlight];
#pragma unroll
      for (int n = 0; n < S::kInFlight; ++n) {
        const int64_t index = min(row + n, end - 1) * problem.width + column;
        x[n] = fetch<N>(problem.x.as<T>() + index);
        loaded[n] = load(index);
      }
      // Read here, so that its wait overlaps theirs.
      const Floats<N> bias =
          problem.bias ? fetch<N>(problem.bias.of(group), column).floats() : Floats<N>{};
#pragma unroll
      for (int n = 0; n < S::kInFlight; ++n) {
        if (row + n < end) use((row + n) * problem.width + column, x[n].floats() + bias, loaded[n]);
      }
    }
  }
};

// The block's sum down its column `threadIdx.x`, in the threads that have such a column.
template <class S>
__device__ __forceinline__ float column_sum(Floats<S::N> sums) {
  constexpr int kTeam = std::max(S::kAcross, kWarpSize), kTeams = kThreads / kTeam;
  __shared__ Floats<S::N> of_team[kTeams][S::kAcross];
  sums = sum_across<S::kAcross>(sums);
  const int lane = threadIdx.x % kTeam, column = threadIdx.x % S::kColumns;
  if (lane < S::kAcross) of_team[threadIdx.x / kTeam][lane] = sums;
  __syncthreads();
  return total(
      generate<kTeams>([&](int team) { return of_team[team][column / S::N][column % S::N]; }));
}

template <class T, class S>
__global__ __launch_bounds__(kThreads) void activate(Problem problem, T* out, Blocks blocks) {
  const Share<S> share(blocks);
  share.template each<T>(
      problem, [](int64_t) { return 0; },
      [&](int64_t index, const Floats<S::N>& z, int) {
        store(out + index, generate<S::N>([&](int i) { return gelu(z[i]); }));
      });
}

template <class T, class S>
__global__ __launch_bounds__(kThreads) void differentiate(Problem problem, Gradients to,
                                                          Blocks blocks) {
  constexpr int N = S::N;
  const Share<S> share(blocks);
  Floats<N> d_bias{};
  share.template each<T>(
      problem, [&](int64_t index) { return fetch<N>(to.d_out.as<T>() + index); },
      [&](int64_t index, const Floats<N>& z, const Raw<T, N>& d_out) {
        const auto dz = d_out.floats() * generate<N>([&](int i) { return gelu_slope(z[i]); });
        if (to.d_x) store(to.d_x.as<T>() + index, dz);
        d_bias = d_bias + dz;
      });
  if (!to.d_bias) return;
  const unsigned turns = blocks.turns.value();
  const Array sums =
      turns == 1 ? to.d_bias.of(share.group)
                 : Array{to.partial_sums + (share.group * turns + share.turn) * problem.width};
  const float sum = column_sum<S>(d_bias);
  const int64_t column = share.first_column + threadIdx.x;
  if (threadIdx.x < S::kColumns && column < problem.width) store(sums, column, Floats<1>{sum});
}

// Calls `body.operator()<T, shape>(strips, turns)`, with `Small` if it can and should.
template <class Small, class Body>
void with_variant(const Problem& problem, bool others_aligned, bool is_small, Body body) {
  const Batch& rows = problem.rows;
  with_float_type(problem.x.dtype, [&]<class T>() {
    const auto run = [&]<class S>(S) {
      body.template operator()<T, S>(ceil_div(problem.width, S::kColumns),
                                     ceil_div(rows.group_size, S::kRows));
    };
    if (problem.width % 8 || !others_aligned || !all_aligned(problem.x, problem.bias)) {
      return run(Unaligned{});
    }
    if (rows.group_size <= kTinyRows && rows.size() * problem.width <= kTinyElements)
      return run(Tiny{});
    is_small ? run(Small{}) : run(Wide{});
  });
}

template <class Kernel, class Results>
void launch_blocks(Kernel kernel, const Problem& problem, Results results, int64_t strips,
                   int64_t turns, cudaStream_t stream) {
  launch(kernel, {problem.rows.groups * strips * turns, kThreads}, stream, problem, results,
         Blocks{Divisor(strips), Divisor(turns)});
}

}  // namespace

void forward(const Problem& problem, Array out, cudaStream_t stream) {
  with_variant<Brief>(problem, is_aligned(out), problem.rows.size() * problem.width <= kFewElements,
                      [&]<class T, class S>(int64_t strips, int64_t turns) {
                        launch_blocks(activate<T, S>, problem, out.as<T>(), strips, turns, stream);
                      });
}

void backward(const Problem& problem, const Gradients& to, cudaStream_t stream) {
  with_variant<Tall>(
      problem, all_aligned(to.d_out, to.d_x), problem.rows.group_size <= kFewRows,
      [&]<class T, class S>(int64_t strips, int64_t turns) {
        if (to.d_bias) {
          const int64_t enough = ceil_div(kSummingBlocks, problem.rows.groups * strips);
          const bool sums_at_once = std::is_same_v<S, Tall> || std::is_same_v<S, Tiny>;
          turns = sums_at_once ? 1 : std::min({turns, to.partial_rows, enough});
        }
        launch_blocks(differentiate<T, S>, problem, to, strips, turns, stream);
        if (turns == 1) return;
        add_partial_sums(to.partial_sums, problem.rows.groups, turns, problem.width,
                         {{to.d_bias}, 1}, stream);
      });
}

}  // namespace jaxops::bias_gelu
