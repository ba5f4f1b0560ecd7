#pragma once

#include <cstdint>
#include <memory>
#include <retape/core/allocator.hpp>
#include <retape/core/random.hpp>
#include <unordered_map>
#include <vector>

namespace retape::detail {

/// What a step touched while it was being captured.
struct CaptureState {
  struct Use {
    std::shared_ptr<Storage> storage;
    bool written = false;
  };

  Device device{};
  std::shared_ptr<Pool> pool{};
  /// Storage from outside the pool, kept alive because the graph holds its address.
  std::unordered_map<const Storage*, Use> uses{};
  /// Remembered versions of such storage. One that is still current when the step ends is so after every replay.
  std::vector<std::pair<const Storage*, std::shared_ptr<std::uint64_t>>> marks{};
  RandomState random_at_start{};
  const std::uint64_t* random_on_device = nullptr;
};

/// Tells a capture in progress, if any, that a kernel will read or write this storage.
void note_use(const std::shared_ptr<Storage>& storage, Device device, bool written);

}  // namespace retape::detail
