#include <algorithm>
#include <retape/ops/composing.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/scatter.hpp>
#include <retape/ops/shaping.hpp>

namespace retape {
namespace {

using namespace detail;

Tensor checked_index(std::string_view name, const Tensor& index, std::string_view indexed_name, const Tensor& indexed) {
  check_same_device(name, index, indexed_name, indexed);
  return checked_indices(name, index);
}

/// x plus the scattered source, with no history. 16-bit values are summed in f32, since small terms would be lost.
Tensor scattered(const Tensor& x, int axis, const Tensor& index, const Tensor& source) {
  constexpr std::int64_t kSparse = 8, kLarge = 1 << 21;
  const Tensor values = widened(alias(source));
  const auto add_to = [&](const Tensor& sums) {
    primitives(x).scatter_add(view(sums), view(values), view(index), axis);
  };
  const auto assign = [&](const Tensor& to, const Tensor& from) {
    primitives(x).scatter({{view(to), view(from)}}, view(index), axis);
  };
  if (index.numel() == 0) return raw_clone(x, x.options());
  if (values.dtype() == x.dtype() || x.numel() < kSparse * index.numel() + kLarge) {
    const Tensor y = raw_clone(x, values.options());
    add_to(y);
    return y.to(x.dtype());
  }
  // Few elements change, so only those are widened.
  const Tensor sums = empty(x.shape(), values.options());
  assign(sums, widened(raw_gather(x, axis, index)));
  add_to(sums);
  Tensor y = raw_clone(x, x.options());
  assign(y, raw_gather(sums, axis, index).to(x.dtype()));
  return y;
}

/// A list of indices as the index of a gather whose result has this shape. It copies nothing.
Tensor along(int axis, const Tensor& list, const Shape& shape) {
  Shape strides;
  for (int other = 0; other < shape.rank(); ++other) strides.push_back(other == axis ? list.strides()[0] : 0);
  return alias(list, shape, strides, list.state().offset);
}

/// The backward of embedding and index_select, for an input of this shape. Saved tensor 0 is the list of indices.
void give_to_slices(Backward& step, int axis, const Shape& shape) {
  if (!step.needs(0)) return;
  const Tensor& list = step.saved(0);
  Shape taken = shape;
  taken[axis] = list.numel();
  if (axis > 0 || step.creates_graph()) {
    const Tensor dy = step.grad().reshape(taken);
    return step.give(0, scatter_add(zeros({}, dy.options()).expand(shape), axis, along(axis, list, taken), dy));
  }
  const Tensor dy = raw_contiguous(step.grad());
  const std::int64_t width = shape.product(1, shape.rank());
  InputGradient dx(step, 0, shape, dy.options(), Accumulation::any_width);
  dx.set_zero();
  if (dy.numel() > 0)
    primitives(dy).add_rows(view_as(dx.tensor(), {shape[0], width}),
                            view_as(raw_contiguous(dy.to(dx.tensor().dtype())), {taken[0], width}), view(list));
  dx.deliver();
}

/// x where column - row is at least, or else at most, `diagonal`, and 0 elsewhere.
Tensor triangle(const Tensor& x, std::int64_t diagonal, bool upper) {
  if (x.rank() < 2) fail<ShapeError>("input {} must have at least two axes", x.shape());
  const std::int64_t height = x.size(-2), width = x.size(-1), first = std::clamp(diagonal, -height, width);
  if (!x.device().is_gpu() && x.numel() > 0) {
    // For a few matrices or very long rows, a mask costs too much. All but the columns that the diagonal crosses
    // are copied or cleared whole instead.
    if (width > 8 * height && (width >= 1024 || x.numel() < 8 * height * width)) {
      const std::int64_t begin = std::clamp<std::int64_t>(first, 0, width), end = std::min(first + height, width);
      const Tensor left = x.slice(-1, 0, begin), right = x.slice(-1, end, width), zero = zeros({}, x.options());
      return cat({upper ? zero.expand(left.shape()) : left, triangle(x.slice(-1, begin, end), first - begin, upper),
                  upper ? right : zero.expand(right.shape())},
                 -1);
    }
    // The mask is a Toeplitz matrix: each row is the row above shifted right by one. So it is copied from a single
    // line, read with a row stride of -1.
    const Tensor line = full({height + width}, !upper, {boolean}), mask = empty({height, width}, {boolean});
    raw_fill(line.slice(0, std::min(height + first + (upper ? 0 : 1), height + width), height + width), upper);
    primitives(x).copy(view(mask), {view(line).as<bool>() + height, boolean, mask.shape(), {-1, 1}});
    return where(mask, x, 0);
  }
  const IntegerOptions options{.device = x.device()};
  const Tensor columns = arange(width, options), limits = arange(first, first + height, 1, options).unsqueeze(1);
  return where(upper ? columns >= limits : columns <= limits, x, 0);
}

}  // namespace

Tensor embedding(const Tensor& ids, const Tensor& weight) {
  const OpScope scope("embedding");
  const Tensor places = raw_contiguous(checked_index("ids", ids, "weight", weight));
  if (weight.rank() != 2) fail<ShapeError>("weight {} must be [entries, width]", weight.shape());
  Tensor y = raw_take_rows(weight, places);
  record(
      "embedding", {weight}, {y}, {alias(places, {places.numel()}, {1}, places.state().offset)},
      [table = weight.shape()](Backward& step) { give_to_slices(step, 0, table); }, kAnyOrder);
  return y;
}

Tensor index_select(const Tensor& x, int axis, const Tensor& index) {
  const OpScope scope("index_select");
  const Tensor list = raw_contiguous(checked_index("index", index, "input", x));
  if (index.rank() != 1) fail<ShapeError>("index {} must have one axis", index.shape());
  axis = checked_axis(axis, x.shape());
  Shape shape = x.shape();
  shape[axis] = list.numel();
  // Whole rows are copied fastest. A gather reads any other layout in place, so the cost never grows with x.
  Tensor y;
  if (x.is_contiguous() && shape.product(0, axis) == 1) {
    const std::int64_t width = shape.product(axis + 1, shape.rank());
    y = raw_take_rows(alias(x, {x.size(axis), width}, {width, 1}, x.state().offset), list).reshape(shape);
  } else {
    y = raw_gather(x, axis, along(axis, list, shape));
  }
  record(
      "index_select", {x}, {y}, {list}, [axis, from = x.shape()](Backward& step) { give_to_slices(step, axis, from); },
      kAnyOrder);
  return y;
}

Tensor gather(const Tensor& x, int axis, const Tensor& index) {
  const OpScope scope("gather");
  const Tensor places = checked_index("index", index, "input", x);
  axis = check_elementwise_index(x, axis, index);
  Tensor y = raw_gather(x, axis, places);
  record(
      "gather", {x}, {y}, {places},
      [axis, shape = x.shape()](Backward& step) {
        const Tensor &dy = step.grad(), &targets = step.saved(0), nothing = zeros({}, dy.options()).expand(shape);
        Shape one_each = shape;
        one_each[axis] = 1;
        if (targets.shape() == one_each && dy.device().is_gpu() && fuses_reductions(dy)) {
          // As when a loss picks each row's target. A comparison fuses with what comes next, and a scatter does not.
          Shape line = shape;
          for (int other = 0; other < line.rank(); ++other) line[other] = other == axis ? shape[axis] : 1;
          return step.give(0, where(arange(shape[axis], {.device = dy.device()}).reshape(line) == targets, dy, 0));
        }
        const bool collides = targets.size(axis) > 1;
        step.give(0, collides ? scatter_add(nothing, axis, targets, dy) : scatter(nothing, axis, targets, dy));
      },
      kAnyOrder);
  return y;
}

Tensor scatter_add(const Tensor& x, int axis, const Tensor& index, const Tensor& source) {
  if (autocasting()) return autocast(Cast::promote, scatter_add, x, axis, index, source);
  const OpScope scope("scatter_add");
  const Tensor places = checked_index("index", index, "input", x);
  axis = check_elementwise_index(x, axis, index);
  check_alike("input", x, "source", source);
  check_same_shape("index", index, "source", source);
  if (size_of(x.dtype()) == 1) fail<DTypeError>("input must be floating, i64 or i32, not {}", x.dtype());
  Tensor y = scattered(x, axis, places, source);
  record(
      "scatter_add", {x, source}, {y}, {needs_grad(source) ? places : Tensor{}},
      [axis](Backward& step) {
        if (step.needs(1)) step.give(1, gather(step.grad(), axis, step.saved(0)));
        step.give(0, step.grad());
      },
      kAnyOrder);
  return y;
}

Tensor one_hot(const Tensor& ids, std::int64_t classes) {
  const OpScope scope("one_hot");
  const Tensor index = checked_indices("ids", ids).unsqueeze(-1);
  Shape shape = index.shape();
  shape[-1] = classes;
  return scatter(zeros(shape, index.options()), -1, index, 1);
}

Tensor tril(const Tensor& x, std::int64_t diagonal) {
  const OpScope scope("tril");
  return triangle(x, diagonal, false);
}

Tensor triu(const Tensor& x, std::int64_t diagonal) {
  const OpScope scope("triu");
  return triangle(x, diagonal, true);
}

}  // namespace retape
