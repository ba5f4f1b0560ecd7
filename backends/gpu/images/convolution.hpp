#pragma once

#include <optional>
#include <retape/backends/gpu/images/geometry.hpp>

namespace retape::detail::gpu {

/// These three implement the methods of ImageKernels that have the same names.
bool convolve(const ConvolutionArgs& args);
bool wants_channels_last(const ConvolutionArgs& args, ConvolutionPass operand);
void copy_to_channels_last(const View& out, const View& image);
/// Runs the convolution on sm90/product.hpp. False, with nothing done, if that kernel cannot take the arguments.
bool convolve_on_hopper(const ConvolutionArgs& args);

/// Whether the channels are adjacent, and every pixel starts at a multiple of 16 bytes.
bool has_aligned_pixels(const View& image);

/// An operand as the kernels read it: the tensor itself, or a copy that lives as long as this object.
class PackedOperand {
 public:
  /// Pads each group to a multiple of `alignment` channels. With `folded` windows the copy is their im2col: it has one
  /// pixel for each window, whose channels are [taps, channels].
  PackedOperand(const View& image, int groups, int alignment, const std::optional<Windows>& folded = {});

  const PackedImage& image() const { return image_; }

 private:
  std::optional<Buffer> copy_;
  PackedImage image_;
};

/// Sums a Correlation's partial results in a fixed order, into its gradient.
void sum_partials(const Correlation& correlation, const float* partials, int splits);

/// The output of a layer with very few channels. False, with nothing done, for any other pass, layer or layout.
bool convolve_directly(const ConvolutionArgs& args);

/// One filter for each channel, in f32, f16 or bf16.
void depthwise_convolve(const ConvolutionArgs& args);

/// For f32, f16 and bf16, and strides of at most Walk::kMostPhases.
bool fits_narrow_groups(const ConvolutionArgs& args);
void convolve_narrow_groups(const ConvolutionArgs& args);
/// Computes again, within their own groups, the results that are not finite. The result is aligned and has no gaps.
void repair_groups(const ConvolutionArgs& args);

namespace sm80 {
/// For f16 and bf16.
void gather(const Gather& gather);
void correlate(const Correlation& correlation);
}  // namespace sm80

namespace sm90 {
/// Whether the walk's stride, padding and offsets are within the limits of TMA's im2col mode.
bool can_walk(const Walk& walk);
/// 16-bit or f32.
void gather(const Gather& gather);
void correlate(const Correlation& correlation);
}  // namespace sm90

}  // namespace retape::detail::gpu
