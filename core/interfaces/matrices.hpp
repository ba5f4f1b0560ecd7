#pragma once

// Views of the [batch, rows, columns] operands that Primitives::gemm takes.

#include <retape/core/interfaces/view.hpp>
#include <utility>

namespace retape::detail {

inline View transposed(View x) {
  std::swap(x.shape[1], x.shape[2]);
  std::swap(x.strides[1], x.strides[2]);
  return x;
}

inline View narrowed(View x, int axis, std::int64_t first, std::int64_t count) {
  if (!x) return x;
  x.data = x.as<std::byte>() + first * x.strides[axis] * static_cast<std::int64_t>(size_of(x.dtype));
  x.shape[axis] = count;
  return x;
}

}  // namespace retape::detail
