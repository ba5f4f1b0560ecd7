#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <retape/core/device.hpp>

namespace retape::detail {

/// A cache of free blocks. Each device has one, and each captured graph has its own.
class Pool;
std::shared_ptr<Pool> make_pool(Device device);
/// Null, unless larger shapes have made a graph's pool grow far beyond its peak. The new pool starts with one segment
/// that holds that peak.
std::shared_ptr<Pool> replacement_if_outgrown(const Pool& pool);

/// Device memory from the caching allocator, aligned to 256 bytes and never null. Kernels take their scratch here.
class Buffer {
 public:
  Buffer(Device device, std::size_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  template <class T = void>
  T* data() const {
    return static_cast<T*>(memory_);
  }
  std::size_t bytes() const { return bytes_; }
  const Pool* pool() const { return pool_.get(); }

 private:
  std::shared_ptr<Pool> pool_;
  std::size_t bytes_;
  void* memory_;
};

/// For tests; one set for each thread.
struct AllocatorFaults {
  bool poison = false;               // fill new memory with 0xFF bytes, a NaN in every floating dtype
  std::int64_t fail_countdown = -1;  // this many allocations succeed, then one fails
};
AllocatorFaults& allocator_faults();

}  // namespace retape::detail
