// The kernel of every pass, and its launch.
#pragma once

#include "attention/items.cuh"
#include "attention/producer.cuh"

namespace jaxops::attention {

// `Worker` is the pass's consumer.
template <class C, class Worker>
__global__ __launch_bounds__(C::kThreads, C::kSizes.blocks_per_multiprocessor) void attend(
    const __grid_constant__ Arguments<C> arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  if (threadIdx.x == C::kGroups * kGroupThreads) {
    for (const auto& tensor : arguments.own) C::Engine::prefetch(tensor);
    for (const auto& tensor : arguments.other) C::Engine::prefetch(tensor);
  }
  shared.init();
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < 4 * C::kGroups) {
    if constexpr (C::kMovesRegisters) wgmma::grow_registers<C::kConsumerRegisters>();
    Worker(arguments, shared).run();
  } else {
    if constexpr (C::kMovesRegisters) wgmma::shrink_registers<C::kProducerRegisters>();
    if (warp == 4 * C::kGroups) Producer<C>(arguments, shared).run();
    if (C::kMovesRegisters && warp == 4 * C::kGroups + 1) clean_steps(shared);
  }
}

template <class C, class Worker>
void launch_pass(Arguments<C> arguments, cudaStream_t stream) {
  constexpr int kSharedLimit = (C::Engine::kIsHopper ? 227 : 99) * 1024;
  static_assert(sizeof(Shared<C>) <= kSharedLimit,
                "the smallest GPU of this engine has less shared memory");
  const Problem& problem = arguments.problem;
  arguments.scale_log2 = problem.scale * kLog2E;
  arguments.inverse_scale = 1 / problem.scale;
  arguments.items = items_of<typename C::Bias>(problem, C::kPass, C::kGroups);
  // For sums that repeat, a block stays with one head and each warpgroup with one copy.
  const int copies = arguments.gradients.copies;
  const int blocks = copies > 1 ? problem.heads * (copies / C::kGroups)
                                : multiprocessors() * C::kSizes.blocks_per_multiprocessor;
  const bool are_unequal = problem.has_masks() || C::Bias::kHasTables || problem.is_lopsided();
  arguments.shares_work = are_unequal && copies <= 1 && problem.sides[C::kOwn].work_counter;
  launch(attend<C, Worker>,
         {std::min(blocks, arguments.items.count), C::kThreads, sizeof(Shared<C>)}, stream,
         arguments);
}

// Calls `body.operator()<T, width>()`, with the first of kWidth's doublings that holds a head.
template <int kWidth, int kWidest, class Body>
void with_tile_type(const Problem& problem, Body body) {
  if constexpr (kWidth < kWidest) {
    if (problem.head_dim > kWidth) return with_tile_type<2 * kWidth, kWidest>(problem, body);
  }
  with_half_type(problem.values.dtype, [&]<class T>() { body.template operator()<T, kWidth>(); });
}

}  // namespace jaxops::attention
