#include <cmath>
#include <retape/core/check.hpp>
#include <retape/nn/init.hpp>
#include <retape/ops/ops.hpp>

namespace retape::nn::init {
namespace {

/// Numbers are drawn and scaled in f32 or wider, so that a 16-bit weight is rounded once.
Initializer scaled_draw(Tensor (*draw)(const Shape&, const TensorOptions&), double scale, double shift) {
  if (!std::isfinite(scale) || !std::isfinite(shift) || scale < 0)
    detail::fail<ValueError>("init: cannot spread numbers by {} from {}", scale, shift);
  return [=](const Tensor& x) {
    const NoGrad no_grad;
    detail::check_floating("init: a randomly filled tensor", x);
    const Tensor values = draw(x.shape(), {x.dtype() == f64 ? f64 : f32, x.device()}).mul_(scale);
    x.copy_(shift == 0 ? values : values.add_(shift));
  };
}

/// Axis 1 gives the fan-in and axis 0 the fan-out; a convolution's kernel multiplies both.
double fan(const Tensor& weight, int axis) {
  if (weight.rank() < 2) detail::fail<ShapeError>("init: weight {} needs two axes to have fans", weight.shape());
  return static_cast<double>(std::max<std::int64_t>(weight.size(axis) * weight.shape().product(2, weight.rank()), 1));
}

}  // namespace

Initializer constant(double value) {
  return [value](const Tensor& x) {
    const NoGrad no_grad;
    x.fill_(value);
  };
}

Initializer uniform(double low, double high) { return scaled_draw(rand, high - low, low); }

Initializer normal(double mean, double deviation) { return scaled_draw(randn, deviation, mean); }

Initializer kaiming_normal() {
  return [](const Tensor& weight) { normal(0, std::sqrt(2 / fan(weight, 1)))(weight); };
}

Initializer xavier_uniform() {
  return [](const Tensor& weight) {
    const double bound = std::sqrt(6 / (fan(weight, 0) + fan(weight, 1)));
    uniform(-bound, bound)(weight);
  };
}

}  // namespace retape::nn::init
