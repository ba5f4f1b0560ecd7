#pragma once

// What the fused row ops share. Not a public header.

#include <retape/ops/support.hpp>

namespace retape::detail {

inline RowKernels& row_kernels(const Tensor& x) { return backend(x).rows(); }

/// A tensor as the [rows, width] that kernels take. It is copied only if its strides do not allow that.
class Rows {
 public:
  explicit Rows(const Tensor& x);
  operator const View&() const { return view_; }
  std::int64_t stride() const { return view_.strides[0]; }

 private:
  Tensor owner_;
  View view_;
};

/// x's shape without its last axis.
Shape leading_shape(const Tensor& x);

/// A floating tensor with a last axis.
void check_rows(std::string_view name, const Tensor& x);
/// An optional vector with one element for each column of x, in x's dtype or f32.
void check_column_vector(std::string_view name, const Tensor& vector, const Tensor& x);

}  // namespace retape::detail
