#include <retape/core/formulas/elementwise.hpp>
#include <retape/core/require.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/support.hpp>

namespace retape {
namespace {

using namespace detail;
using Binary = Tensor(const TensorOrNumber&, const TensorOrNumber&);

/// autocast() for an overloaded function, such as an operator: the parameter's type selects the overload.
Tensor promoted(Cast cast, Binary& op, const TensorOrNumber& a, const TensorOrNumber& b) {
  return autocast(cast, op, a, b);
}

bool is_mask(const TensorOrNumber& x) { return x.tensor() != nullptr && x.tensor()->dtype() == boolean; }

/// What a backward function keeps of an operand, apart from the tensor itself.
struct Side {
  Shape shape;
  Scalar number;

  TensorOrNumber with(const Tensor& saved) const { return saved.defined() ? TensorOrNumber(saved) : number; }
};

/// Two checked operands. A tensor is undefined where its operand is a number.
struct Pair {
  Tensor a, b;
  Side left, right;
  Shape shape;
  TensorOptions options;

  Pair(const TensorOrNumber& first, const TensorOrNumber& second, const TensorOptions* for_numbers = nullptr) {
    if (first.tensor() != nullptr) left.shape = (a = *first.tensor()).shape();
    if (second.tensor() != nullptr) right.shape = (b = *second.tensor()).shape();
    if (a.defined() && b.defined()) check_alike("the first operand", a, "the second", b);
    if (a.defined() || b.defined()) options = (a.defined() ? a : b).options();
    else if (for_numbers != nullptr) options = *for_numbers;
    else fail<ValueError>("one operand must be a tensor");
    left.number = checked_number(first.number(), options.dtype);
    right.number = checked_number(second.number(), options.dtype);
    shape = broadcast_shapes(left.shape, right.shape);
  }

  Argument first() const { return {a, left.number}; }
  Argument second() const { return {b, right.number}; }

  /// For ops that copy a number into their result, such as where: clamps finite numbers to the dtype's finite range.
  void hold_numbers() {
    left.number = held_number(left.number, options.dtype);
    right.number = held_number(right.number, options.dtype);
  }

  /// Whether a number would become infinite or 0 in f32, in which kernels compute all floats but f64.
  bool needs_f64() const {
    const auto is_lost = [](Scalar x) { return overflows(x, f32) || (x.as<double>() != 0 && x.as<float>() == 0); };
    return is_floating(options.dtype) && options.dtype != f64 && (is_lost(left.number) || is_lost(right.number));
  }

  /// Runs both passes of op in a wider dtype.
  Tensor computed_in(DType wide, Binary& op) const {
    const auto widen = [&](const Tensor& x) { return x.defined() ? x.to(wide) : x; };
    return op(left.with(widen(a)), right.with(widen(b))).to(options.dtype);
  }

  Tensor apply(BinaryOp op) const {
    if (!takes_integers(op)) check_floating("the operands", a.defined() ? a : b);
    if (options.dtype == boolean && op != BinaryOp::max && op != BinaryOp::min)
      fail<DTypeError>("bool has no arithmetic; use &, | and ~, or convert it with to()");
    return raw_binary(op, first(), second());
  }

  /// `tensor` if `other` needs a gradient, and otherwise undefined: only that gradient reads `tensor`.
  static Tensor kept_for(const Tensor& other, const Tensor& tensor) { return needs_grad(other) ? tensor : Tensor{}; }
};

/// Records an op whose gradients take several steps, which therefore run in the accumulator dtype.
/// gradient(side, dy, a, b) gives that of a or of b, in the output's shape.
using Gradient = Tensor (*)(int side, const Tensor& dy, const TensorOrNumber& a, const TensorOrNumber& b);
void record_stepwise(std::string_view name, const Pair& pair, const Tensor& y, Gradient gradient) {
  record(
      name, {pair.a, pair.b}, {y}, {pair.a, pair.b},
      [left = pair.left, right = pair.right, gradient](Backward& step) {
        const auto saved = [&](int side) { return step.saved(side).defined() ? widened(step.saved(side)) : Tensor{}; };
        const Tensor a = saved(0), b = saved(1), dy = widened(step.grad());
        for (const int side : {0, 1})
          if (step.needs(side))
            give_summed(step, side, gradient(side, dy, left.with(a), right.with(b)), (side == 0 ? left : right).shape);
      },
      kAnyOrder);
}

/// A number as a tensor like `model`, for formulas that would otherwise have no tensor operand.
Tensor as_tensor(const TensorOrNumber& x, const Tensor& model) {
  return x.tensor() != nullptr ? *x.tensor() : raw_full({}, x.number(), model.options());
}

/// Small whole exponents need no logarithm.
Tensor power(const Pair& pair) {
  if (pair.b.defined() || !is_floating(pair.options.dtype)) return pair.apply(BinaryOp::pow);
  const auto exponent = pair.right.number.as<double>();
  if (exponent == 0) return raw_full(pair.shape, 1, pair.options);
  if (exponent == 1) return raw_binary(BinaryOp::mul, pair.first(), {.number = 1});
  if (exponent == -1) return raw_binary(BinaryOp::div, {.number = 1}, pair.first());
  return exponent == 2 ? raw_binary(BinaryOp::mul, pair.first(), pair.first()) : pair.apply(BinaryOp::pow);
}

Tensor pow_gradient(int side, const Tensor& dy, const TensorOrNumber& base, const TensorOrNumber& exponent) {
  if (side == 0 && exponent.tensor() == nullptr) {
    const auto n = exponent.number().as<double>();
    if (n == 0) return raw_full(dy.shape(), 0, dy.options());
    if (n == 1) return dy;
    return dy * ((n == 2 ? *base.tensor() : pow(base, n - 1)) * n);
  }
  const Tensor a = as_tensor(base, dy), b = as_tensor(exponent, dy);
  if (side == 0) return dy * where(b == 0, 0, b * pow(a, b - 1));
  return dy * where((a == 0) & (b >= 0), 0, pow(a, b) * log(a));
}

Tensor atan2_gradient(int side, const Tensor& dy, const TensorOrNumber& first, const TensorOrNumber& second) {
  // Both are divided by the larger, so that their squares neither overflow nor vanish. At the origin the gradient is 0.
  const Tensor y = as_tensor(first, dy), x = as_tensor(second, dy), larger = maximum(abs(y), abs(x)).detach();
  const Tensor scale = where(larger == 0, 1, larger), u = x / scale, v = y / scale;
  return dy * (side == 0 ? u : -v) / maximum(u * u + v * v, 0.5) / scale;
}

void check_divisor(const Pair& pair) {
  constexpr std::string_view kMessage = "integers cannot be divided by 0";
  if (is_floating(pair.options.dtype)) return;
  if (pair.b.defined()) require(pair.b != 0, kMessage);
  else if (pair.right.number.as<double>() == 0) fail<ValueError>("{}", kMessage);
}

template <BinaryOp kOp>
Tensor extreme_gradient(int side, const Tensor& dy, const TensorOrNumber& a, const TensorOrNumber& b) {
  const Tensor lost = (kOp == BinaryOp::max) == (side == 0) ? a < b : a > b;
  return where(lost, 0, where(a == b, dy * 0.5, dy));
}

template <BinaryOp kOp>
Tensor extreme(std::string_view name, const TensorOrNumber& a, const TensorOrNumber& b) {
  if (autocasting()) return autocast(Cast::choice, extreme<kOp>, name, a, b);
  const OpScope scope(name);
  Pair pair(a, b);
  pair.hold_numbers();
  Tensor y = pair.apply(kOp);
  record_stepwise(name, pair, y, extreme_gradient<kOp>);
  return y;
}

/// Rounds a number to a 16-bit dtype before a comparison, so that a tensor filled with the number equals it.
Scalar rounded(Scalar number, DType dtype) {
  if (dtype == f16) return static_cast<float>(Half(number.as<float>()));
  if (dtype == bf16) return static_cast<float>(BFloat16(number.as<float>()));
  return number;
}

/// `mirrored` is the op that gives the same with the operands exchanged.
Tensor comparison(std::string_view name, CompareOp op, CompareOp mirrored, const TensorOrNumber& a,
                  const TensorOrNumber& b) {
  if (a.tensor() == nullptr && b.tensor() != nullptr) return comparison(name, mirrored, op, b, a);
  if (autocasting()) return autocast(Cast::choice, comparison, name, op, mirrored, a, b);
  const OpScope scope(name);
  Pair pair(a, b);
  if (overflows(pair.right.number, pair.options.dtype)) pair.a = raw_convert(pair.a, f64);
  else pair.right.number = rounded(pair.right.number, pair.options.dtype);
  return raw_compare(op, pair.a, pair.second());
}

Tensor logical(std::string_view name, BinaryOp op, const Tensor& a, const Tensor& b) {
  const OpScope scope(name);
  check_dtype("the first operand", a, boolean);
  return Pair(a, b).apply(op);
}

}  // namespace

Tensor operator+(const TensorOrNumber& a, const TensorOrNumber& b) {
  if (autocasting()) return is_mask(a) && is_mask(b) ? maximum(a, b) : promoted(Cast::arithmetic, operator+, a, b);
  const OpScope scope("add");
  const Pair pair(a, b);
  Tensor y = pair.apply(BinaryOp::add);
  record(
      "add", {pair.a, pair.b}, {y}, {},
      [left = pair.left.shape, right = pair.right.shape](Backward& step) {
        give_summed(step, 0, step.grad(), left);
        give_summed(step, 1, step.grad(), right);
      },
      kAnyOrder);
  return y;
}

Tensor operator-(const TensorOrNumber& a, const TensorOrNumber& b) {
  if (autocasting()) return promoted(Cast::arithmetic, operator-, a, b);
  const OpScope scope("sub");
  const Pair pair(a, b);
  Tensor y = pair.apply(BinaryOp::sub);
  record(
      "sub", {pair.a, pair.b}, {y}, {},
      [left = pair.left.shape, right = pair.right.shape](Backward& step) {
        give_summed(step, 0, step.grad(), left);
        if (step.needs(1)) give_summed(step, 1, -step.grad(), right);
      },
      kAnyOrder);
  return y;
}

Tensor operator*(const TensorOrNumber& a, const TensorOrNumber& b) {
  if (autocasting()) return is_mask(a) && is_mask(b) ? minimum(a, b) : promoted(Cast::arithmetic, operator*, a, b);
  const OpScope scope("mul");
  const Pair pair(a, b);
  if (pair.needs_f64()) return pair.computed_in(f64, operator*);
  Tensor y = pair.apply(BinaryOp::mul);
  record(
      "mul", {pair.a, pair.b}, {y}, {Pair::kept_for(pair.b, pair.a), Pair::kept_for(pair.a, pair.b)},
      [left = pair.left, right = pair.right](Backward& step) {
        for (const int side : {0, 1}) {
          if (!step.needs(side)) continue;
          const Side &own = side == 0 ? left : right, &other = side == 0 ? right : left;
          const Tensor &dy = step.grad(), &factor = step.saved(1 - side);
          // The terms of a sum may leave f16's range although the sum does not.
          const bool is_summed = own.shape.numel() != dy.numel();
          give_summed(step, side, is_summed ? with_range(dy) * other.with(with_range(factor)) : dy * other.with(factor),
                      own.shape);
        }
      },
      kAnyOrder);
  return y;
}

Tensor operator/(const TensorOrNumber& a, const TensorOrNumber& b) {
  if (autocasting()) return promoted(Cast::real, operator/, a, b);
  const OpScope scope("div");
  const Pair pair(a, b);
  if (pair.needs_f64()) return pair.computed_in(f64, operator/);
  // In f16 the quotient, and the steps from it to a gradient, may leave the range although the gradient does not.
  if (pair.options.dtype == f16 && (needs_grad(pair.b) || (needs_grad(pair.a) && pair.left.shape != pair.shape)))
    return pair.computed_in(f32, operator/);
  Tensor y = pair.apply(BinaryOp::div);
  record(
      "div", {pair.a, pair.b}, {y}, {Pair::kept_for(pair.b, y), pair.b},
      [left = pair.left, right = pair.right](Backward& step) {
        const Tensor &dy = step.grad(), &divisor = step.saved(1);
        if (step.needs(0)) give_summed(step, 0, dy / right.with(divisor), left.shape);
        if (!step.needs(1)) return;
        // The division comes last: dy / b may overflow where the quotient is small enough to make up for it.
        step.give(1, summed_to(dy * step.saved(0), right.shape) / -divisor);
      },
      kAnyOrder);
  return y;
}

Tensor operator-(const Tensor& x) {
  const OpScope scope("neg");
  return is_floating(x.dtype()) ? x * -1 : 0 - x;
}

Tensor pow(const TensorOrNumber& base, const TensorOrNumber& exponent) {
  if (autocasting()) return promoted(Cast::wide_real, pow, base, exponent);
  const OpScope scope("pow");
  const Pair pair(base, exponent);
  Tensor y = power(pair);
  record_stepwise("pow", pair, y, pow_gradient);
  return y;
}

Tensor adl_barrier::atan2(const TensorOrNumber& y, const TensorOrNumber& x) {
  if (autocasting()) return promoted(Cast::real, atan2, y, x);
  const OpScope scope("atan2");
  const Pair pair(y, x);
  Tensor angle = pair.apply(BinaryOp::atan2);
  record_stepwise("atan2", pair, angle, atan2_gradient);
  return angle;
}

Tensor adl_barrier::remainder(const TensorOrNumber& a, const TensorOrNumber& b) {
  if (autocasting()) return promoted(Cast::arithmetic, remainder, a, b);
  const OpScope scope("remainder");
  const Pair pair(a, b);
  check_divisor(pair);
  Tensor y = pair.apply(BinaryOp::remainder);
  record_stepwise("remainder", pair, y,
                  [](int side, const Tensor& dy, const TensorOrNumber& x, const TensorOrNumber& d) {
                    return side == 0 ? dy : -dy * floor_divide(x, d);
                  });
  return y;
}

Tensor adl_barrier::floor_divide(const TensorOrNumber& a, const TensorOrNumber& b) {
  if (autocasting()) return promoted(Cast::arithmetic, floor_divide, a, b);
  const OpScope scope("floor_divide");
  const Pair pair(a, b);
  check_divisor(pair);
  Tensor y = pair.apply(BinaryOp::floor_divide);
  record(
      "floor_divide", {pair.a, pair.b}, {y}, {},
      [left = pair.left.shape, right = pair.right.shape](Backward& step) {
        for (const int side : {0, 1})
          if (step.needs(side)) step.give(side, raw_full(side == 0 ? left : right, 0, step.grad().options()));
      },
      kAnyOrder);
  return y;
}

Tensor maximum(const TensorOrNumber& a, const TensorOrNumber& b) { return extreme<BinaryOp::max>("maximum", a, b); }
Tensor minimum(const TensorOrNumber& a, const TensorOrNumber& b) { return extreme<BinaryOp::min>("minimum", a, b); }

Tensor clamp(const Tensor& x, std::optional<Scalar> low, std::optional<Scalar> high) {
  const OpScope scope("clamp");
  if (!low && !high) fail<ValueError>("it needs a low or a high limit");
  const bool has_real_limit = !low.value_or(0).is_integer() || !high.value_or(0).is_integer();
  Tensor y = autocasting() && has_real_limit && !is_floating(x.dtype()) ? x.to(f32) : x;
  if (low) y = Pair(y, held_number(*low, y.dtype())).apply(BinaryOp::max);
  if (high) y = Pair(y, held_number(*high, y.dtype())).apply(BinaryOp::min);
  record(
      "clamp", {x}, {y}, {needs_grad(x) ? x == y : Tensor{}},
      [](Backward& step) { step.give(0, where(step.saved(0), step.grad(), 0)); }, kAnyOrder);
  return y;
}

Tensor operator==(const TensorOrNumber& a, const TensorOrNumber& b) {
  return comparison("eq", CompareOp::eq, CompareOp::eq, a, b);
}
Tensor operator!=(const TensorOrNumber& a, const TensorOrNumber& b) {
  return comparison("ne", CompareOp::ne, CompareOp::ne, a, b);
}
Tensor operator<(const TensorOrNumber& a, const TensorOrNumber& b) {
  return comparison("lt", CompareOp::lt, CompareOp::gt, a, b);
}
Tensor operator<=(const TensorOrNumber& a, const TensorOrNumber& b) {
  return comparison("le", CompareOp::le, CompareOp::ge, a, b);
}
Tensor operator>(const TensorOrNumber& a, const TensorOrNumber& b) {
  return comparison("gt", CompareOp::gt, CompareOp::lt, a, b);
}
Tensor operator>=(const TensorOrNumber& a, const TensorOrNumber& b) {
  return comparison("ge", CompareOp::ge, CompareOp::le, a, b);
}

Tensor operator&(const Tensor& a, const Tensor& b) { return logical("logical_and", BinaryOp::min, a, b); }
Tensor operator|(const Tensor& a, const Tensor& b) { return logical("logical_or", BinaryOp::max, a, b); }

Tensor operator~(const Tensor& x) {
  const OpScope scope("logical_not");
  check_dtype("the operand", x, boolean);
  return x == 0;
}

Tensor where(const Tensor& condition, const TensorOrNumber& a, const TensorOrNumber& b) {
  const auto choose = [&](const TensorOrNumber& x, const TensorOrNumber& y) { return where(condition, x, y); };
  if (autocasting()) return autocast(Cast::choice, choose, a, b);
  const OpScope scope("where");
  check_dtype("the condition", condition, boolean);
  const TensorOptions for_numbers{a.number().is_integer() && b.number().is_integer() ? i64 : f32, condition.device()};
  Pair pair(a, b, &for_numbers);
  pair.hold_numbers();
  if (const Tensor& operand = pair.a.defined() ? pair.a : pair.b; operand.defined())
    check_same_device("the condition", condition, "an operand", operand);
  Tensor y = raw_where(condition, pair.first(), pair.second(), pair.options.dtype);
  record(
      "where", {pair.a, pair.b}, {y}, {condition},
      [left = pair.left.shape, right = pair.right.shape](Backward& step) {
        if (step.needs(0)) give_summed(step, 0, where(step.saved(0), step.grad(), 0), left);
        if (step.needs(1)) give_summed(step, 1, where(step.saved(0), 0, step.grad()), right);
      },
      kAnyOrder);
  return y;
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value) {
  const OpScope scope("masked_fill");
  check_dtype("mask", mask, boolean);
  check_broadcasts_to("mask", mask, x.shape());
  return where(mask, checked_number(value, x.dtype()), x);
}

}  // namespace retape
