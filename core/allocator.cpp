#include <algorithm>
#include <bit>
#include <mutex>
#include <retape/core/allocator.hpp>
#include <retape/core/capture_state.hpp>
#include <retape/core/check.hpp>
#include <retape/core/device_table.hpp>
#include <retape/core/raw.hpp>
#include <unordered_map>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) static_cast<void>(address)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) static_cast<void>(address)
#endif

namespace retape {
namespace detail {
namespace {

/// Eight sizes to each power of two: a growing tensor soon reuses blocks, and at most an eighth is wasted.
std::size_t block_size(std::size_t bytes) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 8, 256);
  return std::max((bytes + step - 1) / step * step, step);
}

/// One device's counters. The mutex also guards all of its pools.
struct Heap {
  Device device;
  Backend& backend;
  std::mutex mutex{};
  MemoryStats stats{};
  std::shared_ptr<Pool> shared_pool{};
};

}  // namespace

class Pool {
 public:
  explicit Pool(Heap& heap) : heap_(heap) {}
  ~Pool() { release_cache(); }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  /// Null when the device has no room.
  void* take(std::size_t bytes) {
    const std::size_t size = block_size(bytes);
    const std::lock_guard lock(heap_.mutex);
    MemoryStats& stats = heap_.stats;
    std::vector<void*>& cached = free_blocks_[size];
    void* block = nullptr;
    if (cached.empty()) {
      block = heap_.backend.allocate(size);
      if (block == nullptr) return nullptr;
      stats.reserved_bytes += static_cast<std::int64_t>(size);
      ++stats.system_allocations;
    } else {
      block = cached.back();
      cached.pop_back();
    }
    stats.live_bytes += static_cast<std::int64_t>(bytes);
    stats.peak_bytes = std::max(stats.peak_bytes, stats.live_bytes);
    expose(block, bytes);
    return block;
  }

  void put_back(void* block, std::size_t bytes) {
    const std::lock_guard lock(heap_.mutex);
    expose(block, bytes, false);
    free_blocks_[block_size(bytes)].push_back(block);
    heap_.stats.live_bytes -= static_cast<std::int64_t>(bytes);
  }

  void release_cache() {
    const std::lock_guard lock(heap_.mutex);
    for (const auto& [size, blocks] : free_blocks_) {
      for (void* block : blocks) heap_.backend.release(block);
      heap_.stats.reserved_bytes -= static_cast<std::int64_t>(size * blocks.size());
    }
    free_blocks_.clear();
  }

 private:
  /// Lets AddressSanitizer see through the cache and the rounding.
  void expose(void* block, [[maybe_unused]] std::size_t bytes, bool in_use = true) const {
    if (heap_.device.is_gpu()) return;
    ASAN_POISON_MEMORY_REGION(block, block_size(bytes));
    if (in_use) ASAN_UNPOISON_MEMORY_REGION(block, bytes);
  }

  Heap& heap_;
  std::unordered_map<std::size_t, std::vector<void*>> free_blocks_;
};

namespace {

Heap& heap(Device device) {
  static DeviceTable<Heap> heaps;
  return heaps.get(device, [&] {
    std::unique_ptr<Heap> made(new Heap{device, backend(device)});
    made->shared_pool = std::make_shared<Pool>(*made);
    return made;
  });
}

const std::shared_ptr<Pool>& current_pool(Device device) {
  const CaptureState* capture = context().capture;
  if (capture == nullptr || capture->device != device) return heap(device).shared_pool;
  return capture->on_branch ? capture->branch_pool : capture->pool;
}

void* allocate(Pool& pool, Device device, std::size_t bytes) {
  AllocatorFaults& faults = allocator_faults();
  const bool sabotaged = faults.fail_countdown >= 0 && faults.fail_countdown-- == 0;
  if (!sabotaged) {
    if (void* block = pool.take(bytes)) return block;
    device.release_cached_memory();
    if (void* block = pool.take(bytes)) return block;
  }
  fail<OutOfMemoryError>("out of memory on {}: asked for {} bytes with {} bytes in use", device, bytes,
                         device.memory().live_bytes);
}

}  // namespace

std::shared_ptr<Pool> make_pool(Device device) { return std::make_shared<Pool>(heap(device)); }

AllocatorFaults& allocator_faults() {
  thread_local AllocatorFaults faults;
  return faults;
}

Buffer::Buffer(Device device, std::size_t bytes)
    : pool_(current_pool(device)), bytes_(bytes), memory_(allocate(*pool_, device, bytes)) {
  constexpr std::size_t kLargestPoisoned = std::size_t{1} << 30;  // larger ones may be meant to stay untouched
  if (allocator_faults().poison && bytes > 0 && bytes <= kLargestPoisoned) {
    const ScopedValue uncounted(context().launches, context().launches);
    backend(device).primitives().fill({memory_, u8, {static_cast<std::int64_t>(bytes)}, {1}}, 0xFF);
  }
}

Buffer::~Buffer() { pool_->put_back(memory_, bytes_); }

}  // namespace detail

MemoryStats Device::memory() const {
  detail::Heap& heap = detail::heap(*this);
  const std::lock_guard lock(heap.mutex);
  return heap.stats;
}

void Device::reset_peak_memory() const {
  detail::Heap& heap = detail::heap(*this);
  const std::lock_guard lock(heap.mutex);
  heap.stats.peak_bytes = heap.stats.live_bytes;
}

void Device::release_cached_memory() const {
  detail::backend(*this);  // blocks are released on the active device
  detail::heap(*this).shared_pool->release_cache();
}

}  // namespace retape
