#pragma once

// What the fused row ops share. Not a public header.

#include <retape/core/kernels/rows.hpp>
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
TensorOptions accumulator_options(const Tensor& x);

/// A floating tensor with a last axis.
void check_rows(std::string_view name, const Tensor& x);
/// An optional vector with one element for each column of x, in x's dtype or f32.
void check_column_vector(std::string_view name, const Tensor& vector, const Tensor& x);

/// The place for an input's gradient: its accumulator if it has one, else a new tensor, or nothing if not needed.
class InputGradient {
 public:
  InputGradient(Backward& backward, std::size_t input, const Shape& shape, const TensorOptions& options);

  const Tensor& tensor() const { return tensor_; }
  GradientSink sink() const { return {view(tensor_), accumulates_}; }
  /// For when there are no rows to sum over.
  void set_zero() const;
  /// Call once it is written.
  void deliver();

 private:
  Backward& backward_;
  std::size_t input_;
  Tensor tensor_;
  bool accumulates_;
};

}  // namespace retape::detail
