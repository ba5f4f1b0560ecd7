#include <algorithm>
#include <retape/core/memory_order.hpp>
#include <retape/ops/composing.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/shaping.hpp>

namespace retape {

using namespace detail;

Tensor cat(const std::vector<Tensor>& tensors, int axis) {
  if (autocasting()) return autocast(Cast::arithmetic, cat, tensors, axis);
  const OpScope scope("cat");
  if (tensors.empty()) fail<ValueError>("the list of tensors is empty");
  const Tensor& first = tensors.front();
  axis = checked_axis(axis, first.shape());
  Shape shape = first.shape();
  shape[axis] = 0;
  std::vector<std::int64_t> sizes;
  for (const Tensor& x : tensors) {
    check_alike("the first tensor", first, "another", x);
    Shape others = x.shape();
    if (x.rank() == first.rank()) others[axis] = shape[axis];
    if (others != shape)
      fail<ShapeError>("tensor {} is {}, but must match {} apart from axis {}", sizes.size(), x.shape(), first.shape(),
                       axis);
    shape[axis] += sizes.emplace_back(x.size(axis));
    check_sizes(shape);
  }
  const bool channels_last = std::ranges::any_of(tensors, is_channels_last);
  const Shape strides = channels_last ? channels_last_strides(shape) : Shape{};
  Tensor y = channels_last ? with_chosen_order(raw_cat(tensors, axis, &strides)) : raw_cat(tensors, axis);
  record(
      "cat", tensors, {y}, {},
      [sizes, axis](Backward& step) {
        const std::vector<Tensor> parts = step.grad().split(sizes, axis);
        for (std::size_t i = 0; i < parts.size(); ++i) step.give(i, parts[i]);
      },
      kAnyOrder);
  return y;
}

Tensor stack(const std::vector<Tensor>& tensors, int axis) {
  const OpScope scope("stack");
  std::vector<Tensor> slices;
  for (const Tensor& x : tensors) {
    check_same_shape("the first tensor", tensors.front(), "another", x);
    slices.push_back(x.unsqueeze(axis));
  }
  return cat(slices, axis);
}

Tensor flip(const Tensor& x, const Shape& axes) {
  const OpScope scope("flip");
  Tensor y = axes.rank() == 0 ? raw_clone(x, x.options()) : alias(x);
  const Shape flipped = checked_axes(axes, x.shape());
  const auto backwards = [&](int axis) { return arange(x.size(axis) - 1, -1, -1, {.device = x.device()}); };
  if (flipped.rank() > 1 && x.is_contiguous() && x.device().is_gpu() && fusing(x.device())) {
    // A fused kernel computes its indices, so one gather can flip all the axes.
    const auto [first, last] = std::ranges::minmax(flipped);
    std::vector<Tensor> lists;
    for (auto axis = static_cast<int>(first); axis <= last; ++axis)
      lists.push_back(std::ranges::count(flipped, axis) > 0 ? backwards(axis)
                                                            : arange(x.size(axis), {.device = x.device()}));
    y = remapped(y, static_cast<int>(first), lists);
  } else if (flipped.rank() > 0 && x.numel() > 0 && !x.device().is_gpu()) {
    View reversed = view(x);
    for (const std::int64_t axis : flipped) {
      std::int64_t& stride = reversed.strides[static_cast<int>(axis)];
      reversed.data = reversed.as<std::byte>() + (x.size(static_cast<int>(axis)) - 1) * stride * size_of(x.dtype());
      stride = -stride;
    }
    y = empty(x.shape(), x.options());
    primitives(y).copy(view(y), reversed);
  } else {
    for (const std::int64_t axis : flipped)
      y = index_select(y, static_cast<int>(axis), backwards(static_cast<int>(axis)));
  }
  // index_select's own backward would have to allow for repeated indices.
  record("flip", {x}, {y}, {}, [axes](Backward& step) { step.give(0, flip(step.grad(), axes)); }, kAnyOrder);
  return y;
}

Tensor repeat_interleave(const Tensor& x, std::int64_t count, int axis) {
  const OpScope scope("repeat_interleave");
  axis = checked_axis(axis, x.shape());
  if (count < 0) fail<ValueError>("the count must not be negative, but is {}", count);
  // CPU kernels vectorise along the innermost axis, which in the expanded copy below would be only `count` long.
  constexpr std::int64_t kLongRun = 16;
  if (!x.device().is_gpu() && count > 0 && count < kLongRun && x.shape().product(axis + 1, x.rank()) == 1)
    return stack(std::vector(count, widened(x)), axis + 1).flatten(axis, axis + 1).to(x.dtype());
  Shape shape = x.shape();
  shape.insert(axis + 1, count);
  return x.unsqueeze(axis + 1).expand(shape).clone().flatten(axis, axis + 1);
}

Tensor slice_scatter(const Tensor& x, const Tensor& source, int axis, std::int64_t start, std::int64_t stop,
                     std::int64_t step) {
  if (autocasting()) return autocast(Cast::promote, slice_scatter, x, source, axis, start, stop, step);
  const OpScope scope("slice_scatter");
  check_alike("input", x, "source", source);
  Tensor y = raw_clone(x, x.options());
  const Tensor place = y.slice(axis, start, stop, step);
  check_same_shape("the slice", place, "source", source);
  raw_copy(place, source);
  record(
      "slice_scatter", {x, source}, {y}, {},
      [=](Backward& backward) {
        const Tensor &dy = backward.grad(), part = dy.slice(axis, start, stop, step);
        backward.give(1, part);
        if (backward.needs(0))
          backward.give(0, slice_scatter(dy, zeros({}, dy.options()).expand(part.shape()), axis, start, stop, step));
      },
      kAnyOrder);
  return y;
}

}  // namespace retape
