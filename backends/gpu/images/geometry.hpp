#pragma once

// Convolutions as the GPU's kernels see them. The output and the input's gradient are both gathers: each result pixel
// sums some taps of a source image. The weight's gradient correlates two images.

#include <array>
#include <numeric>
#include <retape/backends/gpu/runtime.hpp>
#include <retape/backends/gpu/small_divisor.hpp>
#include <retape/core/interfaces/images.hpp>

namespace retape::detail::gpu {

/// The taps that one phase of a Walk sums. The m-th is the weight's tap `first + m * tap_step`, and reads the source at
/// the offset `offset + m * offset_step`.
struct Taps {
  int first = 0, count = 0, offset = 0;
};

/// A gather along one axis: result `i * phases + phase` reads the source at `lower + i * step` plus each tap's offset.
/// The output has one phase. The input's gradient has `stride` phases, each with only the taps that reach it, so it
/// multiplies no zeros. With 3 taps, stride 2 and padding 1, for example:
///   dx[2 i] = w[1] dy[i]   and   dx[2 i + 1] = w[2] dy[i] + w[0] dy[i + 1]
struct Walk {
  static constexpr int kMostPhases = 16;

  int sources, results;  // the lengths of the two images
  int phases, count;     // `count` values of i cover the results
  int lower, step;
  int tap_step, offset_step, largest_offset;
  std::array<Taps, kMostPhases> taps;

  static Walk forward(const Sweep& sweep) {
    return {.sources = sweep.inputs,
            .results = sweep.outputs,
            .phases = 1,
            .count = sweep.outputs,
            .lower = -sweep.padding,
            .step = sweep.stride,
            .tap_step = 1,
            .offset_step = sweep.dilation,
            .largest_offset = (sweep.taps - 1) * sweep.dilation,
            .taps = {Taps{0, sweep.taps, 0}}};
  }

  /// The stride is at most kMostPhases.
  static Walk backward(const Sweep& sweep) {
    const int stride = sweep.stride, common = std::gcd(stride, sweep.dilation);
    Walk walk{.sources = sweep.outputs,
              .results = sweep.inputs,
              .phases = stride,
              .count = static_cast<int>(ceil_div(std::int64_t{sweep.inputs}, stride)),
              .lower = 0,
              .step = 1,
              .tap_step = -stride / common,
              .offset_step = sweep.dilation / common,
              .largest_offset = 0,
              .taps = {}};
    for (int tap = sweep.taps - 1; tap >= 0; --tap) {
      const int position = sweep.source(0, tap), phase = (position % stride + stride) % stride;
      const int output = (phase - position) / stride;  // the output whose window has this tap on input `phase`
      if (tap == sweep.taps - 1) walk.lower = output;
      walk.largest_offset = output - walk.lower;
      if (walk.taps[phase].count++ == 0) walk.taps[phase] = {tap, 1, walk.largest_offset};
    }
    return walk;
  }

  /// Whether neighbouring results and neighbouring taps both read neighbouring pixels.
  constexpr bool slides() const { return step == 1 && offset_step == 1; }
  constexpr int source(int i) const { return lower + i * step; }
  constexpr bool holds(int position) const { return static_cast<unsigned>(position) < static_cast<unsigned>(sources); }
};

/// An image [batch, channels, height, width] with adjacent channels, whose pixels and groups are aligned to 16 bytes.
/// Where a group has fewer channels than its pitch, zeros follow them.
struct PackedImage {
  View view;
  int channels;  // in each group
  int pitch;     // from one group to the next
};

struct Gather {
  PackedImage source;
  /// [filters, channels in a group, height, width] with adjacent channels, zero-padded to 16 bytes, and evenly spaced
  /// taps.
  View weight;
  View result, bias;  // the result may have any strides
  Walk y, x;
  int groups;
  int width;        // the result's channels in each group
  bool transposed;  // the sum runs over the weight's filters, not over its channels
  bool accumulate;  // f32 only
};

/// The weight's gradient. The kernels split the pixels, and write f32 partial sums [split, filter, tap, pitch of x].
struct Correlation {
  PackedImage x, dy;
  Walk y_walk, x_walk;  // forward
  int groups;
  View gradient;  // [filters, channels in a group, height, width], with evenly spaced taps
  bool accumulate;

  constexpr int taps() const { return y_walk.taps[0].count * x_walk.taps[0].count; }
  constexpr std::int64_t partial_size() const { return gradient.shape[0] * taps() * x.pitch; }
};

struct Pixel {
  int image, row, column;
};

/// Numbers the pixels of a batch, row by row.
struct PixelGrid {
  PixelGrid(std::int64_t images, std::int64_t height, std::int64_t width)
      : rows(height), columns(width), count(static_cast<int>(images * height * width)) {}

  constexpr Pixel operator[](int index) const {
    const int column = columns.divide(index), row = rows.divide(index);
    return {index, row, column};
  }

  SmallDivisor rows, columns;
  int count;
};

constexpr std::int64_t pixel_offset(const View& image, Pixel at) {
  return at.image * image.strides[0] + at.row * image.strides[2] + at.column * image.strides[3];
}

/// Where a pixel of one phase lies in the result, or -1 if it is outside.
constexpr std::int64_t result_offset(const Gather& gather, Pixel at, int phase_y, int phase_x) {
  at = {at.image, at.row * gather.y.phases + phase_y, at.column * gather.x.phases + phase_x};
  const bool inside = at.image < gather.result.shape[0] && at.row < gather.y.results && at.column < gather.x.results;
  return inside ? pixel_offset(gather.result, at) : -1;
}

}  // namespace retape::detail::gpu
