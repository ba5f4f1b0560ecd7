#include <algorithm>
#include <limits>
#include <retape/ops/composing.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/shaping.hpp>
#include <retape/ops/statistics.hpp>
#include <vector>

namespace retape {
namespace {

using namespace detail;

// No gradient of a product divides by an element, so zeros need no special case.

DType product_dtype(const Tensor& x) { return is_floating(x.dtype()) ? x.dtype() : i64; }

/// The even and the odd columns of [rows, n], with a column of ones added to an odd n.
std::vector<Tensor> pairs_of(const Tensor& rows) {
  const Tensor whole = rows.size(1) % 2 == 0 ? rows : pad(rows, {0, 1}, 1);
  return whole.unflatten(1, {whole.size(1) / 2, 2}).unbind(2);
}

/// A recursive scan in log(n) steps, which can be differentiated to any order: scanning the products of pairs gives the
/// odd columns, and one more factor gives the even columns.
Tensor running_products(const Tensor& rows) {
  if (rows.size(1) <= 1) return rows.clone();
  const std::vector<Tensor> pair = pairs_of(rows);
  const Tensor odd = running_products(pair[0] * pair[1]);
  const Tensor even = pair[0] * pad(odd, {1, -1}, 1);
  return stack({even, odd}, 2).flatten(1).slice(1, 0, rows.size(1));
}

Tensor running_products(const Tensor& x, int axis) {
  const Tensor lines = x.transpose(axis, -1);
  const Tensor rows = running_products(lines.reshape({lines.shape().product(0, x.rank() - 1), x.size(axis)}));
  return rows.reshape(lines.shape()).transpose(axis, -1).contiguous();
}

/// Primitives::recur along an axis, with no history. Undefined for lines that are too long for one thread of a GPU.
Tensor recurrence(const Tensor& factors, const Tensor& terms, int axis, bool reverse) {
  constexpr std::int64_t kLongestWalk = 512;
  if (factors.numel() == 0) return {};
  const Shape& shape = factors.shape();
  const Shape lines{shape.product(0, axis), shape[axis], shape.product(axis + 1, shape.rank())};
  if (factors.device().is_gpu() && lines[1] > std::max(kLongestWalk, lines[0] * lines[2] / 4)) return {};
  Tensor y = empty(shape, factors.options());
  primitives(y).recur(view_as(y, lines), view_as(raw_contiguous(factors), lines), view_as(raw_contiguous(terms), lines),
                      reverse);
  return y;
}

/// x moved by one place along an axis, towards its end or its start, with a 1 in the place that is freed.
Tensor shifted(const Tensor& x, int axis, bool to_end) {
  std::vector<std::int64_t> padding(2 * static_cast<std::size_t>(x.rank() - 1 - axis), 0);
  padding.insert(padding.end(), {to_end ? 1 : -1, to_end ? -1 : 1});
  return pad(x, padding, 1);
}

/// For x in f32, f64 or i64, and an axis in [0, rank).
Tensor cumulative_product(const Tensor& x, int axis) {
  Tensor y = recurrence(x, {}, axis, false);
  if (!y.defined()) return running_products(x, axis);
  record(
      "cumprod", {x}, {y}, {x, y},
      [axis](Backward& step) {
        const auto twin = [axis](const std::vector<Tensor>& in) { return std::vector{running_products(in[0], axis)}; };
        if (step.creates_graph()) return step.differentiate({step.saved(0)}, twin);
        // Element i multiplies all that came before it, and reaches each later result through the elements in between.
        const Tensor later = recurrence(shifted(step.saved(0), axis, false), step.grad(), axis, true);
        step.give(0, shifted(step.saved(1), axis, true) * later);
      },
      kAnyOrder);
  return y;
}

/// For each element of [rows, n], the product of the others in its row.
Tensor products_of_others(const Tensor& rows) {
  const Tensor before = shifted(cumulative_product(rows, 1), 1, true);
  const Tensor after = needs_grad(rows) ? Tensor{} : recurrence(rows, {}, 1, true);
  return before * shifted(after.defined() ? after : flip(cumulative_product(flip(rows, {1}), 1), {1}), 1, false);
}

/// The place along an axis of the k-th smallest element, with that axis kept.
Tensor place_of_kth(const Tensor& x, int axis, std::int64_t k) {
  const Tensor lines = raw_contiguous(x.transpose(axis, -1));
  Tensor places = empty(lines.slice(-1, 0, 1).shape(), {i64, x.device()});
  if (x.numel() == 0 || !primitives(x).kth_smallest(view(places), view_as(lines, {places.numel(), x.size(axis)}), k))
    places = topk(lines, k, {.largest = false}).indices.slice(-1, k - 1, k);
  return places.transpose(axis, -1).contiguous();
}

/// For each element, the product of the other elements of its reduction, computed as the whole product over the
/// element. Returns an undefined tensor if an element is 0 or a product is not finite, and on a GPU, where that test
/// would synchronise. The products are in f64, which has the range for many f32 factors.
Tensor quotients_of_products(const Tensor& x, const Shape& kept) {
  if (x.device().is_gpu() || x.dtype() != f32 || needs_grad(x)) return {};
  const Tensor exact = x.to(f64), products = raw_reduce(ReduceOp::prod, exact, kept, f64);
  const auto holds = [&](const Tensor& condition) { return primitives(x).holds(view(raw_contiguous(condition)), {}); };
  return holds(isfinite(products)) && holds(x != 0) ? (products / exact).to(f32) : Tensor{};
}

}  // namespace

Tensor adl_barrier::std(const Tensor& x, const Axes& axes, const VarOptions& options) {
  const OpScope scope("std");
  return root(var(widened(x), axes, options), 2).to(x.dtype());
}

Tensor adl_barrier::prod(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  if (autocasting()) return autocast(Cast::wide, prod, x, axes, options);
  const OpScope scope("prod");
  if (x.numel() == 0) return sum(x, axes, options) + 1;
  const Shape chosen = axes.list ? checked_axes(*axes.list, x.shape()) : Shape{};
  Shape order, result, kept = x.shape();
  for (int axis = 0, kept_axes = 0; axis < x.rank(); ++axis) {
    const bool reduced = !axes.list || std::ranges::count(chosen, axis) > 0;
    order.insert(reduced ? axis : kept_axes++, axis);
    if (reduced) kept[axis] = 1;
    if (!reduced || options.keepdim) result.push_back(kept[axis]);
  }
  const Tensor wide = widened(x.to(product_dtype(x)));
  Tensor y = alias(raw_reduce(ReduceOp::prod, wide, kept, wide.dtype()), result, contiguous_strides(result), 0);
  record(
      "prod", {wide}, {y}, {wide},
      [order, kept](Backward& step) {
        if (const Tensor others = quotients_of_products(step.saved(0), kept); others.defined())
          return step.give(0, others * step.grad().reshape(kept));
        const Tensor ordered = step.saved(0).permute(order), dy = step.grad().reshape({step.grad().numel(), 1});
        Shape inverse = order;
        for (int axis = 0; axis < order.rank(); ++axis) inverse[static_cast<int>(order[axis])] = axis;
        step.give(
            0, (products_of_others(ordered.reshape({dy.numel(), -1})) * dy).reshape(ordered.shape()).permute(inverse));
      },
      kAnyOrder);
  return y.to(product_dtype(x));
}

Tensor adl_barrier::cumprod(const Tensor& x, int axis) {
  if (autocasting()) return autocast(Cast::wide, cumprod, x, axis);
  const OpScope scope("cumprod");
  return cumulative_product(widened(x.to(product_dtype(x))), checked_axis(axis, x.shape())).to(product_dtype(x));
}

TopkResult adl_barrier::sort(const Tensor& x, const SortOptions& options) {
  const OpScope scope("sort");
  return topk(x, x.size(options.axis), {.axis = options.axis, .largest = options.descending});
}

Tensor adl_barrier::argsort(const Tensor& x, const SortOptions& options) {
  const OpScope scope("argsort");
  return sort(x.detach(), options).indices;
}

Tensor adl_barrier::median(const Tensor& x) {
  const OpScope scope("median");
  if (x.numel() == 0 && is_floating(x.dtype())) return mean(x);
  const Tensor middle = median(x.detach().flatten(), 0).values;
  // The median is the largest of the lower half, and max() shares the gradient among equals.
  return needs_grad(x) ? max(where(x > middle, -std::numeric_limits<double>::infinity(), x)) : middle;
}

TopkResult adl_barrier::median(const Tensor& x, int axis, const ReduceOptions& options) {
  const OpScope scope("median");
  if (x.size(axis) == 0) fail<ShapeError>("axis {} of {} has no elements to choose from", axis, x.shape());
  // Both passes over the values are fastest along rows.
  const Tensor values = raw_contiguous(x.detach().transpose(axis, -1)).transpose(axis, -1);
  const std::int64_t half = (x.size(axis) + 1) / 2;
  Tensor index = place_of_kth(values, axis, half);
  // argmax finds the first NaN.
  const Tensor largest = argmax(values.transpose(axis, -1), -1, {.keepdim = true}).transpose(axis, -1);
  index = where(isnan(gather(values, axis, largest)), largest, index);
  const Tensor middle = gather(x, axis, index);
  return options.keepdim ? TopkResult{middle, index} : TopkResult{middle.squeeze(axis), index.squeeze(axis)};
}

}  // namespace retape
