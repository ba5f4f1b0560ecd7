#pragma once

// Ops that give a copy of x with some elements replaced or combined. Where several values go to one element, the last
// wins and alone gets the gradient, on every device. Indices are i64 or i32; one out of range throws IndexError.

#include <cstdint>
#include <retape/core/adl_barrier.hpp>
#include <retape/core/tensor.hpp>
#include <retape/ops/elementwise.hpp>
#include <vector>

namespace retape::adl_barrier {

/// Each element of source goes where index sends it along the axis. Source is a number, or at least as large as index.
Tensor scatter(const Tensor& x, int axis, const Tensor& index, const TensorOrNumber& source);

enum class ScatterReduction : std::uint8_t { sum, prod, mean, amax, amin };

struct ScatterReduceOptions {
  bool include_self = true;  // false: x's element counts only if nothing is sent to it
};
/// Like scatter, but reduces the values that go to the same element. Equal extremes share the gradient.
Tensor scatter_reduce(const Tensor& x, int axis, const Tensor& index, const Tensor& source, ScatterReduction reduction,
                      const ScatterReduceOptions& options = {});

/// Adds slice i of source to slice index[i] of x, along the axis.
Tensor index_add(const Tensor& x, int axis, const Tensor& index, const Tensor& source);

struct IndexPutOptions {
  bool accumulate = false;  // add the values instead of replacing
};
/// PyTorch's `x[i, j] = values`. The indices broadcast against each other, name x's first axes, and count from the back
/// if negative. A bool mask stands for its nonzero(), which reads back and cannot be captured, unless it is the only
/// index and all its places get the same values.
Tensor index_put(const Tensor& x, const std::vector<Tensor>& indices, const Tensor& values,
                 const IndexPutOptions& options = {});

}  // namespace retape::adl_barrier
