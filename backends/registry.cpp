#include <retape/backends/cpu/backend.hpp>
#include <retape/backends/gpu/backend.hpp>

namespace retape::detail {

BackendFactory built_in_backend(DeviceKind kind) {
#if defined(RETAPE_WITH_CUDA)
  if (kind == DeviceKind::cuda) return gpu::factory();
#elif defined(RETAPE_WITH_HIP)
  if (kind == DeviceKind::hip) return gpu::factory();
#endif
  return kind == DeviceKind::cpu ? cpu::factory() : BackendFactory{};
}

}  // namespace retape::detail
