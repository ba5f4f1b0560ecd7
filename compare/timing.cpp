#include <algorithm>
#include <cmath>
#include <retape/compare/timing.hpp>
#include <retape/core/measure.hpp>
#include <retape/core/random.hpp>
#include <retape/ops/ops.hpp>
#include <thread>

namespace retape::compare::detail {
namespace {

// compare/peers/timing.py follows the same rules.
constexpr std::int64_t kRotatedBytes = 200'000'000;
constexpr std::int64_t kMostSets = 128;
constexpr double kSampleSeconds = 1e-3;
constexpr double kMostCalls = 256;
constexpr double kLongSampleSeconds = 5e-3;

/// The calls in one timed sample: a multiple of the number of input sets, and enough to dwarf the cost of starting a
/// sample.
std::size_t calls_in_a_sample(Device device, std::size_t sets, const std::function<void(std::size_t)>& call) {
  const Stopwatch watch(device);
  call(0);
  const double wanted = std::min(kSampleSeconds / std::max(watch.seconds(), 1e-9), kMostCalls);
  return sets * static_cast<std::size_t>(std::ceil(wanted / static_cast<double>(sets)));
}

/// The lower quartile of a call's time in seconds, since a ceiling should show the device at its best.
double fastest(Device device, const std::function<void()>& call) {
  call();
  Timer timer(device, 1, [&](std::size_t) { call(); });
  while (!timer.has_enough(0.02)) timer.sample();
  return timer.microseconds().low * 1e-6;
}

double remembered(const std::string& key, const std::function<double()>& measure) {
  thread_local std::map<std::string, double> known;
  if (!known.contains(key)) {
    const RandomState random = random_state();
    known.emplace(key, measure());
    set_random_state(random);
  }
  return known.at(key);
}

}  // namespace

Timer::Timer(Device device, std::size_t sets, const std::function<void(std::size_t)>& call)
    : device_(device),
      calls_(calls_in_a_sample(device, sets, call)),
      step_(capture(device,
                    [call, sets, calls = calls_] {
                      for (std::size_t i = 0; i < calls; ++i) call(i % sets);
                    },
                    {.fuse = false})) {
  if (!device.is_gpu()) return;
  step_();
  step_();  // records the graph
}

void Timer::sample() {
  // An untimed replay keeps the GPU busy while the timed one is being launched.
  const bool lead_in = device_.is_gpu() && (samples_.empty() || samples_.back() < kLongSampleSeconds);
  if (lead_in) step_();
  const Stopwatch watch(device_);
  step_();
  samples_.push_back(std::max(watch.seconds(), 1e-9));
  spent_ += samples_.back() * (lead_in ? 2 : 1);
}

bool Timer::has_enough(double seconds, std::size_t samples) const {
  return samples_.size() >= samples && spent_ >= seconds;
}

Spread Timer::microseconds() const {
  std::vector<double> sorted = samples_;
  std::ranges::sort(sorted);
  const std::size_t count = sorted.size();
  const double scale = 1e6 / static_cast<double>(calls_);
  return {sorted[count / 4] * scale, sorted[count / 2] * scale, sorted[count - 1 - count / 4] * scale};
}

void settle(Device device) {
  constexpr double kClearedBytesPerSecond = 100e9;
  if (!device.is_gpu()) return;
  const std::int64_t reserved = device.memory().reserved_bytes;
  device.release_cached_memory();
  const auto freed = static_cast<double>(reserved - device.memory().reserved_bytes);
  std::this_thread::sleep_for(std::chrono::duration<double>(freed / kClearedBytesPerSecond));
}

std::size_t sets_to_rotate(Device device, std::int64_t bytes) {
  if (!device.is_gpu()) return 1;
  return static_cast<std::size_t>(std::min((kRotatedBytes - 1) / std::max<std::int64_t>(bytes, 1) + 1, kMostSets));
}

double stream_gb_per_s(Device device) {
  return remembered(to_string(device), [&] {
    const Tensor x = rand({std::int64_t{1} << (device.is_gpu() ? 27 : 24)}, {f32, device});
    const double seconds = std::min(fastest(device, [&] { x.clone(); }), fastest(device, [&] { x * 2; }));
    return 2 * sizeof(float) * static_cast<double>(x.numel()) / seconds * 1e-9;
  });
}

double matmul_tflop_per_s(Device device, DType dtype) {
  return remembered(to_string(device).append(to_string(dtype)), [&] {
    const std::int64_t size = device.is_gpu() ? 4096 : 768;
    const Tensor a = randn({size, size}, {dtype, device}), b = randn({size, size}, {dtype, device});
    return 2 * std::pow(size, 3) / fastest(device, [&] { linear(a, b); }) * 1e-12;
  });
}

}  // namespace retape::compare::detail
