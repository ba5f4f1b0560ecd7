#include <retape/backends/gpu/gemm/tiled_gemm.hpp>
#include <retape/backends/gpu/mfma/engine.hpp>

namespace retape::detail::gpu {

void mfma_gemm(const GemmArgs& args) {
  if (args.a.dtype == f16) tiled_gemm<Mfma<Half>>(args);
  else tiled_gemm<Mfma<BFloat16>>(args);
}

}  // namespace retape::detail::gpu
