#pragma once

#include <nanobind/nanobind.h>

namespace jaxops {

// Adds what jaxops/_engine/ calls: pinned buffers, mailboxes and replays.
void bind_engine(nanobind::module_& module);

}  // namespace jaxops
