#include <array>
#include <cmath>
#include <retape/backends/cpu/rows/staging.hpp>
#include <retape/core/context.hpp>

namespace retape::detail::cpu {
namespace {

double element(const View& x, std::int64_t i) { return x.dtype == f64 ? x.as<double>()[i] : x.as<float>()[i]; }

template <class T>
void scale_in(const GradientSink& out, const View& values, T factor) {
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

/// Rotates all heads at one position. `turns` holds a cosine and a sine for each pair.
template <class T>
void rotate_heads(const View& out, const View& in, std::int64_t batch, std::int64_t token, bool interleaved,
                  const Accumulator<T>* turns) {
  if (!in) return;
  const std::int64_t pairs = in.shape[3] / 2, step = interleaved ? 2 : 1, gap = interleaved ? 1 : pairs;
  for (std::int64_t head = 0; head < in.shape[1]; ++head) {
    const T* x = in.as<T>() + batch * in.strides[0] + head * in.strides[1] + token * in.strides[2];
    T* y = out.as<T>() + batch * out.strides[0] + head * out.strides[1] + token * out.strides[2];
    for (std::int64_t i = 0; i < pairs; ++i) {
      const auto a = static_cast<Accumulator<T>>(x[i * step]), b = static_cast<Accumulator<T>>(x[i * step + gap]);
      y[i * step] = T(a * turns[2 * i] - b * turns[2 * i + 1]);
      y[i * step + gap] = T(b * turns[2 * i] + a * turns[2 * i + 1]);
    }
  }
}

template <class T>
void rope_in(const RopeArgs& args, const Shape& shape) {
  const std::int64_t length = shape[2], pairs = shape[3] / 2;
  const PartArrays<double> frequencies(pairs, 1);
  for (std::int64_t i = 0; i < pairs; ++i) {
    frequencies[0][i] = args.frequencies ? element(args.frequencies, i)
                                         : std::pow(args.base, -static_cast<double>(i) / static_cast<double>(pairs));
  }
  const PartArrays<Accumulator<T>> turns(2 * pairs, thread_count());
  parallel_for(shape[0] * length, grain_for(shape[1] * shape[3]), [&](std::int64_t begin, std::int64_t end, int part) {
    for (std::int64_t index = begin; index < end; ++index) {
      const std::int64_t batch = index / length, token = index % length;
      double position = static_cast<double>(args.offset) + static_cast<double>(token);
      if (args.offsets)
        position += static_cast<double>(args.offsets.as<std::int64_t>()[batch * args.offsets.strides[0]]);
      for (std::int64_t i = 0; i < pairs; ++i) {
        const double angle = (args.inverse ? -position : position) * frequencies[0][i];
        turns[part][2 * i] = static_cast<Accumulator<T>>(std::cos(angle));
        turns[part][2 * i + 1] = static_cast<Accumulator<T>>(std::sin(angle));
      }
      rotate_heads<T>(args.q_out, args.q, batch, token, args.interleaved, turns[part]);
      rotate_heads<T>(args.k_out, args.k, batch, token, args.interleaved, turns[part]);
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

void ScalarRowKernels::rope(const RopeArgs& args) {
  context().kernel = "rows-cpu";
  const View& any = args.q ? args.q : args.k;
  with_floating_type(any.dtype, [&](auto zero) { rope_in<decltype(zero)>(args, any.shape); });
}

}  // namespace retape::detail::cpu
