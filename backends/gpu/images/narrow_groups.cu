// The output and the input's gradient of a convolution whose groups have a few channels, too few for tensor cores. A
// thread takes a strip of pixels of one channel. The images may have any strides, so nothing is copied first.

#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/images/convolution.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kStrip = 4, kBlock = 128, kPacksToScan = 4;

struct Params {
  Gather gather;  // nothing is packed
  /// Threads follow the result's order in memory, so the channel is either the fastest part of their number or comes
  /// after the strips. The other of these two divisors is 1.
  SmallDivisor inner_channels, outer_channels;
  PixelGrid strips;
  SmallDivisor phases_x, phases_y, group_width;
  int count;
  std::int64_t group_stride, result_stride, source_stride;  // in the weight, of a group and of its channels
};

/// `at.column` numbers the strips of a row, and their phases.
template <class T, bool kSlides>
__device__ __forceinline__ void compute_strip(const Params& p, int channel, Pixel at) {
  const Gather& g = p.gather;
  const int phase_y = p.phases_y.divide(at.row), phase_x = p.phases_x.divide(at.column);
  at.column *= kStrip;
  int group = channel;
  const int in_group = p.group_width.divide(group);
  const Taps rows = g.y.taps[phase_y], columns = g.x.taps[phase_x];
  const View &source = g.source.view, &weight = g.weight;
  const auto stride = static_cast<int>(source.strides[3]);
  const auto tap_stride = g.x.tap_step * static_cast<int>(weight.strides[3]);
  const int left = g.x.source(at.column) + columns.offset;
  const T* const plane =
      source.as<T>() + pixel_offset(source, {at.image, 0, left}) + group * g.source.channels * source.strides[1];
  const T* const filter =
      weight.as<T>() + group * p.group_stride + in_group * p.result_stride + columns.first * weight.strides[3];
  Floats<kStrip> sums{};
#pragma unroll 1
  for (int m = 0; m < rows.count; ++m) {
    const int y = g.y.source(at.row) + rows.offset + m * g.y.offset_step;
    if (!g.y.holds(y)) continue;
    const T* row = plane + y * source.strides[2];
    const T* factors = filter + (rows.first + m * g.y.tap_step) * weight.strides[2];
    const auto pixel = [&](int x) { return g.x.holds(left + x) ? row[x * stride] : T{}; };
    // With kSlides (stride and dilation 1), neighbouring outputs' windows overlap, so each pixel is loaded once for all
    // the taps that use it.
    constexpr int kTaps = 4, kLoads = kSlides ? kTaps + kStrip - 1 : kTaps * kStrip;
#pragma unroll 1
    for (int j = 0; j < g.source.channels; ++j, row += source.strides[1], factors += p.source_stride) {
#pragma unroll 1
      for (int done = 0; done < columns.count; done += kTaps) {
        const int taps = columns.count - done;
        T pixels[kLoads] = {}, own[kTaps] = {};
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (kSlides && i < taps + kStrip - 1) pixels[i] = pixel(done + i);
          if (!kSlides && i / kStrip < taps)
            pixels[i] = pixel((done + i / kStrip) * g.x.offset_step + i % kStrip * g.x.step);
        }
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap)
          if (tap < taps) own[tap] = factors[(done + tap) * tap_stride];
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          if (tap >= taps) continue;
#pragma unroll
          for (int i = 0; i < kStrip; ++i)
            sums[i] += to_float(pixels[kSlides ? tap + i : tap * kStrip + i]) * to_float(own[tap]);
        }
      }
    }
  }
  const float bias = g.bias ? to_float(g.bias.as<T>()[channel]) : 0;
  const std::int64_t offset = result_offset(g, at, phase_y, phase_x);
  T* const out = g.result.as<T>() + offset + channel * g.result.strides[1];
#pragma unroll
  for (int i = 0; i < kStrip; ++i) {
    if (offset >= 0 && (at.column + i) * g.x.phases + phase_x < g.x.results)
      out[i * g.x.phases * g.result.strides[3]] = from_float<T>(sums[i] + bias);
  }
}

template <class T, bool kSlides>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 6) narrow_groups_kernel(const RETAPE_GRID_CONSTANT Params p) {
  await_previous_kernel();
  if (grid_thread() >= p.count) return;
  int index = static_cast<int>(grid_thread());
  int channel = p.inner_channels.divide(index);
  Pixel at = p.strips[index];
  channel += p.outer_channels.divide(at.image);
  compute_strip<T, kSlides>(p, channel, at);
}

/// Scans a result without gaps, and computes again the strip of each element that is not finite.
template <class T>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 6) repair_kernel(const RETAPE_GRID_CONSTANT Params p, std::int64_t count) {
  constexpr int kWidth = kPackSize<T>;
  const View& result = p.gather.result;
  const std::int64_t first = (std::int64_t{blockIdx.x} * kPacksToScan * kBlock + threadIdx.x) * kWidth;
  await_previous_kernel();
  float probe = 0;  // a product with 0 is NaN unless the value is finite
  const bool is_whole = first + (kPacksToScan - 1) * kBlock * kWidth + kWidth <= count;
  if (is_whole) {
#pragma unroll
    for (int i = 0; i < kPacksToScan; ++i) {
      const Pack<T> values = load_pack<kWidth>(result.as<T>() + first + i * kBlock * kWidth);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) probe += values[e] * 0;
    }
    if (probe == 0) return;
  }
#pragma unroll 1
  for (int i = 0; i < kPacksToScan * kWidth; ++i) {
    const std::int64_t offset = first + i / kWidth * kBlock * kWidth + i % kWidth;
    if (offset >= count) return;
    if (to_float(result.as<T>()[offset]) * 0 == 0) continue;
    const auto along = [&](int axis) {
      return result.shape[axis] == 1 ? 0 : static_cast<int>(offset / result.strides[axis] % result.shape[axis]);
    };
    const int phases = p.phases_x.value(), column = along(3);
    compute_strip<T, false>(p, along(1), {along(0), along(2), column / phases / kStrip * phases + column % phases});
  }
}

Params params_of(const ConvolutionArgs& args) {
  const bool forward = args.pass == kOutput;
  const View &result = forward ? args.y : args.x, &source = forward ? args.x : args.y, &weight = args.weight;
  const auto walk = forward ? Walk::forward : Walk::backward;
  const Gather g{.source = {source, static_cast<int>(source.shape[1] / args.groups())},
                 .weight = weight,
                 .result = result,
                 .bias = args.bias,
                 .y = walk(args.windows.y),
                 .x = walk(args.windows.x)};
  const std::int64_t channels = result.shape[1], inner = result.strides[1] == 1 ? channels : 1;
  const PixelGrid strips(result.shape[0] * channels / inner, result.shape[2], ceil_div(g.x.count, kStrip) * g.x.phases);
  return {g,
          SmallDivisor(inner),
          SmallDivisor(channels / inner),
          strips,
          SmallDivisor(g.x.phases),
          SmallDivisor(g.y.phases),
          SmallDivisor(channels / args.groups()),
          strips.count * static_cast<int>(inner),
          weight.shape[0] / args.groups() * weight.strides[0],
          weight.strides[forward ? 0 : 1],
          weight.strides[forward ? 1 : 0]};
}

}  // namespace

bool fits_narrow_groups(const ConvolutionArgs& args) {
  // Threads and the offsets within a row are counted with int.
  const auto has_near_columns = [](const View& x) { return x.shape[3] * x.strides[3] < 1 << 26; };
  const View& result = args.pass == kOutput ? args.y : args.x;
  const std::int64_t threads = result.shape.product(0, 3) * (result.shape[3] / kStrip + args.windows.x.stride + 1);
  return args.pass != kWeight && threads < 1 << 30 && has_near_columns(args.pass == kOutput ? args.x : args.y) &&
         has_near_columns(args.weight);
}

void convolve_narrow_groups(const ConvolutionArgs& args) {
  const Params params = params_of(args);
  dispatch_float(args.x.dtype, [&]<class T>(T) {
    launch(params.gather.x.slides() ? narrow_groups_kernel<T, true> : narrow_groups_kernel<T, false>,
           {.grid = ceil_div(params.count, kBlock), .block = kBlock, .early = true}, params);
  });
}

void repair_groups(const ConvolutionArgs& args) {
  const Params params = params_of(args);
  const std::int64_t count = params.gather.result.shape.numel();
  dispatch_float(args.x.dtype, [&]<class T>(T) {
    launch(repair_kernel<T>,
           {.grid = ceil_div(count, kPacksToScan * kBlock * kPackSize<T>), .block = kBlock, .early = true}, params,
           count);
  });
}

}  // namespace retape::detail::gpu
