#pragma once

// When and where work runs: at once or in a graph that is being captured, and there on the trunk or on a branch.
// Other code reports what its work touches and asks the questions below. It never sees a stream or a capture's state.

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <retape/core/storage.hpp>
#include <retape/core/tensor.hpp>
#include <string_view>

namespace retape::detail {

/// Tells apart the captures that are in progress, and is null outside one.
using CaptureId = const struct CaptureState*;
CaptureId current_capture();
inline bool is_capturing() { return current_capture() != nullptr; }
/// Also true in a step on the CPU, which runs uncaptured but keeps to the same rules.
bool is_in_step();

/// Throws CaptureError while a step is being captured, and warns in a step on the CPU. `reason` completes
/// "cannot be captured: ".
void forbid_in_capture(std::string_view reason);

/// Reports that the next kernel reads or writes this storage, so that it is ordered after any conflicting work, and so
/// that a graph keeps the storage alive.
void note_use(const std::shared_ptr<Storage>& storage, Device device, bool written);
/// Whether the caller is the storage's only holder. If background work is the only other holder, later kernels wait for
/// that work and this returns true, so that a captured step works in place exactly where an uncaptured step does.
bool claim_alone(const std::shared_ptr<Storage>& storage);

/// Whether fusion may put off work on this device. Background work must launch within its scope, and in a capture, work
/// on another device must throw at once.
bool may_defer(Device device);
/// Whether no running kernel can be writing the storage.
bool is_settled(const Storage& storage);
/// Whether a step is being captured, and the storage got its memory before that.
bool predates_capture(const Storage& storage);
/// The pool for new memory on this device, or null outside a capture on it.
const std::shared_ptr<Pool>* pool_of_capture(Device device);
/// A graph's kernels read the seed and the first draw from device memory, since each replay must draw anew.
struct ReplayedRandom {
  std::uint64_t first_draw;
  const std::uint64_t* on_device;
};
/// Only while capturing.
ReplayedRandom replayed_random();

// A gradient counts as zero while its storage's version equals its `zeroed` version.
/// Reports that a gradient was zeroed. A replay then advances both versions, unless the step writes to it again.
void note_zeroed(const Storage& gradient, const std::shared_ptr<std::uint64_t>& zeroed);
/// While capturing: the graph is right only if this gradient is zero here. Otherwise the step is recorded again.
void assume_zeroed(const std::shared_ptr<Storage>& gradient, const std::shared_ptr<std::uint64_t>& zeroed);
/// While capturing: the step needs state that outlives a graph, so it must run uncaptured once more.
void require_uncaptured_run();

/// A scope for work whose results are not needed soon, such as a parameter's gradient. From the first offer that is
/// taken to the end of the scope, its kernels may run beside those that come after the scope.
class [[nodiscard]] BackgroundWork {
 public:
  BackgroundWork() = default;
  ~BackgroundWork();
  BackgroundWork(const BackgroundWork&) = delete;
  BackgroundWork& operator=(const BackgroundWork&) = delete;

  /// Later kernels may read `inputs` meanwhile. They wait for this work before any other use of what it touches.
  void offer(std::initializer_list<Tensor> inputs);
  /// The same for a matrix product, which may be too large to gain from it.
  void offer_product(const Tensor& a, const Tensor& b, std::int64_t multiply_adds);

 private:
  bool taken_ = false;
};
/// Makes later kernels wait for all background work.
void await_background_work();

/// A step's result without its history. If that history could still have been differentiated, the result is marked,
/// so that a backward pass that meets it throws. Defined in autograd/.
Tensor cut_by_capture(const Tensor& result);

}  // namespace retape::detail
