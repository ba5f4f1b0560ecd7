// Every thread gathers one result, so nothing here needs atomics and every sum has a fixed order.

#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/elements.hpp>
#include <retape/core/kernels/images.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kBlock = 256;

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class F>
void dispatch_floating(DType dtype, const F& function) {
  if (dtype == f64) function(double{});
  else dispatch_float(dtype, function);
}

/// Element `index` of planes that have `size` elements in rows of `width`.
struct Place {
  __device__ Place(std::int64_t index, int size, int width)
      : plane(index / size),
        position(static_cast<int>(index - plane * size)),
        row(position / width),
        column(position - row * width) {}
  std::int64_t plane;
  int position, row, column;
};

/// The output whose window has this tap on this input, or -1.
__device__ __forceinline__ int reader(const Sweep& sweep, int input, int tap) {
  const int distance = input - sweep.source(0, tap), output = sweep.stride == 1 ? distance : distance / sweep.stride;
  return distance >= 0 && output * sweep.stride == distance && output < sweep.outputs ? output : -1;
}

/// Calls visit(tap, output) for each window that covers the place.
template <class Visit>
__device__ __forceinline__ void for_each_reader(const Windows& windows, const Place& place, const Visit& visit) {
  for (int i = 0; i < windows.y.taps; ++i) {
    const int row = reader(windows.y, place.row, i);
    for (int j = 0; row >= 0 && j < windows.x.taps; ++j) {
      const int column = reader(windows.x, place.column, j);
      if (column >= 0) visit(i * windows.x.taps + j, row * windows.x.outputs + column);
    }
  }
}

template <class T>
__global__ void unfold_kernel(T* patches, const T* planes, Windows windows, std::int64_t count) {
  await_previous_kernel();
  for (std::int64_t index = grid_thread(); index < count; index += grid_threads()) {
    const Place place(index, windows.outputs(), windows.x.outputs);
    const T* plane = planes + place.plane * windows.inputs();
    T* out = patches + place.plane * windows.taps() * windows.outputs() + place.position;
    for (int i = 0; i < windows.y.taps; ++i) {
      const int row = windows.y.source(place.row, i);
      for (int j = 0; j < windows.x.taps; ++j, out += windows.outputs()) {
        const int column = windows.x.source(place.column, j);
        *out = windows.y.holds(row) && windows.x.holds(column) ? plane[row * windows.x.inputs + column] : T{};
      }
    }
  }
}

template <class T>
__global__ void fold_kernel(T* planes, const Wide<T>* patches, Windows windows, std::int64_t count) {
  await_previous_kernel();
  for (std::int64_t index = grid_thread(); index < count; index += grid_threads()) {
    const Place place(index, windows.inputs(), windows.x.inputs);
    Wide<T> sum = 0;
    for_each_reader(windows, place, [&](int tap, int output) {
      sum += patches[(place.plane * windows.taps() + tap) * windows.outputs() + output];
    });
    planes[index] = static_cast<T>(sum);
  }
}

template <class T>
__global__ void max_pool_kernel(T* out, int* winners, const T* x, Windows windows, std::int64_t count) {
  await_previous_kernel();
  for (std::int64_t index = grid_thread(); index < count; index += grid_threads()) {
    const Place place(index, windows.outputs(), windows.x.outputs);
    const T* plane = x + place.plane * windows.inputs();
    int winner = -1;
    Wide<T> largest = 0;
    for (int i = 0; i < windows.y.taps; ++i) {
      for (int j = 0; j < windows.x.taps; ++j) {
        const int at = windows.y.nearest(place.row, i) * windows.x.inputs + windows.x.nearest(place.column, j);
        const auto value = static_cast<Wide<T>>(plane[at]);
        if (winner >= 0 && !beats(value, largest)) continue;
        winner = at;
        largest = value;
      }
    }
    out[index] = plane[winner];
    if (winners != nullptr) winners[index] = winner;
  }
}

template <class T>
__global__ void max_pool_backward_kernel(T* dx, const T* dy, const int* winners, Windows windows, std::int64_t count) {
  await_previous_kernel();
  for (std::int64_t index = grid_thread(); index < count; index += grid_threads()) {
    const Place place(index, windows.inputs(), windows.x.inputs);
    Wide<T> sum = 0;
    for_each_reader(windows, place, [&](int /*tap*/, int output) {
      const std::int64_t at = place.plane * windows.outputs() + output;
      if (winners[at] == place.position) sum += static_cast<Wide<T>>(dy[at]);
    });
    dx[index] = static_cast<T>(sum);
  }
}

/// Visits this thread's share of a channel, which the blocks along y divide among them.
template <class Visit>
__device__ __forceinline__ void for_each_in_channel(const View& x, std::int64_t channel, const Visit& visit) {
  const std::int64_t size = x.shape[2], step = std::int64_t{gridDim.y} * blockDim.x;
  const std::int64_t first = std::int64_t{blockIdx.y} * blockDim.x + threadIdx.x;
  const std::int64_t item_step = step / size, position_step = step % size;
  for (std::int64_t item = first / size, position = first % size; item < x.shape[0];) {
    visit((item * x.shape[1] + channel) * size + position);
    position += position_step;
    item += item_step + (position >= size ? 1 : 0);
    position -= position >= size ? size : 0;
  }
}

/// Writes partials [channels, blocks along y].
template <class T>
__global__ void channel_sums_kernel(ChannelSums* partials, BatchNormArgs args) {
  await_previous_kernel();
  for (std::int64_t channel = blockIdx.x; channel < args.x.shape[1]; channel += gridDim.x) {
    const double pivot = args.pivot<T, Wide<T>>(channel);
    ChannelSums sums;
    for_each_in_channel(args.x, channel, [&](std::int64_t at) {
      const double deviation = static_cast<Wide<T>>(args.x.as<T>()[at]) - pivot;
      const double term = args.dy ? static_cast<Wide<T>>(args.dy.as<T>()[at]) : deviation;
      sums = sums + ChannelSums{term, term * deviation};
    });
    sums = {block_reduce(sums.plain, Sum{}, 0.0), block_reduce(sums.weighted, Sum{}, 0.0)};
    if (threadIdx.x == 0) partials[channel * gridDim.y + blockIdx.y] = sums;
  }
}

template <class T>
__global__ void channel_map_kernel(const ChannelSums* partials, BatchNormArgs args) {
  using A = Wide<T>;
  await_previous_kernel();
  for (std::int64_t channel = blockIdx.x; channel < args.x.shape[1]; channel += gridDim.x) {
    ChannelSums sums;
    for (unsigned part = lane_id(); args.needs_sums() && part < gridDim.y; part += kWarpSize) {
      sums = sums + partials[channel * gridDim.y + part];
    }
    const bool publish = blockIdx.y == 0 && threadIdx.x == 0;
    const ChannelMap<A> map = args.map<A>(channel, args.pivot<T, A>(channel), warp_reduce(sums, Sum{}), publish);
    if (!args.out) continue;
    for_each_in_channel(args.x, channel, [&](std::int64_t at) {
      A value = (static_cast<A>(args.x.as<T>()[at]) - map.centre) * map.slope + map.offset;
      if (args.dy) value += static_cast<A>(args.dy.as<T>()[at]) * map.gain;
      args.out.as<T>()[at] = static_cast<T>(value);
    });
  }
}

class Images final : public ImageKernels {
 public:
  std::int64_t convolution_scratch_bytes() const override { return std::int64_t{256} << 20U; }

  void unfold(const View& patches, const View& planes, const Windows& windows) override {
    const std::int64_t count = patches.shape.numel() / windows.taps();
    dispatch_floating(planes.dtype, [&](auto zero) {
      using T = decltype(zero);
      launch(unfold_kernel<T>, one_thread_each(count), patches.as<T>(), planes.as<T>(), windows, count);
    });
  }

  void fold(const View& planes, const View& patches, const Windows& windows) override {
    const std::int64_t count = planes.shape.numel();
    dispatch_floating(planes.dtype, [&](auto zero) {
      using T = decltype(zero);
      launch(fold_kernel<T>, one_thread_each(count), planes.as<T>(), patches.as<Wide<T>>(), windows, count);
    });
  }

  void max_pool(const View& out, const View& winners, const View& x, const Windows& windows) override {
    const std::int64_t count = out.shape.numel();
    dispatch_floating(x.dtype, [&](auto zero) {
      using T = decltype(zero);
      launch(max_pool_kernel<T>, one_thread_each(count), out.as<T>(), winners.as<int>(), x.as<T>(), windows, count);
    });
  }

  void max_pool_backward(const View& dx, const View& dy, const View& winners, const Windows& windows) override {
    const std::int64_t count = dx.shape.numel();
    dispatch_floating(dy.dtype, [&](auto zero) {
      using T = decltype(zero);
      launch(max_pool_backward_kernel<T>, one_thread_each(count), dx.as<T>(), dy.as<T>(), winners.as<int>(), windows,
             count);
    });
  }

  void batch_norm(const BatchNormArgs& args) override {
    constexpr int kBlocksToFillAProcessor = 8;
    const std::int64_t channels = args.x.shape[1];
    const std::int64_t parts = std::min(ceil_div(properties().multiprocessors * kBlocksToFillAProcessor, channels),
                                        ceil_div(args.x.shape[0] * args.x.shape[2], kBlock));
    const LaunchConfig config{.grid = {capped_blocks(channels), parts}, .block = kBlock, .early = true};
    const Buffer scratch(current_device(), channels * parts * sizeof(ChannelSums));
    auto* partials = scratch.data<ChannelSums>();
    dispatch_floating(args.x.dtype, [&](auto zero) {
      using T = decltype(zero);
      if (args.needs_sums()) launch(channel_sums_kernel<T>, config, partials, args);
      launch(channel_map_kernel<T>, config, partials, args);
    });
  }
};

}  // namespace

ImageKernels& image_kernels() {
  static Images kernels;
  return kernels;
}

}  // namespace retape::detail::gpu
