// Hands the handlers and the pinned buffers to Python.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <numeric>

#include "common/modules.h"
#include "common/pinned_buffer.h"
#include "ffi/registry.h"

namespace nb = nanobind;

namespace {

// Its stream, and its memory for DLPack: as the host sees it, and as the GPU does.
nb::tuple open_pinned_buffer(int device, const std::vector<size_t>& shape) {
  const size_t words = std::reduce(shape.begin(), shape.end(), size_t{1}, std::multiplies());
  const jaxops::PinnedBuffer buffer = [&] {
    const nb::gil_scoped_release release;
    return jaxops::open_pinned_buffer(device, words * sizeof(int32_t));
  }();
  const auto view_from = [&](int device_type, int id) {
    const nb::ndarray<nb::array_api, int32_t> view(buffer.memory, shape.size(), shape.data(), {},
                                                   nullptr, nb::dtype<int32_t>(), device_type, id);
    return nb::cast(view, nb::rv_policy::reference);
  };
  return nb::make_tuple(uintptr_t(buffer.stream), view_from(nb::device::cpu::value, 0),
                        view_from(nb::device::cuda::value, device));
}

// Fills `to` with the first bytes of `from`.
void fetch(nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu> to,
           nb::ndarray<nb::ro, nb::c_contig, nb::device::cuda> from, uintptr_t stream) {
  jaxops::require(to.nbytes() <= from.nbytes(), "fetch: the target is larger than the source");
  const nb::gil_scoped_release release;
  jaxops::fetch(to.data(), from.data(), to.nbytes(), from.device_id(), cudaStream_t(stream));
}

}  // namespace

NB_MODULE(_cuda, module) {
  module.attr("architectures") = JAXOPS_ARCHITECTURES;
  // Compute capabilities, such as 86, for which there is machine code, and for which there is PTX.
  module.attr("cubins") = nb::make_tuple(JAXOPS_CUBINS);
  module.attr("ptx") = nb::make_tuple(JAXOPS_PTX);
  module.attr("runtime_version") = CUDART_VERSION;
  module.def("driver_version", [] {
    int version = 0;
    jaxops::check(cudaDriverGetVersion(&version));
    return version;
  });
  module.attr("load_kernels") = nb::capsule(reinterpret_cast<void*>(jaxops::initialize));
  module.def("count_kernels", [] {
    const auto [all, loaded] = jaxops::count_kernels();
    return nb::make_tuple(all, loaded);
  });
  module.def("open_pinned_buffer", open_pinned_buffer);
  module.def("fetch", fetch);
  module.def("handlers", [] {
    nb::dict capsules;
    for (const auto& [name, handler] : jaxops::handlers()) {
      capsules[name.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return capsules;
  });
}
