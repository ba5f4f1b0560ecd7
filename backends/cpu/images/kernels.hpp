#pragma once

// The parts of the CPU's ImageKernels.

#include <retape/core/interfaces/images.hpp>
#include <vector>

namespace retape::detail::cpu {

bool convolve_with_dnnl(const ConvolutionArgs& args);
/// The inputs of each output of a Sweep or a Resizing.
template <class Axis>
std::vector<Covered> all_covered(const Axis& axis) {
  std::vector<Covered> all(axis.outputs);
  for (int output = 0; output < axis.outputs; ++output) all[output] = axis.covered(output);
  return all;
}

void pool_images(const PoolArgs& args);
void unpool_images(const PoolArgs& args);
void blend_images(const PoolArgs& args, bool backward);
void normalise_channels(const BatchNormArgs& args);

}  // namespace retape::detail::cpu
