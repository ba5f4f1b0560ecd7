// A first layer on mma.sync. Each lane gathers its own part of the left operand.

#include <retape/backends/gpu/images/direct.hpp>
#include <retape/backends/gpu/sm80/mma.hpp>

namespace retape::detail::gpu::sm80 {
namespace {

constexpr int kWarps = 8, kWarpPixels = 32, kFilters = 64;

struct Shared {
  char staging[kWarps][2048];
  Direct::Place terms[Direct::kMostTerms];
  std::uint16_t weights[kFilters * (Direct::kMostTerms + 8)];
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2) direct_kernel(const __grid_constant__ Direct p) {
  const View& y = p.args.y;
  const int terms = p.padded_terms.value(), pitch = terms + 8;
  const int first_filter = blockIdx.y * kFilters, filters = min(static_cast<int>(y.shape[1]) - first_filter, kFilters);
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < terms) shared.terms[threadIdx.x] = p.term(threadIdx.x);
  await_previous_kernel();
#pragma unroll 8
  for (int item = threadIdx.x; item < round_up(filters, 16) * terms; item += kWarps * kWarpSize) {
    int filter = item;
    const int term = p.padded_terms.divide(filter);
    const std::uint16_t* const weight = p.args.weight.as<std::uint16_t>() + (first_filter + filter) * p.terms;
    shared.weights[filter * pitch + term] = filter < filters && term < p.terms ? weight[term] : 0;
  }
  __syncthreads();

  const int lane = lane_id();
  const std::uint32_t weights = shared_address(shared.weights + (lane % 8 + lane / 16 * 8) * pitch + lane / 8 % 2 * 8);
  for (int first = (blockIdx.x * kWarps + warp_id()) * kWarpPixels; first < p.pixels.count;
       first += gridDim.x * kWarps * kWarpPixels) {
    Direct::Place windows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) windows[i] = p.window(p.pixels[min(first + fragment_row(i), p.pixels.count - 1)]);
    Fragment<kFilters> sums[2] = {};
#pragma unroll 1
    for (int step = 0; step < terms; step += 16) {
      std::uint32_t pairs[2][4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const Direct::Place term = shared.terms[step + fragment_column() + k / 2 * 8 + k % 2];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pairs[i / 2][k / 2 * 2 + i % 2] |= std::uint32_t{p.element<std::uint16_t>(windows[i], term)} << k % 2 * 16;
      }
#pragma unroll
      for (int filter = 0; filter < kFilters; filter += 16) {
        if (filter >= filters) break;
        std::uint32_t right[4];
        ptx::load_matrices<false>(right, weights + 2 * (filter * pitch + step));
        ptx::mma<T>(sums[0].at + filter / 2, pairs[0], right);
        ptx::mma<T>(sums[1].at + filter / 2, pairs[1], right);
      }
    }
#pragma unroll
    for (int band = 0; band < 2; ++band) {
      if (p.args.bias) {
#pragma unroll
        for (int i = 0; i < sums[band].kSize; ++i) {
          const int filter = min(fragment_column() + sums[band].offset(i), filters - 1);
          sums[band].at[i] += to_float(p.args.bias.as<T>()[first_filter + filter]);
        }
      }
      store_rows<T>(sums[band], shared.staging[warp_id()], filters, [&](int row) {
        const int pixel = first + 16 * band + row;
        return pixel < p.pixels.count ? y.as<T>() + pixel * y.shape[1] + first_filter : nullptr;
      });
    }
  }
}

}  // namespace

void convolve_directly(const Direct& direct) {
  const View& y = direct.args.y;
  const int blocks = std::min(ceil_div(direct.pixels.count, kWarps * kWarpPixels), 2 * properties().multiprocessors);
  launch(y.dtype == f16 ? direct_kernel<Half> : direct_kernel<BFloat16>,
         {.grid = {blocks, ceil_div(y.shape[1], kFilters)},
          .block = kWarps * kWarpSize,
          .shared_bytes = sizeof(Shared),
          .early = true},
         direct);
}

}  // namespace retape::detail::gpu::sm80
