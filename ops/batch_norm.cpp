#include <cmath>
#include <retape/core/kernels/images.hpp>
#include <retape/ops/images.hpp>
#include <retape/ops/support.hpp>

namespace retape {
namespace {

using detail::fail;
using detail::view;

/// Checks a tensor with one value for each channel, and gives it as the kernel takes it.
Tensor per_channel(std::string_view name, const Tensor& values, const Tensor& x) {
  if (!values.defined()) return {};
  detail::check_same_device("input", x, name, values);
  if (values.dtype() != f32 && values.dtype() != x.dtype()) {
    fail<DTypeError>("{} is {}, and must be f32 or the input's dtype, {}", name, values.dtype(), x.dtype());
  }
  if (values.shape() != Shape{x.size(1)}) {
    fail<ShapeError>("{} is {}, input {} needs [{}]", name, values.shape(), x.shape(), x.size(1));
  }
  const DType wide = detail::accumulator_dtype(x.dtype());
  return values.dtype() == wide ? detail::raw_contiguous(values) : detail::raw_clone(values, {wide, x.device()});
}

void check_call(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                const BatchNormOptions& options) {
  detail::check_floating("input", x);
  if (x.rank() < 2) fail<ShapeError>("input {} must be [batch, channels, ...]", x.shape());
  if (!std::isfinite(options.eps) || options.eps < 0)
    fail<ValueError>("eps is {}, not finite or negative", options.eps);
  if (!(options.momentum >= 0 && options.momentum <= 1))
    fail<ValueError>("momentum is {}, not in [0, 1]", options.momentum);
  if (running_mean.defined() != running_var.defined() || (!options.training && !running_mean.defined())) {
    fail<ValueError>("give both running_mean and running_var, or in training neither");
  }
  if (needs_grad(running_mean) || needs_grad(running_var)) {
    fail<AutogradError>("running_mean and running_var take no gradient, but one of them requires it");
  }
  if (options.training && x.numel() > 0 && x.numel() == x.size(1)) {
    fail<ShapeError>("input {} has one value for each channel, and training needs more", x.shape());
  }
}

detail::View channel_view(const Tensor& x) {
  return x.defined() ? detail::view_as(x, {x.size(0), x.size(1), x.shape().product(2, x.rank())}) : detail::View{};
}

void batch_norm_backward(Backward& step, bool training, DType weight_dtype, DType bias_dtype) {
  const Tensor& x = step.saved(0);
  const Tensor dy = detail::raw_contiguous(step.grad());
  Tensor dx = step.needs(0) ? empty(x.shape(), x.options()) : Tensor{};
  const TensorOptions wide = detail::accumulator_options(x);
  const auto channel_sums = [&] {
    return x.numel() > 0 ? empty({x.size(1)}, wide) : detail::raw_full({x.size(1)}, 0, wide);
  };
  const Tensor dweight = channel_sums(), dbias = channel_sums();
  if (x.numel() > 0) {
    detail::backend(x).images().batch_norm({.x = channel_view(x),
                                            .dy = channel_view(dy),
                                            .out = channel_view(dx),
                                            .weight = view(step.saved(1)),
                                            .dweight = view(dweight),
                                            .dbias = view(dbias),
                                            .statistics = view(step.saved(2)).as<double>(),
                                            .training = training});
  }
  if (step.needs(0)) step.give(0, std::move(dx));
  if (step.needs(1)) step.give(1, dweight.to(weight_dtype));
  if (step.needs(2)) step.give(2, dbias.to(bias_dtype));
}

}  // namespace

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                  const Tensor& bias, const BatchNormOptions& options) {
  const detail::OpScope scope("batch_norm");
  check_call(x, running_mean, running_var, options);
  const Tensor mean = per_channel("running_mean", running_mean, x), var = per_channel("running_var", running_var, x);
  const Tensor wide_weight = per_channel("weight", weight, x), wide_bias = per_channel("bias", bias, x);
  const Tensor dense_x = detail::raw_contiguous(x), statistics = empty({x.size(1), 2}, {f64, x.device()});
  Tensor out = empty(x.shape(), x.options());
  const bool updates = options.training && mean.defined();
  if (updates) {
    detail::mark_written(running_mean);
    detail::mark_written(running_var);
  }
  if (x.numel() > 0) {
    detail::backend(x).images().batch_norm({.x = channel_view(dense_x),
                                            .out = channel_view(out),
                                            .weight = view(wide_weight),
                                            .bias = view(wide_bias),
                                            .running_mean = view(mean),
                                            .running_var = view(var),
                                            .statistics = view(statistics).as<double>(),
                                            .training = options.training,
                                            .momentum = options.momentum,
                                            .eps = options.eps});
  }
  if (updates) {
    for (const auto& [running, updated] : {std::pair{running_mean, mean}, std::pair{running_var, var}})
      if (!updated.is(running)) detail::raw_copy(running, updated);
  }
  const auto dtype_of_or_f32 = [](const Tensor& values) { return values.defined() ? values.dtype() : f32; };
  record("batch_norm", {x, weight, bias}, {out}, {dense_x, wide_weight, statistics},
         [training = options.training, weight_dtype = dtype_of_or_f32(weight), bias_dtype = dtype_of_or_f32(bias)](
             Backward& step) { batch_norm_backward(step, training, weight_dtype, bias_dtype); });
  return out;
}

}  // namespace retape
