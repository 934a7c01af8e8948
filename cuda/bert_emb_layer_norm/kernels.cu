#include "bert_emb_layer_norm/kernels.h"
#include "common/vector.cuh"

namespace jaxops::bert_emb_layer_norm {
namespace {

constexpr int kThreads = 256, kInFlight = 8;
constexpr int kLongestPacked = 384;

// The mask of the block's sequence.
struct Mask {
  const int32_t* first;
  unsigned stride;

  __device__ explicit Mask(const Masks& masks) : stride(masks.batch) {
    first = opaque(masks.input_mask + blockIdx.x / stride * masks.length * stride +
                   blockIdx.x % stride);
  }
  __device__ int operator[](unsigned position) const { return first[uint64_t{position} * stride]; }
};

__global__ __launch_bounds__(kThreads) void find_lengths(Masks masks) {
  __shared__ unsigned of_warp[kThreads / kWarpSize];
  const Mask mask(masks);
  const unsigned last = masks.length - 1;
  unsigned length = masks.length;
  for (unsigned first = threadIdx.x; first < length; first += kInFlight * kThreads) {
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const unsigned position = min(first + n * kThreads, last);
      if (mask[position] == 0) length = min(length, position);
    }
  }
  length = __reduce_min_sync(kWholeWarp, length);
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = length;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (unsigned candidate : of_warp) length = min(length, candidate);
  masks.mask_idx[blockIdx.x] = length;
}

// Word u holds the mask at the keys that thread u of TensorRT's fused attention has in its
// accumulators, for warps arranged as `warps_m` by `warps_n`. Every 16 rows of a warp repeat it.
__global__ __launch_bounds__(kThreads) void pack_masks(Masks masks) {
  __shared__ bool is_real[kLongestPacked];
  const int length = masks.length;
  for (int position = threadIdx.x; position < length; position += kThreads) {
    is_real[position] = Mask(masks)[position] == 1;
  }
  __syncthreads();

  const int warps_m = length == kLongestPacked ? 1 : 2, warps_n = length == kLongestPacked ? 8 : 2;
  const int threads = kWarpSize * warps_m * warps_n, u = threadIdx.x % threads;
  uint32_t word = 0;
  for (int k = 0; k < length / (2 * warps_n); ++k) {
    const int position = 16 * warps_n * (k / 8) + 16 * (u / (kWarpSize * warps_m)) + 2 * (u % 4) +
                         8 * (k / 4 % 2) + k % 2;
    word |= uint32_t{is_real[position]} << k;
  }
  const int used = threads * (length / (16 * warps_m));
  for (int index = threadIdx.x; index < masks.words; index += kThreads) {
    masks.mask_idx[int64_t{blockIdx.x} * masks.words + index] = index < used ? word : 0;
  }
}

}  // namespace

void index_masks(const Masks& masks, cudaStream_t stream) {
  const bool is_packed = masks.words > 1;
  launch(is_packed ? pack_masks : find_lengths, {masks.sequences, kThreads}, stream, masks);
}

}  // namespace jaxops::bert_emb_layer_norm
