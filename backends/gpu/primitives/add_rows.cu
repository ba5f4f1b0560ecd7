// table[ids[i]] += rows[i], in a fixed order. With a small table, each table entry gets a block that searches all the
// ids. Otherwise the ids are sorted, and threads sum the runs of equal ids (a segmented reduction).

#include <optional>
#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/add_rows.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <retape/backends/gpu/primitives/sort.hpp>
#include <retape/core/modes.hpp>

namespace retape::detail::gpu {
namespace {

/// In add_searched_rows, this many threads take adjacent packs of one row, and the block's other threads take other
/// rows.
constexpr int kAcross = 8;
constexpr int kSearchThreads = 512;
constexpr int kInFlight = 8;
constexpr int kMaxSearched = 1 << 16;
/// The sorted ids that one thread goes through.
constexpr int kChunk = 32;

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

  /// Reduces the sums of the block's threads for each column, and adds the totals to the table's entry `id`.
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

/// One round of summing runs of equal ids. A negative id stands for no row.
struct Round {
  std::int64_t n;
  const std::int64_t* ids;
  /// For the first round: each sorted id's original position within its list of `list_size` ids. Later rounds read
  /// `partials` in order instead.
  const std::int64_t* places;
  Divisor list_size;
  const void* partials;
  /// Two for each chunk: the sums of the runs that cross its start and its end, and their ids. They are the next
  /// round's rows, so a long run shrinks by kChunk / 2 in each round.
  std::int64_t* next_ids;
  void* next_partials;
};

/// A thread takes one pack of the rows of one chunk. The runs that lie wholly within the chunk go to the table.
template <class Access, bool kFirst>
__global__ void __launch_bounds__(128) add_runs(const RowSum<Access> job, const Round round) {
  using Values = typename RowSum<Access>::Values;
  struct alignas(std::min<std::size_t>(sizeof(Values), 16)) Partial {
    Values values;
  };
  using Row = std::conditional_t<kFirst, typename Access::Loaded, Values>;
  await_previous_kernel();
  const std::int64_t packs = job.width / job.kWidth;
  const auto id_at = [&](std::int64_t i) { return i >= 0 && i < round.n ? round.ids[i] : -1; };
  for (std::int64_t thread = grid_thread(); thread < ceil_div(round.n, kChunk) * packs; thread += grid_threads()) {
    const std::int64_t chunk = thread / packs, pack = thread % packs, column = pack * job.kWidth;
    const std::int64_t begin = chunk * kChunk, end = std::min(begin + kChunk, round.n);
    const std::int64_t id_before = id_at(begin - 1);
    const auto pass_on = [&](int side, const Values& sum) {
      static_cast<Partial*>(round.next_partials)[(2 * chunk + side) * packs + pack].values = sum;
    };
    Values sum{};
    std::int64_t entering = -1, leaving = -1;
#pragma unroll 1
    for (std::int64_t first = begin; first < end; first += kInFlight) {
      std::int64_t ids[kInFlight + 1], places[kInFlight];
#pragma unroll
      for (int u = 0; u <= kInFlight; ++u) ids[u] = id_at(first + u);
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) places[u] = kFirst && first + u < end ? round.places[first + u] : 0;
      Row rows[kInFlight] = {};
      typename Access::Loaded old[kInFlight] = {};
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (kFirst && first + u < end && !job.entries.admits(ids[u])) ids[u] = -1;
        if (ids[u] < 0) continue;
        if constexpr (kFirst) {
          std::int64_t list = first + u;
          const std::int64_t list_start = first + u - round.list_size.divide(list);
          rows[u] = Access::load(job.rows, (list_start + places[u]) * job.width + column);
        } else {
          rows[u] = static_cast<const Partial*>(round.partials)[(first + u) * packs + pack].values;
        }
        if (ids[u] != ids[u + 1]) old[u] = Access::load(job.table, ids[u] * job.width + column);
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (ids[u] < 0) continue;
        job.add(sum, rows[u]);
        const bool ends = ids[u] != ids[u + 1];
        if (!ends && first + u + 1 < end) continue;
        if (ids[u] == id_before) {
          entering = ids[u];
          pass_on(0, sum);
          sum = {};
        } else if (ends) {
          job.add(sum, old[u]);
          Access::store(job.table, ids[u] * job.width + column, sum);
          sum = {};
        }
        if (!ends) leaving = ids[u];
      }
    }
    if (leaving >= 0) pass_on(1, sum);
    if (pack == 0 && round.next_ids != nullptr) {
      round.next_ids[2 * chunk] = entering;
      round.next_ids[2 * chunk + 1] = leaving;
    }
  }
}

/// Calls the function with a RowSum that moves packs if the views' dtypes and alignment allow, else single elements.
template <class F>
void dispatch_job(const View& table, const View& rows, const F& function) {
  const std::int64_t width = table.shape[1];
  const bool aligned = table.dtype == rows.dtype && is_aligned(table.data) && is_aligned(rows.data) &&
                       width % pack_size(table.dtype) == 0;
  dispatch_access(table.dtype, aligned, [&](auto access) {
    function(RowSum<decltype(access)>{
        elements(table), elements(rows), rows.shape[0], width, {table.shape[0], width, bad_index_flag("index")}});
  });
}

}  // namespace

void add_sorted_rows(const View& table, const View& rows, const std::int64_t* ids, std::int64_t lists) {
  const std::int64_t n = rows.shape[0];
  const Buffer sorted(current_device(), 2 * n * sizeof(std::int64_t));
  sort_ids(sorted.data<std::int64_t>(), sorted.data<std::int64_t>() + n, ids, lists, n / lists, table.shape[0]);
  dispatch_job(table, rows, [&]<class Access>(const RowSum<Access>& job) {
    Round round{n, sorted.data<std::int64_t>(), sorted.data<std::int64_t>() + n, Divisor(n / lists)};
    std::array<std::optional<Buffer>, 2> buffers;
    for (int number = 0; round.n > 0; ++number) {
      const std::int64_t chunks = ceil_div(round.n, kChunk), next = chunks > 1 ? 2 * chunks : 0;
      if (next > 0) {
        const std::size_t row_bytes = sizeof(std::int64_t) + job.width * sizeof(typename Access::Value);
        round.next_ids = buffers[number % 2].emplace(current_device(), next * row_bytes).template data<std::int64_t>();
        round.next_partials = round.next_ids + next;
      }
      launch(number == 0 ? add_runs<Access, true> : add_runs<Access, false>,
             {.grid = capped_blocks(chunks * job.width / job.kWidth, 128), .block = 128, .early = true}, job, round);
      round = {.n = next, .ids = round.next_ids, .partials = round.next_partials};
    }
  });
}

void GpuPrimitives::add_rows(const View& table, const View& rows, const View& ids) {
  const std::int64_t n = ids.shape.numel(), entries = table.shape[0], width = table.shape[1];
  if (n == 0) return;
  bool searched = false;
  dispatch_job(table, rows, [&]<class Access>(const RowSum<Access>& job) {
    const std::int64_t slices = ceil_div(width, job.kSliceWidth), blocks = entries * slices;
    searched = n <= kMaxSearched && blocks > 0 && blocks <= 8 * properties().multiprocessors && blocks * n <= 1 << 24;
    if (searched) {
      launch(add_searched_rows<Access>, {.grid = {entries, slices}, .block = kSearchThreads, .early = true}, job,
             ids.as<std::int64_t>());
    }
  });
  if (searched) return;
  // For short or few rows, atomic additions are faster than sorting the ids. But scatter_add sums a 16-bit table in an
  // f32 buffer of the table's size, so a large 16-bit table takes the sort.
  const bool widens_much = size_of(table.dtype) < 4 && entries * width > 1 << 22;
  if (!modes().deterministic && !widens_much && (n * width <= 1 << 21 || (width <= 256 && size_of(table.dtype) >= 4)))
    return scatter_add(table, rows, {ids.data, i64, rows.shape, {1, 0}}, 0);
  add_sorted_rows(table, rows, ids.as<std::int64_t>(), 1);
}

}  // namespace retape::detail::gpu
