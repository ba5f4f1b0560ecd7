#pragma once

// How the raw ops hand their work to fusion/, which defines all of this but launch(). A deferred op attaches a recipe
// to its result's storage, and runs when somebody needs that memory, in one kernel with the pending ops around it.

#include <functional>
#include <mutex>
#include <retape/core/operation.hpp>
#include <retape/core/raw.hpp>

namespace retape::detail {

/// Runs an elementwise operation now. Not for dropout.
void launch(Primitives& primitives, const Operation& operation, const View& out, const std::array<Operand, 3>& in);

/// Guards all recipes and lists of readers, since one tensor may be read by many threads.
std::unique_lock<std::recursive_mutex> lock_fusion();

/// Whether a GPU kernel should hold each row of a reduction in its registers, when the row's `terms` lie in memory in
/// runs of this length, as a channels-last group does. Short runs waste most of each load, so they must be few.
constexpr bool holds_row_of_runs(std::int64_t terms, std::int64_t run, std::int64_t elements) {
  constexpr std::int64_t kLongestRow = 1 << 14, kLongRun = 16, kFewRuns = 1 << 19;
  return terms <= kLongestRow && run > 1 && (run >= kLongRun || elements / run <= kFewRuns);
}

// These are for results that are not empty, while fusing() holds. On the CPU, those that read tensors give an
// undefined result where the eager kernel is faster.
/// Dropout and a contiguous copy ask for row-major strides; other results follow their inputs.
Tensor defer_elementwise(const Operation& operation, const Shape& shape, const TensorOptions& options,
                         std::span<const Argument> inputs, bool row_major);
/// 0, 1, 2 and so on, in i64. A kernel that reads these computes them from its own position.
Tensor defer_positions(std::int64_t count, Device device);
/// As raw_reduce. Undefined if this reduction is better left to the eager kernel.
Tensor defer_reduction(ReduceOp op, const Tensor& x, const Shape& kept, DType dtype);
Tensor defer_cat(const std::vector<Tensor>& parts, int axis, const Shape& shape, const Shape& strides);
/// For a GPU. A gather: element i of the result is read index[i] steps away from first[i], along an axis whose size and
/// stride are `indexed`. `first` has the result's shape, and the index broadcasts to that shape.
Tensor defer_gather(const Tensor& first, const Tensor& index, std::array<std::int64_t, 2> indexed);

/// matrix [n, k] times vector [k] in the accumulator dtype, as a row reduction, so that the norm before it and the
/// arithmetic after it join its kernel. Undefined if a library's product is the better choice.
Tensor defer_product(const Tensor& matrix, const Tensor& vector);

/// A result that a hand-written kernel fills when it is needed. `call` gets the result, then the inputs.
Tensor defer_call(const Shape& shape, const TensorOptions& options, const std::vector<Tensor>& inputs,
                  std::function<void(const View&, const std::vector<Tensor>&)> call);
/// Whether `pending` is still uncomputed and its recipe depends on `input`.
bool still_reads(const Tensor& pending, const Tensor& input);
/// Whether x is pending and not an accumulation into existing memory, so that its storage can be swapped for another.
bool is_only_a_recipe(const Tensor& x);

/// Evaluates a pending value straight into a destination of the same dtype, after compute_readers() on the destination.
/// `temporary` is an input of the value that the caller holds, but that need not be stored.
void write_pending(const Tensor& destination, const Tensor& value, const Tensor& temporary = {});
/// Defers total += addend if the addend depends on a pending reduction, which a later kernel may compute on the way.
bool defer_accumulation(const Tensor& total, const Tensor& addend);

/// Computes whatever still has to read the storage, so that it may be written.
void compute_readers(Storage& storage);

enum class Pending : std::uint8_t {
  accumulations,  // this thread's
  unevaluated,    // this thread's, except cheap values that a kernel chose not to store (Recipe::stays)
  everything,     // of every thread
};
void compute_pending(Pending which);

}  // namespace retape::detail
