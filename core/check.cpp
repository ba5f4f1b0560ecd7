#include <retape/core/check.hpp>

namespace retape::detail {

void check_floating(std::string_view name, const Tensor& x) {
  if (!is_floating(x.dtype())) fail<DTypeError>("{} must be f32, f16, bf16 or f64, not {}", name, x.dtype());
}

void check_dtype(std::string_view name, const Tensor& x, DType expected) {
  if (x.dtype() != expected) fail<DTypeError>("{} must be {}, not {}", name, expected, x.dtype());
}

void check_same_device(std::string_view name_a, const Tensor& a, std::string_view name_b, const Tensor& b) {
  if (a.device() != b.device())
    fail<DeviceError>("{} is on {} but {} is on {}; move one with to()", name_a, a.device(), name_b, b.device());
}

void check_alike(std::string_view name_a, const Tensor& a, std::string_view name_b, const Tensor& b) {
  check_same_device(name_a, a, name_b, b);
  if (a.dtype() != b.dtype())
    fail<DTypeError>("{} is {} but {} is {}; convert one with to()", name_a, a.dtype(), name_b, b.dtype());
}

void check_same_shape(std::string_view name_a, const Tensor& a, std::string_view name_b, const Tensor& b) {
  if (a.shape() != b.shape())
    fail<ShapeError>("{} {} and {} {} must have the same shape", name_a, a.shape(), name_b, b.shape());
}

}  // namespace retape::detail
