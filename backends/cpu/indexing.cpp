#include <atomic>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/primitives.hpp>
#include <retape/backends/cpu/spans.hpp>
#include <retape/core/allocator.hpp>
#include <retape/core/check.hpp>
#include <retape/core/formulas/elementwise.hpp>
#include <utility>

namespace retape::detail::cpu {
namespace {

/// Runs before any write, so that a bad index changes nothing. It throws on the calling thread, whose context names the
/// op.
void check_indices(View index, std::int64_t size) {
  for (int axis = 0; axis < index.shape.rank(); ++axis)
    if (index.strides[axis] == 0) index.shape[axis] = std::min<std::int64_t>(index.shape[axis], 1);
  const auto layout = coalesce(index);
  const std::int64_t total = index.shape.numel(), stride = layout.strides[0][0];
  std::atomic<bool> is_bad = false;
  parallel_for(total, kGrain, [&](std::int64_t begin, std::int64_t end) {
    for_each_run(layout, begin, end, end, [&, stride, size](const auto& offsets, std::int64_t count) {
      const auto* values = index.as<std::uint64_t>() + offsets[0];
      std::uint64_t signs = 0;  // a bad index is negative, or makes size - 1 - index so
      for (std::int64_t i = 0; i < count; ++i) signs |= values[i * stride] | (size - 1 - values[i * stride]);
      if (signs >> 63U != 0) is_bad = true;
    });
  });
  for (std::int64_t i = 0; is_bad && i < total; ++i) {
    const std::int64_t value = index.as<std::int64_t>()[layout.offsets(i)[0]];
    if (value < 0 || value >= size) fail<IndexError>("index {} is out of range for an axis of size {}", value, size);
  }
}

/// Calls body(direct element, indexed element) for elements [begin, end) of `direct`, which has index's shape.
template <class T, class Body>
void for_each_indexed(const View& direct, View indexed, const View& index, int axis, std::int64_t begin,
                      std::int64_t end, const Body& body) {
  const std::int64_t step = std::exchange(indexed.strides[axis], 0);
  const auto layout = coalesce(direct, indexed, index);
  for_each_run(layout, begin, end, end, [&, step](const auto& offsets, std::int64_t count) {
    const auto strides = layout.strides[0];
    T *own = direct.as<T>() + offsets[0], *line = indexed.as<T>() + offsets[1];
    const auto* places = index.as<std::int64_t>() + offsets[2];
    if (strides == std::array<std::int64_t, 3>{1, 1, 0}) {  // a whole row has one index
      line += *places * step;
#pragma omp simd
      for (std::int64_t i = 0; i < count; ++i) body(own[i], line[i]);
      return;
    }
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < count; ++i)
      body(own[i * strides[0]], line[i * strides[1] + places[i * strides[2]] * step]);
  });
}

/// Calls body(element of source, element of out). The threads split an axis other than the indexed axis, so each
/// element of out is written by one thread, in index order.
template <class T, class Body>
void for_each_scattered(const View& out, const View& source, const View& index, int axis, const Body& body) {
  const std::int64_t total = source.shape.numel();
  if (total == 0) return;
  int shared = axis;
  std::int64_t size = 1;
  for (int other = 0; other < source.shape.rank() && size < 4 * thread_count(); ++other)
    if (other != axis && source.shape[other] > size) size = source.shape[shared = other];
  // A minimum width for each thread's share of out, since false sharing would be slower than using one thread.
  const std::int64_t grain = std::max(grain_for(total / size), 32 / std::max<std::int64_t>(out.strides[shared], 1));
  parallel_for(size, grain, [&](std::int64_t begin, std::int64_t end) {
    const auto part = [&](View x) {
      x.data = element(x, begin * x.strides[shared]);
      if (shared != axis) x.shape[shared] = end - begin;
      return x;
    };
    for_each_indexed<T>(part(source), part(out), part(index), axis, 0, total / size * (end - begin), body);
  });
}

template <class T>
T sum_of(T a, T b) {
  if constexpr (std::is_arithmetic_v<T>) return binary<BinaryOp::add>(a, b);
  else return T(static_cast<float>(a) + static_cast<float>(b));
}

/// The range of table rows that thread `owner` updates. The bounds are quantiles of a sample of the ids, so that the
/// threads get about equal work.
std::pair<std::int64_t, std::int64_t> owned_entries(const View& ids, std::int64_t owner, std::int64_t owners) {
  if (owners == 1) return {0, INT64_MAX};
  std::array<std::int64_t, 64> sample;
  const auto size = std::ssize(sample);
  for (std::int64_t i = 0; i < size; ++i) sample[i] = ids.as<std::int64_t>()[i * ids.shape[0] / size];
  std::ranges::sort(sample);
  return {owner == 0 ? 0 : sample[owner * size / owners],
          owner + 1 == owners ? INT64_MAX : sample[(owner + 1) * size / owners]};
}

/// Adds the rows in order, for a dtype that needs no wider accumulator. Each row of the table is updated by one thread.
template <class T>
void add_rows_in_place(const View& table, const View& rows, const View& ids) {
  static constexpr std::int64_t kRowsAhead = 4, kPrefetchedColumns = 128, kLine = 64 / sizeof(T);
  const std::int64_t count = ids.shape[0], width = table.shape[1];
  const std::int64_t owners = width >= 16 && count * width >= 2 * kGrain ? thread_count() : 1;
  const SpanKernel add = binary_kernel(BinaryOp::add, table.dtype);
  parallel_for(owners, 1, [=](std::int64_t owner, std::int64_t /*end*/) {
    const auto [lowest, end] = owned_entries(ids, owner, owners);
    // A branch on whether an id is in this thread's range would often be mispredicted, so the thread first collects the
    // positions of its ids without branching.
    std::array<std::int64_t, Block::kSize> own;
    for (std::int64_t first = 0; first < count; first += Block::kSize) {
      std::size_t found = 0;
      for (std::int64_t i = first; i < std::min(first + Block::kSize, count); ++i) {
        own[found] = i;
        found += std::cmp_less(static_cast<std::uint64_t>(ids.as<std::int64_t>()[i] - lowest), end - lowest) ? 1 : 0;
      }
      for (std::size_t next = 0; next < found; ++next) {
        const std::int64_t i = own[next], later = own[std::min(next + kRowsAhead, found - 1)];
        for (std::int64_t j = 0; j < std::min(width, kPrefetchedColumns); j += kLine) {
          __builtin_prefetch(table.as<T>() + ids.as<std::int64_t>()[later] * width + j, 1);
          __builtin_prefetch(rows.as<T>() + later * width + j);
        }
        T* total = table.as<T>() + ids.as<std::int64_t>()[i] * width;
        const T* row = rows.as<T>() + i * width;
        if (width >= 16) add(total, total, row, width);
        else
          for (std::int64_t j = 0; j < width; ++j) total[j] = sum_of(total[j], row[j]);
      }
    }
  });
}

}  // namespace

void CpuPrimitives::gather(const View& out, const View& source, const View& index, int axis) {
  check_indices(index, source.shape[axis]);
  parallel_for(out.shape.numel(), kGrain, [&](std::int64_t begin, std::int64_t end) {
    with_type(out.dtype, [&]<class T>(T) {
      for_each_indexed<T>(out, source, index, axis, begin, end, [](T& to, const T& from) { to = from; });
    });
  });
}

void CpuPrimitives::scatter_add(const View& out, const View& source, const View& index, int axis) {
  const bool adds_rows = axis == 0 && index.shape.rank() == 2 && index.strides == Shape{1, 0} &&
                         source.shape[1] == out.shape[1] && is_contiguous(out.shape, out.strides) &&
                         is_contiguous(source.shape, source.strides);
  if (adds_rows && out.dtype == compute_dtype(out.dtype))
    return add_rows(out, source, {index.data, i64, {index.shape[0]}, {1}});
  check_indices(index, out.shape[axis]);
  with_type(out.dtype, [&]<class T>(T) {
    for_each_scattered<T>(out, source, index, axis, [](const T& from, T& to) { to = sum_of(to, from); });
  });
}

void CpuPrimitives::scatter(std::initializer_list<Scattered> pairs, const View& index, int axis) {
  for (const Scattered& pair : pairs) {
    check_indices(index, pair.out.shape[axis]);
    with_type(pair.out.dtype, [&]<class T>(T) {
      T number{};
      View source = pair.source;
      if (!source) {
        fill_run(&number, pair.out.dtype, 1, pair.number, 1);
        source = {&number, pair.out.dtype, index.shape, index.strides};
        for (int other = 0; other < index.shape.rank(); ++other) source.strides[other] = 0;
      }
      for_each_scattered<T>(pair.out, source, index, axis, [](const T& from, T& to) { to = from; });
    });
  }
}

void CpuPrimitives::scatter_with(BinaryOp op, const View& out, const View& source, const View& index, int axis) {
  check_indices(index, out.shape[axis]);
  with_type(out.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) >= 4) {
      const auto run = [&]<BinaryOp kOp>() {
        for_each_scattered<T>(out, source, index, axis,
                              [](const T& from, T& to) { to = detail::binary<kOp>(to, from); });
      };
      if (op == BinaryOp::mul) run.template operator()<BinaryOp::mul>();
      else if (op == BinaryOp::max) run.template operator()<BinaryOp::max>();
      else run.template operator()<BinaryOp::min>();
    }
  });
}

void CpuPrimitives::take_rows(const View& rows, const View& table, const View& ids) {
  check_indices(ids, table.shape[0]);
  const std::int64_t width = table.shape[1];
  parallel_for(ids.shape[0], grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    with_type(table.dtype, [&]<class T>(T) {
      for (std::int64_t i = begin; i < end; ++i) {
        const T* entry = table.as<T>() + ids.as<std::int64_t>()[i] * width;
        if (width == 1) rows.as<T>()[i] = *entry;
        else std::copy_n(entry, width, rows.as<T>() + i * width);
      }
    });
  });
}

void CpuPrimitives::add_rows(const View& table, const View& rows, const View& ids) {
  check_indices(ids, table.shape[0]);
  const std::int64_t count = ids.shape[0], width = table.shape[1];
  const DType dtype = compute_dtype(table.dtype);
  if (count == 0) return;
  if (dtype == table.dtype && dtype == rows.dtype)
    return with_compute_type(dtype, [&]<class T>(T) { add_rows_in_place<T>(table, rows, ids); });

  const Buffer scratch(Device::cpu(), 2 * count * sizeof(std::int64_t));
  auto *sorted = scratch.data<std::int64_t>(), *order = sorted + count;
  topk({sorted, i64, {1, count}}, {order, i64, {1, count}}, {ids.data, i64, {1, count}}, false);
  const SpanKernel add = binary_kernel(BinaryOp::add, dtype);
  // The thread that holds the first of a run of equal ids adds them all.
  parallel_for(count, grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    Block total, row;
    for (std::int64_t first = begin; first < end; ++first) {
      const std::int64_t entry = sorted[first];
      if (first > 0 && sorted[first - 1] == entry) continue;
      for (std::int64_t column = 0; column < width; column += Block::kSize) {
        const std::int64_t size = std::min(Block::kSize, width - column);
        void* destination = element(table, entry * width + column);
        convert_run(total.data(), dtype, 1, destination, table.dtype, 1, size);
        for (std::int64_t i = first; i < count && sorted[i] == entry; ++i)
          add(total.data(), total.data(),
              row.read(dtype, element(rows, order[i] * width + column), rows.dtype, 1, size), size);
        convert_run(destination, table.dtype, 1, total.data(), dtype, 1, size);
      }
    }
  });
}

}  // namespace retape::detail::cpu
