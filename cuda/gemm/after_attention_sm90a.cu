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

constexpr int kWidth = AfterAttention::kWidth, kAcross = kWidth / kPanel;
// Stages come in pairs. A pair holds 64 of a matrix's rows or columns, and a stage half of each.
constexpr int kHalves = 2, kInStage = kAcross / kHalves;
using Stages = Ring<0, kInStage, kSharedPanels - 1 - kConsumers * kAcross>;
static_assert(Stages::kStages == 5, "stages are filled up to 4 ahead");

struct Arguments {
  CUtensorMap x, skip, attention, up, down, next, out, next_out;
  AfterAttention problem;
  int steps, parts, next_parts;  // the panels of the attention's depth, and of the two widths
};

struct Shared {
  struct Vectors {
    Floats<2> bias[kWidth / 2], gamma[kWidth / 2], beta[kWidth / 2];
  };

  Panel rows[kConsumers][kAcross];
  Stages ring;
  Vectors attention, down;
  alignas(16) char biases[4][kPanel * sizeof(float)];

  // A part's bias arrives with its first stage, in its own dtype. Those of `next` count on.
  __device__ void* bias_of(unsigned part) { return biases[part % 4]; }
};

__device__ inline int first_row(int group) { return (blockIdx.x * kConsumers + group) * kPanel; }

// A warp's share in filling the stage `at`. Three of a warpgroup's fetch a panel each, and the
// fourth tells the barrier. Past its own matrix, each function goes on to what follows.
struct Loader {
  const Arguments& args;
  Shared& shared;
  const int panel;
  const Stages::Cursor at;

  // A step's first stage also brings its panels of x.
  __device__ __forceinline__ void attention(int step, int half) const {
    if (step >= args.steps) return skip(step - args.steps, half);
    const int groups = half == 0 ? kConsumers : 0;
    weights(args.attention, {own_panel(half), step}, groups * sizeof(Panel), [&] {
      for (int group = 0; group < groups; ++group) {
        tma::load(shared.rows[group][step], args.x, step * kPanel, first_row(group), filled());
      }
    });
  }

  __device__ __forceinline__ void skip(int group, int half) const {
    const int column = own_panel(half) * kPanel;
    fill([&](Panel& to) { tma::load(to, args.skip, column, first_row(group), filled()); }, 0,
         [] {});
  }

  __device__ __forceinline__ void up(int part, int half) const {
    if (part == args.parts) return next(0, half);
    widening(args.up, args.problem.up.bias, part, half, shared.bias_of(part));
  }

  __device__ __forceinline__ void down(int part, int half) const {
    if (part == args.parts) return next(1, half);
    weights(args.down, {own_panel(half), part}, 0, [] {});
  }

  __device__ __forceinline__ void next(int part, int half) const {
    if (part >= args.next_parts) return;
    widening(args.next, args.problem.next.bias, part, half, shared.bias_of(args.parts + part));
  }

  __device__ int own_panel(int half) const { return half * kInStage + panel; }
  __device__ Barrier& filled() const { return shared.ring.filled[at.stage]; }

  __device__ __forceinline__ void widening(const CUtensorMap& kernel, Array bias, int part,
                                           int half, void* bias_to) const {
    const int bytes = half == 0 ? bytes_of(kPanel, bias.dtype) : 0;
    weights(kernel, {part, own_panel(half)}, bytes, [&] {
      if (half == 0) tma::load_bytes(bias_to, bias.as<char>() + part * bytes, bytes, filled());
    });
  }

  // `corner` counts panels.
  template <class LoadMore>
  __device__ __forceinline__ void weights(const CUtensorMap& from, int2 corner, int more_bytes,
                                          LoadMore load_more) const {
    const int own_rows = rank_in_cluster() * (kPanel / kCluster);
    const auto load = [&](Panel& to) {
      tma::multicast<kCluster>(to[own_rows], from, corner.x * kPanel, corner.y * kPanel + own_rows,
                               filled());
    };
    fill(load, more_bytes, load_more);
  }

  // `load_more` fetches `more_bytes` along with the stage.
  template <class Load, class LoadMore>
  __device__ __forceinline__ void fill(Load load, int more_bytes, LoadMore load_more) const {
    shared.ring.released[at.stage].wait(at.parity ^ 1);
    if (panel < kInStage) {
      if (tma::is_elected()) load(shared.ring.stages[at.stage].kernel[panel]);
    } else if (tma::is_elected()) {
      filled().arrive_expecting(sizeof(Stages::Stage) + more_bytes);
      load_more();
    }
    __syncwarp();  // or the assembler would take all that follows to be divergent
  }
};

// The vectors of a sublayer's end, on their way to shared memory. A thread takes a pair of each.
struct VectorsInFlight {
  AnyRaw<2> bias, gamma, beta;

  __device__ __forceinline__ explicit VectorsInFlight(const AfterAttention::Output& from) {
    const int column = min(2 * threadIdx.x, kWidth - 2);
    bias = fetch<2>(from.bias, column);
    gamma = fetch<2>(from.gamma, column);
    beta = fetch<2>(from.beta, column);
  }

  __device__ __forceinline__ void land_in(Shared::Vectors& to) const {
    if (threadIdx.x >= kWidth / 2) return;
    to.bias[threadIdx.x] = bias.floats();
    to.gamma[threadIdx.x] = gamma.floats();
    to.beta[threadIdx.x] = beta.floats();
  }
};

// Zero, since rounding never sets all bits, but the assembler must compute the fragments to know.
// It would otherwise put them off until after a barrier, into the warpgroup's turn.
template <int kCount>
__device__ __forceinline__ int zero_after(const Fragment (&rounded)[kCount]) {
  uint32_t bits = ~0u;
#pragma unroll
  for (const Fragment& f : rounded) bits &= f[0] & f[1] & f[2] & f[3];
  return bits == ~0u;
}

// The warpgroups take turns at each pair of stages, so that one has the tensor cores while the
// other does all else. That includes filling the ring: the leader does so after its turn, and the
// follower before its own.
template <class T>
class Warp : RowSums<kWidth> {
  using Part = float[kPanel / 2];
  static constexpr int kSquaresInPart = kPanel / 16;

 public:
  __device__ Warp(const Arguments& args, Shared& shared)
      : args_(args), shared_(shared), group_(warp_ / 4) {}

  __device__ __forceinline__ void run() {
    start();
    project_attention();
    add_skip();
    normalise(shared_.attention, [](int) {});
    feed_forward();
    normalise(shared_.down, [&](int across) { send(args_.out, across); });
    project_next();
    if (leads()) await_turn();
    if (threadIdx.x == 0) shared_.ring.drain(at_);
    tma::await_stores();
  }

 private:
  __device__ __forceinline__ void start() {
    if (threadIdx.x < kWarpSize) shared_.ring.init(kConsumerWarps), tma::publish_shared();
    if (threadIdx.x == kWarpSize) {
      tma::prefetch(args_.attention), tma::prefetch(args_.x), tma::prefetch(args_.skip);
      tma::prefetch(args_.up), tma::prefetch(args_.down), tma::prefetch(args_.out);
    }
    const VectorsInFlight attention(args_.problem.attention), down(args_.problem.down);
    share_barriers_with_cluster();
    if (leads()) {
#pragma unroll 1
      for (int step = 0; step < 2; ++step) ahead(kHalves * step).attention(step, 0);
    } else {
      ahead(1).attention(0, 1);
      give_turn();
    }
    attention.land_in(shared_.attention), down.land_in(shared_.down);
    __syncthreads();
  }

  __device__ __forceinline__ void project_attention() {
    update(
        [&](int square, const Floats<8>&) { return of_columns(shared_.attention.bias, square); });
    pin_sums();
#pragma unroll 1
    for (int step = 0; step < args_.steps; ++step) {
      if (!leads()) ahead(3).attention(step + 1, 1);
      shared_.ring.receive(at_);
      multiply_pair(
          [&](int half, uint32_t stage) {
#pragma unroll
            for (int k = 0; k < kPanel; k += 16) {
              multiply(sums_[half], left(step, k), stage, k);
            }
          },
          [&] { ahead(2).attention(step + 2, 0); });
    }
    pin_sums();
  }

  // Each warpgroup has a pair of stages, and passes over the other's.
  __device__ __forceinline__ void add_skip() {
#pragma unroll 1
    for (int group = 0; group < kConsumers; ++group) {
      if (!leads()) group == 0 ? ahead(3).skip(1, 1) : ahead(3).up(0, 1);
#pragma unroll
      for (int half = 0; half < kHalves; ++half, at_.advance()) {
        Panel* skip = shared_.ring.receive(at_).kernel;
        const auto add = [&](int square, const Floats<8>& z) {
          return z + Raw<T, 8>{square_of(skip, square % kSquaresInMatmul)}.floats();
        };
        if (group == group_) update(add, half * kSquaresInMatmul, kSquaresInMatmul);
        shared_.ring.release(at_, lane_);
      }
      if (leads()) group == 0 ? ahead(2).up(0, 0) : ahead(2).down(0, 0);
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
      start_from_bias(wide, args_.problem.up.bias.dtype, part);
      if (!leads()) ahead(3).down(part, 1);
      widen(
          wide, [&](int k) { return left(k / kPanel, k % kPanel); },
          [&] { ahead(2).up(part + 1, 0); });
      Fragment activated[kSquaresInPart];
#pragma unroll
      for (int square = 0; square < kSquaresInPart; ++square) {
        const auto of = [&](int i) { return finite_gelu(wide[8 * square + i]); };
        activated[square] = round_all<8, T>(generate<8>(of)).bits;
      }
      // The follower has no time for a load after its GELU, so the leader fills two stages.
      shared_.ring.receive(at_);
      multiply_pair(
          [&](int half, uint32_t stage) {
#pragma unroll
            for (int i = 0; i < kSquaresInPart * kInStage; ++i) {
              const int square = i / kInStage, across = i % kInStage;
              multiply(reinterpret_cast<Part*>(sums_[half])[across], activated[square], stage,
                       across * kPanel + 16 * square);
            }
          },
          [&] { ahead(1).up(part + 1, 1), ahead(2).down(part + 1, 0); }, zero_after(activated));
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
      start_from_bias(wide, args_.problem.next.bias.dtype, args_.parts + part);
      if (!leads()) ahead(3).next(part + 1, 1);
      widen(wide, [&](int k) { return normed[k / 16]; }, [&] { ahead(2).next(part + 2, 0); });
      tma::await_warp_stores<kAcross - 1>();
#pragma unroll
      for (int square = 0; square < kSquaresInPart; ++square) {
        write(part % kAcross, square, generate<8>([&](int i) { return wide[8 * square + i]; }));
      }
      send(args_.next_out, part);
    }
  }

  // Waits for the part's first stage, which brings the bias.
  __device__ __forceinline__ void start_from_bias(Part& wide, Dtype dtype, int part) {
    const auto start_from = [&]<class Bias>(const Bias* bias) {
#pragma unroll
      for (int i = 0; i < kPanel / 2; ++i) {
        wide[i] = fetch<2>(bias + i / 4 * 8 + lane_ % 4 * 2).floats()[i % 2];
      }
    };
    shared_.ring.receive(at_);
    const void* bias = shared_.bias_of(part);
    dtype == Dtype::kFloat32 ? start_from(static_cast<const float*>(bias))
                             : start_from(static_cast<const T*>(bias));
    wgmma::pin(wide);
  }

  // Adds a part of a widening projection. `rows_from(k)` is the left operand from that depth on.
  template <class RowsFrom, class Refill>
  __device__ __forceinline__ void widen(Part& wide, RowsFrom rows_from, Refill refill) {
    multiply_pair(
        [&](int half, uint32_t stage) {
#pragma unroll
          for (int k = 0; k < kInStage * kPanel; k += 16) {
            multiply(wide, rows_from(half * kInStage * kPanel + k), stage, k);
          }
        },
        refill);
    wgmma::pin(wide);
  }

  // Runs `matmuls(half, its stage)` on a pair whose first stage has arrived. Before they are done,
  // the leader calls `refill`. The turn waits for `zero` to be computed.
  template <class Matmuls, class Refill>
  __device__ __forceinline__ void multiply_pair(Matmuls matmuls, Refill refill, int zero = 0) {
    Stages::Cursor used[kHalves];
    for (auto& each : used) each = at_, at_.advance();
    await_turn(zero);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (half > 0) shared_.ring.receive(used[half]);
      wgmma::fence();
      matmuls(half, wgmma::address_in_block(shared_.ring.stages[used[half].stage].kernel));
      wgmma::commit();
    }
    give_turn();
    wgmma::wait<1>();
    shared_.ring.release(used[0], lane_);
    if (leads()) refill();
    wgmma::wait<0>();
    shared_.ring.release(used[1], lane_);
  }

  // For the stage that comes this many after the next one to be used.
  __device__ __forceinline__ Loader ahead(int stages) const {
    Stages::Cursor at = at_;
    if ((at.stage += stages) >= Stages::kStages) at.stage -= Stages::kStages, at.parity ^= 1;
    return {args_, shared_, warp_ % 4, at};
  }

  // Adds `left` times 16 rows of a stage, which count on through its panels.
  template <int kCount, class Left>
  __device__ __forceinline__ static void multiply(float (&sums)[kCount], const Left& left,
                                                  uint32_t stage, int first_row) {
    const uint64_t right = wgmma::descriptor(stage, first_row * sizeof(Row), sizeof(Panel));
    wgmma::multiply<T, wgmma::kRowMajor>(sums, left, right, true);
  }

  __device__ uint64_t left(int across, int k) const {
    return wgmma::descriptor(wgmma::address_in_block(rows()),
                             across * sizeof(Panel) + k * sizeof(T));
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
    const int row = first_row(group_) + warp_ % 4 * kWarpRows;
    if (lane_ == 0) tma::store(to, across * kPanel, row, strip(rows()[across % kAcross]));
    tma::commit_stores();
  }

  __device__ __forceinline__ void pin_sums() {
#pragma unroll
    for (auto& of_half : sums_) wgmma::pin(of_half);
  }

  __device__ void sync_group() const { sync_named<kGroupThreads>(1 + group_); }
  __device__ bool leads() const { return group_ == 0; }
  __device__ void await_turn(int zero = 0) const { sync_named<kProducerThread>(3 + group_ + zero); }
  __device__ void give_turn() const { arrive_named<kProducerThread>(4 - group_); }

  const Arguments& args_;
  Shared& shared_;
  const int group_;
  Stages::Cursor at_;
};

template <class T>
__global__ __launch_bounds__(kConsumers* kGroupThreads, 1)
    __cluster_dims__(kCluster) void finish_layer(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) char bytes[];
  Warp<T>(args, *reinterpret_cast<Shared*>(bytes)).run();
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
                       .next_parts = int(next / kPanel)};
  const Grid grid{ceil_div(rows, kCluster * kConsumers * kPanel) * kCluster,
                  kConsumers * kGroupThreads, sizeof(Shared)};
  static_assert(sizeof(Shared) <= 227 * 1024);
  with_half_type(problem.x.dtype, [&]<class T>() { launch(finish_layer<T>, grid, stream, args); });
}

}  // namespace jaxops::gemm
