// A call that comes straight from Python, laid out as XLA would, so that handlers read it alike.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>

#include "ffi/call.h"

namespace jaxops {

struct DirectCall {
  struct Array {
    XLA_FFI_DataType dtype;
    void* data;
    std::vector<int64_t> dims;
  };
  using Attribute = std::variant<bool, int64_t, float, std::string>;

  std::vector<Array> operands, results;
  std::map<std::string, Attribute> attributes;

  // The `Call` has no stream, and lasts until `read` returns.
  void visit(const std::function<void(const Call&)>& read);
};

}  // namespace jaxops
