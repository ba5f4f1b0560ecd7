#include <algorithm>
#include <limits>
#include <retape/core/formulas/distributions.hpp>
#include <retape/core/random.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/support.hpp>

namespace retape {
namespace {

using namespace detail;

/// The formulas of unary_backward, in ops that can be differentiated.
Tensor composed_backward(UnaryOp op, const Tensor& dy, const Tensor& saved) {
  const Tensor &x = saved, &y = saved;
  switch (op) {
    case UnaryOp::abs: return where(x > 0, dy, where(x < 0, -dy, 0));
    case UnaryOp::exp: return dy * y;
    case UnaryOp::log: return dy / x;
    case UnaryOp::sqrt: return dy / (y * 2);
    case UnaryOp::rsqrt: return dy * -0.5 * y * y * y;
    case UnaryOp::sin: return dy * cos(x);
    case UnaryOp::cos: return dy * -sin(x);
    case UnaryOp::tanh: return dy * (1 - y * y);
    case UnaryOp::sigmoid: return dy * y * (1 - y);
    case UnaryOp::relu: return where(y == 0, 0, dy);
    case UnaryOp::log1p: return dy / (1 + x);
    case UnaryOp::expm1: return dy * exp(x);
    case UnaryOp::erf: return dy * k2RsqrtPi * exp(-x * x);
    case UnaryOp::acos: return dy * -rsqrt((1 - x) * (1 + x));
    case UnaryOp::silu: return dy * sigmoid(x) * (1 + x * sigmoid(-x));
    case UnaryOp::gelu: return dy * (0.5 + 0.5 * erf(x * kRsqrt2) + x * kRsqrt2Pi * exp(-0.5 * x * x));
    case UnaryOp::gelu_tanh: {
      const Tensor gate = sigmoid(x * (kGeluLinear + kGeluCubic * x * x)), slope = x * gate * (1 - gate);
      return dy * (gate + slope * kGeluLinear + slope * x * x * (3 * kGeluCubic));
    }
    case UnaryOp::floor:
    case UnaryOp::ceil:
    case UnaryOp::round: break;
  }
  return raw_full(dy.shape(), 0, dy.options());
}

/// The ops that PyTorch's autocast runs in f32.
bool needs_f32(UnaryOp op) {
  using enum UnaryOp;
  return op == exp || op == expm1 || op == log || op == log1p || op == rsqrt || op == acos;
}

Tensor unary_op(std::string_view name, UnaryOp op, const Tensor& x) {
  if (autocasting()) return autocast(needs_f32(op) ? Cast::wide_real : Cast::real, unary_op, name, op, x);
  const OpScope scope(name);
  check_floating("input", x);
  Tensor y = raw_unary(op, x);
  record(
      name, {x}, {y}, {saves_output(op) ? y : x},
      [op](Backward& step) {
        const Tensor &dy = step.grad(), &saved = step.saved(0);
        step.give(0, step.creates_graph() ? composed_backward(op, widened(dy), widened(saved)).to(dy.dtype())
                                          : raw_unary_backward(op, dy, saved));
      },
      kAnyOrder);
  return y;
}

Tensor dropped(const Tensor& x, RandomKey key, double p) {
  Tensor y = raw_dropout(x, key, p);
  record("dropout", {x}, {y}, {}, [key, p](Backward& step) { step.give(0, dropped(step.grad(), key, p)); }, kAnyOrder);
  return y;
}

Tensor rounding_op(std::string_view name, UnaryOp op, const Tensor& x) {
  if (!is_floating(x.dtype())) return x.clone();
  const OpScope scope(name);
  Tensor y = raw_unary(op, x);
  record(
      name, {x}, {y}, {}, [](Backward& step) { step.give(0, raw_full(step.grad().shape(), 0, step.grad().options())); },
      kAnyOrder);
  return y;
}

}  // namespace

Tensor exp(const Tensor& x) { return unary_op("exp", UnaryOp::exp, x); }
Tensor log(const Tensor& x) { return unary_op("log", UnaryOp::log, x); }
Tensor sqrt(const Tensor& x) { return unary_op("sqrt", UnaryOp::sqrt, x); }
Tensor rsqrt(const Tensor& x) { return unary_op("rsqrt", UnaryOp::rsqrt, x); }
Tensor sin(const Tensor& x) { return unary_op("sin", UnaryOp::sin, x); }
Tensor cos(const Tensor& x) { return unary_op("cos", UnaryOp::cos, x); }
Tensor adl_barrier::acos(const Tensor& x) { return unary_op("acos", UnaryOp::acos, x); }
Tensor adl_barrier::log1p(const Tensor& x) { return unary_op("log1p", UnaryOp::log1p, x); }
Tensor adl_barrier::expm1(const Tensor& x) { return unary_op("expm1", UnaryOp::expm1, x); }
Tensor adl_barrier::erf(const Tensor& x) { return unary_op("erf", UnaryOp::erf, x); }
Tensor adl_barrier::floor(const Tensor& x) { return rounding_op("floor", UnaryOp::floor, x); }
Tensor adl_barrier::ceil(const Tensor& x) { return rounding_op("ceil", UnaryOp::ceil, x); }
Tensor adl_barrier::round(const Tensor& x) { return rounding_op("round", UnaryOp::round, x); }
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
  // The kernel's 16 random bits would be off by 1% and more where dropping, or keeping, is this rare.
  if (p < 1 && std::min(p, 1 - p) < 0x1p-10)
    return where(random_bits(x.shape(), x.device()) < static_cast<std::int64_t>(p * kRandomBitsEnd), 0, x / (1 - p));
  return dropped(x, next_random_key(), p);
}

}  // namespace retape
