#include <retape/core/capture_state.hpp>
#include <retape/core/context.hpp>
#include <retape/core/raw.hpp>

namespace retape::detail {
namespace {

void* first_element(const Tensor& x) {
  const TensorState& state = x.state();
  note_use(state.storage, state.device, false);
  return state.storage->data<std::byte>() + state.offset * static_cast<std::int64_t>(size_of(state.dtype));
}

/// Both are contiguous, with one shape and dtype, and one of them is on the CPU.
void transfer(const Tensor& destination, const Tensor& source) {
  forbid_in_capture("a copy between host and device would not repeat; pass the tensor as an argument of the step");
  const std::size_t bytes = source.numel() * size_of(source.dtype());
  if (destination.device().is_gpu()) backend(destination).upload(view(destination).data, view(source).data, bytes);
  else backend(source).download(view(destination).data, view(source).data, bytes);
}

}  // namespace

View view(const Tensor& x) { return x.defined() ? View{first_element(x), x.dtype(), x.shape(), x.strides()} : View{}; }

View view(const Tensor& x, const Shape& shape) {
  if (!x.defined()) return {};
  View result{first_element(x), x.dtype(), shape, shape};
  for (int axis = -shape.rank(); axis < 0; ++axis)
    result.strides[axis] = axis >= -x.rank() && x.shape()[axis] == shape[axis] ? x.strides()[axis] : 0;
  return result;
}

View view_as(const Tensor& x, const Shape& shape) {
  return x.defined() ? View{first_element(x), x.dtype(), shape, contiguous_strides(shape)} : View{};
}

void mark_written(const Tensor& x) {
  ++x.state().storage->version;
  note_use(x.state().storage, x.device(), true);
}

Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, std::int64_t offset) {
  const TensorState& base = x.state();
  return Tensor(std::make_shared<TensorState>(
      TensorState{base.storage, shape, strides, offset, base.dtype, base.device, nullptr}));
}

Tensor alias(const Tensor& x) { return alias(x, x.shape(), x.strides(), x.state().offset); }

Tensor raw_full(const Shape& shape, Scalar value, const TensorOptions& options) {
  Tensor result = empty(shape, options);
  if (result.numel() > 0) primitives(result).fill(view(result), value);
  return result;
}

void raw_copy(const Tensor& destination, const Tensor& source) {
  if (destination.numel() == 0) return;
  if (destination.device() == source.device()) {
    primitives(destination).copy(view(destination), view(source, destination.shape()));
  } else if (destination.device().is_gpu() && source.device().is_gpu()) {
    raw_copy(destination, raw_clone(source, {.dtype = source.dtype()}));
  } else if (destination.is_contiguous() && destination.shape() == source.shape() &&
             destination.dtype() == source.dtype()) {
    transfer(destination, raw_contiguous(source));
  } else {
    raw_copy(destination, raw_clone(source, {source.dtype(), destination.device()}));
  }
}

Tensor raw_clone(const Tensor& x, const TensorOptions& options) {
  Tensor result = empty(x.shape(), options);
  raw_copy(result, x);
  return result;
}

Tensor raw_contiguous(const Tensor& x) { return !x.defined() || x.is_contiguous() ? x : raw_clone(x, x.options()); }

void raw_add(const Tensor& out, const Tensor& a, const Tensor& b) {
  if (out.numel() > 0) primitives(out).binary(BinaryOp::add, view(out), {view(a)}, {view(b)});
}

}  // namespace retape::detail
