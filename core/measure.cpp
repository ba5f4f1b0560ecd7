#include <retape/core/backend.hpp>
#include <retape/core/check.hpp>
#include <retape/core/deferral.hpp>
#include <retape/core/measure.hpp>
#include <retape/core/ordering.hpp>

namespace retape {
namespace {

detail::Tier parse_tier(std::string_view name) {
  if (name == "portable") return detail::Tier::portable;
  if (name == "mma") return detail::Tier::mma;
  if (name == "hopper") return detail::Tier::hopper;
  detail::fail<ValueError>("unknown tier '{}': expected portable, mma or hopper", name);
}

std::unique_ptr<detail::Event> now(Device device) {
  detail::forbid_in_capture("a Stopwatch would not run on replay; time the call of the step");
  detail::compute_pending(detail::Pending::unevaluated);
  return detail::backend(device).record_event();
}

}  // namespace

Stopwatch::Stopwatch(Device device) : device_(device), start_(now(device)) {}

double Stopwatch::seconds() const { return now(device_)->seconds_since(*start_); }

std::int64_t launch_count() { return detail::context().launches; }

KernelLimit::KernelLimit(std::string_view tier) : ScopedValue(detail::modes().tier, parse_tier(tier)) {}

}  // namespace retape
