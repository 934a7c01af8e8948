// The projections to q, k and v, which leave as three arrays, ready for attention.
//
// Tiles run across the three as if they lay side by side. A tile holds whole heads, and a quad of
// threads a head's whole row.
#include "gemm/epilogues/rotation.cuh"
#include "gemm/epilogues/scaled.cuh"

namespace jaxops::gemm {
namespace {

template <int kHeadDim, class Base>
class ToHeads : public Base {
  using T = typename Base::T;
  using Sums = typename Base::Tiles::Sums;
  using Base::corner_, Base::lane_;
  static constexpr int kDown = Base::Tiles::kDown, kHeads = Base::Tiles::kColumns / kHeadDim;
  static constexpr int kSquaresInHead = kHeadDim / 16;
  static constexpr bool kIsJoined = std::is_same_v<typename Base::Operand, float8>;

 public:
  struct Part {
    CUtensorMap kernel, out;
    Array bias, gamma;
    int start, width;
  };

  struct Arguments : Base::Arguments {
    Part parts[3];
    float eps;

    Arguments(const Problem& problem, const Heads& heads)
        : Base::Arguments(problem), eps(heads.eps) {
      for (int i = 0, start = 0; i < 3; start += parts[i++].width) {
        const auto& [kernel, bias, gamma, out, width] = heads.parts[i];
        parts[i] = {kIsJoined ? CUtensorMap{} : part_of_kernel(kernel, problem.depth, width, width),
                    strips_of(out, problem.rows, width),
                    bias,
                    gamma,
                    start,
                    int(width)};
      }
    }

    // Columns past the end count as v's.
    __device__ const Part& part_at(int column) const {
      return parts[(column >= parts[1].start) + (column >= parts[2].start)];
    }
  };

  __device__ static const CUtensorMap& kernel(const Arguments& args, int corner, int across)
    requires(!kIsJoined)
  {
    return args.part_at(head_start(corner, across)).kernel;
  }

  __device__ static int kernel_column(const Arguments& args, int corner, int across) {
    const int start = kIsJoined ? 0 : args.part_at(head_start(corner, across)).start;
    return corner + across * kPanel - start;
  }

  using Base::Base;

  __device__ __forceinline__ void finish(Sums& sums) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      const Part& part = args().part_at(corner_.x + head * kHeadDim);
      update(sums, head, [&](const Floats<8>& z, int down, int square) {
        return this->scaled(z, down, head * kSquaresInHead + square);
      });
      if (!kIsJoined && part.bias) add_bias(sums, head, part);
      if (part.gamma) normalise(sums, head, part.gamma);
    }
#pragma unroll
    for (int down = 0; down < kDown; ++down) {
      rotate<kHeadDim>(sums[down], args().problem, this->first_row(down), lane_, [&](int head) {
        return corner_.x + head * kHeadDim < args().parts[2].start;
      });
    }
    const auto store = [&](void* from, int column, int row) {
      const Part& part = args().part_at(column);
      tma::store(part.out, column - part.start, row, from);
    };
#pragma unroll
    for (int down = 0; down < kDown; ++down) {
      this->send_by(store, down, [&](int square) {
        return round_all<8, T>(Base::square_of(sums[down], square));
      });
    }
  }

 private:
  __device__ const Arguments& args() const { return static_cast<const Arguments&>(this->args_); }

  // Where the head of a tile's panel starts.
  __device__ static int head_start(int corner, int across) {
    return corner + across * kPanel / kHeadDim * kHeadDim;
  }

  // Replaces each square of a head by `change(its values, down, its number in the head)`.
  template <class Change>
  __device__ __forceinline__ static void update(Sums& sums, int head, Change change) {
#pragma unroll
    for (int square = 0; square < kSquaresInHead; ++square) {
#pragma unroll
      for (int down = 0; down < kDown; ++down) {
        float* values = sums[down] + head * kHeadDim / 2;
        const Floats<8> changed = change(Base::square_of(values, square), down, square);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[8 * square + i] = changed[i];
      }
    }
  }

  // A square that has these values along a head's columns.
  template <class Value>
  __device__ __forceinline__ Floats<8> of_columns(const Value* vector, int square) const {
    const Value* own = vector + lane_ % 4 * 2 + 16 * square;
    const Floats<2> pairs[] = {fetch<2>(own).floats(), fetch<2>(own + 8).floats()};
    return generate<8>([&](int i) { return pairs[i / 4][i % 2]; });
  }

  __device__ __forceinline__ void add_bias(Sums& sums, int head, const Part& part) const {
    const int column = min(corner_.x + head * kHeadDim - part.start, part.width - kHeadDim);
    const T* bias = opaque(part.bias.template as<T>() + column);
    update(sums, head,
           [&](const Floats<8>& z, int, int square) { return z + of_columns(bias, square); });
  }

  __device__ __forceinline__ void normalise(Sums& sums, int head, Array gamma) const {
    const auto with_gamma = [&](const auto* values) {
      Floats<2> scales[kDown];
#pragma unroll
      for (int down = 0; down < kDown; ++down) {
        const Floats<2> squares = sum_of_squares<kHeadDim>(sums[down] + head * kHeadDim / 2);
        scales[down] =
            generate<2>([&](int row) { return rsqrtf(squares[row] / kHeadDim + args().eps); });
      }
      update(sums, head, [&](const Floats<8>& z, int down, int square) {
        return z * Base::of_rows(scales[down]) * of_columns(values, square);
      });
    };
    gamma.dtype == Dtype::kFloat32 ? with_gamma(opaque(gamma.as<float>()))
                                   : with_gamma(opaque(gamma.as<T>()));
  }
};

template <int kHeadDim, template <class, class> class Base>
void launch_heads(const Problem& problem, const Heads& heads, cudaStream_t stream) {
  with_half_type(problem.out.dtype, [&]<class T>() {
    if constexpr (kHeadDim == 256) {
      launch_gemm<ToHeads<kHeadDim, Base<T, Banded<1, 4>>>>(problem, stream, heads);
    } else {
      launch_cheapest<ToHeads<kHeadDim, Base<T, Banded<2, 2>>>,
                      ToHeads<kHeadDim, Base<T, Banded<1, 2>>>>(problem, stream, heads);
    }
  });
}

}  // namespace

void heads(const Problem& problem, const Heads& heads, cudaStream_t stream) {
  const int dim = problem.head_dim;
  require(dim == 64 || dim == 128 || dim == 256, "the head dim must be 64, 128 or 256");
  (dim == 64    ? launch_heads<64, RowScaled>
   : dim == 128 ? launch_heads<128, RowScaled>
                : launch_heads<256, RowScaled>)(problem, heads, stream);
}

void fp8_heads(const Problem& problem, const Heads& heads, cudaStream_t stream) {
  const int dim = problem.head_dim;
  require(dim == 64 || dim == 128, "the head dim must be 64 or 128");
  (dim == 64 ? launch_heads<64, ColumnScaled> : launch_heads<128, ColumnScaled>)(problem, heads,
                                                                                 stream);
}

}  // namespace jaxops::gemm
