#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <type_traits>

namespace retape {

enum class DType : std::uint8_t { f32, f16, bf16, f64, i64, i32, u8, boolean };
using enum DType;

constexpr std::size_t size_of(DType dtype) {
  if (dtype == f64 || dtype == i64) return 8;
  if (dtype == f32 || dtype == i32) return 4;
  return dtype == f16 || dtype == bf16 ? 2 : 1;
}
constexpr bool is_floating(DType dtype) { return dtype <= f64; }

std::string_view to_string(DType dtype);
DType parse_dtype(std::string_view name);
std::ostream& operator<<(std::ostream& out, DType dtype);

/// One f16 element. It only stores: compute in float.
struct Half {
  std::uint16_t bits;

  Half() = default;
  constexpr explicit Half(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = word & 0x7FFFFFFFU;
    std::uint32_t narrow = 0;
    if (magnitude >= 0x47800000U) {
      narrow = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
    } else if (magnitude < 0x38800000U) {
      // Adding 0.5 lets the float adder round a subnormal into the low bits.
      narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
    } else {
      narrow = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
    }
    bits = static_cast<std::uint16_t>(narrow | ((word >> 16) & 0x8000U));
  }
  constexpr explicit operator float() const {
    const std::uint32_t shifted = (bits & 0x7FFFU) << 13;
    const std::uint32_t magnitude = shifted >= 0x0F800000U
                                        ? shifted | 0x7F800000U
                                        : std::bit_cast<std::uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
    return std::bit_cast<float>(magnitude | ((bits & 0x8000U) << 16));
  }
};

/// One bf16 element. It only stores: compute in float.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  constexpr explicit BFloat16(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const bool is_nan = (word & 0x7FFFFFFFU) > 0x7F800000U;
    bits = static_cast<std::uint16_t>(is_nan ? 0x7FC0U : (word + 0x7FFFU + ((word >> 16) & 1U)) >> 16);
  }
  constexpr explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
};

template <class T>
consteval DType dtype_of() {
  if constexpr (std::is_same_v<T, float>) return f32;
  else if constexpr (std::is_same_v<T, Half>) return f16;
  else if constexpr (std::is_same_v<T, BFloat16>) return bf16;
  else if constexpr (std::is_same_v<T, double>) return f64;
  else if constexpr (std::is_same_v<T, bool>) return boolean;
  else if constexpr (std::is_same_v<T, std::uint8_t>) return u8;
  else {
    static_assert(std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) >= 4, "no dtype holds this C++ type");
    return sizeof(T) == 8 ? i64 : i32;
  }
}

/// A plain number of any arithmetic type. Integers keep all 64 bits.
class Scalar {
 public:
  constexpr Scalar() = default;
  template <class T>
    requires std::is_arithmetic_v<T>
  constexpr Scalar(T value) : real_(static_cast<double>(value)), is_integer_(std::is_integral_v<T>) {
    if constexpr (std::is_integral_v<T>) integer_ = static_cast<std::int64_t>(value);
  }

  constexpr bool is_integer() const { return is_integer_; }
  template <class T>
  constexpr T as() const {
    return is_integer_ ? static_cast<T>(integer_) : static_cast<T>(real_);
  }

 private:
  double real_ = 0;
  std::int64_t integer_ = 0;
  bool is_integer_ = true;
};

}  // namespace retape
