// A block gathers a tile of each position term, a warp reading neighbouring slots of one row of c2p
// or p2c. Shared memory then turns both into rows of scores, for wide loads of c2c and wide stores.
#include <algorithm>

#include "common/divisor.cuh"
#include "common/vector.cuh"
#include "disentangled_attention/kernels.h"

namespace jaxops::disentangled_attention {
namespace {

constexpr int kThreads = 256;

__device__ __forceinline__ int slot_of(SlotTable table, int slots, int distance) {
  const int slot = table.slots[table.reach + max(-table.reach, min(table.reach, distance))];
  return min(unsigned(slot), slots - 1);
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
        slot_of(table, problem.slots, first_query - first_key + int(threadIdx.x) - kTile);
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
  const float factor = *problem.factor.of(problem.matrices.group_of(matrix)).as<float>();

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

// A short kernel waits for each 64 bytes of its arguments, so these are packed.
template <class T>
struct LooseTerms {
  const T *c2c, *c2p, *p2c;
  T* scores;
  SlotTable table;
  Weight factor;
  unsigned count, slots;
  Divisor keys, queries, group_size;
};

// Small matrices would leave tiles mostly empty, and their rows of p2c stay in cache anyway.
template <class T, int kElements>
__global__ __launch_bounds__(kThreads) void add_loose_terms(LooseTerms<T> of) {
  const unsigned first = blockIdx.x * kThreads * kElements + threadIdx.x;
  const auto sums = generate<kElements>([&](int n) {
    const unsigned index = min(first + n * kThreads, of.count - 1), row = index / of.keys,
                   matrix = row / of.queries, key = index % of.keys;
    const unsigned slot = slot_of(of.table, of.slots, row % of.queries - key);
    const float sum = float(of.c2c[index]) + float(of.c2p[uint64_t{row} * of.slots + slot]) +
                      float(of.p2c[uint64_t{matrix * of.keys.value() + key} * of.slots + slot]);
    return sum * *of.factor.of(matrix / of.group_size).template as<float>();
  });
#pragma unroll
  for (int n = 0; n < kElements; ++n) {
    if (first + n * kThreads < of.count) of.scores[first + n * kThreads] = round_to<T>(sums[n]);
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
    const auto loosely = [&]<int kElements>() {
      const LooseTerms<T> loose{terms.c2c.as<T>(),
                                terms.c2p.as<T>(),
                                terms.p2c.as<T>(),
                                scores.as<T>(),
                                table,
                                problem.factor,
                                unsigned(count),
                                unsigned(problem.slots),
                                Divisor(problem.keys),
                                Divisor(problem.queries),
                                Divisor(problem.matrices.group_size)};
      launch(add_loose_terms<T, kElements>, {ceil_div(count, kThreads * kElements), kThreads},
             stream, loose);
    };
    if (shorter <= 16 && count <= INT_MAX) return loosely.template operator()<1>();
    if (shorter < 96 && count <= 1 << 20) return loosely.template operator()<2>();
    // Only wide loads make a large tile pay.
    if (shorter <= 64 || !is_wide) return in_tiles.template operator()<32, 1>();
    in_tiles.template operator()<64, kVector>();
  };
  if (scores.dtype == Dtype::kInt8) return run.operator()<int8_t>();
  with_float_type(scores.dtype, run);
}

}  // namespace jaxops::disentangled_attention
