#pragma once

// Kernels for convolution, pooling and batch norm. All views are contiguous and floating, and no output is empty.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <retape/core/kernels/view.hpp>

namespace retape::detail {

/// How a window moves along one axis. The ops keep a padded plane small enough to be indexed with int.
struct Sweep {
  int inputs = 1, taps = 1, stride = 1, padding = 0, dilation = 1, outputs = 1;

  /// The input under a tap of the window at an output; outside [0, inputs) in the padding.
  constexpr int source(int output, int tap) const { return output * stride - padding + tap * dilation; }
  constexpr bool holds(int input) const { return input >= 0 && input < inputs; }
  /// The same moved out of the padding, which changes no maximum of an undilated window.
  constexpr int nearest(int output, int tap) const { return std::clamp(source(output, tap), 0, inputs - 1); }
};

struct Windows {
  Sweep y, x;

  constexpr int inputs() const { return y.inputs * x.inputs; }
  constexpr int outputs() const { return y.outputs * x.outputs; }
  constexpr std::int64_t taps() const { return std::int64_t{y.taps} * x.taps; }
};

/// Whether a value replaces the largest so far. NaN does, and then stays.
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
};

/// Either pass of batch norm gives (x - centre) slope + offset for each element of a channel, plus dy gain in backward.
template <class A>
struct ChannelMap {
  A centre, slope, offset, gain;
};

/// Either pass of batch norm: sum over each channel about its pivot, then map each element.
struct BatchNormArgs {
  View x{}, dy{}, out{};  // [batch, channels, positions]. Backward has dy, and its optional out is dx
  View weight{}, bias{}, running_mean{}, running_var{};  // [channels], in the accumulator dtype; all optional
  View dweight{}, dbias{};                               // likewise; backward writes both
  double* statistics = nullptr;                          // [channels, 2]: mean and 1 / deviation, from forward
  bool training = false;                                 // normalise by the batch, and update the running statistics
  double momentum = 0, eps = 0;

  constexpr bool needs_sums() const { return training || dy; }

  /// Sums in f64 about a value of the channel leave no cancellation worth the name.
  template <class T, class A>
  constexpr double pivot(std::int64_t channel) const {
    return dy ? statistics[2 * channel] : static_cast<A>(x.as<T>()[channel * x.shape[2]]);
  }

  /// With `publish`, which one caller sets for each channel, it also writes the results that a channel has one of.
  template <class A>
  RETAPE_HOST_DEVICE ChannelMap<A> map(std::int64_t channel, double pivot, ChannelSums sums, bool publish) const {
    const auto count = static_cast<double>(x.shape[0] * x.shape[2]);
    double mean = pivot, rstd = 0;
    if (dy) {
      rstd = statistics[2 * channel + 1];
      if (publish) dweight.as<A>()[channel] = static_cast<A>(sums.weighted * rstd);
      if (publish) dbias.as<A>()[channel] = static_cast<A>(sums.plain);
    } else {
      const double shift = sums.plain / count;
      mean = training ? pivot + shift : running_mean.as<A>()[channel];
      const double variance =
          training ? std::max(sums.weighted / count - shift * shift, 0.0) : running_var.as<A>()[channel];
      rstd = 1 / std::sqrt(variance + eps);
      if (publish) statistics[2 * channel] = mean;
      if (publish) statistics[2 * channel + 1] = rstd;
      if (publish && training && running_mean) {
        follow(running_mean.as<A>()[channel], mean);
        follow(running_var.as<A>()[channel], variance * count / (count - 1));
      }
    }
    const double gain = weight ? rstd * weight.as<A>()[channel] : rstd;
    double slope = gain, offset = bias ? bias.as<A>()[channel] : 0;
    if (dy) {
      slope = training ? -gain * rstd * rstd * sums.weighted / count : 0;
      offset = training ? -gain * sums.plain / count : 0;
    }
    const auto centre = static_cast<A>(mean);
    return {centre, static_cast<A>(slope), static_cast<A>(offset + (centre - mean) * slope), static_cast<A>(gain)};
  }

 private:
  template <class A>
  constexpr void follow(A& running, double value) const {
    running = static_cast<A>((1 - momentum) * running + momentum * value);
  }
};

class ImageKernels {
 public:
  virtual ~ImageKernels() = default;

  /// How much scratch memory a convolution should fill at a time.
  virtual std::int64_t convolution_scratch_bytes() const = 0;
  /// Planes of windows.inputs() elements to patches [planes, taps, outputs], with zeros for the padding.
  virtual void unfold(const View& patches, const View& planes, const Windows& windows) = 0;
  /// Its transpose: sums the patches, which are in the accumulator dtype and which it may overwrite.
  virtual void fold(const View& planes, const View& patches, const Windows& windows) = 0;

  /// `winners` is i32, in out's shape: where in its plane each window has its first maximum, or its last NaN.
  /// Forward may be given none.
  virtual void max_pool(const View& out, const View& winners, const View& x, const Windows& windows) = 0;
  virtual void max_pool_backward(const View& dx, const View& dy, const View& winners, const Windows& windows) = 0;

  virtual void batch_norm(const BatchNormArgs& args) = 0;
};

}  // namespace retape::detail
