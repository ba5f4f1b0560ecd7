#include <algorithm>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/images/kernels.hpp>
#include <retape/backends/cpu/parallel.hpp>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "retape/backends/cpu/images/pooling.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// The loops are plain, and compiled for each instruction set so that the compiler can use its widest vectors.
HWY_BEFORE_NAMESPACE();
namespace retape::detail::cpu::HWY_NAMESPACE {
namespace {

/// Calls visit(plane, begin, end) for ranges of output rows, so that the threads can share even a single image.
template <class Visit>
void for_each_band(const PoolArgs& args, const Visit& visit) {
  const std::int64_t rows = args.windows.y.outputs, cost = args.windows.taps() * args.y.shape.product(1, 3) / rows;
  parallel_for(args.x.shape[0] * rows, grain_for(cost), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t plane = begin / rows; plane * rows < end; ++plane)
      visit(plane, static_cast<int>(std::max(begin - plane * rows, std::int64_t{0})),
            static_cast<int>(std::min(end - plane * rows, rows)));
  });
}

template <class Visit>
void for_each_plane(const PoolArgs& args, const Visit& visit) {
  const std::int64_t cost = args.windows.taps() * args.y.shape.product(1, 3);
  parallel_for(args.x.shape[0], grain_for(cost), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t plane = begin; plane < end; ++plane) visit(plane);
  });
}

template <class A, class T>
void add_run(A* sums, const T* terms, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) sums[i] += static_cast<A>(terms[i]);
}

/// Max pooling of channels-first planes. A table of each tap's input position for every output turns the many short
/// loops over windows into one long, branchless loop for each tap.
template <class T>
void maxima_of_planes(const PoolArgs& args) {
  const Windows& windows = args.windows;
  using A = Accumulator<T>;
  const int size = windows.outputs();
  std::vector<int> places;
  for (int tap = 0; tap < windows.taps(); ++tap) {
    for (int row = 0; row < windows.y.outputs; ++row) {
      const int start = windows.y.nearest(row, tap / windows.x.taps) * windows.x.inputs;
      for (int column = 0; column < windows.x.outputs; ++column) {
        places.push_back(start + windows.x.nearest(column, tap % windows.x.taps));
      }
    }
  }
  for_each_plane(args, [&](std::int64_t plane) HWY_ATTR {
    std::vector<int> spare(args.winners ? 0 : size);
    int* winner = args.winners ? args.winners.as<int>() + plane * size : spare.data();
    const T* in = args.x.as<T>() + plane * windows.inputs();
    T* largest = args.y.as<T>() + plane * size;
    std::copy_n(places.data(), size, winner);
    for (int i = 0; i < size; ++i) largest[i] = in[winner[i]];
    for (std::int64_t tap = 1; tap < windows.taps(); ++tap) {
      const int* place = places.data() + tap * size;
      const int count = size;
#pragma omp simd
      for (int i = 0; i < count; ++i) {
        const int at = place[i], before = winner[i];
        const auto value = static_cast<A>(in[at]), so_far = static_cast<A>(largest[i]);
        const bool wins = beats(value, so_far);
        largest[i] = static_cast<T>(wins ? value : so_far);
        winner[i] = wins ? at : before;
      }
    }
  });
}

/// largest[i] = the maximum of `so_far[i * kStep]` and `values[i * kStride]`.
template <int kStep, int kStride, class A, class T>
HWY_INLINE void raise(A* largest, const A* so_far, const T* values, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const A value = static_cast<A>(values[i * kStride]), before = so_far[i * kStep];
    const A larger = value > before ? value : before;
    largest[i] = value != value ? value : larger;
  }
}

/// Max pooling of long channels-first rows, without the winners: down the window's rows, and then along them. A stride
/// that is known at compile time turns gathers into shuffles.
template <class T, int kStride>
void maxima_of_rows(const PoolArgs& args) {
  using A = Accumulator<T>;
  const Sweep &y = args.windows.y, &x = args.windows.x;
  const bool reads_in_place = std::is_same_v<T, A> && y.taps == 1 && x.padding == 0;
  for_each_band(args, [&](std::int64_t plane, int begin, int end) HWY_ATTR {
    thread_local std::vector<A> scratch;
    const std::int64_t padded = x.inputs + 2 * std::int64_t{x.padding};
    scratch.resize(padded + x.outputs);
    const T* image = args.x.as<T>() + plane * args.x.strides[0];
    for (int output = begin; output < end; ++output) {
      const Covered rows = y.covered(output);
      const A* line = reads_in_place ? reinterpret_cast<const A*>(image + rows.begin * x.inputs) : scratch.data();
      if (!reads_in_place) {
        A* inside = std::fill_n(scratch.data(), padded, -INFINITY) - padded + x.padding;
        for (int row = rows.begin; row < rows.end; ++row) raise<1, 1>(inside, inside, image + row * x.inputs, x.inputs);
      }
      T* out = args.y.as<T>() + plane * args.y.strides[0] + output * x.outputs;
      A* largest = std::is_same_v<T, A> ? reinterpret_cast<A*>(out) : scratch.data() + padded;
      raise<kStride, kStride>(largest, line, line + std::min(x.taps - 1, 1), x.outputs);
      for (int tap = 2; tap < x.taps; ++tap) raise<1, kStride>(largest, largest, line + tap, x.outputs);
      if (!std::is_same_v<T, A>) convert_run(out, args.y.dtype, 1, largest, dtype_of<A>(), 1, x.outputs);
    }
  });
}

/// NaN is tracked apart, which lets the compiler find the maximum without a branch.
template <class T>
HWY_INLINE int winner_of_window(const T* plane, int width, Covered rows, Covered columns) {
  int winner = rows.begin * width + columns.begin, last_nan = -1;
  Accumulator<T> largest = -INFINITY;
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int position = row * width + columns.begin; position < row * width + columns.end; ++position) {
      const auto value = static_cast<Accumulator<T>>(plane[position]);
      winner = std::max(winner, position * static_cast<int>(value > largest));
      largest = std::max(largest, value);
      if (std::isnan(value)) last_nan = position;
    }
  }
  return last_nan < 0 ? winner : last_nan;
}

/// Max pooling over Sweeps or Resizings, one window at a time.
template <class T, class Axis>
void maxima_of_pixels(const PoolArgs& args, const Axis& y, const Axis& x) {
  using A = Accumulator<T>;
  const Windows& windows = args.windows;
  const std::vector<Covered> all_rows = all_covered(y), all_columns = all_covered(x);
  for_each_band(args, [&](std::int64_t plane, int begin, int end) HWY_ATTR {
    const std::int64_t channels = args.x.shape[2];
    thread_local std::vector<int> spare;
    spare.resize(channels);
    const T* image = args.x.as<T>() + plane * args.x.strides[0];
    for (int output = begin * windows.x.outputs; output < end * windows.x.outputs; ++output) {
      const std::int64_t at = plane * args.y.strides[0] + output * channels;
      int* winner = args.winners ? args.winners.as<int>() + at : spare.data();
      T* largest = args.y.as<T>() + at;
      const Covered rows = all_rows[output / x.outputs], columns = all_columns[output % x.outputs];
      if (channels == 1) {
        *winner = winner_of_window(image, x.inputs, rows, columns);
        *largest = image[*winner];
        continue;
      }
      std::fill_n(winner, channels, rows.begin * windows.x.inputs + columns.begin);
      std::copy_n(image + *winner * channels, channels, largest);
      for (int row = rows.begin; row < rows.end; ++row) {
        for (int column = columns.begin; column < columns.end; ++column) {
          const int position = row * windows.x.inputs + column;
          const T* in = image + position * channels;
          if (!args.winners) {
#pragma omp simd
            for (std::int64_t i = 0; i < channels; ++i) {
              const auto value = static_cast<A>(in[i]), so_far = static_cast<A>(largest[i]);
              largest[i] = static_cast<T>(beats(value, so_far) ? value : so_far);
            }
            continue;
          }
#pragma omp simd
          for (std::int64_t i = 0; i < channels; ++i) {
            const auto value = static_cast<A>(in[i]), so_far = static_cast<A>(largest[i]);
            const int before = winner[i];
            const bool wins = beats(value, so_far);
            largest[i] = static_cast<T>(wins ? value : so_far);
            winner[i] = wins ? position : before;
          }
        }
      }
    }
  });
}

/// Calls visit(output, input) for each pair of elements of one row that a window relates.
template <class Visit>
void for_each_in_row(const Sweep& sweep, std::int64_t channels, const Visit& visit) {
  for (int tap = 0; tap < sweep.taps; ++tap) {
    const std::int64_t first = sweep.source(0, tap), stride = sweep.stride;
    const std::int64_t begin = ceil_div(std::max<std::int64_t>(-first, 0), stride);
    const std::int64_t end = std::min<std::int64_t>(ceil_div(sweep.inputs - first, stride), sweep.outputs);
    for (std::int64_t output = begin; channels == 1 && output < end; ++output) visit(output, first + output * stride);
    for (std::int64_t output = begin; channels > 1 && output < end; ++output) {
#pragma omp simd
      for (std::int64_t i = 0; i < channels; ++i)
        visit(output * channels + i, (first + output * stride) * channels + i);
    }
  }
}

/// Sums the rows of a window first, which are contiguous in either order of memory.
template <class T>
void averages(const PoolArgs& args) {
  using A = Accumulator<T>;
  const Windows& windows = args.windows;
  const std::int64_t channels = args.x.shape[2], width = windows.x.inputs * channels,
                     results = windows.x.outputs * channels;
  for_each_band(args, [&](std::int64_t plane, int begin, int end) HWY_ATTR {
    std::vector<A> columns(width), sums(results);
    const auto taps = static_cast<A>(windows.taps());
    for (int output = begin; output < end; ++output) {
      std::ranges::fill(columns, A{0});
      std::ranges::fill(sums, A{0});
      const Covered rows = windows.y.covered(output);
      for (int row = rows.begin; row < rows.end; ++row)
        add_run(columns.data(), args.x.as<T>() + plane * args.x.strides[0] + row * width, width);
      for_each_in_row(
          windows.x, channels,
          [out = sums.data(), in = columns.data()](std::int64_t to, std::int64_t from) { out[to] += in[from]; });
      T* out = args.y.as<T>() + plane * args.y.strides[0] + output * results;
#pragma omp simd
      for (std::int64_t i = 0; i < results; ++i) out[i] = static_cast<T>(sums[i] / taps);
    }
  });
}

/// Each plane is summed in the accumulator type, and rounded once.
template <class T>
void unpool(const PoolArgs& args) {
  using A = Accumulator<T>;
  const Windows& windows = args.windows;
  const std::int64_t channels = args.x.shape[2], width = windows.x.inputs * channels, size = args.x.strides[0];
  for_each_plane(args, [&](std::int64_t plane) HWY_ATTR {
    std::vector<A> sums(size), columns(args.average ? width : 0);
    const T* dy = args.y.as<T>() + plane * args.y.strides[0];
    for (int output = 0; args.average && output < windows.y.outputs; ++output, dy += windows.x.outputs * channels) {
      std::ranges::fill(columns, A{0});
      const A share = 1 / static_cast<A>(windows.taps());
      for_each_in_row(windows.x, channels, [=, out = columns.data()](std::int64_t from, std::int64_t to) {
        out[to] += static_cast<A>(dy[from]) * share;
      });
      const Covered rows = windows.y.covered(output);
      for (int row = rows.begin; row < rows.end; ++row) add_run(sums.data() + row * width, columns.data(), width);
    }
    for (std::int64_t at = 0; !args.average && at < args.y.strides[0]; at += channels) {
      const int* winner = args.winners.as<int>() + plane * args.y.strides[0] + at;
      for (std::int64_t i = 0; i < channels; ++i) sums[winner[i] * channels + i] += static_cast<A>(dy[at + i]);
    }
    convert_run(args.x.as<T>() + plane * size, args.x.dtype, 1, sums.data(), dtype_of<A>(), 1, size);
  });
}

void pool_planes(const PoolArgs& args) {
  with_floating_type(args.x.dtype, [&]<class T>(T) {
    if (args.average) averages<T>(args);
    else if (args.resizes) maxima_of_pixels<T>(args, args.rows, args.columns);
    else if (args.x.shape[2] > 1) maxima_of_pixels<T>(args, args.windows.y, args.windows.x);
    else if (args.winners || args.windows.x.outputs < 16 || args.windows.x.stride > 4) maxima_of_planes<T>(args);
    else
      std::array{maxima_of_rows<T, 1>, maxima_of_rows<T, 2>, maxima_of_rows<T, 3>,
                 maxima_of_rows<T, 4>}[args.windows.x.stride - 1](args);
  });
}

void unpool_planes(const PoolArgs& args) {
  with_floating_type(args.x.dtype, [&]<class T>(T) { unpool<T>(args); });
}

}  // namespace
}  // namespace retape::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace retape::detail::cpu {

HWY_EXPORT(pool_planes);
HWY_EXPORT(unpool_planes);

void pool_images(const PoolArgs& args) { HWY_DYNAMIC_DISPATCH(pool_planes)(args); }
void unpool_images(const PoolArgs& args) { HWY_DYNAMIC_DISPATCH(unpool_planes)(args); }

}  // namespace retape::detail::cpu
#endif
