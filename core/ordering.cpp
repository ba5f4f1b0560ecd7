#include <algorithm>
#include <retape/core/backend.hpp>
#include <retape/core/capture_state.hpp>
#include <retape/core/check.hpp>
#include <retape/core/warn.hpp>

namespace retape::detail {

CurrentStep& current_step() {
  thread_local CurrentStep current;
  return current;
}

CaptureId current_capture() { return current_step().capture; }

bool is_in_step() { return is_capturing() || current_step().on_cpu; }

void forbid_in_capture(std::string_view reason) {
  if (is_capturing()) fail<CaptureError>("cannot be captured: {}", reason);
  if (is_in_step()) warn_once(fmt::format("on a GPU this step could not be captured: {}", reason));
}

void note_use(const std::shared_ptr<Storage>& storage, Device device, bool written) {
  CaptureState* capture = current_step().capture;
  if (capture == nullptr) return;
  if (device != capture->device)
    fail<CaptureError>("cannot be captured: the step is for {}, and work on {} would not repeat", capture->device,
                       device);
  if (capture->on_branch) {
    // Kernels fill new tensors without calling mark_written(), so every tensor but the inputs counts as written.
    capture->branch_uses.try_emplace(storage.get(), CaptureState::Use{storage, true}).first->second.written |= written;
  } else if (const auto found = capture->branch_uses.find(storage.get());
             found != capture->branch_uses.end() && (written || found->second.written)) {
    await_background_work();
  }
  if (storage->pool() == nullptr && !storage->is_foreign()) return;  // it is pending, and will come from the pool
  if (storage->pool() == capture->pool.get() || storage->pool() == capture->branch_pool.get()) return;
  CaptureState::Use& use = capture->uses[storage.get()];
  use.storage = storage;
  use.written |= written;
}

bool claim_alone(const std::shared_ptr<Storage>& storage) {
  const CaptureState* capture = current_capture();
  const bool on_loan = capture != nullptr && capture->branch_uses.contains(storage.get());
  if (storage->is_foreign() || holders(storage) != (on_loan ? 2 : 1)) return false;
  if (on_loan) note_use(storage, capture->device, true);
  return true;
}

bool may_defer(Device device) {
  const CaptureState* capture = current_capture();
  return capture == nullptr || (capture->device == device && !capture->on_branch);
}

bool is_settled(const Storage& storage) {
  // A graph starts only when all earlier work has ended. So this holds for memory from outside the graph that the graph
  // has not written so far.
  const CaptureState* capture = current_capture();
  if (capture == nullptr || storage.exposed) return false;
  const auto use = capture->uses.find(&storage);
  return use != capture->uses.end() && !use->second.written;
}

bool predates_capture(const Storage& storage) {
  return is_capturing() && !storage.is_pending() && storage.pool() != current_capture()->pool.get();
}

const std::shared_ptr<Pool>* pool_of_capture(Device device) {
  const CaptureState* capture = current_capture();
  if (capture == nullptr || capture->device != device) return nullptr;
  return capture->on_branch ? &capture->branch_pool : &capture->pool;
}

ReplayedRandom replayed_random() { return current_capture()->random; }

void note_zeroed(const Storage& gradient, const std::shared_ptr<std::uint64_t>& zeroed) {
  if (is_capturing()) current_step().capture->marks.emplace_back(&gradient, zeroed);
}

void assume_zeroed(const std::shared_ptr<Storage>& gradient, const std::shared_ptr<std::uint64_t>& zeroed) {
  CaptureState& capture = *current_step().capture;
  if (std::ranges::none_of(capture.marks, [&](const auto& mark) { return mark.second == zeroed; }))
    capture.assumptions.emplace_back([gradient, zeroed] { return gradient->version == *zeroed; });
}

void require_uncaptured_run() { current_step().capture->needs_eager_run = true; }

void BackgroundWork::offer(std::initializer_list<Tensor> inputs) {
  CaptureState* capture = current_step().capture;
  if (capture == nullptr || !may_defer(inputs.begin()->device())) return;
  for (const Tensor& x : inputs) x.state().storage->data();  // computed before the fork, as both sides read these
  await_background_work();                                   // one branch at a time holds little memory
  for (const Tensor& x : inputs)
    capture->branch_uses.try_emplace(x.state().storage.get(), CaptureState::Use{x.state().storage});
  backend(capture->device).begin_branch();
  capture->on_branch = taken_ = true;
}

void BackgroundWork::offer_product(const Tensor& a, const Tensor& b, std::int64_t multiply_adds) {
  // A large product fills the GPU anyway, and a branch would keep its factors alive.
  constexpr std::int64_t kLargeProduct = std::int64_t{1} << 34, kLargeFactors = std::int64_t{1} << 26;
  if (multiply_adds < kLargeProduct && a.numel() + b.numel() < kLargeFactors) offer({a, b});
}

BackgroundWork::~BackgroundWork() {
  if (!taken_) return;
  current_step().capture->on_branch = false;
  backend(current_capture()->device).end_branch();
}

void await_background_work() {
  CaptureState* capture = current_step().capture;
  if (capture == nullptr || capture->branch_uses.empty()) return;
  backend(capture->device).join_branch();
  capture->branch_uses.clear();
}

}  // namespace retape::detail
