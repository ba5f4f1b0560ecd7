#pragma once

#include <cstdint>
#include <retape/core/tensor.hpp>

namespace retape {

/// TensorOptions for results that are usually indices.
struct IntegerOptions {
  DType dtype = i64;
  Device device{};
};

Tensor full(const Shape& shape, Scalar value, const TensorOptions& options = {});
Tensor zeros(const Shape& shape, const TensorOptions& options = {});
Tensor ones(const Shape& shape, const TensorOptions& options = {});
Tensor full_like(const Tensor& x, Scalar value);
Tensor zeros_like(const Tensor& x);
Tensor ones_like(const Tensor& x);
Tensor eye(std::int64_t size, const TensorOptions& options = {});

/// 0, 1, ... up to but not including `stop`.
Tensor arange(Scalar stop, const IntegerOptions& options = {});
Tensor arange(Scalar start, Scalar stop, Scalar step = 1, const IntegerOptions& options = {});
/// `count` evenly spaced numbers, both ends included.
Tensor linspace(double start, double stop, std::int64_t count, const TensorOptions& options = {});

// Each of these takes one draw from the thread's generator, and gives the same numbers on every device.

/// Uniform in [0, 1).
Tensor rand(const Shape& shape, const TensorOptions& options = {});
Tensor randn(const Shape& shape, const TensorOptions& options = {});
Tensor rand_like(const Tensor& x);
Tensor randn_like(const Tensor& x);
/// Uniform in [low, high).
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const IntegerOptions& options = {});
Tensor randperm(std::int64_t size, const IntegerOptions& options = {});
/// 1 with the given probabilities and otherwise 0, in their dtype.
Tensor bernoulli(const Tensor& probabilities);
/// `count` different indices along the last axis, drawn in proportion to the weights.
Tensor multinomial(const Tensor& weights, std::int64_t count = 1);

}  // namespace retape
