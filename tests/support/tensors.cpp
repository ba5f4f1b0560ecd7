#include "support/tensors.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ostream>
#include <retape/core/check.hpp>
#include <retape/core/raw.hpp>

#include "support/test.hpp"

namespace retape::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Verdict unequal_shapes(const Tensor& actual, const Tensor& expected) {
  return {fmt::format("the shape is {}, not {}", actual.shape(), expected.shape())};
}

template <class T, class Accepts>
Verdict compare_each(const std::vector<T>& actual, const std::vector<T>& expected, const Accepts& accepts) {
  if (actual.size() != expected.size()) return {fmt::format("{} elements, not {}", actual.size(), expected.size())};
  for (std::size_t i = 0; i < actual.size(); ++i)
    if (!accepts(actual[i], expected[i])) return {fmt::format("element {} is {}, not {}", i, actual[i], expected[i])};
  return {};
}

}  // namespace

Tensor make(const std::vector<double>& values, const Shape& shape, DType dtype) {
  return tensor(values, shape).to(dtype).to(device());
}

Tensor leaf(const std::vector<double>& values, const Shape& shape, DType dtype) {
  return make(values, shape, dtype).requires_grad_();
}

std::ostream& operator<<(std::ostream& out, const Verdict& verdict) {
  return out << (verdict ? "fine" : verdict.fault);
}

Verdict close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.shape() != expected.shape()) return unequal_shapes(actual, expected);
  return close(actual, expected.to_vector<double>(), tolerance);
}

Verdict close(const Tensor& actual, const std::vector<double>& expected, double tolerance) {
  const std::vector<double> values = actual.to_vector<double>();
  return compare_each(
      values, expected.size() == 1 ? std::vector(values.size(), expected[0]) : expected, [&](double x, double y) {
        return x == y || (std::isfinite(y) && std::abs(x - y) <= tolerance * std::max(1.0, std::abs(y)));
      });
}

Verdict close(const Tensor& actual, std::initializer_list<double> expected, double tolerance) {
  return close(actual, std::vector(expected), tolerance);
}

Verdict identical(const Tensor& actual, const Tensor& expected) {
  if (actual.shape() != expected.shape()) return unequal_shapes(actual, expected);
  if (actual.dtype() != expected.dtype())
    return {fmt::format("the dtype is {}, not {}", actual.dtype(), expected.dtype())};
  if (actual.dtype() == i64)
    return compare_each(actual.to_vector<std::int64_t>(), expected.to_vector<std::int64_t>(), std::equal_to{});
  return compare_each(actual.to_vector<double>(), expected.to_vector<double>(),
                      [](double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); });
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  if (actual.shape() != expected.shape()) return kInfinity;
  const std::vector<double> xs = actual.to_vector<double>(), ys = expected.to_vector<double>();
  double difference = 0, norm = 0;
  for (std::size_t i = 0; i < xs.size(); ++i) {
    if (std::isinf(ys[i]) && xs[i] == ys[i]) continue;
    difference += (xs[i] - ys[i]) * (xs[i] - ys[i]);
    norm += ys[i] * ys[i];
  }
  return std::isfinite(difference) ? std::sqrt(norm > 0 ? difference / norm : difference) : kInfinity;
}

double tolerance_of(DType dtype) {
  if (dtype == f32) return 1e-5;
  if (dtype == f16) return 2e-3;
  if (dtype == bf16) return 1.6e-2;
  return dtype == f64 ? 1e-11 : std::numeric_limits<double>::min();
}

Tensor rearranged(const Tensor& x, Arrangement arrangement) {
  Shape strides = x.shape();
  std::int64_t extent = arrangement == Arrangement::spaced ? 2 : 1;
  for (int i = 0; i < x.rank(); ++i) {
    const int axis = arrangement == Arrangement::transposed ? i : x.rank() - 1 - i;
    strides[axis] = extent;
    extent *= std::max<std::int64_t>(x.size(axis), 1) + (arrangement == Arrangement::padded && i == 0 ? 3 : 0);
  }
  const Scalar filler = is_floating(x.dtype()) ? Scalar(std::nan("")) : Scalar(x.dtype() == boolean ? 1 : 127);
  const Tensor buffer = detail::raw_full({extent + 1}, filler, x.options());
  Tensor result = detail::alias(buffer, x.shape(), strides, arrangement == Arrangement::offset ? 1 : 0);
  detail::raw_copy(result, x);
  return result;
}

Tensor repeated(const Tensor& x, int axis) { return x.detach().slice(axis, 0, 1).expand(x.shape()); }

}  // namespace retape::test
