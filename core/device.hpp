#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace retape {

enum class DeviceKind : std::uint8_t { cpu, cuda, hip };

/// Live and peak count the bytes asked for; reserved counts what the allocator holds, its cache included.
struct MemoryStats {
  std::int64_t live_bytes = 0;
  std::int64_t peak_bytes = 0;
  std::int64_t reserved_bytes = 0;
  std::int64_t system_allocations = 0;
};

/// Names a device. The device starts when it is first used, and throws DeviceError then if it is missing.
class Device {
 public:
  constexpr Device() = default;
  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {DeviceKind::cuda, index}; }
  static constexpr Device hip(int index = 0) { return {DeviceKind::hip, index}; }
  /// The first GPU if there is one, else the CPU.
  static Device best();
  /// Reads "cpu", "cuda", "hip" or "cuda:1", and throws if that device is missing.
  static Device parse(std::string_view text);
  static int count(DeviceKind kind);

  constexpr DeviceKind kind() const { return kind_; }
  constexpr int index() const { return index_; }
  constexpr bool is_gpu() const { return kind_ != DeviceKind::cpu; }
  /// The hardware's name, such as "NVIDIA H100".
  std::string description() const;

  /// Waits for all queued work, and throws IndexError if a kernel met a bad index.
  void synchronize() const;
  /// The cudaStream_t or hipStream_t on which to launch a kernel of your own; null on the CPU.
  void* stream() const;

  MemoryStats memory() const;
  void reset_peak_memory() const;
  void release_cached_memory() const;

  friend constexpr bool operator==(Device, Device) = default;

 private:
  constexpr Device(DeviceKind kind, int index) : kind_(kind), index_(index) {}

  DeviceKind kind_ = DeviceKind::cpu;
  int index_ = 0;
};

std::string to_string(Device device);
std::ostream& operator<<(std::ostream& out, Device device);

}  // namespace retape
