#include <retape/backends/gpu/images/convolution.hpp>
#include <retape/backends/gpu/images/direct.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kBlock = 128, kPixels = 2, kFilters = 32, kInFlight = 4;

/// For a channels-first result, on ordinary arithmetic. A thread takes kPixels pixels of kFilters filters.
template <class T>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 3) direct_kernel(const RETAPE_GRID_CONSTANT Direct p) {
  __shared__ Direct::Place terms[Direct::kMostTerms];
  using Filters = Pack<float, kFilters>;
  Filters* const weights = dynamic_shared<Filters>();
  const View& y = p.args.y;
  const int count = round_up(p.terms, kInFlight), first_filter = blockIdx.y * kFilters;
  const int filters = std::min(static_cast<int>(y.shape[1]) - first_filter, +kFilters);
  for (int term = threadIdx.x; term < count; term += kBlock) terms[term] = p.term(term);
  await_previous_kernel();
#pragma unroll 8
  for (int item = threadIdx.x; item < count * kFilters; item += kBlock) {
    const int term = item / kFilters, filter = item % kFilters;
    const T* const weight = p.args.weight.as<T>() + (first_filter + filter) * p.terms;
    weights[term].words[filter] = filter < filters && term < p.terms ? to_float(weight[term]) : 0;
  }
  __syncthreads();

  for (int first = blockIdx.x * kPixels * kBlock + threadIdx.x; first < p.pixels.count;
       first += gridDim.x * kPixels * kBlock) {
    Direct::Place windows[kPixels];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) windows[i] = p.window(p.pixels[std::min(first + i * kBlock, p.pixels.count - 1)]);
    Floats<kFilters> sums[kPixels] = {};
#pragma unroll 1
    for (int step = 0; step < count; step += kInFlight) {
      T values[kInFlight][kPixels];
#pragma unroll
      for (int i = 0; i < kInFlight * kPixels; ++i)
        values[i / kPixels][i % kPixels] = p.element<T>(windows[i % kPixels], terms[step + i / kPixels]);
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
        for (int quad = 0; quad < kFilters; quad += 4) {
          const Pack<float> factors = load_pack<4>(weights[step + k].words + quad);
#pragma unroll
          for (int i = 0; i < 4 * kPixels; ++i)
            sums[i / 4][quad + i % 4] += to_float(values[k][i / 4]) * factors[i % 4];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      if (first + i * kBlock >= p.pixels.count) continue;
      T* out = y.as<T>() + pixel_offset(y, p.pixels[first + i * kBlock]) + first_filter * y.strides[1];
#pragma unroll
      for (int filter = 0; filter < kFilters; ++filter, out += y.strides[1]) {
        if (filter >= filters) continue;
        const float bias = p.args.bias ? to_float(p.args.bias.as<T>()[first_filter + filter]) : 0;
        *out = from_float<T>(sums[i][filter] + bias);
      }
    }
  }
}

bool is_dense_channels_last(const View& x) {
  const Shape &size = x.shape, &step = x.strides;
  return is_contiguous({size[0], size[2], size[3], size[1]}, {step[0], step[2], step[3], step[1]});
}

/// Whether Direct can describe the layer, with 32-bit offsets.
bool is_first_layer(const ConvolutionArgs& args) {
  constexpr std::int64_t kMostChannels = 4, kMostFilters = 128, kLimit = 1 << 30;
  const View &x = args.x, &weight = args.weight;
  const auto is_small = [](const Sweep& sweep) { return sweep.taps <= Direct::kMostTaps && sweep.dilation == 1; };
  const Shape padding{0, 0, args.windows.y.padding, args.windows.x.padding};
  std::int64_t reach = 0;
  for (int axis = 0; axis < 4; ++axis) reach += (x.shape[axis] + padding[axis]) * x.strides[axis];
  return args.pass == kOutput && !args.accumulate && x.dtype != f64 && args.groups() == 1 &&
         x.shape[1] <= kMostChannels && weight.shape[0] <= kMostFilters &&
         weight.shape.product(1, 4) <= Direct::kMostTerms && is_small(args.windows.y) && is_small(args.windows.x) &&
         reach < kLimit && args.y.shape.numel() / weight.shape[0] < kLimit &&
         (is_dense_channels_last(weight) || is_contiguous(weight.shape, weight.strides));
}

}  // namespace

bool convolve_directly(const ConvolutionArgs& args) {
  if (!is_first_layer(args)) return false;
  const View& y = args.y;
  const auto terms = static_cast<int>(args.weight.shape.product(1, 4));
  const Direct direct{args, PixelGrid(y.shape[0], y.shape[2], y.shape[3]), terms, SmallDivisor(round_up(terms, 16)),
                      is_dense_channels_last(args.weight)};
  const bool has_tensor_cores = kNvidiaTiers && tier() >= Tier::mma && y.dtype != f32;
  if constexpr (kNvidiaTiers) {
    if (has_tensor_cores && is_dense_channels_last(y) && is_aligned(y.data) && y.shape[1] % 8 == 0) {
      sm80::convolve_directly(direct);
      return true;
    }
  }
  // Tensor cores repay the copy in 16 bits, and in f32 for large windows.
  const bool repays_copy = has_tensor_cores || (kNvidiaTiers && tier() == Tier::hopper && terms > 100);
  if (y.strides[3] != 1 || repays_copy) return false;
  const std::int64_t filter_tiles = ceil_div(y.shape[1], kFilters);
  const std::int64_t blocks = std::min<std::int64_t>(ceil_div(direct.pixels.count, kPixels * kBlock),
                                                     ceil_div(12 * properties().multiprocessors, filter_tiles));
  dispatch_float(y.dtype, [&]<class T>(T) {
    launch(direct_kernel<T>,
           {.grid = {blocks, filter_tiles},
            .block = kBlock,
            .shared_bytes = round_up(terms, kInFlight) * kFilters * sizeof(float),
            .early = true},
           direct);
  });
  return true;
}

}  // namespace retape::detail::gpu
