#include <retape/core/deferral.hpp>
#include <retape/core/ordering.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/composing.hpp>
#include <retape/ops/matmul.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/support.hpp>

namespace retape {
namespace {

using namespace detail;

/// A matrix or a batch of them as gemm's [batch, rows, columns]; absent if the strides do not allow it.
View matrix_view(const Tensor& x, bool transposed = false) {
  View result = view(x);
  if (x.rank() == 2) {
    result.shape.insert(0, 1);
    result.strides.insert(0, 0);
  }
  if (transposed) {
    std::swap(result.shape[1], result.shape[2]);
    std::swap(result.strides[1], result.strides[2]);
  }
  for (const int inner : {2, 1}) {
    const int outer = 3 - inner;
    if (result.shape[inner] > 1 && result.strides[inner] != 1) continue;
    if (result.shape[outer] > 1 && result.strides[outer] < result.shape[inner]) continue;
    result.strides[inner] = 1;
    result.strides[outer] = std::max(result.strides[outer], result.shape[inner]);
    return result;
  }
  return {};
}

/// x under a shape of two or three axes, with no history, and copied only if gemm cannot read it as it is.
Tensor matrices(const Tensor& x, const Shape& shape) {
  const Tensor result = x.shape() == shape ? alias(x) : alias(x).reshape(shape);
  return result.numel() == 0 || matrix_view(result) ? result : raw_clone(result, x.options());
}

/// An operand of gemm: a result of matrices(), and whether to read it transposed.
struct Factor {
  const Tensor& tensor;
  bool transposed = false;
};

void multiply(const Tensor& c, const Factor& a, const Factor& b, const Tensor& bias = {}, bool accumulate = false) {
  if (c.numel() == 0) return;
  if (a.tensor.numel() > 0)
    primitives(c).gemm({matrix_view(a.tensor, a.transposed), matrix_view(b.tensor, b.transposed), matrix_view(c),
                        view(bias), accumulate});
  else if (bias.defined()) raw_copy(c, bias);
  else if (!accumulate) primitives(c).fill(view(c), 0);
}

/// Gives an input the product as its gradient, letting gemm add it to an earlier one. Under Autocast gemm writes an
/// f32 input's gradient from 16-bit factors directly.
void give_product(Backward& step, std::size_t input, const Shape& shape, const Factor& a, const Factor& b) {
  if (!step.needs(input)) return;
  InputGradient gradient(step, input, shape, RecordedInput(step, input).options(), Accumulation::any_width);
  const Tensor& total = gradient.tensor();
  const Shape matrix{shape.product(0, shape.rank() - 1), shape[-1]};
  multiply(alias(total, matrix, contiguous_strides(matrix), total.state().offset), a, b, {}, gradient.accumulates());
  gradient.deliver();
}

/// Tensor cores want rows that start at multiples of 16 bytes, which a vocabulary such as 50257 would not give.
Tensor empty_rows(const Shape& shape, const TensorOptions& options) {
  constexpr std::int64_t kAlignment = 8, kWide = 64;
  Shape padded = shape;
  padded[-1] = (shape[-1] + kAlignment - 1) / kAlignment * kAlignment;
  if (!options.device.is_gpu() || size_of(options.dtype) != 2 || shape[-1] < kWide || padded == shape)
    return empty(shape, options);
  return alias(empty(padded, options), shape, contiguous_strides(padded), 0);
}

/// x [..., in] times one matrix: [in, out], or if transposed [out, in]. All leading axes become rows of one product.
struct Dense {
  Shape x_shape, weight_shape;
  bool transposed;
  std::int64_t rows = x_shape.product(0, x_shape.rank() - 1), width = weight_shape[transposed ? 0 : 1];

  void operator()(Backward& step) const {
    if (step.creates_graph()) return recorded_backward(step);
    const bool sums_first = step.needs(2) && sum_along_with(step);
    const Tensor dy = matrices(step.grad(), {rows, width});
    {
      BackgroundWork background;  // nothing in a backward pass waits for the parameters' gradients
      if (step.needs(1)) background.offer_product(dy, step.saved(0), rows * weight_shape.numel());
      if (transposed) give_product(step, 1, weight_shape, {dy, true}, {step.saved(0)});
      else give_product(step, 1, weight_shape, {step.saved(0), true}, {dy});
      if (step.needs(2) && !sums_first) {
        background.offer({dy});
        give_summed(step, 2, dy, {width});
      }
    }
    give_product(step, 0, x_shape, {dy}, {step.saved(1), !transposed});
  }

  /// Tries to fuse the bias's gradient into the kernel that computes a pending dy. If that kernel left the sums out,
  /// this gives no gradient and returns false.
  bool sum_along_with(Backward& step) const {
    const Tensor& dy = step.grad();
    if (!is_pending(dy) || !fuses_reductions(dy)) return false;
    Shape kept = dy.shape();
    for (int axis = 0; axis + 1 < kept.rank(); ++axis) kept[axis] = 1;
    Tensor sums = raw_reduce(ReduceOp::sum, dy, kept, RecordedInput(step, 2).options().dtype).reshape({width});
    view(dy);
    if (still_reads(sums, dy)) return false;
    step.give(2, std::move(sums));
    return true;
  }

  void recorded_backward(Backward& step) const {
    const Tensor dy = step.grad().reshape({rows, width});
    const auto factor = [&](std::size_t i) { return RecordedInput(step, i).restored(step.saved(i)).to(dy.dtype()); };
    if (step.needs(0)) {
      const Tensor dx = transposed ? matmul(dy, factor(1)) : linear(dy, factor(1));
      give_summed(step, 0, dx.reshape(x_shape), x_shape);
    }
    if (step.needs(1)) {
      const Tensor x = factor(0).reshape({rows, x_shape[-1]});
      give_summed(step, 1, transposed ? matmul(dy.transpose(0, 1), x) : matmul(x.transpose(0, 1), dy), weight_shape);
    }
    give_summed(step, 2, dy, {width});
  }
};

/// A linear layer on one row as a fused reduction, for decoding, where launches cost more than arithmetic. Undefined if
/// fusion declines it.
Tensor fused_row(const Tensor& x, const Tensor& weight, bool transposed, const Tensor& bias) {
  Tensor y = defer_product(transposed ? alias(weight) : alias(weight).transpose(0, 1), alias(x).flatten());
  if (!y.defined()) return y;
  if (bias.defined()) y = raw_binary(BinaryOp::add, {y}, {raw_convert(bias, y.dtype())});
  Shape shape = x.shape();
  shape[-1] = y.numel();
  return alias(raw_convert(y, x.dtype()), shape, contiguous_strides(shape), 0);
}

Tensor dense(std::string_view name, const Tensor& x, const Tensor& weight, bool transposed, const Tensor& bias) {
  // gemm's results are f32 or of its factors' dtype, so it cannot write a gradient in the other 16-bit dtype.
  for (const Tensor& operand : {x, weight})
    if (is_narrowed(operand) && operand.dtype() != f32 && operand.dtype() != *modes().autocast)
      return autocast(Cast::narrow, dense, name, x, weight, transposed, bias);

  const Dense plan{x.shape(), weight.shape(), transposed};
  if (plan.rows == 1 && !needs_grad(x) && !needs_grad(weight) && !needs_grad(bias) && fusing(x.device()))
    if (Tensor y = fused_row(narrowed_values(x), narrowed_values(weight), transposed, narrowed_values(bias));
        y.defined()) {
      record(name, {}, {y}, {}, {});
      return y;
    }
  const Tensor a = matrices(narrowed_values(x), {plan.rows, x.size(-1)});
  const Tensor b = matrices(narrowed_values(weight), weight.shape());
  Shape shape = x.shape();
  shape[-1] = plan.width;
  Tensor y = empty_rows(shape, a.options());
  multiply(alias(y, {plan.rows, plan.width}, {y.rank() > 1 ? y.strides()[-2] : plan.width, 1}, 0), {a}, {b, transposed},
           raw_contiguous(narrowed_values(bias)));
  record(name, {x, weight, bias}, {y}, {needs_grad(weight) ? a : Tensor{}, needs_grad(x) ? b : Tensor{}}, plan,
         kAnyOrder);
  return y;
}

void check_factors(std::string_view name_a, const Tensor& a, std::string_view name_b, const Tensor& b) {
  if (is_narrowed(a) && is_narrowed(b)) check_same_device(name_a, a, name_b, b);
  else check_alike(name_a, a, name_b, b);
}

Shape batch_of(const Shape& shape) { return Shape(std::span(shape.begin(), shape.end() - 2)); }

/// The product of two batches of matrices, with no history.
Tensor batched(const Tensor& a, const Tensor& b, DType dtype) {
  const Shape batch = broadcast_shapes(batch_of(a.shape()), batch_of(b.shape()));
  const auto over_batch = [&](std::int64_t rows, std::int64_t columns) {
    Shape shape = batch;
    shape.push_back(rows);
    shape.push_back(columns);
    return shape;
  };
  const auto stacked = [&](const Tensor& x) {
    return matrices(alias(x).expand(over_batch(x.size(-2), x.size(-1))), {batch.numel(), x.size(-2), x.size(-1)});
  };
  Tensor y = empty(over_batch(a.size(-2), b.size(-1)), {dtype, a.device()});
  multiply(stacked(y), {stacked(a)}, {stacked(b)});
  return y;
}

void give_batched(Backward& step, std::size_t input, const Shape& shape, const Tensor& a, const Tensor& b) {
  if (step.creates_graph()) return give_summed(step, input, matmul(a, b), shape);
  // The terms of a sum over the batch may leave f16's range although the sum does not.
  const bool is_summed = batch_of(shape).numel() != batch_of(step.grad().shape()).numel();
  give_summed(step, input, batched(a, b, is_summed && a.dtype() == f16 ? f32 : a.dtype()), shape);
}

/// gemm would spend a tile on each of a batch of dot products. A sum of products is faster, if neither pass has to
/// store widened or broadcast operands.
bool fuses_as_dot_products(const Tensor& a, const Tensor& b) {
  if (a.size(-2) != 1 || b.size(-1) != 1 || batch_of(a.shape()) != batch_of(b.shape()) || modes().deterministic)
    return false;
  return fuses_reductions(a) || (size_of(a.dtype()) > 2 && pays_to_fuse(a));
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  const OpScope scope("matmul");
  check_floating("the first operand", a);
  check_factors("the first operand", a, "the second", b);
  if (a.rank() == 0 || b.rank() == 0) fail<ShapeError>("{} and {} must both have an axis", a.shape(), b.shape());
  const std::int64_t depth = b.size(b.rank() == 1 ? 0 : -2);
  if (a.size(-1) != depth) fail<ShapeError>("{} ends in {}, but {} needs {}", a.shape(), a.size(-1), b.shape(), depth);
  for (int axis = -std::min(a.rank(), b.rank()); axis < -2; ++axis)
    if (a.size(axis) != b.size(axis) && a.size(axis) != 1 && b.size(axis) != 1)
      fail<ShapeError>("the batch axes of {} and {} do not broadcast: {} against {}", a.shape(), b.shape(),
                       a.size(axis), b.size(axis));

  if (b.rank() == 1) return matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (b.rank() == 2) return dense("matmul", a, b, false, {});
  if (a.rank() == 1) return matmul(a.unsqueeze(0), b).squeeze(-2);
  if (autocasting()) return autocast(Cast::narrow, matmul, a, b);
  if (fuses_as_dot_products(a, b)) {
    return in_few_passes(
        a, [&] { return sum(widened(a) * widened(b).transpose(-1, -2), -1, {.keepdim = true}).to(a.dtype()); });
  }
  Tensor y = batched(a, b, a.dtype());
  record(
      "matmul", {a, b}, {y}, {needs_grad(b) ? a : Tensor{}, needs_grad(a) ? b : Tensor{}},
      [left = a.shape(), right = b.shape()](Backward& step) {
        if (step.needs(0)) give_batched(step, 0, left, step.grad(), step.saved(1).transpose(-1, -2));
        if (step.needs(1)) give_batched(step, 1, right, step.saved(0).transpose(-1, -2), step.grad());
      },
      kAnyOrder);
  return y;
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const OpScope scope("linear");
  check_floating("input", x);
  check_factors("input", x, "weight", weight);
  if (weight.rank() != 2) fail<ShapeError>("weight {} must be [out, in]", weight.shape());
  if (x.rank() == 0)
    fail<ShapeError>("input [] has no axis, weight {} needs one of {}", weight.shape(), weight.size(1));
  if (x.size(-1) != weight.size(1))
    fail<ShapeError>("input {} ends in {}, weight {} needs {}", x.shape(), x.size(-1), weight.shape(), weight.size(1));
  if (bias.defined()) {
    check_factors("input", x, "bias", bias);
    if (bias.shape() != Shape{weight.size(0)})
      fail<ShapeError>("bias is {}, weight {} needs [{}]", bias.shape(), weight.shape(), weight.size(0));
  }
  return dense("linear", x, weight, true, bias);
}

}  // namespace retape
