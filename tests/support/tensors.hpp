#pragma once

// Making tensors for tests, and comparing them. Comparisons work across dtypes and devices.

#include <iosfwd>
#include <retape/core/tensor.hpp>
#include <string>
#include <vector>

namespace retape::test {

/// The values, on the device under test.
Tensor make(const std::vector<double>& values, const Shape& shape, DType dtype = f32);
/// The same as a leaf that requires a gradient.
Tensor leaf(const std::vector<double>& values, const Shape& shape, DType dtype = f32);

/// The outcome of a comparison, which Catch2 prints: CHECK(close(y, {1, 2})).
struct Verdict {
  std::string fault;
  explicit operator bool() const { return fault.empty(); }
};
std::ostream& operator<<(std::ostream& out, const Verdict& verdict);

/// Each element is within tolerance * max(1, |expected|). Infinities must match, and NaN never passes.
Verdict close(const Tensor& actual, const Tensor& expected, double tolerance = 1e-5);
/// Against values in row-major order, or against one value for all.
Verdict close(const Tensor& actual, const std::vector<double>& expected, double tolerance = 1e-5);
Verdict close(const Tensor& actual, std::initializer_list<double> expected, double tolerance = 1e-5);
/// The same shape, dtype and values; here NaN equals NaN.
Verdict identical(const Tensor& actual, const Tensor& expected);
/// |actual - expected| / |expected| over whole tensors, or |actual| if that is 0. Infinite for NaN or unequal shapes.
double relative_error(const Tensor& actual, const Tensor& expected);
/// The relative_error that an op in this dtype must stay below, given inputs that the dtype holds exactly.
double tolerance_of(DType dtype);

enum class Arrangement : std::uint8_t {
  transposed,  // axes reversed in memory
  spaced,      // every second element of a buffer that is otherwise NaN
  offset,      // contiguous, one element past an aligned address
  padded,      // rows with three NaNs after each
};
inline constexpr std::array kArrangements{Arrangement::transposed, Arrangement::spaced, Arrangement::offset,
                                          Arrangement::padded};
/// The same values laid out another way, with no history.
Tensor rearranged(const Tensor& x, Arrangement arrangement);
/// x's first slice along the axis, repeated with stride 0; with no history.
Tensor repeated(const Tensor& x, int axis);

}  // namespace retape::test
