#include <cmath>
#include <string>
#include <type_traits>

#include "attention/problem.h"
#include "common/device.h"
#include "ffi/staging.h"

namespace jaxops::attention {
namespace {

// A build for other cards leaves the kernels of Hopper out.
using Wgmma = std::conditional_t<JAXOPS_SM90A, Hopper, Ampere>;

// Scratch holds the queries' part, and then the keys'.
template <class Item>
Item* scratch(const Call& call, const char* name, Dtype dtype, int64_t before, int64_t count) {
  const int64_t elements = (before + count) * sizeof(Item) / bytes_of(1, dtype);
  return call[name].array(elements, dtype).template as<Item>() + before;
}

enum Part { kQ, kK, kV };

// Each part is a buffer, or lies in the one buffer qkv. Batch and head come first among a buffer's
// dims, so q has [..., B, H, Q, D], and qkv [..., B, H, S, 3, D].
std::string name_of(const Call& call, Part part) {
  return call.has("qkv") ? "qkv" : std::string(1, "qkv"[part]);
}

// With the prefix "d_" it is the part's gradient, which may be absent.
Tokens read_tokens(const Call& call, const Problem& problem, Part part,
                   const std::string& prefix = "") {
  const std::string name = prefix + name_of(call, part);
  if (!prefix.empty() && !call.has(name)) return {};
  const bool is_joined = call.has("qkv");
  const Buffer& like = call[name_of(call, std::min(part, kK))];
  const int64_t length = like.dim(-2 - is_joined), heads = like.dim(-3 - is_joined);
  require(length <= kMaxLength, like.name(), " is longer than ", kMaxLength);
  require(heads <= 1 << 16, like.name(), " has too many heads");
  const int64_t stride = is_joined ? 3 * heads : heads;
  const Array all = call[name].exactly(problem.entries.size() * length * stride * problem.head_dim,
                                       call[name_of(call, kQ)].dtype());
  return {all + is_joined * part * heads * problem.head_dim, int(length), int(heads), int(stride)};
}

int64_t size_of(const Problem& problem, int length) {
  return problem.entries.size() * length * problem.heads * problem.head_dim;
}

int64_t table_size(const Problem& problem) {
  return int64_t{problem.slots} * problem.heads * problem.head_dim;
}

int64_t bias_size(const Problem& problem) {
  return problem.heads * (2 * int64_t{problem.reach} + 1);
}

struct SideNames {
  std::string table, offset, mask;
};

const SideNames kNames[] = {{"pos_k", "q_offset", "query_mask"}, {"pos_q", "k_offset", "key_mask"}};

Side read_side(const Call& call, const Problem& problem, SideIndex index, const Tokens& tokens) {
  const SideNames& names = kNames[index];
  const Batch& entries = problem.entries;
  const int length = tokens.length, tiles = ceil_div(length, kTile);
  const int64_t before = index == kKeys ? entries.size() * problem.sides[kQueries].tiles : 0;
  const int64_t count = entries.size() * tiles, of_all_heads = (before + count) * problem.heads;
  require(of_all_heads < 1 << 30, "q and k have too many tiles: ", of_all_heads);
  return {.tokens = tokens,
          .length = length,
          .tiles = tiles,
          .offset = call.has(names.offset) ? call.weight(names.offset, entries, 1, Dtype::kInt32)
                                           : Weight{},
          .mask = call.optional(names.mask, entries.size() * length, Dtype::kInt32).as<int32_t>(),
          .summaries = scratch<TileSummary>(call, "tile_summaries", Dtype::kInt32, before, count),
          .statistics = scratch<TokenStatistics>(call, "token_statistics", Dtype::kFloat32,
                                                 before * problem.heads, count * problem.heads),
          .work_counter = scratch<int32_t>(call, "work_counters", Dtype::kInt32, index, 1)};
}

void read_window(const Call& call, Problem& problem) {
  const int64_t left = call.attribute<int64_t>("window_0", kUnlimited),
                right = call.attribute<int64_t>("window_1", kUnlimited);
  require(0 <= std::min(left, right) && std::max(left, right) <= kUnlimited,
          "each side of window must be from 0 to ", kUnlimited);
  Side &queries = problem.sides[kQueries], &keys = problem.sides[kKeys];
  queries.behind = keys.ahead = left;
  queries.ahead = keys.behind = call.attribute<bool>("is_causal", false) ? 0 : right;
}

const TileRange* read_key_tiles(const Call& call, const Problem& problem) {
  if (!call.has("key_tiles")) return nullptr;
  const Side& keys = problem.sides[kKeys];
  require(problem.sides[kQueries].length == keys.length, "key_tiles needs as many queries as keys");
  const int64_t count = problem.entries.size() * keys.tiles;
  return call["key_tiles"].exactly(2 * count, Dtype::kInt32).as<TileRange>();
}

void read_reach(const Buffer& by_distance, Problem& problem) {
  require(by_distance.dim(-1) % 2 == 1 && by_distance.dim(-1) <= 2 * kMaxReach + 1,
          by_distance.name(), " must have an odd length of at most ", 2 * kMaxReach + 1);
  problem.reach = by_distance.dim(-1) / 2;
}

void read_distance_bias(const Call& call, Problem& problem) {
  read_reach(call["distance_bias"], problem);
  problem.distance_bias =
      call.weight("distance_bias", problem.entries, bias_size(problem), Dtype::kFloat32);
}

void read_tables(const Call& call, Problem& problem) {
  const Dtype dtype = problem.values.dtype;
  require(problem.head_dim >= 32 && kMaxHeadDim % problem.head_dim == 0,
          "with tables, the head dim must be a power of two from 32 to ", kMaxHeadDim);
  require(problem.heads_per_key == 1, "with tables, k must have as many heads as q");
  read_reach(call["slot_table"], problem);
  problem.slot_table = call["slot_table"].array(2 * problem.reach + 1, Dtype::kInt32).as<int32_t>();
  problem.slots = call[call.has("pos_q") ? "pos_q" : "pos_k"].dim(-2);
  problem.blocks = call["expanded_tables"].dim(-3);
  require(problem.blocks >= problem.needed_blocks(), "expanded_tables has too few blocks");
  const int64_t size =
      problem.entries.groups * problem.heads * problem.blocks * problem.block_size();
  for (SideIndex index : {kQueries, kKeys}) {
    Side& side = problem.sides[index];
    const std::string& name = kNames[index].table;
    if (call.has(name)) side.table = call.weight(name, problem.entries, table_size(problem), dtype);
    side.expanded_table = scratch<uint16_t>(call, "expanded_tables", dtype, index * size, size);
  }
}

// Of the same dtype as q, or float32.
Array read_output(const Call& call, const Problem& problem, const char* name) {
  const Dtype dtype =
      call[name].dtype() == Dtype::kFloat32 ? Dtype::kFloat32 : problem.values.dtype;
  return call[name].exactly(size_of(problem, problem.sides[kQueries].length), dtype);
}

int64_t lse_size(const Problem& problem) {
  return problem.entries.size() * problem.sides[kQueries].length * problem.heads;
}

// `is_fp8` is for the op that has no options but for the bias.
Problem read_problem(const Call& call, bool is_fp8 = false) {
  const Buffer& q = call[name_of(call, kQ)];
  require(q.dim(-1) % 8 == 0 && q.dim(-1) <= kMaxForwardHeadDim,
          "the head dim must be a multiple of 8, and at most ", kMaxForwardHeadDim);
  const int tables = call.has("pos_q") + call.has("pos_k");
  const float rate = is_fp8 ? 0 : call.attribute<float>("dropout_rate");
  require(0 <= rate && rate < 1, "dropout_rate must be at least 0 and below 1");

  Problem problem{};
  problem.entries = call.batch(q, /*skipped=*/1);
  problem.head_dim = q.dim(-1);
  const Tokens queries = read_tokens(call, problem, kQ), keys = read_tokens(call, problem, kK);
  require(queries.heads % keys.heads == 0, "the heads of k must divide those of q");
  problem.heads = queries.heads;
  problem.heads_per_key = queries.heads / keys.heads;
  problem.sides[kQueries] = read_side(call, problem, kQueries, queries);
  problem.sides[kKeys] = read_side(call, problem, kKeys, keys);
  problem.values = read_tokens(call, problem, kV);
  read_window(call, problem);
  problem.key_tiles = read_key_tiles(call, problem);
  if (tables) {
    read_tables(call, problem);
  } else if (call.has("distance_bias")) {
    read_distance_bias(call, problem);
  }
  problem.scale = call.attribute<float>("scale", 1 / std::sqrt(problem.head_dim * (1. + tables)));
  require(std::isfinite(problem.scale) && problem.scale > 0, "scale must be finite and above 0");
  problem.seeds = call.optional("seeds", problem.entries.size() * problem.heads * 4, Dtype::kUint32)
                      .as<uint32_t>();
  require(problem.seeds || rate == 0, "the buffer seeds is missing");
  problem.dropout_threshold = std::ldexp(double{rate}, 32);
  problem.dropout_boost = 1 / (1 - double{rate});
  problem.out =
      is_fp8 ? call["out"].exactly(size_of(problem, problem.sides[kQueries].length), Dtype::kFloat8)
             : read_output(call, problem, "out");
  problem.lse = call["lse"].exactly(lse_size(problem), Dtype::kFloat32).as<float>();
  problem.use_wgmma =
      (is_fp8 || call.attribute<bool>("use_wgmma")) && JAXOPS_SM90A && is_on_hopper();
  require(problem.use_wgmma || !is_fp8, "FP8 needs a Hopper, and a build for it");
  require(!is_fp8 || problem.head_dim % 16 == 0, "FP8 needs a head dim that is a multiple of 16");
  require(problem.use_wgmma || problem.head_dim <= kMaxHeadDim, "a head dim above ", kMaxHeadDim,
          " needs a Hopper, and a build for it");
  return problem;
}

Gradients read_gradients(const Call& call, const Problem& problem) {
  const Dtype dtype = problem.values.dtype;
  require(problem.head_dim <= kMaxHeadDim, "the head dim must be at most ", kMaxHeadDim);
  Gradients gradients{.d_out = read_output(call, problem, "d_out")};
  const bool is_rounded = gradients.d_out.dtype == dtype;
  gradients.rounded_d_out =
      is_rounded
          ? gradients.d_out
          : call.optional("rounded_d_out", size_of(problem, problem.sides[kQueries].length), dtype);
  require(bool(gradients.rounded_d_out), "the buffer rounded_d_out is missing");
  gradients.d_lse = call.optional("d_lse", lse_size(problem), Dtype::kFloat32).as<float>();
  gradients.d_values = read_tokens(call, problem, kV, "d_");
  if (problem.distance_bias) {
    gradients.d_distance_bias =
        call.gradient("d_distance_bias", problem.entries, bias_size(problem));
    require(gradients.d_distance_bias.first.dtype == Dtype::kFloat32,
            "d_distance_bias has the wrong dtype");
  }
  gradients.copies = problem.has_tables() ? call["sums_by_distance"].dim(-4) : 1;
  const int64_t sums = problem.entries.groups * problem.heads * gradients.copies *
                       (problem.blocks + 1) * problem.block_size();
  for (SideIndex side : {kQueries, kKeys}) {
    SideGradients& to = gradients.sides[side];
    to.d_tokens = read_tokens(call, problem, side == kQueries ? kQ : kK, "d_");
    if (!problem.sides[side].table) continue;
    to.d_table = call.gradient("d_" + kNames[side].table, problem.entries, table_size(problem));
    if (to.d_table)
      to.sums = scratch<float>(call, "sums_by_distance", Dtype::kFloat32, side * sums, sums);
    gradients.starts = call["starts"].array(problem.slots + 1, Dtype::kInt32).as<int32_t>();
  }
  return gradients;
}

// Calls `body.operator()<Engine, Bias>()`.
template <class Body>
void with_kernels(const Problem& problem, Body body) {
  const auto with_engine = [&]<class Engine>() {
    if (problem.has_tables()) return body.template operator()<Engine, DisentangledBias>();
    if (problem.distance_bias) return body.template operator()<Engine, DistanceBias>();
    body.template operator()<Engine, NoBias>();
  };
  problem.use_wgmma ? with_engine.template operator()<Wgmma>()
                    : with_engine.template operator()<Ampere>();
}

void run_forward(Problem problem, const Call& call) {
  if (is_unprepared(problem)) {
    for (Side& side : problem.sides) side.summaries = nullptr, side.work_counter = nullptr;
  } else {
    prepare(problem, nullptr, call.stream());
  }
  with_kernels(problem,
               [&]<class Engine, class Bias>() { forward<Engine, Bias>(problem, call.stream()); });
}

void handle_forward(const Call& call) { run_forward(read_problem(call), call); }

void handle_fp8(const Call& call) { run_forward(read_problem(call, /*is_fp8=*/true), call); }

void handle_backward(const Call& call) {
  const Problem problem = read_problem(call);
  const Gradients gradients = read_gradients(call, problem);
  if (const Weight& sums = gradients.d_distance_bias)
    check(cudaMemsetAsync(sums.first.data, 0, problem.entries.groups * sums.group_bytes,
                          call.stream()));
  prepare(problem, &gradients, call.stream());
  with_kernels(problem, [&]<class Engine, class Bias>() {
    backward<Engine, Bias>(problem, gradients, call.stream());
  });
  fold_tables(problem, gradients, call.stream());
}

// Tensor cores are fed 16 bytes at a time.
template <int kCopy>
struct Handlers {
  Registered<aligned<handle_forward>, kCopy> forward;
  Registered<aligned<handle_backward>, kCopy> backward;

  Handlers(const char* forward, const char* backward) : forward(forward), backward(backward) {}
};

const Registered<aligned<handle_fp8>> kFp8("fp8_attention_forward");
const Registered<aligned<handle_fp8>, 1> kFp8Apart("fp8_flash_attention_forward");
const Handlers<0> kPlain("flash_attention_forward", "flash_attention_backward");
const Handlers<1> kJoined("joined_flash_attention_forward", "joined_flash_attention_backward");
const Handlers<2> kDisentangled("flash_disentangled_attention_forward",
                                "flash_disentangled_attention_backward");
const Handlers<3> kJoinedDisentangled("joined_disentangled_attention_forward",
                                      "joined_disentangled_attention_backward");

}  // namespace
}  // namespace jaxops::attention
