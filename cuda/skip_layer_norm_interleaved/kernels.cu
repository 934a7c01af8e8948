// With one byte an element, instructions are scarcer than bandwidth. So the statistics are taken
// four elements an instruction, as integer moments of x and skip, which are also exact.
#include "common/vector.cuh"
#include "skip_layer_norm_interleaved/kernels.h"

namespace jaxops::skip_layer_norm_interleaved {
namespace {

constexpr int kPiece = 16;  // the channels that a thread loads at once: half a plane
using Piece = Vector<int, kPiece / 4>;

template <bool kAligned>
__device__ __forceinline__ Piece load_piece(const int8_t* from) {
  Piece piece;
  if constexpr (kAligned) {
    piece = *reinterpret_cast<const Piece*>(from);
  } else {
    memcpy(&piece, from, sizeof piece);
  }
  return piece;
}

template <bool kAligned>
__device__ __forceinline__ void store_piece(int8_t* to, const Piece& piece) {
  if constexpr (kAligned) {
    store_whole(to, piece);
  } else {
    memcpy(to, &piece, sizeof piece);
  }
}

// Eight channels of a weight.
template <bool kAligned>
__device__ __forceinline__ auto fetch_weights(Array weights, int channel) {
  if constexpr (kAligned) {
    return fetch<8>(weights, channel);
  } else {
    return Raw<float, 8>{generate<8>([&](int i) { return read(weights, channel + i); })};
  }
}

__device__ __forceinline__ float convert(const Piece& piece, int index) {
  return int8_t(piece[index / 4] >> index % 4 * 8);
}

// The same without the conversion unit, which is too slow to take both operands: a byte placed in
// the mantissa of 2^23 is that much more.
__device__ __forceinline__ float convert_by_adding(const Piece& piece, int index) {
  const uint32_t bits = __byte_perm(piece[index / 4] ^ 0x80808080, 0x4b000000, 0x7440 + index % 4);
  return __uint_as_float(bits) - float((1 << 23) + 128);
}

// Rounds to even, and saturates.
__device__ __forceinline__ int quantize(const Floats<4>& values) {
  int word = 0;
#pragma unroll
  for (int i = 2; i >= 0; i -= 2) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(word)
        : "r"(__float2int_rn(values[i + 1])), "r"(__float2int_rn(values[i])));
  }
  return word;
}

enum Moment { kX, kSkip, kXX, kSkipSkip, kXSkip, kMoments };

// A token's normalised values are x_scale * x + skip_scale * skip + shift.
struct Normaliser {
  float x_scale, skip_scale, shift;

  __device__ static Normaliser from(const int (&sums)[kMoments], int width, float a, float b,
                                    float eps) {
    const auto scaled_covariance = [&](Moment product, Moment first, Moment second) {
      return double(int64_t{width} * sums[product] - int64_t{sums[first]} * sums[second]);
    };
    // In float64, because the three terms cancel where x and skip do.
    const double spread = double(a) * a * scaled_covariance(kXX, kX, kX) +
                          double(b) * b * scaled_covariance(kSkipSkip, kSkip, kSkip) +
                          2. * a * b * scaled_covariance(kXSkip, kX, kSkip);
    const float share = 1.f / width;
    // A constant row must come out exactly zero.
    const float scale = spread > 0 ? rsqrtf(float(spread) * share * share + eps) : 0;
    return {a * scale, b * scale, -(a * sums[kX] + b * sums[kSkip]) * share * scale};
  }
};

// Blocks that run at the same time are dealt out over several parts of the tokens. Memory is slower
// when all are at one place in planes that lie a large power of two apart.
__device__ __forceinline__ unsigned scattered_block() {
  constexpr unsigned kParts = 8;
  const unsigned in_part = gridDim.x / kParts, place = blockIdx.x / kParts;
  return place < in_part ? blockIdx.x % kParts * in_part + place : blockIdx.x;
}

// A block takes kTokens tokens through all planes, in sweeps of kHeld pieces a thread. With one
// sweep, the pieces stay in registers between the two passes.
template <int kTokens, int kPlanesAtOnce, int kHeld, bool kIsMtron, bool kOneSweep, bool kAligned>
__global__ __maxnreg__(kOneSweep ? 64 : 128) void normalise(Arguments args) {
  constexpr int kThreads = 2 * kTokens * kPlanesAtOnce, kWarps = kThreads / kWarpSize;
  constexpr int kSweep = kHeld * kPlanesAtOnce;
  __shared__ int of_warp[kWarps][kMoments][kTokens];
  __shared__ Normaliser normalisers[kTokens];
  __shared__ Floats<8> gammas[kSweep * kPlane / 8], betas[kSweep * kPlane / 8];  // times q_scale

  const unsigned tiles = ceil_div(args.tokens, kTokens), block = scattered_block();
  const int64_t entry = block / tiles, group = args.batch.group_of(entry);
  const int half = threadIdx.x % 2, lane_token = threadIdx.x / 2 % kTokens;
  const int own_plane = threadIdx.x / (2 * kTokens);
  const int64_t token = int64_t{block % tiles} * kTokens + lane_token;
  const int planes = token < args.tokens ? args.planes : 0,
            sweeps_end = kOneSweep ? 1 : args.planes;
  const int64_t plane_stride = args.tokens * kPlane;
  const int64_t start = entry * args.planes * plane_stride + token * kPlane + half * kPiece;

  const auto scalar = [&](Weight weight) { return *weight.of(group).as<float>(); };
  const float a = scalar(args.dq_scale_in), b = scalar(args.dq_scale_skip);
  const float q = scalar(args.q_scale), q_skip = kIsMtron ? scalar(args.q_skip_scale) : 0;

  Piece x[kHeld], skip[kHeld];
  const auto load = [&](int first) {
#pragma unroll
    for (int n = 0; n < kHeld; ++n) {
      const int plane = first + own_plane + n * kPlanesAtOnce;
      x[n] = skip[n] = {};
      if (plane < planes) x[n] = load_piece<kAligned>(args.x + start + plane * plane_stride);
      if (plane < planes) skip[n] = load_piece<kAligned>(args.skip + start + plane * plane_stride);
    }
  };
  const auto stage_weights = [&](int first) {
#pragma unroll
    for (int n = 0; n < ceil_div(kSweep * kPlane / 8, kThreads); ++n) {
      const int vector = n * kThreads + threadIdx.x, channel = first * kPlane + vector * 8;
      if (channel >= min(first + kSweep, args.planes) * kPlane) return;
      const auto gamma = fetch_weights<kAligned>(args.gamma.of(group), channel);
      const auto beta = fetch_weights<kAligned>(args.beta.of(group), channel);
      gammas[vector] = gamma.floats() * q;
      betas[vector] = beta.floats() * q;
    }
  };

  int sums[kMoments] = {};
  for (int first = 0; first < sweeps_end; first += kSweep) {
    load(first);
    if constexpr (kOneSweep) stage_weights(first);
#pragma unroll
    for (int i = 0; i < kHeld * kPiece / 4; ++i) {
      const int xs = x[i / 4][i % 4], skips = skip[i / 4][i % 4];
      sums[kX] = __dp4a(xs, 0x01010101, sums[kX]);
      sums[kSkip] = __dp4a(skips, 0x01010101, sums[kSkip]);
      sums[kXX] = __dp4a(xs, xs, sums[kXX]);
      sums[kSkipSkip] = __dp4a(skips, skips, sums[kSkipSkip]);
      sums[kXSkip] = __dp4a(xs, skips, sums[kXSkip]);
    }
  }
#pragma unroll
  for (int moment = 0; moment < kMoments; ++moment) {
    int sum = warp_sum(sums[moment], 2);
    for (int step = 2 * kTokens; step < kWarpSize; step *= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, step);
    }
    if (threadIdx.x % kWarpSize == 2 * lane_token) {
      of_warp[threadIdx.x / kWarpSize][moment][lane_token] = sum;
    }
  }
  __syncthreads();
  if (threadIdx.x < kTokens) {
    int totals[kMoments] = {};
#pragma unroll
    for (int i = 0; i < kWarps * kMoments; ++i) {
      totals[i % kMoments] += of_warp[i / kMoments][i % kMoments][threadIdx.x];
    }
    normalisers[threadIdx.x] = Normaliser::from(totals, args.planes * kPlane, a, b, args.eps);
  }
  __syncthreads();

  const Normaliser norm = normalisers[lane_token];
  for (int first = 0; first < sweeps_end; first += kSweep) {
    if constexpr (!kOneSweep) {
      load(first);
      __syncthreads();
      stage_weights(first);
      __syncthreads();
    }
#pragma unroll
    for (int n = 0; n < kHeld; ++n) {
      const int held_plane = own_plane + n * kPlanesAtOnce, plane = first + held_plane;
      if (plane >= planes) break;
      Piece output, preln;
#pragma unroll
      for (int word = 0; word < kPiece / 4; ++word) {
        const int vector = (held_plane * 2 + half) * 2 + word / 2, lane = word % 2 * 4;
        const auto xs = generate<4>([&](int i) { return convert(x[n], 4 * word + i); });
        const auto skips =
            generate<4>([&](int i) { return convert_by_adding(skip[n], 4 * word + i); });
        output[word] = quantize(generate<4>([&](int i) {
          const float normal =
              fmaf(norm.x_scale, xs[i], fmaf(norm.skip_scale, skips[i], norm.shift));
          return fmaf(normal, gammas[vector][lane + i], betas[vector][lane + i]);
        }));
        if constexpr (kIsMtron) preln[word] = quantize((xs * a + skips * b) * q_skip);
      }
      store_piece<kAligned>(args.output + start + plane * plane_stride, output);
      if constexpr (kIsMtron)
        store_piece<kAligned>(args.preln + start + plane * plane_stride, preln);
    }
  }
}

template <int kTokens, int kPlanesAtOnce, int kHeld, bool kOneSweep = true, bool kAligned = true>
void run(const Arguments& args, cudaStream_t stream) {
  const Grid grid{args.batch.size() * ceil_div(args.tokens, kTokens), 2 * kTokens * kPlanesAtOnce};
  launch(args.preln ? normalise<kTokens, kPlanesAtOnce, kHeld, true, kOneSweep, kAligned>
                    : normalise<kTokens, kPlanesAtOnce, kHeld, false, kOneSweep, kAligned>,
         grid, stream, args);
}

}  // namespace

void forward(const Arguments& args, cudaStream_t stream) {
  require(args.planes <= kMaxPlanes, "x has ", args.planes, " planes, above ", kMaxPlanes);
  if (!all_aligned(args.x, args.skip, args.output, args.preln, args.gamma, args.beta)) {
    return run<4, 32, 1, false, false>(args, stream);
  }
  if (args.planes > 64) return run<8, 16, 4, false>(args, stream);
  if (args.planes > 32) return run<8, 16, 4>(args, stream);
  // Few tokens are spread over more blocks. Many are read in longer runs.
  if (args.batch.size() * args.tokens < 2048 || args.tokens <= 4)
    return run<4, 32, 1>(args, stream);
  if (args.planes > 24) return run<8, 8, 4>(args, stream);
  run<8, 6, 4>(args, stream);
}

}  // namespace jaxops::skip_layer_norm_interleaved
