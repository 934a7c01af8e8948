// The custom calls by which a program takes up a replay's result, and sends its own to the host.
#include "engine/mailbox.h"
#include "engine/replay.h"
#include "ffi/registry.h"

namespace jaxops {
namespace {

namespace ffi = xla::ffi;
using Result = ffi::Result<ffi::AnyBuffer>;

// The copy is what tells XLA that all which reads the result must come after the wait.
ffi::Error take_up(cudaStream_t stream, ffi::AnyBuffer replayed, Result out) {
  return reporting_errors("take_up", [&] {
    require(out->size_bytes() == replayed.size_bytes(), "the result must be like the operand");
    await_replays(stream);
    check(cudaMemcpyAsync(out->untyped_data(), replayed.untyped_data(), out->size_bytes(),
                          cudaMemcpyDeviceToDevice, stream));
  });
}

// Its result is the operand `from` itself.
ffi::Error send(cudaStream_t stream, ffi::AnyBuffer from, ffi::AnyBuffer mailbox, Result) {
  return reporting_errors("send", [&] {
    require(mailbox.size_bytes() == sizeof(Mailbox), "the mailbox has the wrong size");
    require(from.size_bytes() <= sizeof(Mailbox::contents), "the result is too large");
    require(is_aligned(from.untyped_data()), "the result is not aligned");
    static_cast<Mailbox*>(mailbox.untyped_data())
        ->send(from.untyped_data(), from.size_bytes(), stream);
  });
}

auto unary() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Arg<ffi::AnyBuffer>();
}

// XLA must not capture `take_up`, whose wait is for other replays each time.
XLA_FFI_DEFINE_HANDLER(kTakeUp, take_up, unary().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(kSend, send, unary().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

const bool kAreRegistered = (handlers().insert({{"take_up", kTakeUp}, {"send", kSend}}), true);

}  // namespace
}  // namespace jaxops
