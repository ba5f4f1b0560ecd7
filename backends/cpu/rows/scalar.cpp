#include <array>
#include <retape/backends/cpu/rows/staging.hpp>

namespace retape::detail::cpu {
namespace {

template <class T>
void scale_in(const GradientSink& out, const View& values, T factor) {
  if (factor == 1 && out.view.data == values.data) return;
  constexpr std::int64_t kRun = 1024;
  const std::int64_t count = values.shape.numel();
  parallel_for(ceil_div(count, kRun), grain_for(kRun), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t first = begin * kRun; first < end * kRun; first += kRun) {
      const std::int64_t size = std::min(kRun, count - first);
      void* target = out.view.as<char>() + first * size_of(out.view.dtype);
      std::array<T, kRun> terms{}, sums{};
      convert_run(terms.data(), dtype_of<T>(), 1, values.as<char>() + first * size_of(values.dtype), values.dtype, 1,
                  size);
      if (out.accumulate) convert_run(sums.data(), dtype_of<T>(), 1, target, out.view.dtype, 1, size);
      for (std::int64_t i = 0; i < kRun; ++i) sums[i] += terms[i] * factor;
      convert_run(target, out.view.dtype, 1, sums.data(), dtype_of<T>(), 1, size);
    }
  });
}

}  // namespace

void ScalarRowKernels::mean_factor(const View& factor, const View& target, std::int64_t ignore_index) {
  const auto* classes = target.as<const std::int64_t>();
  const std::int64_t counted = target.shape[0] - std::count(classes, classes + target.shape[0], ignore_index);
  const double value = counted > 0 ? 1 / static_cast<double>(counted) : 0;
  convert_run(factor.data, factor.dtype, 1, &value, f64, 1, 1);
}

void ScalarRowKernels::scale(const GradientSink& out, const View& values, const View& factor) {
  if (factor.dtype == f64) scale_in(out, values, *factor.as<double>());
  else scale_in(out, values, *factor.as<float>());
}

}  // namespace retape::detail::cpu
