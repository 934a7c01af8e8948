#include "engine/bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <numeric>

#include "engine/mailbox.h"
#include "engine/pinned_buffer.h"
#include "engine/replay.h"
#include "ffi/direct_call.h"
#include "layer_stack/handler.h"

namespace jaxops {
namespace {

namespace nb = nanobind;
using HostBytes = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;
using AnyArray = nb::ndarray<nb::ro, nb::c_contig>;

// Its memory for DLPack: as the host sees it, and as the GPU does.
nb::tuple views_of(void* memory, int device, const std::vector<size_t>& shape) {
  const auto view_from = [&](int device_type, int id) {
    const nb::ndarray<nb::array_api, int32_t> view(memory, shape.size(), shape.data(), {}, nullptr,
                                                   nb::dtype<int32_t>(), device_type, id);
    return nb::cast(view, nb::rv_policy::reference);
  };
  return nb::make_tuple(view_from(nb::device::cpu::value, 0),
                        view_from(nb::device::cuda::value, device));
}

// A batch's int32 inputs, and a mailbox for its result.
struct Slot {
  int device;
  std::vector<size_t> shape;
  PinnedBuffer buffer;

  Slot(int device, std::vector<size_t> shape) : device(device), shape(shape) {
    const size_t words = std::reduce(shape.begin(), shape.end(), size_t{1}, std::multiplies());
    buffer = open_pinned_buffer(device, sizeof(Mailbox) + words * sizeof(int32_t));
    empty();
  }

  Mailbox* mailbox() const { return static_cast<Mailbox*>(buffer.memory); }
  void empty() { std::memset(mailbox()->flags, 0, sizeof(Mailbox::flags)); }

  bool receive(const HostBytes& to) const {
    require(to.nbytes() <= sizeof(Mailbox::contents), "the target is larger than a mailbox");
    const nb::gil_scoped_release release;
    return mailbox()->receive(to.data(), to.nbytes());
  }

  // Fills `to` with the first bytes of `from`.
  void fetch(const HostBytes& to, const AnyArray& from) const {
    require(to.nbytes() <= from.nbytes(), "the target is larger than the source");
    const nb::gil_scoped_release release;
    jaxops::fetch(to.data(), from.data(), to.nbytes(), device, buffer.stream);
  }
};

XLA_FFI_DataType type_of(const AnyArray& array) {
  using nb::dlpack::dtype_code;
  const auto is = [&](dtype_code code, int bits) {
    return array.dtype().code == uint8_t(code) && array.dtype().bits == bits;
  };
  if (is(dtype_code::Int, 32)) return XLA_FFI_DataType_S32;
  if (is(dtype_code::Float, 32)) return XLA_FFI_DataType_F32;
  if (is(dtype_code::Float, 16)) return XLA_FFI_DataType_F16;
  return is(dtype_code::Bfloat, 16) ? XLA_FFI_DataType_BF16 : XLA_FFI_DataType_INVALID;
}

std::vector<DirectCall::Array> described(const std::vector<AnyArray>& arrays) {
  std::vector<DirectCall::Array> list;
  for (const AnyArray& x : arrays) {
    const std::vector<int64_t> dims(x.shape_ptr(), x.shape_ptr() + x.ndim());
    list.push_back({type_of(x), const_cast<void*>(x.data()), dims});
  }
  return list;
}

// It holds its arrays through DLPack, so their memory stays even if Python deletes them.
struct StackReplay {
  std::vector<AnyArray> operands, results;
  Replay replay;

  StackReplay(int device, std::vector<AnyArray> operands, std::vector<AnyArray> results,
              std::map<std::string, DirectCall::Attribute> attributes)
      : operands(operands), results(results), replay(device, [&] {
          Chain chain;
          DirectCall{described(operands), described(results), attributes}.visit(
              [&](const Call& call) { chain = layer_stack::read_chain(call); });
          return chain;
        }) {}
};

}  // namespace

void bind_engine(nb::module_& module) {
  // A daemon thread may hold one of these until the process ends.
  nb::set_leak_warnings(false);
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  module.attr("mailbox_bytes") = sizeof(Mailbox::contents);
  nb::class_<Slot>(module, "Slot")
      .def(nb::init<int, std::vector<size_t>>(), WithoutGil())
      .def("stream", [](const Slot& slot) { return uintptr_t(slot.buffer.stream); })
      .def("inputs",
           [](const Slot& slot) { return views_of(slot.mailbox() + 1, slot.device, slot.shape); })
      .def("mailbox",
           [](const Slot& slot) {
             return views_of(slot.mailbox(), slot.device, {sizeof(Mailbox) / sizeof(int32_t)});
           })
      .def("empty", &Slot::empty)
      .def("receive", &Slot::receive)
      .def("fetch", &Slot::fetch);

  nb::class_<StackReplay>(module, "StackReplay")
      .def(nb::init<int, std::vector<AnyArray>, std::vector<AnyArray>,
                    std::map<std::string, DirectCall::Attribute>>(),
           WithoutGil())
      .def("launch", [](const StackReplay& stack) { stack.replay.launch(); });
}

}  // namespace jaxops
