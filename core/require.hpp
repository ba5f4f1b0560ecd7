#pragma once

#include <retape/core/check.hpp>
#include <retape/core/raw.hpp>

namespace retape::detail {

/// Checks that a bool tensor is true everywhere. It never waits for a GPU, and so can be captured: there, the next
/// synchronisation throws IndexError with the message.
template <class E = ValueError>
void require(const Tensor& condition, std::string_view message) {
  if (condition.numel() > 0 && !primitives(condition).holds(view(raw_contiguous(condition)), message))
    fail<E>("{}", message);
}

}  // namespace retape::detail
