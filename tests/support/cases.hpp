#pragma once

// The one table of cases. Each family of ops adds a file to tests/cases/ that holds
//   const Cases kCases{{"mul broadcast", {normal({2, 3}), normal({3})}, OP(x[0] * x[1]), "x[0] * x[1]"}, ...};
// and each case gets every test in tests/cases/cases_test.cpp. Keep inputs to some hundred elements: gradcheck
// runs the op twice for each. Every evaluation sees the same random numbers.

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <retape/core/tensor.hpp>
#include <string>
#include <vector>

namespace retape::test {

/// Makes an input on the CPU. An f64 tensor is converted to the dtype under test; others stay as they are.
struct Input {
  std::function<Tensor()> make;
  bool differentiable = true;
  bool at_least_f32 = false;

  /// Takes no gradient.
  Input constant() const { return {make, false, at_least_f32}; }
  /// Stays f32 when the dtype under test is 16-bit.
  Input wide() const { return {make, differentiable, true}; }
};

Input normal(const Shape& shape, double deviation = 1);
Input uniform(const Shape& shape, double low, double high);
/// Values about [-2, 2] that stay apart, and away from 0, in bf16: for ops with kinks and ties. At most 256 of them.
Input distinct(const Shape& shape);
/// i64 in [0, limit).
Input indices(const Shape& shape, std::int64_t limit);
Input integers(const std::vector<std::int64_t>& values, const Shape& shape);
Input reals(const std::vector<double>& values, const Shape& shape);
/// bool, true with the given probability.
Input mask(const Shape& shape, double share = 0.7);

using Tensors = std::vector<Tensor>;
using Function = std::function<Tensors(const Tensors&)>;

inline Tensors outputs(const Tensor& one) { return {one}; }
inline Tensors outputs(Tensors several) { return several; }

/// A Function of the inputs x, from an expression that gives a Tensor or Tensors.
#define OP(...) [](const ::retape::test::Tensors& x) { return ::retape::test::outputs(__VA_ARGS__); }

struct Case {
  std::string name;  // the op's name, then what is special; unique
  std::vector<Input> inputs;
  Function function;
  /// The same in PyTorch: a Python expression in x, torch, F (torch.nn.functional) and the helpers of
  /// tests/reference/, which fails on a case without one.
  std::string torch{};
  /// For a fused op, OP(naive::...).
  Function twin{};
};

/// Adds cases to the table.
struct Cases {
  Cases(std::initializer_list<Case> cases);
};
const std::vector<Case>& all_cases();

}  // namespace retape::test
