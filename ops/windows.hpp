#pragma once

// The geometry that convolution and pooling share. A signal counts as an image of height 1.

#include <retape/core/kernels/images.hpp>
#include <retape/ops/images.hpp>

namespace retape::detail {

/// Throws unless x has the batch and channel axes and `axes` more.
void check_image(const Tensor& x, int axes);
/// Checks the sizes against each other.
Windows plan_windows(const Tensor& x, Size2d window, Size2d stride, Size2d padding, Size2d dilation);
/// The shape of the result for x, with that many channels.
Shape swept_shape(const Tensor& x, std::int64_t channels, const Windows& windows);

}  // namespace retape::detail
