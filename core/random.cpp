#include <atomic>
#include <retape/core/capture_state.hpp>
#include <retape/core/context.hpp>
#include <retape/core/kernels/philox.hpp>
#include <retape/core/random.hpp>

namespace retape {
namespace detail {

RandomState& generator() {
  // Threads that never seed must not draw the same numbers.
  static std::atomic<std::uint64_t> threads = 0;
  thread_local RandomState state{.seed = threads++ * 0x9E3779B97F4A7C15U};
  return state;
}

RandomKey next_random_key() {
  RandomState& state = generator();
  const std::uint64_t draw = state.draws++;
  const CaptureState* capture = context().capture;
  if (capture == nullptr) return {.seed = state.seed, .draw = draw};
  return {.draw = draw - capture->random_at_start.draws, .replay = capture->random_on_device};
}

}  // namespace detail

void manual_seed(std::uint64_t seed) { set_random_state({.seed = seed}); }

RandomState random_state() { return detail::generator(); }

void set_random_state(RandomState state) {
  detail::forbid_in_capture("seeding happens on the host; seed before calling the step");
  detail::generator() = state;
}

}  // namespace retape
