#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <retape/core/tensor.hpp>
#include <type_traits>

namespace retape {

/// One axis or a list of axes. Left out, or written {}, it means all of them.
struct Axes {
  Axes() = default;
  Axes(int axis) : list(Shape{axis}) {}
  /// max(x, 0.5) must not reduce over axis 0; maximum() compares with a number.
  template <class T>
    requires std::is_floating_point_v<T>
  Axes(T) = delete;
  Axes(std::initializer_list<std::int64_t> axes) : list(Shape(axes)) {}
  Axes(const Shape& axes) : list(axes) {}

  std::optional<Shape> list;
};

struct ReduceOptions {
  bool keepdim = false;
};

/// Integers and bools are summed as i64.
Tensor sum(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor mean(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
/// Only the values, like PyTorch's amax: equal maxima share the gradient.
Tensor max(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor min(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
/// The first index wins a tie. Over several axes it is an index into those axes, flattened.
Tensor argmax(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor argmin(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor logsumexp(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor all(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor any(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});

struct VarOptions {
  std::int64_t correction = 1;  // subtracted from the count
  bool keepdim = false;
};
Tensor var(const Tensor& x, const Axes& axes = {}, const VarOptions& options = {});

/// Integers and bools are summed as i64.
Tensor cumsum(const Tensor& x, int axis);

struct TopkOptions {
  int axis = -1;
  bool largest = true;
};
struct TopkResult {
  Tensor values, indices;
};
/// In order. NaN counts as largest, and the lower index wins a tie.
TopkResult topk(const Tensor& x, std::int64_t k, const TopkOptions& options = {});

}  // namespace retape
