#pragma once

// What the ops' sources share. Not part of the public interface.

#include <retape/autograd/record.hpp>
#include <retape/core/check.hpp>
#include <retape/core/raw.hpp>

namespace retape::detail {

/// Throws unless an integer dtype holds the number exactly.
Scalar checked_number(Scalar number, DType dtype);
/// Throws unless x's shape broadcasts to `shape`.
void check_broadcasts_to(std::string_view name, const Tensor& x, const Shape& shape);
/// Maps axes into [0, rank), and throws on one that is repeated.
Shape checked_axes(const Shape& axes, const Shape& shape);

/// x in the dtype in which it is accumulated, so that a composed op rounds only once.
inline Tensor widened(const Tensor& x) { return size_of(x.dtype()) == 2 ? x.to(f32) : x; }

/// Gives an input of this shape the gradient of its broadcast copy.
void give_summed(Backward& step, std::size_t input, const Tensor& gradient, const Shape& shape);

/// The input's gradient so far if the tape has one to add to, otherwise zeros; add(sum) adds this op's share.
template <class Add>
void give_by_adding(Backward& step, std::size_t input, const Shape& shape, const TensorOptions& options,
                    const Add& add) {
  if (const Tensor sum = step.accumulator(input); sum.defined()) return add(sum);
  Tensor sum = raw_full(shape, 0, options);
  add(sum);
  step.give(input, std::move(sum));
}

}  // namespace retape::detail
