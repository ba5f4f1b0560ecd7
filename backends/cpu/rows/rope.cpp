#include <array>
#include <cmath>
#include <retape/backends/cpu/rows/staging.hpp>
#include <retape/core/context.hpp>
#include <span>
#include <utility>
#include <vector>

namespace retape::detail::cpu {
namespace {

double element(const View& x, std::int64_t i) { return x.dtype == f64 ? x.as<double>()[i] : x.as<float>()[i]; }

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

/// Each pair's rotation at a position. Sines in f64 cost far more than the rest of RoPE, so a position is split into a
/// multiple of kSteps and a remainder, whose rotations are remembered and multiplied.
class Rotations {
 public:
  explicit Rotations(std::span<const double> frequencies) : frequencies_(frequencies) {}

  template <class A>
  void write(A* cos, A* sin, double position) {
    const double multiple = std::floor(position / kSteps) * kSteps, remainder = position - multiple;
    const Known &coarse = at(multiple_, multiple), &fine = at(remainders_[static_cast<int>(remainder)], remainder);
    for (std::size_t i = 0; i < frequencies_.size(); ++i) {
      cos[i] = static_cast<A>(coarse.cos[i] * fine.cos[i] - coarse.sin[i] * fine.sin[i]);
      sin[i] = static_cast<A>(coarse.sin[i] * fine.cos[i] + coarse.cos[i] * fine.sin[i]);
    }
  }

 private:
  static constexpr int kSteps = 16;
  struct Known {
    double position = NAN;
    std::vector<double> cos, sin;
  };

  const Known& at(Known& known, double position) const {
    if (std::exchange(known.position, position) == position) return known;
    known.cos.resize(frequencies_.size());
    known.sin.resize(frequencies_.size());
    for (std::size_t i = 0; i < frequencies_.size(); ++i) {
      const double angle = position * frequencies_[i];
      known.cos[i] = std::cos(angle);
      known.sin[i] = std::sin(angle);
    }
    return known;
  }

  std::span<const double> frequencies_;
  Known multiple_;
  std::array<Known, kSteps> remainders_;
};

/// Consecutive tasks take the same tokens of different batch items, and share their rotations unless each item has its
/// own offset.
template <class T>
void rope_in(const RopeArgs& args, const Shape& shape) {
  using A = Accumulator<T>;
  const std::int64_t batches = shape[0], length = shape[2], pairs = shape[3] / 2;
  const std::int64_t run = std::min<std::int64_t>(length, 16);
  std::vector<double> frequencies(pairs);
  for (std::int64_t i = 0; i < pairs; ++i) {
    frequencies[i] = args.frequencies ? element(args.frequencies, i)
                                      : std::pow(args.base, -static_cast<double>(i) / static_cast<double>(pairs));
    if (args.inverse) frequencies[i] = -frequencies[i];
  }
  const PartArrays<A> tables(2 * run * pairs, thread_count());
  const std::int64_t tasks = batches * ceil_div(length, run);
  parallel_for(tasks, grain_for(run * shape[1] * shape[3]), [&](std::int64_t begin, std::int64_t end, int part) {
    A *cos = tables[part], *sin = cos + run * pairs;
    Rotations rotations(frequencies);
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t batch = task % batches, first = task / batches * run;
      const Turns<A> turns{batch, first, std::min(run, length - first), cos, sin};
      const bool is_new = task == begin || batch == 0 || (args.offsets && args.offsets.strides[0] != 0);
      for (std::int64_t t = 0; is_new && t < turns.tokens; ++t) {
        double position = static_cast<double>(args.offset) + static_cast<double>(first + t);
        if (args.offsets)
          position += static_cast<double>(args.offsets.as<std::int64_t>()[batch * args.offsets.strides[0]]);
        rotations.write(cos + t * pairs, sin + t * pairs, position);
      }
      const auto rotate = args.interleaved ? rotate_heads<T, true> : rotate_heads<T, false>;
      rotate(args.q_out, args.q, turns);
      rotate(args.k_out, args.k, turns);
    }
  });
}

}  // namespace

void ScalarRowKernels::rope(const RopeArgs& args) {
  context().kernel = "rows-cpu";
  const View& any = args.q ? args.q : args.k;
  with_floating_type(any.dtype, [&](auto zero) { rope_in<decltype(zero)>(args, any.shape); });
}

}  // namespace retape::detail::cpu
