// A model's layers for few tokens, as a chain of small kernels. chain.cuh says how they overlap.
#pragma once

#include <vector>

#include "common/arrays.h"
#include "common/chain.h"

namespace jaxops::layer_stack {

// What the kernels take. The spec has the same numbers.
constexpr int kWidthStep = 32, kMostSplits = 8, kMostWidth = 1024, kMostDepth = 8192;
constexpr int kMostLayers = 63, kMostTokens = 512;

struct Table {
  const uint16_t* data;  // or null
  int64_t rows;
};

// A number of each kind for each token. A text's segment counts from 1, and padding's is 0.
struct PlacedTokens {
  int32_t *ids, *type_ids, *positions, *segments, *key_segments;
};

// Rows of `length` tokens, in each of which up to `texts` lie end to end.
struct Tokens {
  int length, texts;
  const int32_t *ids, *type_ids, *ends, *key_counts;
  Table words, types, positions;
  float word_scale;
  int first_position;
  PlacedTokens placed;
};

// Row-major matrices of one depth, which count as one with their columns side by side.
struct Matrices {
  static constexpr int kMost = 3;
  const uint16_t* data[kMost] = {};
  int widths[kMost] = {};
  int depth = 0;

  __host__ __device__ int width() const { return widths[0] + widths[1] + widths[2]; }

  struct Place {
    int matrix, column;
  };
  __host__ __device__ Place locate(int column) const {
    if (column < widths[0]) return {0, column};
    column -= widths[0];
    return column < widths[1] ? Place{1, column} : Place{2, column - widths[1]};
  }
};

enum class Activation { kNone, kGelu, kTanhGelu, kSilu, kRelu, kCount };

// `activation(x weights + bias)`. If it is gated, the left half of the columns is activated, and
// multiplies the right half. With `partial_sums` it leaves `[splits, rows, width]` of those there.
struct Gemm {
  int rows = 0;
  const uint16_t* x = nullptr;
  Matrices weights;
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  bool is_gated = false;
  uint16_t* out = nullptr;
  float* partial_sums = nullptr;
};

// The heads of queries, keys and values lie side by side in each row of `qkv`.
struct Attention {
  int rows, length, heads, key_heads, head_dim;
  uint16_t* qkv;
  uint16_t* out;
  const int32_t *positions, *segments, *key_segments;
  int left, right;  // how far a query sees
  float scale;
  const float* distance_bias;  // [heads, 2 reach + 1], or null
  int reach;
  const float* rotation;     // [positions, head_dim], or null
  const float* head_gammas;  // [2, head_dim], or null
  float eps;
};

// Ends a sublayer: adds its result to the residual stream, and gives the next one's input. A norm
// without `beta` is RMS.
struct Residual {
  int rows, width;
  const float* partial_sums;
  int splits;
  const float *bias, *output_gamma, *gamma, *beta;
  float eps;
  bool is_post_norm;
  float* stream;
  uint16_t* out;
};

struct Layer {
  Gemm qkv;
  Attention attention;
  Gemm output;
  Residual after_attention;
  Gemm up, down;
  Residual after_feed_forward;
};

struct Problem {
  Dtype dtype;
  Tokens tokens;
  Residual after_tokens;
  std::vector<Layer> layers;
};

Chain chain_of(const Problem& problem);

}  // namespace jaxops::layer_stack
