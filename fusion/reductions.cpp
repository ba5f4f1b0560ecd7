// Brings any reduction into the two forms that kernels have: along the last axes, or column sums.

#include <algorithm>
#include <numeric>
#include <retape/core/modes.hpp>
#include <retape/fusion/draft.hpp>
#include <retape/fusion/recipe.hpp>

namespace retape::detail {
namespace {

/// A row longer than kLongestRow is reduced in two stages. So is a row over a quarter of that length, if there are
/// fewer than kFewRows rows to fill the device.
constexpr std::int64_t kLongestRow = 1 << 16, kFewRows = 256;
/// Up to this many terms, one GPU thread adds them faster than partial sums would.
constexpr std::int64_t kFewTerms = 16;
constexpr std::int64_t kLongestLateRun = 32;
constexpr std::int64_t kMostFinalTerms = 1024, kMostFinalElements = 1 << 18;

/// The length of the pieces into which an axis is cut; it divides the axis.
std::int64_t piece_of(std::int64_t size) {
  constexpr std::int64_t kLongest = 4096, kShortestPowerOfTwo = 256;
  if (const std::int64_t power = std::gcd(size, kLongest); size > kLongest && power >= kShortestPowerOfTwo)
    return power;
  std::int64_t piece = std::min(size, kLongest);
  while (size % piece != 0) --piece;
  return piece;
}

bool is_long(std::int64_t width, std::int64_t rows) {
  return width > kLongestRow || (width > kLongestRow / 4 && rows < kFewRows);
}

/// Whether the reduction is down the columns of matrices that are too small to keep a block of column sums busy.
bool is_many_small_matrices(const Recipe& recipe) {
  constexpr std::int64_t kSmallMatrix = 4096;
  const Shape& strides = recipe.result.strides;
  const auto first = static_cast<int>(std::ranges::find(strides, 0) - strides.begin());
  return recipe.shape.product(0, first) >= kFewRows && recipe.shape.product(first, strides.rank()) <= kSmallMatrix;
}

Shape leading(const Shape& values, int count) { return Shape(std::span(values.begin(), count)); }

struct Reduction {
  BinaryOp combine;
  DType dtype;

  /// Defers the reduction of x to a flat tensor of `count` results. `result_strides` are over x's shape, and 0 along
  /// reduced axes. Undefined if no fused kernel suits it.
  Tensor of(const Tensor& x, const Shape& result_strides, std::int64_t count, bool is_stage = false) const {
    const auto lock = lock_fusion();
    const auto recipe = new_recipe({.kind = Operation::Kind::reduce, .binary = combine}, x.device(), x.shape());
    recipe->add_input(x, x.strides());
    recipe->result = {nullptr, dtype, result_strides};
    recipe->simplify(x.strides());
    if (!is_stage && recipe->has_short_runs()) return {};

    const Shape& shape = recipe->shape;
    const int first = repeats_from(recipe->result.strides);
    const std::int64_t terms = x.numel() / count, width = shape.product(first, shape.rank());
    if (is_long(width, x.numel() / width) && shape.rank() < kMaxRank) {
      if (const std::int64_t piece = piece_of(shape[-1]); piece > 1) return in_two_steps(*recipe, x, piece, count);
    }
    // One block for each row would leave most of a GPU idle, where the eager kernel cuts rows of any length.
    const bool starves = x.device().is_gpu() && is_long(width, x.numel() / width) && x.numel() / width < kFewRows / 8;
    if (width > kLongestRow || starves) return {};
    const bool gathers_runs =
        x.device().is_gpu() && recipe->result.strides[0] != 0 && holds_row_of_runs(terms, width, x.numel());
    const bool has_column_form = combine == BinaryOp::add && is_floating(dtype);
    // On a GPU, short runs stay in the partial sums of the columns, and their second stage adds them up.
    const bool sums_runs_late =
        x.device().is_gpu() && has_column_form && width <= kLongestLateRun && terms >= kFewTerms * width;
    if (width > 1 && width < terms && !gathers_runs && !sums_runs_late) return in_two_steps(*recipe, x, 0, count);

    // A small column sum over a pending reduction runs like the second stage of a column sum: in one launch, without
    // partial sums of its own.
    const Recipe* source = x.state().storage->recipe.get();
    recipe->adds_partial_sums = x.device().is_gpu() && has_column_form && width == 1 && source != nullptr &&
                                source->is(Operation::Kind::reduce) && terms <= kMostFinalTerms &&
                                x.numel() <= kMostFinalElements;
    const bool has_small_columns = terms <= kFewTerms || (width == 1 && is_many_small_matrices(*recipe));
    recipe->along_rows =
        width == terms || recipe->adds_partial_sums || gathers_runs || (has_small_columns && x.device().is_gpu());
    if (!recipe->along_rows && !has_column_form) return {};
    if (recipe->along_rows) move_reduced_axes_last(*recipe);
    Tensor result = new_tensor({count}, {1}, {dtype, x.device()}, recipe);
    recipe->result.storage = result.state().storage.get();
    enlist(result);
    return result;
  }

  /// The first stage reduces pieces of the last axis, or if `piece` is 0 all trailing reduced axes. The second stage
  /// reduces what is left.
  Tensor in_two_steps(const Recipe& whole, const Tensor& x, std::int64_t piece, std::int64_t count) const {
    Shape shape = whole.shape, strides = whole.inputs[0].strides, result_strides = whole.result.strides;
    if (piece > 0) {
      shape[-1] /= piece;
      shape.push_back(piece);
      strides.insert(-2, strides[-1] * piece);
      result_strides.push_back(0);
    }
    const int first = piece > 0 ? shape.rank() - 1 : repeats_from(result_strides);
    const Shape rest = leading(shape, first);
    Shape partial_strides = contiguous_strides(rest);
    while (partial_strides.rank() < shape.rank()) partial_strides.push_back(0);
    const Tensor partial = of(alias(x, shape, strides, x.state().offset), partial_strides, rest.numel(), true);
    if (!partial.defined()) return {};
    return of(alias(partial, rest, contiguous_strides(rest), 0), leading(result_strides, first), count, true);
  }
};

}  // namespace

void move_reduced_axes_last(Recipe& recipe) {
  Shape order = recipe.shape;  // strides that sort the kept axes first, and leave both kinds in their order
  for (int axis = 0; axis < order.rank(); ++axis) order[axis] = recipe.result.strides[axis] == 0 ? 1 : 2;
  recipe.simplify(order);
}

Tensor defer_reduction(ReduceOp op, const Tensor& x, const Shape& kept, DType dtype) {
  // Fusion adds in another order than the eager kernels, and that order depends on what else is pending.
  if (modes().deterministic || op == ReduceOp::argmax || op == ReduceOp::argmin || op == ReduceOp::prod ||
      size_of(x.dtype()) == 1)
    return {};
  const bool sums = op == ReduceOp::sum || op == ReduceOp::mean;
  if (sums && x.dtype() != dtype && (dtype == f64 || !is_floating(dtype))) return {};
  const std::int64_t terms = x.numel() / kept.numel();
  Tensor result = x;
  if (terms > 1) {
    Shape strides = contiguous_strides(kept);
    for (int axis = 0; axis < kept.rank(); ++axis) strides[axis] *= kept[axis] == 1 ? 0 : 1;
    const Reduction reduction{combiner_of(op),
                              sums && is_floating(x.dtype()) ? accumulator_dtype(x.dtype()) : x.dtype()};
    result = reduction.of(x, strides, kept.numel());
    if (!result.defined()) return {};
    if (op == ReduceOp::mean) result = raw_binary(BinaryOp::div, {result}, {.number = terms});
  }
  if (terms == 1 || result.dtype() != dtype) result = raw_clone(result, {dtype, x.device()});
  return alias(result, kept, contiguous_strides(kept), 0);
}

Tensor defer_product(const Tensor& matrix, const Tensor& vector) {
  constexpr std::int64_t kShortest = 32;
  const std::int64_t length = vector.numel();
  if (!vector.device().is_gpu() || modes().deterministic || length < kShortest || length > kLongestRow / 4 ||
      matrix.numel() == 0 || matrix.strides()[1] != 1 || matrix.state().storage->exposed)
    return {};
  const auto lock = lock_fusion();
  // A chain that reaches kDeepest is cut by storing a value. That must not be the products, which are as large as the
  // matrix, so a deep factor is computed now.
  for (const Tensor& factor : {matrix, vector})
    if (is_pending(factor) && factor.state().storage->recipe->depth + 4 >= kDeepest) view(factor);
  const DType dtype = accumulator_dtype(vector.dtype());
  const Tensor terms = raw_binary(BinaryOp::mul, {raw_convert(matrix, dtype)}, {raw_convert(vector, dtype)});
  Tensor sums = Reduction{BinaryOp::add, dtype}.of(terms, {1, 0}, matrix.shape()[0]);
  if (is_pending(sums)) sums.state().storage->recipe->is_product = true;
  return sums;
}

}  // namespace retape::detail
