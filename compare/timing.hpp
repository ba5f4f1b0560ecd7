#pragma once

#include <retape/compare/compare.hpp>
#include <retape/core/capture.hpp>

namespace retape::compare::detail {

inline constexpr std::size_t kFewestSamples = 5;

/// Times a call by repeating it, on a GPU inside one graph.
class Timer {
 public:
  /// `call` is given the number of the input set to use, which rotates.
  Timer(Device device, std::size_t sets, const std::function<void(std::size_t)>& call);

  void sample();
  bool has_enough(double seconds, std::size_t samples = kFewestSamples) const;
  Spread microseconds() const;

 private:
  Device device_;
  std::size_t calls_;
  CapturedStep step_;
  std::vector<double> samples_;
  double spent_ = 0;
};

/// Gives a GPU's cached memory back, and waits while the driver clears it, which would take bandwidth from a timing.
void settle(Device device);

/// How many input sets of this size it takes to keep the device's caches from serving them.
std::size_t sets_to_rotate(Device device, std::int64_t bytes);

// The device's ceilings, each measured when it is first asked for.
double stream_gb_per_s(Device device);
double matmul_tflop_per_s(Device device, DType dtype);

}  // namespace retape::compare::detail
