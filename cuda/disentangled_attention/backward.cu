// The gradient of c2p[i, s] is the sum of row i of d_scores over the distances of slot s, and that
// of p2c[j, s] is the same sum down column j. A block owns a strip of such lines and each of its
// threads one slot, so nothing needs an atomic. A distance is a diagonal of the strip.
#include <algorithm>

#include "common/vector.cuh"
#include "disentangled_attention/kernels.h"

namespace jaxops::disentangled_attention {
namespace {

constexpr int kThreads = 512;
constexpr int kChunk = 512;   // positions along the lines that shared memory holds at once
constexpr int kLongRun = 16;  // distances in a slot, from which on a whole warp sums them

template <class T>
constexpr int kLines = 64 / sizeof(T);

// A chunk of a strip in shared memory, between margins of zeros where diagonals leave it.
template <class T, bool kByQuery>
struct Chunk {
  static constexpr int kMargin = kLines<T>, kPositions = kChunk + 2 * kMargin;
  // It keeps the orientation of d_scores, with a pitch that spreads a warp over the banks.
  static constexpr int kPitch = kByQuery ? kPositions : kLines<T> + 4 / sizeof(T);
  static constexpr int kRows = kByQuery ? kLines<T> : kChunk,
                       kColumns = kByQuery ? kChunk : kLines<T>;
  static constexpr int kSize = kPitch * (kByQuery ? kLines<T> : kPositions);
  T* storage;

  __device__ T& at(int line, int position) const {
    position += kMargin;
    return storage[kByQuery ? line * kPitch + position : position * kPitch + line];
  }

  __device__ void clear_margins() const {
    for (int i = threadIdx.x; i < kLines<T> * 2 * kMargin; i += kThreads) {
      const int offset = i % (2 * kMargin) - kMargin;
      at(i / (2 * kMargin), offset < 0 ? offset : kChunk + offset) = T(0);
    }
  }

  // Reads the rows and columns that exist after `from`, and writes them times `factor` to `copy`.
  template <int N>
  __device__ __forceinline__ void load(const T* from, int rows, int columns, int stride, T* copy,
                                       float factor) const {
    constexpr int kRowsAtOnce = kThreads * N / kColumns, kInFlight = 4;
    constexpr int kStore = kByQuery || N == 1 ? N : 4 / sizeof(T);
    const int column = threadIdx.x * N % kColumns;
    // No diagonal reaches further past the last position than a margin.
    if (kByQuery && column >= columns + kMargin) return;
    const int end = kByQuery ? kRows : min(kRows, rows + kMargin);
    for (int first = threadIdx.x * N / kColumns; first < end; first += kInFlight * kRowsAtOnce) {
      const auto row = [&](int n) { return first + n * kRowsAtOnce; };
      const auto exists = [&](int n) { return row(n) < rows && column < columns; };
      const auto offset = [&](int n) { return int64_t{row(n)} * stride + column; };
      Raw<T, N> scores[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) scores[n] = fetch_if<N>(exists(n), from + offset(n));
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        auto* to =
            reinterpret_cast<Raw<T, kStore>*>(kByQuery ? &at(row(n), column) : &at(column, row(n)));
#pragma unroll
        for (int i = 0; i < N / kStore; ++i)
          to[i] = reinterpret_cast<Raw<T, kStore>*>(&scores[n])[i];
        if (copy && exists(n)) store(copy + offset(n), scores[n].floats() * factor);
      }
    }
  }

  // Adds to each line's sum the diagonals that start at the positions `first` up to `end`.
  __device__ __forceinline__ void add_diagonals(float (&sums)[kLines<T>], int first,
                                                int end) const {
    const bool is_long = end - first >= kLongRun;
    for (int start = first; start < end && !is_long; ++start) {
#pragma unroll
      for (int line = 0; line < kLines<T>; ++line) sums[line] += float(at(line, start + line));
    }
    const int lane = threadIdx.x % kWarpSize, own_line = lane % kLines<T>;
    for (unsigned owners = __ballot_sync(kWholeWarp, is_long); owners; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1, run_end = __shfl_sync(kWholeWarp, end, owner);
      float sum = 0;
      for (int start = __shfl_sync(kWholeWarp, first, owner); start < run_end; ++start) {
        sum += float(at(own_line, start + own_line));
      }
#pragma unroll
      for (int line = 0; line < kLines<T>; ++line) {
        const float of_line = __shfl_sync(kWholeWarp, sum, line);
        if (lane == owner) sums[line] += of_line;
      }
    }
  }
};

template <class T, int kVector, bool kByQuery>
__device__ __forceinline__ void sum_strip(Chunk<T, kByQuery> chunk, const Problem& problem,
                                          const T* d_scores, const int32_t* starts,
                                          const Terms& gradients, int64_t matrix, int first_line,
                                          int slot) {
  const int lines = (kByQuery ? problem.queries : problem.keys) - first_line;
  const int positions = kByQuery ? problem.keys : problem.queries;
  const float factor = *problem.factor.of(problem.matrices.group_of(matrix)).as<float>();
  const int nearest = starts[min(slot, problem.slots)], end = starts[min(slot + 1, problem.slots)];
  // The blocks that own queries and the first slots see each score once.
  T* d_c2c = kByQuery && slot < kThreads ? gradients.c2c.as<T>() : nullptr;

  float sums[kLines<T>] = {};
  chunk.clear_margins();
  for (int first = 0; first < positions; first += kChunk) {
    const int query = kByQuery ? first_line : first, key = kByQuery ? first : first_line;
    const int64_t corner = (matrix * problem.queries + query) * problem.keys + key;
    if (first > 0) __syncthreads();
    chunk.template load<kVector>(d_scores + corner, problem.queries - query, problem.keys - key,
                                 problem.keys, d_c2c ? d_c2c + corner : nullptr, factor);
    __syncthreads();
    const int origin = first_line - first;  // where the diagonal of distance 0 starts
    chunk.add_diagonals(
        sums, max(origin + (kByQuery ? 1 - end : nearest), 1 - kLines<T>),
        min(origin + (kByQuery ? 1 - nearest : end), min(kChunk, positions - first)));
  }

  const Array result = kByQuery ? gradients.c2p : gradients.p2c;
  if (!result || slot >= problem.slots) return;
  const int64_t top_row = matrix * (first_line + lines) + first_line;
  T* to = opaque(result.as<T>() + top_row * problem.slots + slot);
#pragma unroll
  for (int line = 0; line < kLines<T>; ++line) {
    if (line < lines) to[line * problem.slots] = T(sums[line] * factor);
  }
}

template <class T, int kVector>
__global__ __launch_bounds__(kThreads, 2) void sum_by_slot(Problem problem, const T* d_scores,
                                                           const int32_t* starts, Terms gradients,
                                                           int query_strips, int key_strips) {
  __shared__ __align__(16) T storage[std::max(Chunk<T, true>::kSize, Chunk<T, false>::kSize)];
  // The blocks of one matrix are neighbours, so it comes from memory once.
  const unsigned slot_blocks = ceil_div(problem.slots, kThreads),
                 strips = query_strips + key_strips;
  const int slot = blockIdx.x % slot_blocks * kThreads + threadIdx.x;
  const int strip = blockIdx.x / slot_blocks % strips;
  const int64_t matrix = blockIdx.x / slot_blocks / strips;
  if (strip < query_strips) {
    sum_strip<T, kVector, true>({storage}, problem, d_scores, starts, gradients, matrix,
                                strip * kLines<T>, slot);
  } else {
    sum_strip<T, kVector, false>({storage}, problem, d_scores, starts, gradients, matrix,
                                 (strip - query_strips) * kLines<T>, slot);
  }
}

}  // namespace

void backward(const Problem& problem, Array d_scores, const int32_t* starts, const Terms& gradients,
              cudaStream_t stream) {
  with_float_type(d_scores.dtype, [&]<class T>() {
    constexpr int kVector = 16 / sizeof(T);
    const bool is_wide = problem.keys % kVector == 0 && all_aligned(d_scores, gradients.c2c);
    const int query_strips =
        gradients.c2c || gradients.c2p ? ceil_div(problem.queries, kLines<T>) : 0;
    const int key_strips = gradients.p2c ? ceil_div(problem.keys, kLines<T>) : 0;
    const int64_t blocks =
        problem.matrices.size() * (query_strips + key_strips) * ceil_div(problem.slots, kThreads);
    launch(is_wide ? sum_by_slot<T, kVector> : sum_by_slot<T, 1>, {blocks, kThreads}, stream,
           problem, d_scores.as<T>(), starts, gradients, query_strips, key_strips);
  });
}

}  // namespace jaxops::disentangled_attention
