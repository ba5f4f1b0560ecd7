// A long sum into a result of a few rows or columns, such as the gradient of a small classifier's weight. It is bound
// by reading the wider factor, and too thin for any tile. A thread multiplies one column of that factor with all of the
// thin one, over a part of the terms.

#include <optional>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/gemm/gemm.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kThinnest = 4, kThickest = 16, kTermsAtOnce = 16;

/// A factor as [terms, width], and the stride along that width in the result.
struct Factor {
  void* data;
  std::int64_t width, term_stride, stride, result_stride;
};

/// Writes partial results [gridDim.y, m, n].
template <class T, int kThin>
__global__ void __launch_bounds__(256)
    thin_kernel(float* partials, const Factor thin, const Factor wide, std::int64_t terms, std::int64_t part_terms) {
  __shared__ Pack<float, kThin> staged[kTermsAtOnce];
  const std::int64_t column = grid_thread(), begin = blockIdx.y * part_terms, end = std::min(begin + part_terms, terms);
  const T* const own = static_cast<const T*>(wide.data) + std::min(column, wide.width - 1);
  Floats<kThin> sums{};
  await_previous_kernel();
  for (std::int64_t first = begin; first < end; first += kTermsAtOnce) {
    const auto left = static_cast<int>(std::min<std::int64_t>(end - first, +kTermsAtOnce));
    T values[kTermsAtOnce] = {};
#pragma unroll
    for (int term = 0; term < kTermsAtOnce; ++term)
      if (term < left) values[term] = own[(first + term) * wide.term_stride];
    __syncthreads();
#pragma unroll 4
    for (int item = threadIdx.x; item < kTermsAtOnce * kThin; item += blockDim.x) {
      const int term = item / kThin, i = item % kThin;
      const T* const at = static_cast<const T*>(thin.data) + (first + term) * thin.term_stride + i * thin.stride;
      staged[term].words[i] = term < left && i < thin.width ? to_float(*at) : 0;
    }
    __syncthreads();
#pragma unroll
    for (int term = 0; term < kTermsAtOnce; ++term) {
      const Pack<float, kThin> factors = staged[term];
#pragma unroll
      for (int i = 0; i < kThin; ++i) sums[i] += factors[i] * to_float(values[term]);
    }
  }
  float* const out = partials + blockIdx.y * thin.width * wide.width + column * wide.result_stride;
#pragma unroll
  for (int i = 0; i < kThin; ++i)
    if (i < thin.width && column < wide.width) out[i * thin.result_stride] = sums[i];
}

}  // namespace

void add_partial_products(const GemmArgs& args, float* partials, std::int64_t parts) {
  const std::int64_t m = args.c.shape[1], n = args.c.shape[2];
  View dense{args.c.data, args.c.dtype, args.c.shape, {m * n, n, 1}};
  std::optional<Buffer> copy;
  if (m > 1 && args.c.strides[1] != n) dense.data = copy.emplace(current_device(), m * n * size_of(dense.dtype)).data();
  if (args.bias) primitives().copy(dense, {args.bias.data, args.bias.dtype, dense.shape, {0, 0, 1}});
  else if (args.accumulate && copy) primitives().copy(dense, args.c);
  primitives().reduce(ReduceOp::sum, {dense.data, dense.dtype, {1, m * n}, {m * n, 1}},
                      {partials, f32, {1, parts, m * n}, {parts * m * n, m * n, 1}}, args.bias || args.accumulate);
  if (copy) primitives().copy(args.c, dense);
}

bool thin_gemm(const GemmArgs& args) {
  constexpr std::int64_t kLong = 1024;
  const std::int64_t m = args.c.shape[1], n = args.c.shape[2], k = args.a.shape[2];
  const Factor a{args.a.data, m, args.a.strides[2], args.a.strides[1], n};
  const Factor b{args.b.data, n, args.b.strides[1], args.b.strides[2], 1};
  const Factor &thin = m <= n ? a : b, &wide = m <= n ? b : a;
  // Tensor cores serve 16-bit factors better if those are aligned, or if the arithmetic is much.
  const bool is_much = thin.width > kThinnest && k * wide.width > 1 << 23;
  const bool suits_tensor_cores = args.a.dtype != f32 && ((m % 8 == 0 && n % 8 == 0) || is_much);
  if (thin.width > kThickest || wide.stride != 1 || k < std::max(kLong, 2 * wide.width) || suits_tensor_cores ||
      !is_packable(args.a.dtype) || args.c.shape[0] > 1 || (args.bias && args.accumulate))
    return false;

  const std::int64_t tiles = ceil_div(wide.width, 256), block = round_up(ceil_div(wide.width, tiles), 64);
  const std::int64_t wanted_parts = std::max<std::int64_t>(properties().multiprocessors * 1024 / (tiles * block), 1);
  const std::int64_t part_terms = round_up(ceil_div(k, wanted_parts), 2 * kTermsAtOnce),
                     parts = ceil_div(k, part_terms);
  const Buffer partials(current_device(), parts * m * n * sizeof(float));
  dispatch_float(args.a.dtype, [&]<class T>(T) {
    launch(thin.width <= kThinnest ? thin_kernel<T, kThinnest> : thin_kernel<T, kThickest>,
           {.grid = {tiles, parts}, .block = static_cast<int>(block), .early = true}, partials.data<float>(), thin,
           wide, k, part_terms);
  });
  add_partial_products(args, partials.data<float>(), parts);
  return true;
}

}  // namespace retape::detail::gpu
