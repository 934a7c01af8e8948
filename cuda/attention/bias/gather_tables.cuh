// What a warpgroup does in place of `prepare`, for a problem that `is_unprepared`.
#pragma once

#include "attention/bias/tables.cuh"
#include "attention/pipeline.cuh"

namespace jaxops::attention {

// Fills in every block of both tables that the block's one item can need, each row from its
// distance's slot. A warp takes half the rows of one table.
template <class C>
__device__ __forceinline__ void gather_tables(const Arguments<C>& args, Shared<C>& shared,
                                              const ThreadPosition& thread) {
  constexpr int kBlocks = kFewKeyTiles + 1;
  const Problem& problem = args.problem;
  const Item item = args.item(blockIdx.x);
  const int64_t group = problem.entries.group_of(item.entry);
  const SideIndex side = SideIndex(thread.warp / 2);
  const int first_row = thread.warp % 2 * kWarpSize;

  const TableDistances distances(problem, side, group);
  int slots[kBlocks];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const int block = side == kQueries ? i - 1 - item.first_tile : item.first_tile - i;
    slots[i] = distances.slot(problem, block * kTile + paired_order(first_row + thread.lane));
  }

  const Weight& table = problem.sides[side].table;
  const int column = thread.lane % 8 * 8;
  const bool exists = table && column < problem.head_dim;
  const uint16_t* first =
      opaque(table.of(group).as<uint16_t>() + row_index(problem, 0, 0, 0, item.head) + column);
  const unsigned stride = problem.heads * problem.head_dim;
#pragma unroll 1
  for (int row = thread.lane / 8; row < kWarpSize; row += kWarpSize / 8) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const unsigned slot = __shfl_sync(kWholeWarp, slots[i], row);
      uint16_t* to = shared.pool[C::kSizes.slots + i][side][0];
      copy_chunk(to + swizzled_order(first_row + row, column), first + uint64_t{slot} * stride,
                 exists);
    }
  }
  await_chunks();
  C::Engine::publish();
  thread.sync_group();
}

}  // namespace jaxops::attention
