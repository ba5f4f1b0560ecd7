#pragma once

// Each elementwise formula, once for all backends. T is float, double or a CPU vector, or an integer where that
// makes sense. M supplies the elementary functions, so a backend can bring faster ones.

#include <cmath>
#include <cstdint>
#include <limits>
#include <retape/core/formulas/operations.hpp>
#include <type_traits>

// Always inlined, so that a formula is compiled for its caller's instruction set.
#define RETAPE_FORMULA __attribute__((always_inline)) RETAPE_HOST_DEVICE inline

namespace retape::detail {

template <class T>
struct StandardMath {
  static RETAPE_FORMULA T select(bool condition, T a, T b) { return condition ? a : b; }
  static RETAPE_FORMULA T abs(T x) { return std::fabs(x); }
  static RETAPE_FORMULA T exp(T x) { return std::exp(x); }
  static RETAPE_FORMULA T log(T x) { return std::log(x); }
  static RETAPE_FORMULA T pow(T x, T y) { return y == T(3) ? x * x * x : std::pow(x, y); }  // as in a GELU by hand
  static RETAPE_FORMULA T sqrt(T x) { return std::sqrt(x); }
  static RETAPE_FORMULA T sin(T x) { return std::sin(x); }
  static RETAPE_FORMULA T cos(T x) { return std::cos(x); }
  static RETAPE_FORMULA T erf(T x) { return std::erf(x); }  // for GELU, where only the absolute error counts
  static RETAPE_FORMULA T precise_erf(T x) { return std::erf(x); }
  static RETAPE_FORMULA T floor(T x) { return std::floor(x); }
  static RETAPE_FORMULA T ceil(T x) { return std::ceil(x); }
  static RETAPE_FORMULA T round(T x) { return std::rint(x); }  // halves go to even
  static RETAPE_FORMULA T log1p(T x) { return std::log1p(x); }
  static RETAPE_FORMULA T expm1(T x) { return std::expm1(x); }
  static RETAPE_FORMULA T acos(T x) { return std::acos(x); }
  static RETAPE_FORMULA T tanh(T x) { return std::tanh(x); }
  static RETAPE_FORMULA T sigmoid(T x) { return T(1) / (T(1) + std::exp(-x)); }
};

inline constexpr double kRsqrt2 = 0.7071067811865476;
inline constexpr double kRsqrt2Pi = 0.3989422804014327;
inline constexpr double k2RsqrtPi = 1.1283791670955126;
// The tanh form of GELU equals x sigmoid(kGeluLinear x + kGeluCubic x^3), which cannot overflow.
inline constexpr double kGeluLinear = 4 * kRsqrt2Pi;
inline constexpr double kGeluCubic = kGeluLinear * 0.044715;

template <UnaryOp kOp, class T, class M = StandardMath<T>>
RETAPE_FORMULA T unary(T x) {
  if constexpr (kOp == UnaryOp::abs) return M::abs(x);
  else if constexpr (kOp == UnaryOp::exp) return M::exp(x);
  else if constexpr (kOp == UnaryOp::log) return M::log(x);
  else if constexpr (kOp == UnaryOp::sqrt) return M::sqrt(x);
  else if constexpr (kOp == UnaryOp::rsqrt) return T(1) / M::sqrt(x);
  else if constexpr (kOp == UnaryOp::sin) return M::sin(x);
  else if constexpr (kOp == UnaryOp::cos) return M::cos(x);
  else if constexpr (kOp == UnaryOp::tanh) return M::tanh(x);
  else if constexpr (kOp == UnaryOp::sigmoid) return M::sigmoid(x);
  else if constexpr (kOp == UnaryOp::relu) return M::select(x < T(0), T(0), x);
  else if constexpr (kOp == UnaryOp::silu) return x * M::sigmoid(x);
  else if constexpr (kOp == UnaryOp::gelu) return x * (T(0.5) + T(0.5) * M::erf(x * T(kRsqrt2)));
  else if constexpr (kOp == UnaryOp::floor) return M::floor(x);
  else if constexpr (kOp == UnaryOp::ceil) return M::ceil(x);
  else if constexpr (kOp == UnaryOp::round) return M::round(x);
  else if constexpr (kOp == UnaryOp::log1p) return M::log1p(x);
  else if constexpr (kOp == UnaryOp::expm1) return M::expm1(x);
  else if constexpr (kOp == UnaryOp::erf) return M::precise_erf(x);
  else if constexpr (kOp == UnaryOp::acos) return M::acos(x);
  else {
    static_assert(kOp == UnaryOp::gelu_tanh, "this op has no formula");
    return x * M::sigmoid(x * (T(kGeluLinear) + T(kGeluCubic) * x * x));
  }
}

/// Whether unary_backward takes the op's output rather than its input.
constexpr bool saves_output(UnaryOp op) {
  using enum UnaryOp;
  return op == exp || op == sqrt || op == rsqrt || op == tanh || op == sigmoid || op == relu;
}

template <UnaryOp kOp, class T, class M = StandardMath<T>>
RETAPE_FORMULA T unary_backward(T dy, T saved) {
  [[maybe_unused]] const T x = saved, y = saved;
  if constexpr (kOp == UnaryOp::abs) return dy * M::select(T(0) < x, T(1), M::select(x < T(0), T(-1), T(0)));
  else if constexpr (kOp == UnaryOp::exp) return dy * y;
  else if constexpr (kOp == UnaryOp::log) return dy / x;
  else if constexpr (kOp == UnaryOp::sqrt) return dy / (y + y);
  else if constexpr (kOp == UnaryOp::rsqrt) return dy * T(-0.5) * y * y * y;
  else if constexpr (kOp == UnaryOp::sin) return dy * M::cos(x);
  else if constexpr (kOp == UnaryOp::cos) return dy * T(-1) * M::sin(x);
  else if constexpr (kOp == UnaryOp::tanh) return dy * (T(1) - y * y);
  else if constexpr (kOp == UnaryOp::sigmoid) return dy * y * (T(1) - y);
  else if constexpr (kOp == UnaryOp::relu) return M::select(y == T(0), T(0), dy);
  else if constexpr (kOp == UnaryOp::floor || kOp == UnaryOp::ceil || kOp == UnaryOp::round) return T(0);
  else if constexpr (kOp == UnaryOp::log1p) return dy / (T(1) + x);
  else if constexpr (kOp == UnaryOp::expm1) return dy * M::exp(x);
  else if constexpr (kOp == UnaryOp::erf) return dy * T(k2RsqrtPi) * M::exp(T(-1) * x * x);
  else if constexpr (kOp == UnaryOp::acos) return dy * T(-1) / M::sqrt((T(1) - x) * (T(1) + x));
  else if constexpr (kOp == UnaryOp::silu) {
    const T gate = M::sigmoid(x);
    return dy * gate * (T(1) + x * (T(1) - gate));
  } else if constexpr (kOp == UnaryOp::gelu) {
    return dy * (T(0.5) + T(0.5) * M::erf(x * T(kRsqrt2)) + x * T(kRsqrt2Pi) * M::exp(T(-0.5) * x * x));
  } else {
    static_assert(kOp == UnaryOp::gelu_tanh, "this op has no formula");
    const T gate = M::sigmoid(x * (T(kGeluLinear) + T(kGeluCubic) * x * x));
    const T slope = x * gate * (T(1) - gate);  // 0 for a large x; multiplied first, so x * x cannot overflow
    return dy * (gate + slope * T(kGeluLinear) + slope * x * x * T(3 * kGeluCubic));
  }
}

/// Python's a % b, which has the sign of b. An integer divisor of 0 gives 0.
template <class T>
RETAPE_FORMULA T floored_remainder(T a, T b) {
  T rest{};
  if constexpr (std::is_integral_v<T>) rest = b == 0 || b == -1 ? 0 : a % b;
  else rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// Python's a // b. An integer divisor of 0 gives 0.
template <class T>
RETAPE_FORMULA T floored_quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0 || b == -1) return static_cast<T>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
    return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  } else {
    if (b == 0) return a / b;
    // floor(a / b) would be one too large where the division rounds up to a whole number.
    const T rest = std::fmod(a, b);
    const T quotient = std::rint((a - rest) / b) - T(rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
    return quotient == 0 ? std::copysign(T(0), a / b) : quotient;
  }
}

constexpr bool takes_integers(BinaryOp op) {
  return op != BinaryOp::div && op != BinaryOp::pow && op != BinaryOp::atan2 && op != BinaryOp::leaky_relu;
}
/// Whether the formula is an instruction or two, and holds for CPU vectors too.
constexpr bool is_simple(BinaryOp op) {
  using enum BinaryOp;
  return op == add || op == sub || op == mul || op == div || op == max || op == min || op == leaky_relu;
}

template <BinaryOp kOp, class T, class M = StandardMath<T>>
RETAPE_FORMULA T binary(T a, T b) {
  if constexpr (kOp == BinaryOp::max) return M::select(b < a, a, M::select(a == a, b, a));
  else if constexpr (kOp == BinaryOp::min) return M::select(a < b, a, M::select(a == a, b, a));
  else if constexpr (kOp == BinaryOp::remainder) return floored_remainder(a, b);
  else if constexpr (kOp == BinaryOp::floor_divide) return floored_quotient(a, b);
  else if constexpr (std::is_integral_v<T>) {
    static_assert(kOp == BinaryOp::add || kOp == BinaryOp::sub || kOp == BinaryOp::mul, "integers lack this op");
    const auto x = static_cast<std::uint64_t>(a), y = static_cast<std::uint64_t>(b);  // unsigned numbers wrap
    return static_cast<T>(kOp == BinaryOp::add ? x + y : (kOp == BinaryOp::sub ? x - y : x * y));
  } else if constexpr (kOp == BinaryOp::add) return a + b;
  else if constexpr (kOp == BinaryOp::sub) return a - b;
  else if constexpr (kOp == BinaryOp::mul) return a * b;
  else if constexpr (kOp == BinaryOp::div) return a / b;
  else if constexpr (kOp == BinaryOp::leaky_relu) return M::select(T(0) < a, a, a * b);
  else if constexpr (kOp == BinaryOp::pow) return M::pow(a, b);
  else {
    static_assert(kOp == BinaryOp::atan2, "this op has no formula");
    return std::atan2(a, b);
  }
}

template <class T>
RETAPE_FORMULA bool compare(CompareOp op, T a, T b) {
  switch (op) {
    case CompareOp::eq: return a == b;
    case CompareOp::ne: return a != b;
    case CompareOp::lt: return a < b;
    case CompareOp::le: return a <= b;
    case CompareOp::gt: return a > b;
    case CompareOp::ge: return a >= b;
  }
  return false;
}

/// The order of topk: whether a, at index i, comes before b, at index j. NaN is largest.
template <class T>
RETAPE_FORMULA bool ranks_before(bool largest, T a, std::int64_t i, T b, std::int64_t j) {
  if (a == b || (a != a && b != b)) return i < j;
  return (a != a || a > b) == largest;
}

/// The order of argmax and argmin, where NaN wins both. Other reductions combine with binary().
template <class T>
RETAPE_FORMULA bool wins(bool largest, T a, std::int64_t i, T b, std::int64_t j) {
  return ranks_before(largest || a != a || b != b, a, i, b, j);
}

/// Binary search: how many of the rising elements at(0) to at(count - 1) lie below the value, or with `right` not above
/// it. NaN goes last. The steps depend only on `count`, so there is no branch to mispredict.
template <class T, class At>
RETAPE_FORMULA std::int64_t place_among(std::int64_t count, const At& at, T value, bool right) {
  const auto passes = [&](std::int64_t i) { return right ? at(i) <= value : at(i) < value; };
  if (count == 0 || value != value) return count;
  std::int64_t first = 0;
  for (; count > 1; count -= count / 2) first += passes(first + count / 2 - 1) ? count / 2 : 0;
  return first + (passes(first) ? 1 : 0);
}

/// A cast between arithmetic types that is defined for all values: a float goes to an integer through i64, where it
/// saturates and NaN is 0, and then wraps.
template <class To, class From>
RETAPE_FORMULA To convert(From x) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    if (x >= From(0x1p63)) return static_cast<To>(INT64_MAX);
    if (x > From(-0x1p63)) return static_cast<To>(static_cast<std::int64_t>(x));
    return static_cast<To>(x == x ? INT64_MIN : 0);
  } else {
    return static_cast<To>(x);
  }
}

}  // namespace retape::detail
