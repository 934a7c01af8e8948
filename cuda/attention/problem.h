// What the attention kernels are given. docs/attention.md explains the algorithm.
//
// Queries and keys play symmetric parts, so both are a `Side`. A block keeps tiles of one side, its
// *own*, and streams the *other* past them. The forward pass owns queries. The backward pass runs
// once for each side.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "common/arrays.h"

namespace jaxops::attention {

constexpr int kTile = 64;  // tokens in a tile, and distances in a block of a table
constexpr int kPanelSize = kTile * kTile;
constexpr int kMaxGroups = 3;  // own tiles in a block with tables; some may lie past the end
constexpr int kMaxLength = 1 << 28;
constexpr int kMaxReach = 1 << 22;

// Only the forward pass on Hopper has room for a head of more than two panels.
constexpr int kMaxHeadDim = 2 * kTile, kMaxForwardHeadDim = 4 * kTile;

constexpr int64_t kUnlimited = int64_t{1} << 40;  // a side of a window that reaches any token

enum SideIndex { kQueries, kKeys };

// Beyond the bias's reach, the other side's tokens lie all before or all after one's own.
enum Edge { kBefore, kAfter };

// Enough about a tile's text ids to tell that it shares none with another, or needs no masking.
struct alignas(16) TileSummary {
  int32_t lowest, highest;  // of the ids that are not 0; lowest > highest if there are none
  int32_t is_one_text;      // whether all 64 are equal and not 0
  int32_t has_padding;      // whether any is 0, short of the end
};

// The first and the last of the other side's tiles that a tile may need.
struct alignas(8) TileRange {
  int32_t first, last;
};

// What the kernels need to know about each token of a tile, for one head. A step copies only
// the members from the first to the last that it reads.
struct alignas(16) TokenStatistics {
  float far_bias[2][kTile];  // the token times its table's last row, by Edge
  uint32_t hash[kTile];      // for dropout
  float lse_log2[kTile];     // of queries, in the backward pass
  float delta[kTile];        // likewise: d_out . out - d_lse, as in FlashAttention
};

// An array of the shape [entries, length, heads, head_dim]. Others may lie between its tokens.
struct Tokens : Array {
  // Otherwise nvcc would put it in the base's padding, and GCC 11 after that.
  alignas(Array) int length;
  int heads;
  int stride;  // from one token to the next, in heads
};

struct Side {
  Tokens tokens;  // q or k
  int length;
  int tiles;
  int64_t behind, ahead;  // how far the window reaches from each of these tokens
  // The table that these tokens are multiplied by: pos_k for queries, and pos_q for keys.
  Weight table;
  Weight offset;        // absent if it is 0
  const int32_t* mask;  // [entries, length], or null

  // Scratch, which `prepare` fills. If it does not run, `summaries` and `work_counter` are null.
  void* expanded_table;         // [groups, heads, blocks, panels, 64, 64]
  TileSummary* summaries;       // [entries, tiles]
  TokenStatistics* statistics;  // [entries, heads, tiles]
  int32_t* work_counter;

  __device__ int first_position(int64_t group) const {
    return offset ? *offset.of(group).as<int32_t>() : 0;
  }

  __device__ int32_t text_id(int64_t entry, int token) const {
    return token >= length ? 0 : mask ? mask[entry * length + token] : 1;
  }
};

struct Problem {
  Batch entries;
  int heads, head_dim;  // of the queries; all that belongs to a pair of tokens has these heads
  int heads_per_key;    // how many neighbours among them share a head of keys and values
  Side sides[2];
  Tokens values;
  // [entries, tiles], or null. It is for self-attention, where it holds for both sides.
  const TileRange* key_tiles;

  int reach;             // the distance beyond which the bias no longer changes
  Weight distance_bias;  // float32 [heads, 2 reach + 1]
  // For the tables: the slot of the distance r is slot_table[reach + r].
  const int32_t* slot_table;
  int slots;
  int blocks;  // of each expanded table

  float scale;
  const uint32_t* seeds;  // [entries, heads, 4], or null without dropout
  uint32_t dropout_threshold;
  float dropout_boost;  // 1 / (1 - rate)
  Array out;            // [entries, queries, heads, head_dim]; float32, or with wgmma e4m3, will do
  float* lse;           // [entries, queries, heads]
  bool use_wgmma;

  __host__ __device__ bool has_tables() const { return sides[0].table || sides[1].table; }
  __host__ __device__ bool has_masks() const { return sides[0].mask || sides[1].mask; }
  // Whether the tiles at one end of a row have much more to do than those at the other.
  bool is_lopsided() const {
    const Side& queries = sides[kQueries];
    return queries.tiles > 2 && std::abs(queries.behind - queries.ahead) > 2 * kTile;
  }
  Tokens like_out(Array array) const { return {array, sides[kQueries].length, heads, heads}; }
  // Rows are padded with zeros to whole panels of 64 columns.
  __host__ __device__ int panels() const { return ceil_div(head_dim, kTile); }
  __host__ __device__ int block_size() const { return panels() * kPanelSize; }
  // How many blocks either side of distance 0 a near tile can touch.
  __host__ __device__ int block_radius() const { return ceil_div(reach, kTile) + kMaxGroups + 1; }
  int needed_blocks() const {
    return std::min(2 * block_radius() + 1, sides[0].tiles + sides[1].tiles + 2 * (kMaxGroups - 1));
  }
};

// The gradients that one side's pass gives. Each may be absent.
struct SideGradients {
  Tokens d_tokens;
  Weight d_table;
  // Zeroed scratch, [groups, heads, copies, blocks + 1, panels, 64, 64]: the table's gradient by
  // distance, then a block with that of its two last rows.
  float* sums;
};

struct Gradients {
  Array d_out;
  Array rounded_d_out;  // in the tokens' dtype: `d_out` itself, or scratch
  const float* d_lse;   // may be null
  SideGradients sides[2];
  Tokens d_values;
  Weight d_distance_bias;  // float32, and zeroed
  // With more than one copy of the sums, each has a single writer, so they repeat bit for bit.
  int copies;
  const int32_t* starts;  // slot s holds the distances from starts[s] up to starts[s + 1]

  __host__ __device__ bool needs(SideIndex side) const {
    return sides[side].d_tokens || sides[side].d_table ||
           (side == kKeys ? bool(d_values) : bool(d_distance_bias));
  }
};

// Whether the wgmma forward pass has too few queries to share keys among warpgroups. With tables it
// then has time to spare, and finds far tiles' bias itself, which saves `prepare` a pass.
bool is_small(const Problem& problem);

// With so few tiles of keys, and one item a block, `prepare` would take a third of the time.
constexpr int kFewKeyTiles = 2;

// Whether the forward pass does without `prepare`, and reads any masks and tables as they are.
bool is_unprepared(const Problem& problem);

// Fills the scratch. `gradients` is null for the forward pass.
void prepare(const Problem& problem, const Gradients* gradients, cudaStream_t stream);

// `Engine` is `Hopper` or `Ampere`, and `Bias` one of the three below.
template <class Engine, class Bias>
void forward(const Problem& problem, cudaStream_t stream);
template <class Engine, class Bias>
void backward(const Problem& problem, const Gradients& gradients, cudaStream_t stream);

// Adds the tables' gradients up, from distances to slots.
void fold_tables(const Problem& problem, const Gradients& gradients, cudaStream_t stream);

struct Hopper;
struct Ampere;

struct NoBias;
struct DistanceBias;
struct DisentangledBias;

}  // namespace jaxops::attention
