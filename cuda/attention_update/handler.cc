#include <algorithm>
#include <climits>

#include "attention_update/kernels.h"
#include "ffi/registry.h"

namespace jaxops::attention_update {
namespace {

// A listed part is the buffer `name[index]`. Stacked parts are the one buffer `name`, with the dims
// [batch..., sp, ...] and in memory [vmap's dims, sp, the other batch dims, ...].
class PartReader {
 public:
  PartReader(const Call& call, const Buffer& output) : call_(call) {
    const int64_t mapped_dims =
        call.attribute<int64_t>("group_dims") + call.attribute<int64_t>("row_dims");
    require(0 <= mapped_dims && mapped_dims <= call.batch_dims(), "row_dims is out of range");
    rows_ = output.product(0, call.batch_dims());
    run_ = output.product(mapped_dims, call.batch_dims());
    require(output.with_own_dims(1).dim(-1) <= INT_MAX / 2, "D is too large");
    width_ = output.dim(-1);
    parts_ = call.has("go") ? call["go"].dim(call.batch_dims()) : 0;
    while (!call.has("go") && call.has(listed("go", parts_))) ++parts_;
    require(1 <= parts_ && parts_ <= kMaxParts, "go must have 1 to ", kMaxParts, " parts");
  }

  Problem problem() const { return {rows_, run_, width_, input("lse", 0), input("go", 1)}; }

  std::vector<Array> gradients(const std::string& of, int own_dims) const {
    const Parts parts = read("d_" + of, own_dims);
    require(call_.has(of) || !call_.has("d_" + of), "d_", of, " is stacked, but ", of, " is not");
    require(!call_.has(of) || call_.has("d_" + of) || !has_any(parts), of, " is stacked, but d_",
            of, " is not");
    return parts.arrays;
  }

 private:
  static std::string listed(const std::string& name, int64_t part) {
    return name + "[" + std::to_string(part) + "]";
  }

  static bool has_any(const Parts& parts) {
    return std::ranges::any_of(parts.arrays, [](Array part) { return bool(part); });
  }

  Parts input(const std::string& name, int own_dims) const {
    const Parts parts = read(name, own_dims);
    for (Array part : parts.arrays) require(bool(part), "a part of ", name, " is missing");
    return parts;
  }

  // Past the batch dims, a part of lse has no dims, and one of go has D.
  Parts read(const std::string& name, int own_dims) const {
    const int64_t width = own_dims ? width_ : 1;
    const bool is_stacked = call_.has(name);
    Parts parts{.run_stride = is_stacked ? parts_ * run_ : run_};
    for (int64_t part = 0; part < parts_; ++part) {
      if (is_stacked) {
        const Buffer& stack = call_[name].with_own_dims(own_dims + 1);
        parts.arrays.push_back(stack.floats(parts_ * rows_ * width) + part * run_ * width);
      } else {
        const std::string own = listed(name, part);
        parts.arrays.push_back(
            call_.has(own) ? call_[own].with_own_dims(own_dims).floats(rows_ * width) : Array{});
      }
    }
    return parts;
  }

  const Call& call_;
  int64_t rows_, run_, parts_;
  int width_;
};

void handle_forward(const Call& call) {
  const Problem problem = PartReader(call, call["output"]).problem();
  forward(problem, call["output"].floats(problem.rows * problem.width),
          call.optional("lse_m", problem.rows, Dtype::kFloat32).as<float>(), call.stream());
}

void handle_backward(const Call& call) {
  const PartReader reader(call, call["d_output"]);
  const Problem problem = reader.problem();
  backward(problem, call["d_output"].floats(problem.rows * problem.width),
           call.optional("d_lse_m", problem.rows, Dtype::kFloat32).as<float>(),
           reader.gradients("lse", 0), reader.gradients("go", 1), call.stream());
}

const Registered<handle_forward> kForward("attention_update_forward");
const Registered<handle_backward> kBackward("attention_update_backward");

}  // namespace
}  // namespace jaxops::attention_update
