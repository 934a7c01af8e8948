// A token's gradient is a weighted sum of the tokens that it was matched with. Each sum has one
// owner and a fixed order, so it needs no atomics and repeats bit for bit.
#include "max_sim/channels.cuh"

namespace jaxops::max_sim {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
// A lane has this many channels, and a warp has a slab of them.
constexpr int kOwn = 4, kSlab = kOwn * kWarpSize;
// How many of a document's tokens a warp takes.
constexpr int kSpan = 8;

__device__ inline void write(Array vector, int64_t first, int64_t width, const Floats<kOwn>& sums) {
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (first + i < width) store<1>(vector, first + i, {sums[i]});
  }
}

// A block takes a slab of one token of a query, and its warps share the documents out.
template <class Channels, class T = typename Channels::T>
__global__ __launch_bounds__(kThreads) void of_queries(const __grid_constant__ Problem problem,
                                                       const float* d_out, Weight d_queries) {
  __shared__ Floats<kOwn> of_warps[kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t width = problem.width, length = problem.document_length;
  const unsigned slabs = ceil_div(width, kSlab), query_length = problem.query_length,
                 tokens = problem.query_count * query_length;
  const unsigned group = blockIdx.x / slabs / tokens, token = blockIdx.x / slabs % tokens;
  const int64_t channel = blockIdx.x % slabs * kSlab + lane * kOwn;
  Floats<kOwn> sums{};
  for (int64_t member = 0; member < problem.entries.group_size; ++member) {
    const int64_t entry = group * problem.entries.group_size + member;
    const int64_t first_pair = problem.pair(entry, token / query_length, 0);
    const int* winners = problem.winners + first_pair * query_length + token % query_length;
    const T* documents =
        problem.documents.as<T>() + entry * problem.document_count * length * width;
#pragma unroll 8
    for (int64_t document = warp; document < problem.document_count; document += kWarps) {
      const unsigned winner = winners[document * query_length];
      const bool has_winner = winner < length;
      const float weight = d_out[first_pair + document];
      const auto match = Channels::template read<kOwn>(
          documents + (document * length + winner) * width, channel, has_winner ? width : 0);
      sums = sums + match.floats() * (has_winner ? weight : 0);
    }
  }
  of_warps[warp][lane] = sums;
  __syncthreads();
  if (warp > 0) return;
  for (int other = 1; other < kWarps; ++other) sums = sums + of_warps[other][lane];
  write(d_queries.of(group) + token * width, channel, width, sums);
}

// A warp takes a slab of a span of a document, and looks for it among all that document's winners.
template <class Channels, class T = typename Channels::T>
__global__ __launch_bounds__(kThreads) void of_documents(const __grid_constant__ Problem problem,
                                                         const float* d_out, Array d_documents) {
  __shared__ Floats<kOwn> of_warps[kWarps][kSpan][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t width = problem.width, length = problem.document_length,
                query_length = problem.query_length;
  const int64_t slabs = ceil_div(width, kSlab), spans = ceil_div(length, kSpan);
  const int64_t item = int64_t{blockIdx.x} * kWarps + warp, document = item / slabs / spans;
  if (document >= problem.documents_in_all()) return;
  const int64_t channel = item % slabs * kSlab + lane * kOwn;
  const int64_t entry = document / problem.document_count;
  const int64_t first_pair = problem.pair(entry, 0, document % problem.document_count);
  const unsigned first = item / slabs % spans * kSpan, span = min(length - first, int64_t{kSpan});
  const T* queries = problem.queries.of(problem.entries.group_of(entry)).as<T>();
  auto& sums = of_warps[warp];
  for (auto& of_token : sums) of_token[lane] = {};
  for (int64_t query = 0; query < problem.query_count; ++query) {
    const int64_t pair = first_pair + query * problem.document_count;
    const float weight = d_out[pair];
    for (int64_t start = 0; start < query_length; start += kWarpSize) {
      const unsigned place = start + lane < query_length
                                 ? problem.winners[pair * query_length + start + lane] - first
                                 : span;
      for (unsigned hits = __ballot_sync(kWholeWarp, place < span); hits; hits &= hits - 1) {
        const int hit = __ffs(hits) - 1;
        const auto match = Channels::template read<kOwn>(
            queries + (query * query_length + start + hit) * width, channel, width);
        Floats<kOwn>& sum = sums[__shfl_sync(kWholeWarp, place, hit)][lane];
        sum = sum + match.floats() * weight;
      }
    }
  }
  for (unsigned place = 0; place < span; ++place) {
    write(d_documents + (document * length + first + place) * width, channel, width,
          sums[place][lane]);
  }
}

}  // namespace

void query_gradient(const Problem& problem, const float* d_out, Weight d_queries,
                    cudaStream_t stream) {
  const int64_t tokens = problem.entries.groups * problem.query_count * problem.query_length;
  const Grid grid{tokens * ceil_div(problem.width, kSlab), kThreads};
  with_channels(problem, [&]<class Channels>() {
    launch(of_queries<Channels>, grid, stream, problem, d_out, d_queries);
  });
}

void document_gradient(const Problem& problem, const float* d_out, Array d_documents,
                       cudaStream_t stream) {
  const int64_t spans = problem.documents_in_all() * ceil_div(problem.document_length, kSpan);
  const Grid grid{ceil_div(spans * ceil_div(problem.width, kSlab), kWarps), kThreads};
  with_channels(problem, [&]<class Channels>() {
    launch(of_documents<Channels>, grid, stream, problem, d_out, d_documents);
  });
}

}  // namespace jaxops::max_sim
