#pragma once

// Loops over contiguous elements of one dtype. The primitives bring all other layouts and dtypes to these in blocks.

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <cwchar>
#include <retape/backends/cpu/elements.hpp>
#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::cpu {

/// out[i] = f(a[i], b[i]). out may be a or b.
using SpanKernel = void (*)(void* out, const void* a, const void* b, std::int64_t count);

/// f32, f64 or i64: the dtypes that span kernels take.
constexpr DType compute_dtype(DType dtype) { return is_floating(dtype) ? accumulator_dtype(dtype) : i64; }

SpanKernel unary_kernel(UnaryOp op, DType dtype);
/// a is the output's gradient, and b what was saved.
SpanKernel unary_backward_kernel(UnaryOp op, DType dtype);
SpanKernel binary_kernel(BinaryOp op, DType dtype);

/// Rows of floats. One input may have a column stride of 0.
using TileKernel = void (*)(const TileView& out, const TileView& a, const TileView& b, std::int64_t columns,
                            std::int64_t rows);
inline constexpr std::int64_t kWidestVector = 16;
/// For rows of at least kWidestVector columns. Null unless the op is a few instructions.
TileKernel binary_tile_kernel(BinaryOp op);

/// Sums each of some contiguous rows of n elements, without the pairwise order that long rows need.
void sum_rows(float* totals, const float* in, std::int64_t rows, std::int64_t n);
void compare_run(CompareOp op, bool* out, const void* a, const void* b, DType dtype, std::int64_t count);
/// out = condition ? a : b, with a bool condition.
void choose_run(void* out, const void* condition, const void* a, const void* b, DType dtype, std::int64_t count);
void fill_run(void* out, DType dtype, std::int64_t stride, Scalar value, std::int64_t count);

/// out[i] = value. The C library's fills have the CPU's widest stores, which the caller may not be compiled for.
template <class T>
void fill_dense(T* out, T value, std::int64_t count) {
  constexpr std::int64_t kWorthACall = 64;
  constexpr std::array<char, sizeof(T)> kZero{};
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  if (count > kWorthACall && bytes == kZero) {
    std::memset(static_cast<void*>(out), 0, count * sizeof(T));
    return;
  }
  if constexpr (sizeof(T) == sizeof(wchar_t)) {
    if (count > kWorthACall) {
      std::wmemset(static_cast<wchar_t*>(static_cast<void*>(out)), std::bit_cast<wchar_t>(value), count);
      return;
    }
  }
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) out[i] = value;
}

/// Room for kSize elements of any dtype, small enough for the stack and the first cache.
struct alignas(64) Block {
  static constexpr std::int64_t kSize = 512;
  std::array<std::byte, kSize * 8> bytes;

  template <class T = void>
  T* data() {
    return static_cast<T*>(static_cast<void*>(bytes.data()));
  }
  /// Returns up to kSize elements as a contiguous span of `dtype`: `in` itself if it is such a span, otherwise a copy
  /// in this block.
  const void* read(DType dtype, const void* in, DType in_dtype, std::int64_t stride, std::int64_t count);
};

inline void* element(const View& view, std::int64_t offset) {
  return view.as<std::byte>() + offset * static_cast<std::int64_t>(size_of(view.dtype));
}

}  // namespace retape::detail::cpu
