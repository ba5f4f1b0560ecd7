#include <array>
#include <cstring>
#include <functional>
#include <numeric>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/fused/strips.hpp>
#include <retape/backends/cpu/primitives.hpp>
#include <retape/backends/cpu/spans.hpp>
#include <retape/core/allocator.hpp>
#include <retape/core/formulas/elementwise.hpp>

namespace retape::detail::cpu {
namespace {

/// Reduces contiguous [rows, n, inner] to [rows, inner]. out may be in.
using CollapseKernel = void (*)(void* out, const void* in, std::int64_t rows, std::int64_t n, std::int64_t inner);

template <BinaryOp kOp, class T>
void collapse_rows(void* out, const void* in, std::int64_t rows, std::int64_t n, std::int64_t inner) {
  constexpr std::int64_t kChains = 16;  // independent, so that the compiler puts them in vectors
  if (inner > 1) {
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = 0; column < inner; ++column) {
        const T* x = static_cast<const T*>(in) + row * n * inner + column;
        T total = x[0];
        for (std::int64_t i = 1; i < n; ++i) total = binary<kOp>(total, x[i * inner]);
        static_cast<T*>(out)[row * inner + column] = total;
      }
    }
    return;
  }
  if (n <= 4 && out != in) {
    // A loop over so few terms costs more than they do, so the rows make the inner loop.
    T* totals = static_cast<T*>(out);
    const T* x = static_cast<const T*>(in);
    for (std::int64_t row = 0; row < rows; ++row)
      totals[row] = n == 1 ? x[row] : binary<kOp>(x[row * n], x[row * n + 1]);
    for (std::int64_t i = 2; i < n; ++i)
      for (std::int64_t row = 0; row < rows; ++row) totals[row] = binary<kOp>(totals[row], x[row * n + i]);
    return;
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    const T* x = static_cast<const T*>(in) + row * n;
    T total = x[0];
    std::int64_t i = 1;
    if (n >= kChains) {
      std::array<T, kChains> totals;
      const auto absorb = [&](const T* more, std::int64_t count) {
#pragma omp simd
        for (std::int64_t j = 0; j < count; ++j) totals[j] = binary<kOp>(totals[j], more[j]);
      };
      std::copy_n(x, kChains, totals.begin());
      for (i = kChains; i + kChains <= n; i += kChains) absorb(x + i, kChains);
      absorb(&totals[8], 8);
      absorb(&totals[4], 4);
      total = binary<kOp>(binary<kOp>(totals[0], totals[2]), binary<kOp>(totals[1], totals[3]));
    }
    for (; i < n; ++i) total = binary<kOp>(total, x[i]);
    static_cast<T*>(out)[row] = total;
  }
}

/// For add, mul, max or min.
CollapseKernel collapse_kernel(BinaryOp op, DType dtype) {
  CollapseKernel kernel = nullptr;
  with_compute_type(dtype, [&]<class T>(T) {
    if (op == BinaryOp::add) kernel = collapse_rows<BinaryOp::add, T>;
    if (op == BinaryOp::mul) kernel = collapse_rows<BinaryOp::mul, T>;
    if (op == BinaryOp::max) kernel = collapse_rows<BinaryOp::max, T>;
    if (op == BinaryOp::min) kernel = collapse_rows<BinaryOp::min, T>;
  });
  return kernel;
}

/// Combines the elements of `in` as a tree, so that a sum's error grows only with the logarithm of its length.
struct Folder {
  static constexpr std::int64_t kLeafRows = 32;

  View in;
  BinaryOp op;
  DType dtype;
  SpanKernel combine;
  CollapseKernel collapse;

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

  /// Like rows(), for short contiguous rows. As many as fit in a block are treated as one wide row, which fills the
  /// vectors, and are combined with each other at the end.
  void short_rows(Block& total, std::int64_t first, std::int64_t count, std::int64_t width) const {
    std::int64_t group = std::min(count, Block::kSize / width);
    rows(total, first, count / group, group * width, group * width);
    if (const std::int64_t rest = count % group * width; rest > 0) {
      Block tail;
      const void* last = tail.read(dtype, element(in, first + count * width - rest), in.dtype, 1, rest);
      combine(total.data(), total.data(), last, rest);
    }
    if (width == 1) return collapse(total.data(), total.data(), 1, group, 1);
    for (; group > 1; group -= group / 2) {
      const void* upper_half = element({total.data(), dtype}, (group - group / 2) * width);
      combine(total.data(), total.data(), upper_half, group / 2 * width);
    }
  }

  /// Whether lines of n elements can be folded in vector registers.
  bool folds_in_registers(std::int64_t n) const {
    return dtype == f32 && op != BinaryOp::mul && n >= (op == BinaryOp::add ? 13 : 6);
  }

  /// Reduces each of `count` contiguous lines of n elements to one float.
  void lines_in_registers(float* totals, std::int64_t first, std::int64_t count, std::int64_t n) const {
    constexpr std::int64_t kLeaf = 4096;
    if (n > kLeaf) {
      const std::int64_t half = n / 128 * 64;
      for (std::int64_t line = 0; line < count; ++line) {
        float other = 0;
        lines_in_registers(totals + line, first + line * n, 1, half);
        lines_in_registers(&other, first + line * n + half, 1, n - half);
        combine(totals + line, totals + line, &other, 1);
      }
      return;
    }
    using enum StripOp::Code;
    alignas(64) std::array<float, kStripBytes / sizeof(float)> partials;
    const auto bytes = static_cast<std::int64_t>(size_of(in.dtype));
    const StripOp read{in.dtype == f32   ? load
                       : in.dtype == f16 ? load_f16
                                         : load_bf16,
                       nullptr, static_cast<std::byte*>(element(in, first)), n * bytes, bytes};
    const StripOp absorb{.code = op == BinaryOp::add ? fold_add : (op == BinaryOp::max ? fold_max : fold_min),
                         .operand = static_cast<std::byte*>(static_cast<void*>(partials.data())),
                         .is_strip = true};
    run_strips(std::array{read, absorb}, std::array{Fold{op, partials.data(), totals, false}}, {count, n});
  }

  /// Sums each of `count` contiguous lines of bytes, such as a mask's, without widening them to 64 bits first.
  void sum_bytes(std::int64_t* totals, std::int64_t first, std::int64_t count, std::int64_t n) const {
    constexpr std::int64_t kFitsSixteenBits = 256;
    for (const std::uint8_t* line = in.as<std::uint8_t>() + first; count > 0; --count, line += n, ++totals) {
      *totals = 0;
      for (std::int64_t start = 0; start < n; start += kFitsSixteenBits)
        *totals += std::accumulate(line + start, line + std::min(start + kFitsSixteenBits, n), std::uint16_t{0},
                                   std::plus<std::uint16_t>());
    }
  }

  /// Reduces contiguous [count, n, inner] to [count, inner]. A block holds the result, and also one [n, inner].
  void short_lines(Block& totals, std::int64_t first, std::int64_t count, std::int64_t n, std::int64_t inner) const {
    Block block;
    const std::int64_t size = n * inner;
    for (std::int64_t line = 0; line < count;) {
      const std::int64_t some = in.dtype == dtype ? count : std::min(Block::kSize / size, count - line);
      collapse(element({totals.data(), dtype}, line * inner),
               block.read(dtype, element(in, first + line * size), in.dtype, 1, some * size), some, n, inner);
      line += some;
    }
  }
};

/// Reduces each of `segments` even parts of in's middle axis, and calls emit(total, offset, width) with offsets into
/// [outer, segments, inner].
template <class Emit>
void fold(BinaryOp op, const View& in, DType dtype, std::int64_t segments, const Emit& emit) {
  const Folder folder{in, op, dtype, binary_kernel(op, dtype), collapse_kernel(op, dtype)};
  const std::int64_t n = in.shape[1], inner = in.shape[2], tiles = ceil_div(inner, Block::kSize);
  constexpr std::int64_t kTinySlab = 64, kShortRun = 12;
  const bool sums_floats =
      op == BinaryOp::add && in.dtype == f32 && dtype == f32 && inner == 1 && n > kShortRun && n <= 4 * Block::kSize;
  const bool sums_bytes = op == BinaryOp::add && size_of(in.dtype) == 1 && dtype == i64 && inner == 1 && n > kShortRun;
  if (segments == 1 && (inner == 1 ? n <= Block::kSize || sums_bytes || folder.folds_in_registers(n)
                                   : n * inner <= kTinySlab && inner <= kShortRun)) {
    return parallel_for(in.shape[0], grain_for(n * inner), [&](std::int64_t begin, std::int64_t end) {
      Block totals;
      for (std::int64_t line = begin; line < end; line += Block::kSize / inner) {
        const std::int64_t count = std::min(Block::kSize / inner, end - line);
        if (sums_floats) sum_rows(totals.data<float>(), in.as<float>() + line * n, count, n);
        else if (sums_bytes) folder.sum_bytes(totals.data<std::int64_t>(), line * n, count, n);
        else if (inner == 1 && folder.folds_in_registers(n))
          folder.lines_in_registers(totals.data<float>(), line * n, count, n);
        else folder.short_lines(totals, line * n * inner, count, n, inner);
        emit(totals, line * inner, count * inner);
      }
    });
  }
  const std::int64_t grain = grain_for(n / segments * std::min(inner, Block::kSize));
  parallel_for(in.shape[0] * segments * tiles, grain, [&](std::int64_t begin, std::int64_t end) {
    Block total;
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t part = task / tiles, segment = part % segments, column = task % tiles * Block::kSize;
      const std::int64_t row = n * segment / segments, count = n * (segment + 1) / segments - row;
      const std::int64_t first = (part / segments * n + row) * inner + column;
      const std::int64_t width = std::min(Block::kSize, inner - column);
      if (inner == 1 && folder.folds_in_registers(count))
        folder.lines_in_registers(total.data<float>(), first, 1, count);
      else if (sums_bytes) folder.sum_bytes(total.data<std::int64_t>(), first, 1, count);
      else if (inner <= Block::kSize / 4) folder.short_rows(total, first, count, inner);
      else folder.rows(total, first, count, inner, width);
      emit(total, part * inner + column, width);
    }
  });
}

/// Cuts [outer, n, inner] into strips of at most a block's columns. Calls body(first, width, place) with a strip's
/// offset, and that of its columns in [outer, inner].
template <class Body>
void for_each_strip(const View& in, const Body& body) {
  const std::int64_t n = in.shape[1], inner = in.shape[2], strips = ceil_div(inner, Block::kSize);
  const std::int64_t grain = grain_for(2 * n * std::min(inner, Block::kSize));
  parallel_for(in.shape[0] * strips, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t item = strips == 1 ? task : task / strips, column = (task - item * strips) * Block::kSize;
      body(item * n * inner + column, std::min(Block::kSize, inner - column), item * inner + column);
    }
  });
}

template <class T>
void find_extremes(bool largest, const View& out, const View& in) {
  const std::int64_t n = in.shape[1], inner = in.shape[2];
  const CollapseKernel extreme_of = collapse_kernel(largest ? BinaryOp::max : BinaryOp::min, dtype_of<T>());
  const auto beats = [=](T x, T leader) { return !(largest ? x <= leader : x >= leader) && leader == leader; };
  for_each_strip(in, [&](std::int64_t first, std::int64_t width, std::int64_t place) {
    Block block;
    const auto read = [&](std::int64_t offset, std::int64_t count) {
      return static_cast<const T*>(block.read(dtype_of<T>(), element(in, first + offset), in.dtype, 1, count));
    };
    std::int64_t* best = out.as<std::int64_t>() + place;
    std::array<T, Block::kSize> leaders;
    if (inner == 1) {
      // Only a block that holds a new extreme is searched.
      for (std::int64_t start = 0; start < n; start += Block::kSize) {
        const std::int64_t count = std::min(Block::kSize, n - start);
        const T* x = read(start, count);
        T extreme{};
        extreme_of(&extreme, x, 1, count, 1);
        if (start > 0 && !beats(extreme, leaders[0])) continue;
        leaders[0] = extreme;
        *best = start + (std::find_if(x, x + count, [=](T value) { return value == extreme || value != value; }) - x);
      }
      return;
    }
    std::copy_n(read(0, width), width, leaders.begin());
    std::fill_n(best, width, 0);
    for (std::int64_t row = 1; row < n; ++row) {
      const T* x = read(row * inner, width);
      for (std::int64_t i = 0; i < width; ++i) {
        if (!beats(x[i], leaders[i])) continue;
        leaders[i] = x[i];
        best[i] = row;
      }
    }
  });
}

template <class T>
void running_sums(const View& out, const View& in, bool reverse) {
  using Value = std::conditional_t<std::is_integral_v<T>, std::int64_t, Accumulator<T>>;
  using Total = std::conditional_t<std::is_integral_v<T>, std::int64_t, double>;
  const auto add = [](Total& total, T x) {
    total = binary<BinaryOp::add, Total>(total, static_cast<Value>(x));
    return static_cast<T>(static_cast<Value>(total));
  };
  const std::int64_t n = in.shape[1], inner = in.shape[2], step = reverse ? -inner : inner;
  if (inner == 1) {
    return parallel_for(in.shape[0], grain_for(2 * n), [=](std::int64_t begin, std::int64_t end) {
      const T* x = in.as<T>() + begin * n + (reverse ? n - 1 : 0);
      T* y = out.as<T>() + (x - in.as<T>());
      for (std::int64_t start = 0; start < (end - begin) * n; start += n) {
        Total total = 0;
        for (std::int64_t i = 0, at = start; i < n; ++i, at += step) y[at] = add(total, x[at]);
      }
    });
  }
  for_each_strip(in, [&](std::int64_t first, std::int64_t width, std::int64_t /*place*/) {
    const T* x = in.as<T>() + first + (reverse ? (n - 1) * inner : 0);
    T* y = out.as<T>() + (x - in.as<T>());
    std::array<Total, Block::kSize> totals;
    std::fill_n(totals.begin(), width, 0);
    for (std::int64_t row = 0; row < n; ++row)
      for (std::int64_t i = 0; i < width; ++i) y[row * step + i] = add(totals[i], x[row * step + i]);
  });
}

template <class T>
void run_recurrence(const View& out, const View& factors, const View& terms, bool reverse) {
  const std::int64_t n = out.shape[1], inner = out.shape[2], step = reverse ? -inner : inner;
  for_each_strip(out, [&](std::int64_t first, std::int64_t width, std::int64_t /*place*/) {
    first += reverse ? (n - 1) * inner : 0;
    const T *a = factors.as<T>() + first, *b = terms ? terms.as<T>() + first : nullptr;
    T* y = out.as<T>() + first;
    const auto next = [=](T before, std::int64_t at) {
      const T product = binary<BinaryOp::mul>(a[at], before);
      return b != nullptr ? binary<BinaryOp::add>(product, b[at]) : product;
    };
    for (std::int64_t i = 0; i < width; ++i) y[i] = b != nullptr ? b[i] : a[i];
    T last = y[0];
    for (std::int64_t row = 1; width == 1 && row < n; ++row) y[row * step] = last = next(last, row * step);
    for (std::int64_t row = 1; width > 1 && row < n; ++row)
      for (std::int64_t at = row * step; at < row * step + width; ++at) y[at] = next(y[at - step], at);
  });
}

}  // namespace

void CpuPrimitives::reduce(ReduceOp op, const View& out, const View& in, bool accumulate) {
  if (op == ReduceOp::argmax || op == ReduceOp::argmin)
    return with_compute_type(in.dtype, [&]<class T>(T) { find_extremes<T>(op == ReduceOp::argmax, out, in); });
  const BinaryOp combine = combiner_of(op);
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

  // When there are too few reductions to occupy the threads, each is cut into segments. The cuts depend only on the
  // shape, so any thread count gives the same bits.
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
  with_type(in.dtype, [&]<class T>(T) { running_sums<T>(out, in, reverse); });
}

bool CpuPrimitives::holds(const View& condition, std::string_view /*message*/) {
  return std::memchr(condition.data, 0, condition.shape.numel()) == nullptr;
}

void CpuPrimitives::recur(const View& out, const View& factors, const View& terms, bool reverse) {
  with_compute_type(out.dtype, [&]<class T>(T) { run_recurrence<T>(out, factors, terms, reverse); });
}

}  // namespace retape::detail::cpu
