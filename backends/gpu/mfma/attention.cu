#include <retape/backends/gpu/attention/tiled.hpp>
#include <retape/backends/gpu/mfma/engine.hpp>

namespace retape::detail::gpu::tiled {

Kernels mfma_kernels(DType dtype) { return dtype == f16 ? kernels_of<Mfma<Half>>() : kernels_of<Mfma<BFloat16>>(); }

}  // namespace retape::detail::gpu::tiled
