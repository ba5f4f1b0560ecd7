#pragma once

// The operations that formulas/elementwise.hpp defines. The compiler checks that name_of() covers each member of an
// enum, and with_op() enumerates the members through name_of(), so a new op cannot silently take another's branch.

#include <cstdint>
#include <type_traits>

// Marks a formula that serves every backend. GPU builds define it on the command line.
#ifndef RETAPE_HOST_DEVICE
#define RETAPE_HOST_DEVICE
#endif

namespace retape::detail {

enum class UnaryOp : std::uint8_t {
  abs,
  exp,
  log,
  sqrt,
  rsqrt,
  sin,
  cos,
  tanh,
  sigmoid,
  relu,
  silu,
  gelu,
  gelu_tanh,
  floor,
  ceil,
  round,
  log1p,
  expm1,
  erf,
  acos
};
/// max and min propagate NaN. remainder and floor_divide round towards minus infinity, as Python's do.
/// leaky_relu takes its slope as the second operand.
enum class BinaryOp : std::uint8_t { add, sub, mul, div, pow, max, min, atan2, remainder, floor_divide, leaky_relu };
enum class CompareOp : std::uint8_t { eq, ne, lt, le, gt, ge };
/// In the extremes NaN wins, and the first index wins a tie.
enum class ReduceOp : std::uint8_t { sum, mean, max, min, argmax, argmin, prod };

/// How a reduction combines two terms.
constexpr BinaryOp combiner_of(ReduceOp op) {
  if (op == ReduceOp::sum || op == ReduceOp::mean) return BinaryOp::add;
  if (op == ReduceOp::prod) return BinaryOp::mul;
  return op == ReduceOp::max || op == ReduceOp::argmax ? BinaryOp::max : BinaryOp::min;
}

constexpr const char* name_of(UnaryOp op) {
  switch (op) {
    case UnaryOp::abs: return "abs";
    case UnaryOp::exp: return "exp";
    case UnaryOp::log: return "log";
    case UnaryOp::sqrt: return "sqrt";
    case UnaryOp::rsqrt: return "rsqrt";
    case UnaryOp::sin: return "sin";
    case UnaryOp::cos: return "cos";
    case UnaryOp::tanh: return "tanh";
    case UnaryOp::sigmoid: return "sigmoid";
    case UnaryOp::relu: return "relu";
    case UnaryOp::silu: return "silu";
    case UnaryOp::gelu: return "gelu";
    case UnaryOp::gelu_tanh: return "gelu_tanh";
    case UnaryOp::floor: return "floor";
    case UnaryOp::ceil: return "ceil";
    case UnaryOp::round: return "round";
    case UnaryOp::log1p: return "log1p";
    case UnaryOp::expm1: return "expm1";
    case UnaryOp::erf: return "erf";
    case UnaryOp::acos: return "acos";
  }
  return "";
}

constexpr const char* name_of(BinaryOp op) {
  switch (op) {
    case BinaryOp::add: return "add";
    case BinaryOp::sub: return "sub";
    case BinaryOp::mul: return "mul";
    case BinaryOp::div: return "div";
    case BinaryOp::pow: return "pow";
    case BinaryOp::max: return "max";
    case BinaryOp::min: return "min";
    case BinaryOp::leaky_relu: return "leaky_relu";
    case BinaryOp::atan2: return "atan2";
    case BinaryOp::remainder: return "remainder";
    case BinaryOp::floor_divide: return "floor_divide";
  }
  return "";
}

constexpr const char* name_of(CompareOp op) {
  switch (op) {
    case CompareOp::eq: return "eq";
    case CompareOp::ne: return "ne";
    case CompareOp::lt: return "lt";
    case CompareOp::le: return "le";
    case CompareOp::gt: return "gt";
    case CompareOp::ge: return "ge";
  }
  return "";
}

template <class Op>
constexpr bool is_member(Op op) {
  return name_of(op)[0] != '\0';
}

/// Calls action(std::integral_constant<Op, op>{}), to turn a run-time op into a template argument.
template <int kFirst = 0, class Op, class Action>
RETAPE_HOST_DEVICE constexpr void with_op(Op op, const Action& action) {
  constexpr auto kOp = static_cast<Op>(kFirst);
  if constexpr (is_member(kOp)) {
    if (op == kOp) action(std::integral_constant<Op, kOp>{});
    else with_op<kFirst + 1>(op, action);
  }
}

}  // namespace retape::detail
