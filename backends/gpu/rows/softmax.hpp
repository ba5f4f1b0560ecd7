#pragma once

// Softmax and cross-entropy. Each thread takes exponentials against its own maximum, so a row needs one reduction.

#include <cfloat>
#include <cmath>
#include <retape/backends/gpu/fast_math.hpp>
#include <retape/backends/gpu/rows/launch.hpp>

namespace retape::detail::gpu {

/// The sum of exp(x - maximum). The maximum is never -inf, so that differences of maxima are never NaN.
struct Exponentials {
  float maximum, sum;

  __device__ __forceinline__ static Exponentials identity() { return {-FLT_MAX, 0}; }
  __device__ __forceinline__ Exponentials operator+(const Exponentials& other) const {
    const float decay = fast_exp(-fabsf(maximum - other.maximum));
    return {fmaxf(maximum, other.maximum), maximum < other.maximum ? sum * decay + other.sum : other.sum * decay + sum};
  }
  /// The factor that turns exp(x - part.maximum) into a probability.
  __device__ __forceinline__ float share_of(const Exponentials& part) const {
    return fast_exp(part.maximum - maximum) * fast_reciprocal(sum);
  }
};

template <class T>
struct Softmax : RowKernel<T, 4, 1, Exponentials> {
  static constexpr int kBlocks = 2;
  bool log;

  template <class Team>
  __device__ __forceinline__ void operator()(Team& team) const {
    for (team.start(); team.next();) {
      typename Team::Held held;
      Exponentials own = Exponentials::identity();
      team.each_pack([&](int k) {
        held[k] = team.read(0, k, -INFINITY);
        team.each([&](int i) { own.maximum = fmaxf(own.maximum, held[k][i]); });
      });
      team.refill();
      team.each_pack([&](int k) {
        const auto terms = team.map([&](int i) { return fast_exp(held[k][i] - own.maximum); });
        team.each([&](int i) { own.sum += terms[i]; });
        if (!log) held[k] = terms;
      });
      Exponentials row = own;
      if (!team.reduce(row)) continue;
      const float shift = log ? row.maximum : 0, scale = log ? 1 : row.share_of(own), offset = log ? -logf(row.sum) : 0;
      team.each_pack([&](int k) {
        team.write(this->out, k, team.map([&](int i) { return (held[k][i] - shift) * scale + offset; }));
      });
    }
  }
};

/// Its inputs are y and dy.
template <class T>
struct SoftmaxBackward : RowKernel<T, 4, 2, Total> {
  bool log;

  template <class Team>
  __device__ __forceinline__ void operator()(Team& team) const {
    for (team.start(); team.next();) {
      typename Team::Held y, dy;
      Total total{0};
      team.each_pack([&](int k) {
        y[k] = team.read(0, k);
        dy[k] = team.read(1, k);
        if (log) team.each([&](int i) { total.value += dy[k][i]; });
        else team.each([&](int i) { total.value += dy[k][i] * y[k][i]; });
      });
      team.refill();
      if (!team.reduce(total)) continue;
      team.each_pack([&](int k) {
        if (log) team.each([&](int i) { dy[k][i] -= fast_exp(y[k][i]) * total.value; });
        else team.each([&](int i) { dy[k][i] = y[k][i] * (dy[k][i] - total.value); });
        team.write(this->out, k, dy[k]);
      });
    }
  }
};

struct Logits {
  Exponentials exponentials;
  float sum;  // for label smoothing

  __device__ __forceinline__ static Logits identity() { return {Exponentials::identity(), 0}; }
  __device__ __forceinline__ Logits operator+(const Logits& other) const {
    return {exponentials + other.exponentials, sum + other.sum};
  }
};

/// Its output is the optional gradient. CrossEntropyArgs describes the rest.
template <class T>
struct CrossEntropy : RowKernel<T, 16, 1, Logits> {
  static constexpr int kBlocks = 2;
  const std::int64_t* targets;
  std::int64_t classes, ignore_index;
  float smoothing, smoothing_each;  // the second is divided by the number of classes
  float* losses;
  const float *factor, *upstream;
  std::int64_t upstream_stride;
  bool presumed_unit;
  BadIndexFlag bad_target;

  /// With presumed_unit the kernel usually returns at once, so it should have few blocks. Writing the gradient is
  /// enough work to repay starting a team for each row.
  int turns() const { return presumed_unit ? kEveryRow : this->out.data != nullptr ? 1 : 2; }

  constexpr bool counts(std::int64_t target) const { return target != ignore_index && target >= 0 && target < classes; }
  /// `log_p` is the target's log-probability, and `log_sum` the logarithm of the row's sum of exponentials.
  __device__ __forceinline__ float value(float log_p, const Logits& row, float log_sum) const {
    const float smoothed = smoothing * (row.exponentials.maximum - row.sum / static_cast<float>(classes) + log_sum);
    return smoothed - (1 - smoothing) * log_p;
  }
  __device__ __forceinline__ float target_gradient(float log_p) const {
    return expf(log_p) - 1 + (smoothing - smoothing_each);
  }

  template <class Team>
  __device__ __forceinline__ void operator()(Team& team) const {
    if (presumed_unit && *upstream == 1) return;
    team.start();
    const float weight = factor != nullptr ? *factor : 1;
    for (std::int64_t following = team.following(targets); team.next(); team.refill()) {
      const std::int64_t target = following;
      following = team.following(targets);
      const bool counts = this->counts(target);
      if (!counts && team.leads()) {
        if (target != ignore_index) bad_target.report(target, classes);
        if (losses != nullptr) losses[team.row()] = 0;
      }
      float chosen = 0;
      const int owned = counts ? team.find(target, chosen) : -1;
      const float scale =
          upstream != nullptr && team.has_row() ? weight * upstream[team.row() * upstream_stride] : weight;

      Logits row = Logits::identity();
      if (smoothing > 0) {
        team.each_pack([&](int k) {
          const auto x = team.read(0, k);
          team.each([&](int i) { row.sum += x[i]; });
        });
      }
      Exponentials& all = row.exponentials;
      team.each_pack([&](int k) {
        const auto x = team.read(0, k, -INFINITY);
        const float before = all.maximum;
        team.each([&](int i) { all.maximum = fmaxf(all.maximum, x[i]); });
        all.sum *= fast_exp(before - all.maximum);
        team.each([&](int i) { all.sum += fast_exp(x[i] - all.maximum); });
      });
      if (!team.reduce(row)) continue;

      if (this->out.data != nullptr && counts) {
        const float slope = fast_reciprocal(all.sum) * scale, floor = -smoothing_each * scale;
        team.each_pack([&](int k) {
          const Pack<T> x = team.raw(0, k);
          team.write(this->out, k, team.map([&](int i) { return fast_exp(x[i] - all.maximum) * slope + floor; }));
        });
      } else if (this->out.data != nullptr) {
        team.each_pack([&](int k) { team.write(this->out, k, Pack<T>{}); });
      }
      if (owned < 0) continue;
      const float log_sum = logf(all.sum), log_p = chosen - all.maximum - log_sum;
      // This same thread wrote the target's element above, so overwriting that element needs no barrier.
      if (this->out.data != nullptr) team.element(this->out, owned) = from_float<T>(target_gradient(log_p) * scale);
      if (losses != nullptr) losses[team.row()] = value(log_p, row, log_sum) * weight;
    }
  }
};

}  // namespace retape::detail::gpu
