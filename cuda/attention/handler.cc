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

// Batch and head come first among a buffer's dims, so q has the dims [..., B, H, Q, D].
int length_of(const Buffer& tokens) {
  require(tokens.dim(-2) <= kMaxLength, tokens.name(), " is longer than ", kMaxLength);
  return tokens.dim(-2);
}

int64_t size_of(const Problem& problem, int length) {
  return problem.entries.size() * length * problem.heads * problem.head_dim;
}

int64_t table_size(const Problem& problem) {
  return int64_t{problem.slots} * problem.heads * problem.head_dim;
}

struct SideNames {
  std::string tokens, table, offset, mask;
};

const SideNames kNames[] = {{"q", "pos_k", "q_offset", "query_mask"},
                            {"k", "pos_q", "k_offset", "key_mask"}};

Side read_side(const Call& call, const Problem& problem, SideIndex index, Dtype dtype) {
  const SideNames& names = kNames[index];
  const Batch& entries = problem.entries;
  const int length = length_of(call[names.tokens]), tiles = ceil_div(length, kTile);
  const int64_t before = index == kKeys ? entries.size() * problem.sides[kQueries].tiles : 0;
  const int64_t count = entries.size() * tiles;
  const int64_t expanded = entries.groups * problem.heads * problem.blocks * problem.block_size();
  const Weight table = call.has(names.table)
                           ? call.weight(names.table, entries, table_size(problem), dtype)
                           : Weight{};
  return {
      .tokens = call[names.tokens].exactly(size_of(problem, length), dtype),
      .length = length,
      .tiles = tiles,
      .table = table,
      .offset =
          call.has(names.offset) ? call.weight(names.offset, entries, 1, Dtype::kInt32) : Weight{},
      .mask = call.optional(names.mask, entries.size() * length, Dtype::kInt32).as<int32_t>(),
      .expanded_table =
          scratch<uint16_t>(call, "expanded_tables", dtype, index * expanded, expanded),
      .text_ids = scratch<int32_t>(call, "text_ids", Dtype::kInt32, before * kTile, count * kTile),
      .summaries = scratch<TileSummary>(call, "tile_summaries", Dtype::kInt32, before, count),
      .statistics = scratch<TokenStatistics>(call, "token_statistics", Dtype::kFloat32,
                                             before * problem.heads, count * problem.heads),
      .work_counter = scratch<int32_t>(call, "work_counters", Dtype::kInt32, index, 1)};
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

Problem read_problem(const Call& call) {
  const Buffer& q = call["q"];
  require(q.dim(-1) == 32 || q.dim(-1) == 64 || q.dim(-1) == 128,
          "the head dim must be 32, 64 or 128");
  require(q.dim(-3) <= 1 << 16, "q has too many heads");
  require(call["slot_table"].dim(-1) <= 2 * kMaxReach + 1, "slot_table is too long");
  const int tables = call.has("pos_q") + call.has("pos_k");
  const float rate = call.attribute<float>("dropout_rate");
  require(0 <= rate && rate < 1, "dropout_rate must be at least 0 and below 1");

  Problem problem{};
  problem.entries = call.batch(q, /*skipped=*/1);
  problem.heads = q.dim(-3);
  problem.head_dim = q.dim(-1);
  problem.reach = (call["slot_table"].dim(-1) - 1) / 2;
  problem.slot_table = call["slot_table"].array(2 * problem.reach + 1, Dtype::kInt32).as<int32_t>();
  problem.slots = tables ? call[call.has("pos_q") ? "pos_q" : "pos_k"].dim(-2) : 1;
  problem.blocks = call["expanded_tables"].dim(-3);
  for (SideIndex side : {kQueries, kKeys})
    problem.sides[side] = read_side(call, problem, side, q.dtype());
  require(problem.blocks >= problem.needed_blocks(), "expanded_tables has too few blocks");
  problem.values = call["v"].exactly(size_of(problem, problem.sides[kKeys].length), q.dtype());
  problem.scale = call.attribute<float>("scale", 1 / std::sqrt(problem.head_dim * (1. + tables)));
  require(std::isfinite(problem.scale) && problem.scale > 0, "scale must be finite and above 0");
  problem.seeds = call.optional("seeds", problem.entries.size() * problem.heads * 4, Dtype::kUint32)
                      .as<uint32_t>();
  require(problem.seeds || rate == 0, "the buffer seeds is missing");
  problem.dropout_threshold = std::ldexp(double{rate}, 32);
  problem.dropout_boost = 1 / (1 - double{rate});
  problem.out = read_output(call, problem, "out");
  problem.lse = call["lse"].exactly(lse_size(problem), Dtype::kFloat32).as<float>();
  problem.use_wgmma = call.attribute<bool>("use_wgmma") && JAXOPS_SM90A && is_on_hopper();
  return problem;
}

Gradients read_gradients(const Call& call, const Problem& problem) {
  const Dtype dtype = problem.values.dtype;
  const auto gradient = [&](const std::string& name, SideIndex side) {
    return call.optional(name, size_of(problem, problem.sides[side].length), dtype);
  };
  Gradients gradients{.d_out = read_output(call, problem, "d_out")};
  const bool is_rounded = gradients.d_out.dtype == dtype;
  gradients.rounded_d_out = is_rounded ? gradients.d_out : gradient("rounded_d_out", kQueries);
  require(bool(gradients.rounded_d_out), "the buffer rounded_d_out is missing");
  gradients.d_lse = call.optional("d_lse", lse_size(problem), Dtype::kFloat32).as<float>();
  gradients.d_values = gradient("d_v", kKeys);
  gradients.copies = problem.has_tables() ? call["sums_by_distance"].dim(-4) : 1;
  const int64_t sums = problem.entries.groups * problem.heads * gradients.copies *
                       (problem.blocks + 1) * problem.block_size();
  for (SideIndex side : {kQueries, kKeys}) {
    SideGradients& to = gradients.sides[side];
    to.d_tokens = gradient("d_" + kNames[side].tokens, side);
    if (!problem.sides[side].table) continue;
    to.d_table = call.gradient("d_" + kNames[side].table, problem.entries, table_size(problem));
    if (to.d_table)
      to.sums = scratch<float>(call, "sums_by_distance", Dtype::kFloat32, side * sums, sums);
    gradients.starts = call["starts"].array(problem.slots + 1, Dtype::kInt32).as<int32_t>();
  }
  return gradients;
}

void handle_forward(const Call& call) {
  const Problem problem = read_problem(call);
  if (!is_tiny(problem)) prepare(problem, nullptr, call.stream());
  (problem.use_wgmma ? forward<Wgmma> : forward<Ampere>)(problem, call.stream());
}

void handle_backward(const Call& call) {
  const Problem problem = read_problem(call);
  const Gradients gradients = read_gradients(call, problem);
  prepare(problem, &gradients, call.stream());
  (problem.use_wgmma ? backward<Wgmma> : backward<Ampere>)(problem, gradients, call.stream());
  fold_tables(problem, gradients, call.stream());
}

// Tensor cores are fed 16 bytes at a time.
const Registered<aligned<handle_forward>> kForward("flash_disentangled_attention_forward");
const Registered<aligned<handle_backward>> kBackward("flash_disentangled_attention_backward");

}  // namespace
}  // namespace jaxops::attention
