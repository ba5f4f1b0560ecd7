#include <algorithm>
#include <ostream>
#include <retape/core/check.hpp>
#include <retape/core/shape.hpp>

namespace retape {
namespace {

void check_rank(std::size_t rank) {
  if (rank > kMaxRank) detail::fail<ShapeError>("{} axes are more than the limit of {}", rank, kMaxRank);
}

}  // namespace

Shape::Shape(std::span<const std::int64_t> sizes) : rank_(static_cast<int>(sizes.size())) {
  check_rank(sizes.size());
  std::copy(sizes.begin(), sizes.end(), sizes_.begin());
}

// As with unsqueeze, the new size lies at `axis` afterwards, so -1 appends.
void Shape::insert(int axis, std::int64_t size) {
  if (axis < -rank_ - 1 || axis > rank_) detail::fail<ShapeError>("a new axis {} is out of range for {}", axis, *this);
  check_rank(rank_ + 1);
  if (axis < 0) axis += rank_ + 1;
  for (int i = rank_++; i > axis; --i) sizes_[i] = sizes_[i - 1];
  sizes_[axis] = size;
}

void Shape::erase(int axis) {
  for (int i = detail::checked_axis(axis, *this) + 1; i < rank_; ++i) sizes_[i - 1] = sizes_[i];
  sizes_[--rank_] = 0;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (int axis = 0; axis < shape.rank(); ++axis) text += (axis > 0 ? ", " : "") + std::to_string(shape[axis]);
  return text + "]";
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << to_string(shape); }

namespace detail {

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

bool is_contiguous(const Shape& shape, const Shape& strides) {
  std::int64_t expected = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return shape.numel() == 0;
    expected *= shape[axis];
  }
  return true;
}

int checked_axis(int axis, const Shape& shape) {
  if (axis < -shape.rank() || axis >= shape.rank()) fail<ShapeError>("axis {} is out of range for {}", axis, shape);
  return axis < 0 ? axis + shape.rank() : axis;
}

void check_sizes(const Shape& shape) {
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 59;
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) fail<ShapeError>("shape {} has the negative size {}", shape, size);
    if (__builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count) || count > kMaxElements)
      fail<ShapeError>("shape {} has more elements than the limit of 2^59", shape);
  }
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.rank() >= b.rank() ? a : b;
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis) {
    if (a[axis] != b[axis] && a[axis] != 1 && b[axis] != 1)
      fail<ShapeError>("shapes {} and {} do not broadcast: {} against {}", a, b, a[axis], b[axis]);
    result[axis] = a[axis] == 1 ? b[axis] : a[axis];
  }
  return result;
}

}  // namespace detail
}  // namespace retape
