// The gradient of c2p[i, s] is the sum of row i of d_scores over the distances of slot s, and that
// of p2c[j, s] is the same sum down column j. A block owns 64 such lines and 64 slots, so nothing
// needs an atomic. It lays the scores out by distance, where every line has the same runs to sum.
#include "common/vector.cuh"
#include "disentangled_attention/kernels.h"

namespace jaxops::disentangled_attention {
namespace {

constexpr int kTile = 64;
constexpr int kThreads = 256;
constexpr int kSteps = kTile * kTile / kThreads;
constexpr int kWarpSlots = kTile / (kThreads / kWarpSize);

using Tile = float[kTile][kTile + 1];

// One matrix of d_scores, and the distances that one block sums.
template <class T>
struct Strip {
  const T* d_scores;
  T* d_c2c;  // written by the blocks that own queries, which see each score once
  int queries, keys, first_line, end_distance;
  float factor;

  // Both set tile[d][line] to that line's score at `first_distance + d`, or to 0 if it has none.
  // Either way a warp reads along rows of d_scores.
  __device__ __forceinline__ void load_by_query(Tile& tile, int first_distance) const {
    const int d = threadIdx.x % kTile, line = threadIdx.x / kTile * kSteps;
    const int query = first_line + line, key = query - first_distance - d;
    const int steps = first_distance + d < end_distance ? min(queries - query, keys - key) : 0;
    const auto exists = [&](int n) { return n >= -key && n < steps; };
    const int64_t corner = int64_t{query} * keys + key;

    Raw<T, 1> scores[kSteps];
    const T* from = opaque(d_scores + corner);
#pragma unroll
    for (int n = 0; n < kSteps; ++n, from += keys + 1) scores[n] = fetch_if<1>(exists(n), from);
    __syncwarp();  // keeps all the loads in flight together
    T* to = opaque(d_c2c + corner);
#pragma unroll
    for (int n = 0; n < kSteps; ++n, to += keys + 1) {
      tile[d][line + n] = scores[n].floats()[0];
      if (d_c2c && exists(n)) store(to, scores[n].floats() * factor);
    }
  }

  __device__ __forceinline__ void load_by_key(Tile& tile, int first_distance) const {
    const int line = threadIdx.x % kTile, key = first_line + line;
    const int first_d = threadIdx.x / kTile * kSteps - line;
    const int top_query = key + first_distance;
    const T* column = opaque(d_scores + int64_t{top_query} * keys + key);
    const int lowest = -top_query, end = key < keys ? queries - top_query : 0;

    Raw<T, 1> scores[kSteps];
#pragma unroll
    for (int n = 0; n < kSteps; ++n) {
      const int d = (first_d + n) & (kTile - 1);
      scores[n] = fetch_if<1>(d >= lowest && d < end, column + int64_t{d} * keys);
    }
    __syncwarp();
#pragma unroll
    for (int n = 0; n < kSteps; ++n)
      tile[(first_d + n) & (kTile - 1)][line] = scores[n].floats()[0];
  }
};

template <class T>
__global__ __launch_bounds__(kThreads, 4) void sum_by_slot(Problem problem, const T* d_scores,
                                                           const int32_t* starts, Terms gradients,
                                                           int query_strips, int key_strips) {
  __shared__ Tile tile;
  // The blocks of one matrix are neighbours, so it comes from memory once.
  const unsigned slot_blocks = ceil_div(problem.slots, kTile), strips = query_strips + key_strips;
  const int first_slot = blockIdx.x % slot_blocks * kTile,
            index = blockIdx.x / slot_blocks % strips;
  const int64_t matrix = blockIdx.x / slot_blocks / strips;
  const bool owns_queries = index < query_strips;
  const int first_line = (owns_queries ? index : index - query_strips) * kTile;
  const int lines = owns_queries ? problem.queries : problem.keys;

  const auto start = [&](int slot) { return starts[min(first_slot + slot, problem.slots)]; };
  const int lowest = owns_queries ? first_line - problem.keys + 1 : -(first_line + kTile - 1);
  const int end = owns_queries ? first_line + kTile : problem.queries - first_line;
  const int64_t first_score = matrix * problem.queries * problem.keys;
  const Strip<T> strip{d_scores + first_score,
                       (gradients.c2c + first_score).as<T>(),
                       problem.queries,
                       problem.keys,
                       first_line,
                       min(end, start(kTile)),
                       *problem.factor.row<float>(problem.matrices.group_of(matrix))};

  // A warp sums its slots for two lines a lane, so its loops do not diverge.
  const int lane = threadIdx.x % kWarpSize, warp_slot = threadIdx.x / kWarpSize * kWarpSlots;
  int bounds[kWarpSlots + 1];
#pragma unroll
  for (int s = 0; s <= kWarpSlots; ++s) bounds[s] = start(warp_slot + s);
  float sums[kWarpSlots][2] = {};
  for (int first = max(lowest, start(0)); first < strip.end_distance; first += kTile) {
    owns_queries ? strip.load_by_query(tile, first) : strip.load_by_key(tile, first);
    __syncthreads();
#pragma unroll
    for (int s = 0; s < kWarpSlots; ++s) {
      const int stop = min(bounds[s + 1], first + kTile);
#pragma unroll 1
      for (int distance = max(bounds[s], first); distance < stop; ++distance) {
        sums[s][0] += tile[distance - first][lane];
        sums[s][1] += tile[distance - first][lane + kWarpSize];
      }
    }
    __syncthreads();
  }

  const Array result = owns_queries ? gradients.c2p : gradients.p2c;
  if (!result) return;
#pragma unroll
  for (int s = 0; s < kWarpSlots; ++s) {
    tile[lane][warp_slot + s] = sums[s][0] * strip.factor;
    tile[lane + kWarpSize][warp_slot + s] = sums[s][1] * strip.factor;
  }
  __syncthreads();
  T* to = result.as<T>() + (matrix * lines + first_line) * problem.slots + first_slot;
  const int line_count = min(kTile, lines - first_line), slot_count = problem.slots - first_slot;
  const auto write = [&]<int kVector>() {
#pragma unroll
    for (int n = 0; n < kSteps / kVector; ++n) {
      const int element = (n * kThreads + threadIdx.x) * kVector;
      const int line = element / kTile, slot = element % kTile;
      const auto values = generate<kVector>([&](int i) { return tile[line][slot + i]; });
      if (line < line_count && slot < slot_count) store(to + line * problem.slots + slot, values);
    }
  };
  const bool is_wide =
      problem.slots % 4 == 0 && reinterpret_cast<uintptr_t>(to) % (4 * sizeof(T)) == 0;
  is_wide ? write.template operator()<4>() : write.template operator()<1>();
}

}  // namespace

void backward(const Problem& problem, Array d_scores, const int32_t* starts, const Terms& gradients,
              cudaStream_t stream) {
  const int query_strips = gradients.c2c || gradients.c2p ? ceil_div(problem.queries, kTile) : 0;
  const int key_strips = gradients.p2c ? ceil_div(problem.keys, kTile) : 0;
  const int64_t blocks =
      problem.matrices.size() * (query_strips + key_strips) * ceil_div(problem.slots, kTile);
  with_float_type(d_scores.dtype, [&]<class T>() {
    launch(sum_by_slot<T>, {blocks, kThreads}, stream, problem, d_scores.as<T>(), starts, gradients,
           query_strips, key_strips);
  });
}

}  // namespace jaxops::disentangled_attention
