// pad(), which ops/shaping.hpp declares.

#include <algorithm>
#include <retape/core/memory_order.hpp>
#include <retape/ops/composing.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/shaping.hpp>

namespace retape {
namespace {

using namespace detail;

int padded_axes(const Tensor& x, const std::vector<std::int64_t>& padding) {
  const auto pairs = static_cast<int>(padding.size() / 2);
  if (padding.size() % 2 != 0 || pairs > x.rank())
    fail<ShapeError>("{} amounts of padding are not pairs for the last axes of {}", padding.size(), x.shape());
  return pairs;
}

void check_border(const Tensor& x, int axis, std::int64_t count, PadMode mode) {
  const std::int64_t size = x.size(axis);
  const std::int64_t most =
      mode == PadMode::reflect ? size - 1 : (mode == PadMode::circular || size == 0 ? size : count);
  if (count > 0 && count > most)
    fail<ShapeError>("axis {} of {} can give at most {} elements of padding in this mode, not {}", axis, x.shape(),
                     std::max<std::int64_t>(most, 0), count);
}

/// What goes before, or after, x along an axis.
Tensor border(const Tensor& x, int axis, std::int64_t count, bool is_before, PadMode mode) {
  const std::int64_t size = x.size(axis);
  if (mode == PadMode::circular) return is_before ? x.slice(axis, size - count, size) : x.slice(axis, 0, count);
  if (mode == PadMode::reflect) {
    const Tensor strip = is_before ? x.slice(axis, 1, count + 1) : x.slice(axis, size - 1 - count, size - 1);
    return count == 1 ? strip : flip(strip, {axis});
  }
  Shape shape = x.shape();
  shape[axis] = count;
  return (is_before ? x.slice(axis, 0, 1) : x.slice(axis, size - 1, size)).expand(shape);
}

/// Pads one axis after another, by copying whole runs.
Tensor with_borders(const Tensor& x, const std::vector<std::int64_t>& padding, PadMode mode) {
  Tensor y = x;
  for (int axis = -padded_axes(x, padding); axis < 0; ++axis) {
    const std::int64_t before = padding[-2 * axis - 2], after = padding[-2 * axis - 1];
    std::vector<Tensor> parts{y};
    if (before > 0) parts.insert(parts.begin(), border(y, axis, before, true, mode));
    if (after > 0) parts.push_back(border(y, axis, after, false, mode));
    if (parts.size() > 1) y = cat(parts, axis);
  }
  return y;
}

/// The same with no history, and with x copied only once: the borders are filled in from the result's own interior.
Tensor filled_with_borders(const Tensor& x, const std::vector<std::int64_t>& padding, PadMode mode) {
  const int pairs = padded_axes(x, padding);
  const auto amount = [&](int axis, int side) { return std::max<std::int64_t>(padding[-2 * axis - 2 + side], 0); };
  Shape shape = x.shape();
  for (int axis = -pairs; axis < 0; ++axis) shape[axis] += amount(axis, 0) + amount(axis, 1);
  std::vector<Tensor> nested{empty(shape, x.options())};  // each is the interior of the one before, along one axis
  for (int axis = -pairs; axis < 0; ++axis)
    nested.push_back(nested.back().slice(axis, amount(axis, 0), amount(axis, 0) + x.size(axis)));
  raw_copy(nested.back(), x);
  for (int axis = -1; axis >= -pairs; --axis) {
    for (const int side : {0, 1}) {
      const std::int64_t count = amount(axis, side), first = side == 0 ? 0 : shape[axis] - count;
      if (count > 0)
        raw_copy(nested[pairs + axis].slice(axis, first, first + count),
                 border(nested[pairs + axis + 1], axis, count, side == 0, mode));
    }
  }
  return nested.front();
}

/// Pads in one gather.
Tensor gathered_with_borders(const Tensor& x, const std::vector<std::int64_t>& padding, PadMode mode) {
  std::vector<Tensor> lists;
  for (int axis = -padded_axes(x, padding); axis < 0; ++axis) {
    const std::int64_t size = x.size(axis), last = size - 1;
    const Tensor places = arange(-std::max<std::int64_t>(padding[-2 * axis - 2], 0),
                                 size + std::max<std::int64_t>(padding[-2 * axis - 1], 0), 1, {.device = x.device()});
    if (mode == PadMode::circular)
      lists.push_back(where(places < 0, places + size, where(places > last, places - size, places)));
    else if (mode == PadMode::replicate) lists.push_back(clamp(places, 0, last));
    else lists.push_back(maximum(minimum(places, 2 * last - places), -places));
  }
  return remapped(x, x.rank() - static_cast<int>(lists.size()), lists);
}

}  // namespace

Tensor pad(const Tensor& x, const std::vector<std::int64_t>& padding, Scalar value) {
  const OpScope scope("pad");
  const int pairs = padded_axes(x, padding);
  Shape shape = x.shape(), starts = shape;
  Tensor kept = x;
  for (int axis = -1; axis >= -pairs; --axis) {
    constexpr std::int64_t kFar = std::int64_t{1} << 60;  // beyond any size, and safe to add
    const std::int64_t before = std::clamp(padding[-2 * axis - 2], -kFar, kFar);
    const std::int64_t after = std::clamp(padding[-2 * axis - 1], -kFar, kFar);
    const std::int64_t start = std::max<std::int64_t>(-before, 0),
                       stop = shape[axis] + std::min<std::int64_t>(after, 0);
    if (start > stop)
      fail<ShapeError>("padding {} and {} crops more than axis {} of {} holds", before, after, axis, x.shape());
    kept = kept.slice(axis, start, stop);
    starts[axis] = before + start;
    shape[axis] += before + after;
  }
  const auto interior = [pairs, starts, sizes = kept.shape()](Tensor whole) {
    for (int axis = -pairs; axis < 0; ++axis) whole = whole.slice(axis, starts[axis], starts[axis] + sizes[axis]);
    return whole;
  };
  const bool skips_fill = shape == kept.shape() && !x.device().is_gpu();
  Tensor y = is_channels_last(x) ? empty_channels_last(shape, x.options()).fill_(value)
             : skips_fill        ? empty(shape, x.options())
                                 : full(shape, value, x.options());
  raw_copy(interior(y), kept);
  record("pad", {kept}, {y}, {}, [interior](Backward& step) { step.give(0, interior(step.grad())); }, kAnyOrder);
  return y;
}

Tensor pad(const Tensor& x, const std::vector<std::int64_t>& padding, PadMode mode) {
  if (mode == PadMode::constant) return pad(x, padding, Scalar(0));
  const OpScope scope("pad");
  const int pairs = padded_axes(x, padding);
  for (int i = 0; i < 2 * pairs; ++i) check_border(x, -1 - i / 2, padding[i], mode);
  constexpr std::int64_t kLargestIndex = 1 << 24;
  const bool is_plain = pairs > 0 && !is_channels_last(x) && std::ranges::max(padding) < kLargestIndex;
  const bool fills = is_plain && !x.device().is_gpu() && !needs_grad(x);
  if (fills && mode != PadMode::circular) {
    // Cropping first spares a copy, and gives the same result unless the opposite border would read what is cut off.
    for (int i = 0; i < 2 * pairs; ++i) {
      const int axis = -1 - i / 2;
      if (padding[i] >= 0 || x.size(axis) + padding[i] <= std::max<std::int64_t>(padding[i ^ 1], 0)) continue;
      std::vector<std::int64_t> rest = padding;
      rest[i] = 0;
      return pad(i % 2 == 0 ? x.slice(axis, -padding[i], x.size(axis)) : x.slice(axis, 0, x.size(axis) + padding[i]),
                 rest, mode);
    }
  }
  // One gather serves all the axes: on a GPU under fusion, and on the CPU for many rows too short to copy as runs.
  const bool has_short_rows = fills && x.size(-1) < 16 && x.shape().product(0, x.rank() - pairs) >= 16;
  const bool gathers = x.numel() > 0 && (has_short_rows || (is_plain && x.device().is_gpu() && fuses_reductions(x)));
  const Tensor y = (gathers ? gathered_with_borders : (fills ? filled_with_borders : with_borders))(x, padding, mode);
  std::vector<std::int64_t> crops = padding;
  for (std::int64_t& amount : crops) amount = std::min<std::int64_t>(amount, 0);
  return y.is(x) || std::ranges::min(crops) < 0 ? pad(y, crops, Scalar(0)) : y;
}

}  // namespace retape
