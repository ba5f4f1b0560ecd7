#include <array>
#include <charconv>
#include <ostream>
#include <retape/core/backend.hpp>
#include <retape/core/check.hpp>
#include <retape/core/deferral.hpp>
#include <retape/core/device_table.hpp>
#include <retape/core/ordering.hpp>

namespace retape {
namespace detail {
namespace {

constexpr std::array<std::string_view, 3> kKindNames{"cpu", "cuda", "hip"};

std::string_view kind_name(DeviceKind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

BackendFactory& factory(DeviceKind kind) {
  static std::array factories{built_in_backend(DeviceKind::cpu), built_in_backend(DeviceKind::cuda),
                              built_in_backend(DeviceKind::hip)};
  return factories.at(static_cast<std::size_t>(kind));
}

int count_devices(DeviceKind kind, std::string& why_none) {
  if (factory(kind).count != nullptr) return factory(kind).count(why_none);
  why_none = fmt::format("this build of retape lacks that backend (configure with -DRETAPE_GPU={})", kind_name(kind));
  return 0;
}

}  // namespace

void check_present(Device device) {
  std::string why_none;
  const int count = count_devices(device.kind(), why_none);
  if (count == 0) fail<DeviceError>("there is no {} device: {}", kind_name(device.kind()), why_none);
  if (device.index() < 0 || device.index() >= std::min(count, kMaxDevices))
    fail<DeviceError>("there is no device {}: this machine has {}", device, count);
}

Backend& backend(Device device) {
  static DeviceTable<Backend> backends;
  Backend& started = backends.get(device, [&] { return factory(device.kind()).start(device.index()); });
  if (device.is_gpu()) started.activate();
  return started;
}

void replace_backend(DeviceKind kind, BackendFactory replacement) { factory(kind) = replacement; }

}  // namespace detail

int Device::count(DeviceKind kind) {
  std::string why_none;
  return detail::count_devices(kind, why_none);
}

Device Device::best() {
  if (count(DeviceKind::cuda) > 0) return cuda();
  return count(DeviceKind::hip) > 0 ? hip() : cpu();
}

Device Device::parse(std::string_view text) {
  if (text == "cpu") return cpu();
  const std::size_t colon = text.find(':');
  const std::string_view kind = text.substr(0, colon);
  const std::string_view digits = colon == std::string_view::npos ? "0" : text.substr(colon + 1);
  int index = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), index);
  if ((kind != "cuda" && kind != "hip") || error != std::errc{} || end != digits.end())
    detail::fail<ValueError>("unknown device '{}': expected cpu, cuda, hip, or a numbered GPU such as cuda:1", text);
  const Device device = kind == "cuda" ? cuda(index) : hip(index);
  detail::check_present(device);
  return device;
}

std::string Device::description() const { return detail::backend(*this).description(); }

void Device::synchronize() const {
  detail::forbid_in_capture("synchronize() waits for the device");
  detail::compute_pending(detail::Pending::unevaluated);
  detail::backend(*this).synchronize();
}

void* Device::stream() const { return detail::backend(*this).stream(); }

std::string to_string(Device device) {
  return device.is_gpu() ? fmt::format("{}:{}", detail::kind_name(device.kind()), device.index()) : "cpu";
}

std::ostream& operator<<(std::ostream& out, Device device) { return out << to_string(device); }

}  // namespace retape
