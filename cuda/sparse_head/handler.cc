#include "ffi/staging.h"
#include "sparse_head/kernels.h"

namespace jaxops::sparse_head {
namespace {

void handle_forward(const Call& call) {
  require(JAXOPS_SM90A, "this build has no kernels for Hopper");
  const Buffer &vectors = call["vectors"].with_own_dims(2), &table = call["table"].with_own_dims(2);
  const Batch rows = call.batch(vectors);
  require(rows.groups == 1, "the kernel takes one set of weights, but got ", rows.groups);
  Problem problem{.rows = rows.size(),
                  .length = vectors.dim(-2),
                  .width = vectors.dim(-1),
                  .words = table.dim(-2),
                  .texts_in_row = call["out"].with_own_dims(2).dim(-2)};
  require(problem.width % 8 == 0, "vectors must have a width that is a multiple of 8");
  const int64_t tokens = problem.rows * problem.length,
                size = problem.rows * problem.texts_in_row * problem.words;
  problem.vectors = vectors.floats(tokens * problem.width);
  require(problem.vectors.dtype != Dtype::kFloat32, "vectors has the wrong dtype");
  problem.table = table.exactly(problem.words * problem.width, problem.vectors.dtype);
  if (call.has("bias")) problem.bias = call["bias"].floats(problem.words);
  problem.text_indices = call["text_indices"].exactly(tokens, Dtype::kInt32).as<int>();
  problem.out = call["out"].exactly(size, Dtype::kFloat32).as<float>();
  if constexpr (JAXOPS_SM90A) forward(problem, call.stream());
}

const Registered<aligned<handle_forward>> kForward("sparse_head_forward");

}  // namespace
}  // namespace jaxops::sparse_head
