// Chooses a convolution's kernel, and brings its operands into the form that the kernel reads.

#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/images/convolution.hpp>
#include <retape/core/interfaces/primitives.hpp>
#include <utility>

namespace retape::detail::gpu {
namespace {

/// Whether each output reads just the input at its own position, and every input is read.
bool is_unit(const Sweep& sweep) {
  return sweep.taps == 1 && sweep.stride == 1 && sweep.padding == 0 && sweep.inputs == sweep.outputs;
}

enum class Method : std::uint8_t { none, narrow, depthwise, mma, wgmma };

int elements_in(int bytes, DType dtype) { return bytes / static_cast<int>(size_of(dtype)); }

bool is_depthwise(const ConvolutionArgs& args) {
  return args.groups() > 1 && args.weight.shape[1] == 1 && args.weight.shape[0] == args.groups();
}

/// The multiple to which each group's channels are padded. A step of the matrix product must not read on into the next
/// group's channels: they may hold NaN, which a zero weight does not remove.
int group_alignment(const ConvolutionArgs& args) {
  if (args.groups() == 1) return elements_in(16, args.x.dtype);
  return args.x.dtype == f32 ? 32 : 16;
}

/// A partial im2col. A network's first layer has too few channels to fill a step of the matrix product, and has to be
/// copied for alignment anyway. So the copy lays the taps of a window's row, or of a whole small window, side by side
/// as channels. `folded` is the windows that the copy applies, and `rest` the convolution that remains.
struct Folding {
  Windows folded, rest;

  explicit Folding(const ConvolutionArgs& args) : rest(args.windows) {
    constexpr std::int64_t kOneStep = 64, kLongestRow = 256;
    const auto unit = [](int size) { return Sweep{.inputs = size, .outputs = size}; };
    folded = {unit(rest.y.inputs), unit(rest.x.inputs)};
    const std::int64_t channels = args.x.shape[1], row = channels * rest.x.taps;
    if (args.groups() > 1 || args.pass == kInput || channels % 8 == 0) return;
    if (rest.x.taps > rest.x.stride && row > (channels < 8 ? kLongestRow : kOneStep)) return;
    folded.x = std::exchange(rest.x, unit(rest.x.outputs));
    if (rest.y.taps > rest.y.stride && row * rest.y.taps > kOneStep) return;
    folded.y = std::exchange(rest.y, unit(rest.y.outputs));
  }

  std::optional<Windows> of_image() const {
    return is_unit(folded.y) && is_unit(folded.x) ? std::nullopt : std::optional(folded);
  }
  std::optional<Windows> of_weight() const {
    const auto along = [](const Sweep& taken, const Sweep& left) {
      return Sweep{.inputs = taken.taps * left.taps, .taps = taken.taps, .outputs = left.taps};
    };
    return folded.taps() == 1 ? std::nullopt : std::optional(Windows{along(folded.y, rest.y), along(folded.x, rest.x)});
  }
};

/// The kernels count pixels and 16-byte chunks with int, and tiles reach a little beyond the last of them.
bool is_countable(const ConvolutionArgs& args, const Folding& folding) {
  constexpr double kLimit = 0x1.fp30;
  const std::int64_t groups = is_depthwise(args) ? 1 : args.groups();
  const auto fits = [&](const View& image, std::int64_t taps, std::int64_t parts) {
    const std::int64_t channels = parts * round_up(image.shape[1] / parts * taps, group_alignment(args));
    const std::int64_t spare = args.windows.x.taps == 1 ? 0 : 2 * Walk::kMostPhases;
    const auto rows = static_cast<double>(image.shape[0] * round_up(image.shape[2], args.windows.y.stride));
    const auto columns = static_cast<double>(round_up(image.shape[3], args.windows.x.stride) + spare);
    return rows * columns * static_cast<double>(channels) / 4 < kLimit;
  };
  View folded = args.x;
  folded.shape[2] = folding.folded.y.outputs;
  folded.shape[3] = folding.folded.x.outputs;
  return fits(folded, folding.folded.taps(), groups) && fits(args.y, 1, groups) &&
         args.weight.shape.numel() < (1 << 28);
}

bool suits_narrow_groups(const ConvolutionArgs& args) {
  if (args.groups() == 1 || !fits_narrow_groups(args)) return false;
  if (!is_depthwise(args)) return args.weight.shape[1] * args.weight.shape[0] / args.groups() < 16;
  // The depthwise kernels are faster, but only on whole packs of adjacent channels.
  constexpr std::int64_t kNotWorthCopying = 1 << 22;  // multiply-adds
  const bool is_channels_first = args.x.strides[1] != 1 && args.y.strides[1] != 1;
  return args.groups() < elements_in(16, args.x.dtype) ||
         (is_channels_first && args.y.shape.numel() * args.windows.taps() <= kNotWorthCopying);
}

Method method_for(const ConvolutionArgs& args) {
  const Folding folding(args);
  const Windows& windows = folding.rest;
  const bool backward = args.pass == kInput;
  if (args.x.dtype == f64 || !is_countable(args, folding)) return Method::none;
  if (backward && std::max(windows.y.stride, windows.x.stride) > Walk::kMostPhases) return Method::none;
  if (suits_narrow_groups(args)) return Method::narrow;
  if (is_depthwise(args)) return Method::depthwise;
  // A result with a few channels leaves the tiles nearly empty. With im2col the taps fill them, which pays in f32.
  if (backward && args.x.dtype == f32 && args.x.shape[1] <= 4 && windows.taps() >= 9) return Method::none;
  if constexpr (kNvidiaTiers) {
    const auto walk = backward ? Walk::backward : Walk::forward;
    // Each group takes a tile of its own, which a group with very few channels would leave almost empty.
    if (args.groups() > 1 && args.weight.shape[1] * args.weight.shape[0] / args.groups() < 16) return Method::none;
    if (tier() == Tier::hopper && sm90::can_walk(walk(windows.y)) && sm90::can_walk(walk(windows.x)))
      return Method::wgmma;
    if (tier() >= Tier::mma && args.x.dtype != f32) return Method::mma;
  }
  return Method::none;
}

/// An image whose pixels are evenly spaced rows of adjacent channels, as gemm's [1, pixels, channels]; else absent.
View as_matrix(const View& image, bool transposed = false) {
  const std::int64_t pixels = image.shape.numel() / image.shape[1], channels = image.shape[1];
  const Shape dense{image.shape.product(1, 4), 1, image.shape[3] * channels, channels};
  for (int axis = 0; axis < 4; ++axis)
    if (image.shape[axis] > 1 && image.strides[axis] != dense[axis]) return {};
  if (transposed) return {image.data, image.dtype, {1, channels, pixels}, {0, 1, channels}};
  return {image.data, image.dtype, {1, pixels, channels}, {0, channels, 1}};
}

/// An image without gaps, in either order, as gemm's [batch, channels, pixels]; else absent.
View as_matrices(const View& image) {
  const Shape shape{image.shape[0], image.shape[1], image.shape.product(2, 4)};
  if (is_contiguous(image.shape, image.strides)) return {image.data, image.dtype, shape, contiguous_strides(shape)};
  return as_matrix(image) ? View{image.data, image.dtype, shape, {shape[1] * shape[2], 1, shape[1]}} : View{};
}

/// A 1x1 convolution with a channels-first result is one GEMM for each image, which pays if the planes are large and
/// aligned. False, with nothing done, otherwise.
bool multiply_planes(const ConvolutionArgs& args) {
  const View source = as_matrices(args.pass == kOutput ? args.x : args.y);
  const View result = as_matrices(args.pass == kOutput ? args.y : args.x);
  View weight = as_matrix(args.weight, args.pass == kInput);
  if (args.pass == kWeight || args.bias || !source || !result || !weight || result.strides[2] != 1) return false;
  if (result.shape[2] < 128 || result.shape[2] % 8 != 0) return false;
  weight.shape[0] = result.shape[0];
  primitives().gemm({weight, source, result});
  return true;
}

/// Runs a 1x1 convolution as a GEMM. False, with nothing done, for any other window, or if the strides forbid it.
bool multiply_pixels(const ConvolutionArgs& args) {
  if (!is_unit(args.windows.y) || !is_unit(args.windows.x) || args.groups() > 1) return false;
  const View x = as_matrix(args.x), weight = as_matrix(args.weight, args.pass == kOutput);
  const View y = as_matrix(args.y, args.pass == kWeight);
  if (!x || !weight || !y) return multiply_planes(args);
  if (args.pass == kOutput) primitives().gemm({x, weight, y, args.bias});
  else if (args.pass == kInput) primitives().gemm({y, weight, x, args.bias});
  else primitives().gemm({.a = y, .b = x, .c = weight, .accumulate = args.accumulate});
  return true;
}

void multiply_implicitly(const ConvolutionArgs& args, bool hopper) {
  if constexpr (kNvidiaTiers) {
    const Folding folding(args);
    const auto groups = static_cast<int>(args.groups());
    const int alignment = group_alignment(args);
    const bool backward = args.pass == kInput;
    const auto walk = backward ? Walk::backward : Walk::forward;
    const Walk y = walk(folding.rest.y), x = walk(folding.rest.x);
    const PackedOperand source(backward ? args.y : args.x, groups, alignment, folding.of_image());
    if (args.pass == kWeight) {
      const PackedOperand dy(args.y, groups, alignment);
      const Correlation correlation{source.image(), dy.image(), y, x, groups, args.weight, args.accumulate};
      return hopper ? sm90::correlate(correlation) : sm80::correlate(correlation);
    }
    const PackedOperand weight(args.weight, 1, elements_in(16, args.x.dtype), folding.of_weight());
    const View& result = backward ? args.x : args.y;
    const Gather gather{source.image(),
                        weight.image().view,
                        result,
                        args.bias,
                        y,
                        x,
                        groups,
                        static_cast<int>(result.shape[1] / groups),
                        backward,
                        args.accumulate};
    hopper ? sm90::gather(gather) : sm80::gather(gather);
  }
}

/// Narrow groups, as in ResNeXt, would each leave a tile nearly empty. So several become one wider group, with a
/// block-diagonal weight. This gives that convolution, whose weight is channels-last and has no memory yet.
std::optional<ConvolutionArgs> with_merged_groups(const ConvolutionArgs& args) {
  constexpr std::int64_t kNarrow = 16, kTile = 64;
  const Shape& shape = args.weight.shape;
  const std::int64_t width = std::max(shape[0] / args.groups(), shape[1]);
  if (width > kNarrow || is_depthwise(args) || (args.pass != kWeight && !fits_narrow_groups(args))) return {};
  std::int64_t merged = kTile / width;
  while (args.groups() % merged != 0) --merged;
  ConvolutionArgs wide = args;
  const std::int64_t channels = wide.weight.shape[1] *= merged;
  wide.weight.strides = {shape[2] * shape[3] * channels, 1, shape[3] * channels, channels};
  const Method method = method_for(wide);
  return merged > 1 && (method == Method::mma || method == Method::wgmma) ? std::optional(wide) : std::nullopt;
}

void multiply_merged_groups(const ConvolutionArgs& args, ConvolutionArgs wide) {
  const Buffer weight(current_device(), wide.weight.shape.numel() * size_of(wide.weight.dtype));
  wide.weight.data = weight.data();
  // [wide groups, groups in each, filters, channels, height, width], in the given weight and in the wide one.
  const Shape& shape = args.weight.shape;
  const std::int64_t merged = args.groups() / wide.groups(), filters = shape[0] / args.groups();
  const auto blocks_of = [&](const View& whole, std::int64_t diagonal_step) {
    const Shape& step = whole.strides;
    return View{whole.data,
                whole.dtype,
                {wide.groups(), merged, filters, shape[1], shape[2], shape[3]},
                {merged * filters * step[0], filters * step[0] + diagonal_step, step[0], step[1], step[2], step[3]}};
  };
  const View given = blocks_of(args.weight, 0), diagonal = blocks_of(wide.weight, shape[1]);
  if (args.pass != kWeight) primitives().fill({weight.data(), wide.weight.dtype, {wide.weight.shape.numel()}, {1}}, 0);
  if (args.pass != kWeight || args.accumulate) primitives().copy(diagonal, given);
  multiply_implicitly(wide, method_for(wide) == Method::wgmma);
  // A zero weight does not remove another group's infinity or NaN.
  args.pass == kWeight ? primitives().copy(given, diagonal) : repair_groups(args);
}

}  // namespace

bool convolve(const ConvolutionArgs& args) {
  const Method method = method_for(args);
  // cuBLASLt is faster than the implicit GEMM on 16-bit 1x1 convolutions, as long as the matrices' rows are aligned.
  const bool suits_library = args.x.dtype != f32 && args.x.shape[1] % 8 == 0 && args.y.shape[1] % 8 == 0;
  if (convolve_directly(args)) {
    context().kernel = "convolution-direct";
  } else if ((method == Method::none || suits_library) && multiply_pixels(args)) {
    context().kernel = "convolution-gemm";
  } else if (const std::optional<ConvolutionArgs> wide = with_merged_groups(args)) {
    context().kernel = "convolution-merged";
    multiply_merged_groups(args, *wide);
  } else if (method == Method::narrow) {
    context().kernel = "convolution-narrow";
    convolve_narrow_groups(args);
  } else if (method == Method::depthwise) {
    context().kernel = "convolution-depthwise";
    depthwise_convolve(args);
  } else if (method != Method::none) {
    context().kernel = method == Method::wgmma ? "convolution-wgmma" : "convolution-mma";
    multiply_implicitly(args, method == Method::wgmma);
  } else {
    return false;
  }
  return true;
}

bool convolve_on_hopper(const ConvolutionArgs& args) {
  if (method_for(args) != Method::wgmma) return false;
  multiply_implicitly(args, true);
  return true;
}

bool wants_channels_last(const ConvolutionArgs& args, ConvolutionPass operand) {
  if (const std::optional<ConvolutionArgs> wide = with_merged_groups(args))
    return operand != kWeight && wants_channels_last(*wide, operand);
  const Method method = method_for(args);
  const int pack = elements_in(16, args.x.dtype);
  if (method == Method::none || method == Method::narrow) return false;
  if (operand == kWeight) return args.weight.shape[1] % 8 == 0;
  const std::int64_t channels = (operand == kInput ? args.x : args.y).shape[1];
  return method == Method::depthwise ? channels % pack == 0 : channels / args.groups() % group_alignment(args) == 0;
}

}  // namespace retape::detail::gpu
