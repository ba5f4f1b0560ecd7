#include <limits>
#include <retape/core/kernels/distributions.hpp>
#include <retape/core/random.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/support.hpp>

namespace retape {
namespace {

using namespace detail;

Tensor unary_op(std::string_view name, UnaryOp op, const Tensor& x) {
  const OpScope scope(name);
  check_floating("input", x);
  Tensor y = empty(x.shape(), x.options());
  if (y.numel() > 0) primitives(x).unary(op, view(y), view(x));
  record(name, {x}, {y}, {saves_output(op) ? y : x}, [op](Backward& step) {
    const Tensor& saved = step.saved(0);
    Tensor dx = empty(saved.shape(), saved.options());
    if (dx.numel() > 0) primitives(dx).unary_backward(op, view(dx), view(step.grad()), view(saved));
    step.give(0, std::move(dx));
  });
  return y;
}

Tensor dropped(const Tensor& x, RandomKey key, double p) {
  Tensor y = empty(x.shape(), x.options());
  if (y.numel() > 0) primitives(x).dropout(view(y), view(raw_contiguous(x)), key, p);
  return y;
}

}  // namespace

Tensor exp(const Tensor& x) { return unary_op("exp", UnaryOp::exp, x); }
Tensor log(const Tensor& x) { return unary_op("log", UnaryOp::log, x); }
Tensor sqrt(const Tensor& x) { return unary_op("sqrt", UnaryOp::sqrt, x); }
Tensor rsqrt(const Tensor& x) { return unary_op("rsqrt", UnaryOp::rsqrt, x); }
Tensor sin(const Tensor& x) { return unary_op("sin", UnaryOp::sin, x); }
Tensor cos(const Tensor& x) { return unary_op("cos", UnaryOp::cos, x); }
Tensor tanh(const Tensor& x) { return unary_op("tanh", UnaryOp::tanh, x); }
Tensor sigmoid(const Tensor& x) { return unary_op("sigmoid", UnaryOp::sigmoid, x); }
Tensor silu(const Tensor& x) { return unary_op("silu", UnaryOp::silu, x); }

Tensor gelu(const Tensor& x, const GeluOptions& options) {
  return unary_op("gelu", options.tanh ? UnaryOp::gelu_tanh : UnaryOp::gelu, x);
}

Tensor relu(const Tensor& x) {
  const OpScope scope("relu");
  return is_floating(x.dtype()) ? unary_op("relu", UnaryOp::relu, x) : maximum(x, 0);
}

Tensor abs(const Tensor& x) {
  const OpScope scope("abs");
  return is_floating(x.dtype()) ? unary_op("abs", UnaryOp::abs, x) : where(x < 0, -x, x);
}

Tensor square(const Tensor& x) {
  const OpScope scope("square");
  return is_floating(x.dtype()) ? pow(x, 2) : x * x;
}

Tensor isnan(const Tensor& x) {
  const OpScope scope("isnan");
  return x != x;  // NOLINT(misc-redundant-expression)
}

Tensor isfinite(const Tensor& x) {
  const OpScope scope("isfinite");
  return is_floating(x.dtype()) ? abs(x.detach()) < std::numeric_limits<double>::infinity() : ~isnan(x);
}

Tensor dropout(const Tensor& x, double p) {
  const OpScope scope("dropout");
  check_floating("input", x);
  if (!(p >= 0 && p <= 1)) fail<ValueError>("the probability must be in [0, 1], not {}", p);
  if (p == 0) return x;
  const RandomKey key = next_random_key();
  Tensor y = dropped(x, key, p);
  record("dropout", {x}, {y}, {}, [key, p](Backward& step) { step.give(0, dropped(step.grad(), key, p)); });
  return y;
}

}  // namespace retape
