// A custom call's buffers and attributes by name, checked as they are read.
//
// jaxops/core/custom_call.py writes the other side. A buffer's dims start with the call's batch
// dims, of which the first are groups, whatever order they have in memory. A buffer that lacks a
// batch dim may hold several copies, one after another; handlers use the first.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "common/arrays.h"
#include "common/error.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

class Buffer {
 public:
  Buffer(std::string_view name, xla::ffi::AnyBuffer buffer, int64_t batch_dims);

  std::string_view name() const { return name_; }
  Dtype dtype() const;
  int64_t size() const { return buffer_.element_count(); }
  int64_t rank() const { return buffer_.dimensions().size(); }
  // Counts from the end if `axis` is negative.
  int64_t dim(int64_t axis) const;
  int64_t product(int64_t first_axis, int64_t end_axis) const;
  // This buffer, after a check that `count` dims follow the batch dims.
  const Buffer& with_own_dims(int64_t count) const;

  // The data, after a check that there are at least `count` elements of the right type.
  Array array(int64_t count, Dtype dtype) const;
  // The same if a copy has just `count` elements, which make whole batch entries.
  Array exactly(int64_t count, Dtype dtype) const;
  // `exactly`, in any float type.
  Array floats(int64_t count) const;

  void* data() const { return data_; }
  void move_to(void* data) { data_ = data; }

 private:
  std::string_view name_;
  xla::ffi::AnyBuffer buffer_;
  void* data_;
  int64_t batch_dims_;
};

class Call {
 public:
  Call(cudaStream_t stream, xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes);

  cudaStream_t stream() const { return stream_; }

  template <class T>
  T attribute(std::string_view name) const {
    auto value = attributes_.get<T>(name);
    require(value.has_value(), "the attribute ", name, " is missing or has the wrong type");
    return *value;
  }

  template <class T>
  T attribute(std::string_view name, T otherwise) const {
    return attributes_.contains(name) ? attribute<T>(name) : otherwise;
  }

  std::span<Buffer> operands() { return std::span(buffers_).first(operand_count_); }
  std::span<Buffer> results() { return std::span(buffers_).subspan(operand_count_); }

  bool has(std::string_view name) const;
  const Buffer& operator[](std::string_view name) const;

  int64_t batch_dims() const { return batch_dims_; }
  // The entries along the batch dims of `data`, but for the last `skipped` of those.
  Batch batch(const Buffer& data, int skipped = 0) const;

  // Like `Buffer::exactly`, but null if the call has no such buffer.
  Array optional(std::string_view name, int64_t count, Dtype dtype) const;

  // A float weight with `size` elements for each group, or for all of them.
  Weight weight(std::string_view name, const Batch& batch, int64_t size) const;
  Weight weight(std::string_view name, const Batch& batch, int64_t size, Dtype dtype) const;
  // The gradient of a weight for each group, in any float type, or null if it is not wanted. Spare
  // copies are zeroed, since the caller adds them all up.
  Weight gradient(std::string_view name, const Batch& batch, int64_t size) const;

 private:
  void add_name(std::string_view& names, xla::ffi::AnyBuffer buffer);

  cudaStream_t stream_;
  xla::ffi::Dictionary attributes_;
  std::vector<Buffer> buffers_;  // the operands, then the results
  size_t operand_count_;
  int64_t group_dims_, batch_dims_;
};

}  // namespace jaxops
