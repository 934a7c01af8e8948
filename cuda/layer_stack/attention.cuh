// Attention in a short row, with operands that go straight from L2 into registers.
#pragma once

#include "attention/ampere.cuh"
#include "layer_stack/chain.cuh"

namespace jaxops::layer_stack {

constexpr int kMostHeadDim = 256;

// Norms and turns the queries and keys in place. A warp has one head of one token.
template <class T>
__global__ __launch_bounds__(kThreads) void turn_heads(const Attention a) {
  constexpr int kRounds = kMostHeadDim / 4 / kWarpSize;
  start_next();
  const int token = blockIdx.x, head = blockIdx.y * kWarps + threadIdx.x / kWarpSize;
  const int half = a.head_dim / 2;
  T* const data =
      reinterpret_cast<T*>(a.qkv) + (token * (a.heads + 2 * a.key_heads) + head) * a.head_dim;
  const auto channel = [&](int round) { return 2 * (round * kWarpSize + threadIdx.x % kWarpSize); };
  const auto has = [&](int round) { return channel(round) < half && head < a.heads + a.key_heads; };

  const float* const rotation = a.rotation + read_integer(a.positions + token) * a.head_dim;
  Floats<4> turns[kRounds];
  Floats<2> gammas[kRounds][2], values[kRounds][2] = {};
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    turns[i] = fetch_if<4>(has(i), rotation + 2 * channel(i)).floats();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float* from = a.head_gammas + (head >= a.heads) * a.head_dim + side * half + channel(i);
      gammas[i][side] = fetch_if<2>(has(i) && a.head_gammas, from).floats();
    }
  }

  await_previous(data);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 2 * kRounds; ++i) {
    if (has(i / 2)) values[i / 2][i % 2] = read_floats<2>(data + i % 2 * half + channel(i / 2));
  }
#pragma unroll
  for (auto& [first, second] : values) squares += total(first * first + second * second);
  const float scale = rsqrtf(warp_sum(squares) / a.head_dim + a.eps);
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (!has(i)) break;
    Floats<2> first = values[i][0], second = values[i][1];
    if (a.head_gammas) first = first * scale * gammas[i][0], second = second * scale * gammas[i][1];
    const Floats<2> cosines{turns[i][0], turns[i][2]}, sines{turns[i][1], turns[i][3]};
    store(data + channel(i), first * cosines + second * sines * -1);
    store(data + half + channel(i), second * cosines + first * sines);
  }
}

// A warp's turn has 16 queries and 16 keys. A lane has 2 of the queries and 4 of the keys.
constexpr int kTurnKeys = 16, kMostTurns = kMostTokens / (kWarps * kTurnKeys);

__device__ __forceinline__ int key_in_turn(int i) {
  return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

// 16 bits for each turn: `4 j + i` says that query j sees key i, and `8 + i` that the key is real.
__device__ __forceinline__ uint64_t find_visible(const Attention& a, int row, int first_query) {
  static_assert(kMostTurns <= 4);
  const auto segment = [&](const int32_t* segments, int token) {
    return token < a.length ? read_integer(segments + row * a.length + token) : 0;
  };
  const int query = first_query + threadIdx.x % kWarpSize / 4;
  const int own[2] = {segment(a.segments, query), segment(a.segments, query + 8)};
  uint64_t visible = 0;
#pragma unroll
  for (int turn = 0; turn < kMostTurns; ++turn) {
    const int first_key = (turn * kWarps + threadIdx.x / kWarpSize) * kTurnKeys;
    if (first_key >= a.length) break;
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = first_key + key_in_turn(i), theirs = segment(a.key_segments, key);
      bits |= (theirs != 0) << (8 + i);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int distance = query + 8 * j - key;
        const bool is_near = distance <= a.left && -distance <= a.right;
        bits |= (theirs != 0 && theirs == own[j] && is_near) << (4 * j + i);
      }
    }
    visible |= uint64_t{bits} << 16 * turn;
  }
  return visible;
}

// A block has 16 queries and up to 64 channels of one head's result, and its warps share out the
// keys. Lanes read 16 bytes each. That permutes the channels: those of queries and keys alike, and
// those of the values until the warps' results are merged.
template <class T, int kHeadDim>
__global__ __launch_bounds__(kThreads, kHeadDim <= 64 ? 2 : 1) void attend(const Attention a) {
  constexpr int kSteps = kHeadDim / 32, kChannels = std::min(kHeadDim, 64), kOwn = kChannels / 8;
  constexpr int kSlices = kHeadDim / kChannels;
  constexpr float kLowest = -1e30f;
  __shared__ alignas(16) float results[kWarps][kWarpRows][kChannels + 4];
  __shared__ float2 peaks_and_sums[kWarpRows][kWarps];
  start_next();

  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int first_query = blockIdx.x * kWarpRows, row = blockIdx.z;
  const int head = blockIdx.y / kSlices, first_channel = blockIdx.y % kSlices * kChannels;
  const unsigned stride = (a.heads + 2 * a.key_heads) * kHeadDim;
  const int key_head = a.heads + head / (a.heads / a.key_heads);
  const uint16_t* const tokens = a.qkv + row * a.length * stride;
  const uint16_t* const queries = tokens + head * kHeadDim + lane % 4 * 8;
  const uint16_t* const keys = tokens + key_head * kHeadDim + lane % 4 * 8;
  const uint16_t* const values =
      tokens + (key_head + a.key_heads) * kHeadDim + first_channel + lane / 4 * kOwn;
  const auto fetch_rows = [&](Fragment(&to)[2][kSteps], const uint16_t* from, int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint16_t* own = from + min(first + 8 * half + lane / 4, a.length - 1) * stride;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) to[half][step] = read_result<4>(own + 32 * step);
    }
  };
  uint64_t visible = find_visible(a, row, first_query);

  await_previous(queries, keys, values, visible);
  float peaks[2] = {kLowest, kLowest}, sums[2] = {}, out[kOwn][4] = {};
#pragma unroll 1
  for (int first = warp * kTurnKeys; first < a.length; first += kWarps * kTurnKeys) {
    const uint32_t bits = visible;
    visible >>= 16;
    if (!__any_sync(kWholeWarp, bits & 0xff)) continue;
    Fragment q[2][kSteps], k[2][kSteps];
    fetch_rows(q, queries, first_query);
    fetch_rows(k, keys, first);
    // Padding may hold anything, and a weight of 0 would not hide a NaN.
    Vector<uint32_t, kOwn / 2> v[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (bits >> (8 + i) & 1)
        v[i] = read_result<kOwn / 2>(values + (first + key_in_turn(i)) * stride);
    }
    float weights[2][4] = {};
    if (a.distance_bias) {
      const float* middle = a.distance_bias + head * (2 * a.reach + 1) + a.reach;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int distance = first_query + i / 4 * 8 + lane / 4 - first - key_in_turn(i % 4);
        weights[i / 4][i % 4] = middle[max(-a.reach, min(distance, a.reach))];
      }
    }

    float scores[2][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int half = i % 2, word = i / 2 % 2 * 2, step = i / 4;
      const Fragment &upper = q[0][step], &lower = q[1][step], &b = k[half][step];
      const Fragment both{upper[word], lower[word], upper[word + 1], lower[word + 1]};
      attention::Ampere::step<T>(scores[half], both, b[word], b[word + 1]);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float peak = peaks[j];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float score = (scores[i / 2][2 * j + i % 2] * a.scale + weights[j][i]) * kLog2E;
        weights[j][i] = bits >> (4 * j + i) & 1 ? score : -INFINITY;
        peak = fmaxf(peak, weights[j][i]);
      }
      peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, 2));
      const float decay = fast_exp2(peaks[j] - peak);
      peaks[j] = peak, sums[j] *= decay;
#pragma unroll
      for (float& weight : weights[j]) sums[j] += weight = fast_exp2(weight - peak);
#pragma unroll
      for (auto& group : out) group[2 * j] *= decay, group[2 * j + 1] *= decay;
    }
    Fragment p;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      p[i] = pack<T>(weights[i % 2][i / 2 * 2], weights[i % 2][i / 2 * 2 + 1]);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int halves = i % 2 ? 0x7632 : 0x5410;
      attention::Ampere::step<T>(out[i], p, __byte_perm(v[0][i / 2], v[1][i / 2], halves),
                                 __byte_perm(v[2][i / 2], v[3][i / 2], halves));
    }
  }

#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const int query = 8 * j + lane / 4;
    const float sum = warp_sum(sums[j], 4);
    if (lane % 4 == 0) peaks_and_sums[query][warp] = {peaks[j], sum};
    if (sum == 0) continue;
#pragma unroll
    for (int i = 0; i < 2 * kOwn; i += 4) {
      *reinterpret_cast<Floats<4>*>(results[warp][query] + lane % 4 * 2 * kOwn + i) =
          generate<4>([&](int c) { return out[i % kOwn + c][2 * j + i / kOwn]; });
    }
  }
  __syncthreads();

  const int query = threadIdx.x / (kChannels / 4), channel = threadIdx.x % (kChannels / 4) * 4;
  if (query >= kWarpRows || first_query + query >= a.length) return;
  float peak = kLowest, sum = 0;
  Floats<4> merged{};
#pragma unroll
  for (const float2 part : peaks_and_sums[query]) peak = fmaxf(peak, part.x);
#pragma unroll
  for (int i = 0; i < kWarps; ++i) {
    const float2 part = peaks_and_sums[query][i];
    const float decay = fast_exp2(part.x - peak);
    sum += part.y * decay;
    Floats<4> result{};
    if (part.y != 0) result = *reinterpret_cast<Floats<4>*>(results[i][query] + channel);
    merged = merged + result * decay;
  }
  const int token = row * a.length + first_query + query;
  store(reinterpret_cast<T*>(a.out) + (token * a.heads + head) * kHeadDim + first_channel + channel,
        merged * (sum == 0 ? 0 : __fdividef(1, sum)));
}

template <class T>
void add_attention(Chain& chain, const Attention& a) {
  if (a.rotation) {
    const dim3 blocks(a.rows * a.length, ceil_div(a.heads + a.key_heads, kWarps));
    add_link(chain, turn_heads<T>, blocks, kThreads, 0, a);
  }
  auto* kernel = a.head_dim == 32    ? attend<T, 32>
                 : a.head_dim == 64  ? attend<T, 64>
                 : a.head_dim == 128 ? attend<T, 128>
                                     : attend<T, 256>;
  const dim3 blocks(ceil_div(a.length, kWarpRows), a.heads * ceil_div(a.head_dim, 64), a.rows);
  add_link(chain, kernel, blocks, kThreads, 0, a);
}

}  // namespace jaxops::layer_stack
