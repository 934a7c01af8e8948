// A team is the threads along a block's x axis, which share out the columns of one row.
//
// A kernel passes over its row several times. `HeldRow` keeps what it loaded in registers, while
// `StreamedRow` loads it again, and so takes any width and alignment. Both have one interface:
//
//   each(body)   calls `body(column)` for this thread's columns
//   hold(load)   gives a function of a column that equals `load`, for values that are used again
//   early(load)  the same for values used once, which are loaded now only if registers allow
//   sum(values)  as `team_sum`
//   Sums         this thread's columns of a float32 row that it adds to, over many rows
#pragma once

#include "common/vector.cuh"

namespace jaxops {

struct Column {
  int chunk;      // which of the thread's vectors this is
  int64_t index;  // of its first element in the row
};

// The sums of N values over a team. A team of several warps must be its block's only one, and must
// alternate between rounds 0 and 1: each round's barrier then protects the other's buffer.
template <int kRound, int N>
__device__ __forceinline__ Floats<N> team_sum(Floats<N> values) {
  __shared__ Floats<N> of_warp[16];
  values = generate<N>([&](int i) { return warp_sum(values[i]); });
  if (blockDim.x == kWarpSize) return values;
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = values;
  __syncthreads();
  values = of_warp[0];
#pragma unroll 1
  for (int warp = 1; warp < blockDim.x / kWarpSize; ++warp) values = values + of_warp[warp];
  return values;
}

// With kIsLoneWarp, the team is one warp that needs all its chunks, and has registers to spare.
template <int kChunks, bool kIsLoneWarp = false>
struct HeldRow {
  static constexpr int kVector = 8;
  static constexpr int kMaxThreads = kChunks == 1 ? 512 : 256;
  int width;

  template <class Body>
  __device__ __forceinline__ void each(Body body) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (is_full(chunk) || start(chunk) < width) body(Column{chunk, start(chunk)});
    }
  }

  template <class Load>
  __device__ __forceinline__ auto hold(Load load) const {
    Held<decltype(load(Column{}))> held;
    // A thread past the row's end repeats the last vector: a branch would make the loads serial.
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int index = is_full(chunk) ? start(chunk) : min(start(chunk), width - kVector);
      held.values[chunk] = load(Column{chunk, index});
    }
    return held;
  }

  template <class Load>
  __device__ __forceinline__ auto early(Load load) const {
    if constexpr (kChunks == 1 || kIsLoneWarp) {
      return hold(load);
    } else {
      return load;
    }
  }

  template <int kRound, int N>
  __device__ __forceinline__ Floats<N> sum(const Floats<N>& values) const {
    return kIsLoneWarp ? sum_across<1>(values) : team_sum<kRound>(values);
  }

  struct Sums {
    const HeldRow& team;
    float* row;
    Floats<kVector> sums[kChunks] = {};

    __device__ Sums(const HeldRow& team, float* row) : team(team), row(row) {}
    __device__ void add(Column at, const Floats<kVector>& x) {
      sums[at.chunk] = sums[at.chunk] + x;
    }
    __device__ void finish() {
      team.each([&](Column at) { store(row + at.index, sums[at.chunk]); });
    }
  };

 private:
  template <class Value>
  struct Held {
    Value values[kChunks];
    __device__ __forceinline__ const Value& operator()(Column at) const { return values[at.chunk]; }
  };

  __device__ static bool is_full(int chunk) { return kIsLoneWarp && chunk < kChunks - 1; }
  __device__ static int start(int chunk) {
    return (chunk * (kIsLoneWarp ? kWarpSize : blockDim.x) + threadIdx.x) * kVector;
  }
};

struct StreamedRow {
  static constexpr int kVector = 1;
  static constexpr int kMaxThreads = 256;
  int64_t width;

  template <class Body>
  __device__ __forceinline__ void each(Body body) const {
    for (int64_t index = threadIdx.x; index < width; index += blockDim.x) body(Column{0, index});
  }

  template <class Load>
  __device__ Load hold(Load load) const {
    return load;
  }

  template <class Load>
  __device__ Load early(Load load) const {
    return load;
  }

  template <int kRound, int N>
  __device__ __forceinline__ Floats<N> sum(const Floats<N>& values) const {
    return team_sum<kRound>(values);
  }

  struct Sums {
    float* row;

    __device__ Sums(const StreamedRow& team, float* row) : row(row) {
      team.each([&](Column at) { row[at.index] = 0; });
    }
    __device__ void add(Column at, const Floats<kVector>& x) { row[at.index] += x[0]; }
    __device__ void finish() {}
  };
};

}  // namespace jaxops
