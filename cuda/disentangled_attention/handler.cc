#include "disentangled_attention/kernels.h"
#include "ffi/registry.h"

namespace jaxops::disentangled_attention {
namespace {

constexpr int64_t kMaxLength = 1 << 29;
constexpr int64_t kMaxSlots = 1 << 21;

Problem read_problem(const Call& call) {
  const Buffer& c2c = call["c2c"].with_own_dims(2);
  const int64_t queries = c2c.dim(-2), keys = c2c.dim(-1), slots = call["c2p"].dim(-1);
  require(queries <= kMaxLength && keys <= kMaxLength, "Q and K must be at most ", kMaxLength);
  require(slots <= kMaxSlots, "c2p must have at most ", kMaxSlots, " slots");
  const Batch matrices = call.batch(c2c);
  return {matrices, int(queries), int(keys), int(slots),
          call.weight("factor", matrices, 1, Dtype::kFloat32)};
}

// `read(name, size)` gives the array of each term.
template <class Read>
Terms read_terms(const Problem& problem, Read read) {
  const int64_t matrices = problem.matrices.size();
  return {read("c2c", matrices * problem.queries * problem.keys),
          read("c2p", matrices * problem.queries * problem.slots),
          read("p2c", matrices * problem.keys * problem.slots)};
}

void handle_forward(const Call& call) {
  const Problem problem = read_problem(call);
  const Dtype dtype = call["c2c"].dtype();
  const auto read = [&](const char* name, int64_t size) { return call[name].exactly(size, dtype); };
  require(call["slots"].dim(-1) <= 2 * kMaxLength + 1, "slots is too long");
  const int reach = (call["slots"].dim(-1) - 1) / 2;
  const SlotTable table{call["slots"].exactly(2 * reach + 1, Dtype::kInt32).as<int32_t>(), reach};
  forward(problem, read_terms(problem, read), table, read("scores", call["c2c"].size()),
          call.stream());
}

void handle_backward(const Call& call) {
  const Problem problem = read_problem(call);
  const Array d_scores = call["d_scores"].floats(call["c2c"].size());
  // The kernel takes only its sizes from the terms, but they must agree.
  read_terms(problem, [&](const char* name, int64_t size) {
    return call[name].exactly(size, d_scores.dtype);
  });
  const Terms gradients = read_terms(problem, [&](const std::string& name, int64_t size) {
    return call.optional("d_" + name, size, d_scores.dtype);
  });
  const Array starts = call["starts"].exactly(problem.slots + 1, Dtype::kInt32);
  backward(problem, d_scores, starts.as<int32_t>(), gradients, call.stream());
}

const Registered<handle_forward> kForward("disentangled_attention_forward");
const Registered<handle_backward> kBackward("disentangled_attention_backward");

}  // namespace
}  // namespace jaxops::disentangled_attention
