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

/// log(1 + exp(x)), in a form that cannot overflow.
Tensor log1p_exp(const Tensor& x) { return relu(x) + log1p(exp(-abs(x))); }

/// Gives y the gradient slope(x, dy), in at least f32. Differentiating the ops that made y would keep their results,
/// and take more passes.
template <class Slope>
Tensor with_slope(std::string_view name, const Tensor& x, Tensor y, const Slope& slope) {
  record(
      name, {x}, {y}, {x},
      [slope](Backward& step) {
        const Tensor& saved = step.saved(0);
        step.give(0,
                  in_few_passes(saved, [&] { return slope(widened(saved), widened(step.grad())).to(saved.dtype()); }));
      },
      kAnyOrder);
  return y;
}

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
  // It steps from the nearer end, so that both ends are exact.
  const Tensor& larger = start.numel() > end.numel() ? start : end;
  const auto span = [&] { return widened(end) - widened(start); };
  if (weight.tensor() == nullptr) {
    const auto share = weight.number().as<double>();
    const bool from_start = std::abs(share) < 0.5;
    return in_few_passes(larger, [&] {
      return (span() * (from_start ? share : share - 1) + widened(from_start ? start : end)).to(start.dtype());
    });
  }
  return in_few_passes(*weight.tensor(), [&] {
    const Tensor share = widened(*weight.tensor()), from_start = abs(share) < 0.5,
                 step = where(from_start, share, share - 1);
    return in_few_passes(larger,
                         [&] { return (span() * step + widened(where(from_start, start, end))).to(start.dtype()); });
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
  return with_slope("leaky_relu", x, raw_binary(BinaryOp::leaky_relu, {x}, {.number = negative_slope}),
                    [negative_slope](const Tensor& input, const Tensor& dy) {
                      return dy * raw_where(input > 0, {.number = 1}, {.number = negative_slope}, dy.dtype());
                    });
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
  const Tensor y = in_few_passes(x, [&] {
    const Tensor wide = widened(x.detach()), scaled = wide * options.beta;
    return where(scaled > options.threshold, wide, log1p_exp(scaled) / options.beta).to(x.dtype());
  });
  return with_slope("softplus", x, y, [options](const Tensor& input, const Tensor& dy) {
    const Tensor scaled = input * options.beta;
    return where(scaled > options.threshold, dy, dy * sigmoid(scaled));
  });
}

Tensor adl_barrier::logsigmoid(const Tensor& x) {
  const OpScope scope("logsigmoid");
  check_floating("input", x);
  const Tensor y = in_few_passes(x, [&] { return (-log1p_exp(-widened(x.detach()))).to(x.dtype()); });
  return with_slope("logsigmoid", x, y, [](const Tensor& input, const Tensor& dy) { return dy * sigmoid(-input); });
}

}  // namespace retape
