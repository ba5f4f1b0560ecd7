#include <algorithm>
#include <retape/ops/composing.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/rearranging.hpp>
#include <retape/ops/scatter.hpp>
#include <retape/ops/shaping.hpp>

namespace retape {

using namespace detail;

namespace {

struct Diagonal {
  std::int64_t offset;
  int row_axis, column_axis;

  /// A view with no history.
  Tensor of(const Tensor& x) const {
    const std::int64_t rows = x.size(row_axis), columns = x.size(column_axis),
                       held = std::clamp(offset, -rows, columns);
    const std::int64_t row = std::max<std::int64_t>(-held, 0), column = std::max<std::int64_t>(held, 0);
    const std::int64_t row_stride = x.strides()[row_axis], column_stride = x.strides()[column_axis];
    Shape sizes = x.shape(), steps = x.strides();
    for (Shape* values : {&sizes, &steps}) {
      values->erase(std::max(row_axis, column_axis));
      values->erase(std::min(row_axis, column_axis));
    }
    sizes.push_back(std::min(rows - row, columns - column));
    steps.push_back(row_stride + column_stride);
    return alias(x, sizes, steps, x.state().offset + (sizes[-1] > 0 ? row * row_stride + column * column_stride : 0));
  }

  /// Zeros of this shape, with `values` on the diagonal.
  Tensor filled(const Shape& shape, const Tensor& values) const {
    Tensor y = raw_full(shape, 0, values.options());
    raw_copy(of(y), values);
    record(
        "diag", {values}, {y}, {},
        [*this](Backward& step) { step.give(0, step.grad().diagonal(offset, row_axis, column_axis)); }, kAnyOrder);
    return y;
  }
};

}  // namespace

std::vector<Tensor> Tensor::unbind(int axis) const {
  const OpScope scope("unbind");
  if (size(axis) == 0) return {};
  std::vector<Tensor> slices = split(std::vector<std::int64_t>(size(axis), 1), axis);
  for (Tensor& slice : slices) slice = slice.squeeze(axis);
  return slices;
}

Tensor Tensor::unfold(int axis, std::int64_t size, std::int64_t step) const {
  const OpScope scope("unfold");
  axis = checked_axis(axis, shape());
  const std::int64_t length = shape()[axis];
  if (step <= 0) fail<ValueError>("the step must be positive, not {}", step);
  if (size < 0 || size > length) fail<ShapeError>("a window of {} does not fit axis {} of {}", size, axis, shape());
  Shape sizes = shape(), steps = strides();
  sizes[axis] = (length - size) / step + 1;
  sizes.push_back(size);
  check_sizes(sizes);
  steps.push_back(steps[axis]);
  if (sizes[axis] > 1) steps[axis] *= step;
  Tensor y = alias(*this, sizes, steps, state().offset);
  record(
      "unfold", {*this}, {y}, {},
      [axis, size, step, from = shape()](Backward& backward) {
        const Tensor& dy = backward.grad();
        const Tensor places = arange(from[axis], {.device = dy.device()}).unfold(0, size, step).flatten();
        Shape order;
        for (int other = 0; other < from.rank(); ++other) order.push_back(other);
        order.insert(axis + 1, from.rank());
        backward.give(0, index_add(zeros(from, dy.options()), axis, places, dy.permute(order).flatten(axis, axis + 1)));
      },
      kAnyOrder);
  return y;
}

Tensor Tensor::diagonal(std::int64_t offset, int first_axis, int second_axis) const {
  const OpScope scope("diagonal");
  const Shape pair = checked_axes({first_axis, second_axis}, shape());
  const Diagonal line{offset, static_cast<int>(pair[0]), static_cast<int>(pair[1])};
  Tensor y = line.of(*this);
  record(
      "diagonal", {*this}, {y}, {},
      [line, from = shape()](Backward& step) { step.give(0, line.filled(from, step.grad())); }, kAnyOrder);
  return y;
}

std::vector<Tensor> adl_barrier::unbind(const Tensor& x, int axis) { return x.unbind(axis); }
Tensor adl_barrier::unfold(const Tensor& x, int axis, std::int64_t size, std::int64_t step) {
  return x.unfold(axis, size, step);
}
Tensor adl_barrier::diagonal(const Tensor& x, std::int64_t offset, int first_axis, int second_axis) {
  return x.diagonal(offset, first_axis, second_axis);
}
Tensor Tensor::repeat(const Shape& counts) const { return retape::repeat(*this, counts); }

Tensor adl_barrier::repeat(const Tensor& x, const Shape& counts) {
  const OpScope scope("repeat");
  if (counts.rank() < x.rank()) fail<ShapeError>("counts {} needs one for each axis of {}", counts, x.shape());
  if (std::ranges::any_of(counts, [](std::int64_t count) { return count < 0; }))
    fail<ValueError>("counts {} must not be negative", counts);
  Shape shape = x.shape();
  while (shape.rank() < counts.rank()) shape.insert(0, 1);
  Tensor y = x.reshape(shape);
  // Each repeated axis needs two axes in the expanded view, so a copy takes as many as the highest rank allows.
  for (int axis = shape.rank() - 1; axis >= 0;) {
    Shape tiles, copies;
    std::int64_t tile = shape.product(axis + 1, shape.rank());
    for (; axis >= 0 && tiles.rank() + 3 <= kMaxRank; --axis) {
      tile *= shape[axis];
      if (counts[axis] == 1) continue;
      for (Shape* sizes : {&tiles, &copies}) sizes->insert(0, tile);
      tiles.insert(0, 1);
      copies.insert(0, counts[axis]);
      shape[axis] *= counts[axis];
      tile = 1;
    }
    for (Shape* sizes : {&tiles, &copies}) sizes->insert(0, tile * shape.product(0, axis + 1));
    y = y.reshape(tiles).expand(copies).contiguous();
  }
  y = y.reshape(shape);
  return y.state().storage == x.state().storage ? y.clone() : y;
}

Tensor adl_barrier::roll(const Tensor& x, const Axes& shifts, const Axes& axes) {
  const OpScope scope("roll");
  const Shape amounts = shifts.list.value_or(Shape{});
  if (amounts.rank() == 0 || amounts.rank() != (axes.list ? axes.list->rank() : 1))
    fail<ValueError>("shifts {} needs one for each of the axes {}, or one alone if there are none", amounts,
                     axes.list.value_or(Shape{}));
  if (!axes.list) return roll(x.flatten(), shifts, 0).reshape(x.shape());
  Tensor y = x;
  for (int i = 0; i < amounts.rank(); ++i) {
    const auto axis = static_cast<int>(checked_axes({(*axes.list)[i]}, x.shape())[0]);
    const std::int64_t size = x.size(axis), wrapped = size > 0 ? (amounts[i] % size + size) % size : 0;
    const std::vector<Tensor> parts = y.split({size - wrapped, wrapped}, axis);
    y = cat({parts[1], parts[0]}, axis);
  }
  return y;
}

Tensor adl_barrier::diag(const Tensor& x, std::int64_t offset) {
  const OpScope scope("diag");
  if (x.rank() == 2) return x.diagonal(offset).clone();
  if (x.rank() != 1) fail<ShapeError>("input {} must be a vector or a matrix", x.shape());
  constexpr std::int64_t kFar = std::int64_t{1} << 60;  // beyond any size, and safe to add
  const std::int64_t size = x.numel() + std::abs(std::clamp(offset, -kFar, kFar));
  return Diagonal{offset, 0, 1}.filled({size, size}, x);
}

std::vector<Tensor> adl_barrier::meshgrid(const std::vector<Tensor>& vectors, const MeshgridOptions& options) {
  if (autocasting()) return autocast(Cast::promote, meshgrid, vectors, options);
  const OpScope scope("meshgrid");
  if (vectors.empty()) fail<ValueError>("the list of tensors is empty");
  Shape shape;
  for (const Tensor& x : vectors) {
    if (x.rank() > 1) fail<ShapeError>("{} has more than one axis", x.shape());
    check_alike("the first tensor", vectors.front(), "another", x);
    shape.push_back(x.numel());
  }
  std::vector<Tensor> grids;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const Tensor grid = spread_along(vectors[axis], axis, shape);
    grids.push_back(options.xy && shape.rank() > 1 ? grid.transpose(0, 1) : grid);
  }
  return grids;
}

}  // namespace retape
