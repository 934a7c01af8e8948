// Division by a number that the host knows, in three instructions instead of about twenty.
#pragma once

#include <bit>
#include <cstdint>

namespace jaxops {

// It must be above 0. Both it and what it divides must be below 2^31.
class Divisor {
 public:
  Divisor() : Divisor(1) {}
  explicit Divisor(uint64_t value)
      : value_(value),
        shift_(std::bit_width(value_ - 1)),
        multiplier_((((uint64_t{1} << shift_) - value) << 32) / value + 1) {}

  __device__ uint32_t value() const { return value_; }

  __device__ friend uint32_t operator/(uint32_t n, const Divisor& by) {
    return (__umulhi(n, by.multiplier_) + n) >> by.shift_;
  }
  __device__ friend uint32_t operator%(uint32_t n, const Divisor& by) {
    return n - n / by * by.value_;
  }

 private:
  uint32_t value_, shift_, multiplier_;
};

}  // namespace jaxops
