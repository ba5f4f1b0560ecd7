#pragma once

// What the image kernels share.

#include <retape/backends/gpu/elements.hpp>
#include <retape/core/interfaces/images.hpp>

namespace retape::detail::gpu {

void pool_images(const PoolArgs& args);
void unpool_images(const PoolArgs& args);
void resize_images(const PoolArgs& args, bool backward);
void normalise_channels(const BatchNormArgs& args);

/// As dispatch_access, for floating images whose contiguous axis has this `length`. Absent images are ignored.
template <class F>
void dispatch_packs(DType dtype, std::int64_t length, std::initializer_list<View> images, const F& function) {
  const bool aligned = std::all_of(images.begin(), images.end(), [](const View& x) { return is_aligned(x.data); });
  if (dtype == f64) return function(ByElement<double>{});
  dispatch_float(dtype, [&](auto zero) {
    using T = decltype(zero);
    if (aligned && length % kPackSize<T> == 0) function(ByPack<T>{});
    else function(ByPack<T, 1>{});
  });
}

}  // namespace retape::detail::gpu
