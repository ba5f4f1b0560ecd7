#pragma once

// A network's first layer, forward. Its few channels would have to be copied for a matrix product to read them, and
// that copy is as large as the result. So these kernels gather each window from the image, through the cache.

#include <retape/backends/gpu/images/geometry.hpp>
#include <retape/backends/gpu/kernel.hpp>

namespace retape::detail::gpu {

/// A term is one channel under one tap. The terms follow the weight's order in memory, and zeros pad them to 16.
struct Direct {
  static constexpr int kMostTerms = 256, kMostTaps = 15;

  /// The address of a term in a window is the sum of their offsets. `taps` has a bit for each filter row in its low
  /// half, and for each filter column in its high half. A term sets the two bits of its tap, and a window those of the
  /// taps inside the image, so a term reads padding unless the window has both of its bits.
  struct alignas(8) Place {
    int offset;
    unsigned taps;
  };

  __device__ __forceinline__ Place term(int number) const {
    const int channels = static_cast<int>(args.x.shape[1]), taps_x = args.windows.x.taps,
              taps = args.windows.y.taps * taps_x;
    const int channel = channels_fastest ? number % channels : number / taps;
    const int tap = channels_fastest ? number / channels : number % taps;
    if (number >= terms) return {0, ~0U};
    return {channel * stride(1) + tap / taps_x * stride(2) + tap % taps_x * stride(3),
            1U << tap / taps_x | 1U << 16 << tap % taps_x};
  }

  __device__ __forceinline__ Place window(Pixel at) const {
    const auto below = [](int tap) { return (1U << std::clamp(tap, 0, +kMostTaps)) - 1; };
    const auto inside = [&](int first, int size) { return below(size - first) & ~below(-first); };
    const int top = args.windows.y.source(at.row, 0), left = args.windows.x.source(at.column, 0);
    return {at.image * stride(0) + top * stride(2) + left * stride(3),
            inside(top, args.windows.y.inputs) | inside(left, args.windows.x.inputs) << 16};
  }

  template <class T>
  __device__ __forceinline__ T element(Place window, Place term) const {
    return (term.taps & ~window.taps) == 0 ? args.x.as<T>()[window.offset + term.offset] : T{};
  }

  __device__ __forceinline__ int stride(int axis) const { return static_cast<int>(args.x.strides[axis]); }

  ConvolutionArgs args;
  PixelGrid pixels;
  int terms;
  SmallDivisor padded_terms;
  bool channels_fastest;
};

namespace sm80 {
/// For 16 bits and a dense, aligned channels-last result.
void convolve_directly(const Direct& direct);
}  // namespace sm80

}  // namespace retape::detail::gpu
