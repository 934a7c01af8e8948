#include <algorithm>

#include "common/device.h"
#include "ffi/staging.h"
#include "max_sim/kernels.h"

namespace jaxops::max_sim {
namespace {

Problem read_problem(const Call& call) {
  const Buffer &queries = call["queries"].with_own_dims(2),
               &documents = call["documents"].with_own_dims(2);
  Problem problem{.entries = call.batch(documents, /*skipped=*/2),
                  .query_count = queries.dim(-3),
                  .query_length = queries.dim(-2),
                  .document_count = documents.dim(-4),
                  .document_length = documents.dim(-2),
                  .width = documents.dim(-1)};
  require(queries.dim(-1) == problem.width, "queries and documents must have the same width");
  require(std::max({problem.query_length, problem.document_length, problem.width}) <= 1 << 30,
          "a text cannot have more than 2^30 tokens or channels");
  const int64_t query_tokens = problem.query_count * problem.query_length,
                tokens = problem.documents_in_all() * problem.document_length;
  problem.documents = documents.floats(tokens * problem.width);
  problem.queries = call.weight("queries", problem.entries, query_tokens * problem.width,
                                problem.documents.dtype);
  if (call.has("query_mask"))
    problem.query_mask = call.weight("query_mask", problem.entries, query_tokens, Dtype::kInt32);
  problem.document_mask = call.optional("document_mask", tokens, Dtype::kInt32).as<int>();
  problem.winners =
      call.optional("winners", problem.pairs() * problem.query_length, Dtype::kInt32).as<int>();
  return problem;
}

void handle_forward(const Call& call) {
  const Problem problem = read_problem(call);
  const int64_t pairs = problem.pairs(), pieces = problem.pieces_in_query();
  float* out = call["out"].exactly(pairs, Dtype::kFloat32).as<float>();
  float* scores =
      pieces > 1 ? call["piece_scores"].exactly(pairs * pieces, Dtype::kFloat32).as<float>() : out;
  auto score = score_pieces;
  if constexpr (JAXOPS_SM90A) {
    if (call.attribute<bool>("use_wgmma") && suits_hopper(problem) && is_on_hopper())
      score = score_pieces_on_hopper;
  }
  score(problem, scores, call.stream());
  if (pieces > 1) add_pieces(problem, scores, out, call.stream());
}

void handle_backward(const Call& call) {
  const Problem problem = read_problem(call);
  require(problem.winners, "the buffer winners is missing");
  const float* d_out = call["d_out"].exactly(problem.pairs(), Dtype::kFloat32).as<float>();
  const int64_t query_size = problem.query_count * problem.query_length * problem.width,
                size = problem.documents_in_all() * problem.document_length * problem.width;
  const Weight d_queries = call.gradient("d_queries", problem.entries, query_size);
  // Every shard of the queries adds to the documents' gradient, as to a weight's.
  const Array d_documents = call.gradient("d_documents", Batch{}, size).first;
  if (d_queries) query_gradient(problem, d_out, d_queries, call.stream());
  if (d_documents) document_gradient(problem, d_out, d_documents, call.stream());
}

const Registered<aligned<handle_forward>> kForward("max_sim_forward");
const Registered<aligned<handle_backward>> kBackward("max_sim_backward");

}  // namespace
}  // namespace jaxops::max_sim
