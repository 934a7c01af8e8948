// A block gathers a tile of each position term, a warp reading neighbouring slots of one row of c2p
// or p2c. Shared memory then turns both into rows of scores, for wide loads of c2c and wide stores.
#include <algorithm>

#include "common/vector.cuh"
#include "disentangled_attention/kernels.h"

namespace jaxops::disentangled_attention {
namespace {

constexpr int kThreads = 256;

__device__ __forceinline__ int slot_of(const Problem& problem, SlotTable table, int distance) {
  const int slot = table.slots[table.reach + max(-table.reach, min(table.reach, distance))];
  return min(unsigned(slot), problem.slots - 1);
}

__device__ __forceinline__ float factor_of(const Problem& problem, int64_t matrix) {
  return *problem.factor.of(problem.matrices.group_of(matrix)).as<float>();
}

// For vectors that are aligned to no more than a word.
template <int N, class T>
__device__ __forceinline__ Floats<N> read_by_words(const T* from) {
  constexpr int kWord = N == 1 ? 1 : 4 / sizeof(T);
  return generate<N>([&](int i) { return fetch<kWord>(from + i - i % kWord).floats()[i % kWord]; });
}

template <class T, int kTile, int kVector>
__global__ __launch_bounds__(kThreads) void add_terms(Problem problem, Terms terms, SlotTable table,
                                                      T* scores) {
  constexpr int kSteps = kTile * kTile / kThreads;  // rows that a thread gathers from each term
  // An odd number of words a row keeps columns free of bank conflicts.
  constexpr int kPitch = kTile + 4 / sizeof(T);
  constexpr int kVectorsInRow = kTile / kVector, kRowsAtOnce = kThreads / kVectorsInRow;
  constexpr int kVectors = kTile / kRowsAtOnce;
  __shared__ __align__(4) T c2p_tile[kTile][kPitch], p2c_tile[kTile][kPitch];
  __shared__ unsigned slots[2 * kTile];  // by kTile + row - column

  const unsigned across = ceil_div(problem.keys, kTile), down = ceil_div(problem.queries, kTile);
  const int64_t matrix = blockIdx.x / across / down;
  const int first_query = blockIdx.x / across % down * kTile,
            first_key = blockIdx.x % across * kTile;
  const int queries = problem.queries - first_query, keys = problem.keys - first_key;
  const int64_t top_row = matrix * problem.queries + first_query;

  if (threadIdx.x < 2 * kTile) {
    slots[threadIdx.x] =
        slot_of(problem, table, first_query - first_key + int(threadIdx.x) - kTile);
  }
  const int row = threadIdx.x / kVectorsInRow, column = threadIdx.x % kVectorsInRow * kVector;
  const auto is_inside = [&](int n) { return row + n * kRowsAtOnce < queries && column < keys; };
  const auto offset = [&](int n) {
    return (top_row + row + n * kRowsAtOnce) * problem.keys + first_key + column;
  };
  Raw<T, kVector> c2c[kVectors];
#pragma unroll
  for (int n = 0; n < kVectors; ++n) {
    c2c[n] = fetch_if<kVector>(is_inside(n), terms.c2c.as<T>() + offset(n));
  }
  const float factor = factor_of(problem, matrix);

  // p2c is walked from the tile's opposite corner, so that one slot serves both terms.
  const int lane = threadIdx.x % kTile, first_line = threadIdx.x / kTile * kSteps;
  const int last_line = kTile - 1 - first_line;
  const T* c2p = opaque(terms.c2p.as<T>() + (top_row + first_line) * problem.slots);
  const T* p2c =
      opaque(terms.p2c.as<T>() + (matrix * problem.keys + first_key + last_line) * problem.slots);
  __syncthreads();
  Raw<T, 1> by_query[kSteps], by_key[kSteps];
#pragma unroll
  for (int n = 0; n < kSteps; ++n) {
    const int slot = slots[kTile + first_line + n - lane];
    by_query[n] = fetch_if<1>(n < queries - first_line, c2p + (slot + n * problem.slots));
    by_key[n] = fetch_if<1>(n > last_line - keys, p2c + (slot - n * problem.slots));
  }
  __syncwarp();  // keeps the compiler from waiting for the first load before it issues the last
#pragma unroll
  for (int n = 0; n < kSteps; ++n) {
    c2p_tile[first_line + n][lane] = by_query[n].bits[0];
    p2c_tile[kTile - 1 - lane][last_line - n] = by_key[n].bits[0];
  }
  __syncthreads();

#pragma unroll
  for (int n = 0; n < kVectors; ++n) {
    const int line = row + n * kRowsAtOnce;
    const auto sum = c2c[n].floats() + read_by_words<kVector>(&c2p_tile[line][column]) +
                     read_by_words<kVector>(&p2c_tile[line][column]);
    if (is_inside(n)) store(scores + offset(n), sum * factor);
  }
}

// Small matrices would leave tiles mostly empty, and their rows of p2c stay in cache anyway.
constexpr int kLooseElements = 4;  // a thread

template <class T>
__global__ __launch_bounds__(kThreads) void add_loose_terms(Problem problem, Terms terms,
                                                            SlotTable table, T* scores,
                                                            unsigned count) {
  const unsigned queries = problem.queries, keys = problem.keys;
  const unsigned first = blockIdx.x * kThreads * kLooseElements + threadIdx.x;
  const auto sums = generate<kLooseElements>([&](int n) {
    const unsigned index = min(first + n * kThreads, count - 1), row = index / keys,
                   matrix = row / queries;
    const int key = index % keys, slot = slot_of(problem, table, int(row % queries) - key);
    const auto read = [&](Array term, int64_t at) { return float(term.as<T>()[at]); };
    const float sum = read(terms.c2c, index) +
                      read(terms.c2p, int64_t{row} * problem.slots + slot) +
                      read(terms.p2c, int64_t{matrix * keys + key} * problem.slots + slot);
    return sum * factor_of(problem, matrix);
  });
#pragma unroll
  for (int n = 0; n < kLooseElements; ++n) {
    if (first + n * kThreads < count) scores[first + n * kThreads] = round_to<T>(sums[n]);
  }
}

}  // namespace

void forward(const Problem& problem, const Terms& terms, SlotTable table, Array scores,
             cudaStream_t stream) {
  const auto run = [&]<class T>() {
    constexpr int kVector = 16 / sizeof(T);
    const bool is_wide = problem.keys % kVector == 0 && all_aligned(terms.c2c, scores);
    const auto in_tiles = [&]<int kTile, int N>() {
      const int64_t tiles =
          int64_t{ceil_div(problem.queries, kTile)} * ceil_div(problem.keys, kTile);
      launch(add_terms<T, kTile, N>, {problem.matrices.size() * tiles, kThreads}, stream, problem,
             terms, table, scores.as<T>());
    };
    const int shorter = std::min(problem.queries, problem.keys);
    const int64_t count = problem.matrices.size() * problem.queries * problem.keys;
    if (count <= (shorter <= 16 ? INT_MAX : shorter < 96 ? 1 << 20 : 0)) {
      return launch(add_loose_terms<T>, {ceil_div(count, kThreads * kLooseElements), kThreads},
                    stream, problem, terms, table, scores.as<T>(), unsigned(count));
    }
    // Only wide loads make a large tile pay.
    if (shorter <= 64 || !is_wide) return in_tiles.template operator()<32, 1>();
    in_tiles.template operator()<64, kVector>();
  };
  if (scores.dtype == Dtype::kInt8) return run.operator()<int8_t>();
  with_float_type(scores.dtype, run);
}

}  // namespace jaxops::disentangled_attention
