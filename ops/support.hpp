#pragma once

// What the ops' sources share. Not part of the public interface.

#include <retape/autograd/record.hpp>
#include <retape/autograd/recorded_input.hpp>
#include <retape/core/check.hpp>
#include <retape/core/interfaces/rows.hpp>
#include <retape/core/raw.hpp>

namespace retape::detail {

/// The last argument of record(), for a backward function that can itself be differentiated.
inline constexpr RecordOptions kAnyOrder{.higher_order = true};

/// Throws unless an integer dtype holds the number exactly.
Scalar checked_number(Scalar number, DType dtype);
/// Whether a finite number lies beyond the dtype's finite range.
bool overflows(Scalar number, DType dtype);
/// checked_number(), and also throws if the number overflows a floating dtype. For the ends of arange and the like.
void check_in_range(Scalar number, DType dtype);
/// checked_number(), and clamps a finite number to a floating dtype's range, so that a mask's -1e9 stays finite in f16.
Scalar held_number(Scalar number, DType dtype);
/// Takes i64 or i32, and gives the i64 that kernels read.
Tensor checked_indices(std::string_view name, const Tensor& indices);
/// For gather and scatter. Returns the axis in [0, rank).
int check_elementwise_index(const Tensor& x, int axis, const Tensor& index);
/// Throws unless x's shape broadcasts to `shape`.
void check_broadcasts_to(std::string_view name, const Tensor& x, const Shape& shape);
/// Maps axes into [0, rank), and throws on one that is repeated.
Shape checked_axes(const Shape& axes, const Shape& shape);

/// Under Deterministic, reductions keep to the eager kernels.
inline bool fuses_reductions(const Tensor& x) { return !modes().deterministic && fusing(x.device(), x.numel()); }

inline TensorOptions accumulator_options(const Tensor& x) { return {accumulator_dtype(x.dtype()), x.device()}; }
/// x in the dtype in which it is accumulated, so that a composed op rounds only once.
inline Tensor widened(const Tensor& x) { return size_of(x.dtype()) == 2 ? x.to(f32) : x; }

/// x in f32 if it is f16, for an intermediate that could leave f16's range. bf16 has the range of f32.
inline Tensor with_range(const Tensor& x) { return x.defined() && x.dtype() == f16 ? x.to(f32) : x; }

/// One draw of i64 in [0, 2^62), for probabilities that a float's 24 random bits cannot resolve.
Tensor random_bits(const Shape& shape, Device device);
inline constexpr double kRandomBitsEnd = 0x1p62;

/// An uninitialised tensor like x [batch, heads, length, dim], with heads and positions in x's memory order, so that
/// undoing the transpose that made x copies nothing. Undefined if x is.
Tensor empty_in_order_of(const Tensor& x);

/// Undoes a broadcast from `shape` by summing, with a history.
Tensor summed_to(const Tensor& x, const Shape& shape);
/// Gives an input of this shape the gradient of its broadcast copy. The gradient may have any floating dtype.
void give_summed(Backward& step, std::size_t input, const Tensor& gradient, const Shape& shape);

/// The place for an input's gradient: its accumulator if it has one, else a new tensor, or nothing if not needed.
class InputGradient {
 public:
  InputGradient(Backward& step, std::size_t input, const Shape& shape, const TensorOptions& options,
                Accumulation kind = Accumulation::own_dtype);

  const Tensor& tensor() const { return tensor_; }
  bool accumulates() const { return accumulates_; }
  GradientSink sink() const { return {view(tensor_), accumulates_}; }
  /// Zeroes the tensor unless it is an accumulator. Call before a kernel that only adds, or if no kernel will run.
  void set_zero() const;
  /// Gives the tensor to the tape, unless it is an accumulator. Call once it is written.
  void deliver();

 private:
  Backward& step_;
  std::size_t input_;
  Tensor tensor_;
  bool accumulates_;
};

}  // namespace retape::detail
