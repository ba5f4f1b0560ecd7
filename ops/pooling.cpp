#include <retape/ops/elementwise.hpp>
#include <retape/ops/support.hpp>
#include <retape/ops/windows.hpp>

namespace retape {
namespace {

using detail::view;

detail::Windows plan_pooling(const Tensor& x, int axes, Size2d window, const Pool2dOptions& options) {
  detail::check_image(x, axes);
  const detail::Windows windows = detail::plan_windows(x, window, options.stride.value_or(window), options.padding, 1);
  if (windows.inputs() == 0) detail::fail<ShapeError>("input {} has nothing to pool", x.shape());
  for (const detail::Sweep& sweep : {windows.y, windows.x}) {
    if (sweep.padding > sweep.taps / 2) {
      detail::fail<ValueError>("padding is {}, more than half the window of {}", sweep.padding, sweep.taps);
    }
  }
  return windows;
}

Tensor max_pool(std::string_view name, int axes, const Tensor& x, Size2d window, const Pool2dOptions& options) {
  const detail::OpScope scope(name);
  const detail::Windows windows = plan_pooling(x, axes, window, options);
  Tensor out = empty(detail::swept_shape(x, x.size(1), windows), x.options());
  const Tensor winners = needs_grad(x) ? empty(out.shape(), {i32, x.device()}) : Tensor{};
  if (out.numel() > 0)
    detail::backend(x).images().max_pool(view(out), view(winners), view(detail::raw_contiguous(x)), windows);
  record(name, {x}, {out}, {winners}, [windows, shape = x.shape()](Backward& step) {
    const Tensor dy = detail::raw_contiguous(step.grad());
    Tensor dx = empty(shape, dy.options());
    if (dx.numel() > 0)
      detail::backend(dy).images().max_pool_backward(view(dx), view(dy), view(step.saved(0)), windows);
    step.give(0, std::move(dx));
  });
  return out;
}

Tensor avg_pool(std::string_view name, int axes, const Tensor& x, Size2d window, const Pool2dOptions& options) {
  const detail::OpScope scope(name);
  const detail::Windows windows = plan_pooling(x, axes, window, options);
  Tensor out = empty(detail::swept_shape(x, x.size(1), windows), x.options());
  const Shape patch_shape{x.size(0) * x.size(1), windows.taps(), windows.outputs()};
  if (out.numel() > 0) {
    const Tensor patches = empty(patch_shape, x.options());
    detail::backend(x).images().unfold(view(patches), view(detail::raw_contiguous(x)), windows);
    const detail::View means = detail::view_as(out, {patch_shape[0], patch_shape[2]});
    detail::primitives(x).reduce(detail::ReduceOp::mean, means, view(patches), false);
  }
  record(name, {x}, {out}, {}, [windows, patch_shape, shape = x.shape()](Backward& step) {
    const Tensor dy = step.grad().reshape({patch_shape[0], 1, patch_shape[2]});
    const Tensor patches =
        (dy.to(detail::accumulator_dtype(dy.dtype())) / windows.taps()).expand(patch_shape).contiguous();
    Tensor dx = empty(shape, dy.options());
    if (dx.numel() > 0) detail::backend(dy).images().fold(view(dx), view(patches), windows);
    step.give(0, std::move(dx));
  });
  return out;
}

}  // namespace

Tensor max_pool1d(const Tensor& x, std::int64_t window, const Pool1dOptions& options) {
  return max_pool("max_pool1d", 1, x, window, {options.stride, options.padding});
}
Tensor max_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options) {
  return max_pool("max_pool2d", 2, x, window, options);
}
Tensor avg_pool1d(const Tensor& x, std::int64_t window, const Pool1dOptions& options) {
  return avg_pool("avg_pool1d", 1, x, window, {options.stride, options.padding});
}
Tensor avg_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options) {
  return avg_pool("avg_pool2d", 2, x, window, options);
}

}  // namespace retape
