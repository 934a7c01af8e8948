#include "common/fp8.cuh"
#include "common/layer_norm.cuh"
#include "fp8_pre_norm/kernels.h"

namespace jaxops::fp8_pre_norm {
namespace {

template <class T, class Team>
__global__ __launch_bounds__(Team::kMaxThreads) void normalise(Problem problem, LayerNorm norm) {
  const Team team{problem.width};
  const int64_t start = int64_t{blockIdx.x} * problem.width;
  const T *x = problem.x.as<T>() + start, *skip = problem.skip.as<T>() + start;
  const auto terms = team.hold([&](Column at) {
    return std::pair(fetch<8>(x + at.index), fetch_if<8>(bool(problem.skip), skip + at.index));
  });
  const auto z =
      team.hold([&](Column at) { return terms(at).first.floats() + terms(at).second.floats(); });
  if (problem.sum)
    team.each([&](Column at) { store(problem.sum.as<T>() + start + at.index, z(at)); });

  const float scale =
      layer_norm::inverse_rms<0>(team, norm, z) * (float8::kLargest * rsqrtf(problem.width));
  float8* out = problem.out.as<float8>() + start;
  team.each([&](Column at) { store(out + at.index, z(at) * scale); });
}

}  // namespace

void forward(const Problem& problem, cudaStream_t stream) {
  require(is_on_hopper(), "the GPU is not a Hopper");
  const LayerNorm norm{.width = problem.width, .eps = problem.eps};
  const int chunks = problem.width <= 16 * HeldRow<2>::kMaxThreads ? 2 : 4;
  with_half_type(problem.x.dtype, [&]<class T>() {
    launch(chunks == 2 ? normalise<T, HeldRow<2>> : normalise<T, HeldRow<4>>,
           {problem.rows, layer_norm::threads_for(problem.width, 8 * chunks)}, stream, problem,
           norm);
  });
}

}  // namespace jaxops::fp8_pre_norm
