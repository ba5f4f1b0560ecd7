#include <optional>
#include <retape/backends/cpu/blas.hpp>
#include <retape/backends/cpu/primitives.hpp>
#include <retape/backends/cpu/signals.hpp>
#include <retape/backends/cpu/spans.hpp>
#include <retape/core/allocator.hpp>
#include <retape/core/interfaces/matrices.hpp>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "retape/backends/cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include <retape/backends/cpu/simd-inl.hpp>

HWY_BEFORE_NAMESPACE();
namespace retape::detail::cpu::HWY_NAMESPACE {
namespace {

// How many rows of b are read side by side. They are taken far apart, so that each is a separate sequential stream for
// the hardware prefetcher.
constexpr int kStreams = 8;

/// c[j] += a . b[j], for those of j = 0, gap, 2 gap, ... that are below `count`.
template <class T>
void add_dots(float* c, const float* a, const T* b, std::int64_t stride, std::int64_t k, std::int64_t gap,
              std::int64_t count) {
  std::array<const T*, kStreams> rows{};
  Vec<float> totals[kStreams];  // on Arm, std::array's constructor cannot inline a vector's
#pragma GCC unroll 8
  for (int s = 0; s < kStreams; ++s) {
    rows[s] = b + (s * gap < count ? s * gap * stride : 0);
    totals[s] = splat(0.0F);
  }
  std::int64_t p = 0;
  for (; p + kLanes<float> <= k; p += kLanes<float>) {
#pragma GCC unroll 8
    for (int s = 0; s < kStreams; ++s) totals[s] = hn::MulAdd(load(a + p), load(rows[s] + p), totals[s]);
  }
#pragma GCC unroll 8
  for (int s = 0; s < kStreams; ++s) {
    if (p < k) totals[s] = hn::MulAdd(load(a + p, k - p), load(rows[s] + p, k - p), totals[s]);
    if (s * gap < count) c[s * gap] += sum_lanes(totals[s]);
  }
}

/// c += a[j] b[j], over the same j.
template <class T>
void add_multiples(float* c, const float* a, const T* b, std::int64_t stride, std::int64_t n, std::int64_t gap,
                   std::int64_t count) {
  for (std::int64_t i = 0; i < n; i += kLanes<float>) {
    Vec<float> total = load(c + i, n - i);
#pragma GCC unroll 8
    for (int s = 0; s < kStreams; ++s)
      if (s * gap < count) total = hn::MulAdd(splat(a[s * gap]), load(b + s * gap * stride + i, n - i), total);
    store(c + i, total, n - i);
  }
}

/// Columns [begin, end) of c += a b, reading b once, in its own dtype. a has contiguous rows.
void stream_columns(const View& c, const View& a, const View& b, std::int64_t begin, std::int64_t end) {
  const bool by_columns = b.strides[1] == 1;
  const std::int64_t m = a.shape[1], k = a.shape[2], n = end - begin;
  const std::int64_t lines = by_columns ? n : k, gap = ceil_div(lines, kStreams),
                     stride = b.strides[by_columns ? 2 : 1];
  const auto in_type = [&]<class T>(T) HWY_ATTR {
    for (std::int64_t j = 0; j < gap; ++j) {
      const T* line = b.as<T>() + begin * b.strides[2] + j * stride;
      for (std::int64_t i = 0; i < m; ++i) {
        float* out = c.as<float>() + i * c.strides[1] + begin;
        const float* row = a.as<float>() + i * a.strides[1];
        if (by_columns) add_dots(out + j, row, line, stride, k, gap, lines - j);
        else add_multiples(out, row + j, line, stride, n, gap, lines - j);
      }
    }
  };
  if (b.dtype == f32) in_type(float{});
  else if (b.dtype == f16) in_type(Half{});
  else in_type(BFloat16{});
}

constexpr int kTileRows = 6;

/// Up to kTileRows rows of c from `row` on, by kVectors vectors from `column` on. Only a single vector may be partly
/// filled.
template <int kVectors>
HWY_INLINE void multiply_tile(const View& c, const View& a, const View& b, std::int64_t row, std::int64_t column,
                              bool accumulate) {
  const std::int64_t m = c.shape[1], k = a.shape[2], a_step = a.strides[2], b_step = b.strides[1];
  const std::int64_t lanes = kVectors > 1 ? kLanes<float> : c.shape[2] - column;
  std::array<const float*, kTileRows> rows{};
  Vec<float> totals[kTileRows * kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) rows[r] = a.as<float>() + std::min(row + r, m - 1) * a.strides[1];
#pragma GCC unroll 16
  for (Vec<float>& total : totals) total = splat(0.0F);
  const float* line = b.as<float>() + column;
  for (std::int64_t p = 0; p < k; ++p, line += b_step) {
    const Vec<float> first = load(line, lanes), last = load(line + (kVectors - 1) * kLanes<float>, lanes);
#pragma GCC unroll 16
    for (int i = 0; i < kTileRows * kVectors; ++i)
      totals[i] = hn::MulAdd(splat(rows[i / kVectors][p * a_step]), i % kVectors == 0 ? first : last, totals[i]);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kTileRows * kVectors; ++i) {
    if (row + i / kVectors >= m) break;
    float* out = c.as<float>() + (row + i / kVectors) * c.strides[1] + column + i % kVectors * kLanes<float>;
    store(out, accumulate ? totals[i] + load(out, lanes) : totals[i], lanes);
  }
}

/// c = a b (+ c) in f32 with nothing packed, which suits a product that is tiny or thin. b has contiguous rows.
void multiply_directly(const View& c, const View& a, const View& b, bool accumulate) {
  for (std::int64_t row = 0; row < c.shape[1]; row += kTileRows) {
    std::int64_t column = 0;
    for (; column + 2 * kLanes<float> <= c.shape[2]; column += 2 * kLanes<float>)
      multiply_tile<2>(c, a, b, row, column, accumulate);
    for (; column < c.shape[2]; column += kLanes<float>) multiply_tile<1>(c, a, b, row, column, accumulate);
  }
}

}  // namespace
}  // namespace retape::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace retape::detail::cpu {
namespace {

HWY_EXPORT(stream_columns);
HWY_EXPORT(multiply_directly);

/// A product with at most this many rows is bound by reading b, and oneDNN's packed copy of b would double that
/// traffic.
constexpr std::int64_t kFewRows = 6, kFewTerms = 12;
constexpr std::int64_t kMostTinyProducts = 1 << 14, kLargeBatch = 16;

/// Allocates matrices shaped like a view's, in another dtype. A matrix that is broadcast over the batch is stored once.
View reserve(std::optional<Buffer>& buffer, const View& like, DType dtype, bool by_columns) {
  const std::int64_t rows = like.shape[1], columns = like.shape[2], batch = like.strides[0] == 0 ? 1 : like.shape[0];
  buffer.emplace(Device::cpu(), batch * rows * columns * size_of(dtype));
  by_columns &= rows > 1;  // or both strides would be 1
  return {buffer->data(),
          dtype,
          {batch, rows, columns},
          {batch == 1 ? 0 : rows * columns, by_columns ? 1 : columns, by_columns ? rows : 1}};
}

View converted(std::optional<Buffer>& buffer, View x, DType dtype, bool by_columns) {
  if (x.dtype == dtype && by_columns == (x.strides[2] != 1)) return x;
  const View copy = reserve(buffer, x, dtype, by_columns);
  x.shape = copy.shape;
  CpuPrimitives().copy(copy, x);
  return copy;
}

View item(View x, std::int64_t index) {
  x.data = element(x, index * x.strides[0]);
  return x;
}

/// c = a b (+ c) for a product that is tiny or has few terms. The threads share its rows.
void multiply_few_terms(const View& c, const View& a, const View& b, bool accumulate) {
  parallel_for(c.shape[1], grain_for(c.shape[2]), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(multiply_directly)(narrowed(c, 1, begin, end - begin), narrowed(a, 1, begin, end - begin), b,
                                            accumulate);
  });
}

/// Columns [begin, end) of c += a b, for a few rows.
void multiply_few_rows(const View& c, const View& a, const View& b, std::int64_t begin, std::int64_t end) {
  constexpr std::int64_t kTermsAtOnce = 24;  // rows of b, which the prefetcher must follow side by side
  if (c.shape[1] == 1 || b.dtype != f32 || b.strides[2] != 1)
    return HWY_DYNAMIC_DISPATCH(stream_columns)(c, a, b, begin, end);
  for (std::int64_t first = 0; first < a.shape[2]; first += kTermsAtOnce) {
    const std::int64_t terms = std::min(kTermsAtOnce, a.shape[2] - first);
    HWY_DYNAMIC_DISPATCH(multiply_directly)
    (narrowed(c, 2, begin, end - begin), narrowed(a, 2, first, terms),
     narrowed(narrowed(b, 2, begin, end - begin), 1, first, terms), true);
  }
}

template <class T>
void multiply(const View& c, const View& a, const View& b, bool accumulate) {
  if (c.strides[2] != 1 && c.strides[1] == 1)
    return multiply<T>(transposed(c), transposed(b), transposed(a), accumulate);
  const auto matrix = [](const View& x) {
    const int outer = x.strides[2] == 1 ? 1 : 2;
    // BLAS checks the stride even of a single row, such as a transposed column, where it means nothing.
    return Matrix<T>{x.as<T>(), std::max(x.strides[outer], x.shape[3 - outer]), outer == 2};
  };
  gemm(c.shape[1], c.shape[2], a.shape[2], matrix(a), matrix(b), accumulate, c.as<T>(), matrix(c).stride);
}

}  // namespace

void CpuPrimitives::gemm(const GemmArgs& args) {
  const std::int64_t batch = args.c.shape[0], m = args.c.shape[1], n = args.c.shape[2], k = args.a.shape[2];
  const DType dtype = accumulator_dtype(args.a.dtype);
  const bool is_tiny = batch >= kLargeBatch && m > 1 && m * n * k <= kMostTinyProducts;
  const bool is_direct = dtype == f32 && (is_tiny || (m > kFewRows && k <= kFewTerms && n >= kWidestVector));
  const bool streams = dtype == f32 && m <= kFewRows && !is_direct;
  // For a layer on a small batch, oneDNN spends most of its time on packing the weight. It reads the weight in place if
  // that is the left operand, so such a product is computed transposed.
  const bool turns = dtype == f32 && !is_direct && args.b.strides[2] != 1 && m > 8 && m <= 64 && n >= m && k >= 8 * m;
  // Likewise it reads a narrow layer's input in place, if the weight lies by rows.
  const bool turns_b = is_direct || (dtype == f32 && !turns && n > 8 && n <= 64 && m >= n);
  std::optional<Buffer> a_copy, b_copy, c_copy;
  const View a = converted(a_copy, args.a, dtype, turns || (!streams && args.a.strides[2] != 1));
  const View b = streams ? args.b : converted(b_copy, args.b, dtype, !turns_b && args.b.strides[2] != 1);
  const View c = args.c.dtype == dtype && !turns ? args.c : reserve(c_copy, args.c, dtype, turns);

  const View bias{args.bias.data, args.bias.dtype, c.shape, {0, 0, 1}};
  if (args.accumulate && bias) binary(BinaryOp::add, c, {args.c}, {bias});
  else if (args.accumulate && c_copy) copy(c, args.c);
  else if (bias) copy(c, bias);
  else if (streams && !args.accumulate) fill(c, 0);

  std::optional<SignalsHeld> held;
  if (dtype == f32 && !streams && !is_direct) held.emplace();
  // Threads share the batch if it is large enough, and otherwise each product.
  const std::int64_t grain = batch >= thread_count() ? grain_for(m * n * k / 16 + 64) : batch;
  parallel_for(batch, grain, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t i = first; i < last; ++i) {
      const View out = item(c, i), left = item(a, i), right = item(b, i);
      if (is_direct) {
        multiply_few_terms(out, left, right, args.accumulate || bias);
      } else if (streams) {
        parallel_for(n, std::max<std::int64_t>(grain_for(m * k), 16),
                     [&](std::int64_t begin, std::int64_t end) { multiply_few_rows(out, left, right, begin, end); });
      } else {
        (dtype == f32 ? multiply<float> : multiply<double>)(out, left, right, args.accumulate || bias);
      }
    }
  });
  if (c_copy) copy(args.c, c);
}

}  // namespace retape::detail::cpu
#endif
