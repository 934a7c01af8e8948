// What the attention kernels are given. docs/attention.md explains the algorithm.
//
// Queries and keys play symmetric parts, so both are a `Side`. A block keeps tiles of one side, its
// *own*, and streams the *other* past them. The forward pass owns queries. The backward pass runs
// once for each side.
#pragma once

#include <algorithm>

#include "common/arrays.h"

namespace jaxops::attention {

constexpr int kTile = 64;  // tokens in a tile, and distances in a block of a table
constexpr int kPanelSize = kTile * kTile;
constexpr int kMaxGroups = 3;  // own tiles in a block; the last block's may lie past the end
constexpr int kMaxLength = 1 << 28;
constexpr int kMaxReach = 1 << 22;

constexpr float kLog2E = 1.44269504089f;

enum SideIndex { kQueries, kKeys };

// Beyond the tables' reach, the other side's tokens lie all before or all after one's own.
enum Edge { kBefore, kAfter };

// Enough about a tile's text ids to tell that it shares none with another, or needs no masking.
struct alignas(16) TileSummary {
  int32_t lowest, highest;  // of the ids that are not 0; lowest > highest if there are none
  int32_t is_one_text;      // whether all 64 are equal and not 0
};

// What the kernels need to know about each token of a tile, for one head. A step copies only
// as far as the last member that it reads.
struct alignas(16) TokenStatistics {
  float far_bias[2][kTile];  // the token times its table's last row, by Edge
  uint32_t hash[kTile];      // for dropout
  float lse_log2[kTile];     // of queries, in the backward pass
  float delta[kTile];        // likewise: d_out . out - d_lse, as in FlashAttention
};

struct Side {
  Array tokens;  // q or k, [entries, length, heads, head_dim]
  int length;
  int tiles;
  // The table that these tokens are multiplied by: pos_k for queries, and pos_q for keys.
  Weight table;
  Weight offset;        // absent if it is 0
  const int32_t* mask;  // [entries, length], or null

  // Scratch, which `prepare` fills if it runs.
  void* expanded_table;         // [groups, heads, blocks, panels, 64, 64]
  int32_t* text_ids;            // [entries, tiles, 64], 0 for padding and past the end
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
  int heads, head_dim;
  Side sides[2];
  Array values;
  // The slot of the distance r is slot_table[reach + r]. Beyond `reach` it no longer changes.
  const int32_t* slot_table;
  int reach, slots;
  int blocks;  // of each expanded table
  float scale;
  const uint32_t* seeds;  // [entries, heads, 4], or null without dropout
  uint32_t dropout_threshold;
  float dropout_boost;  // 1 / (1 - rate)
  Array out;            // [entries, queries, heads, head_dim]
  float* lse;           // [entries, queries, heads]
  bool use_wgmma;

  __host__ __device__ bool has_tables() const { return sides[0].table || sides[1].table; }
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
  Array d_tokens;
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
  Array d_values;
  // With more than one copy of the sums, each has a single writer, so they repeat bit for bit.
  int copies;
  const int32_t* starts;  // slot s holds the distances from starts[s] up to starts[s + 1]

  __host__ __device__ bool needs(SideIndex side) const {
    return sides[side].d_tokens || sides[side].d_table || (side == kKeys && d_values);
  }
};

// Whether the wgmma forward pass has too few queries to share keys among warpgroups. It then has
// time to spare, and finds far tiles' bias itself, which saves `prepare` a pass over the keys.
bool is_small(const Problem& problem);

constexpr int kTinyKeyTiles = 2;

// Whether it is moreover so short that it does without `prepare`, whose launch would take a third
// of the time. Each block has one item, and reads the tables and the masks as they are.
bool is_tiny(const Problem& problem);

// Fills the scratch. `gradients` is null for the forward pass.
void prepare(const Problem& problem, const Gradients* gradients, cudaStream_t stream);

// `Engine` is `Hopper` or `Ampere`.
template <class Engine>
void forward(const Problem& problem, cudaStream_t stream);
template <class Engine>
void backward(const Problem& problem, const Gradients& gradients, cudaStream_t stream);

// Adds the tables' gradients up, from distances to slots.
void fold_tables(const Problem& problem, const Gradients& gradients, cudaStream_t stream);

struct Hopper;
struct Ampere;

}  // namespace jaxops::attention
