#include <hwy/cache_control.h>

#include <retape/backends/cpu/images/batch_norm.hpp>
#include <retape/backends/cpu/parallel.hpp>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "retape/backends/cpu/images/batch_norm.cpp"
#include <hwy/foreach_target.h>

#include <retape/backends/cpu/simd-inl.hpp>

HWY_BEFORE_NAMESPACE();
namespace retape::detail::cpu::HWY_NAMESPACE {
namespace {

/// Short enough to stay in the first-level cache, and to be summed in f32.
constexpr std::int64_t kRun = 1024;

/// Sums a run about a centre near its own values, and only then, in f64, moves the sums to the pivot.
/// `ahead` is the distance to the channel's next plane, which the hardware would not foresee.
template <class T>
ChannelSums sum_run(const T* x, const T* dy, std::int64_t count, double pivot, std::int64_t ahead) {
  using A = Accumulator<T>;
  Vec<T> total = splat(A{0}), plain = total, weighted = total;
  for (std::int64_t i = 0; dy == nullptr && i < count; i += kLanes<T>) total += load(x + i, count - i);
  const A centre = dy == nullptr ? sum_lanes(total) / static_cast<A>(count) : static_cast<A>(pivot);
  for (std::int64_t i = 0; i < count; i += kLanes<T>) {
    hwy::Prefetch(x + i + ahead);
    if (dy != nullptr) hwy::Prefetch(dy + i + ahead);
    const Vec<T> deviation = load(x + i, count - i, centre) - splat(centre);
    const Vec<T> term = dy == nullptr ? deviation : load(dy + i, count - i);
    plain += term;
    weighted = hn::MulAdd(term, deviation, weighted);
  }
  const double shift = centre - pivot, sum = sum_lanes(plain), product = sum_lanes(weighted) + shift * sum;
  if (dy != nullptr) return {sum, product};
  const double moved = sum + shift * static_cast<double>(count);
  return {moved, product + shift * moved};
}

template <class T>
void normalise(const BatchNormArgs& args, std::int64_t channel) {
  using A = Accumulator<T>;
  const std::int64_t size = args.x.shape[2], step = args.x.shape[1] * size, end = args.x.shape.numel();
  const T* x = args.x.as<T>();
  const T* dy = args.dy.as<T>();
  T* out = args.out.as<T>();
  const double pivot = args.pivot<T, A>(channel);
  ChannelSums sums;
  for (std::int64_t start = channel * size; args.needs_sums() && start < end; start += step) {
    for (std::int64_t at = start; at < start + size; at += kRun) {
      const std::int64_t count = std::min(kRun, start + size - at);
      sums = sums + sum_run(x + at, dy == nullptr ? dy : dy + at, count, pivot, start + step < end ? step : 0);
    }
  }
  const ChannelMap<A> map = args.map<A>(channel, pivot, sums, true);
  const Vec<T> centre = splat(map.centre), slope = splat(map.slope), offset = splat(map.offset), gain = splat(map.gain);
  for (std::int64_t start = channel * size; out != nullptr && start < end; start += step) {
    const std::int64_t ahead = start + step < end ? step : 0;
    for (std::int64_t at = start, left = size; left > 0; at += kLanes<T>, left -= kLanes<T>) {
      hwy::Prefetch(out + at + ahead);
      const Vec<T> value = hn::MulAdd(load(x + at, left) - centre, slope, offset);
      store(out + at, dy == nullptr ? value : hn::MulAdd(load(dy + at, left), gain, value), left);
    }
  }
}

void normalise_channel(const BatchNormArgs& args, std::int64_t channel) {
  with_floating_type(args.x.dtype, [&]<class T>(T) { normalise<T>(args, channel); });
}

}  // namespace
}  // namespace retape::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace retape::detail::cpu {

HWY_EXPORT(normalise_channel);

void normalise_channels(const BatchNormArgs& args) {
  const Shape& shape = args.x.shape;
  parallel_for(shape[1], grain_for(shape[0] * shape[2]), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t channel = begin; channel < end; ++channel) HWY_DYNAMIC_DISPATCH(normalise_channel)(args, channel);
  });
}

}  // namespace retape::detail::cpu
#endif
