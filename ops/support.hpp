#pragma once

// What the ops' sources share. Not part of the public interface.

#include <retape/autograd/record.hpp>
#include <retape/core/check.hpp>
#include <retape/core/kernels/rows.hpp>
#include <retape/core/raw.hpp>

namespace retape::detail {

/// Throws unless an integer dtype holds the number exactly.
Scalar checked_number(Scalar number, DType dtype);
/// Throws unless x's shape broadcasts to `shape`.
void check_broadcasts_to(std::string_view name, const Tensor& x, const Shape& shape);
/// Maps axes into [0, rank), and throws on one that is repeated.
Shape checked_axes(const Shape& axes, const Shape& shape);

inline TensorOptions accumulator_options(const Tensor& x) { return {accumulator_dtype(x.dtype()), x.device()}; }
/// x in the dtype in which it is accumulated, so that a composed op rounds only once.
inline Tensor widened(const Tensor& x) { return size_of(x.dtype()) == 2 ? x.to(f32) : x; }

/// Like x [batch, heads, length, dim], and with its order of heads and positions in memory, so that undoing the
/// transpose that made x copies nothing. Undefined if x is.
Tensor empty_in_order_of(const Tensor& x);

/// Gives an input of this shape the gradient of its broadcast copy.
void give_summed(Backward& step, std::size_t input, const Tensor& gradient, const Shape& shape);

/// The place for an input's gradient: its accumulator if it has one, else a new tensor, or nothing if not needed.
class InputGradient {
 public:
  InputGradient(Backward& step, std::size_t input, const Shape& shape, const TensorOptions& options);

  const Tensor& tensor() const { return tensor_; }
  bool accumulates() const { return accumulates_; }
  GradientSink sink() const { return {view(tensor_), accumulates_}; }
  /// Makes a new tensor zeros: before a kernel that only adds, or when there is nothing to write.
  void set_zero() const;
  /// Call once it is written.
  void deliver();

 private:
  Backward& step_;
  std::size_t input_;
  Tensor tensor_;
  bool accumulates_;
};

}  // namespace retape::detail
