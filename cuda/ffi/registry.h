// Collects the handlers, so that adding an op edits no list.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "ffi/call.h"

namespace jaxops {

using Handler = void (*)(const Call&);

std::map<std::string, XLA_FFI_Handler*>& handlers();

// Runs `body`, and returns whatever it throws as an error that begins with `name`.
xla::ffi::Error reporting_errors(const char* name, const std::function<void()>& body);

// Runs `handler` on one call from XLA.
std::unique_ptr<xla::ffi::Ffi> bind(const char* name, Handler handler);

// The initialize stage of every handler. XLA runs it on all of a program's GPUs before it starts
// that program's collectives on any.
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame);

// Define one `Registered<handler>` at namespace scope for each of `OP_forward` and `OP_backward`.
// Ops that share a handler differ in kCopy.
template <Handler kHandler, int kCopy = 0>
struct Registered {
  explicit Registered(const char* name) {
    static const xla::ffi::Ffi* bound = bind(name, kHandler).release();
    handlers()[name] = [](XLA_FFI_CallFrame* frame) { return bound->Call(frame); };
  }
};

}  // namespace jaxops
