// A GEMM that adds the residual and normalises its rows, which never leave the registers.
//
// A cluster's tiles lie side by side, share x, and make up 128 whole rows. Each warpgroup has 64 of
// them, and each warp trades its rows' statistics with its twin in the other block. After a tile's
// operands, the ring brings a stage of `skip` for each warpgroup, through which the results leave.
//
// The widest rows do not fit as floats. A block then has two tiles of them, one after the other,
// and rounds the first to 16 bits, as a GEMM of its own would, until the statistics are known.
#include "gemm/row_sums.cuh"

namespace jaxops::gemm {
namespace {

constexpr int kRows = kConsumers * kPanel;

struct Arguments {
  Operands operands;
  CUtensorMap skip, sum, out;
  Problem problem;
  Ending ending;
  unsigned jobs;
  Array inner_gamma;
};

// Lets a warp swap up to 16 bytes for each row with its twin, which is never two turns ahead.
struct Trade {
  struct {
    float4 of_rows[kWarpSize / 4][2];
    Barrier arrived;
  } boxes[2];

  __device__ void init() {
    for (auto& box : boxes) box.arrived.init(1);
  }

  template <class Value>
  __device__ __forceinline__ Vector<Value, 2> swap(const Vector<Value, 2>& own, unsigned turn,
                                                   int lane) {
    auto& box = boxes[turn % 2];
    float4* of_quad = box.of_rows[lane / 4];
    float4 sent{};
    reinterpret_cast<Value&>(sent) = lane % 2 ? own[1] : own[0];
    if (lane == 0) box.arrived.arrive_expecting(sizeof box.of_rows);
    __syncwarp();
    if (lane % 4 < 2) box.arrived.send(rank_in_cluster() ^ 1, of_quad + lane % 2, sent);
    box.arrived.wait_for_cluster(turn / 2 % 2);
    return {reinterpret_cast<Value&>(of_quad[0]), reinterpret_cast<Value&>(of_quad[1])};
  }
};

// With kIsSandwich there is an RMSNorm on either side of the residual sum, and no LayerNorm.
template <class T_, class Operand_, int kWidth, bool kIsSandwich_ = false>
struct WholeRows {
  using T = T_;
  using Operand = Operand_;
  static constexpr int kTiles = kWidth > 768 ? 2 : 1;  // of a block, in each job
  static constexpr int kColumns = kWidth / kCluster / kTiles, kAcross = kColumns / kPanel;
  static constexpr bool kIsFp8 = std::is_same_v<Operand, float8>, kIsSandwich = kIsSandwich_;
  static constexpr wgmma::Order kKernelOrder = kIsFp8 ? wgmma::kColumnMajor : wgmma::kRowMajor;

  using Stages = Ring<kConsumers, kAcross, kSharedPanels - 1>;
  using Strip = Row[kAcross][kWarpRows];
  using ByColumn = Floats<2>[kTiles * kColumns / 2];

  struct Shared {
    Stages ring;
    ByColumn scales, bias, gamma, beta;
    Trade trades[kConsumerWarps];
  };

  __device__ static int first_column(int tile = 0) {
    return (rank_in_cluster() * kTiles + tile) * kColumns;
  }

  // A warpgroup's four strips take the place of a stage's kernel.
  __device__ static Strip* strips_in(typename Stages::Stage& stage) {
    return reinterpret_cast<Strip*>(stage.kernel);
  }
};

template <class Tiles>
__device__ __forceinline__ void produce(const Arguments& args, typename Tiles::Stages& ring) {
  const int own = rank_in_cluster();
  typename Tiles::Stages::Cursor at;
  const auto load_operands = [&](int top, int left) {
    for (int step = 0; step < args.operands.steps; ++step, at.advance()) {
      auto& stage = ring.claim(at);
      Barrier& filled = ring.filled[at.stage];
      const int depth = step * kPanel;
      tma::multicast<kCluster>(stage.x[own], args.operands.x, depth, top + own * kPanel, filled);
#pragma unroll
      for (int across = 0; across < Tiles::kAcross; ++across) {
        const int column = left + across * kPanel;
        const int2 from = Tiles::kIsFp8 ? int2{depth, column} : int2{column, depth};
        tma::load(stage.kernel[across], args.operands.kernel, from.x, from.y, filled);
      }
    }
  };
  const auto load_skip = [&](int top, int left) {
    for (int group = 0; group < kConsumers; ++group, at.advance()) {
      auto* strips = Tiles::strips_in(ring.claim(at, 4 * sizeof(typename Tiles::Strip)));
#pragma unroll 1
      for (int warp = 0; warp < 4; ++warp) {
#pragma unroll
        for (int across = 0; across < Tiles::kAcross; ++across) {
          tma::load(strips[warp][across], args.skip, left + across * kPanel,
                    top + group * kPanel + warp * kWarpRows, ring.filled[at.stage]);
        }
      }
    }
  };
  for (unsigned job = first_job(); job < args.jobs; job += job_stride()) {
    load_operands(job * kRows, Tiles::first_column(0));
    if constexpr (Tiles::kTiles == 2) {
      load_skip(job * kRows, Tiles::first_column(0));
      load_operands(job * kRows, Tiles::first_column(1));
      load_skip(job * kRows, Tiles::first_column(1));
    }
    load_skip(job * kRows, Tiles::first_column(0));
  }
  ring.drain(at);
}

template <class Tiles>
class Consumer : RowSums<Tiles::kColumns> {
  using Sums = RowSums<Tiles::kColumns>;
  using T = typename Tiles::T;
  using Cursor = typename Tiles::Stages::Cursor;
  using Sums::kPanelsInMatmul, Sums::kSquares, Sums::lane_, Sums::sums_, Sums::warp_;
  using Sums::of_rows, Sums::row_of, Sums::shift_rows, Sums::square_at, Sums::update;
  static constexpr int kColumns = Tiles::kColumns;

 public:
  __device__ Consumer(const Arguments& args, typename Tiles::Shared& shared)
      : args_(args), shared_(shared) {}

  __device__ __forceinline__ void run() {
    stage_vectors();
    for (unsigned job = first_job(); job < args_.jobs; job += job_stride()) {
      first_row_ = job * kRows + warp_ * kWarpRows;
      if constexpr (Tiles::kTiles == 1) {
        take_one_tile();
      } else {
        take_two_tiles();
      }
    }
  }

 private:
  __device__ __forceinline__ void take_one_tile() {
    multiply();
    const Cursor own = receive_skip();
    if constexpr (Tiles::kIsSandwich) {
      send_sandwich();
    } else {
      add_skip();
      if constexpr (!Tiles::kIsFp8) send_sum();
      send_normalised(normalisation_of(shift_rows()));
      if constexpr (Tiles::kIsFp8) send_rounded();
    }
    release(own);
  }

  // The left tile's `skip` comes twice: for the statistics, and again for the result.
  __device__ __forceinline__ void take_two_tiles() {
    multiply();
    Raw<T, 8> left[kSquares];
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      left[square] = round_all<8, T>(square_at(square));
    }
    Cursor of_left = receive_skip();
    add_skip();
    send_sum();
    const Vector<Moments, 2> earlier = shift_rows();
    release(of_left);

    tile_ = 1;
    multiply();
    const Cursor of_right = receive_skip();
    add_skip();
    send_sum();
    Vector<Moments, 2> own = shift_rows();
#pragma unroll
    for (int row = 0; row < 2; ++row) own[row] = own[row].joined(earlier[row]);
    const Normalisation normalisation = normalisation_of(own);
    send_normalised(normalisation);

    tile_ = 0;
    of_left = receive_skip();
    update([&](int square, const Floats<8>&) {
      return with_skip(square, left[square].floats()) + of_rows({-own[0].first, -own[1].first});
    });
    release(of_right);
    send_normalised(normalisation);
    release(of_left);
  }

  __device__ __forceinline__ void stage_vectors() {
    const Problem& problem = args_.problem;
    for (int pair = threadIdx.x; pair < Tiles::kTiles * kColumns / 2; pair += kProducerThread) {
      const int column = Tiles::first_column() + 2 * pair;
      const auto pair_of = [&](Array vector) { return fetch<2>(vector, column).floats(); };
      if (Tiles::kIsFp8) shared_.scales[pair] = fetch<2>(problem.kernel_scales + column).floats();
      if (Tiles::kIsSandwich) shared_.scales[pair] = pair_of(args_.inner_gamma);
      shared_.bias[pair] = problem.bias ? pair_of(problem.bias) : Floats<2>{};
      shared_.gamma[pair] = pair_of(args_.ending.norm.gamma.first);
      if (!Tiles::kIsSandwich) shared_.beta[pair] = pair_of(args_.ending.norm.beta.first);
    }
    sync_named<kProducerThread>(1);
  }

  __device__ __forceinline__ void multiply() {
    // Or the compiler would keep the last tile's results for the first matmul, and spill.
    update([](int, const Floats<8>&) { return Floats<8>{}; });
    constexpr wgmma::Order kOrder = Tiles::kKernelOrder;
    const auto matmuls = [&](auto left, auto right, bool adds) {
#pragma unroll
      for (int i = 0; i < Tiles::kAcross / kPanelsInMatmul; ++i) {
        wgmma::multiply<typename Tiles::Operand, kOrder>(sums_[i], left(warp_ / 4),
                                                         right(i * kPanelsInMatmul), adds);
      }
    };
    shared_.ring.template multiply<kOrder>(at_, args_.operands.steps, lane_, matmuls);
    wgmma::wait<0>();
    shared_.ring.release(at_, lane_);
    at_.advance();
#pragma unroll
    for (auto& of_matmul : sums_) wgmma::pin(of_matmul);
  }

  // The other warpgroup's stage is released at once, but not before its turn has come.
  __device__ __forceinline__ Cursor receive_skip() {
    Cursor own;
#pragma unroll
    for (int group = 0; group < kConsumers; ++group, at_.advance()) {
      shared_.ring.receive(at_);
      if (group == warp_ / 4) own = at_;
      if (group != warp_ / 4) shared_.ring.release(at_, lane_);
    }
    strip_ = Tiles::strips_in(shared_.ring.stages[own.stage]) + warp_ % 4;
    return own;
  }

  __device__ __forceinline__ void release(Cursor own) {
    tma::await_warp_stores();
    shared_.ring.release(own, lane_);
  }

  __device__ __forceinline__ Floats<8> with_skip(int square, Floats<8> z) const {
    const Raw<T, 8> skip{load_fragment(panel(square / 4), square % 4, lane_)};
    if constexpr (Tiles::kIsFp8) z = z * of_columns(shared_.scales, square);
    return z + of_columns(shared_.bias, square) + skip.floats();
  }

  __device__ __forceinline__ void add_skip() {
    update([&](int square, const Floats<8>& z) { return with_skip(square, z); });
  }

  __device__ __forceinline__ void send_sum() {
    if (args_.ending.sum) send(args_.sum, [](int, const Floats<8>& z) { return z; });
  }

  // For rows that have been shifted.
  struct Normalisation {
    Floats<2> scale, shift;
  };

  __device__ __forceinline__ Normalisation normalisation_of(const Vector<Moments, 2>& own) {
    const Vector<Moments, 2> twin = trade(own);
    Normalisation by;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Moments whole = own[row].joined(twin[row]);
      by.scale[row] = rsqrtf(whole.variance + args_.ending.norm.eps);
      by.shift[row] = -whole.offset * by.scale[row];
    }
    return by;
  }

  __device__ __forceinline__ void send_normalised(const Normalisation& by) {
    send(args_.out, [&](int square, const Floats<8>& z) {
      return (z * of_rows(by.scale) + of_rows(by.shift)) * of_columns(shared_.gamma, square) +
             of_columns(shared_.beta, square);
    });
  }

  // Each square of the sum takes the place of the same square of `skip`.
  __device__ __forceinline__ void send_sandwich() {
    const Floats<2> inner = inverse_rms();
    send(args_.sum, [&](int square, const Floats<8>& z) {
      const Raw<T, 8> skip{load_fragment(panel(square / 4), square % 4, lane_)};
      return z * of_rows(inner) * of_columns(shared_.scales, square) + skip.floats();
    });
    const Floats<2> outer = inverse_rms();
    send(args_.out, [&](int square, const Floats<8>& z) {
      return z * of_rows(outer) * of_columns(shared_.gamma, square);
    });
  }

  __device__ __forceinline__ Floats<2> inverse_rms() {
    Floats<2> own{};
#pragma unroll
    for (auto& of_matmul : sums_) own = own + sum_of_squares<kPanelsInMatmul * kPanel>(of_matmul);
    const Floats<2> means = (own + trade(own)) * (1.f / (kCluster * kColumns));
    return generate<2>([&](int row) { return rsqrtf(means[row] + args_.ending.norm.eps); });
  }

  // An `update` whose results start on their way to memory, panel by panel.
  template <class Change>
  __device__ __forceinline__ void send(const CUtensorMap& to, Change change) {
    tma::await_warp_stores();
    update([&](int square, const Floats<8>& values) {
      const Floats<8> changed = change(square, values);
      const int across = square / 4, column = Tiles::first_column(tile_) + across * kPanel;
      store_fragment(panel(across), square % 4, round_all<8, T>(changed).bits, lane_);
      if (square % 4 == 3) {
        tma::publish_warp();
        if (lane_ == 0) tma::store(to, column, first_row_, panel(across));
      }
      return changed;
    });
    tma::commit_stores();
  }

  // Half a row of bytes may not be whole panels, so each goes in a copy of its own.
  __device__ __forceinline__ void send_rounded() {
    const Floats<2> factors = scale_rows();
    constexpr int kPitch = kColumns / 2 + 8;  // in pairs of bytes, across the banks
    uint16_t* pairs = panel(0);
    tma::await_warp_stores();
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Floats<8> y = square_at(square) * of_rows(factors);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        pairs[(lane_ / 4 + 8 * row_of(i)) * kPitch + 8 * square + i / 4 * 4 + lane_ % 4] =
            pack_float8(y[i], y[i + 1]);
      }
    }
    tma::publish_warp();
    if (const int64_t row = first_row_ + lane_; lane_ < kWarpRows && row < args_.problem.rows) {
      const Array to =
          args_.ending.rounded.values + (row * kCluster * kColumns + Tiles::first_column());
      tma::store_bytes(to.data, pairs + lane_ * kPitch, kColumns);
    }
    tma::commit_stores();
  }

  // Writes the rows' scales, and returns their inverses.
  __device__ __forceinline__ Floats<2> scale_rows() {
    Vector<RowScale, 2> scales;
#pragma unroll
    for (int i = 0; i < 8 * kSquares; ++i) scales[row_of(i)].cover(square_at(i / 8)[i % 8]);
#pragma unroll
    for (RowScale& of_row : scales.items) {
      of_row.cover(__shfl_xor_sync(kWholeWarp, of_row.largest, 1));
      of_row.cover(__shfl_xor_sync(kWholeWarp, of_row.largest, 2));
    }
    const Vector<RowScale, 2> twin = trade(scales);
    scales[0].cover(twin[0].largest), scales[1].cover(twin[1].largest);
    // Each block writes one of a quad's two.
    const int row = first_row_ + lane_ / 4 + 8 * rank_in_cluster();
    if (lane_ % 4 == 0 && row < args_.problem.rows) {
      args_.ending.rounded.scales[row] = rank_in_cluster() ? scales[1].scale() : scales[0].scale();
    }
    return {scales[0].inverse(), scales[1].inverse()};
  }

  template <class Value>
  __device__ __forceinline__ Vector<Value, 2> trade(const Vector<Value, 2>& own) {
    return shared_.trades[warp_].swap(own, trades_++, lane_);
  }

  __device__ uint16_t* panel(int across) const { return (*strip_)[across][0]; }

  __device__ __forceinline__ Floats<8> of_columns(const Floats<2>* values, int square) const {
    return Sums::of_columns(values, tile_ * kSquares + square);
  }

  const Arguments& args_;
  typename Tiles::Shared& shared_;
  Cursor at_;
  unsigned trades_ = 0;
  int first_row_, tile_ = 0;
  typename Tiles::Strip* strip_;
};

template <class Tiles>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kCluster) void multiply_and_normalise(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<typename Tiles::Shared*>(bytes);
  const auto init = [&] {
    shared.ring.init(kConsumerWarps);
    if (threadIdx.x < kConsumerWarps) shared.trades[threadIdx.x].init();
  };
  take_roles(
      args.operands, init, [&] { produce<Tiles>(args, shared.ring); },
      [&] { Consumer<Tiles>(args, shared).run(); });
}

template <class Tiles>
void launch_rows(const Problem& problem, const Ending& ending, cudaStream_t stream,
                 Array inner_gamma = {}) {
  const auto strips = [&](Array array) { return strips_of(array, problem.rows, problem.width); };
  const Arguments args{.operands = {problem, Tiles::kKernelOrder, kPanel, kPanel},
                       .skip = strips(ending.skip),
                       .sum = ending.sum ? strips(ending.sum) : CUtensorMap{},
                       .out = strips(problem.out),
                       .problem = problem,
                       .ending = ending,
                       .jobs = unsigned(ceil_div(problem.rows, kRows)),
                       .inner_gamma = inner_gamma};
  launch(multiply_and_normalise<Tiles>, grid_for<typename Tiles::Shared>(args.jobs), stream, args);
}

template <class T, class Operand>
void launch_width(const Problem& problem, const Ending& ending, cudaStream_t stream) {
  if (problem.width == 384) return launch_rows<WholeRows<T, Operand, 384>>(problem, ending, stream);
  if constexpr (std::is_same_v<T, Operand>) {
    if (problem.width == 1024) return launch_rows<WholeRows<T, T, 1024>>(problem, ending, stream);
  }
  require(problem.width == 768, "the width must be 384, 768 or in 16 bits 1024, but is ",
          problem.width);
  launch_rows<WholeRows<T, Operand, 768>>(problem, ending, stream);
}

}  // namespace

void skip_layer_norm(const Problem& problem, const Ending& ending, cudaStream_t stream) {
  with_half_type(problem.out.dtype, [&]<class T>() {
    problem.x.dtype == Dtype::kFloat8 ? launch_width<T, float8>(problem, ending, stream)
                                      : launch_width<T, T>(problem, ending, stream);
  });
}

void sandwich_norm(const Problem& problem, const Ending& ending, Array inner_gamma,
                   cudaStream_t stream) {
  require(problem.width == 768, "the width must be 768, but is ", problem.width);
  with_half_type(problem.out.dtype, [&]<class T>() {
    launch_rows<WholeRows<T, T, 768, true>>(problem, ending, stream, inner_gamma);
  });
}

}  // namespace jaxops::gemm
