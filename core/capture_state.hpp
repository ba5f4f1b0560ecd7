#pragma once

// Private to capture.cpp and ordering.cpp. All other code goes through ordering.hpp.

#include <cstdint>
#include <functional>
#include <memory>
#include <retape/core/ordering.hpp>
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
  /// Each gradient that the step zeroed, with its AutogradState::zeroed_version. If the step does not write to the
  /// gradient again, a replay must advance that version with the storage's, so that the gradient still counts as zero.
  std::vector<std::pair<const Storage*, std::shared_ptr<std::uint64_t>>> marks{};
  /// What the host knew while recording, and the graph relies on. If any is false later, the step is recorded again.
  std::vector<std::function<bool()>> assumptions{};
  /// The step needs state that only a run outside a capture can set up, so this recording is of no use.
  bool needs_eager_run = false;
  ReplayedRandom random{};

  bool on_branch = false;
  /// A branch has a pool of its own, because its scratch is still in use after the host has freed it.
  std::shared_ptr<Pool> branch_pool{};
  /// The storages that the latest branch has touched, kept alive until the join so that their memory is not reused.
  std::unordered_map<const Storage*, Use> branch_uses{};
};

/// The step that the calling thread is in, if any.
struct CurrentStep {
  CaptureState* capture = nullptr;
  bool on_cpu = false;
};
CurrentStep& current_step();

}  // namespace retape::detail
