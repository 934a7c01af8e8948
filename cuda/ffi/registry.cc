#include "ffi/registry.h"

#include "common/modules.h"

namespace jaxops {

namespace ffi = xla::ffi;

std::map<std::string, XLA_FFI_Handler*>& handlers() {
  static std::map<std::string, XLA_FFI_Handler*> handlers;
  return handlers;
}

ffi::Error reporting_errors(const char* name, const std::function<void()>& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string(name) + ": " + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string(name) + ": " + error.what());
  }
}

std::unique_ptr<ffi::Ffi> bind(const char* name, Handler handler) {
  const auto guarded = [name, handler](cudaStream_t stream, ffi::RemainingArgs operands,
                                       ffi::RemainingRets results, ffi::Dictionary attributes) {
    return reporting_errors(name, [&] { handler(Call(stream, operands, results, attributes)); });
  };
  // No handler waits, nor allocates for buffers as XLA aligns them, so CUDA graphs can capture all.
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(guarded, {ffi::Traits::kCmdBufferCompatible});
}

XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame) {
  const auto guarded = [](ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
    return reporting_errors("jaxops could not load its kernels", load_kernels);
  };
  static const ffi::Ffi* bound = ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                                     .RemainingArgs()
                                     .RemainingRets()
                                     .Attrs()
                                     .To(guarded, {ffi::Traits::kCmdBufferCompatible})
                                     .release();
  return bound->Call(frame);
}

}  // namespace jaxops
