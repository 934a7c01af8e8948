// A block stays on its multiprocessor and takes tile after tile of the result. One thread copies
// their operands into a ring of stages. Two warpgroups take the tiles in turn, so that one's GELU
// runs while the other has the tensor cores.
//
// Blocks work in clusters of two, on tiles that lie above one another. Each fetches half of the
// kernel's columns that they share, for both.
#include <algorithm>

#include "common/gelu.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "dense_gelu/kernels.h"

namespace jaxops::dense_gelu {
namespace {

using wgmma::kGroupThreads;

constexpr int kPanel = 64;  // the side of the squares that tiles and stages are made of
constexpr int kCluster = 2;
constexpr int kConsumers = 2;
constexpr int kProducerThread = kConsumers * kGroupThreads;
constexpr int kThreads = kProducerThread + kGroupThreads;
constexpr int kSharedPanels = 28;

using Row = uint16_t[kPanel];
using Panel = Row[kPanel];

// A tile has kDown by kAcross panels.
template <int kDown_, int kAcross_>
struct Tiling {
  static constexpr int kDown = kDown_, kAcross = kAcross_;
  static constexpr int kRows = kDown * kPanel, kColumns = kAcross * kPanel;
  static constexpr int kStages = (kSharedPanels - kConsumers * kAcross) / (kDown + kAcross);

  struct Shared {
    struct {
      Panel x[kDown], kernel[kAcross];
    } stages[kStages];
    Row results[kConsumers * 4][kAcross][kWarpRows];
    Barrier filled[kStages], released[kStages];
  };

  // A place in the ring.
  struct Cursor {
    int stage = 0, parity = 0;

    __device__ void advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
    __device__ void skip(unsigned count) {
      parity ^= (stage + count) / kStages % 2;
      stage = (stage + count) % kStages;
    }
  };

  // Jobs go in row-major order, so x is read once and the kernel stays in L2.
  __device__ static int2 corner(unsigned job, unsigned jobs_across) {
    return {int(job % jobs_across * kColumns),
            int((job / jobs_across * kCluster + blockIdx.x % kCluster) * kRows)};
  }

  static int64_t jobs(const Problem& problem) {
    return ceil_div(problem.width, kColumns) * ceil_div(problem.rows, kCluster * kRows);
  }

  // Time follows the panels that the busiest cluster fetches, and its last GELU has no cover.
  static int64_t cost(const Problem& problem, int clusters) {
    return ceil_div(jobs(problem), clusters) * (kCluster * kDown + kAcross) + kDown * kAcross;
  }
};

// A job is a tile for each block of a cluster.
__device__ unsigned first_job() { return blockIdx.x / kCluster; }
__device__ unsigned job_stride() { return gridDim.x / kCluster; }

struct Arguments {
  CUtensorMap x, kernel, out;
  Array bias;
  int width, steps;
  unsigned jobs, jobs_across;
};

template <class Tiles>
__device__ __forceinline__ void produce(const Arguments& args, typename Tiles::Shared& shared) {
  const int own_rows = blockIdx.x % kCluster * (kPanel / kCluster);
  typename Tiles::Cursor at;
  for (unsigned job = first_job(); job < args.jobs; job += job_stride()) {
    const int2 corner = Tiles::corner(job, args.jobs_across);
    for (int step = 0; step < args.steps; ++step, at.advance()) {
      auto& stage = shared.stages[at.stage];
      Barrier& filled = shared.filled[at.stage];
      shared.released[at.stage].wait(at.parity ^ 1);
      filled.arrive_expecting(sizeof stage);
      tma::load(stage.x, args.x, step * kPanel, corner.y, filled);
#pragma unroll
      for (int across = 0; across < Tiles::kAcross; ++across) {
        tma::multicast<kCluster>(stage.kernel[across][own_rows], args.kernel,
                                 corner.x + across * kPanel, step * kPanel + own_rows, filled);
      }
    }
  }
  // A block must outlive its neighbour's arrivals at its barriers.
  for (int stage = 0; stage < Tiles::kStages; ++stage, at.advance()) {
    shared.released[at.stage].wait(at.parity ^ 1);
  }
}

template <class T, class BiasType, class Tiles>
class Consumer {
 public:
  // The shuffle shows the compiler that `warp_` is the same across a warp.
  __device__ Consumer(const Arguments& args, typename Tiles::Shared& shared)
      : args_(args),
        shared_(shared),
        warp_(__shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0)),
        lane_(threadIdx.x % kWarpSize) {}

  __device__ __forceinline__ void run() {
    const int group = warp_ / 4;
    const unsigned stride = job_stride();
    at_.skip(group * args_.steps);
    for (unsigned job = first_job() + group * stride; job < args_.jobs;
         job += kConsumers * stride) {
      const int2 corner = Tiles::corner(job, args_.jobs_across);
      const Bias bias = fetch_bias(corner.x);
      if (job >= stride) await_turn(group);
      start_step(false);
      for (int step = 1; step < args_.steps; ++step) {
        const int previous = at_.stage;
        at_.advance();
        start_step(true);
        wgmma::wait<1>();
        release(previous);
      }
      if (job + stride < args_.jobs) give_turn(group ^ 1);
      wgmma::wait<0>();
      release(at_.stage);
      at_.skip(1 + args_.steps);
#pragma unroll
      for (int down = 0; down < Tiles::kDown; ++down) {
        activate_and_store(sums_[down], bias, corner.x, corner.y + down * kPanel);
      }
    }
    tma::await_stores();
  }

 private:
  using Sums = float[Tiles::kColumns / 2];
  using Bias = Vector<Raw<BiasType, 2>, Tiles::kColumns / 8>;

  __device__ static void await_turn(int group) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kConsumers * kGroupThreads) : "memory");
  }

  __device__ static void give_turn(int group) {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + group), "n"(kConsumers * kGroupThreads) : "memory");
  }

  __device__ __forceinline__ Bias fetch_bias(int first_column) const {
    const BiasType* pairs = opaque(args_.bias.as<BiasType>() + lane_ % 4 * 2);
    Bias bias;
#pragma unroll
    for (int i = 0; i < Tiles::kColumns / 8; ++i) {
      bias[i] = fetch<2>(pairs + min(first_column + 8 * i, args_.width - 8));
    }
    return bias;
  }

  __device__ __forceinline__ void start_step(bool accumulate) {
    const auto& stage = shared_.stages[at_.stage];
    constexpr uint32_t kWithinBlock = 0x3ffff;  // higher bits number the blocks of a cluster
    const uint32_t x = shared_address(stage.x) & kWithinBlock,
                   kernel = shared_address(stage.kernel) & kWithinBlock;
    shared_.filled[at_.stage].wait(at_.parity);
    wgmma::fence();
#pragma unroll
    for (int k = 0; k < kPanel; k += 16) {
#pragma unroll
      for (int down = 0; down < Tiles::kDown; ++down) {
        wgmma::multiply<T, wgmma::kRowMajor>(
            sums_[down], wgmma::descriptor(x, down * sizeof(Panel) + k * sizeof(T)),
            wgmma::descriptor(kernel, k * sizeof(Row), sizeof(Panel)), accumulate || k > 0);
      }
    }
    wgmma::commit();
  }

  __device__ __forceinline__ void release(int stage) {
    if (lane_ < kCluster) shared_.released[stage].arrive_in(lane_);
  }

  // A warp sends its 16 rows off by itself, and so waits for no other. Its arithmetic still slows
  // the other warpgroup's products, by about a cycle an instruction.
  __device__ __forceinline__ void activate_and_store(Sums& sums, const Bias& bias, int column,
                                                     int row) {
    auto& results = shared_.results[warp_];
    wgmma::pin(sums);
    tma::await_stores();
    __syncwarp();
#pragma unroll
    for (int square = 0; square < Tiles::kColumns / 16; ++square) {
      const auto pairs = round_all<8, T>(generate<8>([&](int i) {
        return gelu<Accuracy::kHalf>(sums[8 * square + i] +
                                     bias[2 * square + i / 4].floats()[i % 2]);
      }));
      store_fragment(results[square / 4][0], square % 4, pairs.bits, lane_);
    }
    tma::publish_shared();
    __syncwarp();
    if (lane_ > 0) return;
#pragma unroll
    for (int across = 0; across < Tiles::kAcross; ++across) {
      tma::store(args_.out, column + across * kPanel, row + warp_ % 4 * kWarpRows, results[across]);
    }
    tma::commit_stores();
  }

  const Arguments& args_;
  typename Tiles::Shared& shared_;
  const int warp_, lane_;
  typename Tiles::Cursor at_;
  Sums sums_[Tiles::kDown];
};

template <class T, class BiasType, class Tiles>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kCluster) void multiply(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<typename Tiles::Shared*>(bytes);
  if (threadIdx.x < Tiles::kStages) {
    shared.filled[threadIdx.x].init(1);
    shared.released[threadIdx.x].init(4 * kCluster);
    tma::publish_shared();
  }
  if (threadIdx.x == kProducerThread) {
    tma::prefetch(args.x), tma::prefetch(args.kernel), tma::prefetch(args.out);
  }
  share_barriers_with_cluster();
  if (threadIdx.x >= kProducerThread) {
    wgmma::shrink_registers<24>();
    if (threadIdx.x == kProducerThread) produce<Tiles>(args, shared);
  } else {
    wgmma::grow_registers<240>();
    Consumer<T, BiasType, Tiles>(args, shared).run();
  }
}

template <class Tiles>
void run(const Problem& p, int clusters, cudaStream_t stream) {
  const int64_t jobs = Tiles::jobs(p);
  const Arguments args{
      .x = tma::tensor_map(p.x.data, {p.depth, p.rows}, {kPanel, Tiles::kRows}),
      .kernel = tma::tensor_map(p.kernel.data, {p.width, p.depth}, {kPanel, kPanel / kCluster}),
      .out = tma::tensor_map(p.out.data, {p.width, p.rows}, {kPanel, kWarpRows}),
      .bias = p.bias,
      .width = int(p.width),
      .steps = int(ceil_div(p.depth, kPanel)),
      .jobs = unsigned(jobs),
      .jobs_across = unsigned(ceil_div(p.width, Tiles::kColumns))};
  const Grid grid{std::min<int64_t>(jobs, clusters) * kCluster, kThreads,
                  sizeof(typename Tiles::Shared)};
  with_half_type(p.x.dtype, [&]<class T>() {
    launch(p.bias.dtype == Dtype::kFloat32 ? multiply<T, float, Tiles> : multiply<T, T, Tiles>,
           grid, stream, args);
  });
}

template <class... Tilings>
void run_cheapest(const Problem& problem, cudaStream_t stream) {
  const int clusters = multiprocessors() / kCluster;
  const int64_t costs[] = {Tilings::cost(problem, clusters)...};
  constexpr decltype(&run<Tiling<1, 1>>) runs[] = {run<Tilings>...};
  runs[std::ranges::min_element(costs) - costs](problem, clusters, stream);
}

}  // namespace

void forward(const Problem& problem, cudaStream_t stream) {
  require(is_on_hopper(), "the GPU is not a Hopper");
  require(std::max({problem.rows, problem.depth, problem.width}) <= INT_MAX / 2,
          "TMA cannot address more than 2^30 rows or columns");
  run_cheapest<Tiling<2, 2>, Tiling<1, 3>, Tiling<1, 2>, Tiling<1, 1>>(problem, stream);
}

}  // namespace jaxops::dense_gelu
