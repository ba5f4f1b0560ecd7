// where() sends a zero gradient down the branch that it did not take, and zero times infinity is NaN. So a formula
// that can overflow gets a harmless input wherever its result is not used.

#include <cmath>
#include <limits>
#include <retape/ops/composing.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/piecewise.hpp>

namespace retape {
namespace {

using namespace detail;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace

Tensor adl_barrier::sign(const Tensor& x) {
  const OpScope scope("sign");
  if (x.dtype() == boolean) return x.clone();
  if (!is_floating(x.dtype())) return clamp(x, x.dtype() == u8 ? 0 : -1, 1);
  Tensor y = raw_unary_backward(UnaryOp::abs, ones({}, x.options()), x);  // the derivative of |x|
  record("sign", {x}, {y}, {}, [](Backward& step) { step.give(0, zeros_like(step.grad())); }, kAnyOrder);
  return y;
}

Tensor adl_barrier::lerp(const Tensor& start, const Tensor& end, const TensorOrNumber& weight) {
  if (autocasting()) return autocast(Cast::promote, lerp, start, end, weight);
  const OpScope scope("lerp");
  check_floating("start", start);
  check_alike("start", start, "end", end);
  if (weight.tensor() != nullptr) check_alike("start", start, "weight", *weight.tensor());
  return in_few_passes(start.numel() > end.numel() ? start : end, [&] {
    const Tensor a = widened(start), b = widened(end), span = b - a;
    if (weight.tensor() == nullptr) {
      const auto share = weight.number().as<double>();
      return (std::abs(share) < 0.5 ? a + span * share : b - span * (1 - share)).to(start.dtype());
    }
    const Tensor share = widened(*weight.tensor()), from_start = abs(share) < 0.5;
    return (where(from_start, a, b) + span * where(from_start, share, share - 1)).to(start.dtype());
  });
}

Tensor adl_barrier::nan_to_num(const Tensor& x, const NanToNumOptions& options) {
  const OpScope scope("nan_to_num");
  if (!is_floating(x.dtype())) return x.clone();
  const double largest = traits(x.dtype()).highest;
  return in_few_passes(x, [&] {
    const Tensor y = where(x == kInfinity, options.posinf.value_or(largest), where(isnan(x), options.nan, x));
    return where(x == -kInfinity, options.neginf.value_or(-largest), y);
  });
}

Tensor adl_barrier::leaky_relu(const Tensor& x, double negative_slope) {
  const OpScope scope("leaky_relu");
  check_floating("input", x);
  return in_few_passes(x, [&] { return where(x > 0, x, x * negative_slope); });
}

Tensor adl_barrier::elu(const Tensor& x, double alpha) {
  const OpScope scope("elu");
  check_floating("input", x);
  return in_few_passes(x, [&] {
    const Tensor wide = widened(x), positive = x > 0;
    return where(positive, wide, expm1(where(positive, 0, wide)) * alpha).to(x.dtype());
  });
}

Tensor adl_barrier::softplus(const Tensor& x, const SoftplusOptions& options) {
  if (autocasting()) return autocast(Cast::wide, softplus, x, options);
  const OpScope scope("softplus");
  check_floating("input", x);
  if (options.beta == 0 || !std::isfinite(options.beta))
    fail<ValueError>("beta must be finite and not 0, but is {}", options.beta);
  return in_few_passes(x, [&] {
    const Tensor wide = widened(x), scaled = options.beta == 1 ? wide : wide * options.beta;
    return where(scaled > options.threshold, wide, logsigmoid(-scaled) / -options.beta).to(x.dtype());
  });
}

Tensor adl_barrier::logsigmoid(const Tensor& x) {
  const OpScope scope("logsigmoid");
  check_floating("input", x);
  // Both branches equal the function everywhere, so every derivative is right at 0 too. With abs() it would not be.
  return in_few_passes(x, [&] {
    const Tensor wide = widened(x), negative = x < 0;
    return (where(negative, wide, 0) - log1p(exp(where(negative, wide, -wide)))).to(x.dtype());
  });
}

}  // namespace retape
