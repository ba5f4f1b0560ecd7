#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/gemm/gemm.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <retape/backends/gpu/runtime.hpp>

namespace retape::detail::gpu {

void GpuPrimitives::gemm(const GemmArgs& args) {
  if (thin_gemm(args)) return;
  if constexpr (kNvidiaTiers) {
    if (tier() > Tier::portable && gemm_with_split_terms(args)) return;
    if (tier() == Tier::hopper && args.a.dtype == f32 && f32_gemm_on_tensor_cores(args)) return;
    if (tier() > Tier::portable) return cublas_gemm(args);
  } else if constexpr (kAmdTiers) {
    if (tier() > Tier::portable && size_of(args.a.dtype) == 2) return mfma_gemm(args);
  }
  portable_gemm(args);
}

Primitives& primitives() {
  static GpuPrimitives instance;
  return instance;
}

}  // namespace retape::detail::gpu
