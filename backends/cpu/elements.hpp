#pragma once

// The C++ types behind dtypes.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <retape/core/dtype.hpp>
#include <retape/core/error.hpp>
#include <type_traits>

namespace retape::detail::cpu {

/// The type in which floating elements are computed.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// Calls action(T{}) with the dtype's element type.
template <class Action>
void with_type(DType dtype, const Action& action) {
  switch (dtype) {
    case f32: action(float{}); break;
    case f16: action(Half{}); break;
    case bf16: action(BFloat16{}); break;
    case f64: action(double{}); break;
    case i64: action(std::int64_t{}); break;
    case i32: action(std::int32_t{}); break;
    case u8: action(std::uint8_t{}); break;
    case boolean: action(bool{}); break;
  }
}

/// The same for a dtype that an op has checked to be floating.
template <class Action>
void with_floating_type(DType dtype, const Action& action) {
  with_type(dtype, [&]<class T>(T zero) {
    if constexpr (is_floating(dtype_of<T>())) action(zero);
    else throw DTypeError("a floating kernel was given integers");
  });
}

/// The same with the type in which the dtype is computed: float, double or std::int64_t.
template <class Action>
void with_compute_type(DType dtype, const Action& action) {
  with_type(dtype,
            [&]<class T>(T) { action(std::conditional_t<std::is_integral_v<T>, std::int64_t, Accumulator<T>>{}); });
}

/// Converts `count` elements between any two dtypes; fast between f32 and the 16-bit ones, with unit strides.
void convert_run(void* out, DType out_dtype, std::int64_t out_stride, const void* in, DType in_dtype,
                 std::int64_t in_stride, std::int64_t count);

/// Rows of elements, with any strides.
struct TileView {
  void* data;
  DType dtype;
  std::int64_t column_stride, row_stride;

  void* row(std::int64_t index) const {
    return static_cast<char*>(data) + index * row_stride * static_cast<std::int64_t>(size_of(dtype));
  }
  bool is_one_run(std::int64_t columns, std::int64_t rows) const {
    return rows == 1 || row_stride == columns * column_stride;
  }
};
/// convert_run for each row, or for each column if the rows are short.
void convert_tile(const TileView& out, const TileView& in, std::int64_t columns, std::int64_t rows);

/// memmove. For long runs glibc uses `rep movsb`, which on AMD's Zen 3 and 4 is several times slower if the destination
/// starts a few bytes after the source within a page, as in a roll or a pad. Such runs go in pieces too short for it.
inline void move_bytes(void* to, const void* from, std::size_t bytes) {
  constexpr std::size_t kPage = 4096, kPiece = 2048;
  const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
  const std::size_t piece = ahead >= bytes && (ahead - 1) % kPage < 64 ? kPiece : bytes;
  for (std::size_t done = 0; done < bytes; done += piece)
    std::memmove(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, std::min(piece, bytes - done));
}

}  // namespace retape::detail::cpu
