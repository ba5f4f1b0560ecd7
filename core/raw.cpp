#include <retape/core/context.hpp>
#include <retape/core/deferral.hpp>
#include <retape/core/ordering.hpp>

namespace retape::detail {
namespace {

void* first_element(const Tensor& x) {
  const TensorState& state = x.state();
  auto* first = state.storage->data<std::byte>();
  note_use(state.storage, state.device, false);
  return first + state.offset * static_cast<std::int64_t>(size_of(state.dtype));
}

}  // namespace

View view(const Tensor& x) { return x.defined() ? View{first_element(x), x.dtype(), x.shape(), x.strides()} : View{}; }

View view(const Tensor& x, const Shape& shape) {
  return x.defined() ? View{first_element(x), x.dtype(), shape, broadcast_strides(x, shape)} : View{};
}

View view_as(const Tensor& x, const Shape& shape) {
  // The result of an elementwise op may be channels-last, which is easy to forget.
  if (x.defined() && !x.is_contiguous())
    throw Error(error_prefix() + "a fault in retape: an operand is not contiguous");
  return x.defined() ? View{first_element(x), x.dtype(), shape, contiguous_strides(shape)} : View{};
}

std::vector<Tensor>*& write_log() {
  thread_local std::vector<Tensor>* log = nullptr;
  return log;
}

void mark_written(const Tensor& x) {
  if (write_log() != nullptr) write_log()->push_back(alias(x));
  compute_readers(*x.state().storage);
  ++x.state().storage->version;
  note_use(x.state().storage, x.device(), true);
}

Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, std::int64_t offset) {
  const TensorState& base = x.state();
  return Tensor(std::make_shared<TensorState>(
      TensorState{base.storage, shape, strides, offset, base.dtype, base.device, nullptr}));
}

Tensor alias(const Tensor& x) { return alias(x, x.shape(), x.strides(), x.state().offset); }

Shape broadcast_strides(const Tensor& x, const Shape& shape) {
  Shape strides = shape;
  for (int axis = -shape.rank(); axis < 0; ++axis)
    strides[axis] = axis >= -x.rank() && x.shape()[axis] == shape[axis] ? x.strides()[axis] : 0;
  return strides;
}

Tensor new_tensor(const Shape& shape, const Shape& strides, const TensorOptions& options,
                  std::shared_ptr<Recipe> recipe) {
  const std::size_t bytes = shape.numel() * size_of(options.dtype);
  auto storage =
      recipe ? std::make_shared<Storage>(bytes, std::move(recipe)) : std::make_shared<Storage>(options.device, bytes);
  return Tensor(std::make_shared<TensorState>(
      TensorState{std::move(storage), shape, strides, 0, options.dtype, options.device, nullptr}));
}

}  // namespace retape::detail
