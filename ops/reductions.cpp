#include <algorithm>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/support.hpp>
#include <utility>

namespace retape {
namespace {

using namespace detail;

/// The shapes of a reduction.
struct Plan {
  Shape input;
  Shape kept;  // with 1 for each reduced axis
  Shape result;
  std::int64_t count = 1;  // of the elements behind each result

  Plan(const Tensor& x, const Axes& axes, bool keepdim) : input(x.shape()), kept(input) {
    const Shape chosen = axes.list ? checked_axes(*axes.list, input) : Shape{};
    for (int axis = 0; axis < input.rank(); ++axis) {
      const bool reduced = !axes.list || std::ranges::count(chosen, axis) > 0;
      if (reduced) count *= std::exchange(kept[axis], 1);
      if (!reduced || keepdim) result.push_back(kept[axis]);
    }
  }

  Tensor spread(const Tensor& reduced) const { return reduced.reshape(kept).expand(input); }
};

Tensor reduced(ReduceOp op, const Tensor& x, const Plan& plan) {
  const bool indices = op == ReduceOp::argmax || op == ReduceOp::argmin;
  return alias(raw_reduce(op, x, plan.kept, indices ? i64 : x.dtype()), plan.result, contiguous_strides(plan.result),
               0);
}

Tensor summable(const Tensor& x) { return is_floating(x.dtype()) ? x : x.to(i64); }

/// Positive if any flag is set, but not exact: a GPU sums bf16 much faster than i64.
Tensor count_of(const Tensor& flags, const Axes& axes, const ReduceOptions& options) {
  return sum(flags.device().is_gpu() ? flags.to(bf16) : flags, axes, options);
}

Tensor extreme(std::string_view name, ReduceOp op, const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  const OpScope scope(name);
  const Plan plan(x, axes, options.keepdim);
  Tensor y = reduced(op, x, plan);
  record(
      name, {x}, {y}, {x, y},
      [plan, axes](Backward& step) {
        const Tensor dy = widened(step.grad()).reshape(plan.kept);
        const Tensor chosen = (step.saved(0) == plan.spread(step.saved(1))).to(dy.dtype());
        step.give(0, (chosen * (dy / sum(chosen, axes, {.keepdim = true}))).to(step.grad().dtype()));
      },
      kAnyOrder);
  return y;
}

Tensor running_sum(const Tensor& x, int axis, bool reverse) {
  const Shape lines{x.shape().product(0, axis), x.shape()[axis], x.shape().product(axis + 1, x.rank())};
  Tensor y = empty(x.shape(), x.options());
  if (y.numel() > 0) primitives(x).cumsum(view_as(y, lines), view_as(raw_contiguous(x), lines), reverse);
  record(
      "cumsum", {x}, {y}, {},
      [axis, reverse](Backward& step) {
        step.give(0, step.grad().size(axis) == 1 ? step.grad() : running_sum(step.grad(), axis, !reverse));
      },
      kAnyOrder);
  return y;
}

}  // namespace

Tensor detail::summed_to(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  Shape axes;
  for (int axis = -x.rank(); axis < 0; ++axis)
    if (axis < -shape.rank() || shape[axis] != x.size(axis)) axes.push_back(axis);
  return sum(x, axes).reshape(shape);
}

void detail::give_summed(Backward& step, std::size_t input, const Tensor& gradient, const Shape& shape) {
  if (!step.needs(input)) return;
  const RecordedInput recorded(step, input);
  const DType dtype = recorded.options().dtype;
  if (gradient.shape() == shape) return step.give(input, gradient.to(dtype));
  if (gradient.numel() == shape.numel()) return step.give(input, gradient.reshape(shape).to(dtype));
  if (step.creates_graph()) return step.give(input, summed_to(widened(gradient), shape).to(dtype));
  Shape kept = shape;
  while (kept.rank() < gradient.rank()) kept.insert(0, 1);
  // Under fusion, the sums and their addition to earlier ones both join other kernels.
  if (!fuses_reductions(gradient))
    if (const Tensor total = recorded.accumulator(Accumulation::any_width); total.defined())
      return raw_add_sums(total, gradient, kept);
  Tensor sums = alias(raw_reduce(ReduceOp::sum, gradient, kept, dtype), shape, contiguous_strides(shape), 0);
  step.give(input, std::move(sums));
}

Tensor sum(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  if (autocasting()) return autocast(Cast::wide, sum, x, axes, options);
  const OpScope scope("sum");
  const Plan plan(x, axes, options.keepdim);
  // The CPU's kernel widens bytes itself, which spares a copy of eight times their size.
  const bool as_bytes = size_of(x.dtype()) == 1 && !x.device().is_gpu() && !is_pending(x);
  Tensor y = as_bytes ? raw_reduce(ReduceOp::sum, x, plan.kept, i64).reshape(plan.result)
                      : reduced(ReduceOp::sum, summable(x), plan);
  record("sum", {x}, {y}, {}, [plan](Backward& step) { step.give(0, plan.spread(step.grad())); }, kAnyOrder);
  return y;
}

Tensor mean(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  const OpScope scope("mean");
  check_floating("input", x);
  const Plan plan(x, axes, options.keepdim);
  Tensor y = reduced(ReduceOp::mean, x, plan);
  record(
      "mean", {x}, {y}, {}, [plan](Backward& step) { step.give(0, plan.spread(step.grad() / plan.count)); }, kAnyOrder);
  return y;
}

Tensor max(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return extreme("max", ReduceOp::max, x, axes, options);
}

Tensor min(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return extreme("min", ReduceOp::min, x, axes, options);
}

Tensor argmax(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  const OpScope scope("argmax");
  return reduced(ReduceOp::argmax, x, Plan(x, axes, options.keepdim));
}

Tensor argmin(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  const OpScope scope("argmin");
  return reduced(ReduceOp::argmin, x, Plan(x, axes, options.keepdim));
}

Tensor any(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  const OpScope scope("any");
  if (x.dtype() == boolean && !x.device().is_gpu()) return count_of(x, axes, options) > 0;
  return count_of(x != 0, axes, options) > 0;
}

Tensor all(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  const OpScope scope("all");
  if (x.dtype() == boolean && !x.device().is_gpu())
    return count_of(x, axes, options) == Plan(x, axes, options.keepdim).count;
  return count_of(x == 0, axes, options) == 0;
}

Tensor logsumexp(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  if (autocasting()) return autocast(Cast::wide_real, logsumexp, x, axes, options);
  const OpScope scope("logsumexp");
  check_floating("input", x);
  const Tensor wide = widened(x);
  Tensor shift = (x.numel() > 0 ? max : sum)(wide.detach(), axes, {.keepdim = true});
  shift = where(isfinite(shift), shift, 0);
  // The largest term is 1, and a sum that includes it would lose terms below 2^-24. So the terms that equal 1 are
  // counted separately, and log1p takes the rest.
  const Tensor below = wide - shift, ones = (below == 0).to(wide.dtype());
  const Tensor y = log1p(sum(exp(below) - ones, axes, options) + (sum(ones, axes, options) - 1));
  return (y + shift.reshape(y.shape())).to(x.dtype());
}

Tensor var(const Tensor& x, const Axes& axes, const VarOptions& options) {
  const OpScope scope("var");
  check_floating("input", x);
  const Tensor wide = widened(x);
  const Tensor squares = square(wide - mean(wide, axes, {.keepdim = true}));
  const double freedom = static_cast<double>(Plan(x, axes, false).count) - static_cast<double>(options.correction);
  return (sum(squares, axes, {.keepdim = options.keepdim}) / std::max(freedom, 0.0)).to(x.dtype());
}

Tensor cumsum(const Tensor& x, int axis) {
  if (autocasting()) return autocast(Cast::wide, cumsum, x, axis);
  const OpScope scope("cumsum");
  axis = checked_axis(axis, x.shape());
  return running_sum(summable(x), axis, false);
}

TopkResult topk(const Tensor& x, std::int64_t k, const TopkOptions& options) {
  const OpScope scope("topk");
  const int axis = checked_axis(options.axis, x.shape());
  if (k < 0 || k > x.size(axis))
    fail<ValueError>("k is {}, but axis {} of {} has size {}", k, axis, x.shape(), x.size(axis));
  const Tensor rows = raw_contiguous(alias(x).transpose(axis, -1));
  Shape shape = rows.shape();
  shape[-1] = k;
  Tensor values = empty(shape, x.options()), indices = empty(shape, {i64, x.device()});
  if (values.numel() > 0) {
    const std::int64_t count = values.numel() / k;
    primitives(x).topk(view_as(values, {count, k}), view_as(indices, {count, k}), view_as(rows, {count, x.size(axis)}),
                       options.largest);
  }
  values = values.transpose(axis, -1);
  indices = indices.transpose(axis, -1);
  record(
      "topk", {x}, {values}, {indices},
      [axis, from = x.shape()](Backward& step) {
        step.give(0,
                  scatter_add(raw_full({}, 0, step.grad().options()).expand(from), axis, step.saved(0), step.grad()));
      },
      kAnyOrder);
  return {values, indices};
}

}  // namespace retape
