#pragma once

#include <algorithm>
#include <cstdint>

namespace retape::detail::cpu {

/// Below about this many simple operations, waking another thread costs more than it saves.
inline constexpr std::int64_t kGrain = 16384;

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
/// The grain for items that take `cost` simple operations each.
constexpr std::int64_t grain_for(std::int64_t cost) { return ceil_div(kGrain, std::max<std::int64_t>(cost, 1)); }

/// The most threads that parallel_for would use here: 1 inside another parallel_for.
int thread_count();

void run_in_parallel(std::int64_t count, int parts, void (*call)(const void*, std::int64_t, std::int64_t, int),
                     const void* body);

/// Cuts [0, count) into at most thread_count() even ranges of about `grain` items or more, and calls
/// body(begin, end) or body(begin, end, part) for each. `part` counts from 0, and can index scratch memory.
/// The cuts depend only on the arguments and the thread count. An exception reaches the caller once all have ended.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) {
  const auto call = [](const void* erased, std::int64_t begin, std::int64_t end, [[maybe_unused]] int part) {
    const Body& typed = *static_cast<const Body*>(erased);
    if constexpr (requires { typed(begin, end, part); }) typed(begin, end, part);
    else typed(begin, end);
  };
  if (count <= 0) return;
  const std::int64_t parts = count < 2 * grain ? 1 : std::min<std::int64_t>(count / grain, thread_count());
  run_in_parallel(count, static_cast<int>(parts), call, &body);
}

}  // namespace retape::detail::cpu
