#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <retape/core/allocator.hpp>
#include <retape/core/check.hpp>
#include <retape/core/device_table.hpp>
#include <retape/core/guest.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/raw.hpp>
#include <set>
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

/// Rounds up to one of eight size classes per power of two, so that a growing tensor soon reuses blocks and at most an
/// eighth is wasted.
std::size_t block_size(std::size_t bytes) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 8, 256);
  return std::max((bytes + step - 1) / step * step, step);
}

/// One device's counters. The mutex also guards all of its pools.
struct Heap {
  explicit Heap(Device owner) : device(owner), backend(detail::backend(owner)) {}

  Device device;
  Backend& backend;
  std::mutex mutex{};
  MemoryStats stats{};
  std::shared_ptr<Pool> shared_pool{};
};

}  // namespace

/// Takes segments from the system, and hands them out as blocks.
///
/// A freed block waits in the bin of its size, where the next request for that size finds it at once. That alone serves
/// a step whose shapes repeat. When shapes change, the bins would hold a step's memory once for each shape. So a pool
/// that has grown to 1.5 times its live peak empties the bins and cuts blocks from whatever is free, and if it must
/// still grow, gives back free segments to stay below twice that peak.
///
/// A graph's pool gives nothing back while it lives, since the graph holds the addresses. It always cuts before it
/// grows, and grows in large segments, which can serve the other shapes of graphs that are recorded later.
class Pool {
 public:
  Pool(Heap& heap, bool for_graphs, std::size_t expected_peak = 0)
      : heap_(heap), for_graphs_(for_graphs), expected_peak_(expected_peak) {}
  ~Pool() { release_cache(); }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  /// Null when the device has no room.
  void* take(std::size_t bytes) {
    const std::size_t size = block_size(bytes);
    const std::lock_guard lock(heap_.mutex);
    Bin& bin = bins_[size];
    if (bin.blocks.empty() && !refill(bin, size, std::max(peak_, live_ + bytes))) return nullptr;
    std::byte* block = bin.blocks.back();
    bin.blocks.pop_back();
    ++bin.in_use;
    peak_ = std::max(peak_, live_ += bytes);
    MemoryStats& stats = heap_.stats;
    stats.live_bytes += static_cast<std::int64_t>(bytes);
    stats.peak_bytes = std::max(stats.peak_bytes, stats.live_bytes);
    expose(block, bytes, true);
    return block;
  }

  void put_back(void* block, std::size_t bytes) {
    const std::lock_guard lock(heap_.mutex);
    expose(block, block_size(bytes), false);
    Bin& bin = bins_[block_size(bytes)];
    bin.blocks.push_back(static_cast<std::byte*>(block));
    --bin.in_use;
    live_ -= bytes;
    heap_.stats.live_bytes -= static_cast<std::int64_t>(bytes);
  }

  void release_cache() {
    const std::lock_guard lock(heap_.mutex);
    empty_bins();
    release_segments(SIZE_MAX, 0);
    peak_ = live_;
  }

  std::shared_ptr<Pool> replacement_if_outgrown() const {
    const std::lock_guard lock(heap_.mutex);
    if (peak_ <= expected_peak_ || reserved_ <= peak_ + peak_ / 2 + kSlack) return nullptr;
    return std::make_shared<Pool>(heap_, true, peak_);
  }

 private:
  /// Extra room before a pool starts to split and release blocks, which would not pay for a small pool.
  static constexpr std::size_t kSlack = std::size_t{4} << 20;
  /// A live block keeps its whole segment from being released, so a tiny block is not cut from a huge span.
  static constexpr std::size_t kMostCutsFromASegment = 256;

  struct Bin {
    std::vector<std::byte*> blocks;
    std::size_t in_use = 0;
  };

  struct Segment {
    std::size_t length;
    std::int64_t number;
  };
  /// Ties go to the oldest segment. If addresses decided them, memory use would differ from run to run.
  struct Span {
    std::size_t length;
    std::int64_t segment;
    std::byte* start;
    auto operator<=>(const Span&) const = default;
  };

  Span span_at(std::byte* start, std::size_t length) const {
    return {length, std::prev(segments_.upper_bound(start))->second.number, start};
  }

  bool refill(Bin& bin, std::size_t size, std::size_t peak) {
    bin.blocks.reserve(std::bit_ceil(bin.in_use + 1));  // put_back runs in destructors, and must not allocate
    std::byte* block = cut(size);
    if (block == nullptr && (for_graphs_ || reserved_ + size > peak + peak / 2 + kSlack)) {
      empty_bins();
      block = cut(size);
    }
    if (block == nullptr) block = grow(size, peak);
    if (block == nullptr) return false;
    bin.blocks.push_back(block);
    return true;
  }

  /// Best fit: cuts a block from the smallest free span that is large enough. Null if there is none.
  std::byte* cut(std::size_t size) {
    const auto found = spans_by_size_.lower_bound({size, 0, nullptr});
    if (found == spans_by_size_.end() || (!for_graphs_ && found->length / kMostCutsFromASegment > size)) return nullptr;
    const auto [length, segment, start] = *found;
    remove_span(start, length);
    if (length > size) add_span(start + size, length - size);
    return start;
  }

  std::byte* grow(std::size_t size, std::size_t peak) {
    // Only segments smaller than the request are released, so a repeating step soon stops replacing segments.
    if (!for_graphs_) release_segments(size, 2 * peak - peak / 8 + kSlack - size);
    const std::size_t ample = reserved_ == 0 ? expected_peak_ + expected_peak_ / 4 : reserved_ / 4;
    std::size_t length = for_graphs_ ? std::max(size, block_size(ample)) : size;
    void* memory = heap_.backend.allocate(length);
    if (memory == nullptr && length > size) memory = heap_.backend.allocate(length = size);
    if (memory == nullptr) return nullptr;
    auto* start = static_cast<std::byte*>(memory);
    segments_.emplace(start, Segment{length, heap_.stats.system_allocations});
    reserved_ += length;
    heap_.stats.reserved_bytes += static_cast<std::int64_t>(length);
    ++heap_.stats.system_allocations;
    expose(start, length, false);
    if (length > size) add_span(start + size, length - size);
    return start;
  }

  /// Releases free segments shorter than `shorter_than`, shortest first, until at most `target` bytes are reserved.
  void release_segments(std::size_t shorter_than, std::size_t target) {
    for (auto next = spans_by_size_.begin(); next != spans_by_size_.end() && reserved_ > target;) {
      const auto [length, number, start] = *next++;
      if (length >= shorter_than) break;
      const auto segment = segments_.find(start);
      if (segment == segments_.end() || segment->second.length != length) continue;
      remove_span(start, length);
      segments_.erase(segment);
      expose(start, length, true);
      heap_.backend.release(start);
      reserved_ -= length;
      heap_.stats.reserved_bytes -= static_cast<std::int64_t>(length);
    }
  }

  void empty_bins() {
    for (auto& [size, bin] : bins_) {
      while (!bin.blocks.empty()) {
        std::byte* block = bin.blocks.back();
        bin.blocks.pop_back();
        add_span(block, size);
      }
    }
  }

  /// Merges the span with its free neighbours in the same segment.
  void add_span(std::byte* start, std::size_t length) {
    if (const auto after = spans_.find(start + length); after != spans_.end() && !segments_.contains(after->first)) {
      length += after->second;
      remove_span(after->first, after->second);
    }
    if (auto before = spans_.lower_bound(start); before != spans_.begin() && !segments_.contains(start)) {
      if (const auto [other, other_length] = *--before; other + other_length == start) {
        remove_span(other, other_length);
        start = other;
        length += other_length;
      }
    }
    spans_.emplace(start, length);
    spans_by_size_.insert(span_at(start, length));
  }

  void remove_span(std::byte* start, std::size_t length) {
    spans_.erase(start);
    spans_by_size_.erase(span_at(start, length));
  }

  /// Tells AddressSanitizer which bytes are in use, so that it catches accesses to cached blocks and to padding.
  void expose(void* memory, [[maybe_unused]] std::size_t bytes, [[maybe_unused]] bool usable) const {
    if (heap_.device.is_gpu()) return;
    ASAN_POISON_MEMORY_REGION(memory, usable ? 0 : bytes);
    ASAN_UNPOISON_MEMORY_REGION(memory, usable ? bytes : 0);
  }

  Heap& heap_;
  bool for_graphs_;
  std::size_t expected_peak_;
  std::size_t live_ = 0, peak_ = 0, reserved_ = 0;  // this peak starts again only when the cache is released
  std::unordered_map<std::size_t, Bin> bins_;
  std::map<std::byte*, Segment> segments_;
  std::map<std::byte*, std::size_t> spans_;  // free memory that is in no bin
  std::set<Span> spans_by_size_;
};

namespace {

Heap& heap(Device device) {
  static DeviceTable<Heap> heaps;
  return heaps.get(device, [&] {
    auto made = std::make_unique<Heap>(device);
    made->shared_pool = std::make_shared<Pool>(*made, false);
    return made;
  });
}

const std::shared_ptr<Pool>& current_pool(Device device) {
  const std::shared_ptr<Pool>* captured = pool_of_capture(device);
  return captured != nullptr ? *captured : heap(device).shared_pool;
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

std::shared_ptr<Pool> make_pool(Device device) { return std::make_shared<Pool>(heap(device), true); }

std::shared_ptr<Pool> replacement_if_outgrown(const Pool& pool) { return pool.replacement_if_outgrown(); }

AllocatorFaults& allocator_faults() {
  thread_local AllocatorFaults faults;
  return faults;
}

Buffer::Buffer(Device device, std::size_t bytes)
    : pool_(guest_on(device) != nullptr ? nullptr : current_pool(device)),
      bytes_(bytes),
      memory_(pool_ ? allocate(*pool_, device, bytes) : guest()->allocate(bytes)) {
  constexpr std::size_t kLargestPoisoned = std::size_t{1} << 30;  // larger buffers may rely on staying unmapped
  if (allocator_faults().poison && bytes > 0 && bytes <= kLargestPoisoned) {
    const ScopedValue uncounted(context().launches, context().launches);
    backend(device).primitives().fill({memory_, u8, {static_cast<std::int64_t>(bytes)}, {1}}, 0xFF);
  }
}

Buffer::~Buffer() {
  if (pool_) pool_->put_back(memory_, bytes_);
}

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
