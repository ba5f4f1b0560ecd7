#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <retape/core/device.hpp>

namespace retape::detail {

inline constexpr int kMaxDevices = 64;

/// Throws DeviceError, with the reason, if the device is missing.
void check_present(Device device);

/// One T for each device, made on first use. They are never destroyed: static tensors may die later than any
/// table, and a GPU driver may be gone by then.
template <class T>
class DeviceTable {
 public:
  /// `make` returns a unique_ptr.
  template <class Make>
  T& get(Device device, const Make& make) {
    if (device.index() < 0 || device.index() >= kMaxDevices) check_present(device);
    std::atomic<T*>& entry = entries_[static_cast<int>(device.kind())][device.index()];
    if (T* made = entry.load(std::memory_order_acquire)) return *made;
    const std::lock_guard lock(mutex_);
    if (entry.load() == nullptr) {
      check_present(device);
      entry.store(make().release());
    }
    return *entry.load();
  }

 private:
  std::array<std::array<std::atomic<T*>, kMaxDevices>, 3> entries_{};
  std::mutex mutex_;
};

}  // namespace retape::detail
