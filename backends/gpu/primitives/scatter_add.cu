// scatter_add, by atomic additions. Their order varies, so under Deterministic floating terms are sorted by target.

#include <optional>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/add_rows.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <retape/core/modes.hpp>
#include <utility>

namespace retape::detail::gpu {
namespace {

/// The consecutive terms along the axis that one thread takes. The thread sums adjacent terms with equal indices before
/// it adds atomically.
constexpr int kTerms = 4;

struct Scatter {
  void* out;
  Elements source;
  const std::int64_t* index;
  Indexer<4> groups;  // offsets in source, index and out, and the position along the axis
  std::int64_t length, source_stride, index_stride;
  IndexedAxis axis;
  unsigned copies;  // copies of out, which blocks take round-robin
  std::int64_t copy_size;
};

/// T is out's element, unsigned for integers.
template <class T>
__global__ void add_atomically(const RETAPE_GRID_CONSTANT Scatter s) {
  using Value = std::conditional_t<std::is_integral_v<T>, std::int64_t, T>;
  await_previous_kernel();
  T* const out = static_cast<T*>(s.out) + blockIdx.x % s.copies * s.copy_size;
  for (std::int64_t group = grid_thread(); group < s.groups.count(); group += grid_threads()) {
    const auto offsets = s.groups.offsets(group);
    const auto count = static_cast<int>(std::min<std::int64_t>(s.length - offsets[3], +kTerms));
    std::int64_t chosen[kTerms + 1] = {};
    T terms[kTerms] = {};
#pragma unroll
    for (int i = 0; i < kTerms; ++i) chosen[i] = s.index[offsets[1] + std::min(i, count - 1) * s.index_stride];
#pragma unroll
    for (int i = 0; i < kTerms; ++i)
      if (i < count) terms[i] = static_cast<T>(s.source.load<Value>(offsets[0] + i * s.source_stride));
    T sum = terms[0];
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const bool last = i + 1 == kTerms || chosen[i + 1] != chosen[i];
      if (last && s.axis.admits(chosen[i])) atomicAdd(out + offsets[2] + chosen[i] * s.axis.stride, sum);
      if (i + 1 < kTerms) sum = last ? terms[i + 1] : sum + terms[i + 1];
    }
  }
}

/// The indexer's views are the ids, the index and out's rows. A bad index gets an id that no row has.
__global__ void number_targets(std::int64_t* ids, const std::int64_t* index,
                               const RETAPE_GRID_CONSTANT Indexer<3> indexer, IndexedAxis axis) {
  await_previous_kernel();
  for (std::int64_t i = grid_thread(); i < indexer.count(); i += grid_threads()) {
    const auto offsets = indexer.offsets(i);
    const std::int64_t chosen = index[offsets[1]];
    ids[offsets[0]] = axis.admits(chosen) ? offsets[2] + chosen * axis.stride : -1;
  }
}

/// Converts only the elements that the index names. The indexer's views are the index, `to` and `from`.
__global__ void convert_targets(Elements to, Elements from, const std::int64_t* index,
                                const RETAPE_GRID_CONSTANT Indexer<3> indexer, IndexedAxis axis,
                                std::int64_t from_stride) {
  await_previous_kernel();
  for (std::int64_t i = grid_thread(); i < indexer.count(); i += grid_threads()) {
    const auto offsets = indexer.offsets(i);
    if (const std::int64_t chosen = index[offsets[0]]; axis.admits(chosen))
      to.store_real(offsets[1] + chosen * axis.stride, from.load<float>(offsets[2] + chosen * from_stride));
  }
}

void copy_targets(const View& to, const View& from, const View& index, int axis) {
  const auto along_index = [&](View x) {
    x.shape = index.shape;
    x.strides[axis] = 0;
    return x;
  };
  const View order{nullptr, i64, index.shape, contiguous_strides(index.shape)};
  launch(convert_targets, one_thread_each(index.shape.numel()), elements(to), elements(from), index.as<std::int64_t>(),
         Indexer(coalesce_in_order(order, index, along_index(to), along_index(from))),
         {to.shape[axis], to.strides[axis], bad_index_flag("index")}, from.strides[axis]);
}

View contiguous(void* data, DType dtype, const Shape& shape) { return {data, dtype, shape, contiguous_strides(shape)}; }

bool lie_alike(const View& a, const View& b) {
  for (int axis = 0; axis < a.shape.rank(); ++axis)
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  return true;
}

/// Adds to one of `copies` contiguous copies of out, which follow each other in memory.
void scatter_atomically(const View& out, const View& source, const View& index, int axis, std::int64_t copies) {
  const auto in_groups = [&](View view, std::int64_t stride) {
    view.shape = source.shape;
    view.shape[axis] = ceil_div(view.shape[axis], kTerms);
    view.strides[axis] = stride * kTerms;
    return view;
  };
  View positions = source;
  for (int other = 0; other < source.shape.rank(); ++other) positions.strides[other] = 0;
  const View terms = in_groups(source, source.strides[axis]), indices = in_groups(index, index.strides[axis]);
  // Threads follow the source's order in memory. A broadcast source has none, and might send them all to one target.
  const bool repeats = std::ranges::count(source.strides, 0) > 0;
  const View order = repeats ? contiguous(nullptr, source.dtype, terms.shape) : terms;
  const Indexer groups(coalesce_in_order(order, terms, indices, in_groups(out, 0), in_groups(positions, 1)));
  auto kernel = out.dtype == i64 ? add_atomically<unsigned long long> : add_atomically<unsigned>;
  if (is_floating(out.dtype)) kernel = out.dtype == f64 ? add_atomically<double> : add_atomically<float>;
  launch(kernel, one_thread_each(groups.count()),
         {out.data,
          elements(source),
          index.as<std::int64_t>(),
          groups,
          source.shape[axis],
          source.strides[axis],
          index.strides[axis],
          {out.shape[axis], out.strides[axis], bad_index_flag("index")},
          static_cast<unsigned>(copies),
          out.shape.numel()});
}

/// Atomic additions to one cache line are serialised. So where many terms meet few targets, they go to several copies
/// of out, which are then summed.
void scatter_unordered(const View& out, const View& source, const View& index, int axis) {
  const std::int64_t targets = out.shape.numel(), terms = source.shape.numel();
  const std::int64_t copies = std::min<std::int64_t>(std::min(terms / 16, std::int64_t{1} << 19) / (targets + 32), 512);
  if (terms < 1 << 15 || copies < 8 || targets == 0) return scatter_atomically(out, source, index, axis, 1);
  const Buffer buffer(current_device(), (copies + 1) * targets * size_of(out.dtype));
  const View all = contiguous(buffer.data(), out.dtype, {1, copies + 1, targets});
  const View first = contiguous(buffer.data(), out.dtype, out.shape);
  primitives().fill(all, 0);
  primitives().copy(first, out);
  scatter_atomically(first, source, index, axis, copies + 1);
  primitives().reduce(ReduceOp::sum, contiguous(out.data, out.dtype, {1, targets}), all, false);
}

/// The terms of each line along the axis become one list of rows for add_sorted_rows. Trailing axes along which the
/// index repeats make those rows wide, and the lists short.
void scatter_in_order(const View& out, const View& source, const View& index, int axis) {
  const int rank = out.shape.rank();
  int row_axis = rank;
  while (row_axis - 1 > axis && source.shape[row_axis - 1] == out.shape[row_axis - 1] &&
         (index.strides[row_axis - 1] == 0 || index.shape[row_axis - 1] == 1))
    --row_axis;
  const std::int64_t width = out.shape.product(row_axis, rank), n = source.shape.numel() / width;

  const Buffer id_buffer(current_device(), n * sizeof(std::int64_t));
  View listed = contiguous(nullptr, source.dtype, source.shape);
  listed.strides[axis] = width;
  std::int64_t stride = width * source.shape[axis];
  for (int other = row_axis - 1; other >= 0; --other) {
    if (other == axis) continue;
    listed.strides[other] = stride;
    stride *= source.shape[other];
  }
  View ids{id_buffer.data(), i64, source.shape, listed.strides}, targets = contiguous(out.data, out.dtype, out.shape);
  for (int other = 0; other < rank; ++other) {
    if (other >= row_axis) ids.shape[other] = 1;
    ids.strides[other] /= width;
    targets.strides[other] /= width;
  }
  const IndexedAxis indexed{out.shape[axis], std::exchange(targets.strides[axis], 0), bad_index_flag("index")};
  launch(number_targets, one_thread_each(n), ids.as<std::int64_t>(), index.as<std::int64_t>(),
         Indexer(coalesce(ids, index, targets)), indexed);

  std::optional<Buffer> copy;
  listed.data = source.data;
  if (!lie_alike(listed, source)) {
    listed.data = copy.emplace(current_device(), n * width * size_of(source.dtype)).data();
    primitives().copy(listed, source);
  }
  add_sorted_rows(contiguous(out.data, out.dtype, {out.shape.numel() / width, width}),
                  contiguous(listed.data, listed.dtype, {n, width}), ids.as<std::int64_t>(), n / source.shape[axis]);
}

}  // namespace

void GpuPrimitives::scatter_add(const View& out, const View& source, const View& index, int axis) {
  if (index.shape.numel() == 0) return;
  // Dtypes narrower than 32 bits are summed in f32 or i32, so that each 16-bit float is rounded only once.
  const DType wide = size_of(out.dtype) >= 4 ? out.dtype : (is_floating(out.dtype) ? f32 : i32);
  if (View dense = contiguous(out.data, wide, out.shape); wide != out.dtype || !lie_alike(dense, out)) {
    const Buffer buffer(current_device(), out.shape.numel() * size_of(wide));
    dense.data = buffer.data();
    const bool is_sparse = wide == f32 && 8 * index.shape.numel() <= out.shape.numel();
    is_sparse ? copy_targets(dense, out, index, axis) : copy(dense, out);
    scatter_add(dense, source, index, axis);
    return is_sparse ? copy_targets(out, dense, index, axis) : copy(out, dense);
  }
  const bool ordered = modes().deterministic && is_floating(out.dtype) && index.shape[axis] > 1;
  (ordered ? scatter_in_order : scatter_unordered)(out, source, index, axis);
}

}  // namespace retape::detail::gpu
