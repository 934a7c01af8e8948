#include "ffi/direct_call.h"

#include <deque>

namespace jaxops {

namespace ffi = xla::ffi;

void DirectCall::visit(const std::function<void(const Call&)>& read) {
  // XLA's structs point to each other, and a deque's elements never move.
  std::deque<XLA_FFI_Buffer> buffers;
  std::deque<XLA_FFI_Scalar> scalars;
  std::deque<XLA_FFI_ByteSpan> texts;
  const auto listed = [&](std::vector<Array>& arrays) {
    std::vector<void*> list;
    for (auto& [dtype, data, dims] : arrays) {
      buffers.push_back({.dtype = dtype, .data = data, .rank = ssize(dims), .dims = dims.data()});
      list.push_back(&buffers.back());
    }
    return list;
  };
  const auto span_of = [&](const std::string& text) {
    texts.push_back({text.data(), text.size()});
    return &texts.back();
  };

  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<XLA_FFI_AttrType> kinds;
  std::vector<void*> values;
  const auto add_value = [&]<class T>(T& value) {
    if constexpr (std::is_same_v<T, std::string>) {
      kinds.push_back(XLA_FFI_AttrType_STRING), values.push_back(span_of(value));
    } else {
      scalars.push_back({ffi::internal::NativeTypeToCApiDataType<T>(), &value});
      kinds.push_back(XLA_FFI_AttrType_SCALAR), values.push_back(&scalars.back());
    }
  };
  for (auto& [name, value] : attributes) {  // XLA too sorts them by name.
    names.push_back(span_of(name));
    std::visit(add_value, value);
  }

  std::vector<void*> in = listed(operands), out = listed(results);
  std::vector in_kinds(in.size(), XLA_FFI_ArgType_BUFFER);
  std::vector out_kinds(out.size(), XLA_FFI_RetType_BUFFER);
  const XLA_FFI_Args args{.size = ssize(in), .types = in_kinds.data(), .args = in.data()};
  const XLA_FFI_Rets rets{.size = ssize(out), .types = out_kinds.data(), .rets = out.data()};
  const XLA_FFI_Attrs attrs{
      .size = ssize(names), .types = kinds.data(), .names = names.data(), .attrs = values.data()};
  read(Call(nullptr, {&args, 0}, {&rets, 0}, ffi::Dictionary(&attrs)));
}

}  // namespace jaxops
