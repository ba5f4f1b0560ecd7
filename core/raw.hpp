#pragma once

// Tensor operations below the tape: they record nothing and trust their arguments. Ops are built from them.
// Under fusion, those that return a tensor may leave its storage pending, until view() asks for its address.

#include <retape/core/backend.hpp>
#include <retape/core/interfaces/primitives.hpp>
#include <retape/core/storage.hpp>
#include <retape/core/tensor.hpp>
#include <span>
#include <vector>

namespace retape::detail {

/// The descriptor for a kernel; absent for an undefined tensor.
View view(const Tensor& x);
/// x broadcast to a shape that it is known to fit.
View view(const Tensor& x, const Shape& shape);
/// A contiguous x under another shape with as many elements.
View view_as(const Tensor& x, const Shape& shape);
/// Call before writing to a tensor that was not just allocated, so that the tape, fusion and a capture notice.
void mark_written(const Tensor& x);
/// Where mark_written() lists this thread's writes for recompute, or null.
std::vector<Tensor>*& write_log();

inline Backend& backend(const Tensor& x) { return backend(x.device()); }
inline Primitives& primitives(const Tensor& x) { return backend(x).primitives(); }

/// Whether this thread's elementwise ops and reductions on the device are being fused.
bool fusing(Device device);
/// Whether they are being fused on a tensor of this size.
bool fusing(Device device, std::int64_t elements);
inline bool is_pending(const Tensor& x) { return x.defined() && x.state().storage->is_pending(); }

/// Another view of x's storage, with no history. The offset counts from the start of the storage.
Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, std::int64_t offset);
Tensor alias(const Tensor& x);
/// The strides of x when it is broadcast to a shape that it is known to fit.
Shape broadcast_strides(const Tensor& x, const Shape& shape);

/// An input of an elementwise op: a tensor that broadcasts to the result, or a number if the tensor is undefined.
struct Argument {
  Tensor tensor{};
  Scalar number{};
};

/// A tensor with new storage, whose strides leave no gaps. With a recipe it is pending, otherwise uninitialised.
Tensor new_tensor(const Shape& shape, const Shape& strides, const TensorOptions& options,
                  std::shared_ptr<Recipe> recipe = nullptr);
/// new_tensor() for the result of an elementwise op, in the memory order that its inputs call for.
Tensor empty_like_inputs(const Shape& shape, const TensorOptions& options, std::span<const Argument> inputs,
                         std::shared_ptr<Recipe> recipe = nullptr);

Tensor raw_full(const Shape& shape, Scalar value, const TensorOptions& options);
/// start, start + step, and so on.
Tensor raw_arange(std::int64_t count, Scalar start, Scalar step, const TensorOptions& options);
/// A new contiguous copy.
Tensor raw_clone(const Tensor& x, const TensorOptions& options);
/// x itself if it is contiguous or undefined.
Tensor raw_contiguous(const Tensor& x);
/// A copy in another dtype, as an elementwise op.
Tensor raw_convert(const Tensor& x, DType dtype);
Tensor raw_unary(UnaryOp op, const Tensor& x);
Tensor raw_unary_backward(UnaryOp op, const Tensor& dy, const Tensor& saved);
/// At least one argument is a tensor.
Tensor raw_binary(BinaryOp op, const Argument& a, const Argument& b);
Tensor raw_compare(CompareOp op, const Tensor& a, const Argument& b);
Tensor raw_where(const Tensor& condition, const Argument& a, const Argument& b, DType dtype);
Tensor raw_dropout(const Tensor& x, RandomKey key, double p);
/// Reduces over the axes where `kept`, which has x's rank, has 1. The result is contiguous, with the shape `kept`.
Tensor raw_reduce(ReduceOp op, const Tensor& x, const Shape& kept, DType dtype);
/// Joins parts along an axis in [0, rank). The result has the given strides, or is contiguous.
Tensor raw_cat(const std::vector<Tensor>& parts, int axis, const Shape* strides = nullptr);
/// PyTorch's gather, with an i64 index of the result's shape and any strides.
Tensor raw_gather(const Tensor& source, int axis, const Tensor& index);
/// Looks up rows of a table [entries, width] by i64 ids of any shape.
Tensor raw_take_rows(const Tensor& table, const Tensor& ids);

// Writes. Unless the destination was just allocated, call mark_written() first.
void raw_fill(const Tensor& destination, Scalar value);
/// Broadcasts, converts and crosses devices.
void raw_copy(const Tensor& destination, const Tensor& source);
/// x = op(x, other).
void raw_update(BinaryOp op, const Tensor& x, const Argument& other);
/// out = a + b, all of one shape. out may be a or b.
void raw_add(const Tensor& out, const Tensor& a, const Tensor& b);
/// total += the sums of x over the axes where `kept` has 1. total is contiguous, with as many elements as `kept`.
void raw_add_sums(const Tensor& total, const Tensor& x, const Shape& kept);

}  // namespace retape::detail
