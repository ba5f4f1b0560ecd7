#include <retape/ops/elementwise.hpp>
#include <retape/ops/losses.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/support.hpp>

namespace retape {
namespace {

using namespace detail;

template <class Formula>
Tensor loss(std::string_view name, const Tensor& x, const Tensor& target, const LossOptions& options,
            const Formula& formula) {
  const OpScope scope(name);
  check_floating("input", x);
  check_alike("input", x, "target", target);
  check_same_shape("input", x, "target", target);
  Tensor each = formula(widened(x), widened(target));
  if (options.reduction == Reduction::none) return each;
  return options.reduction == Reduction::mean ? mean(each) : sum(each);
}

Tensor bounded_log(const Tensor& x) { return clamp(log(x), -100); }

}  // namespace

Tensor mse_loss(const Tensor& x, const Tensor& target, const LossOptions& options) {
  return loss("mse_loss", x, target, options, [](const Tensor& a, const Tensor& b) { return square(a - b); });
}

Tensor binary_cross_entropy(const Tensor& x, const Tensor& target, const LossOptions& options) {
  return loss("binary_cross_entropy", x, target, options, [](const Tensor& p, const Tensor& t) {
    // The tape would give 0 / 0 for a probability of 0 or 1, so this has a backward of its own.
    Tensor y = (t.detach() - 1) * bounded_log(1 - p.detach()) - t.detach() * bounded_log(p.detach());
    record("binary_cross_entropy", {p, t}, {y}, {p, t}, [](Backward& step) {
      const Tensor& saved = step.saved(0);
      if (step.needs(0)) step.give(0, step.grad() * (saved - step.saved(1)) / maximum(saved * (1 - saved), 1e-12));
      if (step.needs(1)) step.give(1, step.grad() * (bounded_log(1 - saved) - bounded_log(saved)));
    });
    return y;
  });
}

Tensor binary_cross_entropy_with_logits(const Tensor& x, const Tensor& target, const LossOptions& options) {
  return loss("binary_cross_entropy_with_logits", x, target, options, [](const Tensor& logit, const Tensor& t) {
    return maximum(logit, 0) - logit * t + log(1 + exp(-abs(logit)));
  });
}

}  // namespace retape
