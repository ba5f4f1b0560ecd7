#include <cmath>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/norm.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/row_support.hpp>

namespace retape {
namespace {

using detail::InputGradient;
using detail::kAnyOrder;
using detail::Rows;
using detail::view;

/// What tells the four ops apart.
struct Norm {
  Norm(std::string_view op, const RMSNormOptions& options)
      : name(op), eps(options.eps), weight_offset(options.weight_offset) {}
  Norm(std::string_view op, const LayerNormOptions& options) : name(op), centered(true), eps(options.eps) {}

  std::string_view name;
  bool centered = false;
  double eps;
  double weight_offset = 0;
};

void check(const Norm& norm, const Tensor& x, const Tensor& residual, const Tensor& weight, const Tensor& bias) {
  detail::check_rows("input", x);
  if (x.shape()[-1] == 0) detail::fail<ShapeError>("input {} has no columns to normalise over", x.shape());
  if (residual.defined()) {
    detail::check_alike("input", x, "residual", residual);
    detail::check_same_shape("input", x, "residual", residual);
  }
  detail::check_column_vector("weight", weight, x);
  detail::check_column_vector("bias", bias, x);
  if (!std::isfinite(norm.eps) || norm.eps < 0)
    detail::fail<ValueError>("eps must be finite and not negative, but is {}", norm.eps);
  if (!std::isfinite(norm.weight_offset))
    detail::fail<ValueError>("weight_offset must be finite, but is {}", norm.weight_offset);
}

const Tensor& required(const Tensor& residual, std::string_view op) {
  const detail::OpScope scope(op);
  if (!residual.defined()) detail::fail<ValueError>("the residual is undefined");
  return residual;
}

enum Input : std::uint8_t { kX, kResidual, kWeight, kBias };

/// Under fusion on a GPU, a norm runs as its formula, so that the arithmetic around it joins its kernel. Wider rows
/// need the hand-written kernels' thread block clusters, and on the CPU the hand-written kernels beat the interpreter.
bool joins_fusion(const Tensor& x) {
  constexpr std::int64_t kWidest = 8192;
  if (!x.device().is_gpu() || x.numel() == 0 || x.size(-1) > kWidest || !detail::fuses_reductions(x)) return false;
  detail::context().kernel = "generated";
  return true;
}

Tensor row_mean(const Tensor& x) { return mean(x, -1, {.keepdim = true}); }

Tensor times_gain(const Tensor& x, const Norm& norm, const Tensor& weight) {
  if (!weight.defined()) return x;
  const Tensor gain = detail::widened(weight);
  return x * (norm.weight_offset == 0 ? gain : gain + norm.weight_offset);
}

/// With the statistics of each row, which backward needs.
struct Normed {
  Tensor y, sum, mean, rstd;
};

Normed formula(const Norm& norm, const Tensor& x, const Tensor& residual, const Tensor& weight, const Tensor& bias) {
  Normed result{.sum = residual.defined() ? x + residual : x};
  Tensor y = detail::widened(result.sum);
  if (norm.centered) y = y - (result.mean = row_mean(y));
  result.rstd = rsqrt(row_mean(y * y) + norm.eps);
  y = y * result.rstd;
  y = times_gain(y, norm, weight);
  if (bias.defined()) y = y + detail::widened(bias);
  result.y = y.to(x.dtype());
  return result;
}

void backward_formula(Backward& step, const Norm& norm, bool adds) {
  const Tensor &x = step.saved(0), &rstd = step.saved(3), dy = detail::widened(step.grad());
  const Tensor normed = (norm.centered ? detail::widened(x) - step.saved(2) : detail::widened(x)) * rstd;
  if (step.needs(kWeight)) detail::give_summed(step, kWeight, dy * normed, {x.size(-1)});
  detail::give_summed(step, kBias, dy, {x.size(-1)});
  if (!step.needs(kX) && !step.needs(kResidual)) return;
  const Tensor scaled = times_gain(dy, norm, step.saved(1));
  Tensor dx = scaled - normed * row_mean(scaled * normed);
  dx = (norm.centered ? dx - row_mean(scaled) : dx) * rstd;
  if (adds && step.has_grad(1)) dx = dx + detail::widened(step.grad(1));
  dx = dx.to(x.dtype());
  step.give(kResidual, dx);
  step.give(kX, std::move(dx));
}

void norm_backward(Backward& step, const Norm& norm, bool adds, DType bias_dtype) {
  const Tensor &x = step.saved(0), &weight = step.saved(1);
  if (joins_fusion(x)) return backward_formula(step, norm, adds);
  const Shape columns{x.shape()[-1]};
  InputGradient dweight(step, kWeight, columns, weight.defined() ? weight.options() : x.options());
  InputGradient dbias(step, kBias, columns, {bias_dtype, x.device()});

  // The kernel adds the residual path's gradient in the same pass: that of the `sum` output, or else x's sum so far.
  Tensor dx = adds ? Tensor{} : step.accumulator(kX);
  const bool accumulates = dx.defined();
  const Rows addend(adds && step.has_grad(1) ? step.grad(1) : dx);
  if (!accumulates && (step.needs(kX) || step.needs(kResidual))) dx = empty(x.shape(), x.options());

  if (x.numel() > 0) {
    detail::row_kernels(x).norm_backward(
        {.x = Rows(x),
         .weight = view(weight),
         .mean = detail::view_as(step.saved(2), {x.numel() / columns[0]}),
         .rstd = detail::view_as(step.saved(3), {x.numel() / columns[0]}),
         .centered = norm.centered,
         .weight_offset = norm.weight_offset},
        {.dy = Rows(step.grad()), .dx = Rows(dx), .addend = addend, .dweight = dweight.sink(), .dbias = dbias.sink()});
  } else {
    dweight.set_zero();
    dbias.set_zero();
  }
  dweight.deliver();
  dbias.deliver();
  step.give(kResidual, dx);
  if (!accumulates) step.give(kX, std::move(dx));
}

AddNormResult twin(const Norm& norm, const Tensor& x, const Tensor& residual, const Tensor& weight,
                   const Tensor& bias) {
  if (detail::autocasting()) return detail::autocast(detail::Cast::wide, twin, norm, x, residual, weight, bias);
  const detail::OpScope scope(norm.name);
  check(norm, x, residual, weight, bias);
  const Normed result = formula(norm, x, residual, weight, bias);
  return {result.y, result.sum};
}

/// Only x + residual was saved. It stands in for x, beside a residual of zeros, which has the same derivatives.
void differentiate_twin(Backward& step, const Norm& norm, bool adds) {
  step.differentiate({step.saved(0), {}, step.saved(1), {}}, [&](const std::vector<Tensor>& in) {
    const auto [normed, sum] = twin(norm, in[kX], in[kResidual], in[kWeight], in[kBias]);
    return adds ? std::vector{normed, sum} : std::vector{normed};
  });
}

Normed run_kernel(const Norm& norm, const Tensor& x, const Tensor& residual, const Tensor& weight, const Tensor& bias,
                  bool keeps_statistics) {
  Normed out{empty(x.shape(), x.options()), residual.defined() ? empty(x.shape(), x.options()) : Tensor{}};
  Shape rows = x.shape();
  rows[-1] = 1;
  if (keeps_statistics) out.rstd = empty(rows, detail::accumulator_options(x));
  if (keeps_statistics && norm.centered) out.mean = empty(rows, out.rstd.options());
  if (x.numel() == 0) return out;
  const Tensor dense_bias = detail::raw_contiguous(bias);
  detail::row_kernels(x).norm(Rows(out.y),
                              {.x = Rows(x),
                               .weight = view(weight),
                               .bias = view(dense_bias),
                               .mean = detail::view_as(out.mean, {rows.numel()}),
                               .rstd = detail::view_as(out.rstd, {rows.numel()}),
                               .centered = norm.centered,
                               .eps = norm.eps,
                               .weight_offset = norm.weight_offset},
                              Rows(residual), Rows(out.sum));
  return out;
}

AddNormResult fused(const Norm& norm, const Tensor& x, const Tensor& residual, const Tensor& weight,
                    const Tensor& bias) {
  if (detail::autocasting()) return detail::autocast(detail::Cast::wide, fused, norm, x, residual, weight, bias);
  if (detail::modes().naive) return twin(norm, x, residual, weight, bias);
  const detail::OpScope scope(norm.name);
  check(norm, x, residual, weight, bias);

  const bool adds = residual.defined();
  const bool is_recorded = needs_grad(x) || needs_grad(residual) || needs_grad(weight) || needs_grad(bias);
  const Tensor dense_weight = detail::raw_contiguous(weight);
  const auto [y, total, mean, rstd] = [&] {
    const NoGrad no_grad;
    if (!joins_fusion(x)) return run_kernel(norm, x, residual, dense_weight, bias, is_recorded);
    Normed result = formula(norm, x, residual, dense_weight, bias);
    // The kernel's results are contiguous, whatever order the input has.
    result.y = detail::raw_contiguous(result.y);
    result.sum = adds ? detail::raw_contiguous(result.sum) : Tensor{};
    return result;
  }();

  const DType bias_dtype = bias.defined() ? bias.dtype() : x.dtype();
  record(
      norm.name, {x, residual, weight, bias}, adds ? std::vector{y, total} : std::vector{y},
      {adds ? total : x, dense_weight, mean, rstd},
      [norm, adds, bias_dtype](Backward& step) {
        if (step.creates_graph()) differentiate_twin(step, norm, adds);
        else norm_backward(step, norm, adds, bias_dtype);
      },
      kAnyOrder);
  return {y, total};
}

}  // namespace

Tensor rms_norm(const Tensor& x, const Tensor& weight, const RMSNormOptions& options) {
  return fused({"rms_norm", options}, x, {}, weight, {}).normed;
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, const LayerNormOptions& options) {
  return fused({"layer_norm", options}, x, {}, weight, bias).normed;
}

AddNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                           const RMSNormOptions& options) {
  return fused({"add_rms_norm", options}, x, required(residual, "add_rms_norm"), weight, {});
}

AddNormResult add_layer_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, const Tensor& bias,
                             const LayerNormOptions& options) {
  return fused({"add_layer_norm", options}, x, required(residual, "add_layer_norm"), weight, bias);
}

Tensor naive::rms_norm(const Tensor& x, const Tensor& weight, const RMSNormOptions& options) {
  return twin({"rms_norm", options}, x, {}, weight, {}).normed;
}

Tensor naive::layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, const LayerNormOptions& options) {
  return twin({"layer_norm", options}, x, {}, weight, bias).normed;
}

AddNormResult naive::add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                                  const RMSNormOptions& options) {
  return twin({"add_rms_norm", options}, x, required(residual, "add_rms_norm"), weight, {});
}

AddNormResult naive::add_layer_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, const Tensor& bias,
                                    const LayerNormOptions& options) {
  return twin({"add_layer_norm", options}, x, required(residual, "add_layer_norm"), weight, bias);
}

}  // namespace retape
