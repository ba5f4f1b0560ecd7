#include <optional>
#include <retape/ops/row_support.hpp>

namespace retape::detail {
namespace {

/// The distance between rows, if it is the same for all and their elements are adjacent.
std::optional<std::int64_t> row_stride(const Tensor& x) {
  const Shape &shape = x.shape(), &strides = x.strides();
  if (shape[-1] > 1 && strides[-1] != 1) return {};
  std::int64_t stride = shape[-1], rows = 1;
  for (int axis = shape.rank() - 2; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    if (rows == 1) stride = strides[axis];
    else if (strides[axis] != rows * stride) return {};
    rows *= shape[axis];
  }
  return stride;
}

}  // namespace

Rows::Rows(const Tensor& x) : owner_(x) {
  if (!x.defined()) return;
  const std::optional<std::int64_t> stride = row_stride(x);
  if (!stride) owner_ = raw_contiguous(x);
  const std::int64_t width = x.shape()[-1];
  view_ = view(owner_);
  view_.shape = {x.shape().product(0, x.rank() - 1), width};
  view_.strides = {stride.value_or(width), 1};
}

Shape leading_shape(const Tensor& x) {
  Shape shape = x.shape();
  shape.erase(-1);
  return shape;
}

void check_rows(std::string_view name, const Tensor& x) {
  check_floating(name, x);
  if (x.rank() == 0) fail<ShapeError>("{} {} needs at least one axis", name, x.shape());
}

void check_column_vector(std::string_view name, const Tensor& vector, const Tensor& x) {
  if (!vector.defined()) return;
  check_same_device("input", x, name, vector);
  if (vector.dtype() != x.dtype() && vector.dtype() != accumulator_dtype(x.dtype()))
    fail<DTypeError>("input is {} but {} is {}; it must be the same, or f32 with a 16-bit input", x.dtype(), name,
                     vector.dtype());
  if (vector.shape() != Shape{x.shape()[-1]})
    fail<ShapeError>("input {} ends in {}, so {} must be [{}], not {}", x.shape(), x.shape()[-1], name, x.shape()[-1],
                     vector.shape());
}

}  // namespace retape::detail
