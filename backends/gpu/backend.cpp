#include <map>
#include <mutex>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/bad_indices.hpp>
#include <retape/backends/gpu/queue.hpp>
#include <retape/core/check.hpp>
#include <retape/core/guest.hpp>
#include <retape/core/interfaces/program.hpp>
#include <retape/core/ordering.hpp>
#include <unordered_map>
#include <utility>
#include <vector>

namespace retape::detail::gpu {
namespace {

struct Census {
  int devices = 0;
  std::string why_none;
};

const Census& census() {
  static const Census found = []() -> Census {
    int devices = 0;
    if (const Status status = RETAPE_API(GetDeviceCount)(&devices); status != kSuccess || devices == 0) {
      static_cast<void>(RETAPE_API(GetLastError)());
      return {0, fmt::format("no card or no usable driver was found ({})", RETAPE_API(GetErrorString)(status))};
    }
    std::string why_none = api::why_unusable(0);
    if (!why_none.empty() && devices > 1)
      why_none += fmt::format("; that is the first of {} cards, and {}_VISIBLE_DEVICES chooses others", devices,
                              kDeviceKind == DeviceKind::cuda ? "CUDA" : "HIP");
    return {why_none.empty() ? devices : 0, std::move(why_none)};
  }();
  return found;
}

class GpuBackend;

struct ThreadState {
  GpuBackend* active = nullptr;
  const GpuBackend* capturing = nullptr;
  std::unique_ptr<StreamGraph> graph;
};
ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

/// Lives until the process ends, so it frees nothing.
class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(int index) : device(kDeviceKind == DeviceKind::cuda ? Device::cuda(index) : Device::hip(index)) {
    if (const std::string why = api::why_unusable(index); !why.empty())
      fail<DeviceError>("cannot use {}: {}", device, why);
    check(RETAPE_API(SetDevice)(index), "start");
    check(api::describe(index, properties, name_), "describe itself");
    check(RETAPE_API(StreamCreateWithFlags)(&stream_, RETAPE_API(StreamNonBlocking)), "create a stream");
  }

  std::string description() const override { return name_; }

  void activate() override {
    // With several cards, the user's own code may have made another device current since the last call.
    if (std::exchange(this_thread().active, this) != this || census().devices > 1)
      check(RETAPE_API(SetDevice)(device.index()), "become the current device");
  }

  void* stream() override {
    if (const Guest* host = guest_on(device)) return host->stream;
    return this_thread().capturing == this ? this_thread().graph->recording_stream() : stream_;
  }

  void synchronize() override {
    check(RETAPE_API(StreamSynchronize)(stream_), "finish its work");
    bad_indices.throw_any();
  }

  void drain() noexcept override { static_cast<void>(RETAPE_API(StreamSynchronize)(stream_)); }

  std::unique_ptr<Event> record_event() override {
    forbid_in_capture("an event would not be recorded again");
    return std::make_unique<StreamEvent>(stream_);
  }

  void order(void* earlier, void* later) override {
    StreamEvent(static_cast<Stream>(earlier)).hold_back(static_cast<Stream>(later));
  }

  void* allocate(std::size_t bytes) override {
    activate();
    void* memory = nullptr;
    const Status status = RETAPE_API(Malloc)(&memory, bytes);
    if (status == api::kOutOfMemory) {
      static_cast<void>(RETAPE_API(GetLastError)());
      return nullptr;
    }
    check(status, "allocate memory");
    return memory;
  }

  void release(void* memory) noexcept override {
    const std::lock_guard lock(release_mutex_);
    unreleased_.push_back(memory);
    release_unless_capturing();
  }

  void upload(void* destination, const void* host, std::size_t bytes) override {
    forbid_in_capture("a copy from the host would not repeat");
    uploader_.upload(destination, host, bytes, stream_);
  }

  void download(void* host, const void* source, std::size_t bytes) override {
    forbid_in_capture("a copy to the host would not repeat");
    check(RETAPE_API(MemcpyAsync)(host, source, bytes, RETAPE_API(MemcpyDeviceToHost), stream_), "copy to the host");
    synchronize();
  }

  bool can_capture() const override { return true; }

  void begin_capture() override {
    auto graph = std::make_unique<StreamGraph>(stream_);
    const std::lock_guard lock(release_mutex_);
    graph->begin();
    ++captures_;
    this_thread() = {this, this, std::move(graph)};
  }

  std::unique_ptr<Graph> end_capture() override {
    this_thread().capturing = nullptr;
    this_thread().graph->end();
    const std::lock_guard lock(release_mutex_);
    --captures_;
    release_unless_capturing();
    return std::move(this_thread().graph);
  }

  void begin_branch() override {
    // On compute capability 10 and 11, two cuBLASLt matmuls that run concurrently can give wrong results (cuBLAS
    // release notes, known bug 5807900). There the branch's kernels stay on the trunk.
    if (properties.capability / 10 != 10 && properties.capability / 10 != 11) this_thread().graph->begin_branch();
  }
  void end_branch() noexcept override { this_thread().graph->end_branch(); }
  void join_branch() override { this_thread().graph->join_branch(); }

  Primitives& primitives() override { return gpu::primitives(); }
  RowKernels& rows() override { return row_kernels(); }
  AttentionKernels& attention() override { return attention_kernels(); }
  OptimizerKernels& optimizer() override { return optimizer_kernels(); }
  ImageKernels& images() override { return image_kernels(); }
  FusedKernels* fused() override {
    std::call_once(fused_started_, [&] { fused_ = start_fused_kernels(); });
    return fused_.get();
  }

  /// Raises the kernel's limits on shared memory and cluster size on first use. Returns whether the kernel was compiled
  /// to support LaunchConfig::early.
  bool prepare(const void* kernel) {
    const std::lock_guard lock(mutex_);
    if (const auto found = prepared_.find(kernel); found != prepared_.end()) return found->second;
    bool may_start_early = false;
    check(api::prepare(kernel, properties, may_start_early), "load a kernel (is this build for this card?)");
    return prepared_[kernel] = may_start_early;
  }

  int resident_blocks(const void* kernel, const LaunchConfig& config) {
    prepare(kernel);
    const std::lock_guard lock(mutex_);
    const std::tuple key{kernel, config.block, config.shared_bytes, config.cluster};
    if (const auto found = resident_.find(key); found != resident_.end()) return found->second;
    int count = 0;
    if (config.cluster == 1) {
      check(RETAPE_API(OccupancyMaxActiveBlocksPerMultiprocessor)(&count, kernel, config.block, config.shared_bytes),
            "find a kernel's occupancy");
    } else if (api::resident_clusters(kernel, config, count) != kSuccess) {
      static_cast<void>(RETAPE_API(GetLastError)());  // the device has no clusters of this size
      count = 0;
    }
    return resident_[key] = count * (config.cluster > 1 ? config.cluster : properties.multiprocessors);
  }

  const Device device;
  Properties properties;
  BadIndices bad_indices;

 private:
  /// Freeing waits for the whole device, which would break a capture in any thread.
  void release_unless_capturing() {
    if (captures_ > 0 || unreleased_.empty()) return;
    drain();
    for (void* memory : unreleased_) static_cast<void>(RETAPE_API(Free)(memory));
    unreleased_.clear();
  }

  std::mutex release_mutex_;
  int captures_ = 0;
  std::vector<void*> unreleased_;
  std::string name_;
  Stream stream_ = nullptr;
  Uploader uploader_;
  std::once_flag fused_started_;
  std::unique_ptr<FusedKernels> fused_;
  std::mutex mutex_;
  std::unordered_map<const void*, bool> prepared_;
  std::map<std::tuple<const void*, int, std::size_t, int>, int> resident_;
};

GpuBackend& active() { return *this_thread().active; }

}  // namespace

BackendFactory factory() {
  return {.count =
              [](std::string& why_none) {
                why_none = census().why_none;
                return census().devices;
              },
          .start = [](int index) -> std::unique_ptr<Backend> { return std::make_unique<GpuBackend>(index); }};
}

const Properties& properties() { return active().properties; }
Device current_device() { return active().device; }
void* current_stream() { return active().stream(); }
BadIndexFlag bad_index_flag(std::string_view what) { return active().bad_indices.flag(error_prefix().append(what)); }
int count_resident_blocks(const void* kernel, const LaunchConfig& config) {
  return active().resident_blocks(kernel, config);
}

void launch_kernel(const void* kernel, const LaunchConfig& config, void** arguments) {
  const auto [x, y, z] = config.grid;
  if (x == 0 || y == 0 || z == 0) return;
  if (x > INT32_MAX || y > kMaxBlocksY || z > kMaxBlocksY)
    fail<DeviceError>("a grid of {} by {} by {} blocks is too large for the GPU", x, y, z);
  GpuBackend& backend = active();
  LaunchConfig allowed = config;
  allowed.early &= backend.prepare(kernel);
  check(api::launch(kernel, allowed, arguments, static_cast<Stream>(backend.stream())), "launch a kernel");
  ++context().launches;
}

void unsupported_dtype(DType dtype) { fail<DTypeError>("on a GPU this op takes f32, f16 or bf16, not {}", dtype); }

}  // namespace retape::detail::gpu
