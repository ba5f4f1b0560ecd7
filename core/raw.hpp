#pragma once

// Tensor operations below the tape: they record nothing and trust their arguments. Ops are built from them.

#include <retape/core/allocator.hpp>
#include <retape/core/backend.hpp>
#include <retape/core/kernels/primitives.hpp>
#include <retape/core/tensor.hpp>

namespace retape::detail {

/// The descriptor for a kernel; absent for an undefined tensor.
View view(const Tensor& x);
/// x broadcast to a shape that it is known to fit.
View view(const Tensor& x, const Shape& shape);
/// A contiguous x under another shape with as many elements.
View view_as(const Tensor& x, const Shape& shape);
/// Call before writing to a tensor that was not just allocated, so that the tape and a capture notice.
void mark_written(const Tensor& x);

inline Backend& backend(const Tensor& x) { return backend(x.device()); }
inline Primitives& primitives(const Tensor& x) { return backend(x).primitives(); }

/// Another view of x's storage, with no history. The offset counts from the start of the storage.
Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, std::int64_t offset);
Tensor alias(const Tensor& x);

Tensor raw_full(const Shape& shape, Scalar value, const TensorOptions& options);
/// Broadcasts, converts and crosses devices.
void raw_copy(const Tensor& destination, const Tensor& source);
/// A new contiguous copy.
Tensor raw_clone(const Tensor& x, const TensorOptions& options);
/// x itself if it is contiguous or undefined.
Tensor raw_contiguous(const Tensor& x);
/// out = a + b, all of one shape. out may be a.
void raw_add(const Tensor& out, const Tensor& a, const Tensor& b);

}  // namespace retape::detail
