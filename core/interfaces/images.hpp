#pragma once

// Kernels for convolution, pooling, resizing and batch norm. Views are floating, and contiguous unless it says
// otherwise. No output is empty.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <retape/core/interfaces/rows.hpp>

namespace retape::detail {

/// Positions [begin, end) along one axis.
struct Covered {
  int begin, end;
};

/// How a window moves along one axis. The ops keep a padded plane small enough to be indexed with int.
struct Sweep {
  int inputs = 1, taps = 1, stride = 1, padding = 0, dilation = 1, outputs = 1;

  /// The input under a tap of the window at an output; outside [0, inputs) in the padding.
  constexpr int source(int output, int tap) const { return output * stride - padding + tap * dilation; }
  constexpr bool holds(int input) const { return input >= 0 && input < inputs; }
  /// source() clamped into the input, which leaves the maximum of an undilated window unchanged.
  constexpr int nearest(int output, int tap) const { return std::clamp(source(output, tap), 0, inputs - 1); }
  /// The inputs under an undilated window, without the padding.
  constexpr Covered covered(int output) const {
    return {std::max(source(output, 0), 0), std::min(source(output, taps), inputs)};
  }
};

/// How an axis gets another length: by adaptive pooling's windows, which may overlap and differ in length, or by
/// linear interpolation between two neighbours.
struct Resizing {
  int inputs = 1, outputs = 1;
  bool interpolates = false;
  double scale = 0, shift = 0;  // for place()

  /// Where an interpolated output lies among the inputs.
  constexpr double place(int output) const { return std::clamp(output * scale + shift, 0.0, inputs - 1.0); }

  /// The inputs of an output.
  constexpr Covered covered(int output) const {
    if (!interpolates) return share_of(output, outputs, inputs);
    const int below = static_cast<int>(place(output));
    return {below, below + 1 + static_cast<int>(below + 1 < inputs)};
  }
  /// The outputs that cover an input.
  constexpr Covered readers(int input) const {
    return interpolates ? Covered{first_from(input - 1), first_from(input + 1)} : share_of(input, inputs, outputs);
  }

  /// An input's weight in an output that covers it. `sources` is covered(output).
  template <class A>
  constexpr A weight(int output, int input, Covered sources) const {
    if (!interpolates) return 1 / static_cast<A>(sources.end - sources.begin);
    const auto distance = static_cast<A>(place(output) - input);
    return distance < 0 ? 1 + distance : 1 - distance;
  }
  template <class A>
  constexpr A weight(int output, int input) const {
    return weight<A>(output, input, interpolates ? Covered{} : covered(output));
  }

 private:
  /// The cells that overlap cell i, where one length is cut into `parts` cells and into `cells`.
  static constexpr Covered share_of(int i, int parts, int cells) {
    const std::int64_t start = std::int64_t{i} * cells;
    return {static_cast<int>(start / parts), static_cast<int>((start + cells + parts - 1) / parts)};
  }
  /// The first output whose place is at least `input`. The estimate is corrected, since it rounds differently from
  /// place().
  constexpr int first_from(int input) const {
    if (input <= 0) return 0;
    if (input >= inputs || scale == 0) return outputs;
    int output = static_cast<int>(std::clamp((input - shift) / scale, 0.0, static_cast<double>(outputs)));
    while (output > 0 && place(output - 1) >= input) --output;
    while (output < outputs && place(output) < input) ++output;
    return output;
  }
};

struct Windows {
  Sweep y, x;

  constexpr int inputs() const { return y.inputs * x.inputs; }
  constexpr int outputs() const { return y.outputs * x.outputs; }
  constexpr std::int64_t taps() const { return std::int64_t{y.taps} * x.taps; }
};

/// A convolution relates three tensors, and each pass computes one of them from the other two: the input's gradient
/// (which is the transposed convolution), the weight's gradient, or the output.
enum ConvolutionPass : std::uint8_t { kInput, kWeight, kOutput };

struct ConvolutionArgs {
  ConvolutionPass pass = kOutput;
  /// [batch, channels, height, width], [filters, channels / groups, taps, taps] and [batch, filters, height, width],
  /// with any strides.
  View x{}, weight{}, y{};
  View bias{};  // optional; one value for each channel of the x or y that is written
  Windows windows{};
  bool accumulate = false;  // add to the weight's gradient, which may then be f32 for 16-bit images

  constexpr std::int64_t groups() const { return x.shape[1] / weight.shape[1]; }
};

struct PoolArgs {
  /// [planes, positions, channels]. Channels-first images have one channel in each plane.
  View x{}, y{};
  /// For the maximum, and optional in forward: the position of each window's first maximum, or of its last NaN.
  View winners{};  // i32, like y
  Windows windows{};
  bool average = false;
  /// If set, `rows` and `columns` say which inputs an output covers, and with which weights in an average. `windows`
  /// then gives only the sizes, and a typical window as a measure of the work.
  bool resizes = false;
  Resizing rows{}, columns{};
};

/// Whether a value replaces the running maximum. NaN always does, and no number replaces a NaN.
template <class A>
RETAPE_HOST_DEVICE bool beats(A value, A largest) {
  return static_cast<bool>(static_cast<int>(value > largest) | static_cast<int>(std::isnan(value)));  // no branch
}

/// With d = x - pivot: the sums of d and d^2 in forward, and of dy and dy d in backward.
struct ChannelSums {
  double plain = 0, weighted = 0;

  friend constexpr ChannelSums operator+(ChannelSums a, ChannelSums b) {
    return {a.plain + b.plain, a.weighted + b.weighted};
  }

  /// These sums, which are over `count` elements, restated about the pivot minus `shift`.
  constexpr ChannelSums moved(double shift, std::int64_t count, bool backward) const {
    const double product = weighted + shift * plain, sum = plain + shift * static_cast<double>(count);
    return backward ? ChannelSums{plain, product} : ChannelSums{sum, product + shift * sum};
  }
};

/// One channel's affine map. Forward: y = (x - centre) * slope + offset. Backward: dx = the same + dy * gain.
template <class A>
struct ChannelMap {
  A centre, slope, offset, gain;
};

/// Either pass of batch norm. A kernel takes each channel's ChannelSums, calls map(), and applies the result.
struct BatchNormArgs {
  /// [batch, channels, positions]; channels-last images have a batch item for each pixel. Backward has dy, and its out
  /// is dx. Without out, only the results for each channel are computed.
  View x{}, dy{}, out{};
  View weight{}, bias{};               // [channels], in any floating dtype; optional
  View running_mean{}, running_var{};  // [channels], in training in the accumulator dtype; optional
  GradientSink dweight{}, dbias{};     // like the weight and the bias; optional
  View maps{};                         // optional: [4, channels], the members of each ChannelMap
  double* statistics = nullptr;        // [channels, 2]: mean and 1 / deviation, from forward; optional there
  bool training = false;               // normalise by the batch, and update the running statistics
  double momentum = 0, eps = 0;

  constexpr bool needs_sums() const { return training || dy; }

  /// The value that is subtracted before summing, so that a large mean does not cancel the variance: the channel's
  /// first element in forward, and its mean in backward.
  template <class T, class A>
  constexpr double pivot(std::int64_t channel) const {
    return dy ? statistics[2 * channel] : static_cast<A>(x.as<T>()[channel * x.shape[2]]);
  }

  /// Turns a channel's sums into the coefficients that the kernel applies to each element. With gain = weight * rstd:
  ///   forward:  centre = mean, slope = gain, offset = bias
  ///   backward: centre = mean, slope = -gain * rstd^2 * mean(dy * (x - mean)), offset = -gain * mean(dy)
  /// Outside training, forward uses the running statistics, and backward's slope and offset are 0. The offset also
  /// makes up for rounding the mean to A.
  /// For example, x = {1, 3} has pivot 1 and sums {2, 4}, so mean 2 and variance 1. With eps 0, weight 5 and bias 7,
  /// the map is y = (x - 2) * 5 + 7.
  /// Many threads may call this for one channel. Exactly one sets `publish`, and so also writes the channel's
  /// statistics, running statistics, entry of `maps` and parameter gradients.
  template <class A>
  RETAPE_HOST_DEVICE ChannelMap<A> map(std::int64_t channel, double pivot, ChannelSums sums, bool publish) const {
    const auto count = static_cast<double>(x.shape[0] * x.shape[2]);
    // All loads come before the first store, so that they are in flight together.
    const double scale = weight ? read(weight, channel) : 1, shift = bias ? read(bias, channel) : 0;
    const double old_mean = running_mean ? read(running_mean, channel) : 0;
    const double old_variance = running_var ? read(running_var, channel) : 0;
    double mean = pivot, rstd = 0;
    if (dy) {
      rstd = statistics[2 * channel + 1];
      const double weight_gradient = so_far(dweight, channel) + sums.weighted * rstd;
      const double bias_gradient = so_far(dbias, channel) + sums.plain;
      if (publish && dweight.view) write(dweight.view, channel, weight_gradient);
      if (publish && dbias.view) write(dbias.view, channel, bias_gradient);
    } else {
      const double deviation = sums.plain / count;
      mean = training ? pivot + deviation : old_mean;
      const double variance = training ? std::max(sums.weighted / count - deviation * deviation, 0.0) : old_variance;
      rstd = 1 / std::sqrt(variance + eps);
      if (publish && statistics != nullptr) statistics[2 * channel] = mean;
      if (publish && statistics != nullptr) statistics[2 * channel + 1] = rstd;
      if (publish && training && running_mean) {
        running_mean.as<A>()[channel] = static_cast<A>(followed(old_mean, mean));
        running_var.as<A>()[channel] = static_cast<A>(followed(old_variance, variance * count / (count - 1)));
      }
    }
    const double gain = rstd * scale;
    double slope = gain, offset = shift;
    if (dy) {
      slope = training ? -gain * rstd * rstd * sums.weighted / count : 0;
      offset = training ? -gain * sums.plain / count : 0;
    }
    const auto centre = static_cast<A>(mean);
    const ChannelMap<A> result{centre, static_cast<A>(slope), static_cast<A>(offset + (centre - mean) * slope),
                               static_cast<A>(gain)};
    if (publish && maps) {
      member_of_map<A>(0, channel) = result.centre;
      member_of_map<A>(1, channel) = result.slope;
      member_of_map<A>(2, channel) = result.offset;
      member_of_map<A>(3, channel) = result.gain;
    }
    return result;
  }

  template <class A>
  constexpr A& member_of_map(int member, std::int64_t channel) const {
    return maps.as<A>()[member * x.shape[1] + channel];
  }

 private:
  RETAPE_HOST_DEVICE static double read(const View& values, std::int64_t channel) {
    if (values.dtype == f64) return values.as<double>()[channel];
    if (values.dtype == f32) return values.as<float>()[channel];
    return values.dtype == f16 ? static_cast<float>(values.as<Half>()[channel])
                               : static_cast<float>(values.as<BFloat16>()[channel]);
  }
  RETAPE_HOST_DEVICE static double so_far(const GradientSink& sink, std::int64_t channel) {
    return sink.view && sink.accumulate ? read(sink.view, channel) : 0;
  }
  RETAPE_HOST_DEVICE static void write(const View& out, std::int64_t channel, double value) {
    if (out.dtype == f64) out.as<double>()[channel] = value;
    else if (out.dtype == f32) out.as<float>()[channel] = static_cast<float>(value);
    else if (out.dtype == f16) out.as<Half>()[channel] = Half(static_cast<float>(value));
    else out.as<BFloat16>()[channel] = BFloat16(static_cast<float>(value));
  }
  constexpr double followed(double running, double value) const { return (1 - momentum) * running + momentum * value; }
};

class ImageKernels {
 public:
  virtual ~ImageKernels() = default;

  /// False, with nothing done, if the device has no kernel for these arguments; the op then falls back to im2col.
  virtual bool convolve(const ConvolutionArgs& /*args*/) { return false; }
  /// Whether convolve() would begin by copying this operand to channels-last order. The op then does so itself, once
  /// for all the passes that read the operand. Only the shapes and dtypes of the arguments matter.
  virtual bool wants_channels_last(const ConvolutionArgs& /*args*/, ConvolutionPass /*operand*/) const { return false; }
  /// The copy that wants_channels_last() asks for, from an image with any strides.
  virtual void copy_to_channels_last(const View& /*out*/, const View& /*image*/) {}

  /// How much scratch memory a convolution should fill at a time.
  virtual std::int64_t convolution_scratch_bytes() const = 0;
  /// im2col: planes of windows.inputs() elements to patches [planes, taps, outputs], with zeros for the padding.
  virtual void unfold(const View& patches, const View& planes, const Windows& windows) = 0;
  /// col2im: sums the patches into the planes. The patches are in the accumulator dtype, and may be overwritten.
  virtual void fold(const View& planes, const View& patches, const Windows& windows) = 0;

  virtual void pool(const PoolArgs& args) = 0;
  /// Writes x from y: the gradient of the input from that of the output.
  virtual void pool_backward(const PoolArgs& args) = 0;

  virtual void batch_norm(const BatchNormArgs& args) = 0;
};

}  // namespace retape::detail
