#pragma once

#include <retape/core/kernels/images.hpp>

namespace retape::detail::cpu {

void normalise_channels(const BatchNormArgs& args);

}  // namespace retape::detail::cpu
