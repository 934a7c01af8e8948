// One launch of small jobs that spare the main kernels all irregular work.
#include "flash_disentangled_attention/geometry.cuh"

namespace jaxops::flash {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kChunk = 8;  // elements in 16 bytes

// Copies into one block of a side's expanded table the row of each distance's slot, and zeroes the
// sums that will hold its gradient. An absent table is all zeros.
template <class T>
__device__ void expand_block(const Problem& problem, const Gradients& gradients, int64_t job) {
  const SideIndex index = SideIndex(job % 2);
  const int block = job / 2 % (problem.blocks + 1),
            head = job / 2 / (problem.blocks + 1) % problem.heads;
  const int64_t group = job / 2 / (problem.blocks + 1) / problem.heads;
  if (float* sums = gradients.sides[index].sums) {
    for (int copy = 0; copy < gradients.copies; ++copy) {
      float* to =
          sums + sums_index(problem, gradients, group, head, copy) + block * problem.block_size();
      for (int i = threadIdx.x * 4; i < problem.block_size(); i += kThreads * 4)
        store(to + i, Floats<4>{});
    }
  }
  if (block == problem.blocks) return;

  const Side& side = problem.sides[index];
  const Distances distances(problem, index, group);
  const T* table = side.table.of(group).as<T>();
  T* expanded = static_cast<T*>(side.expanded_table) +
                ((group * problem.heads + head) * problem.blocks + block) * problem.block_size();
#pragma unroll 2
  for (int i = threadIdx.x * kChunk; i < problem.block_size(); i += kThreads * kChunk) {
    const int panel = i / kPanelSize, row = i / kTile % kTile, column = i % kTile;
    const int slot = distances.slot(problem, (distances.first_block + block) * kTile + row);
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

// A warp pads the text ids of one tile, and summarises them.
__device__ void summarise_tile(const Problem& problem, int64_t job) {
  const int query_tiles = problem.sides[kQueries].tiles,
            tiles = query_tiles + problem.sides[kKeys].tiles;
  const int64_t entry = job / tiles;
  if (entry >= problem.entries.size()) return;
  const bool is_query = job % tiles < query_tiles;
  const Side& side = problem.sides[is_query ? kQueries : kKeys];
  const int tile = job % tiles - (is_query ? 0 : query_tiles), lane = threadIdx.x % kWarpSize;

  int lowest = INT_MAX, highest = INT_MIN;
  bool has_padding = false;
  for (int row = lane; row < kTile; row += kWarpSize) {
    const int token = tile * kTile + row;
    const int id = token >= side.length ? 0
                   : side.mask          ? side.mask[entry * side.length + token]
                                        : 1;
    side.text_ids[(entry * side.tiles + tile) * kTile + row] = id;
    has_padding |= id == 0;
    if (id != 0) lowest = min(lowest, id), highest = max(highest, id);
  }
  lowest = __reduce_min_sync(kWholeWarp, lowest);
  highest = __reduce_max_sync(kWholeWarp, highest);
  const bool is_one_text = !__any_sync(kWholeWarp, has_padding) && lowest == highest;
  if (lane == 0) side.summaries[entry * side.tiles + tile] = {lowest, highest, is_one_text};
}

// jaxops/ops/_dropout.py has the same function.
__device__ uint32_t position_hash(uint32_t position, const uint32_t* seeds) {
  const auto mix = [](uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  };
  return mix(mix(position + seeds[0]) ^ seeds[1]) | 1;
}

__device__ bool has_far_tiles(const Problem& problem, const Distances& of_queries) {
  return !problem.has_tables() || of_queries.is_far_before(1 - problem.sides[kQueries].tiles) ||
         of_queries.is_far_after(problem.sides[kKeys].tiles - 1);
}

// Fills in what is needed of one tile's statistics, with four lanes a token.
template <class T>
__device__ void describe_tile(const Problem& problem, const Gradients& gradients, unsigned job) {
  constexpr int kLanes = kThreads / kTile;
  const unsigned query_tiles = problem.sides[kQueries].tiles,
                 tiles = query_tiles + problem.sides[kKeys].tiles;
  const int head = job % problem.heads, either_tile = job / problem.heads % tiles;
  const int64_t entry = job / problem.heads / tiles, group = problem.entries.group_of(entry);
  const SideIndex index = either_tile < query_tiles ? kQueries : kKeys;
  const Side& side = problem.sides[index];
  const int tile = either_tile - (index == kQueries ? 0 : query_tiles);
  const int row = threadIdx.x / kLanes, token = tile * kTile + row;
  const bool exists = token < side.length, writes = threadIdx.x % kLanes == 0;
  const int64_t start = row_index(problem, side.length, entry, token, head);
  TokenStatistics& to = *statistics_of(problem, side, entry, head, tile);
  // The sum of `term(channel)` over a token's row.
  const auto row_sum = [&](bool wanted, auto term) {
    Floats<2> sum{};
#pragma unroll 2
    for (int channel = threadIdx.x % kLanes * kChunk; wanted && channel < problem.head_dim;
         channel += kLanes * kChunk) {
      sum = sum + term(channel);
    }
    return generate<2>([&](int i) { return warp_sum(sum[i], kLanes); });
  };

  if (has_far_tiles(problem, Distances(problem, kQueries, group))) {
    const Distances distances(problem, index, group);
    const auto last_row = [&](Edge edge) {
      return side.table.of(group).as<T>() +
             row_index(problem, 0, 0, distances.edge_slot(problem, edge), head);
    };
    const T *before = last_row(kBefore), *after = last_row(kAfter);
    const auto bias = row_sum(exists && side.table, [&](int channel) {
      const auto values = fetch<kChunk>(side.tokens.as<T>() + start + channel).floats();
      return Floats<2>{total(values * fetch<kChunk>(before + channel).floats()),
                       total(values * fetch<kChunk>(after + channel).floats())};
    });
    if (writes) to.far_bias[kBefore][row] = bias[0], to.far_bias[kAfter][row] = bias[1];
  }
  if (problem.seeds && writes) {
    const uint32_t position = uint32_t(*side.offset.of(group).as<int32_t>()) + token;
    to.hash[row] =
        position_hash(position, problem.seeds + (entry * problem.heads + head) * 4 + 2 * index);
  }
  if (gradients.d_out && index == kQueries) {
    const float dot = row_sum(exists, [&](int channel) {
      // The same rounded d_out as the tensor cores get, so that each row of dS sums to zero.
      Raw<T, kChunk> d_out;
      store(reinterpret_cast<T*>(&d_out), fetch<kChunk>(gradients.d_out, start + channel).floats());
      if (gradients.d_out.dtype == Dtype::kFloat32) {
        store(gradients.rounded_d_out.as<T>() + start + channel, d_out.floats());
      }
      return Floats<2>{
          total(d_out.floats() * fetch<kChunk>(problem.out, start + channel).floats())};
    })[0];
    const int64_t query = (entry * side.length + token) * problem.heads + head;
    if (writes) {
      to.lse_log2[row] = exists ? problem.lse[query] * kLog2E : 0;
      to.baseline[row] = dot - (exists && gradients.d_lse ? gradients.d_lse[query] : 0);
    }
  }
}

// How many blocks do each kind of job. Statistics are often not needed, which only the device can
// tell when offsets are traced, so a bounded number of blocks share those.
struct Jobs {
  unsigned expand, summarise, describe, described_tiles;
};

template <class T>
__global__ __launch_bounds__(kThreads) void run_jobs(const __grid_constant__ Problem problem,
                                                     const __grid_constant__ Gradients gradients,
                                                     Jobs jobs) {
  unsigned job = blockIdx.x;
  if (job == 0 && threadIdx.x < 2) *problem.sides[threadIdx.x].work_counter = 0;
  if (job < jobs.expand) return expand_block<T>(problem, gradients, job);
  job -= jobs.expand;
  if (job < jobs.summarise)
    return summarise_tile(problem, int64_t{job} * kWarps + threadIdx.x / kWarpSize);
  if (!gradients.d_out && !problem.seeds && problem.entries.groups == 1 &&
      !has_far_tiles(problem, Distances(problem, kQueries, 0))) {
    return;
  }
  for (job -= jobs.summarise; job < jobs.described_tiles; job += jobs.describe) {
    describe_tile<T>(problem, gradients, job);
  }
}

}  // namespace

void prepare(const Problem& problem, const Gradients* gradients, cudaStream_t stream) {
  const int64_t tiles = problem.entries.size() * (problem.sides[0].tiles + problem.sides[1].tiles);
  require(tiles * problem.heads < 1 << 30, "q and k have too many tiles: ", tiles * problem.heads);
  const int64_t expand = problem.entries.groups * problem.heads * (problem.blocks + 1) * 2;
  const Jobs jobs{
      .expand = problem.has_tables() ? unsigned(expand) : 0,
      .summarise = unsigned(ceil_div(tiles, kWarps)),
      .describe = unsigned(std::min<int64_t>(tiles * problem.heads, 8 * multiprocessors())),
      .described_tiles = unsigned(tiles * problem.heads)};
  with_half_type(problem.values.dtype, [&]<class T>() {
    launch(run_jobs<T>, {int64_t{jobs.expand} + jobs.summarise + jobs.describe, kThreads}, stream,
           problem, gradients ? *gradients : Gradients{}, jobs);
  });
}

}  // namespace jaxops::flash
