#pragma once

// The C++ types behind dtypes.

#include <cstdint>
#include <retape/core/dtype.hpp>
#include <type_traits>

namespace retape::detail::cpu {

/// The type in which floating elements are computed.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// Calls action(T{}) with the element type of a floating dtype.
template <class Action>
void with_floating_type(DType dtype, const Action& action) {
  if (dtype == f32) action(float{});
  else if (dtype == f16) action(Half{});
  else if (dtype == bf16) action(BFloat16{});
  else action(double{});
}

template <class Action>
void with_type(DType dtype, const Action& action) {
  if (is_floating(dtype)) with_floating_type(dtype, action);
  else if (dtype == i64) action(std::int64_t{});
  else if (dtype == i32) action(std::int32_t{});
  else if (dtype == u8) action(std::uint8_t{});
  else action(bool{});
}

/// Converts `count` elements between any two dtypes; fast between f32 and the 16-bit ones, with unit strides.
void convert_run(void* out, DType out_dtype, std::int64_t out_stride, const void* in, DType in_dtype,
                 std::int64_t in_stride, std::int64_t count);

}  // namespace retape::detail::cpu
