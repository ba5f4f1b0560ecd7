#include <algorithm>
#include <numeric>
#include <retape/core/check.hpp>
#include <retape/core/collectives.hpp>
#include <retape/core/ordering.hpp>
#include <retape/parallel/ranks.hpp>
#include <vector>

namespace retape::nn::ranks {

using detail::process_group;

int index() { return process_group() != nullptr ? process_group()->rank() : 0; }

int count() { return process_group() != nullptr ? process_group()->count() : 1; }

Device device(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return Device::cpu();
  const int number = process_group() != nullptr ? process_group()->local_rank() % std::max(Device::count(kind), 1) : 0;
  return kind == DeviceKind::cuda ? Device::cuda(number) : Device::hip(number);
}

Tensor share(const Tensor& batch) {
  const detail::OpScope scope("ranks::share");
  const std::int64_t size = batch.size(0) / count();
  if (size * count() != batch.size(0))
    detail::fail<ShapeError>("a batch of {} does not divide among {} ranks", batch.size(0), count());
  return batch.slice(0, size * index(), size * (index() + 1));
}

double sum(double value) {
  detail::forbid_in_capture("ranks::sum runs on the host");
  if (process_group() == nullptr) return value;
  std::vector<double> values(count());
  process_group()->gather(values.data(), &value, sizeof value);
  return std::accumulate(values.begin(), values.end(), 0.0);
}

}  // namespace retape::nn::ranks
