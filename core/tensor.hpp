#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <retape/core/device.hpp>
#include <retape/core/dtype.hpp>
#include <retape/core/error.hpp>
#include <retape/core/shape.hpp>
#include <vector>

namespace retape {
namespace detail {

class Storage;
struct AutogradState;

struct TensorState {
  std::shared_ptr<Storage> storage;
  Shape shape;
  Shape strides;
  std::int64_t offset = 0;
  DType dtype = f32;
  Device device;
  std::shared_ptr<AutogradState> autograd;
};

[[noreturn]] void fail_undefined_tensor();

}  // namespace detail

struct TensorOptions {
  DType dtype = f32;
  Device device{};
};

/// A shared handle to a strided view of memory. A default-built Tensor is undefined and stands for "none".
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(std::shared_ptr<detail::TensorState> state) : state_(std::move(state)) {}

  bool defined() const { return state_ != nullptr; }
  const Shape& shape() const { return state().shape; }
  const Shape& strides() const { return state().strides; }
  int rank() const { return shape().rank(); }
  std::int64_t size(int axis) const { return shape()[detail::checked_axis(axis, shape())]; }
  std::int64_t numel() const { return shape().numel(); }
  DType dtype() const { return state().dtype; }
  Device device() const { return state().device; }
  TensorOptions options() const { return {dtype(), device()}; }
  bool is_contiguous() const { return detail::is_contiguous(shape(), strides()); }
  /// Whether both handles are the same tensor, not merely views of the same memory.
  bool is(const Tensor& other) const { return state_ == other.state_; }

  /// The first element, in the memory of the tensor's device. T must match the dtype.
  template <class T>
  const T* data() const {
    return static_cast<const T*>(address(dtype_of<T>(), false));
  }
  /// Like data(), and counts as a write for the tape's version checks.
  template <class T>
  T* mutable_data() const {
    return static_cast<T*>(address(dtype_of<T>(), true));
  }
  /// Reads the elements in row-major order, converted to T. Waits for the device.
  template <class T>
  std::vector<T> to_vector() const {
    if constexpr (std::is_same_v<T, bool>) {
      const std::vector<std::uint8_t> bytes = read_as<std::uint8_t>(boolean);
      return {bytes.begin(), bytes.end()};
    } else {
      return read_as<T>(dtype_of<T>());
    }
  }
  template <class T>
  T item() const {
    check_single_element();
    return to_vector<T>().front();
  }

  // Views and copies, all differentiable; defined in ops/. Only reshape, flatten, contiguous and to may copy.
  Tensor reshape(const Shape& shape) const;
  Tensor flatten(int first = 0, int last = -1) const;
  Tensor unflatten(int axis, const Shape& sizes) const;
  Tensor squeeze(int axis) const;
  Tensor unsqueeze(int axis) const;
  Tensor transpose(int a, int b) const;
  Tensor permute(const Shape& axes) const;
  Tensor expand(const Shape& shape) const;
  Tensor slice(int axis, std::int64_t start, std::int64_t stop, std::int64_t step = 1) const;
  Tensor select(int axis, std::int64_t index) const;
  std::vector<Tensor> split(const std::vector<std::int64_t>& sizes, int axis) const;
  /// N equal parts; the axis must divide.
  template <std::size_t N>
  std::array<Tensor, N> chunk(int axis) const {
    std::vector<Tensor> parts = equal_parts(N, axis);
    std::array<Tensor, N> result;
    for (std::size_t i = 0; i < N; ++i) result[i] = std::move(parts[i]);
    return result;
  }
  Tensor contiguous() const;
  Tensor clone() const;
  Tensor to(Device device) const;
  Tensor to(DType dtype) const;

  // Writes in place; defined in ops/. They are not differentiable, and throw where that would lose a gradient.
  Tensor copy_(const Tensor& source) const;
  Tensor fill_(Scalar value) const;
  Tensor add_(const Tensor& other) const;
  Tensor add_(Scalar value) const;
  Tensor mul_(const Tensor& other) const;
  Tensor mul_(Scalar value) const;

  // Gradients; defined in autograd/.
  bool requires_grad() const;
  Tensor requires_grad_(bool wanted = true) const;
  Tensor detach() const;
  /// Adds to the grad() of every leaf. Without an upstream gradient the tensor must hold one element.
  void backward(const Tensor& upstream = {}) const;
  /// Undefined until a backward pass reaches this leaf. From then on it keeps its address.
  Tensor grad() const;
  void zero_grad() const;

  /// For retape's own layers; not part of the public interface.
  detail::TensorState& state() const {
    if (!state_) detail::fail_undefined_tensor();
    return *state_;
  }
  const std::shared_ptr<detail::TensorState>& shared_state() const { return state_; }

 private:
  template <class T>
  std::vector<T> read_as(DType dtype) const {
    std::vector<T> values(static_cast<std::size_t>(numel()));
    read(values.data(), dtype);
    return values;
  }
  void* address(DType expected, bool writing) const;
  void read(void* destination, DType dtype) const;
  void check_single_element() const;
  std::vector<Tensor> equal_parts(std::int64_t count, int axis) const;

  std::shared_ptr<detail::TensorState> state_;
};

/// A contiguous tensor whose elements are not initialised.
Tensor empty(const Shape& shape, const TensorOptions& options = {});

namespace detail {
Tensor from_host(const void* values, std::size_t count, const Shape& shape, DType dtype);
}

/// A CPU tensor that holds a copy of the values, in row-major order.
template <class T>
Tensor tensor(const std::vector<T>& values, const Shape& shape) {
  if constexpr (std::is_same_v<T, bool>) {
    const std::vector<std::uint8_t> bytes(values.begin(), values.end());
    return detail::from_host(bytes.data(), bytes.size(), shape, boolean);
  } else {
    return detail::from_host(values.data(), values.size(), shape, dtype_of<T>());
  }
}
template <class T>
Tensor tensor(const std::vector<T>& values) {
  return tensor(values, {static_cast<std::int64_t>(values.size())});
}

}  // namespace retape
