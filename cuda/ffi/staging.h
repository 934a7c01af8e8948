// For kernels that can only read and write at multiples of 16 bytes.
#pragma once

#include "ffi/registry.h"

namespace jaxops {

// Runs `handler` with an aligned copy in place of each buffer that is not aligned, and copies such
// results back. XLA aligns all that it allocates, and then nothing is allocated or copied.
void run_aligned(Handler handler, const Call& call);

// A handler opts in as `Registered<aligned<handler>>`.
template <Handler kHandler>
void aligned(const Call& call) {
  run_aligned(kHandler, call);
}

}  // namespace jaxops
