#pragma once

#include "common/chain.h"
#include "ffi/call.h"

namespace jaxops::layer_stack {

// What the handler launches, and what the engine replays.
Chain read_chain(const Call& call);

}  // namespace jaxops::layer_stack
