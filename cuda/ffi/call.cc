#include "ffi/call.h"

#include <algorithm>

namespace jaxops {

namespace ffi = xla::ffi;

// More than any GPU holds, and so far below 2^63 that sizes can be multiplied by small numbers.
constexpr int64_t kMaxElements = int64_t{1} << 40;

Buffer::Buffer(std::string_view name, ffi::AnyBuffer buffer, int64_t batch_dims)
    : name_(name), buffer_(buffer), data_(buffer.untyped_data()), batch_dims_(batch_dims) {
  require(rank() >= batch_dims, name, " has ", rank(), " dims, but batch_dims is ", batch_dims);
  int64_t elements = 1;
  for (int64_t dim : buffer.dimensions()) {
    require(dim > 0, name, " is empty");
    require(dim <= kMaxElements / elements, name, " has more than ", kMaxElements, " elements");
    elements *= dim;
  }
  require(data_ != nullptr, name, " is a null pointer");
  require(reinterpret_cast<uintptr_t>(data_) % bytes_of(1, dtype()) == 0, name,
          " must start at a multiple of its elements' size");
}

Dtype Buffer::dtype() const {
  switch (buffer_.element_type()) {
    case ffi::F32:
      return Dtype::kFloat32;
    case ffi::F16:
      return Dtype::kFloat16;
    case ffi::BF16:
      return Dtype::kBfloat16;
    case ffi::F8E4M3FN:
      return Dtype::kFloat8;
    case ffi::S8:
      return Dtype::kInt8;
    case ffi::S32:
      return Dtype::kInt32;
    case ffi::U32:
      return Dtype::kUint32;
    default:
      refuse(name_, " has the dtype ", buffer_.element_type(), ", which no kernel takes");
  }
}

int64_t Buffer::dim(int64_t axis) const {
  require(-rank() <= axis && axis < rank(), name_, " has too few dims: ", rank());
  return buffer_.dimensions()[axis < 0 ? axis + rank() : axis];
}

int64_t Buffer::product(int64_t first_axis, int64_t end_axis) const {
  int64_t product = 1;
  for (int64_t axis = first_axis; axis < end_axis; ++axis) product *= dim(axis);
  return product;
}

const Buffer& Buffer::with_own_dims(int64_t count) const {
  require(rank() == batch_dims_ + count, name_, " must have ", batch_dims_ + count,
          " dims, but has ", rank());
  return *this;
}

Array Buffer::array(int64_t count, Dtype expected) const {
  require(dtype() == expected, name_, " has the wrong dtype: ", buffer_.element_type());
  require(0 <= count && count <= size(), name_, " needs ", count, " elements, but has ", size());
  return {data_, expected};
}

Array Buffer::exactly(int64_t count, Dtype expected) const {
  const Array first = array(count, expected);
  require(count > 0 && size() % count == 0 && count % product(batch_dims_, rank()) == 0, name_,
          " has dims that do not fit the other buffers', which call for ", count, " elements");
  return first;
}

Array Buffer::floats(int64_t count) const {
  const bool is_half = dtype() == Dtype::kFloat16 || dtype() == Dtype::kBfloat16;
  return exactly(count, is_half ? dtype() : Dtype::kFloat32);
}

Call::Call(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
           ffi::Dictionary attributes)
    : stream_(stream),
      attributes_(attributes),
      operand_count_(operands.size()),
      group_dims_(attribute<int64_t>("group_dims")),
      batch_dims_(attribute<int64_t>("batch_dims")) {
  require(0 <= group_dims_ && group_dims_ <= batch_dims_, "group_dims must be 0 to batch_dims");
  buffers_.reserve(operands.size() + results.size());
  auto names = attribute<std::string_view>("operand_names");
  for (size_t index = 0; index < operands.size(); ++index) {
    auto operand = operands.get<ffi::AnyBuffer>(index);
    require(operand.has_value(), "operand ", index, " is not an array");
    add_name(names, *operand);
  }
  require(names.empty(), "the operands ", names, " are named, but missing");
  names = attribute<std::string_view>("result_names");
  for (size_t index = 0; index < results.size(); ++index) {
    auto result = results.get<ffi::AnyBuffer>(index);
    require(result.has_value(), "result ", index, " is not an array");
    add_name(names, **result);
  }
  require(names.empty(), "the results ", names, " are named, but missing");
}

// Gives `buffer` the first of the space-separated `names`, and takes it off.
void Call::add_name(std::string_view& names, ffi::AnyBuffer buffer) {
  require(!names.empty(), "there are more buffers than names");
  const std::string_view name = names.substr(0, names.find(' '));
  names.remove_prefix(std::min(name.size() + 1, names.size()));
  require(!has(name), "two buffers have the name ", name);
  buffers_.emplace_back(name, buffer, batch_dims_);
}

bool Call::has(std::string_view name) const {
  return std::ranges::find(buffers_, name, &Buffer::name) != buffers_.end();
}

const Buffer& Call::operator[](std::string_view name) const {
  const auto found = std::ranges::find(buffers_, name, &Buffer::name);
  require(found != buffers_.end(), "the buffer ", name, " is missing");
  return *found;
}

Batch Call::batch(const Buffer& data, int skipped) const {
  require(group_dims_ <= batch_dims_ - skipped, "batch_dims is too low for ", data.name());
  return {data.product(0, group_dims_), data.product(group_dims_, batch_dims_ - skipped)};
}

Array Call::optional(std::string_view name, int64_t count, Dtype dtype) const {
  return has(name) ? (*this)[name].exactly(count, dtype) : Array{};
}

Weight Call::weight(std::string_view name, const Batch& batch, int64_t size) const {
  return weight(name, batch, size, (*this)[name].floats(size).dtype);
}

Weight Call::weight(std::string_view name, const Batch& batch, int64_t size, Dtype dtype) const {
  // A shared weight that has as many copies as there are groups reads the same either way.
  const Buffer& buffer = (*this)[name];
  const bool is_grouped = buffer.product(0, group_dims_) == batch.groups;
  return {buffer.exactly(is_grouped ? batch.groups * size : size, dtype),
          is_grouped ? bytes_of(size, dtype) : 0};
}

Weight Call::gradient(std::string_view name, const Batch& batch, int64_t size) const {
  if (!has(name)) return {};
  const Buffer& buffer = (*this)[name];
  const int64_t kept = batch.groups * size;
  const Array first = buffer.floats(kept);
  if (const int64_t spare = buffer.size() - kept)
    check(cudaMemsetAsync((first + kept).data, 0, bytes_of(spare, first.dtype), stream_));
  return {first, bytes_of(size, first.dtype)};
}

}  // namespace jaxops
