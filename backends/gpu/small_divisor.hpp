#pragma once

#include <bit>
#include <cstdint>

namespace retape::detail::gpu {

/// Divides numbers below 2^31 by multiplying.
class SmallDivisor {
 public:
  SmallDivisor() = default;
  explicit SmallDivisor(std::int64_t value)
      : value_(static_cast<int>(value)),
        shift_(static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)))),
        magic_(static_cast<std::uint32_t>((((std::uint64_t{1} << shift_) - value) << 32) / value + 1)) {}

  constexpr int value() const { return value_; }
  /// Leaves the quotient in x, and returns the remainder.
  constexpr int divide(int& x) const {
    const auto dividend = static_cast<std::uint32_t>(x);
    x = static_cast<int>((static_cast<std::uint32_t>(std::uint64_t{dividend} * magic_ >> 32) + dividend) >> shift_);
    return static_cast<int>(dividend) - x * value_;
  }

 private:
  int value_ = 1, shift_ = 0;
  std::uint32_t magic_ = 1;
};

}  // namespace retape::detail::gpu
