#include <algorithm>
#include <retape/ops/composing.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/scatter.hpp>
#include <retape/ops/searching.hpp>
#include <retape/ops/shaping.hpp>
#include <retape/ops/statistics.hpp>

namespace retape {
namespace {

using namespace detail;

/// x moved along an axis, towards its end for a positive distance.
Tensor shifted(const Tensor& x, int axis, std::int64_t distance, Scalar fill) {
  std::vector<std::int64_t> padding(2 * static_cast<std::size_t>(x.rank() - 1 - axis), 0);
  padding.insert(padding.end(), {distance, -distance});
  return pad(x, padding, fill);
}

/// The part of source that index covers.
Tensor covered(const Tensor& source, const Tensor& index) {
  Tensor part = source;
  for (int axis = 0; axis < std::min(source.rank(), index.rank()); ++axis)
    if (source.size(axis) > index.size(axis)) part = part.slice(axis, 0, index.size(axis));
  if (part.shape() != index.shape())
    fail<ShapeError>("source {} must be at least as large as index {} along each axis", source.shape(), index.shape());
  return part;
}

Tensor checked_targets(const Tensor& x, int axis, const Tensor& index) {
  check_same_device("index", index, "input", x);
  check_elementwise_index(x, axis, index);
  return checked_indices("index", index);
}

/// How many values each element of x receives.
Tensor arrivals(const Tensor& x, int axis, const Tensor& index) {
  const TensorOptions counts{i32, x.device()};
  return scatter_add(zeros({}, counts).expand(x.shape()), axis, index, ones({}, counts).expand(index.shape()));
}

/// x with each target replaced by one of the values that are sent to it, with no history.
Tensor assigned(const Tensor& x, int axis, const Tensor& index, const Argument& values) {
  Tensor y = raw_clone(x, x.options());
  if (index.numel() > 0)
    primitives(y).scatter({{view(y), view(values.tensor, index.shape()), values.number}}, view(index), axis);
  return y;
}

/// The index without the other axes along which it is only expanded.
Tensor compact(Tensor index, int axis) {
  for (int other = 0; other < index.rank(); ++other)
    if (other != axis && index.strides()[other] == 0) index = index.slice(other, 0, 1);
  return index;
}

Tensor places_along(int axis, const Tensor& index) {
  return spread_along(arange(index.size(axis), {.device = index.device()}), axis, index.shape());
}

/// Whether the scatter kernel lets the last of several values win.
bool scatters_in_order(int axis, const Tensor& index) {
  return !index.device().is_gpu() || index.size(axis) <= kOrderedScatter;
}

/// For each element of a non-empty index into an axis of this size, the place of the last one with the same target.
Tensor last_arrivals(std::int64_t size, int axis, const Tensor& index) {
  const Tensor places = places_along(axis, index);
  if (index.device().is_gpu() && index.size(axis) <= kOrderedScatter &&
      index.rank() < kMaxRank)  // comparing all pairs saves launches
    return max(where(index.unsqueeze(axis) == index.unsqueeze(axis + 1), places.unsqueeze(axis), 0), axis + 1);
  Shape shape = index.shape();
  shape[axis] = size;
  const Tensor latest = empty(shape, index.options());  // only the targets are written, and read
  primitives(index).scatter({{view(latest), view(places)}}, view(index), axis);
  if (!scatters_in_order(axis, index))
    primitives(index).scatter_with(BinaryOp::max, view(latest), view(places), view(index), axis);
  return gather(latest, axis, index);
}

/// scatter() for checked arguments. The values have the index's shape, or are a number.
Tensor put(const Tensor& x, int axis, const Tensor& index, const Argument& source) {
  const Tensor& values = source.tensor;
  const bool may_collide = values.defined() && index.numel() > 0 && index.size(axis) > 1;
  // Of several values with one target, the last must win. Where the kernel writes in any order, each of them is first
  // replaced by the last.
  const Tensor last = may_collide && !scatters_in_order(axis, index)
                          ? last_arrivals(x.size(axis), axis, compact(index, axis))
                          : Tensor{};
  Tensor y = assigned(x, axis, index,
                      last.defined() ? Argument{raw_gather(values, axis, last.expand(index.shape()))} : source);
  record(
      "scatter", {x, values}, {y}, {index, last},
      [axis, may_collide](Backward& step) {
        const Tensor &dy = step.grad(), &targets = step.saved(0);
        if (step.needs(0)) step.give(0, put(dy, axis, targets, {.number = 0}));
        if (!step.needs(1)) return;
        const Tensor taken = gather(dy, axis, targets);
        if (!may_collide) return step.give(1, taken);
        const Tensor winners =
            step.saved(1).defined() ? step.saved(1) : last_arrivals(dy.size(axis), axis, compact(targets, axis));
        step.give(1, where(winners == places_along(axis, winners), taken, 0));
      },
      kAnyOrder);
  return y;
}

/// x combined with the values that are sent to each element, with no history.
Tensor combined(BinaryOp op, const Tensor& x, int axis, const Tensor& index, const Tensor& values, bool include_self) {
  // Without include_self, a target starts from 1 for a product, and from any one of its values for a max or min.
  const Argument start{op == BinaryOp::mul ? Tensor{} : values, 1};
  Tensor y = include_self ? raw_clone(x, x.options()) : assigned(x, axis, index, start);
  primitives(y).scatter_with(op, view(y), view(values), view(index), axis);
  return y;
}

/// The product of the values that are sent to each element, from ops that can be differentiated. Sorting the index
/// makes each target's values a run, and a segmented scan leaves their product in the run's last element.
Tensor products_of_arrivals(const Tensor& x, int axis, const Tensor& index, const Tensor& source) {
  const auto [targets, order] = sort(compact(index, axis), {.axis = axis});
  Tensor values = gather(source, axis, order.expand(index.shape()));
  for (std::int64_t distance = 1; distance < index.size(axis); distance *= 2)
    values = values * where(targets == shifted(targets, axis, distance, -1), shifted(values, axis, distance, 1), 1);
  return put(ones_like(x), axis, targets.expand(index.shape()), {values});
}

/// x in a dtype to combine in: i32 for u8 and bool, which scatter_add refuses, and f32 for 16-bit floats.
Tensor addable(const Tensor& x) { return size_of(x.dtype()) == 1 ? x.to(i32) : widened(x); }

/// A tensor of zeros with a history. Added to `extremes`, it splits each extreme's gradient evenly among the elements
/// of x and source that equal the extreme.
Tensor shared_gradient(const Tensor& extremes, const Tensor& x, const Tensor& x_counts, int axis, const Tensor& index,
                       const Tensor& source) {
  const Tensor x_wins = x_counts & (x == extremes), source_wins = source == gather(extremes, axis, index);
  const auto zero = [](const Tensor& t, const Tensor& wins) { return where(wins & isfinite(t), t - t.detach(), 0); };
  const Tensor winners = scatter_add(x_wins.to(x.dtype()), axis, index, source_wins.to(x.dtype()));
  return scatter_add(zero(x, x_wins), axis, index, zero(source, source_wins)) / maximum(winners, 1);
}

Tensor reduce_arrivals(const Tensor& x, int axis, const Tensor& index, const Tensor& source, ScatterReduction reduction,
                       bool include_self) {
  if (index.numel() == 0 || (reduction == ScatterReduction::sum && include_self))
    return scatter_add(x, axis, index, source);
  const bool differentiates = needs_grad(x) || needs_grad(source);
  const auto x_counts = [&] { return include_self ? ones({}, {boolean, x.device()}) : arrivals(x, axis, index) == 0; };
  if (reduction == ScatterReduction::sum || reduction == ScatterReduction::mean) {
    Tensor total = scatter_add(include_self ? x : put(x, axis, index, {.number = 0}), axis, index, source);
    if (reduction == ScatterReduction::sum) return total;
    const Tensor count = arrivals(x, axis, index), terms = (include_self ? count + 1 : maximum(count, 1)).to(x.dtype());
    return is_floating(x.dtype()) ? total / terms : floor_divide(total, terms);
  }
  if (reduction == ScatterReduction::prod) {
    if (!differentiates && !x.device().is_gpu()) return combined(BinaryOp::mul, x, axis, index, source, include_self);
    return where(x_counts(), x, 1) * products_of_arrivals(x, axis, index, source);
  }
  const BinaryOp op = reduction == ScatterReduction::amax ? BinaryOp::max : BinaryOp::min;
  const Tensor y = combined(op, x, axis, index, source, include_self);
  return differentiates ? y + shared_gradient(y, x, x_counts(), axis, index, source) : y;
}

void check_mask(const Tensor& mask, const Tensor& x, int first_axis) {
  if (mask.rank() == 0 || !std::equal(mask.shape().begin(), mask.shape().end(), x.shape().begin() + first_axis))
    fail<ShapeError>("mask {} does not match {} from axis {}", mask.shape(), x.shape(), first_axis);
}

/// The indices of index_put, with one integer tensor for each axis that they name.
std::vector<Tensor> integer_indices(const Tensor& x, const std::vector<Tensor>& indices) {
  std::vector<Tensor> result;
  for (const Tensor& index : indices) {
    check_same_device("an index", index, "input", x);
    const auto first = static_cast<int>(result.size());
    const bool is_mask = index.dtype() == boolean;
    if (first + (is_mask ? index.rank() : 1) > x.rank())
      fail<ShapeError>("the indices name more axes than {} has", x.shape());
    if (!is_mask) {
      result.push_back(checked_indices("an index", index));
      continue;
    }
    check_mask(index, x, first);
    for (const Tensor& column : nonzero(index).unbind(1)) result.push_back(column);
  }
  return result;
}

}  // namespace

Tensor adl_barrier::scatter(const Tensor& x, int axis, const Tensor& index, const TensorOrNumber& source) {
  if (autocasting()) return autocast(Cast::promote, scatter, x, axis, index, source);
  const OpScope scope("scatter");
  const Tensor targets = checked_targets(x, axis, index);
  axis = checked_axis(axis, x.shape());
  if (source.tensor() == nullptr) return put(x, axis, targets, {.number = held_number(source.number(), x.dtype())});
  check_alike("input", x, "source", *source.tensor());
  return put(x, axis, targets, {covered(*source.tensor(), index)});
}

Tensor adl_barrier::scatter_reduce(const Tensor& x, int axis, const Tensor& index, const Tensor& source,
                                   ScatterReduction reduction, const ScatterReduceOptions& options) {
  if (autocasting()) return autocast(Cast::promote, scatter_reduce, x, axis, index, source, reduction, options);
  const OpScope scope("scatter_reduce");
  check_alike("input", x, "source", source);
  const Tensor base = addable(x), values = addable(covered(source, index));
  axis = checked_axis(axis, x.shape());
  return reduce_arrivals(base, axis, checked_targets(x, axis, index), values, reduction, options.include_self)
      .to(x.dtype());
}

Tensor adl_barrier::index_add(const Tensor& x, int axis, const Tensor& index, const Tensor& source) {
  const OpScope scope("index_add");
  if (index.rank() > 1) fail<ShapeError>("index {} must have one axis", index.shape());
  Shape shape = x.shape();
  shape[checked_axis(axis, shape)] = index.numel();
  if (source.shape() != shape)
    fail<ShapeError>("source is {}, but input {} and {} indices along axis {} need {}", source.shape(), x.shape(),
                     index.numel(), axis, shape);
  return scatter_add(x, axis, spread_along(checked_indices("index", index), axis, shape), source);
}

Tensor adl_barrier::index_put(const Tensor& x, const std::vector<Tensor>& indices, const Tensor& values,
                              const IndexPutOptions& options) {
  const OpScope scope("index_put");
  if (indices.empty()) fail<ValueError>("the list of indices is empty");
  if (const Tensor& mask = indices[0];
      indices.size() == 1 && mask.dtype() == boolean && values.rank() <= x.rank() - mask.rank()) {
    // All the chosen places get the same values, so their positions are not needed.
    check_mask(mask, x, 0);
    check_broadcasts_to("values", values, Shape(std::span(x.shape().begin() + mask.rank(), x.shape().end())));
    Shape shape = mask.shape();
    while (shape.rank() < x.rank()) shape.push_back(1);
    return in_few_passes(x, [&] {
      return where(mask.reshape(shape), options.accumulate ? (addable(x) + addable(values)).to(x.dtype()) : values, x);
    });
  }
  // The indexed axes are flattened into rows. Gathering from an arange checks each index against its own axis,
  // and unlike require() names the bad index.
  Tensor rows = zeros({}, {i64, x.device()});
  int named = 0;
  for (const Tensor& index : integer_indices(x, indices)) {
    const std::int64_t size = x.size(named++);
    const Tensor from_front = where((index < 0) & (index >= -size), index + size, index);
    rows = rows * size + gather(arange(size, {.device = x.device()}), 0, from_front.flatten()).reshape(index.shape());
  }
  Shape picked = rows.shape();
  for (int axis = named; axis < x.rank(); ++axis) picked.push_back(x.size(axis));
  check_broadcasts_to("values", values, picked);
  const Shape flat{rows.numel(), x.shape().product(named, x.rank())};
  const Tensor table = x.reshape({x.shape().product(0, named), flat[1]}), index = spread_along(rows, 0, flat);
  const Tensor source = values.expand(picked).reshape(flat);
  const Tensor y = options.accumulate ? scatter_reduce(table, 0, index, source, ScatterReduction::sum)
                                      : scatter(table, 0, index, source);
  return y.reshape(x.shape());
}

}  // namespace retape
