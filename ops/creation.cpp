#include <cmath>
#include <retape/core/random.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/support.hpp>

namespace retape {
namespace {

using namespace detail;

Tensor filled(std::string_view name, const Shape& shape, Scalar value, const TensorOptions& options) {
  const OpScope scope(name);
  Tensor result = raw_full(shape, checked_number(value, options.dtype), options);
  record(name, {}, {result}, {}, {});
  return result;
}

Tensor sequence(std::int64_t count, Scalar start, Scalar step, const TensorOptions& options) {
  Tensor result = empty({count}, options);
  if (count > 0) primitives(result).arange(view(result), start, step);
  return result;
}

Tensor draw(RandomKind kind, const Shape& shape, Scalar a, Scalar b, const TensorOptions& options) {
  Tensor result = empty(shape, options);
  if (kind != RandomKind::integers) check_floating("the dtype", result);
  const RandomKey key = next_random_key();
  if (result.numel() > 0) primitives(result).random(kind, view(result), key, a, b);
  return result;
}

/// A GPU cannot throw, so there a false condition becomes a bad index, which the next synchronisation reports.
void require_all(const Tensor& condition, std::string_view message) {
  const Tensor broken = any(~condition).unsqueeze(0);
  if (condition.device().is_gpu()) gather(broken, 0, broken.to(i64));
  else if (broken.item<bool>()) fail<ValueError>("{}", message);
}

}  // namespace

Tensor full(const Shape& shape, Scalar value, const TensorOptions& options) {
  return filled("full", shape, value, options);
}
Tensor zeros(const Shape& shape, const TensorOptions& options) { return filled("zeros", shape, 0, options); }
Tensor ones(const Shape& shape, const TensorOptions& options) { return filled("ones", shape, 1, options); }
Tensor full_like(const Tensor& x, Scalar value) { return full(x.shape(), value, x.options()); }
Tensor zeros_like(const Tensor& x) { return zeros(x.shape(), x.options()); }
Tensor ones_like(const Tensor& x) { return ones(x.shape(), x.options()); }

Tensor eye(std::int64_t size, const TensorOptions& options) {
  const OpScope scope("eye");
  Tensor result = zeros({size, size}, options);
  alias(result, {size}, {size + 1}, 0).fill_(1);
  return result;
}

Tensor arange(Scalar stop, const IntegerOptions& options) { return arange(0, stop, 1, options); }

Tensor arange(Scalar start, Scalar stop, Scalar step, const IntegerOptions& options) {
  const OpScope scope("arange");
  const bool whole = start.is_integer() && stop.is_integer() && step.is_integer();
  if (!whole && !is_floating(options.dtype))
    fail<DTypeError>("real numbers need a floating dtype, not {}; pass {{.dtype = f32}}", options.dtype);
  // A long double holds every i64.
  const long double steps = whole ? (stop.as<long double>() - start.as<long double>()) / step.as<long double>()
                                  : (stop.as<double>() - start.as<double>()) / step.as<double>();
  if (!(steps >= 0 && steps < 0x1p59))
    fail<ValueError>("steps of {} do not lead from {} to {}", step.as<double>(), start.as<double>(), stop.as<double>());
  const auto count = static_cast<std::int64_t>(std::ceil(steps));
  if (whole && count > 0) {
    checked_number(start, options.dtype);
    checked_number(static_cast<std::int64_t>(start.as<long double>() + step.as<long double>() * (count - 1)),
                   options.dtype);
  }
  return sequence(count, start, step, {options.dtype, options.device});
}

Tensor linspace(double start, double stop, std::int64_t count, const TensorOptions& options) {
  const OpScope scope("linspace");
  if (!is_floating(options.dtype)) fail<DTypeError>("the dtype must be floating, not {}", options.dtype);
  Tensor result = sequence(count, start, count > 1 ? (stop - start) / static_cast<double>(count - 1) : 0.0, options);
  if (count > 1) result.select(0, -1).fill_(stop);
  return result;
}

Tensor rand(const Shape& shape, const TensorOptions& options) {
  const OpScope scope("rand");
  return draw(RandomKind::uniform, shape, 0, 1, options);
}

Tensor randn(const Shape& shape, const TensorOptions& options) {
  const OpScope scope("randn");
  return draw(RandomKind::normal, shape, 0, 1, options);
}

Tensor rand_like(const Tensor& x) { return rand(x.shape(), x.options()); }
Tensor randn_like(const Tensor& x) { return randn(x.shape(), x.options()); }

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const IntegerOptions& options) {
  const OpScope scope("randint");
  if (low >= high) fail<ValueError>("the range [{}, {}) is empty", low, high);
  checked_number(low, options.dtype);
  checked_number(high - 1, options.dtype);
  return draw(RandomKind::integers, shape, low, high, {i64, options.device}).to(options.dtype);
}

Tensor randperm(std::int64_t size, const IntegerOptions& options) {
  const OpScope scope("randperm");
  if (size > 0) checked_number(size - 1, options.dtype);
  return topk(randint(0, INT64_MAX, {size}), size).indices.to(options.dtype).to(options.device);
}

Tensor bernoulli(const Tensor& probabilities) {
  const OpScope scope("bernoulli");
  check_floating("probabilities", probabilities);
  const Tensor p = widened(probabilities.detach());
  require_all((p >= 0) & (p <= 1), "a probability is outside [0, 1]");
  return (rand_like(p) < p).to(probabilities.dtype());
}

Tensor multinomial(const Tensor& weights, std::int64_t count) {
  const OpScope scope("multinomial");
  check_floating("weights", weights);
  const Tensor w = widened(weights.detach());
  require_all((w >= 0) & isfinite(w), "a weight is negative or not finite");
  // Each index waits an exponential time at the rate of its weight, and the earliest win.
  const TopkResult winners = topk(log(w) - log(-log(maximum(rand_like(w), 0x1p-25))), count);
  require_all(isfinite(winners.values), "too few weights are above 0");
  return winners.indices;
}

}  // namespace retape
