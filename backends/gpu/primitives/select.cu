// The k-th smallest of each row, by a radix selection: a block counts the values of a byte, keeps the candidates whose
// byte holds rank k, and goes on to the next byte. Positions follow the keys as further bytes, so they break ties.

#include <bit>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <retape/backends/gpu/primitives/sort_keys.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kBins = 256, kMostThreads = 1024;

struct Bin {
  int digit, before, count;
};

/// The bin that holds the rank. A warp calls this, and one of its lanes writes the result.
__device__ __forceinline__ void find_bin(const int* counts, int rank, Bin& found) {
  constexpr int kOwn = kBins / kWarpSize;
  int own = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) own += counts[lane_id() * kOwn + i];
  int before = own;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = shuffle(before, (lane_id() - distance) & (kWarpSize - 1));
    if (lane_id() >= distance) before += earlier;
  }
  before -= own;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int digit = lane_id() * kOwn + i, count = counts[digit];
    if (rank >= before && rank < before + count) found = {digit, before, count};
    before += count;
  }
}

__global__ void __launch_bounds__(kMostThreads) select_kernel(const Sort sort) {
  __shared__ int counts[kBins];
  __shared__ Bin bin;
  const auto n = static_cast<int>(sort.n), threads = static_cast<int>(blockDim.x);
  const int key_shift = 64 - 8 * sort.bytes, place_shift = key_shift - (32 - __clz(n));
  std::uint64_t prefix = 0, known = 0;
  const auto for_each_candidate = [&](const auto& visit) {
    for (int first = threadIdx.x; first < n; first += kEach * threads) {
      const auto own = sort.entries<std::uint32_t>(blockIdx.x, first, threads, n);
#pragma unroll
      for (int e = 0; e < kEach; ++e) {
        const std::uint64_t word = std::uint64_t{own[e].key} << key_shift | std::uint64_t{own[e].place} << place_shift;
        if (first + e * threads < n && (word & known) == prefix) visit(word, own[e].place);
      }
    }
  };
  await_previous_kernel();
  for (int shift = 56, rank = static_cast<int>(sort.k) - 1, candidates = n; candidates > 1; shift -= 8) {
    for (int i = threadIdx.x; i < kBins; i += threads) counts[i] = 0;
    __syncthreads();
    for_each_candidate(
        [&](std::uint64_t word, std::uint32_t /*place*/) { atomicAdd(&counts[word >> shift & 255], 1); });
    __syncthreads();
    if (warp_id() == 0) find_bin(counts, rank, bin);
    __syncthreads();
    prefix |= static_cast<std::uint64_t>(bin.digit) << shift;
    known |= std::uint64_t{255} << shift;
    rank -= bin.before;
    candidates = bin.count;
  }
  for_each_candidate([&](std::uint64_t /*word*/, std::uint32_t place) { sort.indices[blockIdx.x] = place; });
}

}  // namespace

bool GpuPrimitives::kth_smallest(const View& indices, const View& in, std::int64_t k) {
  // Sorting suits short rows, of which a block takes many, and few long ones, which many blocks share.
  constexpr std::int64_t kShortest = 64, kLongForABlock = 1 << 15, kLongest = 1 << 30;
  const std::int64_t rows = in.shape[0], n = in.shape[1];
  const bool fills = 2 * rows >= properties().multiprocessors;
  if (size_of(in.dtype) > 4 || n < kShortest || n > (fills ? kLongest : kLongForABlock) || rows > kMaxBlocks)
    return false;
  const auto threads = static_cast<int>(std::min<std::int64_t>(round_up(ceil_div(n, kEach), 64), +kMostThreads));
  launch(select_kernel, {.grid = rows, .block = threads, .early = true}, sort_of(in, nullptr, indices, k, false));
  return true;
}

}  // namespace retape::detail::gpu
