#include <retape/backends/gpu/gemm/tiled_gemm.hpp>

namespace retape::detail::gpu {

void portable_gemm(const GemmArgs& args) {
  if (args.a.dtype == f64) tiled_gemm<Fma<double>>(args);
  else dispatch_float(args.a.dtype, [&](auto zero) { tiled_gemm<Fma<decltype(zero)>>(args); });
}

}  // namespace retape::detail::gpu
