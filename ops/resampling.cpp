// Interpolation and adaptive pooling are separable, so they can work on one axis at a time. Their indices are computed
// on the tensor's device, which lets a step that uses them be captured.

#include <cmath>
#include <retape/ops/composing.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/resampling.hpp>
#include <retape/ops/shaping.hpp>

namespace retape {
namespace {

using namespace detail;

/// The slices of x that `index` lists along an axis, as a gather.
Tensor picked(const Tensor& x, int axis, const Tensor& index) {
  return gather(x, axis, spread_along(index, axis, x.shape()));
}

/// A vector that broadcasts along this axis of x.
Tensor along(const Tensor& vector, int axis, const Tensor& x) {
  Shape shape{vector.numel()};
  while (shape.rank() < x.rank() - axis) shape.push_back(1);
  return vector.reshape(shape);
}

/// Replaces each spatial axis, the last first, by resize(tensor, axis, new size). Channels that are innermost in memory
/// are moved to the last axis meanwhile, and so stay innermost.
template <class Resize>
Tensor resized(const Tensor& x, const Shape& sizes, DType working_dtype, const Resize& resize) {
  if (x.rank() != sizes.rank() + 2)
    fail<ShapeError>("input {} must be [batch, channels, {}]", x.shape(),
                     sizes.rank() == 1 ? "length" : "height, width");
  for (int i = 0; i < sizes.rank(); ++i)
    if (sizes[i] < 1 || x.size(i + 2) < 1) fail<ShapeError>("input {} cannot be resized to {}", x.shape(), sizes);
  const bool channels_last = x.rank() == 4 && x.strides()[1] == 1 && !x.is_contiguous();
  Tensor y = (channels_last ? x.permute({0, 2, 3, 1}) : x).to(working_dtype);
  for (int i = sizes.rank() - 1; i >= 0; --i) y = resize(y, i + (channels_last ? 1 : 2), sizes[i]);
  y = y.state().storage == x.state().storage ? y.clone() : y.to(x.dtype());
  return channels_last ? y.permute({0, 3, 1, 2}) : y;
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
                        : picked(x, axis, line.places(x.device()));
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

Tensor linear_blend(const Tensor& x, int axis, std::int64_t size, double scale, bool align_corners) {
  const std::int64_t last = x.size(axis) - 1;
  if (size == last + 1) return x;
  const Tensor steps = arange(size, {.dtype = x.dtype(), .device = x.device()});
  const Tensor places = align_corners
                            ? steps * (size > 1 ? static_cast<double>(last) / static_cast<double>(size - 1) : 0)
                            : relu((steps + 0.5) * scale - 0.5);
  const Tensor below = minimum(places.to(i64), last), share = along(minimum(places - below.to(x.dtype()), 1), axis, x);
  const Tensor low = picked(x, axis, below), high = picked(x, axis, minimum(below + 1, last));
  return low * (1 - share) + high * share;
}

/// The windows of adaptive pooling along one axis.
struct AdaptiveWindows {
  Tensor elements;  // x with the axis replaced by [windows, longest window]; shorter windows repeat their last element
  Tensor inside;    // [windows, longest window]: false for those repeats. Undefined if the windows divide the axis.

  AdaptiveWindows(const Tensor& x, int axis, std::int64_t count) {
    const std::int64_t length = x.size(axis);
    if (length % count == 0) {
      elements = x.unflatten(axis, {count, length / count});
      return;
    }
    const std::int64_t longest = length / count + 2;
    const Tensor scaled = arange(count, {.device = x.device()}).unsqueeze(1) * length;
    const Tensor places = floor_divide(scaled, count) + arange(longest, {.device = x.device()});
    const Tensor last = floor_divide(scaled + (length - 1), count);
    elements = picked(x, axis, minimum(places, last)).unflatten(axis, {count, longest});
    inside = places <= last;
  }
};

Tensor window_means(const Tensor& x, int axis, std::int64_t count) {
  const AdaptiveWindows windows(x, axis, count);
  if (!windows.inside.defined()) return mean(windows.elements, axis + 1);
  const Tensor inside = along(windows.inside, axis, x).unflatten(0, windows.inside.shape());
  return sum(where(inside, windows.elements, 0), axis + 1) / sum(inside, 1).to(x.dtype());
}

Tensor window_maxima(const Tensor& x, int axis, std::int64_t count) {
  const Tensor elements = AdaptiveWindows(x, axis, count).elements;
  return gather(elements, axis + 1, argmax(elements, axis + 1, {.keepdim = true})).squeeze(axis + 1);
}

Tensor adaptive_avg_pool(std::string_view name, const Tensor& x, const Shape& sizes) {
  const OpScope scope(name);
  check_floating("input", x);
  if (x.rank() == 4 && x.numel() > 0 && sizes == Shape{1, 1} && x.is_contiguous())
    return mean(x, {2, 3}, {.keepdim = true});
  return resized(x, sizes, accumulator_dtype(x.dtype()), window_means);
}

Tensor adaptive_max_pool(std::string_view name, const Tensor& x, const Shape& sizes) {
  const OpScope scope(name);
  return resized(x, sizes, x.dtype(), window_maxima);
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
  if (blends) check_floating("input", x);
  if (x.rank() == 3 && options.size.height != options.size.width)
    fail<ShapeError>("input {} is a signal, which takes one size, not two", x.shape());
  Shape sizes = x.rank() == 3 ? Shape{options.size.width} : Shape{options.size.height, options.size.width};
  for (int i = 0; scales && i < sizes.rank(); ++i) {
    const double size = std::floor(static_cast<double>(x.size(i + 2)) * options.scale_factor);
    if (!(size >= 1 && size < 0x1p59))
      fail<ValueError>("input {} cannot be scaled by {}", x.shape(), options.scale_factor);
    sizes[i] = static_cast<std::int64_t>(size);
  }
  const auto line = [&](std::int64_t length, std::int64_t size) {
    return Nearest{length, size,
                   scales ? 1 / options.scale_factor : static_cast<double>(length) / static_cast<double>(size)};
  };
  const auto resize = [&](const Tensor& y, int axis, std::int64_t size) {
    const Nearest along_axis = line(y.size(axis), size);
    if (blends) return linear_blend(y, axis, size, along_axis.scale, options.align_corners);
    // resized() asks for the width first. On a GPU that call resizes both axes, so the call for the height is a no-op.
    if (x.rank() == 4 && x.device().is_gpu() && x.size(3) != sizes[1] && size != y.size(axis))
      return nearest(y, axis - 1, line(x.size(2), sizes[0]), along_axis);
    return nearest(y, axis, along_axis);
  };
  return resized(x, sizes, blends ? accumulator_dtype(x.dtype()) : x.dtype(), resize);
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
