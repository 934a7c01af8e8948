// Hands the handlers and the engine's parts to Python.
#include <nanobind/nanobind.h>

#include "common/modules.h"
#include "engine/bindings.h"
#include "ffi/registry.h"

namespace nb = nanobind;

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
  jaxops::bind_engine(module);
  module.def("handlers", [] {
    nb::dict capsules;
    for (const auto& [name, handler] : jaxops::handlers()) {
      capsules[name.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return capsules;
  });
}
