// A weight of 0 does not stop a NaN in a matmul, so padding is zeroed wherever weights meet it.
//
// A step whose tile has padding reports to `landed`, and becomes `ready` only once it is clean.
#pragma once

#include "attention/pipeline.cuh"

namespace jaxops::attention {

// A warp cleans the block's `number`th such step. It returns false if that was the last of all.
template <class C>
__device__ __forceinline__ bool clean_step(Shared<C>& shared, uint32_t number) {
  auto& padded = shared.padded_step(number);
  padded.landed.wait(shared.lap_parity(number));
  StageMetadata<C>& stage = shared.stage(padded.step);
  const bool has_tile = stage.step.tile != Step::kStop;
  auto& tiles = shared.pool[stage.step.slots[0]];
#pragma unroll 1
  for (int row = threadIdx.x % kWarpSize; has_tile && row < kTile; row += kWarpSize) {
    if (stage.text_ids[row] != 0) continue;
#pragma unroll
    for (int i = 0; i < 8 * C::kPanels; ++i) {
      const int at = swizzled_order(row, i % 8 * 8);
      if (C::kPass != kForward) reinterpret_cast<uint4&>(tiles[0][i / 8][at]) = {};
      if (C::kPass != kQueryGradients) reinterpret_cast<uint4&>(tiles[1][i / 8][at]) = {};
    }
  }
  C::Engine::publish();
  // `__syncwarp` would do, but racecheck does not follow it through one lane's arrival at `ready`.
  shared.cleaned.arrive(), shared.cleaned.wait(number % 2);
  C::Engine::finish(stage.ready, 0, [] {});
  return has_tile;
}

// For a spare warp beside the producer, which then need not wait for its own copies.
template <class C>
__device__ __forceinline__ void clean_steps(Shared<C>& shared) {
  for (uint32_t number = 0; clean_step(shared, number);) ++number;
}

}  // namespace jaxops::attention
