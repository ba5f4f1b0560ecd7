// A merge sort in which each entry finds its own place, by counting those before it in the runs being merged.
// Runs are cut to k entries as they grow.

#include <optional>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <retape/backends/gpu/primitives/sort.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kMostWays = 1024;

/// Each row is a sequence of sorted runs, of which only the last may be short.
struct Runs {
  SortEntry* entries;  // null for the input, whose runs have one entry
  std::int64_t length, row_size;
};

struct Merge {
  std::int64_t rows;
  Runs from, to;
  int ways, lanes;  // the runs merged into one, and the threads that share an entry's counting

  __device__ __forceinline__ void put(std::int64_t row, std::int64_t group, std::int64_t before,
                                      SortEntry entry) const {
    before = warp_reduce(before, Sum{}, lanes);
    if (threadIdx.x % lanes == 0 && before < to.length)
      to.entries[row * to.row_size + group * to.length + before] = entry;
  }
};

__device__ __forceinline__ std::int64_t key_of(Elements in, std::int64_t i) {
  if (!is_floating(in.dtype)) return in.load<std::int64_t>(i);
  const auto x = in.load<double>(i);
  std::int64_t bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  if (x != x) return INT64_MAX;
  return bits < 0 ? -(bits & INT64_MAX) : bits;
}

/// The first pass, over runs of one element, in shared memory. The blocks along y share a group.
__global__ void __launch_bounds__(kThreads) merge_elements(Merge m, Elements in, bool descending) {
  __shared__ std::int64_t keys[kMostWays];
  await_previous_kernel();
  const std::int64_t groups = ceil_div(m.from.row_size, m.ways);
  for (std::int64_t index = blockIdx.x; index < m.rows * groups; index += gridDim.x) {
    const std::int64_t row = index / groups, group = index % groups, first = group * m.ways;
    const int size = static_cast<int>(std::min<std::int64_t>(m.ways, m.from.row_size - first));
    __syncthreads();
    for (int i = threadIdx.x; i < size; i += kThreads)
      keys[i] = key_of(in, row * m.from.row_size + first + i) ^ (descending ? -1 : 0);
    __syncthreads();
    const int mine = std::min<int>((blockIdx.y * kThreads + threadIdx.x) / m.lanes, size - 1);
    const std::int64_t key = keys[mine];
    int before = 0;
    for (int i = threadIdx.x % m.lanes; i < size; i += m.lanes) before += (i < mine ? keys[i] <= key : keys[i] < key);
    m.put(row, group, before, {key, first + mine});
  }
}

__global__ void __launch_bounds__(kThreads) merge(Merge m) {
  await_previous_kernel();
  const int lane = threadIdx.x % m.lanes, per_block = kThreads / m.lanes;
  const std::int64_t count = m.rows * m.from.row_size, group_size = m.ways * m.from.length;
  for (std::int64_t base = std::int64_t{blockIdx.x} * per_block; base < count;
       base += std::int64_t{gridDim.x} * per_block) {
    const std::int64_t index = std::min(base + threadIdx.x / m.lanes, count - 1);  // repeating the last is harmless
    const std::int64_t row = index / m.from.row_size, row_start = row * m.from.row_size;
    const std::int64_t group = (index - row_start) / group_size;
    const std::int64_t group_end = std::min((group + 1) * group_size, m.from.row_size);
    const SortEntry mine = m.from.entries[index];
    std::int64_t before = 0;
    for (std::int64_t run = group * group_size + lane * m.from.length; run < group_end;
         run += m.lanes * m.from.length) {
      std::int64_t low = run, high = std::min(run + m.from.length, group_end);
      while (low < high) {
        const std::int64_t middle = (low + high) >> 1;
        if (m.from.entries[row_start + middle] < mine) low = middle + 1;
        else high = middle;
      }
      before += low - run;
    }
    m.put(row, group, before, mine);
  }
}

template <class Value>
__global__ void pick(Elements values, std::int64_t* indices, Elements in, const SortEntry* sorted, std::int64_t count,
                     std::int64_t n, std::int64_t k) {
  await_previous_kernel();
  for (std::int64_t i = grid_thread(); i < count; i += grid_threads()) {
    indices[i] = sorted[i].place;
    values.store(i, in.load<Value>(i / k * n + sorted[i].place));
  }
}

}  // namespace

void sort_rows(SortEntry* sorted, Elements in, std::int64_t rows, std::int64_t n, std::int64_t k, bool descending) {
  std::array<std::optional<Buffer>, 2> scratch;
  Runs from{nullptr, 1, n};
  for (int pass = 0; from.entries != sorted; ++pass) {
    // Wide merges do more work in fewer launches, which pays while the device has threads to spare.
    const std::int64_t count = rows * from.row_size, spare = std::int64_t{1024} * properties().multiprocessors / count;
    const int lanes = spare < 2 ? 1 : (pass == 0 && spare < 64 ? 4 : 16);
    const int ways = pass == 0 ? (spare < 2 ? kThreads : kMostWays) : (spare < 2 ? 8 : 64);
    Runs to{sorted, std::min(k, ways * from.length), 0};
    const std::int64_t group_size = ways * from.length;
    to.row_size = from.row_size / group_size * to.length + std::min(from.row_size % group_size, to.length);
    if (from.row_size > group_size)
      to.entries =
          scratch[pass % 2].emplace(current_device(), rows * to.row_size * sizeof(SortEntry)).data<SortEntry>();
    const Merge job{rows, from, to, ways, lanes};
    if (pass == 0) {
      const Grid grid(capped_blocks(rows * ceil_div(n, ways)),
                      ceil_div(std::min<std::int64_t>(n, ways) * lanes, kThreads));
      launch(merge_elements, {.grid = grid, .block = kThreads, .early = true}, job, in, descending);
    } else {
      launch(merge, {.grid = capped_blocks(count * lanes, kThreads), .block = kThreads, .early = true}, job);
    }
    from = to;
  }
}

void GpuPrimitives::topk(const View& values, const View& indices, const View& in, bool largest) {
  const std::int64_t rows = in.shape[0], n = in.shape[1], k = values.shape[1];
  const Buffer sorted(current_device(), rows * k * sizeof(SortEntry));
  sort_rows(sorted.data<SortEntry>(), elements(in), rows, n, k, largest);
  dispatch_value(in.dtype, [&](auto zero) {
    launch(pick<decltype(zero)>, {.grid = capped_blocks(rows * k, kThreads), .block = kThreads, .early = true},
           elements(values), indices.as<std::int64_t>(), elements(in), sorted.data<SortEntry>(), rows * k, n, k);
  });
}

}  // namespace retape::detail::gpu
