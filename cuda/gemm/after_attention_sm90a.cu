// All that lies between two post-norm layers' attentions: four GEMMs, a GELU and two LayerNorms.
//
// A warpgroup keeps the sums of 64 whole rows in its registers, and the rows that it multiplies in
// shared memory: the attention's results, and then each norm's. It makes the wide activations in
// parts of 64 columns, and multiplies each by `down` straight from its registers. So the ring
// brings little but weights, which a cluster's blocks share.
//
// That takes all 255 registers of a thread, which leaves none for a warpgroup that only loads.
#include "common/gelu.cuh"
#include "gemm/after_attention.h"
#include "gemm/row_sums.cuh"

namespace jaxops::gemm {
namespace {

constexpr int kTurns = 14, kPrefetch = 3, kEarly = 0, kWide = 0, kGelu = 1;  // KNOBS

constexpr int kWidth = AfterAttention::kWidth, kAcross = kWidth / kPanel;
// Stages come in pairs. A pair holds 64 of a matrix's rows or columns, and a stage half of each.
constexpr int kHalves = 2, kInStage = kAcross / kHalves;
constexpr int kPairsAhead = 2;
using Stages = Ring<0, kInStage, kInStage*(kPairsAhead* kHalves + 1)>;

struct Arguments {
  CUtensorMap x, skip, attention, up, down, next, out, next_out;
  AfterAttention problem;
  int steps, parts, next_parts;  // the panels of the attention's depth, and of the two widths
  int groups;                    // how many of a block's warpgroups have rows
};

struct Shared {
  struct Vectors {
    Floats<2> bias[kWidth / 2], gamma[kWidth / 2], beta[kWidth / 2];
  };

  Panel rows[kConsumers][kAcross];
  Stages ring;
  Vectors attention, down;
  alignas(16) char biases[2 * kPairsAhead][kPanel * sizeof(float)];

  // A part's bias arrives with its first stage, in its own dtype. Those of `next` count on.
  __device__ void* bias_of(unsigned part) { return biases[part % (2 * kPairsAhead)]; }
};

__device__ inline int first_row(const Arguments& args, int group) {
  return (blockIdx.x * args.groups + group) * kPanel;
}

// Fills the ring, a stage at a call. The last warpgroup does so between its matmuls: three warps
// fetch a panel each, and the fourth tells the barrier. Past its own matrix, each function goes on
// to what follows.
class Loader {
 public:
  __device__ Loader(const Arguments& args, Shared& shared, int warp)
      : args_(args), shared_(shared), panel_(warp - 4 * (args.groups - 1)) {}

  // A step's first stage also brings its panels of x.
  __device__ __forceinline__ void attention(int step, int half) {
    if (step >= args_.steps) return skip(step - args_.steps, half);
    const int groups = half == 0 ? args_.groups : 0;
    weights(args_.attention, {own_panel(half), step}, groups * sizeof(Panel), [&](Barrier& filled) {
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        tma::load(shared_.rows[group][step], args_.x, step * kPanel, first_row(args_, group),
                  filled);
      }
    });
  }

  __device__ __forceinline__ void up(int part, int half) {
    if (part == args_.parts) return next(0, half);
    widening(args_.up, args_.problem.up.bias, part, half, shared_.bias_of(part));
  }

  __device__ __forceinline__ void down(int part, int half) {
    if (part == args_.parts) return next(1, half);
    weights(args_.down, {own_panel(half), part}, 0, [](Barrier&) {});
  }

  __device__ __forceinline__ void next(int part, int half) {
    if (part >= args_.next_parts) return;
    widening(args_.next, args_.problem.next.bias, part, half, shared_.bias_of(args_.parts + part));
  }

  __device__ __forceinline__ void drain() {
    if (panel_ == 0) shared_.ring.drain(at_);
  }

 private:
  __device__ int own_panel(int half) const { return half * kInStage + panel_; }

  // A warpgroup without rows gets an empty pair.
  __device__ __forceinline__ void skip(int group, int half) {
    const bool has_rows = group < args_.groups;
    fill(
        [&](Panel& to, Barrier& filled) {
          if (!has_rows) return;
          tma::load(to, args_.skip, own_panel(half) * kPanel, first_row(args_, group), filled);
        },
        [&](Barrier& filled) { filled.arrive_expecting(has_rows * sizeof(Stages::Stage)); });
  }

  __device__ __forceinline__ void widening(const CUtensorMap& kernel, Array bias, int part,
                                           int half, void* bias_to) {
    const int bytes = half == 0 ? bytes_of(kPanel, bias.dtype) : 0;
    weights(kernel, {part, own_panel(half)}, bytes, [&](Barrier& filled) {
      if (half == 0) tma::load_bytes(bias_to, bias.as<char>() + part * bytes, bytes, filled);
    });
  }

  // `corner` counts panels. `load_more(filled)` fetches `more_bytes` along with the stage.
  template <class LoadMore>
  __device__ __forceinline__ void weights(const CUtensorMap& from, int2 corner, int more_bytes,
                                          LoadMore load_more) {
    fill(
        [&](Panel& to, Barrier& filled) {
          const int own_rows = rank_in_cluster() * (kPanel / kCluster);
          tma::multicast<kCluster>(to[own_rows], from, corner.x * kPanel,
                                   corner.y * kPanel + own_rows, filled);
        },
        [&](Barrier& filled) {
          filled.arrive_expecting(sizeof(Stages::Stage) + more_bytes);
          load_more(filled);
        });
  }

  template <class Load, class Announce>
  __device__ __forceinline__ void fill(Load load, Announce announce) {
    if (panel_ < 0) return;
    Stages& ring = shared_.ring;
    ring.released[at_.stage].wait(at_.parity ^ 1);
    if (panel_ < kInStage) {
      if (tma::is_elected()) load(ring.stages[at_.stage].kernel[panel_], ring.filled[at_.stage]);
    } else if (tma::is_elected()) {
      announce(ring.filled[at_.stage]);
    }
    at_.advance();
  }

  const Arguments& args_;
  Shared& shared_;
  const int panel_;  // negative in a warp that loads nothing
  Stages::Cursor at_;
};

template <class T>
class Warp : RowSums<kWidth> {
  using Part = float[kPanel / 2];
  static constexpr int kSquaresInPart = kPanel / 16;

 public:
  __device__ Warp(const Arguments& args, Shared& shared)
      : args_(args), shared_(shared), group_(warp_ / 4), loader_(args, shared, warp_) {}

  __device__ __forceinline__ void run() {
    // STAMP 0
    const bool has_rows = group_ < args_.groups;
#pragma unroll 1
    for (int step = 0; has_rows && step < kPairsAhead; ++step) {
      loader_.attention(step, 0), loader_.attention(step, 1);
    }
    stage_vectors();
    if (!has_rows) return;
    prefetch_later_operands();
    if (kTurns && group_ == 1) give_turn();
    // STAMP 1
    project_attention();
    // STAMP 2
    add_skip();
    // STAMP 3
    normalise(shared_.attention, [](int) {});
    // STAMP 4
    feed_forward();
    // STAMP 5
    normalise(shared_.down, [&](int across) { send(args_.out, across); });
    // STAMP 6
    project_next();
    // STAMP 7
    if (kTurns && group_ == 0) await_turn();
    loader_.drain();
    tma::await_stores();
    // STAMP 8
  }

 private:
  __device__ __forceinline__ void stage_vectors() {
    const auto stage = [&](Shared::Vectors& to, const AfterAttention::Output& from) {
      const auto pair_of = [&](Array vector) { return fetch<2>(vector, 2 * threadIdx.x); };
      const AnyRaw<2> bias = pair_of(from.bias), gamma = pair_of(from.gamma),
                      beta = pair_of(from.beta);
      return [=, &to] {
        to.bias[threadIdx.x] = bias.floats();
        to.gamma[threadIdx.x] = gamma.floats();
        to.beta[threadIdx.x] = beta.floats();
      };
    };
    if (threadIdx.x < kWidth / 2) {
      const auto first = stage(shared_.attention, args_.problem.attention);
      const auto second = stage(shared_.down, args_.problem.down);
      first(), second();
    }
    __syncthreads();
  }

  // The ring is too short to hide the way from memory. All blocks want a weight at the same time.
  __device__ __forceinline__ void prefetch_later_operands() const {
    if (kPrefetch & 1 && warp_ % 4 == 0 && tma::is_elected()) {
#pragma unroll 1
      for (int across = 0; across < kAcross; ++across) {
        tma::prefetch(args_.skip, across * kPanel, first_row(args_, group_));
        if (kPrefetch & 4 && across >= 2) tma::prefetch(args_.x, across * kPanel, first_row(args_, group_));
      }
    }
    const auto share_of = [&](Array kernel, int64_t length) {
      constexpr int kSector = 32;  // elements
      const int threads = args_.groups * kGroupThreads;
#pragma unroll 1
      for (int64_t i = blockIdx.x * threads + threadIdx.x; i < length * (kWidth / kSector);
           i += gridDim.x * threads) {
        prefetch(kernel.as<T>() + i * kSector);
      }
    };
    const AfterAttention& problem = args_.problem;
    if (!(kPrefetch & 2)) return;
    share_of(problem.attention.kernel, problem.attention.depth);
    share_of(problem.up.kernel, problem.up.width);
    share_of(problem.down.kernel, problem.down.depth);
    share_of(problem.next.kernel, problem.next.width);
  }

  __device__ __forceinline__ void project_attention() {
    update([&](int square, const Floats<8>&) { return of_columns(shared_.attention.bias, square); });
    pin_sums();
#pragma unroll 1
    for (int step = 0; step < args_.steps; ++step) {
      multiply_pair<1>(
          [&](int half, uint32_t stage) {
#pragma unroll
            for (int k = 0; k < kPanel; k += 16) {
              multiply(sums_[half], left(step, k), stage, k);
            }
          },
          [&](int half) { loader_.attention(step + kPairsAhead, half); });
    }
    pin_sums();
  }

  // Each warpgroup has a pair of stages, and passes over the other's.
  __device__ __forceinline__ void add_skip() {
    static_assert(kConsumers == kPairsAhead);
#pragma unroll 1
    for (int group = 0; group < kConsumers; ++group) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half, at_.advance()) {
        Panel* skip = shared_.ring.receive(at_).kernel;
        const auto add = [&](int square, const Floats<8>& z) {
          return z + Raw<T, 8>{square_of(skip, square % kSquaresInMatmul)}.floats();
        };
        if (group == group_) update(add, half * kSquaresInMatmul, kSquaresInMatmul);
        shared_.ring.release(at_, lane_);
        group == 0 ? loader_.up(0, half) : loader_.down(0, half);
      }
    }
  }

  // From the sums to the rows. `written(across)` follows each panel.
  template <class Written>
  __device__ __forceinline__ void normalise(const Shared::Vectors& norm, Written written) {
    const Vector<Moments, 2> moments = shift_rows();
    const Floats<2> scale =
        generate<2>([&](int row) { return rsqrtf(moments[row].variance + args_.problem.eps); });
    const Floats<2> shift = generate<2>([&](int row) { return -moments[row].offset * scale[row]; });
    sync_group();
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Floats<8> unit = square_at(square) * of_rows(scale) + of_rows(shift);
      write(square / 4, square % 4,
            unit * of_columns(norm.gamma, square) + of_columns(norm.beta, square));
      if (square % 4 == 3) written(square / 4);
    }
  }

  __device__ __forceinline__ void feed_forward() {
    tma::publish_shared();
    sync_group();
    update([&](int square, const Floats<8>&) {
      return Raw<T, 8>{square_of(rows(), square)}.floats() + of_columns(shared_.down.bias, square);
    });
    pin_sums();
#pragma unroll 1
    for (int part = 0; part < args_.parts; ++part) {
      Part wide;
      widen<2>(
          wide, args_.problem.up.bias.dtype, part,
          [&](int k) { return left(k / kPanel, k % kPanel); },
          [&](int half) { loader_.up(part + 1, half); });
      Fragment activated[kSquaresInPart];
#pragma unroll
      for (int square = 0; square < kSquaresInPart; ++square) {
        const auto of = [&](int i) { return kGelu == 1 ? finite_gelu(wide[8 * square + i]) : kGelu ? wide[8 * square + i] : gelu<Accuracy::kHalf>(wide[8 * square + i]); };
        activated[square] = round_all<8, T>(generate<8>(of)).bits;
        // Or the compiler would leave this until the warpgroup has its turn.
#pragma unroll
        for (uint32_t& pair : activated[square].items) asm volatile("" : "+r"(pair)::"memory");
      }
      multiply_pair<4>(
          [&](int half, uint32_t stage) {
            if constexpr (kWide) {
#pragma unroll
              for (int i = 0; i < 4; ++i) multiply(sums_[half], activated[i], stage, 16 * i);
              return;
            }
#pragma unroll
            for (int i = 0; i < kSquaresInPart * kInStage; ++i) {
              const int square = i / kInStage, across = i % kInStage;
              multiply(reinterpret_cast<Part*>(sums_[half])[across], activated[square], stage,
                       across * kPanel + 16 * square);
            }
          },
          [&](int half) { loader_.down(part + 1, half); });
      pin_sums();
    }
  }

  // The rows move to registers, and the results leave through their place.
  __device__ __forceinline__ void project_next() {
    Fragment normed[kSquares];
#pragma unroll
    for (int square = 0; square < kSquares; ++square) normed[square] = square_of(rows(), square);
#pragma unroll 1
    for (int part = 0; part < args_.next_parts; ++part) {
      Part wide;
      widen<8>(
          wide, args_.problem.next.bias.dtype, args_.parts + part,
          [&](int k) { return normed[k / 16]; },
          [&](int half) { loader_.next(part + kPairsAhead, half); });
      tma::await_warp_stores<kAcross - 1>();
#pragma unroll
      for (int square = 0; square < kSquaresInPart; ++square) {
        write(part % kAcross, square, generate<8>([&](int i) { return wide[8 * square + i]; }));
      }
      send(args_.next_out, part);
    }
  }

  // A part of a widening projection, with its bias. `rows_from(k)` is the left operand.
  template <int kWhich, class RowsFrom, class Refill>
  __device__ __forceinline__ void widen(Part& wide, Dtype bias_dtype, int part, RowsFrom rows_from,
                                        Refill refill) {
    const auto start_from = [&]<class Bias>(const Bias* bias) {
#pragma unroll
      for (int i = 0; i < kPanel / 2; ++i) {
        wide[i] = fetch<2>(bias + i / 4 * 8 + lane_ % 4 * 2).floats()[i % 2];
      }
    };
    shared_.ring.receive(at_);
    const void* bias = shared_.bias_of(part);
    bias_dtype == Dtype::kFloat32 ? start_from(static_cast<const float*>(bias))
                                  : start_from(static_cast<const T*>(bias));
    wgmma::pin(wide);
    multiply_pair<kWhich>(
        [&](int half, uint32_t stage) {
#pragma unroll
          for (int k = 0; k < kInStage * kPanel; k += 16) {
            multiply(wide, rows_from(half * kInStage * kPanel + k), stage, k);
          }
        },
        refill);
    wgmma::pin(wide);
  }

  // Runs `matmuls(half, its stage)` on the next pair, and `refill(half)` for a later one. The
  // warpgroups take turns, so that one has the tensor cores while the other does all else.
  template <int kWhich, class Matmuls, class Refill>
  __device__ __forceinline__ void multiply_pair(Matmuls matmuls, Refill refill) {
    Stages::Cursor used = at_;
    if (kTurns & kWhich) await_turn();
#pragma unroll
    for (int half = 0; half < kHalves; ++half, at_.advance()) {
      const uint32_t stage = address_of(shared_.ring.receive(at_).kernel);
      wgmma::fence();
      matmuls(half, stage);
      wgmma::commit();
      if (kTurns & kWhich && half == (kTurns & 16 ? 0 : 1)) give_turn();
    }
    refill(0);
    wgmma::wait<1>();
    shared_.ring.release(used, lane_);
    used.advance();
    if (kEarly) refill(1);
    wgmma::wait<0>();
    shared_.ring.release(used, lane_);
    if (!kEarly) refill(1);
  }

  // Adds `left` times 16 rows of a stage, which count on through its panels.
  template <int kCount, class Left>
  __device__ __forceinline__ static void multiply(float (&sums)[kCount], const Left& left,
                                                  uint32_t stage, int first_row) {
    const uint64_t right = wgmma::descriptor(stage, first_row * sizeof(Row), sizeof(Panel));
    wgmma::multiply<T, wgmma::kRowMajor>(sums, left, right, true);
  }

  __device__ uint64_t left(int across, int k) const {
    return wgmma::descriptor(address_of(rows()), across * sizeof(Panel) + k * sizeof(T));
  }

  // Higher bits number the blocks of a cluster.
  __device__ static uint32_t address_of(const Panel* panel) {
    return shared_address(panel) & 0x3ffff;
  }

  __device__ Panel* rows() const { return shared_.rows[group_]; }
  __device__ uint16_t* strip(Panel& panel) const { return panel[warp_ % 4 * kWarpRows]; }

  __device__ __forceinline__ Fragment square_of(Panel* panels, int square) const {
    return load_fragment(strip(panels[square / 4]), square % 4, lane_);
  }

  __device__ __forceinline__ void write(int across, int square, const Floats<8>& values) const {
    store_fragment(strip(rows()[across]), square, round_all<8, T>(values).bits, lane_);
  }

  // Starts to store the warp's rows of a panel of `to`.
  __device__ __forceinline__ void send(const CUtensorMap& to, int across) const {
    tma::publish_warp();
    const int row = first_row(args_, group_) + warp_ % 4 * kWarpRows;
    if (lane_ == 0) tma::store(to, across * kPanel, row, strip(rows()[across % kAcross]));
    tma::commit_stores();
  }

  __device__ __forceinline__ void pin_sums() {
#pragma unroll
    for (auto& of_half : sums_) wgmma::pin(of_half);
  }

  __device__ void sync_group() const { sync_named<kGroupThreads>(1 + group_); }
  __device__ void await_turn() const {
    if (args_.groups > 1) sync_named<kProducerThread>(3 + group_);
  }
  __device__ void give_turn() const {
    if (args_.groups > 1) arrive_named<kProducerThread>(4 - group_);
  }

  const Arguments& args_;
  Shared& shared_;
  const int group_;
  Loader loader_;
  Stages::Cursor at_;
};

template <class T>
__global__ __launch_bounds__(kConsumers* kGroupThreads, 1)
    __cluster_dims__(kCluster) void finish_layer(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<Shared*>(bytes);
  if (threadIdx.x < kWarpSize) shared.ring.init(4 * args.groups), tma::publish_shared();
  if (threadIdx.x == kWarpSize) {
    tma::prefetch(args.x), tma::prefetch(args.attention), tma::prefetch(args.skip);
    tma::prefetch(args.up), tma::prefetch(args.down), tma::prefetch(args.out);
  }
  share_barriers_with_cluster();
  Warp<T>(args, shared).run();
}

}  // namespace

void after_attention(const AfterAttention& problem, cudaStream_t stream) {
  const int64_t rows = problem.rows, depth = problem.attention.depth, wide = problem.up.width,
                next = problem.next.width;
  require(is_on_hopper(), "the GPU is not a Hopper");
  require(std::max({rows, wide, next}) <= INT_MAX / 8, "there are more than 2^28 rows or columns");
  const auto matrix = [](Array array, int64_t height, int64_t width, int rows_in_copy) {
    return array ? tma::tensor_map(array.data, {width, height}, {kPanel, rows_in_copy})
                 : CUtensorMap{};
  };
  constexpr int kShare = kPanel / kCluster;
  // A block is quicker with half the rows, as long as each has a multiprocessor.
  const int groups = rows <= clusters() * kCluster * kPanel ? 1 : kConsumers;
  const Arguments args{.x = matrix(problem.x, rows, depth, kPanel),
                       .skip = matrix(problem.skip, rows, kWidth, kPanel),
                       .attention = matrix(problem.attention.kernel, depth, kWidth, kShare),
                       .up = matrix(problem.up.kernel, kWidth, wide, kShare),
                       .down = matrix(problem.down.kernel, wide, kWidth, kShare),
                       .next = matrix(problem.next.kernel, kWidth, next, kShare),
                       .out = matrix(problem.out, rows, kWidth, kWarpRows),
                       .next_out = matrix(problem.next_out, rows, next, kWarpRows),
                       .problem = problem,
                       .steps = int(ceil_div(depth, kPanel)),
                       .parts = int(wide / kPanel),
                       .next_parts = int(next / kPanel),
                       .groups = groups};
  const Grid grid{ceil_div(rows, kCluster * groups * kPanel) * kCluster, kConsumers * kGroupThreads,
                  sizeof(Shared)};
  static_assert(sizeof(Shared) <= 227 * 1024);
  with_half_type(problem.x.dtype, [&]<class T>() { launch(finish_layer<T>, grid, stream, args); });
}

}  // namespace jaxops::gemm
