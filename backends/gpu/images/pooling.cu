// Pooling and its gradient. Each thread computes one pixel of the result, for one channel or for 16 bytes of channels,
// so neither pass needs atomics.

#include <retape/backends/gpu/images/geometry.hpp>
#include <retape/backends/gpu/images/kernels.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>

namespace retape::detail::gpu {
namespace {

/// Numbers the packs of the image that is written.
struct Places {
  Places(const View& image, int width, int columns_in_row, const Windows& windows)
      : packs(image.shape[2] / width),
        columns(columns_in_row),
        stride_y(windows.y.stride),
        stride_x(windows.x.stride),
        in_plane(image.strides[0] / width),
        count(image.shape.numel() / width),
        has_channels(image.shape[2] > width) {}
  Divisor packs;
  SmallDivisor columns, stride_y, stride_x;
  Divisor in_plane;
  std::int64_t count;
  bool has_channels;  // a pixel has several packs
};

struct Place {
  __device__ __forceinline__ Place(const Places& places, std::int64_t index, int width) : plane(index) {
    std::int64_t position = places.in_plane.divide(plane);
    channel = places.has_channels ? places.packs.divide(position) * width : 0;
    row = static_cast<int>(position);
    column = places.columns.divide(row);
  }

  /// The first element of this thread's channels.
  __device__ __forceinline__ std::int64_t start(const View& image) const { return plane * image.strides[0] + channel; }

  std::int64_t plane, channel;
  int column, row;
};

/// The outputs whose windows cover an input.
struct Readers {
  __device__ __forceinline__ Readers(const Sweep& sweep, const SmallDivisor& stride, int input)
      : first(std::max(input + sweep.padding - sweep.taps + sweep.stride, 0)), last(input + sweep.padding) {
    stride.divide(first);
    stride.divide(last);
    last = std::min(last, sweep.outputs - 1);
  }
  int first, last;
};

template <int kWidth>
struct alignas(kWidth == 1 ? 4 : 16) Winners {
  int at[kWidth];
};

/// The pixels of a row that are loaded at once.
constexpr int kRun = 3;

template <class Access>
__global__ void RETAPE_LAUNCH_BOUNDS(256, 4) pool_kernel(const RETAPE_GRID_CONSTANT PoolArgs args, Places places) {
  using A = typename Access::Value;
  constexpr int kWidth = Access::kWidth;
  const Sweep &y = args.windows.y, &x = args.windows.x;
  await_previous_kernel();
  for (std::int64_t index = grid_thread(); index < places.count; index += grid_threads()) {
    const Place place(places, index, kWidth);
    const Covered rows = y.covered(place.row), columns = x.covered(place.column);
    std::array<A, kWidth> results;
    Winners<kWidth> winners;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      results[e] = args.average ? 0 : -INFINITY;
      winners.at[e] = rows.begin * x.inputs + columns.begin;
    }
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
      for (int column = columns.begin; column < columns.end; column += kRun) {
        const int first = row * x.inputs + column;
        const std::int64_t offset = place.start(args.x) + first * args.x.strides[1];
        typename Access::Loaded run[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          run[i] = Access::load(elements(args.x), column + i < columns.end ? offset + i * args.x.strides[1] : offset);
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (column + i >= columns.end) break;
#pragma unroll
          for (int e = 0; e < kWidth; ++e) {
            if (args.average) {
              results[e] += run[i][e];
            } else if (beats(run[i][e], results[e])) {
              results[e] = run[i][e];
              winners.at[e] = first + i;
            }
          }
        }
      }
    }
#pragma unroll
    for (int e = 0; e < kWidth; ++e)
      if (args.average) results[e] /= static_cast<A>(args.windows.taps());
    Access::store(elements(args.y), index * kWidth, results);
    if (args.winners) args.winners.as<Winners<kWidth>>()[index] = winners;
  }
}

template <class Access>
__global__ void RETAPE_LAUNCH_BOUNDS(256, 4) unpool_kernel(const RETAPE_GRID_CONSTANT PoolArgs args, Places places) {
  using A = typename Access::Value;
  constexpr int kWidth = Access::kWidth;
  const Sweep &y = args.windows.y, &x = args.windows.x;
  await_previous_kernel();
  for (std::int64_t index = grid_thread(); index < places.count; index += grid_threads()) {
    const Place place(places, index, kWidth);
    const int position = place.row * x.inputs + place.column;
    const Readers rows(y, places.stride_y, place.row), columns(x, places.stride_x, place.column);
    std::array<A, kWidth> sums{};
#pragma unroll 1
    for (int row = rows.first; row <= rows.last; ++row) {
#pragma unroll 1
      for (int column = columns.first; column <= columns.last; ++column) {
        const std::int64_t offset = place.start(args.y) + (row * x.outputs + column) * args.y.strides[1];
        const auto dy = Access::load(elements(args.y), offset);
        const auto winners = args.average
                                 ? Winners<kWidth>{}
                                 : args.winners.as<Winners<kWidth>>()[static_cast<std::uint64_t>(offset) / kWidth];
#pragma unroll
        for (int e = 0; e < kWidth; ++e)
          if (args.average || winners.at[e] == position) sums[e] += dy[e];
      }
    }
#pragma unroll
    for (int e = 0; e < kWidth; ++e)
      if (args.average) sums[e] /= static_cast<A>(args.windows.taps());
    Access::store(elements(args.x), index * kWidth, sums);
  }
}

}  // namespace

void pool_images(const PoolArgs& args) {
  dispatch_packs(args.x.dtype, args.x.shape[2], {args.x, args.y}, [&](auto access) {
    const Places places(args.y, access.kWidth, args.windows.x.outputs, args.windows);
    launch(pool_kernel<decltype(access)>, one_thread_each(places.count), args, places);
  });
}

void unpool_images(const PoolArgs& args) {
  dispatch_packs(args.x.dtype, args.x.shape[2], {args.x, args.y}, [&](auto access) {
    const Places places(args.x, access.kWidth, args.windows.x.inputs, args.windows);
    launch(unpool_kernel<decltype(access)>, one_thread_each(places.count), args, places);
  });
}

}  // namespace retape::detail::gpu
