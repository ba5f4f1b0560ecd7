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

/// A run of tokens of one batch item, with a cosine and a sine for each pair of elements at each token.
template <class A>
struct Turns {
  std::int64_t batch, first_token, tokens;
  const A *cos, *sin;
};

template <class T, bool kInterleaved>
void rotate_heads(const View& out, const View& in, const Turns<Accumulator<T>>& turns) {
  if (!in) return;
  const std::int64_t pairs = in.shape[3] / 2, step = kInterleaved ? 2 : 1, gap = kInterleaved ? 1 : pairs;
  for (std::int64_t head = 0; head < in.shape[1]; ++head) {
    for (std::int64_t t = 0; t < turns.tokens; ++t) {
      const std::int64_t token = turns.first_token + t;
      const T* x = in.as<T>() + turns.batch * in.strides[0] + head * in.strides[1] + token * in.strides[2];
      T* y = out.as<T>() + turns.batch * out.strides[0] + head * out.strides[1] + token * out.strides[2];
      const Accumulator<T>*cos = turns.cos + t * pairs, *sin = turns.sin + t * pairs;
#pragma omp simd
      for (std::int64_t i = 0; i < pairs; ++i) {
        const auto a = static_cast<Accumulator<T>>(x[i * step]), b = static_cast<Accumulator<T>>(x[i * step + gap]);
        y[i * step] = T(a * cos[i] - b * sin[i]);
        y[i * step + gap] = T(b * cos[i] + a * sin[i]);
      }
    }
  }
}

/// Sines in f64 cost far more than the rotation, so consecutive tasks take the same tokens of different batch items,
/// and share their sines unless each item has its own offset.
template <class T>
void rope_in(const RopeArgs& args, const Shape& shape) {
  using A = Accumulator<T>;
  const std::int64_t batches = shape[0], length = shape[2], pairs = shape[3] / 2;
  const std::int64_t run = std::min<std::int64_t>(length, 16);
  const PartArrays<double> frequencies(pairs, 1);
  for (std::int64_t i = 0; i < pairs; ++i) {
    frequencies[0][i] = args.frequencies ? element(args.frequencies, i)
                                         : std::pow(args.base, -static_cast<double>(i) / static_cast<double>(pairs));
  }
  const PartArrays<A> tables(2 * run * pairs, thread_count());
  const std::int64_t tasks = batches * ceil_div(length, run);
  parallel_for(tasks, grain_for(run * shape[1] * shape[3]), [&](std::int64_t begin, std::int64_t end, int part) {
    A *cos = tables[part], *sin = cos + run * pairs;
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t batch = task % batches, first = task / batches * run;
      const Turns<A> turns{batch, first, std::min(run, length - first), cos, sin};
      const bool is_new = task == begin || batch == 0 || (args.offsets && args.offsets.strides[0] != 0);
      for (std::int64_t t = 0; is_new && t < turns.tokens; ++t) {
        double position = static_cast<double>(args.offset) + static_cast<double>(first + t);
        if (args.offsets)
          position += static_cast<double>(args.offsets.as<std::int64_t>()[batch * args.offsets.strides[0]]);
        for (std::int64_t i = 0; i < pairs; ++i) {
          const double angle = (args.inverse ? -position : position) * frequencies[0][i];
          cos[t * pairs + i] = static_cast<A>(std::cos(angle));
          sin[t * pairs + i] = static_cast<A>(std::sin(angle));
        }
      }
      const auto rotate = args.interleaved ? rotate_heads<T, true> : rotate_heads<T, false>;
      rotate(args.q_out, args.q, turns);
      rotate(args.k_out, args.k, turns);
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
