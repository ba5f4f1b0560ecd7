#pragma once

#include <cstdint>
#include <optional>
#include <retape/core/dtype.hpp>
#include <string_view>

namespace retape {
namespace detail {

/// Families of GPU kernels, from the most portable up.
enum class Tier : std::uint8_t { portable, mma, hopper };

struct Modes {
  bool grad = true;
  bool naive = false;
  bool deterministic = false;
  bool fuse = false;
  /// The CPU runs smaller ops one by one: they stay in its cache, so fusing them saves less than planning it costs. At
  /// 0 it fuses all that it can, even rows that are shorter than a vector.
  std::int64_t fewest_fused_on_cpu = 1 << 17;
  Tier tier = Tier::hopper;  // the highest that may be used
  std::optional<DType> autocast{};

  friend bool operator==(const Modes&, const Modes&) = default;
};
/// The calling thread's modes.
Modes& modes();

/// Sets a variable until the end of the scope.
template <class T>
class [[nodiscard]] ScopedValue {
 public:
  ScopedValue(T& variable, T value) : variable_(variable), previous_(variable) { variable = value; }
  ~ScopedValue() { variable_ = previous_; }
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;

 private:
  T& variable_;
  T previous_;
};

}  // namespace detail

/// While it lives, this thread's ops record nothing.
struct [[nodiscard]] NoGrad : private detail::ScopedValue<bool> {
  NoGrad() : ScopedValue(detail::modes().grad, false) {}
};

/// While it lives, this thread's fused ops run as their naive twins.
struct [[nodiscard]] NaiveOps : private detail::ScopedValue<bool> {
  explicit NaiveOps(bool enabled = true) : ScopedValue(detail::modes().naive, enabled) {}
};

/// While it lives, this thread's ops, and their backward passes, give the same bits on every run.
struct [[nodiscard]] Deterministic : private detail::ScopedValue<bool> {
  explicit Deterministic(bool enabled = true) : ScopedValue(detail::modes().deterministic, enabled) {}
};

/// The kernel that this thread's latest fused op ran, in either pass.
std::string_view last_kernel();

}  // namespace retape
