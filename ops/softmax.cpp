#include <retape/ops/composing.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/row_support.hpp>
#include <retape/ops/softmax.hpp>

namespace retape {
namespace {

using detail::autocast;
using detail::autocasting;
using detail::Cast;
using detail::kAnyOrder;
using detail::Rows;

Tensor composed_backward(const Tensor& upstream, const Tensor& output, bool log, int axis = -1) {
  const Tensor dy = detail::widened(upstream), y = detail::widened(output);
  const Tensor dx =
      log ? dy - exp(y) * sum(dy, axis, {.keepdim = true}) : y * (dy - sum(dy * y, axis, {.keepdim = true}));
  return dx.to(output.dtype());
}

/// On the CPU, vectors along the later axes beat transposing a short axis into rows of less than a vector or two.
bool has_short_outer_axis(const Tensor& x, int axis) {
  constexpr std::int64_t kShort = 64, kFullVectors = 16;
  return !x.device().is_gpu() && x.is_contiguous() && x.size(axis) < kShort && x.size(axis) > 0 &&
         x.shape().product(detail::checked_axis(axis, x.shape()) + 1, x.rank()) >= kFullVectors;
}

Tensor softmax_across_rows(const Tensor& x, int axis, bool log) {
  detail::context().kernel = "softmax-columns";
  Tensor y = detail::in_few_passes(x, [&] {
    const Tensor values = detail::alias(x);
    return log ? naive::log_softmax(values, axis) : naive::softmax(values, axis);
  });
  record(
      log ? "log_softmax" : "softmax", {x}, {y}, {y},
      [axis, log](Backward& step) {
        step.give(0, detail::in_few_passes(step.grad(),
                                           [&] { return composed_backward(step.grad(), step.saved(0), log, axis); }));
      },
      kAnyOrder);
  return y;
}

Tensor fused_softmax(const Tensor& x, int axis, bool log) {
  detail::check_rows("input", x);
  if (has_short_outer_axis(x, axis)) return softmax_across_rows(x, axis, log);
  if (detail::checked_axis(axis, x.shape()) != x.rank() - 1)
    return fused_softmax(x.transpose(axis, -1), -1, log).transpose(axis, -1);

  const Tensor y = empty(x.shape(), x.options());
  if (y.numel() > 0) detail::row_kernels(x).softmax(Rows(y), Rows(x), log);

  record(
      log ? "log_softmax" : "softmax", {x}, {y}, {y},
      [log](Backward& step) {
        const Tensor& output = step.saved(0);
        if (step.creates_graph()) return step.give(0, composed_backward(step.grad(), output, log));
        Tensor dx = empty(output.shape(), output.options());
        if (dx.numel() > 0) detail::row_kernels(dx).softmax_backward(Rows(dx), Rows(step.grad()), Rows(output), log);
        step.give(0, std::move(dx));
      },
      kAnyOrder);
  return y;
}

Tensor minus_maximum(const Tensor& x, int axis) {
  detail::check_rows("input", x);
  const Tensor wide = detail::widened(x);
  return x.size(axis) == 0 ? wide : wide - max(wide.detach(), axis, {.keepdim = true});
}

}  // namespace

Tensor softmax(const Tensor& x, int axis) {
  if (autocasting()) return autocast(Cast::wide, softmax, x, axis);
  const detail::OpScope scope("softmax");
  return detail::modes().naive ? naive::softmax(x, axis) : fused_softmax(x, axis, false);
}

Tensor log_softmax(const Tensor& x, int axis) {
  if (autocasting()) return autocast(Cast::wide, log_softmax, x, axis);
  const detail::OpScope scope("log_softmax");
  return detail::modes().naive ? naive::log_softmax(x, axis) : fused_softmax(x, axis, true);
}

Tensor naive::softmax(const Tensor& x, int axis) {
  if (autocasting()) return autocast(Cast::wide, naive::softmax, x, axis);
  const detail::OpScope scope("softmax");
  Tensor y = minus_maximum(x, axis);
  y = exp(y);
  y = y / sum(y, axis, {.keepdim = true});
  return y.to(x.dtype());
}

Tensor naive::log_softmax(const Tensor& x, int axis) {
  if (autocasting()) return autocast(Cast::wide, naive::log_softmax, x, axis);
  const detail::OpScope scope("log_softmax");
  Tensor y = minus_maximum(x, axis);
  const Tensor total = sum(exp(y), axis, {.keepdim = true});
  y = y - log(total);
  return y.to(x.dtype());
}

}  // namespace retape
