// The gradient of an embedding, summed in a fixed order. With a small table, each entry's block looks through all the
// ids. With a large one, the ids are sorted first.

#include <retape/backends/gpu/primitives/indexer.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <retape/backends/gpu/primitives/sort.hpp>

namespace retape::detail::gpu {
namespace {

/// A block takes this many packs of a row, and its other threads take other rows.
constexpr int kAcross = 8;
constexpr int kSearchThreads = 512, kSortedThreads = 256;
constexpr int kInFlight = 8;
constexpr int kMaxSearched = 1 << 16;

template <class Access>
struct RowSum {
  static constexpr int kWidth = Access::kWidth, kSliceWidth = kAcross * kWidth;
  using Values = std::array<typename Access::Value, kWidth>;

  Elements table, rows;
  std::int64_t n, width;
  IndexedAxis entries;

  /// Adds up the rows that next() names, until it gives -1.
  template <class Next>
  __device__ __forceinline__ Values gather(std::int64_t column, const Next& next) const {
    Values sum{};
    for (bool more = column < width; more;) {
      std::int64_t found[kInFlight];
      typename Access::Loaded loaded[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) found[u] = next();
#pragma unroll
      for (int u = 0; u < kInFlight; ++u)
        loaded[u] = found[u] >= 0 ? Access::load(rows, found[u] * width + column) : typename Access::Loaded{};
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) add(sum, loaded[u]);
      more = found[kInFlight - 1] >= 0;
    }
    return sum;
  }

  __device__ __forceinline__ void add_to_table(std::int64_t id, std::int64_t column, Values sum) const {
    if (column >= width) return;
    add(sum, Access::load(table, id * width + column));
    Access::store(table, id * width + column, sum);
  }

  /// Adds the sums of all the block's threads.
  __device__ __forceinline__ void add_together(std::int64_t id, std::int64_t column, Values sum) const {
    __shared__ Values partials[kSearchThreads / kWarpSize][kAcross];
    const auto across_warp = [&] {
#pragma unroll
      for (int mask = kAcross; mask < kWarpSize; mask *= 2) add(sum, shuffle_xor(sum, mask));
    };
    across_warp();
    __syncthreads();
    if (lane_id() < kAcross) partials[warp_id()][lane_id()] = sum;
    __syncthreads();
    if (warp_id() != 0) return;
    sum = {};
    for (unsigned warp = lane_id() / kAcross; warp < blockDim.x / kWarpSize; warp += kWarpSize / kAcross)
      add(sum, partials[warp][lane_id() % kAcross]);
    across_warp();
    if (lane_id() < kAcross) add_to_table(id, column, sum);
  }

  template <class Terms>
  __device__ __forceinline__ static void add(Values& sum, const Terms& terms) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sum[e] += terms[e];
  }
};

/// The grid is entries by slices. Each byte of `matches` says which of eight ids name this block's entry.
template <class Access>
__global__ void __launch_bounds__(kSearchThreads) add_searched_rows(RowSum<Access> job, const std::int64_t* ids) {
  constexpr int kDown = kSearchThreads / kAcross;
  __shared__ std::uint8_t matches[kMaxSearched / 8];
  await_previous_kernel();
  const int n = static_cast<int>(job.n), bytes = ceil_div(n, 8);
  for (int byte = threadIdx.x; byte < bytes; byte += kSearchThreads) {
    std::int64_t found[8];
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) found[bit] = ids[std::min(bit * bytes + byte, n - 1)];
    unsigned bits = 0;
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      bits |= (found[bit] == blockIdx.x && bit * bytes + byte < n ? 1U : 0U) << bit;
      if (blockIdx.x == gridDim.x - 1 && blockIdx.y == 0) job.entries.admits(found[bit]);
    }
    matches[byte] = static_cast<std::uint8_t>(bits);
  }
  __syncthreads();

  const std::int64_t column = blockIdx.y * job.kSliceWidth + threadIdx.x % kAcross * job.kWidth;
  int byte = static_cast<int>(threadIdx.x / kAcross) - kDown;
  unsigned bits = 0;
  const auto next = [&]() -> std::int64_t {
    while (bits == 0 && byte + kDown < bytes) bits = matches[byte += kDown];
    if (bits == 0) return -1;
    const int bit = 31 - __clz(bits);
    bits ^= 1U << bit;
    return bit * bytes + byte;
  };
  job.add_together(blockIdx.x, column, job.gather(column, next));
}

/// A block takes the runs of equal ids that start among its own. A short run is summed by the threads at its start,
/// and a long one by the whole block.
template <class Access>
__global__ void __launch_bounds__(kSortedThreads) add_sorted_rows(RowSum<Access> job, const SortEntry* sorted) {
  constexpr int kDown = kSortedThreads / kAcross, kLongRun = 2 * kInFlight;
  __shared__ bool starts_long_run[kDown];
  await_previous_kernel();
  const int down = threadIdx.x / kAcross;
  const auto has_id = [&](std::int64_t i, std::int64_t id) { return i >= 0 && i < job.n && sorted[i].key == id; };
  const auto sum_run = [&](std::int64_t id, std::int64_t i, int step, std::int64_t column) {
    return job.gather(column, [&] {
      const SortEntry entry = sorted[std::min(i, job.n - 1)];
      const bool belongs = i < job.n && entry.key == id;
      i += step;
      return belongs ? entry.place : -1;
    });
  };
  for (std::int64_t base = std::int64_t{blockIdx.x} * kDown; base < job.n; base += std::int64_t{gridDim.x} * kDown) {
    const std::int64_t i = base + down, id = i < job.n ? sorted[i].key : 0;
    const bool starts = i < job.n && !has_id(i - 1, id) && job.entries.admits(id);
    const bool is_long = starts && has_id(i + kLongRun - 1, id);
    __syncthreads();
    starts_long_run[down] = is_long;
    __syncthreads();
    for (std::int64_t slice = blockIdx.y; slice * job.kSliceWidth < job.width; slice += gridDim.y) {
      const std::int64_t column = slice * job.kSliceWidth + threadIdx.x % kAcross * job.kWidth;
      if (starts && !is_long) job.add_to_table(id, column, sum_run(id, i, 1, column));
      for (int run = 0; run < kDown; ++run) {
        if (!starts_long_run[run]) continue;
        const std::int64_t run_id = sorted[base + run].key;
        job.add_together(run_id, column, sum_run(run_id, base + run + down, kDown, column));
      }
    }
  }
}

}  // namespace

void GpuPrimitives::add_rows(const View& table, const View& rows, const View& ids) {
  const std::int64_t n = ids.shape.numel(), entries = table.shape[0], width = table.shape[1];
  if (n == 0) return;
  const bool aligned = table.dtype == rows.dtype && is_aligned(table.data) && is_aligned(rows.data) &&
                       width % pack_size(table.dtype) == 0;
  dispatch_access(table.dtype, aligned, [&](auto access) {
    using Access = decltype(access);
    const RowSum<Access> job{elements(table), elements(rows), n, width, {entries, width, bad_index_flag("index")}};
    const std::int64_t slices = ceil_div(width, job.kSliceWidth);
    if (n <= kMaxSearched && entries * slices <= 8 * properties().multiprocessors) {
      return launch(add_searched_rows<Access>, {.grid = {entries, slices}, .block = kSearchThreads, .early = true}, job,
                    ids.as<std::int64_t>());
    }
    const Buffer sorted(current_device(), n * sizeof(SortEntry));
    sort_rows(sorted.data<SortEntry>(), elements(ids), 1, n, n, false);
    const Grid grid(capped_blocks(n, kSortedThreads / kAcross), std::min(slices, kMaxBlocksY));
    launch(add_sorted_rows<Access>, {.grid = grid, .block = kSortedThreads, .early = true}, job,
           sorted.data<SortEntry>());
  });
}

}  // namespace retape::detail::gpu
