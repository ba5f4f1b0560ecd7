#pragma once

// The kernels from which all other ops can be composed. Ops validate and allocate; outputs are never empty.
// 16-bit values are computed in f32 and rounded once. Integers wrap. Every primitive is deterministic, except that
// outside Deterministic a GPU's scatter_add and add_rows may add floating terms in any order. A bad index throws
// IndexError on the CPU; a GPU skips the access and throws at the next synchronisation.

#include <cstdint>
#include <initializer_list>
#include <retape/core/formulas/philox.hpp>
#include <retape/core/interfaces/view.hpp>
#include <span>
#include <string_view>

namespace retape::detail {

enum class RandomKind : std::uint8_t {
  uniform,   // in [a, b)
  normal,    // mean a, deviation b
  integers,  // in [a, b)
  odd_words  // i32 with the lowest bit set
};

/// A view, or a number if the view is absent.
struct Operand {
  View view{};
  Scalar number{};
};

/// c = a b (+ bias) (+ c), over [batch, m, k], [batch, k, n] and [batch, m, n], with k > 0.
/// Each matrix has one unit stride, and its other stride is at least that axis's size; c's unit stride is the last.
/// Batch strides are free, and 0 repeats a or b. With 16-bit a and b, c may be f32.
struct GemmArgs {
  View a{}, b{}, c{};
  View bias{};  // [n], contiguous, in c's dtype
  bool accumulate = false;
};

/// One of the arrays that a scatter writes, and the values for it.
struct Scattered {
  View out, source;
  Scalar number{};  // if the source is absent
};

/// Up to this many indices along the axis, a GPU's scatter checks each against the later ones.
inline constexpr std::int64_t kOrderedScatter = 16;

class Primitives {
 public:
  virtual ~Primitives() = default;

  // All views have out's shape, with any strides. An input may be the very same view as out.
  virtual void fill(const View& out, Scalar value) = 0;
  /// Converts between any two dtypes.
  virtual void copy(const View& out, const View& in) = 0;
  /// Many small copies within one dtype, as in a cat. Copy i reads like `in`, but from sources[i], and writes like
  /// `out`, but i * step elements further.
  virtual void copy_each(const View& out, std::int64_t step, const View& in, std::span<void* const> sources) = 0;
  virtual void unary(UnaryOp op, const View& out, const View& x) = 0;
  /// `saved` is the output for exp, sqrt, rsqrt, tanh, sigmoid and relu, and the input for the others.
  virtual void unary_backward(UnaryOp op, const View& dx, const View& dy, const View& saved) = 0;
  virtual void binary(BinaryOp op, const View& out, const Operand& a, const Operand& b) = 0;
  virtual void compare(CompareOp op, const View& out, const View& a, const Operand& b) = 0;
  virtual void where(const View& out, const View& condition, const Operand& a, const Operand& b) = 0;

  // Contiguous views; element i is a function of the key and i alone.
  virtual void arange(const View& out, Scalar start, Scalar step) = 0;
  virtual void random(RandomKind kind, const View& out, RandomKey key, Scalar a, Scalar b) = 0;
  virtual void dropout(const View& out, const View& x, RandomKey key, double p) = 0;

  /// Contiguous [outer, n, inner] to [outer, inner], n > 0. The arg ops give i64. A floating sum or mean may have
  /// another floating dtype than its input, and with `accumulate` is added to out.
  virtual void reduce(ReduceOp op, const View& out, const View& in, bool accumulate) = 0;
  /// Along the middle axis of contiguous [outer, n, inner].
  virtual void cumsum(const View& out, const View& in, bool reverse) = 0;
  /// out[i] = factors[i] * out[i - 1] + terms[i] along the middle axis of contiguous [outer, n, inner], in f32, f64 or
  /// i64. It starts from 0, or without terms from 1. One thread takes a whole line.
  virtual void recur(const View& out, const View& factors, const View& terms, bool reverse) = 0;
  /// Contiguous: for each of the values [rows, m], its i64 place in that row of `sorted` [rows, n]; see place_among().
  virtual void search(const View& places, const View& sorted, const View& values, bool right) = 0;
  /// Contiguous [rows, n] to the [rows, k] largest (or smallest), in order; NaN is largest, lower indices win ties.
  virtual void topk(const View& values, const View& indices, const View& in, bool largest) = 0;

  /// The [rows] indices that topk would give last for the k smallest. False, with nothing done, if topk is faster.
  virtual bool kth_smallest(const View& indices, const View& in, std::int64_t k) = 0;

  // PyTorch's gather and scatter_add, with any strides and i64 indices. `index` has the shape of out and source.
  virtual void gather(const View& out, const View& source, const View& index, int axis) = 0;
  virtual void scatter_add(const View& out, const View& source, const View& index, int axis) = 0;
  /// Like scatter_add, but it assigns, in any dtype. Where an index repeats the last value wins, or on a GPU beyond
  /// kOrderedScatter any of them. Up to two pairs of one dtype can share the indices and a launch, as a cache's keys
  /// and values do.
  virtual void scatter(std::initializer_list<Scattered> pairs, const View& index, int axis) = 0;
  /// Like scatter_add, with max or min, and on the CPU also mul. For dtypes of 32 or 64 bits.
  virtual void scatter_with(BinaryOp op, const View& out, const View& source, const View& index, int axis) = 0;
  // Contiguous: table [entries, width], i64 ids [n], rows [n, width]. add_rows rounds once for each entry.
  virtual void take_rows(const View& rows, const View& table, const View& ids) = 0;
  virtual void add_rows(const View& table, const View& rows, const View& ids) = 0;

  /// Whether a contiguous bool view is true everywhere. A GPU returns true without waiting, and if that was wrong its
  /// next synchronisation throws IndexError with the message.
  virtual bool holds(const View& condition, std::string_view message) = 0;

  virtual void gemm(const GemmArgs& args) = 0;
};

}  // namespace retape::detail
