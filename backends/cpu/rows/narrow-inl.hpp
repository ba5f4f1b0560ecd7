// Softmax, the norms and cross-entropy on narrow rows, with one row in each lane of a vector.

#if defined(RETAPE_NARROW_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef RETAPE_NARROW_INL
#undef RETAPE_NARROW_INL
#else
#define RETAPE_NARROW_INL
#endif

#include <limits>
#include <retape/backends/cpu/rows/staging.hpp>
#include <retape/backends/cpu/simd-inl.hpp>

HWY_BEFORE_NAMESPACE();
namespace retape::detail::cpu::HWY_NAMESPACE {

template <class T>
constexpr T kMinusInfinity = -std::numeric_limits<T>::infinity();

/// Rows too narrow to repay reductions across a vector's lanes. They are transposed, so that each lane has one row.
template <class T>
class NarrowRows {
 public:
  static constexpr std::int64_t kWidest = 3 * kLanes<T> - 1;

  /// Calls body(rows) for each group of x's rows.
  template <class Body>
  static void for_each(const View& x, const Body& body) {
    const StagedRows<T> in(x);
    parallel_for(x.shape[0], grain_for(2 * x.shape[1]), [&](std::int64_t begin, std::int64_t end, int part) HWY_ATTR {
      NarrowRows rows(x.shape[1], part);
      for (rows.first = begin; rows.first < end; rows.first += kRows) {
        rows.count = std::min(kRows, end - rows.first);
        for (std::int64_t row = 0; row < rows.count; ++row) {
          const T* from = in.read(rows.first + row, part);
#pragma GCC unroll 4
          for (std::int64_t column = 0; column < rows.width_; ++column) rows.columns_[column][row] = from[column];
        }
        body(rows);
      }
    });
  }

  /// Calls body(lanes) with the first row of each vector.
  template <class Body>
  HWY_INLINE void for_each_vector(const Body& body) const {
    for (std::int64_t lanes = 0; lanes < count; lanes += kLanes<T>) body(lanes);
  }
  template <class Combine>
  HWY_INLINE Vec<T> fold(std::int64_t lanes, Vec<T> total, const Combine& combine) const {
    for (std::int64_t column = 0; column < width_; ++column) total = combine(total, load(&columns_[column][lanes]));
    return total;
  }
  template <class Formula>
  HWY_INLINE void update(std::int64_t lanes, const Formula& formula) {
    for (std::int64_t column = 0; column < width_; ++column)
      store(&columns_[column][lanes], formula(load(&columns_[column][lanes])));
  }
  HWY_INLINE Vec<T> maximum(std::int64_t lanes) const {
    return fold(lanes, splat(kMinusInfinity<T>), [](Vec<T> a, Vec<T> b) HWY_ATTR { return hn::Max(a, b); });
  }
  HWY_INLINE Vec<T> sum(std::int64_t lanes) const {
    return fold(lanes, splat<T>(0), [](Vec<T> a, Vec<T> b) HWY_ATTR { return a + b; });
  }
  T& at(std::int64_t row, std::int64_t column) { return columns_[column][row]; }

  void write(const StagedRows<T>& out) const {
    for (std::int64_t row = 0; row < count; ++row) {
      T* to = out.place(first + row, part_);
#pragma GCC unroll 4
      for (std::int64_t column = 0; column < width_; ++column) to[column] = columns_[column][row];
      out.commit(first + row, part_);
    }
  }

  static constexpr std::int64_t kRows = 48;
  std::int64_t first = 0, count = 0;

 private:
  NarrowRows(std::int64_t width, int part) : width_(width), part_(part) {}

  alignas(64) std::array<std::array<T, kRows>, kWidest> columns_{};
  std::int64_t width_;
  int part_;
};

template <class T>
void narrow_softmax(const View& y, const View& x, bool logarithm) {
  const StagedRows<T> out(y);
  NarrowRows<T>::for_each(x, [&](NarrowRows<T>& rows) HWY_ATTR {
    rows.for_each_vector([&](std::int64_t lanes) HWY_ATTR {
      const Vec<T> maximum = rows.maximum(lanes);
      if (logarithm) {
        const Vec<T> divisor =
            log(rows.fold(lanes, splat<T>(0), [=](Vec<T> sum, Vec<T> v) HWY_ATTR { return sum + exp(v - maximum); }));
        return rows.update(lanes, [=](Vec<T> v) HWY_ATTR { return v - maximum - divisor; });
      }
      rows.update(lanes, [=](Vec<T> v) HWY_ATTR { return exp(v - maximum); });
      rows.update(lanes, [factor = splat<T>(1) / rows.sum(lanes)](Vec<T> v) HWY_ATTR { return v * factor; });
    });
    rows.write(out);
  });
}

template <class T>
void narrow_norm(const View& y, const NormArgs& args) {
  const StagedRows<T> out(y), weights(args.weight), biases(args.bias);
  const T *weight = weights.read(), *bias = biases.read();
  const auto width = static_cast<T>(y.shape[1]), offset = static_cast<T>(args.weight_offset);
  NarrowRows<T>::for_each(args.x, [&](NarrowRows<T>& rows) HWY_ATTR {
    rows.for_each_vector([&](std::int64_t lanes) HWY_ATTR {
      // Summing differences from the first element makes the mean of a constant row exact.
      const Vec<T> zero = splat<T>(0), first = load(&rows.at(lanes, 0));
      const auto add_difference = [=](Vec<T> sum, Vec<T> v) HWY_ATTR { return sum + (v - first); };
      const Vec<T> mean = args.centered ? first + rows.fold(lanes, zero, add_difference) / splat(width) : zero;
      const Vec<T> squares =
          rows.fold(lanes, zero, [=](Vec<T> sum, Vec<T> v) HWY_ATTR { return hn::MulAdd(v - mean, v - mean, sum); });
      const Vec<T> rstd = splat<T>(1) / hn::Sqrt(squares / splat(width) + splat(static_cast<T>(args.eps)));
      for (std::int64_t column = 0; column < y.shape[1]; ++column) {
        T* at = &rows.at(lanes, column);
        store(at, hn::MulAdd((load(at) - mean) * rstd, splat<T>(weight ? weight[column] + offset : 1),
                             bias ? splat(bias[column]) : zero));
      }
      if (args.mean) store(args.mean.as<T>() + rows.first + lanes, mean, rows.count - lanes);
      if (args.rstd) store(args.rstd.as<T>() + rows.first + lanes, rstd, rows.count - lanes);
    });
    rows.write(out);
  });
}

/// The targets have been checked.
template <class T>
void narrow_cross_entropy(const CrossEntropyArgs& args, T factor) {
  const StagedRows<T> out(args.dlogits);
  const std::int64_t width = args.logits.shape[1];
  const auto smoothing = static_cast<T>(args.smoothing), share = smoothing / static_cast<T>(width);
  NarrowRows<T>::for_each(args.logits, [&](NarrowRows<T>& rows) HWY_ATTR {
    const auto* targets = args.target.as<const std::int64_t>() + rows.first;
    const auto counts = [&](std::int64_t row) { return targets[row] != args.ignore_index; };
    std::array<T, NarrowRows<T>::kRows> chosen{}, scales{}, losses{}, sums{};
    for (std::int64_t row = 0; row < rows.count; ++row) {
      if (counts(row)) chosen[row] = rows.at(row, targets[row]);
      scales[row] =
          args.upstream ? factor * args.upstream.as<T>()[(rows.first + row) * args.upstream.strides[0]] : factor;
    }
    rows.for_each_vector([&](std::int64_t lanes) HWY_ATTR {
      const Vec<T> maximum = rows.maximum(lanes);
      const Vec<T> mean = smoothing > 0 ? rows.sum(lanes) / splat(static_cast<T>(width)) : splat<T>(0);
      rows.update(lanes, [=](Vec<T> v) HWY_ATTR { return exp(v - maximum); });
      const Vec<T> sum = rows.sum(lanes);
      store(&sums[lanes], sum);
      store(&losses[lanes],
            log(sum) + splat(1 - smoothing) * (maximum - load(&chosen[lanes])) + splat(smoothing) * (maximum - mean));
    });
    for (std::int64_t row = 0; args.losses && row < rows.count; ++row)
      args.losses.as<T>()[rows.first + row] = (counts(row) ? losses[row] : 0) * factor;
    if (!args.dlogits) return;
    for (std::int64_t row = 0; row < rows.count; ++row)
      if (counts(row)) chosen[row] = (rows.at(row, targets[row]) / sums[row] - 1 + (smoothing - share)) * scales[row];
    rows.for_each_vector([&](std::int64_t lanes) HWY_ATTR {
      const Vec<T> scale = load(&scales[lanes]), slope = scale / load(&sums[lanes]), floor = splat(-share) * scale;
      rows.update(lanes, [=](Vec<T> v) HWY_ATTR { return hn::MulAdd(v, slope, floor); });
    });
    for (std::int64_t row = 0; row < rows.count; ++row) {
      if (counts(row)) rows.at(row, targets[row]) = chosen[row];
      for (std::int64_t column = 0; !counts(row) && column < width; ++column) rows.at(row, column) = 0;
    }
    rows.write(out);
  });
}

}  // namespace retape::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
