#include <mutex>
#include <retape/core/context.hpp>
#include <retape/core/formulas/philox.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/random.hpp>
#include <utility>

namespace retape {
namespace {

/// Hands each thread a seed of its own, derived from the latest manual_seed in any thread.
class ThreadSeeds {
 public:
  std::uint64_t take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(next_, next_ + kStep);
  }
  void continue_after(std::uint64_t seed) {
    const std::scoped_lock lock(mutex_);
    next_ = seed + kStep;
  }

 private:
  static constexpr std::uint64_t kStep = 0x9E3779B97F4A7C15U;
  std::mutex mutex_;
  std::uint64_t next_ = 0;
};
constinit ThreadSeeds thread_seeds;

}  // namespace

namespace detail {

RandomState& generator() {
  thread_local RandomState state{.seed = thread_seeds.take()};
  return state;
}

RandomKey next_random_key() {
  RandomState& state = generator();
  const std::uint64_t draw = state.draws++;
  if (!is_capturing()) return {.seed = state.seed, .draw = draw};
  return {.draw = draw - replayed_random().first_draw, .replay = replayed_random().on_device};
}

}  // namespace detail

void manual_seed(std::uint64_t seed) {
  set_random_state({.seed = seed});
  thread_seeds.continue_after(seed);
}

RandomState random_state() { return detail::generator(); }

void set_random_state(RandomState state) {
  detail::forbid_in_capture("seeding happens on the host; seed before calling the step");
  detail::generator() = state;
}

}  // namespace retape
