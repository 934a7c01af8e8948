// What the epilogues share: a warp's strip of the tile, on its way to memory.
//
// Each warp moves its own rows, and so waits for no other. Its arithmetic still slows the other
// warpgroup's matmuls, by about a cycle an instruction.
#pragma once

#include "gemm/mainloop.cuh"

namespace jaxops::gemm {

// An epilogue adds `finish(sums)`. With kParts above 1, each column that it writes comes from one
// in each of that many equal parts of the kernel, and a tile has a panel of each.
template <class T_, class Tiles_, int kParts = 1>
class Epilogue {
 public:
  using T = T_;
  using Operand = T;
  using Tiles = Tiles_;
  static constexpr wgmma::Order kKernelOrder = wgmma::kRowMajor;
  static_assert(kParts == 1 || kParts == Tiles::kAcross);

  struct Arguments {
    CUtensorMap out, preactivation;
    Problem problem;
    int width;  // of `out`

    explicit Arguments(const Problem& problem) : problem(problem), width(problem.width / kParts) {
      out = strips_of(problem.out, problem.rows, width);
      if (problem.preactivation)
        preactivation = strips_of(problem.preactivation, problem.rows, width);
    }
  };

  // Where in the kernel a tile's panel starts.
  __device__ static int kernel_column(const Arguments& args, int corner, int across) {
    return corner / kParts + across * (kParts == 1 ? kPanel : args.width);
  }

  __device__ Epilogue(const Arguments& args, typename Tiles::Shared& shared, int warp, int lane)
      : args_(args), shared_(shared), warp_(warp), lane_(lane) {}

  // Comes before a tile's matmuls, and `finish` after them.
  __device__ void begin(int2 corner) { corner_ = {corner.x / kParts, corner.y}; }

 protected:
  // Of 16 x 16, along a strip. A thread has 8 elements of each, in the order of a `Fragment`.
  static constexpr int kSquares = Tiles::kColumns / 16 / kParts;

  // A value for each of the kernel's columns in the tile, as many of them as the thread needs.
  template <class Value>
  struct ByColumn {
    Raw<Value, 2> pairs[2 * kSquares * kParts];

    __device__ __forceinline__ void fetch_from(const Value* vector, const Epilogue& tile) {
      const Value* own = opaque(vector + tile.lane_ % 4 * 2);
      const int width = tile.args_.width;
#pragma unroll
      for (int i = 0; i < 2 * kSquares * kParts; ++i) {
        const int part = i / (2 * kSquares), column = tile.corner_.x + 8 * (i % (2 * kSquares));
        pairs[i] = fetch<2>(own + (part * width + min(column, width - 8)));
      }
    }

    __device__ __forceinline__ Floats<8> operator()(int square) const {
      return generate<8>([&](int i) { return pairs[2 * square + i / 4].floats()[i % 2]; });
    }
  };

  // The problem's `x_scales` for the thread's rows.
  struct RowScales {
    Floats<2> pairs[Tiles::kDown];

    __device__ __forceinline__ void fetch_for(const Epilogue& tile) {
      const Problem& problem = tile.args_.problem;
#pragma unroll
      for (int i = 0; i < 2 * Tiles::kDown; ++i) {
        const int row = tile.first_row(i / 2) + i % 2 * 8 + tile.lane_ / 4;
        pairs[i / 2][i % 2] = problem.x_scales && row < problem.rows ? problem.x_scales[row] : 1;
      }
    }

    __device__ __forceinline__ Floats<8> operator()(int down) const { return of_rows(pairs[down]); }
  };

  // A square that has these values along the thread's two rows.
  __device__ __forceinline__ static Floats<8> of_rows(const Floats<2>& values) {
    return generate<8>([&](int i) { return values[i / 2 % 2]; });
  }

  __device__ __forceinline__ static Floats<8> square_of(const float* sums, int square) {
    return generate<8>([&](int i) { return sums[8 * square + i]; });
  }

  // The warp's first row in panel `down`.
  __device__ int first_row(int down) const {
    return corner_.y + down * kPanel + warp_ % 4 * kWarpRows;
  }

  __device__ uint16_t* panel(int across) const { return shared_.strips[warp_][across][0]; }

  // Calls `copy(panel, column, row)`, as if the strip were the warp's rows of panel `down`.
  template <class Copy>
  __device__ __forceinline__ void for_each_panel(int down, Copy copy) const {
#pragma unroll
    for (int across = 0; across < Tiles::kAcross / kParts; ++across) {
      copy(panel(across), corner_.x + across * kPanel, first_row(down));
    }
  }

  // Starts to store those rows, whose squares are `square(0)`, `square(1)`...
  template <class Square>
  __device__ __forceinline__ void send(const CUtensorMap& to, int down, Square square) {
    send_by([&](void* from, int column, int row) { tma::store(to, column, row, from); }, down,
            square);
  }

  // The same, where `store(panel, column, row)` starts each panel's copy.
  template <class Store, class Square>
  __device__ __forceinline__ void send_by(Store store, int down, Square square) {
    tma::await_warp_stores();
#pragma unroll
    for (int i = 0; i < kSquares; ++i) store_fragment(panel(i / 4), i % 4, square(i).bits, lane_);
    tma::publish_warp();
    if (lane_ > 0) return;
    for_each_panel(down, store);
    tma::commit_stores();
  }

  const Arguments& args_;
  typename Tiles::Shared& shared_;
  const int warp_, lane_;
  int2 corner_;
};

// Launches whichever of these, which differ in their tiles, will be the quickest.
template <class... Epilogues, class... More>
void launch_cheapest(const Problem& problem, cudaStream_t stream, const More&... more) {
  const int64_t costs[] = {Epilogues::Tiles::cost(problem, clusters())...};
  using Launch = void (*)(const Problem&, cudaStream_t, const More&...);
  constexpr Launch launches[] = {launch_gemm<Epilogues, More...>...};
  launches[std::ranges::min_element(costs) - costs](problem, stream, more...);
}

}  // namespace jaxops::gemm
