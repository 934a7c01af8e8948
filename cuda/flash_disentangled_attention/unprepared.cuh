// What the producer does in place of `prepare`, for a problem that `is_tiny`.
#pragma once

#include "flash_disentangled_attention/pipeline.cuh"

namespace jaxops::flash {

// A warp starts to fill a slot of the window, each row from its distance's row of the table.
template <class C>
__device__ __forceinline__ void gather_blocks(const Arguments<C>& args, const Item& item,
                                              int own_block, typename Shared<C>::Tile (&to)[2],
                                              Barrier& ready) {
  const Problem& problem = args.problem;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t group = problem.entries.group_of(item.entry);
  int slots[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int block = i / 2 ? -1 - own_block : own_block, row = i % 2 * kWarpSize + lane;
    slots[i / 2][i % 2] = Distances(problem, i / 2 ? C::kOther : C::kOwn, group)
                              .slot(problem, block * kTile + paired_order(row));
  }
  const int column = lane % 8 * 8, stride = problem.heads * problem.head_dim;
#pragma unroll
  for (int i = 0; i < 2 * C::kPanels; ++i) {
    const int which = i % 2, channel = i / 2 * kTile + column;
    const Weight& table = (which ? args.other_side() : args.own_side()).table;
    const bool exists = table && channel < problem.head_dim;
    const auto* first =
        exists ? table.of(group).template as<uint16_t>() + item.head * problem.head_dim + channel
               : problem.values.as<uint16_t>();
#pragma unroll
    for (int n = 0; n < kTile; n += 4) {
      const int row = n + lane / 8,
                slot = __shfl_sync(kWholeWarp, slots[which][n / kWarpSize], row);
      copy_chunk(to[which][i / 2] + swizzled_order(row, column),
                 first + int64_t{slot * exists} * stride, exists);
    }
  }
  ready.expect_chunks();
  __syncwarp();
}

__device__ __forceinline__ void read_text_ids(const Side& side, Place place, int32_t (&to)[kTile]) {
  for (int row = threadIdx.x % kWarpSize; row < kTile; row += kWarpSize)
    to[row] = side.text_id(place.entry, place.tile * kTile + row);
}

}  // namespace jaxops::flash
