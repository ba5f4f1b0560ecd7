#pragma once

// The geometry that convolution and pooling share. A signal counts as an image of height 1.

#include <retape/core/interfaces/images.hpp>
#include <retape/ops/images.hpp>

namespace retape::detail {

/// Throws unless x has the batch and channel axes and `axes` more.
void check_image(const Tensor& x, int axes);
/// Checks the sizes against each other.
Windows plan_windows(const Tensor& x, Size2d window, Size2d stride, Size2d padding, Size2d dilation);
/// The windows of the convolution whose output has x's size: what a transposed convolution of x reverses.
Windows plan_transposed_windows(const Tensor& x, Size2d window, const ConvTranspose2dOptions& options);
/// The shape of the result for x, with that many channels.
Shape swept_shape(const Tensor& x, std::int64_t channels, const Windows& windows);

/// The maxima or the weighted averages of x at new sizes, recorded under this name.
Tensor pool_to_size(std::string_view name, const Tensor& x, const Resizing& rows, const Resizing& columns,
                    bool average);

/// One value for each channel, repeated over the other axes of an image; with no history.
Tensor over_channels(const Tensor& values, const Shape& shape);

}  // namespace retape::detail
