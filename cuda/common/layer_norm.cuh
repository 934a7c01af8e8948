// LayerNorm and RMSNorm, forward and backward, over rows that a `Source` puts together.
// `Source::kNorm` says which.
//
// `source.row(index, group)` gives a row with these members:
//
//   is_present()             false for a row that has no values; its output is `filler()`
//   fetch<N>(column)         starts to load N elements; `.floats()` of the result is their value, z
//   keep(column, z)          lets the row write z out
//   send(column, dz, aside)  takes the gradient of z, and returns what to add to `d_bias`
//
// `source.prefetch(index, column)` asks L2 for what the backward pass will read there.
// `source.collect(group, column, aside)` takes what `send` has added to `aside` over some rows.
#pragma once

#include <algorithm>
#include <utility>

#include "common/layer_norm.h"
#include "common/partial_sums.h"
#include "common/row_team.cuh"

namespace jaxops {
namespace layer_norm {

// The means over a row of the N sums that `terms(column)` gives for each of a thread's vectors.
template <int kRound, int N, class Team, class Terms>
__device__ __forceinline__ Floats<N> row_means(const Team& team, const LayerNorm& norm,
                                               Terms terms) {
  Floats<N> sums{};
  team.each([&](Column at) { sums = sums + terms(at); });
  return team.template sum<kRound>(sums) * norm.share;
}

template <int kRound, class Team, class Values>
__device__ __forceinline__ float row_mean(const Team& team, const LayerNorm& norm, Values values) {
  return row_means<kRound, 1>(team, norm,
                              [&](Column at) { return Floats<1>{total(values(at))}; })[0];
}

template <int kRound, class Team, class Values>
__device__ __forceinline__ float inverse_rms(const Team& team, const LayerNorm& norm,
                                             const Values& values) {
  const auto squares = [&](Column at) { return values(at) * values(at); };
  return rsqrtf(row_mean<kRound>(team, norm, squares) + norm.eps);
}

// The row less its mean, and how far that lies from the first element. Taking that element off
// first makes a constant row exactly zero, and keeps a large mean out of the sum. If it is an
// outlier, though, rounding leaves the result a mean of its own: the residue.
template <class Team, class Values>
__device__ __forceinline__ auto centre(const Team& team, const LayerNorm& norm, const Values& z,
                                       float first) {
  const float mean = row_mean<0>(team, norm, [&](Column at) { return z(at) - first; });
  return std::pair(team.hold([=](Column at) { return z(at) - first - mean; }), mean);
}

// Where a row's results go. `values` is a function of a column.
struct Plainly {
  template <class Team, class Values>
  __device__ __forceinline__ void write(const Team& team, Array row, Values values) const {
    team.each([&](Column at) { store(row, at.index, values(at)); });
  }
};

template <class Team, class Source, class Writer = Plainly>
__device__ __forceinline__ void normalise(const Team& team, const Source& source,
                                          const LayerNorm& norm, int64_t index, Array out,
                                          Writer writer = {}) {
  constexpr int N = Team::kVector;
  constexpr bool kIsRms = Source::kNorm == Norm::kRms;
  const int64_t group = norm.rows.group_of(index);
  out = out + index * norm.width;

  const Array gammas = norm.gamma.of(group), betas = norm.beta.of(group);
  const auto gamma = team.early([&](Column at) { return fetch<N>(gammas, at.index); });
  const auto beta =
      team.early([&](Column at) { return kIsRms ? AnyRaw<N>{} : fetch<N>(betas, at.index); });
  const auto row = source.row(index, group);
  if (!row.is_present()) {
    return writer.write(team, out,
                        [&](Column) { return generate<N>([&](int) { return row.filler(); }); });
  }
  const auto terms = team.hold([&](Column at) { return row.template fetch<N>(at.index); });
  const auto first = row.template fetch<1>(0);
  const auto z = team.hold([&](Column at) { return terms(at).floats(); });
  team.each([&](Column at) { row.keep(at.index, z(at)); });

  if constexpr (kIsRms) {
    const float scale = inverse_rms<0>(team, norm, z);
    writer.write(team, out, [&](Column at) { return z(at) * scale * gamma(at).floats(); });
  } else {
    const auto [centred, distance] = centre(team, norm, z, first.floats()[0]);
    const float scale = inverse_rms<1>(team, norm, centred);
    const bool residue_shows = out.dtype == Dtype::kFloat32 && fabsf(distance) * scale > 8;
    const float residue = residue_shows ? row_mean<0>(team, norm, centred) : 0;
    writer.write(team, out, [&](Column at) {
      return (centred(at) * scale - residue * scale) * gamma(at).floats() + beta(at).floats();
    });
  }
}

// With a WeightType, gamma and beta have that type, the result has the source's, and there is one
// group. Knowing that takes out the branches that would make loads wait for one another.
template <class Team, class Source, class WeightType = void>
__global__ __launch_bounds__(Team::kMaxThreads) void forward(Team team, Source source,
                                                             LayerNorm norm, Array out) {
  if constexpr (!std::is_void_v<WeightType>) {
    norm.rows.groups = 1;
    norm.gamma.first.dtype = norm.beta.first.dtype = kDtypeOf<WeightType>;
    out.dtype = kDtypeOf<typename Source::Element>;
  }
  const int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (index < norm.rows.size()) normalise(team, source, norm, index, out);
}

// Stands in for a team's `Sums` where the norm lacks the weight.
struct NoSums {
  template <class Team>
  __device__ NoSums(const Team&, float*) {}
  template <int N>
  __device__ void add(Column, const Floats<N>&) {}
  __device__ void finish() {}
};

// Each of a group's `blocks` takes every so many rows, and keeps its own sums over them. The
// statistics are computed again, which costs no memory traffic.
template <class Team, class Source>
__global__ __launch_bounds__(Team::kMaxThreads) void backward(Team team, Source source,
                                                              LayerNorm norm, LayerNormGradients to,
                                                              int blocks) {
  constexpr int N = Team::kVector;
  const int64_t group = blockIdx.x / blocks, end = (group + 1) * norm.rows.group_size;
  constexpr bool kIsRms = Source::kNorm == Norm::kRms;
  float* partial =
      to.partial_sums + int64_t{blockIdx.x} * summed_weights(Source::kNorm) * norm.width;
  typename Team::Sums d_gamma(team, partial);
  std::conditional_t<kIsRms, NoSums, typename Team::Sums> d_beta(team, partial + norm.width),
      d_bias(team, partial + 2 * norm.width);
  const Array gammas = norm.gamma.of(group);
  const auto gamma = team.hold([&](Column at) { return fetch<N>(gammas, at.index).floats(); });
  Floats<N> aside{};
  const auto collect = [&](Column at) { source.collect(group, at.index, aside), aside = {}; };
  constexpr bool kKeepsColumns = std::is_same_v<Team, HeldRow<1>>;

  for (int64_t index = group * norm.rows.group_size + blockIdx.x % blocks; index < end;
       index += blocks) {
    const auto row = source.row(index, group);
    if (!row.is_present()) continue;
    const auto terms = team.hold([&](Column at) { return row.template fetch<N>(at.index); });
    const auto raw_d_out =
        team.hold([&](Column at) { return fetch<N>(to.d_out, index * norm.width + at.index); });
    const auto first = row.template fetch<1>(0);
    // Keeps memory busy while this row is worked on.
    if (const int64_t next = index + blocks; next < end) {
      team.each([&](Column at) {
        source.prefetch(next, at.index);
        prefetch((to.d_out + (next * norm.width + at.index)).data);
      });
    }
    const auto z = team.hold([&](Column at) { return terms(at).floats(); });
    const auto d_out = team.hold([&](Column at) { return raw_d_out(at).floats(); });
    const auto pass_on = [&](Column at, const Floats<N>& normal, const Floats<N>& dz) {
      d_gamma.add(at, d_out(at) * normal);
      d_beta.add(at, d_out(at));
      d_bias.add(at, row.send(at.index, dz, aside));
      if (!kKeepsColumns) collect(at);
    };

    if constexpr (kIsRms) {
      // Two rounds, so that each one's barrier protects the other's buffer from the next row.
      const float scale = inverse_rms<0>(team, norm, z);
      const auto normal = [&](Column at) { return z(at) * scale; };
      const float slope =
          row_mean<1>(team, norm, [&](Column at) { return d_out(at) * gamma(at) * normal(at); });
      team.each([&](Column at) {
        pass_on(at, normal(at), (d_out(at) * gamma(at) + normal(at) * -slope) * scale);
      });
    } else {
      const auto centred = centre(team, norm, z, first.floats()[0]).first;
      const auto means = row_means<1, 4>(team, norm, [&](Column at) {
        const auto d_normal = d_out(at) * gamma(at);
        return Floats<4>{total(centred(at)), total(centred(at) * centred(at)), total(d_normal),
                         total(d_normal * centred(at))};
      });
      const float residue = means[0], scale = rsqrtf(means[1] + norm.eps);
      const float slope = (means[3] - residue * means[2]) * scale;  // the mean of d_normal * normal
      team.each([&](Column at) {
        const auto normal = centred(at) * scale - residue * scale;
        pass_on(at, normal, (d_out(at) * gamma(at) + normal * -slope - means[2]) * scale);
      });
    }
  }
  if (kKeepsColumns) team.each(collect);
  d_gamma.finish();
  d_beta.finish();
  if (to.d_bias) d_bias.finish();
}

// The threads, in whole warps, that cover a row with `columns` each.
inline int threads_for(int64_t width, int columns) {
  return ceil_div(width, columns * kWarpSize) * kWarpSize;
}

inline int streaming_threads(int64_t width) {
  return threads_for(std::min<int64_t>(width, 4 * StreamedRow::kMaxThreads), 4);
}

template <class Team, class Source>
auto choose_forward(const LayerNorm& norm, Array out) {
  using T = typename Source::Element;
  if constexpr (Team::kVector > 1) {
    const Dtype weights = norm.gamma.first.dtype;
    const bool are_alike = !norm.beta || norm.beta.first.dtype == weights;
    if (norm.rows.groups == 1 && out.dtype == kDtypeOf<T> && are_alike) {
      if (weights == kDtypeOf<T>) return forward<Team, Source, T>;
      if (weights == Dtype::kFloat32) return forward<Team, Source, float>;
    }
  }
  return forward<Team, Source>;
}

template <class Source>
void launch_forward(const Source& source, const LayerNorm& norm, Array out, cudaStream_t stream) {
  const auto run = [&]<class Team>(Team team, int threads) {
    // Blocks must not finish faster than they can be launched.
    const bool is_brief = norm.rows.size() <= 8192 || norm.width <= 256;
    const int teams = threads > kWarpSize ? 1 : is_brief ? 4 : 2;
    const Grid grid{ceil_div(norm.rows.size(), teams), dim3(threads, teams)};
    launch(choose_forward<Team, Source>(norm, out), grid, stream, team, source, norm, out);
  };
  if (norm.width % 8 || norm.width > 8192 || !source.is_aligned() ||
      !all_aligned(norm.gamma, norm.beta, out)) {
    return run(StreamedRow{norm.width}, streaming_threads(norm.width));
  }
  // A row gets as few warps as can hold it, which takes the fewest instructions. It is spread thin
  // if rows are too few to fill the GPU, or so many that only bandwidth counts. Contiguous rows
  // of 1024 to 2048 are quickest halfway between the two.
  const int width = norm.width;
  const int64_t rows = norm.rows.size();
  const bool are_few = rows < 2048 && rows * width < 2048 * 768;
  const bool are_many = Source::kIsContiguous && rows * width >= 12'000'000;
  const bool is_thin = width <= 8 * HeldRow<1>::kMaxThreads && (are_few || are_many);
  const bool is_halved = Source::kIsContiguous && width >= 1024 && width <= 2048;
  const int threads = threads_for(width, is_thin ? 8 : is_halved ? 16 : 32);
  switch (ceil_div(width, 8 * threads)) {
    case 1:
      return run(HeldRow<1>{width}, threads);
    case 2:
      return run(HeldRow<2>{width}, threads);
    case 3:
      return run(HeldRow<3>{width}, threads);
    default:
      return run(HeldRow<4>{width}, threads);
  }
}

template <class Source>
void launch_backward(const Source& source, const LayerNorm& norm, const LayerNormGradients& to,
                     cudaStream_t stream) {
  const auto run = [&](auto team, int threads) {
    const auto kernel = backward<decltype(team), Source>;
    const int blocks = std::min<int64_t>(
        to.partial_rows, std::max<int64_t>(1, resident_blocks(kernel, threads) / norm.rows.groups));
    launch(kernel, {norm.rows.groups * blocks, threads}, stream, team, source, norm, to, blocks);
    add_partial_sums(to.partial_sums, norm.rows.groups, blocks, norm.width,
                     {{to.d_gamma, to.d_beta, to.d_bias}, summed_weights(Source::kNorm)}, stream);
  };
  if (norm.width % 8 || norm.width > 8 * HeldRow<1>::kMaxThreads || !source.is_aligned() ||
      !all_aligned(norm.gamma, to.d_out, to.partial_sums)) {
    return run(StreamedRow{norm.width}, streaming_threads(norm.width));
  }
  run(HeldRow<1>{int(norm.width)}, threads_for(norm.width, 8));
}

}  // namespace layer_norm
}  // namespace jaxops
