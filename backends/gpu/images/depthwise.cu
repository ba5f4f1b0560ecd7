// A depthwise convolution is bound by memory and gives tensor cores nothing to do. A thread takes 16 bytes of channels
// along a strip of pixels. Where neighbouring taps lie on neighbouring pixels, it loads each pixel once for several
// taps.

#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/images/convolution.hpp>
#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kStrip = 4, kBlock = 128;
/// A run is up to this many consecutive taps of a window's row, whose source pixels are loaded together.
constexpr int kRun = 3;

/// Calls the function with the length of the next run as a constant, given how many taps are left.
template <class F>
__device__ __forceinline__ void with_run(int taps, const F& function) {
  if (taps >= kRun) function(std::integral_constant<int, kRun>{});
  else if (taps == 2) function(std::integral_constant<int, 2>{});
  else function(std::integral_constant<int, 1>{});
}

/// The source pixels under a run of taps, for each pixel of a strip.
template <class T, bool kSlides, int kTaps>
struct Window {
  static constexpr int kSize = kSlides ? kStrip + kTaps - 1 : kStrip * kTaps;
  Pack<T> packs[kSize];

  /// `first` is the position of the first tap of the strip's first pixel.
  __device__ __forceinline__ Window(const T* row, std::int64_t stride, const Walk& walk, int first) {
    row += first * stride;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int x = kSlides ? i : i / kTaps * walk.step + i % kTaps * walk.offset_step;
      packs[i] = {};
      if (walk.holds(first + x)) packs[i] = load_pack<kPackSize<T>>(row + x * stride);
    }
  }
  __device__ __forceinline__ const Pack<T>& at(int pixel, int tap) const {
    return packs[kSlides ? pixel + tap : pixel * kTaps + tap];
  }
};

/// Numbers the strips with rows varying fastest, so that a block finds the rows above and below in its L1 cache.
struct Strips {
  Strips(std::int64_t images, const Walk& y, const Walk& x) : grid(images, ceil_div(x.count, kStrip), y.count) {}

  constexpr Pixel operator[](int index) const {
    const Pixel turned = grid[index];
    return {turned.image, turned.column, turned.row * kStrip};
  }
  PixelGrid grid;
};

struct GatherParams {
  Gather gather;  // the weight is [1, channels, height, width], and the result is packed
  Strips strips;
  SmallDivisor packs, phases_x, phases_y;
  int count;
};

template <class T, bool kSlides>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 4) depthwise_gather(const RETAPE_GRID_CONSTANT GatherParams p) {
  constexpr int kWidth = kPackSize<T>;
  const Gather& g = p.gather;
  await_previous_kernel();
  if (grid_thread() >= p.count) return;
  int index = static_cast<int>(grid_thread());
  const int channel = p.packs.divide(index) * kWidth;
  const int phase_x = p.phases_x.divide(index), phase_y = p.phases_y.divide(index);
  const Pixel at = p.strips[index];
  const Taps rows = g.y.taps[phase_y], columns = g.x.taps[phase_x];

  Floats<kWidth> sums[kStrip] = {};
#pragma unroll 1
  for (int m = 0; m < rows.count; ++m) {
    const int y = g.y.source(at.row) + rows.offset + m * g.y.offset_step;
    if (!g.y.holds(y)) continue;
    const T* row = g.source.view.as<T>() + pixel_offset(g.source.view, {at.image, y, 0}) + channel;
    const T* weights =
        g.weight.as<T>() + pixel_offset(g.weight, {0, rows.first + m * g.y.tap_step, columns.first}) + channel;
#pragma unroll 1
    for (int done = 0; done < columns.count; done += kRun) {
      with_run(columns.count - done, [&](auto run) {
        constexpr int kTaps = decltype(run)::value;
        const Window<T, kSlides, kTaps> window(row, g.source.view.strides[3], g.x,
                                               g.x.source(at.column) + columns.offset + done * g.x.offset_step);
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          const Pack<T> factors = load_pack<kWidth>(weights + (done + tap) * g.x.tap_step * g.weight.strides[3]);
#pragma unroll
          for (int i = 0; i < kStrip * kWidth; ++i)
            sums[i / kWidth][i % kWidth] += window.at(i / kWidth, tap)[i % kWidth] * factors[i % kWidth];
        }
      });
    }
  }
  if (g.bias) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      const float bias = to_float(g.bias.as<T>()[std::min(channel + e, g.groups - 1)]);
#pragma unroll
      for (int i = 0; i < kStrip; ++i) sums[i][e] += bias;
    }
  }
  const std::int64_t offset = result_offset(g, at, phase_y, phase_x);
#pragma unroll
  for (int i = 0; i < kStrip; ++i) {
    if (offset >= 0 && (at.column + i) * g.x.phases + phase_x < g.x.results)
      store_floats(g.result.as<T>() + offset + channel + i * g.x.phases * g.result.strides[3], sums[i]);
  }
}

/// For the weight's gradient, each thread sums one pack of channels under one run of taps: a task. A block has a few
/// adjacent packs under several runs, which read the same pixels. Its remaining threads repeat those tasks on other
/// strips.
struct CorrelationParams {
  Correlation correlation;  // of one group, with the gradient as [1, channels, height, width]
  Strips strips;
  SmallDivisor packs, runs;  // the packs and runs that one block takes
  SmallDivisor pack_blocks, row_runs;
  float* partials;
};

template <class T, bool kSlides>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 4) depthwise_correlate(const RETAPE_GRID_CONSTANT CorrelationParams p) {
  constexpr int kWidth = kPackSize<T>;
  __shared__ float shares[kRun * kWidth][kBlock + 1];
  const Correlation& c = p.correlation;
  await_previous_kernel();
  int run_block = static_cast<int>(blockIdx.x), repeat = static_cast<int>(threadIdx.x);
  const int first_pack = p.pack_blocks.divide(run_block) * p.packs.value(), first_run = run_block * p.runs.value();
  const int channel = (first_pack + p.packs.divide(repeat)) * kWidth;
  int tap_y = first_run + p.runs.divide(repeat);
  const int tap_x = p.row_runs.divide(tap_y) * kRun;
  const int tasks = p.packs.value() * p.runs.value(), repeats = kBlock / tasks;
  const bool present = repeat < repeats && tap_y < c.y_walk.taps[0].count && channel < c.x.pitch;

  Floats<kWidth> sums[kRun] = {};
  const int share = ceil_div(p.strips.grid.count, static_cast<int>(gridDim.y)), first = share * blockIdx.y;
  const int end = present ? std::min(first + share, p.strips.grid.count) : 0;
  // A row's last run is as long as the others, so that a warp does not diverge. Its spare sums are dropped.
  with_run(c.x_walk.taps[0].count, [&](auto run) {
    constexpr int kTaps = decltype(run)::value;
#pragma unroll 1
    for (int strip = first + repeat; strip < end; strip += repeats) {
      const Pixel at = p.strips[strip];
      const int y = c.y_walk.source(at.row) + tap_y * c.y_walk.offset_step;
      if (!c.y_walk.holds(y)) continue;
      const Window<T, kSlides, kTaps> window(c.x.view.as<T>() + pixel_offset(c.x.view, {at.image, y, 0}) + channel,
                                             c.x.view.strides[3], c.x_walk,
                                             c.x_walk.source(at.column) + tap_x * c.x_walk.offset_step);
      const T* dy = c.dy.view.as<T>() + pixel_offset(c.dy.view, at) + channel;
      Pack<T> factors[kStrip] = {};
#pragma unroll
      for (int i = 0; i < kStrip; ++i)
        if (at.column + i < c.x_walk.count) factors[i] = load_pack<kWidth>(dy + i * c.dy.view.strides[3]);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
        for (int i = 0; i < kStrip * kWidth; ++i)
          sums[tap][i % kWidth] += window.at(i / kWidth, tap)[i % kWidth] * factors[i / kWidth][i % kWidth];
      }
    }
  });

#pragma unroll
  for (int i = 0; i < kRun * kWidth; ++i) shares[i][threadIdx.x] = sums[i / kWidth][i % kWidth];
  __syncthreads();
  for (int index = static_cast<int>(threadIdx.x); index < tasks * kRun * kWidth; index += kBlock) {
    int run = index / kWidth;
    const int element = index % kWidth, pack = p.packs.divide(run), tap = run % kRun;
    run /= kRun;
    int row = first_run + run;
    const int column = p.row_runs.divide(row) * kRun + tap, own_channel = (first_pack + pack) * kWidth + element;
    if (row >= c.y_walk.taps[0].count || column >= c.x_walk.taps[0].count || own_channel >= c.x.pitch) continue;
    float total = 0;
    for (int other = 0; other < repeats; ++other)
      total += shares[tap * kWidth + element][other * tasks + run * p.packs.value() + pack];
    p.partials[blockIdx.y * c.partial_size() + (row * c.x_walk.taps[0].count + column) * c.x.pitch + own_channel] =
        total;
  }
}

/// Views a weight [channels, 1, height, width] as the image [1, channels, height, width].
View as_one_image(View weight) {
  std::swap(weight.shape[0], weight.shape[1]);
  std::swap(weight.strides[0], weight.strides[1]);
  return weight;
}

void gather(const ConvolutionArgs& args) {
  const bool forward = args.pass == kOutput;
  const int width = pack_size(args.x.dtype);
  const PackedOperand source(forward ? args.x : args.y, 1, width), weight(as_one_image(args.weight), 1, width);
  const View& result = forward ? args.y : args.x;
  View packed = result;
  std::optional<Buffer> scratch;
  if (const std::int64_t pitch = source.image().pitch; pitch != result.shape[1] || !has_aligned_pixels(result)) {
    packed.strides = {result.shape.product(2, 4) * pitch, 1, result.shape[3] * pitch, pitch};
    packed.data = scratch.emplace(current_device(), result.shape[0] * packed.strides[0] * size_of(result.dtype)).data();
  }
  const auto walk = forward ? Walk::forward : Walk::backward;
  const Gather g{source.image(),       weight.image().view,     packed, args.bias, walk(args.windows.y),
                 walk(args.windows.x), source.image().channels, 1,      !forward,  false};
  const Strips strips(result.shape[0], g.y, g.x);
  const int packs = g.source.pitch / width, count = strips.grid.count * g.y.phases * g.x.phases * packs;
  dispatch_float(result.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(g.x.slides() ? depthwise_gather<T, true> : depthwise_gather<T, false>,
           {.grid = ceil_div(count, kBlock), .block = kBlock, .early = true},
           {g, strips, SmallDivisor(packs), SmallDivisor(g.x.phases), SmallDivisor(g.y.phases), count});
  });
  if (scratch) primitives().copy(result, packed);
}

void correlate(const ConvolutionArgs& args) {
  constexpr int kBlocksToFillAProcessor = 4, kFewestStrips = 4, kMostPacks = 8;
  const int width = pack_size(args.x.dtype);
  const PackedOperand x(args.x, 1, width), dy(args.y, 1, width);
  const Correlation c{x.image(),
                      dy.image(),
                      Walk::forward(args.windows.y),
                      Walk::forward(args.windows.x),
                      1,
                      as_one_image(args.weight),
                      args.accumulate};
  const Strips strips(args.x.shape[0], c.y_walk, c.x_walk);
  const int row_runs = ceil_div(args.windows.x.taps, kRun), all_runs = row_runs * args.windows.y.taps;
  const int pack_blocks = ceil_div(c.x.pitch / width, kMostPacks), packs = ceil_div(c.x.pitch / width, pack_blocks);
  // The most runs for a block that leave at most a fifth of the threads idle.
  int runs = std::min(all_runs, kBlock / packs);
  while (runs > 1 && 5 * all_runs * packs * (kBlock / (packs * runs)) < 4 * ceil_div(all_runs, runs) * kBlock) --runs;
  const int run_blocks = ceil_div(all_runs, runs);
  const int blocks = pack_blocks * run_blocks;
  const int splits = std::clamp(properties().multiprocessors * kBlocksToFillAProcessor / blocks, 1,
                                ceil_div(strips.grid.count, kBlock / (packs * runs) * kFewestStrips));
  const Buffer partials(current_device(), splits * c.partial_size() * sizeof(float));
  dispatch_float(args.x.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(c.x_walk.slides() ? depthwise_correlate<T, true> : depthwise_correlate<T, false>,
           {.grid = {blocks, splits}, .block = kBlock, .early = true},
           {c, strips, SmallDivisor(packs), SmallDivisor(runs), SmallDivisor(pack_blocks), SmallDivisor(row_runs),
            partials.data<float>()});
  });
  sum_partials(c, partials.data<float>(), splits);
}

}  // namespace

void depthwise_convolve(const ConvolutionArgs& args) { args.pass == kWeight ? correlate(args) : gather(args); }

}  // namespace retape::detail::gpu
