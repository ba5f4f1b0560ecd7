// A long sum into a small result gives a GPU few tiles to work on. cuBLASLt splits such a sum badly in f32, so this
// does it: as a batch of short products, which are then added up.

#include <retape/backends/gpu/gemm/gemm.hpp>
#include <retape/backends/gpu/runtime.hpp>

namespace retape::detail::gpu {
namespace {

constexpr std::int64_t kTerms = 192;

/// `count` pieces of an operand, each of `terms` along its inner axis, from piece `first` on.
View pieces(View x, int axis, std::int64_t first, std::int64_t count, std::int64_t terms) {
  x.strides[0] = kTerms * x.strides[axis];
  x.data = x.as<std::byte>() + first * x.strides[0] * size_of(x.dtype);
  x.shape[0] = count;
  x.shape[axis] = terms;
  return x;
}

}  // namespace

bool gemm_with_split_terms(const GemmArgs& args) {
  const std::int64_t m = args.c.shape[1], n = args.c.shape[2], k = args.a.shape[2], whole = k / kTerms,
                     parts = ceil_div(k, kTerms);
  const std::int64_t tiles = ceil_div(m, 64) * ceil_div(n, 64);
  const bool pays = k >= 1 << 14 && tiles <= (std::min(m, n) <= 32 ? 16 : 3);
  if (!pays || args.a.dtype != f32 || args.c.shape[0] > 1 || (args.bias && args.accumulate)) return false;

  const Buffer buffer(current_device(), parts * m * n * sizeof(float));
  const auto partial = [&](std::int64_t first, std::int64_t count) {
    return View{buffer.data<float>() + first * m * n, f32, {count, m, n}, {m * n, n, 1}};
  };
  cublas_gemm({pieces(args.a, 2, 0, whole, kTerms), pieces(args.b, 1, 0, whole, kTerms), partial(0, whole)});
  if (parts > whole)
    cublas_gemm({pieces(args.a, 2, whole, 1, k % kTerms), pieces(args.b, 1, whole, 1, k % kTerms), partial(whole, 1)});
  add_partial_products(args, buffer.data<float>(), parts);
  return true;
}

}  // namespace retape::detail::gpu
