#include <numeric>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/primitives.hpp>
#include <retape/backends/cpu/spans.hpp>
#include <retape/core/allocator.hpp>
#include <retape/core/kernels/formulas.hpp>
#include <vector>

namespace retape::detail::cpu {
namespace {

/// Combines the elements of `in` as a tree, so that a sum's error grows only with the logarithm of its length.
struct Folder {
  static constexpr std::int64_t kLeafRows = 32;

  View in;
  DType dtype;
  SpanKernel combine;

  /// Combines `count` rows of `width` elements, which lie `stride` apart, into one.
  void rows(Block& total, std::int64_t first, std::int64_t count, std::int64_t stride, std::int64_t width) const {
    Block other;
    if (count > kLeafRows) {
      rows(total, first, count / 2, stride, width);
      rows(other, first + count / 2 * stride, count - count / 2, stride, width);
      combine(total.data(), total.data(), other.data(), width);
      return;
    }
    convert_run(total.data(), dtype, 1, element(in, first), in.dtype, 1, width);
    for (std::int64_t row = 1; row < count; ++row)
      combine(total.data(), total.data(), other.read(dtype, element(in, first + row * stride), in.dtype, 1, width),
              width);
  }

  /// Combines `count` neighbours into the first element of total.
  void line(Block& total, std::int64_t first, std::int64_t count) const {
    std::int64_t width = std::min(count, Block::kSize);
    rows(total, first, count / width, width, width);
    if (const std::int64_t rest = count % width; rest > 0) {
      Block tail;
      combine(total.data(), total.data(), tail.read(dtype, element(in, first + count - rest), in.dtype, 1, rest), rest);
    }
    for (; width > 1; width -= width / 2)
      combine(total.data(), total.data(), element({total.data(), dtype}, width - width / 2), width / 2);
  }
};

/// Reduces each of `segments` even parts of in's middle axis, and calls emit(total, offset, width) with offsets into
/// [outer, segments, inner].
template <class Emit>
void fold(BinaryOp op, const View& in, DType dtype, std::int64_t segments, const Emit& emit) {
  const Folder folder{in, dtype, binary_kernel(op, dtype)};
  const std::int64_t n = in.shape[1], inner = in.shape[2], tiles = ceil_div(inner, Block::kSize);
  const std::int64_t grain = grain_for(n / segments * std::min(inner, Block::kSize));
  parallel_for(in.shape[0] * segments * tiles, grain, [&](std::int64_t begin, std::int64_t end) {
    Block total;
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t part = task / tiles, segment = part % segments, column = task % tiles * Block::kSize;
      const std::int64_t row = n * segment / segments, count = n * (segment + 1) / segments - row;
      const std::int64_t first = (part / segments * n + row) * inner + column;
      const std::int64_t width = std::min(Block::kSize, inner - column);
      if (inner == 1) folder.line(total, first, count);
      else folder.rows(total, first, count, inner, width);
      emit(total, part * inner + column, width);
    }
  });
}

/// Calls body(values, index, first) for each line along the middle axis of [outer, n, inner], as doubles or integers.
template <class Body>
void for_each_line(const View& in, const Body& body) {
  const std::int64_t n = in.shape[1], inner = in.shape[2];
  const auto in_type = [&]<class T>(T) {
    parallel_for(in.shape[0] * inner, grain_for(4 * n), [&](std::int64_t begin, std::int64_t end) {
      std::vector<T> values(n);
      for (std::int64_t index = begin; index < end; ++index) {
        const std::int64_t first = index / inner * n * inner + index % inner;
        convert_run(values.data(), dtype_of<T>(), 1, element(in, first), in.dtype, inner, n);
        body(values, index, first);
      }
    });
  };
  if (is_floating(in.dtype)) in_type(double{});
  else in_type(std::int64_t{});
}

void find_extremes(bool largest, const View& out, const View& in) {
  for_each_line(in, [&](const auto& values, std::int64_t index, std::int64_t /*first*/) {
    std::int64_t best = 0;
    auto leader = values[0];
    for (std::int64_t i = 1; i < std::ssize(values); ++i) {
      if (largest ? values[i] <= leader : values[i] >= leader) continue;  // settles nearly all, and predictably
      if (wins(largest, values[i], i, leader, best)) leader = values[best = i];
    }
    out.as<std::int64_t>()[index] = best;
  });
}

}  // namespace

void CpuPrimitives::reduce(ReduceOp op, const View& out, const View& in, bool accumulate) {
  if (op == ReduceOp::argmax || op == ReduceOp::argmin) return find_extremes(op == ReduceOp::argmax, out, in);
  BinaryOp combine = BinaryOp::add;
  if (op == ReduceOp::max) combine = BinaryOp::max;
  if (op == ReduceOp::min) combine = BinaryOp::min;
  const DType dtype = out.dtype == f64 ? f64 : compute_dtype(in.dtype);
  const std::int64_t outer = in.shape[0], n = in.shape[1], inner = in.shape[2];

  const auto finish = [&](Block& total, std::int64_t offset, std::int64_t width) {
    Block other;
    if (op == ReduceOp::mean) {
      binary_kernel(BinaryOp::div, dtype)(total.data(), total.data(), other.read(dtype, &n, i64, 0, width), width);
    }
    if (accumulate) {
      const void* before = other.read(dtype, element(out, offset), out.dtype, 1, width);
      binary_kernel(BinaryOp::add, dtype)(total.data(), total.data(), before, width);
    }
    convert_run(element(out, offset), out.dtype, 1, total.data(), dtype, 1, width);
  };

  // Few long reductions are cut up for the threads, by their shape alone: any thread count gives the same bits.
  constexpr std::int64_t kWantedTasks = 32;
  const std::int64_t segments =
      std::min(kWantedTasks / (outer * ceil_div(inner, Block::kSize)), n * std::min(inner, Block::kSize) / kGrain);
  if (segments < 2) return fold(combine, in, dtype, 1, finish);
  const Buffer scratch(Device::cpu(), outer * segments * inner * size_of(dtype));
  const View partial{scratch.data(), dtype, {outer, segments, inner}};
  fold(combine, in, dtype, segments, [&](Block& total, std::int64_t offset, std::int64_t width) {
    convert_run(element(partial, offset), dtype, 1, total.data(), dtype, 1, width);
  });
  fold(combine, partial, dtype, 1, finish);
}

void CpuPrimitives::cumsum(const View& out, const View& in, bool reverse) {
  for_each_line(in, [&]<class T>(std::vector<T>& values, std::int64_t /*index*/, std::int64_t first) {
    const auto add = [](T a, T b) { return detail::binary<BinaryOp::add>(a, b); };
    if (reverse) std::partial_sum(values.rbegin(), values.rend(), values.rbegin(), add);
    else std::partial_sum(values.begin(), values.end(), values.begin(), add);
    convert_run(element(out, first), out.dtype, in.shape[2], values.data(), dtype_of<T>(), 1, std::ssize(values));
  });
}

void CpuPrimitives::topk(const View& values, const View& indices, const View& in, bool largest) {
  const std::int64_t k = values.shape[1];
  const View lines{in.data, in.dtype, {in.shape[0], in.shape[1], 1}};
  for_each_line(lines, [&](const auto& line, std::int64_t row, std::int64_t first) {
    std::vector<std::int64_t> order(line.size());
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + k, order.end(),
                      [&](std::int64_t i, std::int64_t j) { return ranks_before(largest, line[i], i, line[j], j); });
    std::copy_n(order.begin(), k, indices.as<std::int64_t>() + row * k);
    for (std::int64_t i = 0; i < k; ++i)
      convert_run(element(values, row * k + i), in.dtype, 1, element(in, first + order[i]), in.dtype, 1, 1);
  });
}

}  // namespace retape::detail::cpu
