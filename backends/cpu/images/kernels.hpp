#pragma once

// The parts of the CPU's ImageKernels.

#include <retape/core/interfaces/images.hpp>

namespace retape::detail::cpu {

bool convolve_with_dnnl(const ConvolutionArgs& args);
void pool_images(const PoolArgs& args);
void unpool_images(const PoolArgs& args);
void blend_images(const PoolArgs& args, bool backward);
void normalise_channels(const BatchNormArgs& args);

}  // namespace retape::detail::cpu
