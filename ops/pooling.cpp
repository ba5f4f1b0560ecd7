#include <retape/core/memory_order.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/support.hpp>
#include <retape/ops/windows.hpp>

namespace retape {
namespace {

using namespace detail;

Windows plan_pooling(const Tensor& x, int axes, Size2d window, const Pool2dOptions& options) {
  check_image(x, axes);
  const Windows windows = plan_windows(x, window, options.stride.value_or(window), options.padding, 1);
  if (windows.inputs() == 0) fail<ShapeError>("input {} has nothing to pool", x.shape());
  for (const Sweep& sweep : {windows.y, windows.x}) {
    if (sweep.padding > sweep.taps / 2) {
      fail<ValueError>("padding is {}, more than half the window of {}", sweep.padding, sweep.taps);
    }
  }
  return windows;
}

enum class Summary : std::uint8_t { maximum, average };

struct Pooling {
  std::string_view name;
  Shape input;
  Windows windows;
  bool average, channels_last;
  bool resizes = false;
  Resizing rows{}, columns{};

  Tensor empty_image(const Shape& shape, const TensorOptions& options) const {
    return channels_last ? empty_channels_last(shape, options) : empty(shape, options);
  }
  Tensor in_order(const Tensor& x) const { return channels_last ? raw_channels_last(x) : raw_contiguous(x); }

  PoolArgs args(const Tensor& x, const Tensor& y, const Tensor& winners) const {
    const auto planes = [&](const Tensor& image, std::int64_t positions) {
      const Shape shape =
          channels_last ? Shape{input[0], positions, input[1]} : Shape{input[0] * input[1], positions, 1};
      return image.defined() ? View{view(image).data, image.dtype(), shape, contiguous_strides(shape)} : View{};
    };
    return {planes(x, windows.inputs()),
            planes(y, windows.outputs()),
            planes(winners, windows.outputs()),
            windows,
            average,
            resizes,
            rows,
            columns};
  }
};

Tensor pool(const Pooling& pooling, const Tensor& x);

/// The gradient of pooling, as an op of its own. It is linear in dy.
Tensor unpool(const Pooling& pooling, const Tensor& dy, const Tensor& winners) {
  Tensor dx = pooling.empty_image(pooling.input, dy.options());
  if (dx.numel() > 0) backend(dy).images().pool_backward(pooling.args(dx, pooling.in_order(dy), winners));
  record(
      pooling.name, {dy}, {dx}, {winners},
      [pooling, shape = dy.shape()](Backward& step) {
        if (pooling.average) return step.give(0, pool(pooling, step.grad()));
        step.give(0, gather(step.grad().flatten(2), 2, step.saved(0).flatten(2).to(i64)).reshape(shape));
      },
      kAnyOrder);
  return dx;
}

Tensor pool(const Pooling& pooling, const Tensor& x) {
  Tensor y = pooling.empty_image(swept_shape(x, x.size(1), pooling.windows), x.options());
  const Tensor winners =
      needs_grad(x) && !pooling.average ? new_tensor(y.shape(), y.strides(), {i32, x.device()}) : Tensor{};
  if (y.numel() > 0) backend(x).images().pool(pooling.args(pooling.in_order(x), y, winners));
  record(
      pooling.name, {x}, {y}, {winners},
      [pooling](Backward& step) { step.give(0, unpool(pooling, step.grad(), step.saved(0))); }, kAnyOrder);
  return y;
}

Tensor pool(std::string_view name, Summary summary, int axes, const Tensor& x, Size2d window,
            const Pool2dOptions& options) {
  const OpScope scope(name);
  const Windows windows = plan_pooling(x, axes, window, options);
  return pool({name, x.shape(), windows, summary == Summary::average, is_channels_last(x)}, x);
}

}  // namespace

Tensor detail::pool_to_size(std::string_view name, const Tensor& x, const Resizing& rows, const Resizing& columns,
                            bool average) {
  const auto sizes_of = [](const Resizing& axis) {
    return Sweep{.inputs = axis.inputs, .taps = std::max(axis.inputs / axis.outputs, 1), .outputs = axis.outputs};
  };
  return pool({name, x.shape(), {sizes_of(rows), sizes_of(columns)}, average, is_channels_last(x), true, rows, columns},
              x);
}

Tensor max_pool1d(const Tensor& x, std::int64_t window, const Pool1dOptions& options) {
  return pool("max_pool1d", Summary::maximum, 1, x, window, {options.stride, options.padding});
}
Tensor max_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options) {
  return pool("max_pool2d", Summary::maximum, 2, x, window, options);
}
Tensor avg_pool1d(const Tensor& x, std::int64_t window, const Pool1dOptions& options) {
  return pool("avg_pool1d", Summary::average, 1, x, window, {options.stride, options.padding});
}
Tensor avg_pool2d(const Tensor& x, Size2d window, const Pool2dOptions& options) {
  return pool("avg_pool2d", Summary::average, 2, x, window, options);
}

}  // namespace retape
