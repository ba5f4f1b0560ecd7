#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>

namespace retape::detail::gpu {
namespace {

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

template <class T>
__global__ void search_rows(std::int64_t* places, const T* sorted, const T* values, std::int64_t count,
                            Divisor row_values, std::int64_t length, bool right) {
  const auto comparable = [](T x) {
    if constexpr (sizeof(T) == 2) return to_float(x);
    else return x;
  };
  await_previous_kernel();
  for (std::int64_t i = grid_thread(); i < count; i += grid_threads()) {
    std::int64_t row = i;
    row_values.divide(row);
    const T* line = sorted + row * length;
    places[i] = place_among(length, [&](std::int64_t k) { return comparable(line[k]); }, comparable(values[i]), right);
  }
}

}  // namespace

void GpuPrimitives::search(const View& places, const View& sorted, const View& values, bool right) {
  constexpr int kValuesEach = 4;
  const std::int64_t count = places.shape.numel();
  const auto run = [&]<class T>(T) {
    launch(search_rows<T>, one_thread_each(count < 1 << 20 ? count : count / kValuesEach), places.as<std::int64_t>(),
           sorted.as<T>(), values.as<T>(), count, Divisor(values.shape[1]), sorted.shape[1], right);
  };
  if (values.dtype == f64) run(double{});
  else if (values.dtype == i64) run(std::int64_t{});
  else if (values.dtype == i32) run(std::int32_t{});
  else if (size_of(values.dtype) == 1) run(std::uint8_t{});
  else dispatch_float(values.dtype, run);
}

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

}  // namespace retape::detail::gpu
