// A CPU with memory and no kernels, which is all that reading files takes.

#include <cstdlib>
#include <cstring>
#include <retape/core/backend.hpp>
#include <stdexcept>

namespace retape::detail {
namespace {

class HostMemory : public Backend {
 public:
  std::string description() const override { return "host memory"; }
  void* allocate(std::size_t bytes) override { return std::aligned_alloc(256, (bytes + 255) / 256 * 256); }
  void release(void* memory) noexcept override { std::free(memory); }
  void upload(void* destination, const void* host, std::size_t bytes) override {
    std::memcpy(destination, host, bytes);
  }
  void download(void* host, const void* source, std::size_t bytes) override { std::memcpy(host, source, bytes); }

  std::unique_ptr<Event> record_event() override { absent(); }
  Primitives& primitives() override { absent(); }
  RowKernels& rows() override { absent(); }
  AttentionKernels& attention() override { absent(); }
  OptimizerKernels& optimizer() override { absent(); }
  ImageKernels& images() override { absent(); }

 private:
  [[noreturn]] static void absent() { throw std::logic_error("a reader asked for a kernel"); }
};

}  // namespace

BackendFactory built_in_backend(DeviceKind kind) {
  if (kind != DeviceKind::cpu) return {};
  return {[](std::string&) { return 1; },
          [](int) -> std::unique_ptr<Backend> { return std::make_unique<HostMemory>(); }};
}

}  // namespace retape::detail
