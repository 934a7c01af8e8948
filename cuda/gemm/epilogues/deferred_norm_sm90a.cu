// A projection, its residual sum, and as much of that sum's RMSNorm as needs no whole row.
#include "gemm/epilogues/reading.cuh"

namespace jaxops::gemm {
namespace {

class Deferring : public Reading<Epilogue<bfloat16, Banded<2, 2>>> {
  static_assert(Tiles::kColumns == DeferredNorm::kColumnsInPart);

 public:
  struct Arguments : Epilogue::Arguments {
    CUtensorMap skip, sum;
    DeferredNorm norm;

    Arguments(const Problem& problem, const DeferredNorm& norm)
        : Epilogue::Arguments(problem),
          skip(strips_of(norm.skip, problem.rows, width)),
          sum(strips_of(norm.sum, problem.rows, width)),
          norm(norm) {}
  };

  using Reading::Reading;

  __device__ __forceinline__ void begin(int2 corner) {
    Reading::begin(corner);
    start_reading(args().skip);
    gamma_.fetch_from(args().norm.gamma.as<T>(), *this);
  }

  __device__ __forceinline__ void finish(Tiles::Sums& sums) {
    const Strip upper = receive(0);
    request(args().skip, 1);
    add(upper, sums[0], 0);
    const Strip lower = receive(1);
    send_sum(sums[0], 0);
    add(lower, sums[1], 1);
    send_weighted(sums[0], 0);
    send_sum(sums[1], 1);
    send_weighted(sums[1], 1);
  }

 private:
  __device__ const Arguments& args() const { return static_cast<const Arguments&>(args_); }

  // Also writes the rows' sums of squares. Columns past the end are zeros.
  __device__ __forceinline__ void add(const Strip& skip, float* sums, int down) const {
#pragma unroll
    for (int i = 0; i < 8 * kSquares; ++i) sums[i] += skip[i / 8].floats()[i % 8];
    const Floats<2> squares = sum_of_squares<Tiles::kColumns>(sums);
    const int64_t row = first_row(down) + lane_ / 4 + lane_ % 2 * 8;
    if (lane_ % 4 < 2 && row < args_.problem.rows) {
      const int parts = ceil_div(args_.width, Tiles::kColumns), part = corner_.x / Tiles::kColumns;
      args().norm.squares[row * parts + part] = lane_ % 2 ? squares[1] : squares[0];
    }
  }

  __device__ __forceinline__ void send_sum(const float* sums, int down) {
    send(args().sum, down, [&](int i) { return round_all<8, T>(square_of(sums, i)); });
  }

  __device__ __forceinline__ void send_weighted(const float* sums, int down) {
    send(args_.out, down, [&](int i) { return round_all<8, T>(square_of(sums, i) * gamma_(i)); });
  }

  ByColumn<T> gamma_;
};

}  // namespace

void deferred_norm(const Problem& problem, const DeferredNorm& norm, cudaStream_t stream) {
  require(problem.x.dtype == Dtype::kBfloat16, "the kernel is not built for this dtype");
  launch_gemm<Deferring>(problem, stream, norm);
}

}  // namespace jaxops::gemm
