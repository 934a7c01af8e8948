// The kernel of every pass, and its launch.
#pragma once

#include "attention/producer.cuh"

namespace jaxops::attention {

// `Worker` is the pass's consumer.
template <class C, class Worker>
__global__ __launch_bounds__(C::kThreads, C::kSizes.blocks_per_multiprocessor) void attend(
    const __grid_constant__ Arguments<C> arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  shared.init();
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < 4 * C::kGroups) {
    if constexpr (C::kGroups > 1) wgmma::grow_registers<C::kConsumerRegisters>();
    Worker(arguments, shared).run();
  } else {
    if constexpr (C::kGroups > 1) wgmma::shrink_registers<C::kProducerRegisters>();
    if (warp == 4 * C::kGroups) Producer<C>(arguments, shared).run();
  }
}

template <class C, class Worker>
void launch_pass(Arguments<C> arguments, cudaStream_t stream) {
  constexpr int kSharedLimit = (C::Engine::kStagesTables ? 227 : 99) * 1024;
  static_assert(sizeof(Shared<C>) <= kSharedLimit,
                "the smallest GPU of this engine has less shared memory");
  const Problem& problem = arguments.problem;
  arguments.scale_log2 = problem.scale * kLog2E;
  arguments.items_in_row = ceil_div(problem.sides[C::kOwn].tiles, C::kGroups);
  const Batch& entries = problem.entries;
  arguments.stacks_entries = C::kPass != kForward && problem.sides[0].tiles == 1 &&
                             problem.sides[1].tiles == 1 &&
                             (entries.groups == 1 || entries.group_size % C::kGroups == 0);
  const int rows = ceil_div(entries.size(), arguments.stacks_entries ? C::kGroups : 1);
  arguments.items = rows * problem.heads * arguments.items_in_row;
  // For sums that repeat, a block stays with one head and each warpgroup with one copy.
  const int copies = arguments.gradients.copies;
  const int blocks = copies > 1 ? problem.heads * (copies / C::kGroups)
                                : multiprocessors() * C::kSizes.blocks_per_multiprocessor;
  launch(attend<C, Worker>, {std::min(blocks, arguments.items), C::kThreads, sizeof(Shared<C>)},
         stream, arguments);
}

// Calls `body.operator()<T, panels>()`.
template <class Body>
void with_tile_type(const Problem& problem, Body body) {
  with_half_type(problem.values.dtype, [&]<class T>() {
    problem.panels() == 1 ? body.template operator()<T, 1>() : body.template operator()<T, 2>();
  });
}

}  // namespace jaxops::attention
