// A merge sort in which each entry finds its own place, by counting those before it in the runs being merged.
// Runs are cut to k entries as they grow.

#include <optional>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <retape/backends/gpu/primitives/sort.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kThreads = 256;

/// Each row is a sequence of sorted runs, of which only the last may be short.
struct Runs {
  SortEntry* entries;  // null for the input, whose runs have one entry
  std::int64_t length, row_size;
};

struct Merge {
  Elements in;
  bool descending;
  std::int64_t rows;
  Runs from, to;
  int ways, lanes;  // the runs merged into one, and the threads that share an entry's counting

  __device__ __forceinline__ SortEntry at(std::int64_t row_start, std::int64_t i) const {
    if (from.entries != nullptr) return from.entries[row_start + i];
    std::int64_t key = INT64_MAX;
    if (!is_floating(in.dtype)) {
      key = in.load<std::int64_t>(row_start + i);
    } else if (const double x = in.load<double>(row_start + i); x == x) {
      __builtin_memcpy(&key, &x, sizeof key);
      if (key < 0) key = -(key & INT64_MAX);
    }
    return {descending ? ~key : key, i};
  }
};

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
    const SortEntry mine = m.at(row_start, index - row_start);
    std::int64_t before = 0;
    for (std::int64_t run = group * group_size + lane * m.from.length; run < group_end;
         run += m.lanes * m.from.length) {
      std::int64_t low = run, high = std::min(run + m.from.length, group_end);
      while (low < high) {
        const std::int64_t middle = (low + high) >> 1;
        if (m.at(row_start, middle) < mine) low = middle + 1;
        else high = middle;
      }
      before += low - run;
    }
    before = warp_reduce(before, Sum{}, m.lanes);
    if (lane == 0 && before < m.to.length) m.to.entries[row * m.to.row_size + group * m.to.length + before] = mine;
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
    const int lanes = spare >= 2 ? 16 : 1;
    const int ways = spare < 2 ? 8 : (pass > 0 ? 64 : (spare >= 64 ? 1024 : 256));
    Runs to{sorted, std::min(k, ways * from.length), 0};
    const std::int64_t group_size = ways * from.length;
    to.row_size = from.row_size / group_size * to.length + std::min(from.row_size % group_size, to.length);
    if (from.row_size > group_size)
      to.entries =
          scratch[pass % 2].emplace(current_device(), rows * to.row_size * sizeof(SortEntry)).data<SortEntry>();
    launch(merge, {.grid = capped_blocks(count * lanes, kThreads), .block = kThreads, .early = true},
           {in, descending, rows, from, to, ways, lanes});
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
