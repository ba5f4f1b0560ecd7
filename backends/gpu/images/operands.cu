// Before and after a convolution's product: packing its operands, and summing the parts of a weight's gradient.

#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/images/convolution.hpp>
#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::gpu {
namespace {

struct Packing {
  void* out;
  View image;
  Windows windows;
  SmallDivisor run;  // the chunks of a pixel that neighbouring threads write
  SmallDivisor columns, bands, runs, group_chunks, channels, taps_x;
  int band_rows, count;
};

/// Copies an image to padded channels-last, with each window's taps as channels (im2col). Each thread writes the same
/// 16-byte chunk of one column's pixels over a band of rows, so it computes the source addresses only once.
template <class Bits>
__global__ void RETAPE_LAUNCH_BOUNDS(256, 3) pack_kernel(const RETAPE_GRID_CONSTANT Packing p) {
  constexpr int kWidth = 16 / sizeof(Bits);
  struct alignas(16) Chunk {
    Bits at[kWidth];
  };
  const Sweep &y = p.windows.y, &x = p.windows.x;
  const Shape& strides = p.image.strides;
  int image = static_cast<int>(grid_thread());
  const int within = p.run.divide(image), column = p.columns.divide(image),
            first_row = p.bands.divide(image) * p.band_rows;
  const int chunk = p.runs.divide(image) * p.run.value() + within, chunks = p.runs.value() * p.run.value();
  int group = chunk;
  const int first_element = p.group_chunks.divide(group) * kWidth;
  const Bits* pixel = p.image.as<Bits>() + image * strides[0] + group * p.channels.value() * strides[1];

  const Bits* sources[kWidth];  // for a window whose top is in row 0
  unsigned below[kWidth];       // rows below the window's top; 2^31 for padding, which fails the bounds test
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    int tap_y = first_element + i;
    const int channel = p.channels.divide(tap_y), across = x.source(column, p.taps_x.divide(tap_y));
    below[i] = tap_y < y.taps && x.holds(across) ? tap_y * y.dilation : 1U << 31;
    sources[i] = pixel + tap_y * y.dilation * strides[2] + across * strides[3] + channel * strides[1];
  }
  await_previous_kernel();
  if (grid_thread() >= p.count) return;
#pragma unroll 2
  for (int row = first_row; row < std::min(first_row + p.band_rows, y.outputs); ++row) {
    const int top = y.source(row, 0);
    Chunk values;
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      values.at[i] = top + below[i] < static_cast<unsigned>(y.inputs) ? sources[i][top * strides[2]] : 0;
    static_cast<Chunk*>(p.out)[((image * y.outputs + row) * x.outputs + column) * chunks + chunk] = values;
  }
}

/// Copies an image to padded channels-last without im2col. Each thread writes one 16-byte chunk.
template <class Bits>
__global__ void __launch_bounds__(256) transpose_kernel(const RETAPE_GRID_CONSTANT Packing p) {
  constexpr int kWidth = 16 / sizeof(Bits);
  struct alignas(16) {
    Bits at[kWidth];
  } values;
  const Shape& strides = p.image.strides;
  int image = static_cast<int>(grid_thread());
  const int within = p.run.divide(image), column = p.columns.divide(image), row = p.bands.divide(image);
  const int chunk = p.runs.divide(image) * p.run.value() + within, chunks = p.runs.value() * p.run.value();
  int group = chunk;
  const int channel = p.group_chunks.divide(group) * kWidth;
  const Bits* source = p.image.as<Bits>() + pixel_offset(p.image, {image, row, column}) +
                       (group * p.channels.value() + channel) * strides[1];
  await_previous_kernel();
  if (grid_thread() >= p.count) return;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values.at[i] = channel + i < p.channels.value() ? source[i * strides[1]] : 0;
  static_cast<decltype(values)*>(
      p.out)[((image * p.bands.value() + row) * p.columns.value() + column) * chunks + chunk] = values;
}

/// 1x1 windows with stride 1 and no padding.
Windows unit_windows(const View& image) {
  const auto along = [](std::int64_t size) {
    return Sweep{.inputs = static_cast<int>(size), .outputs = static_cast<int>(size)};
  };
  return {along(image.shape[2]), along(image.shape[3])};
}

void pack(const View& out, const View& image, int groups, const Windows& windows) {
  const int width = pack_size(image.dtype);
  const std::int64_t chunks = out.shape[1] / width;
  const bool folds = windows.taps() > 1 || windows.x.stride > 1 || windows.y.stride > 1 || windows.x.padding > 0 ||
                     windows.y.padding > 0;
  const bool copies = !folds && out.shape == image.shape;
  if (copies && (has_aligned_pixels(image) || (is_contiguous(image.shape, image.strides) && is_aligned(image.data) &&
                                               windows.inputs() % width == 0 && windows.inputs() >= 8 * width)))
    return primitives().copy(out, image);
  // Consecutive threads follow the source's contiguous axis. For a channels-first source they do so in pairs where
  // possible, so that their two chunks still fill a 32-byte sector of the output.
  const std::int64_t run = image.strides[1] == 1 || folds ? chunks : std::gcd(chunks, 2);
  // Taller bands save address arithmetic but make fewer threads. This height leaves 1024 for each multiprocessor.
  const std::int64_t tallest = out.shape.numel() / width / (std::int64_t{1024} * properties().multiprocessors);
  const int band_rows = folds ? static_cast<int>(std::clamp<std::int64_t>(tallest, 1, 8)) : 1;
  const int bands = ceil_div(windows.y.outputs, band_rows);
  const Packing packing{out.data,
                        image,
                        windows,
                        SmallDivisor(run),
                        SmallDivisor(out.shape[3]),
                        SmallDivisor(bands),
                        SmallDivisor(chunks / run),
                        SmallDivisor(chunks / groups),
                        SmallDivisor(image.shape[1] / groups),
                        SmallDivisor(windows.x.taps),
                        band_rows,
                        static_cast<int>(out.shape[0] * bands * out.shape[3] * chunks)};
  const auto narrow = folds ? pack_kernel<std::uint16_t> : transpose_kernel<std::uint16_t>;
  const auto wide = folds ? pack_kernel<std::uint32_t> : transpose_kernel<std::uint32_t>;
  launch(width == 8 ? narrow : wide, {.grid = ceil_div(std::int64_t{packing.count}, 256), .early = true}, packing);
}

/// A block sums a tile of one filter: some taps by some quads (groups of four channels). Several teams of threads each
/// cover that tile, and divide the splits among them.
struct PartialSums {
  const float* partials;
  std::int64_t size;  // of one split
  int splits, teams, taps, pitch;
  SmallDivisor tile_quads, tile_taps, quad_tiles, tap_tiles;
  SmallDivisor channels;  // of the gradient
  int folded_taps;        // the taps that im2col folded into the channels of each partial sum
  Elements gradient;
  std::int64_t filter_stride, channel_stride, tap_stride;
  bool accumulate;
};

constexpr int kSumThreads = 512;

/// Reads with the channels fastest, and writes with the taps fastest, as they lie in the gradient.
__global__ void __launch_bounds__(kSumThreads) sum_partials_kernel(const RETAPE_GRID_CONSTANT PartialSums p) {
  __shared__ float shares[5 * kSumThreads];  // [team, tap, channel], with one spare channel against bank conflicts
  const int row_length = 4 * p.tile_quads.value() + 1, tile_taps = p.tile_taps.value();
  int filter = static_cast<int>(blockIdx.x), team = static_cast<int>(threadIdx.x);
  const int first_column = p.quad_tiles.divide(filter) * 4 * p.tile_quads.value();
  const int first_tap = p.tap_tiles.divide(filter) * tile_taps;
  const int column = p.tile_quads.divide(team) * 4, tap = p.tile_taps.divide(team);
  await_previous_kernel();

  std::int64_t places[4];
  int sources[4];
  Floats<4> totals{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int own_column = static_cast<int>(threadIdx.x + i * blockDim.x);
    const int own_tap = p.tile_taps.divide(own_column);
    int folded_tap = first_column + own_column;
    const int channel = p.channels.divide(folded_tap);
    const bool present = own_column < row_length - 1 && first_tap + own_tap < p.taps && folded_tap < p.folded_taps;
    sources[i] = present ? own_tap * row_length + own_column : -1;
    places[i] = filter * p.filter_stride + channel * p.channel_stride +
                ((first_tap + own_tap) * p.folded_taps + folded_tap) * p.tap_stride;
    if (present && p.accumulate) totals[i] = p.gradient.load<float>(places[i]);
  }

  if (team < p.teams && first_tap + tap < p.taps && first_column + column < p.pitch) {
    const float* first =
        p.partials + (std::int64_t{filter} * p.taps + first_tap + tap) * p.pitch + first_column + column;
    Floats<4> sums{};
#pragma unroll 4
    for (int split = team; split < p.splits; split += p.teams) {
      const Floats<4> part = load_floats<4>(first + split * p.size);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) shares[(team * tile_taps + tap) * row_length + column + i] = sums[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (sources[i] < 0) continue;
    float sum = 0;
#pragma unroll 4
    for (int other = 0; other < p.teams; ++other) sum += shares[other * tile_taps * row_length + sources[i]];
    p.gradient.store_real(places[i], totals[i] + sum);
  }
}

constexpr int kFewSplits = 4, kFewTaps = 9, kTileChannels = 256;

/// The same for a large contiguous gradient of few splits, where the work is mostly the transposing. A thread sums all
/// the taps of one channel.
__global__ void __launch_bounds__(kTileChannels) sum_few_partials_kernel(const RETAPE_GRID_CONSTANT PartialSums p) {
  __shared__ float tile[kTileChannels * kFewTaps];
  const int first_channel = blockIdx.y * kTileChannels, thread = threadIdx.x;
  const int channels = std::min(p.channels.value() - first_channel, +kTileChannels);
  const float* partials = p.partials + std::int64_t{blockIdx.x} * p.taps * p.pitch + first_channel + thread;
  await_previous_kernel();
  float sums[kFewTaps] = {};
  for (int split = 0; split < p.splits && thread < channels; ++split, partials += p.size) {
#pragma unroll
    for (int tap = 0; tap < kFewTaps; ++tap)
      if (tap < p.taps) sums[tap] += partials[tap * p.pitch];
  }
#pragma unroll
  for (int tap = 0; tap < kFewTaps; ++tap)
    if (tap < p.taps) tile[thread * p.taps + tap] = sums[tap];
  const std::int64_t first = blockIdx.x * p.filter_stride + first_channel * p.taps + thread;
  const int left = channels * p.taps - thread;
  std::uint64_t earlier[kFewTaps] = {};
#pragma unroll
  for (int i = 0; i < kFewTaps; ++i)
    if (p.accumulate && i * kTileChannels < left) earlier[i] = p.gradient.load_bits(first + i * kTileChannels);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kFewTaps; ++i) {
    if (i * kTileChannels >= left) continue;
    p.gradient.store_real(first + i * kTileChannels,
                          p.gradient.value_of<float>(earlier[i]) + tile[thread + i * kTileChannels]);
  }
}

}  // namespace

bool has_aligned_pixels(const View& image) {
  for (const int axis : {0, 2, 3}) {
    const std::int64_t stride = image.strides[axis];
    if (image.shape[axis] > 1 && (stride == 0 || stride % pack_size(image.dtype) != 0)) return false;
  }
  return image.strides[1] == 1 && is_aligned(image.data);
}

void copy_to_channels_last(const View& out, const View& image) { pack(out, image, 1, unit_windows(image)); }

PackedOperand::PackedOperand(const View& image, int groups, int alignment, const std::optional<Windows>& folded) {
  const Windows windows = folded.value_or(unit_windows(image));
  const auto channels = static_cast<int>(image.shape[1] / groups * windows.taps());
  image_ = {image, channels, round_up(channels, alignment)};
  const bool even_rows = image.shape[2] == 1 || image.strides[2] == image.shape[3] * image.strides[3];
  if (!folded && channels == image_.pitch && has_aligned_pixels(image) && even_rows) return;

  const std::int64_t pixel = std::int64_t{groups} * image_.pitch;
  View& out = image_.view;
  out.shape = {image.shape[0], pixel, windows.y.outputs, windows.x.outputs};
  out.strides = {windows.outputs() * pixel, 1, windows.x.outputs * pixel, pixel};
  out.data = copy_.emplace(current_device(), out.shape.numel() * size_of(out.dtype)).data();
  pack(out, image, groups, windows);
}

void sum_partials(const Correlation& correlation, const float* partials, int splits) {
  constexpr int kMostTaps = 32, kSplitsOfATeam = 4, kMostTeams = 32;
  const View& gradient = correlation.gradient;
  const int quads = ceil_div(correlation.x.channels, 4), taps = correlation.taps();
  const int tap_tiles = ceil_div(taps, kMostTaps), tile_taps = ceil_div(taps, tap_tiles);
  // A block's threads go to teams first, which may shrink the tile to two quads (one 32-byte sector) for each tap.
  const int teams = std::min({ceil_div(splits, kSplitsOfATeam), +kMostTeams, kSumThreads / (2 * tile_taps)});
  const int quad_tiles = ceil_div(quads, kSumThreads / (2 * tile_taps * teams) * 2);
  const int tile_quads = round_up(ceil_div(quads, quad_tiles), 2);
  const PartialSums sums{partials,
                         correlation.partial_size(),
                         splits,
                         teams,
                         taps,
                         correlation.x.pitch,
                         SmallDivisor(tile_quads),
                         SmallDivisor(tile_taps),
                         SmallDivisor(quad_tiles),
                         SmallDivisor(tap_tiles),
                         SmallDivisor(gradient.shape[1]),
                         static_cast<int>(correlation.x.channels / gradient.shape[1]),
                         elements(gradient),
                         gradient.strides[0],
                         gradient.strides[1],
                         gradient.strides[gradient.shape[3] > 1 ? 3 : 2],
                         correlation.accumulate};
  const std::int64_t channel_tiles = ceil_div(gradient.shape[1], kTileChannels);
  if (splits <= kFewSplits && taps <= kFewTaps && taps > 1 && sums.folded_taps == 1 &&
      2 * gradient.shape[1] >= kTileChannels && channel_tiles <= kMaxBlocksY &&
      is_contiguous(gradient.shape, gradient.strides))
    return launch(sum_few_partials_kernel,
                  {.grid = {gradient.shape[0], channel_tiles}, .block = kTileChannels, .early = true}, sums);
  launch(sum_partials_kernel,
         {.grid = gradient.shape[0] * tap_tiles * quad_tiles,
          .block = round_up(tile_quads * tile_taps * teams, 64),
          .early = true},
         sums);
}

}  // namespace retape::detail::gpu
