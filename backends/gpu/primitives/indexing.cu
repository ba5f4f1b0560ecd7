#include <retape/backends/gpu/primitives/indexer.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <retape/backends/gpu/primitives/sort.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kThreads = 256;

/// The axis that indices select from.
struct IndexedAxis {
  std::int64_t size, stride;
  BadIndexFlag flag;

  __device__ __forceinline__ bool admits(std::int64_t index) const {
    if (index >= 0 && index < size) return true;
    flag.report(index, size);
    return false;
  }
};

View without_stride(View view, int axis) {
  view.strides[axis] = 0;
  return view;
}

struct alignas(16) Bits128 {
  std::uint32_t words[4];
};

/// The indexer's views are out, source and index. A bad index gives zero.
template <class Bits>
__global__ void gather_bits(void* out, const void* source, const std::int64_t* index,
                            const RETAPE_GRID_CONSTANT Indexer<3> indexer, IndexedAxis axis) {
  await_previous_kernel();
  for (std::int64_t i = grid_thread(); i < indexer.count(); i += grid_threads()) {
    const auto offsets = indexer.offsets(i);
    const std::int64_t chosen = index[offsets[2]];
    Bits bits{};
    if (axis.admits(chosen)) bits = static_cast<const Bits*>(source)[offsets[1] + chosen * axis.stride];
    static_cast<Bits*>(out)[offsets[0]] = bits;
  }
}

auto gather_kernel(std::size_t bytes) {
  if (bytes == 16) return gather_bits<Bits128>;
  if (bytes == 8) return gather_bits<std::uint64_t>;
  if (bytes == 4) return gather_bits<std::uint32_t>;
  return bytes == 2 ? gather_bits<std::uint16_t> : gather_bits<std::uint8_t>;
}

struct Scatter {
  Elements out, source;
  const std::int64_t* index;
  Indexer<3> lines;  // of source, index and out
  std::int64_t length, source_stride, index_stride;
  IndexedAxis axis;
  int owners;  // a power of two
};

/// Atomic additions would come in any order. So each target has one owner, which walks the whole line.
template <class Value>
__global__ void scatter(const RETAPE_GRID_CONSTANT Scatter s) {
  await_previous_kernel();
  for (std::int64_t thread = grid_thread(); thread < s.lines.count() * s.owners; thread += grid_threads()) {
    const auto offsets = s.lines.offsets(thread / s.owners);
    const std::int64_t owner = thread & (s.owners - 1);
    for (std::int64_t i = 0; i < s.length; ++i) {
      const std::int64_t chosen = s.index[offsets[1] + i * s.index_stride];
      if ((chosen & (s.owners - 1)) != owner || !s.axis.admits(chosen)) continue;
      const std::int64_t to = offsets[2] + chosen * s.axis.stride;
      const auto term = s.source.load<Value>(offsets[0] + i * s.source_stride);
      s.out.store(to, binary<BinaryOp::add>(s.out.load<Value>(to), term));
    }
  }
}

// A block of add_sorted_rows takes kAcross packs of kDown sorted ids, and the runs of equal ids that start there.
constexpr int kAcross = 8, kDown = kThreads / kAcross;
constexpr int kShortRun = 8;

template <class Access>
struct RowSum {
  static constexpr int kWidth = Access::kWidth;
  using Values = std::array<typename Access::Value, kWidth>;

  Elements table, rows;
  const SortEntry* sorted;
  std::int64_t n, width;
  IndexedAxis entries;

  __device__ __forceinline__ bool has_id(std::int64_t i, std::int64_t id) const {
    return i >= 0 && i < n && sorted[i].key == id;
  }

  /// Adds up the rows at `first`, `first` + `step`, ... for as long as they have that id.
  __device__ __forceinline__ Values gather(std::int64_t id, std::int64_t first, int step, std::int64_t column) const {
    constexpr int kInFlight = kWidth > 1 ? kShortRun : 2;
    Values sum{};
    for (bool more = true; more; first += kInFlight * step) {
      SortEntry found[kInFlight];
      typename Access::Loaded loaded[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u)
        found[u] = first + u * step < n ? sorted[first + u * step] : SortEntry{~id, 0};
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        loaded[u] =
            found[u].key == id ? Access::load(rows, found[u].place * width + column) : typename Access::Loaded{};
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) add(sum, loaded[u]);
      more = found[kInFlight - 1].key == id;
    }
    return sum;
  }

  __device__ __forceinline__ void add_to_table(std::int64_t id, std::int64_t column, Values sum) const {
    add(sum, Access::load(table, id * width + column));
    Access::store(table, id * width + column, sum);
  }

  template <class Terms>
  __device__ __forceinline__ static void add(Values& sum, const Terms& terms) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sum[e] += terms[e];
  }
};

/// A short run is summed by the threads at its start, and a long one by the whole block.
template <class Access>
__global__ void __launch_bounds__(kThreads) add_sorted_rows(RowSum<Access> job) {
  using Values = typename RowSum<Access>::Values;
  __shared__ bool starts_long_run[kDown];
  __shared__ Values partials[kDown][kAcross];
  await_previous_kernel();
  const int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
  for (std::int64_t base = std::int64_t{blockIdx.x} * kDown; base < job.n; base += std::int64_t{gridDim.x} * kDown) {
    const std::int64_t i = base + down, id = i < job.n ? job.sorted[i].key : 0;
    const bool starts = i < job.n && !job.has_id(i - 1, id) && job.entries.admits(id);
    const bool is_long = starts && job.has_id(i + kShortRun - 1, id);
    __syncthreads();
    starts_long_run[down] = is_long;
    __syncthreads();
    for (std::int64_t slice = blockIdx.y; slice * kAcross * Access::kWidth < job.width; slice += gridDim.y) {
      const std::int64_t column = (slice * kAcross + across) * Access::kWidth;
      const bool inside = column < job.width;
      if (starts && !is_long && inside) job.add_to_table(id, column, job.gather(id, i, 1, column));
      for (int run = 0; run < kDown; ++run) {
        if (!starts_long_run[run]) continue;
        const std::int64_t run_id = job.sorted[base + run].key;
        if (inside) partials[down][across] = job.gather(run_id, base + run + down, kDown, column);
        __syncthreads();
        if (down == 0 && inside) {
          Values sum{};
          for (int part = 0; part < kDown; ++part) job.add(sum, partials[part][across]);
          job.add_to_table(run_id, column, sum);
        }
        __syncthreads();
      }
    }
  }
}

}  // namespace

void GpuPrimitives::gather(const View& out, const View& source, const View& index, int axis) {
  const Indexer indexer(coalesce(out, without_stride(source, axis), index));
  launch(gather_kernel(size_of(out.dtype)), one_thread_each(indexer.count()), out.data, source.data,
         index.as<std::int64_t>(), indexer, {source.shape[axis], source.strides[axis], bad_index_flag("index")});
}

void GpuPrimitives::take_rows(const View& rows, const View& table, const View& ids) {
  const std::size_t row_bytes = table.shape[1] * size_of(table.dtype);
  std::size_t unit = 16;
  while (row_bytes % unit != 0 || !is_aligned(rows.data, unit) || !is_aligned(table.data, unit)) unit /= 2;
  const auto width = static_cast<std::int64_t>(row_bytes / unit);
  const Indexer indexer(Layout<3>{2, {width, ids.shape.numel()}, {{{1, 1, 0}, {width, 0, 1}}}});
  launch(gather_kernel(unit), one_thread_each(indexer.count()), rows.data, table.data, ids.as<std::int64_t>(), indexer,
         {table.shape[0], width, bad_index_flag("index")});
}

void GpuPrimitives::scatter_add(const View& out, const View& source, const View& index, int axis) {
  if (index.shape.numel() == 0) return;
  if (size_of(out.dtype) == 2) {  // so that each sum is rounded once
    const Buffer buffer(current_device(), out.shape.numel() * sizeof(float));
    const View wide{buffer.data(), f32, out.shape, contiguous_strides(out.shape)};
    copy(wide, out);
    scatter_add(wide, source, index, axis);
    return copy(out, wide);
  }
  View first_of_line = source;
  first_of_line.shape[axis] = 1;
  const Indexer lines(coalesce(first_of_line, index, out));
  const std::int64_t length = index.shape[axis];
  int owners = 1;
  while (owners < std::min(length, out.shape[axis]) && owners * lines.count() < kThreads * properties().multiprocessors)
    owners *= 2;
  const Scatter job{elements(out),
                    elements(source),
                    index.as<std::int64_t>(),
                    lines,
                    length,
                    source.strides[axis],
                    index.strides[axis],
                    {out.shape[axis], out.strides[axis], bad_index_flag("index")},
                    owners};
  dispatch_value(out.dtype,
                 [&](auto zero) { launch(scatter<decltype(zero)>, one_thread_each(lines.count() * owners), job); });
}

void GpuPrimitives::add_rows(const View& table, const View& rows, const View& ids) {
  const std::int64_t n = ids.shape.numel(), width = table.shape[1];
  if (n == 0) return;
  const Buffer sorted(current_device(), n * sizeof(SortEntry));
  sort_rows(sorted.data<SortEntry>(), elements(ids), 1, n, n, false);
  const bool aligned = table.dtype == rows.dtype && is_aligned(table.data) && is_aligned(rows.data) &&
                       width % pack_size(table.dtype) == 0;
  dispatch_access(table.dtype, aligned, [&](auto access) {
    using Access = decltype(access);
    const Grid grid(capped_blocks(n, kDown), std::min(ceil_div(width, kAcross * Access::kWidth), kMaxBlocksY));
    launch(add_sorted_rows<Access>, {.grid = grid, .block = kThreads, .early = true},
           {elements(table),
            elements(rows),
            sorted.data<SortEntry>(),
            n,
            width,
            {table.shape[0], width, bad_index_flag("index")}});
  });
}

}  // namespace retape::detail::gpu
