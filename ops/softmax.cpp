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

/// Whether working along the later axes beats transposing. On the CPU it does only if that would give rows of less than
/// a vector or two.
bool suits_columns(const Tensor& x, int axis) {
  constexpr std::int64_t kShort = 64, kFullVectors = 16, kFullSectors = 8, kFullBlock = 1024;
  const std::int64_t inner = x.shape().product(axis + 1, x.rank());
  if (!x.is_contiguous() || x.numel() == 0 || inner == 1) return false;
  if (x.device().is_gpu()) return inner >= kFullSectors || x.size(axis) * inner >= kFullBlock;
  return x.size(axis) < kShort && inner >= kFullVectors;
}

/// On a GPU: the softmax of `in`, or with dy, the gradient for the result `in`.
Tensor run_on_columns(const Tensor& in, const Tensor& dy, int axis, bool log) {
  const Shape shape{in.shape().product(0, axis), in.size(axis), in.shape().product(axis + 1, in.rank())};
  Tensor out = empty(in.shape(), in.options());
  detail::row_kernels(in).softmax_of_columns(detail::view_as(out, shape), detail::view_as(in, shape),
                                             detail::view(detail::raw_contiguous(dy)), log);
  return out;
}

Tensor softmax_across_rows(const Tensor& x, int axis, bool log) {
  const auto composed = [&] { return (log ? naive::log_softmax : naive::softmax)(detail::alias(x), axis); };
  Tensor y = x.device().is_gpu() ? run_on_columns(x, {}, axis, log) : detail::in_few_passes(x, composed);
  detail::context().kernel = "softmax-columns";
  record(
      log ? "log_softmax" : "softmax", {x}, {y}, {y},
      [axis, log](Backward& step) {
        const Tensor &output = step.saved(0), &dy = step.grad();
        if (dy.device().is_gpu() && !step.creates_graph()) return step.give(0, run_on_columns(output, dy, axis, log));
        step.give(0, detail::in_few_passes(dy, [&] { return composed_backward(dy, output, log, axis); }));
      },
      kAnyOrder);
  return y;
}

Tensor fused_softmax(const Tensor& x, int axis, bool log) {
  detail::check_rows("input", x);
  axis = detail::checked_axis(axis, x.shape());
  if (suits_columns(x, axis)) return softmax_across_rows(x, axis, log);
  if (axis != x.rank() - 1) return fused_softmax(x.transpose(axis, -1), -1, log).transpose(axis, -1);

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
