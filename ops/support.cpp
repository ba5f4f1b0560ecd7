#include <algorithm>
#include <cmath>
#include <retape/ops/support.hpp>

namespace retape::detail {

Scalar checked_number(Scalar number, DType dtype) {
  if (is_floating(dtype)) return number;
  const auto real = number.as<double>();
  if (!number.is_integer() && !(std::trunc(real) == real && std::abs(real) < 0x1p63))
    fail<DTypeError>("{} cannot hold the number {}; convert the tensor with to()", dtype, real);
  const auto integer = number.as<std::int64_t>();
  if (real < traits(dtype).lowest || real > traits(dtype).highest)
    fail<ValueError>("{} cannot hold the number {}", dtype, integer);
  return integer;
}

bool overflows(Scalar number, DType dtype) {
  const auto real = number.as<double>();
  return std::isfinite(real) && (real < traits(dtype).lowest || real > traits(dtype).highest);
}

void check_in_range(Scalar number, DType dtype) {
  if (overflows(checked_number(number, dtype), dtype))
    fail<ValueError>("{} cannot hold the number {}", dtype, number.as<double>());
}

Scalar held_number(Scalar number, DType dtype) {
  if (!is_floating(dtype) || !overflows(number, dtype)) return checked_number(number, dtype);
  return number.as<double>() < 0 ? traits(dtype).lowest : traits(dtype).highest;
}

Tensor checked_indices(std::string_view name, const Tensor& indices) {
  if (indices.dtype() != i64 && indices.dtype() != i32)
    fail<DTypeError>("{} must be i64 or i32, not {}", name, indices.dtype());
  return indices.to(i64);
}

int check_elementwise_index(const Tensor& x, int axis, const Tensor& index) {
  axis = checked_axis(axis, x.shape());
  if (index.rank() != x.rank())
    fail<ShapeError>("index {} must have as many axes as input {}", index.shape(), x.shape());
  for (int other = 0; other < x.rank(); ++other)
    if (other != axis && index.size(other) > x.size(other))
      fail<ShapeError>("index {} is larger than input {} along axis {}", index.shape(), x.shape(), other);
  return axis;
}

void check_broadcasts_to(std::string_view name, const Tensor& x, const Shape& shape) {
  bool fits = x.rank() <= shape.rank();
  for (int axis = -x.rank(); fits && axis < 0; ++axis) fits = x.shape()[axis] == shape[axis] || x.shape()[axis] == 1;
  if (!fits) fail<ShapeError>("{} {} does not broadcast to {}", name, x.shape(), shape);
}

Shape checked_axes(const Shape& axes, const Shape& shape) {
  Shape result;
  for (const std::int64_t axis : axes) {
    if (axis < -shape.rank() || axis >= shape.rank()) fail<ShapeError>("axis {} is out of range for {}", axis, shape);
    const std::int64_t positive = axis < 0 ? axis + shape.rank() : axis;
    if (std::ranges::count(result, positive) > 0)
      fail<ShapeError>("axes {} name axis {} of {} twice", axes, positive, shape);
    result.push_back(positive);
  }
  return result;
}

Tensor empty_in_order_of(const Tensor& x) {
  if (!x.defined()) return {};
  const Shape& shape = x.shape();
  Tensor result = empty(shape, x.options());
  if (x.is_contiguous() || x.strides()[1] == 0 || x.strides()[1] >= x.strides()[2]) return result;
  return detail::alias(result, shape, {shape.product(1, 4), shape[3], shape[1] * shape[3], 1}, 0);
}

InputGradient::InputGradient(Backward& step, std::size_t input, const Shape& shape, const TensorOptions& options,
                             Accumulation kind)
    : step_(step),
      input_(input),
      tensor_(RecordedInput(step, input).accumulator(kind)),
      accumulates_(tensor_.defined()) {
  if (!accumulates_ && step.needs(input)) tensor_ = empty(shape, options);
}

void InputGradient::set_zero() const {
  if (tensor_.defined() && !accumulates_) raw_fill(tensor_, 0);
}

void InputGradient::deliver() {
  if (tensor_.defined() && !accumulates_) step_.give(input_, std::move(tensor_));
}

}  // namespace retape::detail
