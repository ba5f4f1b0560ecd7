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
  const std::int64_t lowest = dtype == i32 ? INT32_MIN : 0;
  const std::int64_t highest = dtype == i32 ? INT32_MAX : (dtype == u8 ? UINT8_MAX : 1);
  if (dtype != i64 && (integer < lowest || integer > highest))
    fail<ValueError>("{} cannot hold the number {}", dtype, integer);
  return integer;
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

}  // namespace retape::detail
