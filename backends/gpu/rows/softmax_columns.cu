// Softmax along a short axis that is not the last, such as an image's channels. A thread walks down its own columns
// twice, and the second time finds them in the cache.

#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>
#include <retape/backends/gpu/rows/kernels.hpp>
#include <retape/backends/gpu/rows/softmax.hpp>

namespace retape::detail::gpu {
namespace {

/// Contiguous [outer, n, inner], as `count` columns that are one pack wide.
struct Columns {
  std::int64_t count, inner;
  int n;
  Divisor packs_in_row;

  template <int kWidth>
  __device__ __forceinline__ std::int64_t start(std::int64_t column) const {
    const std::int64_t pack = packs_in_row.divide(column);
    return column * n * inner + pack * kWidth;
  }
};

/// Calls visit(offset, a's pack, b's pack) for each row of a column, with several rows' loads in flight.
template <int kWidth, class T, class Visit>
__device__ __forceinline__ void walk(const Columns& columns, std::int64_t at, const T* a, const T* b,
                                     const Visit& visit) {
  constexpr int kInFlight = kWidth == 1 ? 8 : 4;
#pragma unroll 1
  for (int left = columns.n; left > 0; left -= kInFlight, at += kInFlight * columns.inner) {
    Pack<T, kWidth> first[kInFlight] = {}, second[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i < left) first[i] = load_pack<kWidth>(a + at + i * columns.inner);
      if (i < left && b != nullptr) second[i] = load_pack<kWidth>(b + at + i * columns.inner);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i >= left) break;
      visit(at + i * columns.inner, first[i], second[i]);
    }
  }
}

template <class T, int kWidth>
__global__ void columns_forward(T* y, const T* x, const Columns columns, bool log) {
  await_previous_kernel();
  for (std::int64_t column = grid_thread(); column < columns.count; column += grid_threads()) {
    const std::int64_t start = columns.start<kWidth>(column);
    Exponentials totals[kWidth];
#pragma unroll
    for (Exponentials& total : totals) total = Exponentials::identity();
    walk<kWidth, T>(columns, start, x, nullptr, [&](std::int64_t /*at*/, const auto& pack, const auto& /*none*/) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) totals[e] = totals[e] + Exponentials{pack[e], 1};
    });
    Floats<kWidth> divisors;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      const float sum = totals[e].maximum == INFINITY ? NAN : totals[e].sum;
      divisors[e] = log ? logf(sum) : fast_reciprocal(sum);
    }
    walk<kWidth, T>(columns, start, x, nullptr, [&](std::int64_t at, const auto& pack, const auto& /*none*/) {
      Floats<kWidth> values;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        const float shifted = pack[e] - totals[e].maximum;
        values[e] = log ? shifted - divisors[e] : fast_exp(shifted) * divisors[e];
      }
      store_floats(y + at, values);
    });
  }
}

template <class T, int kWidth>
__global__ void columns_backward(T* dx, const T* dy, const T* y, const Columns columns, bool log) {
  await_previous_kernel();
  for (std::int64_t column = grid_thread(); column < columns.count; column += grid_threads()) {
    const std::int64_t start = columns.start<kWidth>(column);
    Floats<kWidth> sums{};
    walk<kWidth>(columns, start, dy, y, [&](std::int64_t /*at*/, const auto& upstream, const auto& output) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) sums[e] += log ? upstream[e] : upstream[e] * output[e];
    });
    walk<kWidth>(columns, start, dy, y, [&](std::int64_t at, const auto& upstream, const auto& output) {
      Floats<kWidth> values;
#pragma unroll
      for (int e = 0; e < kWidth; ++e)
        values[e] = log ? upstream[e] - fast_exp(output[e]) * sums[e] : output[e] * (upstream[e] - sums[e]);
      store_floats(dx + at, values);
    });
  }
}

}  // namespace

void GpuRowKernels::softmax_of_columns(const View& out, const View& in, const View& dy, bool log) {
  constexpr std::int64_t kManyColumns = 1 << 17;  // fewer would leave too few threads if each took a whole pack
  const std::int64_t inner = in.shape[2], count = in.shape[0] * inner;
  const auto run = [&]<class T, int kWidth>() {
    const Columns columns{count / kWidth, inner, static_cast<int>(in.shape[1]), Divisor(inner / kWidth)};
    const LaunchConfig config = one_thread_each(columns.count);
    if (dy) launch(columns_backward<T, kWidth>, config, out.as<T>(), dy.as<T>(), in.as<T>(), columns, log);
    else launch(columns_forward<T, kWidth>, config, out.as<T>(), in.as<T>(), columns, log);
  };
  const bool packed = count >= kManyColumns && inner % pack_size(in.dtype) == 0 && is_aligned(in.data) &&
                      is_aligned(dy.data) && is_aligned(out.data);
  dispatch_float(in.dtype, [&]<class T>(T) {
    packed ? run.template operator()<T, kPackSize<T>>() : run.template operator()<T, 1>();
  });
}

}  // namespace retape::detail::gpu
