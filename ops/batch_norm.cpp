#include <cmath>
#include <retape/core/interfaces/images.hpp>
#include <retape/core/memory_order.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/support.hpp>
#include <retape/ops/windows.hpp>

namespace retape {
namespace {

using namespace detail;

void check_per_channel(std::string_view name, const Tensor& values, const Tensor& x) {
  if (!values.defined()) return;
  check_same_device("input", x, name, values);
  if (autocasting() ? !is_floating(values.dtype()) : values.dtype() != f32 && values.dtype() != x.dtype()) {
    fail<DTypeError>("{} is {}, and must be f32 or the input's dtype, {}", name, values.dtype(), x.dtype());
  }
  if (values.shape() != Shape{x.size(1)}) {
    fail<ShapeError>("{} is {}, input {} needs [{}]", name, values.shape(), x.shape(), x.size(1));
  }
}

/// A running statistic as the kernel updates it.
Tensor in_accumulator_dtype(const Tensor& values, const Tensor& x) {
  const TensorOptions wide = accumulator_options(x);
  return !values.defined() || values.dtype() == wide.dtype ? raw_contiguous(values) : raw_clone(values, wide);
}

void check_call(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                const BatchNormOptions& options) {
  check_floating("input", x);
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

/// The memory order in which one call works.
struct Order {
  bool channels_last;

  Tensor dense(const Tensor& x) const { return channels_last ? raw_channels_last(x) : raw_contiguous(x); }
  Tensor empty_like(const Tensor& x) const {
    return channels_last ? empty_channels_last(x.shape(), x.options()) : empty(x.shape(), x.options());
  }
  View channels(const Tensor& x) const {
    if (!x.defined()) return {};
    const std::int64_t positions = x.shape().product(2, x.rank());
    const Shape shape =
        channels_last ? Shape{x.size(0) * positions, x.size(1), 1} : Shape{x.size(0), x.size(1), positions};
    return {view(x).data, x.dtype(), shape, contiguous_strides(shape)};
  }
};

/// Applies each channel's map with elementwise ops, which fusion joins with the activation and the residual after them.
Tensor mapped(const Tensor& x, const Tensor& maps) {
  const auto member = [&](int index) {
    return over_channels(alias(maps, {x.size(1)}, {1}, index * x.size(1)), x.shape());
  };
  const bool narrow = x.dtype() != maps.dtype();
  Tensor y = raw_binary(BinaryOp::sub, {narrow ? raw_convert(x, maps.dtype()) : x}, {member(0)});
  y = raw_binary(BinaryOp::add, {raw_binary(BinaryOp::mul, {y}, {member(1)})}, {member(2)});
  return narrow ? raw_convert(y, x.dtype()) : y;
}

/// Batch norm from ops that can be differentiated twice. Outside training it uses the mean and rstd in `statistics`.
Tensor composed(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& statistics,
                const BatchNormOptions& options) {
  const Tensor rows = widened(x).transpose(0, 1).flatten(1);
  const auto column = [&](const Tensor& values) { return values.to(rows.dtype()).unsqueeze(1); };
  Tensor y = rows - (options.training ? mean(rows, 1, {.keepdim = true}) : column(statistics.select(1, 0)));
  y = y * (options.training ? rsqrt(mean(y * y, 1, {.keepdim = true}) + options.eps) : column(statistics.select(1, 1)));
  if (weight.defined()) y = y * column(weight);
  if (bias.defined()) y = y + column(bias);
  return y.to(x.dtype()).reshape(x.transpose(0, 1).shape()).transpose(0, 1);
}

void batch_norm_backward(Backward& step, Order order, const BatchNormOptions& options) {
  const Tensor& x = step.saved(0);
  if (step.creates_graph()) {
    return step.differentiate({x, step.saved(1), {}, step.saved(2)}, [&](const std::vector<Tensor>& in) {
      return std::vector{composed(in[0], in[1], in[2], in[3], options)};
    });
  }
  const Tensor dy = order.dense(step.grad());
  Tensor dx = step.needs(0) ? order.empty_like(x) : Tensor{};
  const auto parameter_gradient = [&](std::size_t input) {
    return InputGradient(step, input, {x.size(1)},
                         step.needs(input) ? RecordedInput(step, input).options() : x.options(),
                         Accumulation::any_width);
  };
  InputGradient dweight = parameter_gradient(1), dbias = parameter_gradient(2);
  if (x.numel() > 0) {
    backend(x).images().batch_norm({.x = order.channels(x),
                                    .dy = order.channels(dy),
                                    .out = order.channels(dx),
                                    .weight = view(step.saved(1)),
                                    .dweight = dweight.sink(),
                                    .dbias = dbias.sink(),
                                    .statistics = view(step.saved(2)).as<double>(),
                                    .training = options.training});
  } else {
    dweight.set_zero();
    dbias.set_zero();
  }
  if (step.needs(0)) step.give(0, std::move(dx));
  dweight.deliver();
  dbias.deliver();
}

}  // namespace

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                  const Tensor& bias, const BatchNormOptions& options) {
  const OpScope scope("batch_norm");
  check_call(x, running_mean, running_var, options);
  check_per_channel("running_mean", running_mean, x);
  check_per_channel("running_var", running_var, x);
  check_per_channel("weight", weight, x);
  check_per_channel("bias", bias, x);
  const auto for_kernel = [&](const Tensor& values) {
    return options.training ? in_accumulator_dtype(values, x) : raw_contiguous(values);
  };
  const Tensor mean = for_kernel(running_mean), var = for_kernel(running_var);
  const Tensor dense_weight = raw_contiguous(weight), dense_bias = raw_contiguous(bias);
  const Order order{is_channels_last(x)};
  const bool is_recorded = needs_grad(x) || needs_grad(weight) || needs_grad(bias);
  const Tensor dense_x = order.dense(x), statistics = is_recorded ? empty({x.size(1), 2}, {f64, x.device()}) : Tensor{};
  // The kernel's multiply-add rounds once and mapped() rounds twice, so Deterministic keeps to the kernel. So do
  // channels of a few values, whose maps would be nearly as large as x.
  constexpr std::int64_t kFewValues = 16;
  const bool fused = fuses_reductions(x) && x.numel() > kFewValues * x.size(1);
  const Tensor maps = fused ? empty({4, x.size(1)}, accumulator_options(x)) : Tensor{};
  Tensor out = fused ? Tensor{} : order.empty_like(x);
  const bool updates = options.training && mean.defined();
  if (updates) {
    mark_written(running_mean);
    mark_written(running_var);
  }
  if (x.numel() > 0) {
    backend(x).images().batch_norm({.x = order.channels(dense_x),
                                    .out = order.channels(out),
                                    .weight = view(dense_weight),
                                    .bias = view(dense_bias),
                                    .running_mean = view(mean),
                                    .running_var = view(var),
                                    .maps = view(maps),
                                    .statistics = view(statistics).as<double>(),
                                    .training = options.training,
                                    .momentum = options.momentum,
                                    .eps = options.eps});
  }
  if (fused) out = mapped(dense_x, maps);
  if (updates) {
    for (const auto& [running, updated] : {std::pair{running_mean, mean}, std::pair{running_var, var}})
      if (!updated.is(running)) raw_copy(running, updated);
  }
  record(
      "batch_norm", {x, weight, bias}, {out}, {dense_x, dense_weight, statistics},
      [order, options](Backward& step) { batch_norm_backward(step, order, options); }, kAnyOrder);
  return out;
}

}  // namespace retape
