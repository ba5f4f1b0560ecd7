#include <hwy/cache_control.h>

#include <retape/backends/cpu/images/kernels.hpp>
#include <retape/backends/cpu/parallel.hpp>
#include <retape/core/allocator.hpp>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "retape/backends/cpu/images/batch_norm.cpp"
#include <hwy/foreach_target.h>

#include <retape/backends/cpu/simd-inl.hpp>

HWY_BEFORE_NAMESPACE();
namespace retape::detail::cpu::HWY_NAMESPACE {
namespace {

/// Short enough to stay in the first-level cache, and to be summed in f32.
constexpr std::int64_t kRun = 1024;

/// Sums the deviations of a run from a centre near its own values, which avoids cancellation, and then shifts the sums
/// to the channel's pivot in f64. `ahead` is the distance to the channel's next plane, which is prefetched because the
/// hardware would not predict that jump.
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
  return ChannelSums{sum_lanes(plain), sum_lanes(weighted)}.moved(centre - pivot, count, dy != nullptr);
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

/// Rows and columns [begin, end) of a matrix.
struct Part {
  std::int64_t row_begin, row_end, column_begin, column_end;
};

/// For channels-last images and tiny planes, x is seen as a matrix with a row for each batch item, and vectors run
/// along the rows. This adds a part's rows to each column's sums. Each block of rows is summed as deviations from
/// its first row, which avoids cancellation.
template <class T>
void sum_rows(const BatchNormArgs& args, const Part& part, ChannelSums* sums) {
  using A = Accumulator<T>;
  constexpr std::int64_t kRows = 64;
  const std::int64_t width = args.x.shape.product(1, 3);
  const T* x = args.x.as<T>();
  const T* dy = args.dy.as<T>();
  for (std::int64_t first = part.row_begin; first < part.row_end; first += kRows) {
    const std::int64_t rows = std::min(kRows, part.row_end - first);
    for (std::int64_t column = part.column_begin; column < part.column_end; column += kLanes<T>) {
      const std::int64_t left = part.column_end - column, start = first * width + column;
      const Vec<T> centre = load(x + start, left);
      Vec<T> plain = splat(A{0}), weighted = plain;
      for (std::int64_t at = start; at < start + rows * width; at += width) {
        const Vec<T> deviation = load(x + at, left) - centre, term = dy == nullptr ? deviation : load(dy + at, left);
        plain += term;
        weighted = hn::MulAdd(term, deviation, weighted);
      }
      std::array<A, kLanes<T>> plains, weighteds;
      store(plains.data(), plain);
      store(weighteds.data(), weighted);
      for (std::int64_t i = 0; i < std::min(left, kLanes<T>); ++i) {
        const double shift = static_cast<A>(x[start + i]) - args.pivot<T, A>((column + i) / args.x.shape[2]);
        sums[column + i] = sums[column + i] + ChannelSums{plains[i], weighteds[i]}.moved(shift, rows, dy != nullptr);
      }
    }
  }
}

/// `maps` is [4, width], with the members of ChannelMap.
template <class T>
void map_rows(const BatchNormArgs& args, const Part& part, const Accumulator<T>* maps) {
  const std::int64_t width = args.x.shape.product(1, 3);
  for (std::int64_t row = part.row_begin; row < part.row_end; ++row) {
    for (std::int64_t column = part.column_begin; column < part.column_end; column += kLanes<T>) {
      const std::int64_t left = part.column_end - column, at = row * width + column;
      const auto* map = maps + column;
      Vec<T> value = hn::MulAdd(load(args.x.as<T>() + at, left) - load(map, left), load(map + width, left),
                                load(map + 2 * width, left));
      if (args.dy) value = hn::MulAdd(load(args.dy.as<T>() + at, left), load(map + 3 * width, left), value);
      store(args.out.as<T>() + at, value, left);
    }
  }
}

template <class T>
void normalise_by_rows(const BatchNormArgs& args) {
  using A = Accumulator<T>;
  const std::int64_t rows = args.x.shape[0], channels = args.x.shape[1], positions = args.x.shape[2],
                     width = channels * positions;
  // With few, long rows, each thread keeps its own channels through all three steps, and so their sums in its cache.
  const bool by_channels = rows <= 16 && width >= 1024;
  const std::int64_t parts = args.needs_sums() ? (by_channels ? 1 : thread_count()) : 0;
  const Buffer scratch(Device::cpu(), parts * width * sizeof(ChannelSums)), maps(Device::cpu(), 4 * width * sizeof(A));
  auto* const sums = scratch.data<ChannelSums>();
  const auto find_maps = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t channel = begin; channel < end; ++channel) {
      ChannelSums total;
      for (std::int64_t part = 0; part < parts; ++part)
        for (std::int64_t i = 0; i < positions; ++i) total = total + sums[part * width + channel * positions + i];
      const ChannelMap<A> map = args.map<A>(channel, args.pivot<T, A>(channel), total, true);
      for (std::int64_t at = channel * positions; const A member : {map.centre, map.slope, map.offset, map.gain})
        std::fill_n(maps.data<A>() + std::exchange(at, at + width), positions, member);
    }
  };
  if (by_channels) {
    return parallel_for(channels, grain_for(rows * positions + 32), [&](std::int64_t begin, std::int64_t end) {
      const Part part{0, rows, begin * positions, end * positions};
      if (parts > 0) {
        std::fill(sums + part.column_begin, sums + part.column_end, ChannelSums{});
        sum_rows<T>(args, part, sums);
      }
      find_maps(begin, end);
      if (args.out) map_rows<T>(args, part, maps.data<A>());
    });
  }
  std::fill_n(sums, parts * width, ChannelSums{});
  parallel_for(parts > 0 ? rows : 0, grain_for(width), [&](std::int64_t begin, std::int64_t end, int part) {
    sum_rows<T>(args, {begin, end, 0, width}, sums + part * width);
  });
  parallel_for(channels, grain_for(32), find_maps);
  parallel_for(args.out ? rows : 0, grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    map_rows<T>(args, {begin, end, 0, width}, maps.data<A>());
  });
}

void normalise_rows(const BatchNormArgs& args) {
  with_floating_type(args.x.dtype, [&]<class T>(T) { normalise_by_rows<T>(args); });
}

}  // namespace
}  // namespace retape::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace retape::detail::cpu {

HWY_EXPORT(normalise_channel);
HWY_EXPORT(normalise_rows);

void normalise_channels(const BatchNormArgs& args) {
  const Shape& shape = args.x.shape;
  constexpr std::int64_t kTinyPlane = 16;
  if (shape[2] == 1 || (shape[2] < kTinyPlane && shape[2] <= 2 * shape[0]))
    return HWY_DYNAMIC_DISPATCH(normalise_rows)(args);
  parallel_for(shape[1], grain_for(shape[0] * (shape[2] + 32) + 128), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t channel = begin; channel < end; ++channel) HWY_DYNAMIC_DISPATCH(normalise_channel)(args, channel);
  });
}

}  // namespace retape::detail::cpu
#endif
