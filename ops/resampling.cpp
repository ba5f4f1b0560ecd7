// Nearest neighbours are gathered, by indices that are computed on the tensor's device so that a step can be captured.
// Linear interpolation and adaptive pooling go to the pooling kernels.

#include <cmath>
#include <retape/core/memory_order.hpp>
#include <retape/ops/composing.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/resampling.hpp>
#include <retape/ops/shaping.hpp>
#include <retape/ops/windows.hpp>

namespace retape {
namespace {

using namespace detail;

void check_sizes(const Tensor& x, const Shape& sizes) {
  if (x.rank() != sizes.rank() + 2)
    fail<ShapeError>("input {} must be [batch, channels, {}]", x.shape(),
                     sizes.rank() == 1 ? "length" : "height, width");
  for (int i = 0; i < sizes.rank(); ++i)
    if (sizes[i] < 1 || x.size(i + 2) < 1) fail<ShapeError>("input {} cannot be resized to {}", x.shape(), sizes);
}

/// The rows and columns of x as adaptive pooling resizes them. A signal is an image of height 1.
std::array<Resizing, 2> axes_of(const Tensor& x, const Shape& sizes) {
  check_floating("input", x);
  check_sizes(x, sizes);
  const auto fits = [](std::int64_t height, std::int64_t width) { return width < INT32_MAX / height; };
  const std::int64_t height = x.rank() == 4 ? x.size(2) : 1, new_height = x.rank() == 4 ? sizes[0] : 1;
  if (!fits(height, x.size(-1)) || !fits(new_height, sizes[-1]))
    fail<ShapeError>("input {} cannot be resized to {}: a plane must have fewer than 2^31 pixels", x.shape(), sizes);
  return {Resizing{static_cast<int>(height), static_cast<int>(new_height)},
          Resizing{static_cast<int>(x.size(-1)), static_cast<int>(sizes[-1])}};
}

/// Which pixel of an axis each output takes. `scale` is the distance between neighbouring outputs, in input pixels.
struct Nearest {
  std::int64_t length, size;
  double scale;

  /// PyTorch doubles each pixel whenever the size doubles, even if the scale factor was a little above 2.
  bool repeats() const {
    const std::int64_t copies = size / length;
    return size % length == 0 && (copies <= 2 || scale == 1 / static_cast<double>(copies));
  }
  Tensor places(Device device) const {
    if (repeats()) return floor_divide(arange(size, {.device = device}), size / length);
    // PyTorch multiplies in f32, and its rounding decides which pixel is taken at a boundary.
    return minimum((arange(size, {.dtype = f32, .device = device}) * static_cast<float>(scale)).to(i64), length - 1);
  }
};

Tensor nearest(const Tensor& x, int axis, const Nearest& line) {
  if (line.size == line.length) return x;
  return line.repeats() ? repeat_interleave(x, line.size / line.length, axis)
                        : gather(x, axis, spread_along(line.places(x.device()), axis, x.shape()));
}

/// Two neighbouring axes in one pass over memory, which suits a GPU.
Tensor nearest(const Tensor& x, int first, const Nearest& rows, const Nearest& columns) {
  if (!rows.repeats() || !columns.repeats())
    return remapped(x, first, {rows.places(x.device()), columns.places(x.device())});
  Shape copies = x.shape();
  copies.insert(first + 2, columns.size / columns.length);
  copies.insert(first + 1, rows.size / rows.length);
  return x.unsqueeze(first + 2)
      .unsqueeze(first + 1)
      .expand(copies)
      .clone()
      .flatten(first + 2, first + 3)
      .flatten(first, first + 1);
}

/// The distance between neighbouring outputs, in input pixels.
double spacing(std::int64_t length, std::int64_t size, const InterpolateOptions& options) {
  return options.scale_factor != 0 ? 1 / options.scale_factor : static_cast<double>(length) / static_cast<double>(size);
}

/// Channels that are innermost in memory are moved to the last axis meanwhile, and so stay innermost.
Tensor interpolate_nearest(const Tensor& x, const Shape& sizes, const InterpolateOptions& options) {
  check_sizes(x, sizes);
  const auto line = [&](int i) { return Nearest{x.size(i + 2), sizes[i], spacing(x.size(i + 2), sizes[i], options)}; };
  const bool channels_last = x.rank() == 4 && x.strides()[1] == 1 && !x.is_contiguous();
  const int first = channels_last ? 1 : 2;
  Tensor y = channels_last ? x.permute({0, 2, 3, 1}) : x;
  if (x.rank() == 4 && x.device().is_gpu() && x.size(3) != sizes[1]) {
    y = nearest(y, first, line(0), line(1));
  } else {
    for (int i = sizes.rank() - 1; i >= 0; --i) y = nearest(y, first + i, line(i));
  }
  if (y.state().storage == x.state().storage) y = y.clone();
  return channels_last ? y.permute({0, 3, 1, 2}) : y;
}

Tensor interpolate_linear(const Tensor& x, const Shape& sizes, const InterpolateOptions& options) {
  std::array<Resizing, 2> axes = axes_of(x, sizes);
  for (Resizing& axis : axes) {
    axis.interpolates = axis.inputs != axis.outputs;  // otherwise windows of one pixel copy the axis
    axis.scale = options.align_corners ? (axis.outputs > 1 ? (axis.inputs - 1.0) / (axis.outputs - 1) : 0)
                                       : spacing(axis.inputs, axis.outputs, options);
    axis.shift = options.align_corners ? 0 : axis.scale / 2 - 0.5;
  }
  return pool_to_size("interpolate", x, axes[0], axes[1], true);
}

/// Pooling a whole plane is a reduction, whose kernels spread a large plane over the device. The CPU's reductions are
/// slower than its pooling only if the channels are innermost.
bool is_reduction(const Tensor& x, const Shape& sizes) {
  return sizes.numel() == 1 && x.numel() > 0 && (x.device().is_gpu() || !is_channels_last(x));
}

Tensor adaptive_avg_pool(std::string_view name, const Tensor& x, const Shape& sizes) {
  const OpScope scope(name);
  const auto [rows, columns] = axes_of(x, sizes);
  if (is_reduction(x, sizes)) return mean(x, x.rank() == 4 ? Shape{2, 3} : Shape{2}, {.keepdim = true});
  return pool_to_size(name, x, rows, columns, true);
}

Tensor adaptive_max_pool(std::string_view name, const Tensor& x, const Shape& sizes) {
  const OpScope scope(name);
  const auto [rows, columns] = axes_of(x, sizes);
  if (!is_reduction(x, sizes) || is_channels_last(x)) return pool_to_size(name, x, rows, columns, false);
  const Tensor planes = x.flatten(2), maxima = gather(planes, 2, argmax(planes, 2, {.keepdim = true}));
  return x.rank() == 4 ? maxima.unsqueeze(3) : maxima;
}

void check_shuffle(const Tensor& x, std::int64_t factor) {
  if (x.rank() < 3) fail<ShapeError>("input {} must be [..., channels, height, width]", x.shape());
  if (factor < 1 || factor > INT32_MAX) fail<ValueError>("the factor must be from 1 to 2^31 - 1, not {}", factor);
}

}  // namespace

Tensor adl_barrier::interpolate(const Tensor& x, const InterpolateOptions& options) {
  const OpScope scope("interpolate");
  if (x.rank() != 3 && x.rank() != 4)
    fail<ShapeError>("input {} must be [batch, channels, length] or [batch, channels, height, width]", x.shape());
  const bool scales = options.scale_factor != 0, blends = options.mode != Interpolation::nearest;
  if (scales == (options.size.height != 0 || options.size.width != 0))
    fail<ValueError>("it needs either a size or a scale_factor");
  if (options.align_corners && !blends) fail<ValueError>("align_corners has no meaning for nearest");
  if (x.rank() == 3 && options.size.height != options.size.width)
    fail<ShapeError>("input {} is a signal, which takes one size, not two", x.shape());
  Shape sizes = x.rank() == 3 ? Shape{options.size.width} : Shape{options.size.height, options.size.width};
  for (int i = 0; scales && i < sizes.rank(); ++i) {
    const double size = std::floor(static_cast<double>(x.size(i + 2)) * options.scale_factor);
    if (!(size >= 1 && size < 0x1p59))
      fail<ValueError>("input {} cannot be scaled by {}", x.shape(), options.scale_factor);
    sizes[i] = static_cast<std::int64_t>(size);
  }
  return blends ? interpolate_linear(x, sizes, options) : interpolate_nearest(x, sizes, options);
}

Tensor adl_barrier::adaptive_avg_pool1d(const Tensor& x, std::int64_t size) {
  return adaptive_avg_pool("adaptive_avg_pool1d", x, {size});
}
Tensor adl_barrier::adaptive_avg_pool2d(const Tensor& x, Size2d size) {
  return adaptive_avg_pool("adaptive_avg_pool2d", x, {size.height, size.width});
}
Tensor adl_barrier::adaptive_max_pool1d(const Tensor& x, std::int64_t size) {
  return adaptive_max_pool("adaptive_max_pool1d", x, {size});
}
Tensor adl_barrier::adaptive_max_pool2d(const Tensor& x, Size2d size) {
  return adaptive_max_pool("adaptive_max_pool2d", x, {size.height, size.width});
}

Tensor adl_barrier::pixel_shuffle(const Tensor& x, std::int64_t factor) {
  const OpScope scope("pixel_shuffle");
  check_shuffle(x, factor);
  if (x.size(-3) % (factor * factor) != 0)
    fail<ShapeError>("the {} channels of {} do not divide by the square of {}", x.size(-3), x.shape(), factor);
  Shape shape = x.shape();
  shape[-3] /= factor * factor;
  const Tensor blocks = x.reshape({shape.product(0, x.rank() - 2), factor, factor, shape[-2], shape[-1]});
  shape[-2] *= factor;
  shape[-1] *= factor;
  return blocks.permute({0, 3, 1, 4, 2}).clone().reshape(shape);
}

Tensor adl_barrier::pixel_unshuffle(const Tensor& x, std::int64_t factor) {
  const OpScope scope("pixel_unshuffle");
  check_shuffle(x, factor);
  if (x.size(-2) % factor != 0 || x.size(-1) % factor != 0)
    fail<ShapeError>("the height and width of {} do not divide by {}", x.shape(), factor);
  Shape shape = x.shape();
  shape[-2] /= factor;
  shape[-1] /= factor;
  const Tensor blocks = x.reshape({shape.product(0, x.rank() - 2), shape[-2], factor, shape[-1], factor});
  shape[-3] *= factor * factor;
  return blocks.permute({0, 2, 4, 1, 3}).clone().reshape(shape);
}

}  // namespace retape
