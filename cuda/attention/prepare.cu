// One launch of small jobs that spare the main kernels all irregular work.
#include "attention/ampere.cuh"
#include "attention/bias/tables.cuh"

namespace jaxops::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kChunk = 8;  // elements in 16 bytes

// Copies into one block of a side's expanded table the row of each distance's slot. An absent table
// is all zeros.
template <class T>
__device__ void expand_block(const Problem& problem, const Side& side,
                             const TableDistances& distances, int64_t group, int head, int block) {
  const T* table = side.table.of(group).as<T>();
  T* expanded = static_cast<T*>(side.expanded_table) +
                ((group * problem.heads + head) * problem.blocks + block) * problem.block_size();
#pragma unroll 2
  for (int i = threadIdx.x * kChunk; i < problem.block_size(); i += kThreads * kChunk) {
    const int panel = i / kPanelSize, row = i / kTile % kTile, column = i % kTile;
    const int slot =
        distances.slot(problem, (distances.first_block + block) * kTile + paired_order(row));
    const int channel = panel * kTile + column;
    const auto chunk = fetch_if<kChunk>(side.table && channel < problem.head_dim,
                                        table + row_index(problem, 0, 0, slot, head) + channel);
    T* to = expanded + panel * kPanelSize;
    if (problem.use_wgmma) {
      *reinterpret_cast<Raw<T, kChunk>*>(to + swizzled_order(row, column)) = chunk;
    } else {
#pragma unroll
      for (int pair = 0; pair < kChunk / 2; ++pair) {
        *reinterpret_cast<uint32_t*>(to + fragment_order(row, column + 2 * pair)) =
            chunk.bits[pair];
      }
    }
  }
}

// Expands every so many blocks of one head's table, and zeroes the sums for their gradient.
template <class T>
__device__ void expand_share(const Problem& problem, const Gradients& gradients, unsigned job,
                             unsigned shares) {
  const SideIndex index = SideIndex(job % 2);
  const int share = job / 2 % shares, head = job / 2 / shares % problem.heads;
  const int64_t group = job / 2 / shares / problem.heads;
  float* sums = gradients.sides[index].sums;
  for (int copy = 0; sums && copy < gradients.copies; ++copy) {
    for (int block = share; block <= problem.blocks; block += shares) {
      float* to =
          sums + sums_index(problem, gradients, group, head, copy) + block * problem.block_size();
      for (int i = threadIdx.x * 4; i < problem.block_size(); i += kThreads * 4)
        store(to + i, Floats<4>{});
    }
  }
  // Offsets can put some blocks, or all, where no near tile reaches them.
  const TableDistances distances(problem, index, group);
  const int last = min((distances.centre >> 6) + problem.block_radius(),
                       problem.sides[opposite(index)].tiles + kMaxGroups - 2);
  for (int block = share; block < min(problem.blocks, last + 1 - distances.first_block);
       block += shares) {
    expand_block<T>(problem, problem.sides[index], distances, group, head, block);
  }
}

// A warp summarises the text ids of one tile.
__device__ void summarise_tile(const Problem& problem, int64_t job) {
  const int query_tiles = problem.sides[kQueries].tiles,
            tiles = query_tiles + problem.sides[kKeys].tiles;
  const int64_t entry = job / tiles;
  if (entry >= problem.entries.size()) return;
  const bool is_query = job % tiles < query_tiles;
  const Side& side = problem.sides[is_query ? kQueries : kKeys];
  const int tile = job % tiles - (is_query ? 0 : query_tiles), lane = threadIdx.x % kWarpSize;

  const TileSummary summary = summarise(side, entry, tile);
  if (lane == 0) side.summaries[entry * side.tiles + tile] = summary;
}

// jaxops/ops/_attention/dropout.py has the same function.
__device__ uint32_t position_hash(uint32_t position, const uint32_t* seeds) {
  const auto mix = [](uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  };
  return mix(mix(position + seeds[0]) ^ seeds[1]) | 1;
}

// A warp multiplies a tile's tokens by the two last rows of their table.
template <class T>
__device__ __forceinline__ void find_far_bias(const Problem& problem, const T* tokens, int stride,
                                              int rows, const T* before, const T* after,
                                              TokenStatistics& to) {
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  float sums[4][4] = {};
  // Channels may be in any order, so each lane loads whole chunks.
#pragma unroll 2
  for (int channel = t * kChunk; channel - t * kChunk < problem.head_dim; channel += 4 * kChunk) {
    Raw<T, kChunk> chunks[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      chunks[i] = fetch<kChunk>(tokens + min(8 * i + g, rows - 1) * stride + channel);
    const auto edge = fetch<kChunk>((g == kBefore ? before : after) + channel).bits;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto &upper = chunks[i / 2 * 2].bits, &lower = chunks[i / 2 * 2 + 1].bits;
      const int k = i % 2 * 2;
      Ampere::step<T>(sums[i / 2], {upper[k], lower[k], upper[k + 1], lower[k + 1]}, edge[k],
                      edge[k + 1]);
    }
  }
  if (t != 0) return;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float* pair = sums[i / 2] + i % 2 * 2;
    const Floats<2> bias = as_if_banded<T>(problem, {pair[0], pair[1]});
    to.far_bias[kBefore][8 * i + g] = bias[kBefore], to.far_bias[kAfter][8 * i + g] = bias[kAfter];
  }
}

// A warp takes d_out . out along each row of a tile, eight lanes a row.
template <class T>
__device__ __forceinline__ void find_deltas(const Problem& problem, const Gradients& gradients,
                                            int64_t corner, int rows, const float* lse,
                                            TokenStatistics& to) {
  constexpr int kLanes = 8, kRowsAtOnce = kWarpSize / kLanes, kInFlight = 4;
  const int lane = threadIdx.x % kWarpSize, stride = problem.heads * problem.head_dim;
#pragma unroll 1
  for (int first = lane / kLanes; first < kTile; first += kInFlight * kRowsAtOnce) {
    const auto row = [&](int n) { return min(first + n * kRowsAtOnce, rows - 1); };
    float sums[kInFlight] = {};
#pragma unroll 1
    for (int channel = lane % kLanes * kChunk; channel < problem.head_dim; channel += kTile) {
      const auto index = [&](int n) { return corner + (row(n) * stride + channel); };
      AnyRaw<kChunk> d_outs[kInFlight], outs[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        d_outs[n] = fetch<kChunk>(gradients.d_out, index(n));
        outs[n] = fetch<kChunk>(problem.out, index(n));
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        // The same rounded d_out as the tensor cores get, so that each row of dS sums to zero.
        const auto d_out = round_all<kChunk, T>(d_outs[n].floats()).floats();
        sums[n] += total(d_out * outs[n].floats());
        if (gradients.d_out.dtype != Dtype::kFloat32) continue;
        // A query with no keys may hold what rounds to infinity, which a zero weight would not
        // stop.
        const bool has_keys = lse[row(n) * problem.heads] != -INFINITY;
        store(gradients.rounded_d_out.as<T>() + index(n), has_keys ? d_out : Floats<kChunk>{});
      }
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const float sum = warp_sum(sums[n], kLanes);
      if (lane % kLanes == 0) to.delta[first + n * kRowsAtOnce] = sum;
    }
  }
  __syncwarp();
}

// A warp fills in what is needed of one tile's statistics. Rows past the end repeat the last one,
// and every pass masks them.
template <class T>
__device__ void describe_tile(const Problem& problem, const Gradients& gradients, unsigned job) {
  const unsigned query_tiles = problem.sides[kQueries].tiles,
                 tiles = query_tiles + problem.sides[kKeys].tiles;
  // The first tiles come last, so that they are still in L2 when the main kernel wants them.
  const unsigned entries = problem.entries.size();
  const int head = job % problem.heads, either_tile = tiles - 1 - job / problem.heads / entries;
  if (either_tile < 0) return;
  const int64_t entry = job / problem.heads % entries;
  const int64_t group = problem.entries.group_of(entry);
  const SideIndex index = either_tile < query_tiles ? kQueries : kKeys;
  const Side& side = problem.sides[index];
  const int tile = either_tile - (index == kQueries ? 0 : query_tiles), first_token = tile * kTile;
  const int rows = side.length - first_token, lane = threadIdx.x % kWarpSize;
  const int64_t corner = row_index(problem, side.length, entry, first_token, head);
  TokenStatistics& to = *statistics_of(problem, side, entry, head, tile);

  const Distances distances(problem, index, group);
  const TileRange range = range_of(problem, index, entry, tile);
  const bool has_far_tiles =
      distances.is_far_before(range.first - tile) || distances.is_far_after(range.last - tile);
  // The forward pass finds the queries' term itself.
  const bool finds_far_bias = has_far_tiles && side.table && (gradients.d_out || index == kKeys);
  if (finds_far_bias) {
    const auto last_row = [&](Edge edge) {
      return last_row_of<T>(problem, index, group, head, edge);
    };
    const int stride = side.tokens.stride * problem.head_dim;
    const T* tokens = side.tokens.as<T>() + (entry * side.length + first_token) * stride +
                      head * problem.head_dim;
    find_far_bias(problem, tokens, stride, rows, last_row(kBefore), last_row(kAfter), to);
  }
  const bool has_cotangent = gradients.d_out && index == kQueries;
  if (has_cotangent)
    find_deltas<T>(problem, gradients, corner, rows, problem.lse + corner / problem.head_dim, to);
  for (int row = lane; row < kTile; row += kWarpSize) {
    if (problem.has_tables() && !finds_far_bias)
      to.far_bias[kBefore][row] = to.far_bias[kAfter][row] = 0;
    if (problem.seeds) {
      const uint32_t position = uint32_t(side.first_position(group)) + first_token + row;
      to.hash[row] =
          position_hash(position, problem.seeds + (entry * problem.heads + head) * 4 + 2 * index);
    } else if (has_cotangent) {
      to.hash[row] = 0;  // It is copied along with what follows it.
    }
    if (has_cotangent) {
      const int64_t query =
          (entry * side.length + first_token + min(row, rows - 1)) * problem.heads + head;
      to.lse_log2[row] = problem.lse[query] * kLog2E;
      if (gradients.d_lse) to.delta[row] -= gradients.d_lse[query];
    }
  }
}

// How many blocks do each kind of job. Those that wait on L2 run beside the start of
// `describe`, which waits on memory.
struct Jobs {
  unsigned describe, expand, summarise;
  unsigned shares;  // into which the expansion of one head's table is divided
};

// Without statistics the kernel needs few registers, and all its blocks run at once.
template <class T, bool kDescribes>
__global__ __launch_bounds__(kThreads, kDescribes ? 2 : 6) void run_jobs(
    const __grid_constant__ Problem problem, const __grid_constant__ Gradients gradients,
    Jobs jobs) {
  unsigned job = blockIdx.x;
  const unsigned warp = threadIdx.x / kWarpSize;
  if (job == 0 && threadIdx.x < 2) *problem.sides[threadIdx.x].work_counter = 0;
  if (job < jobs.expand) return expand_share<T>(problem, gradients, job, jobs.shares);
  job -= jobs.expand;
  if (job < jobs.summarise) return summarise_tile(problem, job * kWarps + warp);
  if (kDescribes) describe_tile<T>(problem, gradients, (job - jobs.summarise) * kWarps + warp);
}

bool fits_one_wave(const Problem& problem) {
  return problem.entries.size() * problem.heads * problem.sides[kQueries].tiles <=
         multiprocessors();
}

}  // namespace

bool is_small(const Problem& problem) {
  return problem.use_wgmma && (problem.sides[kQueries].tiles == 1 || fits_one_wave(problem));
}

bool is_unprepared(const Problem& problem) {
  if (problem.seeds) return false;
  // Blocks that share unequal items out need the counter that `prepare` zeroes.
  if (!problem.has_tables() && !problem.has_masks())
    return !problem.is_lopsided() || fits_one_wave(problem);
  return problem.use_wgmma && problem.sides[kKeys].tiles <= kFewKeyTiles &&
         fits_one_wave(problem) && (problem.panels() == 1 || !problem.has_tables());
}

void prepare(const Problem& problem, const Gradients* gradients, cudaStream_t stream) {
  const int64_t tiles = problem.entries.size() * (problem.sides[0].tiles + problem.sides[1].tiles);
  const int64_t tables = problem.entries.groups * problem.heads * 2;
  const auto is_near = [&](const Side& side) {
    return !side.offset && kTile * (side.tiles - 2) + 1 < problem.reach;
  };
  const bool has_far_tiles = problem.has_tables() && !std::ranges::all_of(problem.sides, is_near);
  const bool needs_statistics = gradients || problem.seeds || (has_far_tiles && !is_small(problem));
  // The keys' tiles come first, and without dropout the forward pass reads no others' statistics.
  const int64_t described =
      gradients || problem.seeds ? tiles : problem.entries.size() * problem.sides[kKeys].tiles;
  // With statistics to find, expanding takes half of the blocks that run at once.
  const int64_t shares = std::clamp<int64_t>(
      (needs_statistics ? 1 : 6) * multiprocessors() / tables, 1, problem.blocks + 1);
  const Jobs jobs{
      .describe = needs_statistics ? unsigned(ceil_div(described * problem.heads, kWarps)) : 0,
      .expand = problem.has_tables() ? unsigned(tables * shares) : 0,
      .summarise = problem.has_masks() ? unsigned(ceil_div(tiles, kWarps)) : 0,
      .shares = unsigned(shares)};
  const int64_t blocks = int64_t{jobs.describe} + jobs.expand + jobs.summarise;
  with_half_type(problem.values.dtype, [&]<class T>() {
    launch(needs_statistics ? run_jobs<T, true> : run_jobs<T, false>,
           {std::max<int64_t>(blocks, 1), kThreads}, stream, problem,
           gradients ? *gradients : Gradients{}, jobs);
  });
}

}  // namespace jaxops::attention
