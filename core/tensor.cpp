#include <cstring>
#include <retape/core/check.hpp>
#include <retape/core/memory_order.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/tensor.hpp>

namespace retape {

void detail::fail_undefined_tensor() { fail<ValueError>("a tensor is undefined"); }

Tensor empty(const Shape& shape, const TensorOptions& options) {
  detail::check_sizes(shape);
  return detail::new_tensor(shape, detail::contiguous_strides(shape), options);
}

Tensor detail::from_host(const void* values, std::size_t count, const Shape& shape, DType dtype) {
  const OpScope scope("tensor");
  check_sizes(shape);
  if (static_cast<std::size_t>(shape.numel()) != count)
    fail<ShapeError>("shape {} holds {} elements, but {} were given", shape, shape.numel(), count);
  Tensor result = empty(shape, {.dtype = dtype});
  if (count > 0) std::memcpy(view(result).data, values, count * size_of(dtype));
  return result;
}

void* Tensor::address(DType expected, bool writing) const {
  if (dtype() != expected) detail::fail<DTypeError>("data: the tensor holds {}, not {}", dtype(), expected);
  detail::settle_for_address(*this);
  if (writing) {
    detail::settle_for_write(*this);
    detail::mark_written(*this);
    state().storage->exposed = true;
  }
  return detail::view(*this).data;
}

void Tensor::read(void* destination, DType wanted) const {
  detail::forbid_in_capture("item(), to_vector() and printing read back to the host; return the tensor from the step");
  if (numel() == 0) return;
  const Tensor ready = dtype() == wanted && is_contiguous() ? *this : detail::raw_clone(*this, {wanted, device()});
  detail::backend(ready).download(destination, detail::view(ready).data, numel() * size_of(wanted));
}

void Tensor::check_single_element() const {
  if (numel() != 1) detail::fail<ShapeError>("item: tensor {} has {} elements, not one", shape(), numel());
}

}  // namespace retape
