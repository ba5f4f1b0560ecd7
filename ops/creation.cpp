#include <cmath>
#include <retape/ops/creation.hpp>
#include <retape/ops/support.hpp>

namespace retape {
namespace {

using namespace detail;

Tensor filled(std::string_view name, const Shape& shape, Scalar value, const TensorOptions& options) {
  const OpScope scope(name);
  Tensor result = raw_full(shape, held_number(value, options.dtype), options);
  record(name, {}, {result}, {}, {});
  return result;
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
  if (count > 0) {
    const long double last = start.as<long double>() + step.as<long double>() * (count - 1);
    check_in_range(start, options.dtype);
    check_in_range(whole ? Scalar(static_cast<std::int64_t>(last)) : Scalar(last), options.dtype);
  }
  return raw_arange(count, start, step, {options.dtype, options.device});
}

Tensor linspace(double start, double stop, std::int64_t count, const TensorOptions& options) {
  const OpScope scope("linspace");
  if (!is_floating(options.dtype)) fail<DTypeError>("the dtype must be floating, not {}", options.dtype);
  check_in_range(start, options.dtype);
  check_in_range(stop, options.dtype);
  Tensor result = raw_arange(count, start, count > 1 ? (stop - start) / static_cast<double>(count - 1) : 0.0, options);
  if (count > 1) result.select(0, -1).fill_(stop);
  return result;
}

}  // namespace retape
