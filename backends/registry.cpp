#include <retape/backends/cpu/backend.hpp>
#include <retape/backends/gpu/backend.hpp>
#include <retape/core/collectives.hpp>
#include <retape/core/trace_ranges.hpp>

namespace retape::detail {

BackendFactory built_in_backend(DeviceKind kind) {
#if defined(RETAPE_WITH_CUDA)
  if (kind == DeviceKind::cuda) return gpu::factory();
#elif defined(RETAPE_WITH_HIP)
  if (kind == DeviceKind::hip) return gpu::factory();
#endif
  return kind == DeviceKind::cpu ? cpu::factory() : BackendFactory{};
}

#ifndef RETAPE_WITH_NCCL  // with it, backends/gpu/vendor/nccl.cpp defines this
std::unique_ptr<DeviceReducer> start_device_reducer(ProcessGroup& /*group*/, Device /*device*/, std::string& why_not) {
  why_not = "this build has no NCCL";
  return nullptr;
}
#endif

#ifndef RETAPE_WITH_NVTX  // with it, backends/gpu/vendor/nvtx.cpp defines these
void open_trace_range(const char* /*name*/) {}
void close_trace_range() noexcept {}
#endif

}  // namespace retape::detail
