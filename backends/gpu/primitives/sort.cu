// A merge sort along merge paths (Green, McColl and Bader, 2012). Blocks first sort tiles in shared memory: many short
// rows to a tile, or many tiles to a long row. Runs are cut to k entries as they grow, which makes it a top-k.

#include <bit>
#include <cmath>
#include <optional>
#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <retape/backends/gpu/primitives/sort.hpp>
#include <retape/backends/gpu/primitives/sort_keys.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kMergeThreads = 256, kMergeTile = kMergeThreads * kEach;

/// Rows of entries between two passes. A null `entries` means the sort's input when read, and its results when written.
template <class Key>
struct Scratch {
  Entry<Key>* entries;
  std::int64_t row_size;
};

/// A block's entries in shared memory, padded so that threads kEach entries apart use different banks.
template <class Key>
struct SharedEntries {
  using Own = std::array<Entry<Key>, kEach>;
  static constexpr unsigned kPadEvery = 128 / sizeof(Entry<Key>);

  static constexpr std::size_t bytes(int count) { return (count + count / kPadEvery) * sizeof(Entry<Key>); }
  __device__ __forceinline__ static Entry<Key>& at(unsigned i) {
    return dynamic_shared<Entry<Key>>()[i + i / kPadEvery];
  }
  __device__ __forceinline__ static void store(int first, const Own& own) {
#pragma unroll
    for (int e = 0; e < kEach; ++e) at(first + e) = own[e];
  }

  /// The entries from rank `rank` on, in the merge of the runs [a, a_end) and [b, b_end).
  __device__ __forceinline__ static Own merge(int a, int a_end, int b, int b_end, int rank) {
    int low = std::max(rank - (b_end - b), 0), high = std::min(rank, a_end - a);
    while (low < high) {
      const int middle = (low + high) >> 1;
      if (at(b + rank - 1 - middle) < at(a + middle)) high = middle;
      else low = middle + 1;
    }
    a += low;
    b += rank - low;
    const auto head = [](int i, int end) { return i < end ? at(i) : Entry<Key>::last(); };
    Entry<Key> x = head(a, a_end), y = head(b, b_end);
    Own own;
#pragma unroll
    for (int e = 0; e < kEach; ++e) {
      const bool from_b = y < x;
      own[e] = from_b ? y : x;
      a += from_b ? 0 : 1;
      b += from_b ? 1 : 0;
      const Entry<Key> next = head(from_b ? b : a, from_b ? b_end : a_end);
      x = from_b ? x : next;
      y = from_b ? next : y;
    }
    return own;
  }
};

/// Batcher's odd-even network of 19 comparisons.
template <class Key>
__device__ __forceinline__ void sort_in_registers(std::array<Entry<Key>, kEach>& own) {
  constexpr int kPairs[][2] = {{0, 1}, {2, 3}, {4, 5}, {6, 7}, {0, 2}, {1, 3}, {4, 6}, {5, 7}, {1, 2}, {5, 6},
                               {0, 4}, {1, 5}, {2, 6}, {3, 7}, {2, 4}, {3, 5}, {1, 2}, {3, 4}, {5, 6}};
#pragma unroll
  for (int i = 0; i < 19; ++i) {
    const Entry<Key> a = own[kPairs[i][0]], b = own[kPairs[i][1]];
    own[kPairs[i][0]] = b < a ? b : a;
    own[kPairs[i][1]] = b < a ? a : b;
  }
}

/// Sorts pieces of rows, each of `piece` entries (a power of two), and writes the first k of each, `spacing` apart.
/// A block holds several whole rows, or one piece of a longer row.
template <class Key>
__global__ void __launch_bounds__(Entry<Key>::kLargestTile / kEach)
    sort_pieces(const Sort sort, Scratch<Key> from, Scratch<Key> to, int piece, int spacing) {
  using Shared = SharedEntries<Key>;
  await_previous_kernel();
  const int tile = blockDim.x * kEach, lanes = piece / kEach, tile_rows = tile / piece;
  const std::int64_t row_pieces = ceil_div(from.row_size, piece);
  const int kept = static_cast<int>(std::min<std::int64_t>(std::min(sort.k, from.row_size), piece));
  const int longest_run = round_up(kept, kEach);
  for (std::int64_t block = blockIdx.x; block < ceil_div(sort.rows, tile_rows) * row_pieces; block += gridDim.x) {
    const std::int64_t first_row = block / row_pieces * tile_rows, number = block % row_pieces;
    const int rows = static_cast<int>(std::min<std::int64_t>(sort.rows - first_row, tile_rows));
    // The entries of a short piece go to its first threads, so that the others have nothing to merge.
    const int filled = static_cast<int>(ceil_div(std::min<std::int64_t>(from.row_size - number * piece, piece), kEach));
    const int lane = threadIdx.x % lanes;
    const std::int64_t row = first_row + threadIdx.x / lanes, first = number * piece + lane;
    const std::int64_t end = row < sort.rows && lane < filled ? from.row_size : 0;
    typename Shared::Own own;
    if (from.entries == nullptr) {
      own = sort.entries<Key>(row, first, filled, end);
    } else {
#pragma unroll
      for (int e = 0; e < kEach; ++e)
        own[e] = first + e * filled < end ? from.entries[row * end + first + e * filled] : Entry<Key>::last();
    }
    sort_in_registers(own);
    __syncthreads();
    Shared::store(threadIdx.x * kEach, own);
    __syncthreads();

    for (int run = kEach; run < piece; run *= 2) {
      // Only as many threads merge as the kept entries need. They are the block's first, so whole warps can idle.
      const int length = std::min(run, longest_run), threads = std::min(2 * run, longest_run) / kEach;
      const int a = threadIdx.x / threads * 2 * run, rank = threadIdx.x % threads * kEach;
      const bool busy = a < rows * piece && (a & (piece - 1)) + rank < filled * kEach;
      if (busy) own = Shared::merge(a, a + length, a + run, a + run + length, rank);
      __syncthreads();
      if (busy) Shared::store(a + rank, own);
      __syncthreads();
    }

    for (int i = threadIdx.x; i < rows * kept; i += blockDim.x) {
      const Entry<Key> entry = Shared::at(i / kept * piece + i % kept);
      const std::int64_t rank = number * spacing + i % kept;
      if (to.entries == nullptr) sort.put(first_row + i / kept, rank, entry);
      else if (rank < to.row_size) to.entries[(first_row + i / kept) * to.row_size + rank] = entry;
    }
  }
}

/// Element i of a row belongs to group i % groups. Finds the entry of each group that sorts first.
template <class Key>
__global__ void RETAPE_LAUNCH_BOUNDS(256, 16 / sizeof(Key)) first_of_each_group(const Sort sort, Scratch<Key> to) {
  await_previous_kernel();
  const std::int64_t groups = to.row_size;
  for (std::int64_t i = grid_thread(); i < sort.rows * groups; i += grid_threads()) {
    const std::int64_t row = i / groups;
    Entry<Key> first = Entry<Key>::last();
#pragma unroll 1
    for (std::int64_t start = i % groups; start < sort.n; start += kEach * groups) {
      const auto own = sort.entries<Key>(row, start, groups, sort.n);
#pragma unroll
      for (int e = 0; e < kEach; ++e) first = own[e] < first ? own[e] : first;
    }
    to.entries[i] = first;
  }
}

/// Expands each of the k entries in `from` into the `members` entries of its group.
template <class Key>
__global__ void list_groups(const Sort sort, const Entry<Key>* from, Entry<Key>* to, std::int64_t groups, int members) {
  await_previous_kernel();
  for (std::int64_t i = grid_thread(); i < sort.rows * sort.k * members; i += grid_threads()) {
    const std::int64_t chosen = i / members;
    const std::int64_t place = static_cast<std::int64_t>(from[chosen].place) % groups + i % members * groups;
    Entry<Key> entry = Entry<Key>::last();
    if (place < sort.n)
      entry = {static_cast<Key>(place), sort.key_of<Key>(sort.bits_at(chosen / sort.k * sort.n + place))};
    to[i] = entry;
  }
}

/// How many of the first `rank` entries in the merge of a and b come from a. A warp searches together.
template <class Key>
__device__ __forceinline__ std::int64_t taken_from_first(const Entry<Key>* a, std::int64_t a_size, const Entry<Key>* b,
                                                         std::int64_t b_size, std::int64_t rank) {
  std::int64_t low = std::max<std::int64_t>(rank - b_size, 0), high = std::min(rank, a_size);
  while (low < high) {
    const std::int64_t step = ceil_div(high - low, kWarpSize), probe = low + lane_id() * step;
    const int taken = warp_reduce(probe < high && a[probe] < b[rank - 1 - probe] ? 1 : 0, Sum{});
    high = std::min(high, low + taken * step);
    if (taken > 0) low += (taken - 1) * step + 1;
  }
  return low;
}

/// Merges each row's runs in pairs. They start `run` entries apart, and only their first k entries count.
template <class Key>
__global__ void RETAPE_LAUNCH_BOUNDS(kMergeThreads, 32 / sizeof(Key))
    merge_runs(const Sort sort, Scratch<Key> from, Scratch<Key> to, std::int64_t run) {
  using Shared = SharedEntries<Key>;
  __shared__ std::int64_t splits[2];
  await_previous_kernel();
  const std::int64_t n = from.row_size, row_tiles = ceil_div(n, kMergeTile), longest = std::min(run, sort.k);
  for (std::int64_t block = blockIdx.x; block < sort.rows * row_tiles; block += gridDim.x) {
    const std::int64_t row = block / row_tiles, first = block % row_tiles * kMergeTile;
    const std::int64_t rank = first & (2 * run - 1), pair = first - rank;
    const std::int64_t a_size = std::min(longest, n - pair);
    const std::int64_t b_size = std::max<std::int64_t>(std::min(longest, n - pair - run), 0);
    const std::int64_t left = std::min(a_size + b_size, sort.k) - rank;
    if (left <= 0) continue;
    const int count = static_cast<int>(std::min<std::int64_t>(left, +kMergeTile));
    const Entry<Key>* a = from.entries + row * n + pair;
    __syncthreads();
    if (warp_id() < 2) {
      const std::int64_t split = taken_from_first(a, a_size, a + run, b_size, rank + warp_id() * count);
      if (lane_id() == 0) splits[warp_id()] = split;
    }
    __syncthreads();
    const std::int64_t a_first = splits[0];
    const int from_a = static_cast<int>(splits[1] - a_first);
    typename Shared::Own own;
#pragma unroll
    for (int e = 0; e < kEach; ++e) {
      const int i = std::min<int>(threadIdx.x + e * kMergeThreads, count - 1);
      own[e] = a[i < from_a ? a_first + i : run + rank - a_first + i - from_a];
    }
#pragma unroll
    for (int e = 0; e < kEach; ++e) Shared::at(threadIdx.x + e * kMergeThreads) = own[e];
    __syncthreads();
    own = Shared::merge(0, from_a, from_a, count, std::min<int>(threadIdx.x * kEach, count));
    __syncthreads();
    Shared::store(threadIdx.x * kEach, own);
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kMergeThreads) {
      if (to.entries == nullptr) sort.put(row, first + i, Shared::at(i));
      else to.entries[row * to.row_size + first + i] = Shared::at(i);
    }
  }
}

template <class Key>
void run_with_keys(const Sort& sort) {
  constexpr int kLargestTile = Entry<Key>::kLargestTile;
  std::array<std::optional<Buffer>, 2> buffers;
  int passes = 0;
  const auto scratch = [&](std::int64_t row_size) {
    Buffer& buffer = buffers[passes++ % 2].emplace(current_device(), sort.rows * row_size * sizeof(Entry<Key>));
    return Scratch<Key>{buffer.data<Entry<Key>>(), row_size};
  };
  Scratch<Key> from{nullptr, sort.n};
  const auto sort_into = [&](Scratch<Key> to, int piece, std::int64_t spacing) {
    const int tile = std::max(piece, 128 * kEach);
    launch(sort_pieces<Key>,
           {.grid = capped_blocks(ceil_div(sort.rows, tile / piece) * ceil_div(from.row_size, piece)),
            .block = tile / kEach,
            .shared_bytes = SharedEntries<Key>::bytes(tile),
            .early = true},
           sort, from, to, piece, static_cast<int>(spacing));
    from = to;
  };

  const auto keep_first_k = [&](bool as_results) {
    const auto last = [&] { return as_results ? Scratch<Key>{} : scratch(sort.k); };
    // For a small k, the first k entries of all pieces form a much shorter row, which is sorted in turn.
    while (sort.k <= kLargestTile / 4 && from.row_size > kLargestTile)
      sort_into(scratch(ceil_div(from.row_size, kLargestTile) * sort.k), kLargestTile, sort.k);
    const std::int64_t n = from.row_size;
    if (n <= kLargestTile) return sort_into(last(), std::max<int>(std::bit_ceil(static_cast<unsigned>(n)), +kEach), 0);
    sort_into(scratch(n), kLargestTile, kLargestTile);
    for (std::int64_t run = kLargestTile; run < n; run *= 2) {
      const Scratch<Key> to = 2 * run < n ? scratch(n) : last();
      launch(merge_runs<Key>,
             {.grid = capped_blocks(sort.rows * ceil_div(n, kMergeTile)),
              .block = kMergeThreads,
              .shared_bytes = SharedEntries<Key>::bytes(kMergeTile),
              .early = true},
             sort, from, to, run);
      from = to;
    }
  };
  // Rank the groups by their best entry: the top k entries all lie in the top k groups, so only those need sorting.
  auto members = static_cast<int>(std::min(std::sqrt(static_cast<double>(sort.n) / static_cast<double>(sort.k)), 64.0));
  if (members > kEach) members -= members % kEach;
  const std::int64_t tiles_to_pay = (sort.k <= kLargestTile / 4 ? 2 : 4) * properties().multiprocessors;
  if (members >= 4 && sort.rows * sort.n > tiles_to_pay * kLargestTile) {
    const std::int64_t groups = ceil_div(sort.n, members);
    from = scratch(groups);
    launch(first_of_each_group<Key>, one_thread_each(sort.rows * groups), sort, from);
    keep_first_k(false);
    const Scratch<Key> to = scratch(sort.k * members);
    launch(list_groups<Key>, one_thread_each(sort.rows * to.row_size), sort, from.entries, to.entries, groups, members);
    from = to;
  }
  keep_first_k(true);
}

void run(const Sort& sort) {
  constexpr std::uint64_t kWord = ~std::uint32_t{0};
  const bool narrow = (sort.bytes <= 4 || sort.largest_key <= kWord) && static_cast<std::uint64_t>(sort.n) <= kWord;
  narrow ? run_with_keys<std::uint32_t>(sort) : run_with_keys<std::uint64_t>(sort);
}

}  // namespace

void sort_ids(std::int64_t* sorted, std::int64_t* places, const std::int64_t* ids, std::int64_t rows, std::int64_t n,
              std::int64_t limit) {
  run({ids, sorted, places, rows, n, n, sizeof(std::int64_t), false, 0, 0, static_cast<std::uint64_t>(limit)});
}

void GpuPrimitives::topk(const View& values, const View& indices, const View& in, bool largest) {
  run(sort_of(in, values.data, indices, values.shape[1], largest));
}

}  // namespace retape::detail::gpu
