// Each kernel makes a few passes over one row, which after the first lies in the cache.

#include <cmath>
#include <retape/backends/cpu/backend.hpp>
#include <retape/backends/cpu/rows/staging.hpp>
#include <retape/core/check.hpp>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "retape/backends/cpu/rows/vector.cpp"
#include <hwy/foreach_target.h>

#include <retape/backends/cpu/rows/narrow-inl.hpp>

HWY_BEFORE_NAMESPACE();
namespace retape::detail::cpu::HWY_NAMESPACE {
namespace {

/// Up to one vector of columns. In all but a row's last, `count` is a constant and the masking compiles away.
template <class T>
struct Columns {
  std::int64_t first, count;

  HWY_INLINE Vec<T> operator()(const T* row, T fill = 0) const { return load(row + first, count, fill); }
  HWY_INLINE void put(T* row, Vec<T> v) const { store(row + first, v, count); }
  HWY_INLINE void add(T* row, Vec<T> v) const { put(row, (*this)(row) + v); }
  /// Prefetches these columns of each array's next row, so that memory stays busy during passes that only read the
  /// cache.
  template <class... Rows>
  HWY_INLINE void prefetch(std::int64_t width, const Rows*... rows) const {
    ((rows != nullptr ? __builtin_prefetch(rows + width + first, 0, 2) : void()), ...);
  }
};

template <class T, class Body>
HWY_INLINE HWY_FLATTEN void sweep(std::int64_t begin, std::int64_t end, const Body& body) {
  std::int64_t first = begin;
#pragma GCC unroll 4
  for (; first + kLanes<T> <= end; first += kLanes<T>) body(Columns<T>{first, kLanes<T>});
  if (first < end) body(Columns<T>{first, end - first});
}

/// The sum of the vectors that `term` gives. Short runs are summed in T, so that wide rows lose no precision.
template <class T, class Term>
HWY_INLINE T sum_over(std::int64_t width, const Term& term) {
  constexpr std::int64_t kRun = 128 * kLanes<T>;
  double total = 0;
  for (std::int64_t begin = 0; begin < width; begin += kRun) {
    Vec<T> sum = splat<T>(0), other = sum;  // two chains hide the latency of adding
    sweep<T>(begin, std::min(begin + kRun, width),
             [&](Columns<T> at) { other = std::exchange(sum, other) + term(at); });
    total += sum_lanes(sum + other);
  }
  return static_cast<T>(total);
}

template <class T>
struct Exponentials {
  T maximum, sum;
};

/// Sums exp(x - maximum), and writes those terms to `out` if it is given. A NaN reaches the sum.
template <class T>
Exponentials<T> exponentials(T* out, const T* x, std::int64_t width) {
  Vec<T> highest = splat(kMinusInfinity<T>), other = highest;
  sweep<T>(0, width, [&](Columns<T> at) { other = hn::Max(std::exchange(highest, other), at(x, kMinusInfinity<T>)); });
  const T maximum = max_lanes(hn::Max(highest, other));
  return {maximum, sum_over<T>(width, [=](Columns<T> at) {
            const Vec<T> term = exp(at(x, kMinusInfinity<T>) - splat(maximum));
            at.prefetch(width, x, out);
            if (out != nullptr) at.put(out, term);
            return term;
          })};
}

template <class T>
void softmax_row(T* y, const T* x, std::int64_t width, bool log) {
  const Exponentials<T> row = exponentials(log ? nullptr : y, x, width);
  const Vec<T> maximum = splat(row.maximum), divisor = splat(log ? std::log(row.sum) : 1 / row.sum);
  if (log) sweep<T>(0, width, [=](Columns<T> at) { at.put(y, at(x) - maximum - divisor); });
  else sweep<T>(0, width, [=](Columns<T> at) { at.put(y, at(y) * divisor); });
}

template <class T>
void softmax_backward_row(T* dx, const T* dy, const T* y, std::int64_t width, bool log) {
  const Vec<T> total = splat(sum_over<T>(width, [=](Columns<T> at) {
    at.prefetch(width, dx, y);
    return log ? at(dy) : at(dy) * at(y);
  }));
  if (log) sweep<T>(0, width, [=](Columns<T> at) { at.put(dx, hn::NegMulAdd(exp(at(y)), total, at(dy))); });
  else
    sweep<T>(0, width, [=](Columns<T> at) {
      at.prefetch(width, dy);
      at.put(dx, at(y) * (at(dy) - total));
    });
}

/// What multiplies the normalised row.
template <class T>
struct Gain {
  const T* weight;
  T offset;
  HWY_INLINE Vec<T> operator()(Columns<T> at) const { return weight ? at(weight) + splat(offset) : splat<T>(1); }
};

template <class T>
struct Statistics {
  T mean, rstd;
};

template <class T>
Statistics<T> norm_row(T* y, const T* x, std::int64_t width, Gain<T> gain, const T* bias, const NormArgs& args) {
  const auto count = static_cast<T>(width);
  // Summing differences from the first element makes the mean of a constant row exact.
  const T first = x[0];
  const T mean = args.centered
                     ? first + sum_over<T>(width, [=](Columns<T> at) { return at(x, first) - splat(first); }) / count
                     : 0;
  const T squares = sum_over<T>(width, [=](Columns<T> at) {
    at.prefetch(width, y);
    const Vec<T> deviation = at(x, mean) - splat(mean);
    return deviation * deviation;
  });
  const T rstd = 1 / std::sqrt(squares / count + static_cast<T>(args.eps));
  sweep<T>(0, width, [=](Columns<T> at) {
    at.prefetch(width, x);
    at.put(y, hn::MulAdd((at(x) - splat(mean)) * splat(rstd), gain(at), bias ? at(bias) : splat<T>(0)));
  });
  return {mean, rstd};
}

template <class T>
void norm(const View& y, const NormArgs& args, const View& residual, const View& sum) {
  const std::int64_t width = y.shape[1];
  if (width <= NarrowRows<T>::kWidest && !residual) return narrow_norm<T>(y, args);
  const StagedRows<T> out(y), in(args.x), residuals(residual), sums(sum), weight(args.weight), biases(args.bias);
  const Gain<T> gain{weight.read(), static_cast<T>(args.weight_offset)};
  const T* bias = biases.read();
  for_each_row(y, [&](std::int64_t row, int part) {
    const T* x = in.read(row, part);
    if (residual) {
      const T* other = residuals.read(row, part);
      T* total = sums.place(row, part);
      sweep<T>(0, width, [=](Columns<T> at) { at.put(total, at(x) + at(other)); });
      sums.commit(row, part);
      x = sums.read(row, part);
    }
    const Statistics<T> statistics = norm_row(out.place(row, part), x, width, gain, bias, args);
    out.commit(row, part);
    if (args.mean) args.mean.as<T>()[row] = statistics.mean;
    if (args.rstd) args.rstd.as<T>()[row] = statistics.rstd;
  });
}

template <class T>
void norm_backward(const NormArgs& args, const NormGradients& gradients) {
  const std::int64_t rows = args.x.shape[0], width = args.x.shape[1];
  const StagedRows<T> in(args.x), upstream(gradients.dy), out(gradients.dx), addends(gradients.addend),
      weight(args.weight);
  const ColumnSums<T> dweights(gradients.dweight, rows), dbiases(gradients.dbias, rows);
  const Gain<T> gain{weight.read(), static_cast<T>(args.weight_offset)};
  for_each_row(args.x, [&, gain, width](std::int64_t row, int part) {
    const T *x = in.read(row, part), *dy = upstream.read(row, part), *addend = addends.read(row, part);
    T *dx = out.place(row, part), *dweight = dweights.for_row(row, part), *dbias = dbiases.for_row(row, part);
    const T mean = args.centered ? args.mean.as<T>()[row] : 0, rstd = args.rstd.as<T>()[row];
    const auto normed = [=](Columns<T> at) { return (at(x, mean) - splat(mean)) * splat(rstd); };

    const T along = sum_over<T>(width,
                                [=](Columns<T> at) {
                                  at.prefetch(width, dx);
                                  return at(dy) * gain(at) * normed(at);
                                }) /
                    static_cast<T>(width);
    const T level = args.centered
                        ? sum_over<T>(width, [=](Columns<T> at) { return at(dy) * gain(at); }) / static_cast<T>(width)
                        : 0;
    sweep<T>(0, width, [=](Columns<T> at) {
      at.prefetch(width, x, dy);
      const Vec<T> unit = normed(at), g = at(dy);
      if (dweight) at.add(dweight, g * unit);
      if (dbias) at.add(dbias, g);
      if (!dx) return;
      const Vec<T> projected = hn::NegMulAdd(unit, splat(along), g * gain(at) - splat(level));
      at.put(dx, hn::MulAdd(projected, splat(rstd), addend ? at(addend) : splat<T>(0)));
    });
    out.commit(row, part);
  });
  dweights.finish();
  dbiases.finish();
}

/// Returns the loss, and writes its gradient times `scale` to dx, which may be x or null.
template <class T>
T cross_entropy_row(T* dx, const T* x, std::int64_t width, std::int64_t target, T smoothing, T scale) {
  const T chosen = x[target], count = static_cast<T>(width);
  const T mean = smoothing > 0 ? sum_over<T>(width, [=](Columns<T> at) { return at(x); }) / count : 0;
  const Exponentials<T> row = exponentials(dx, x, width);
  if (dx != nullptr) {
    const T at_target = (dx[target] / row.sum - 1 + (smoothing - smoothing / count)) * scale;
    const Vec<T> slope = splat(scale / row.sum), floor = splat(-smoothing / count * scale);
    sweep<T>(0, width, [=](Columns<T> at) { at.put(dx, hn::MulAdd(at(dx), slope, floor)); });
    dx[target] = at_target;
  }
  return std::log(row.sum) + (1 - smoothing) * (row.maximum - chosen) + smoothing * (row.maximum - mean);
}

template <class T>
void cross_entropy(const CrossEntropyArgs& args) {
  if (args.presumed_unit && *args.upstream.as<T>() == 1) return;
  const std::int64_t width = args.logits.shape[1];
  const auto* targets = args.target.as<const std::int64_t>();
  for (std::int64_t row = 0; row < args.logits.shape[0]; ++row) {
    if (targets[row] != args.ignore_index && (targets[row] < 0 || targets[row] >= width))
      fail<IndexError>("target {} is outside [0, {})", targets[row], width);
  }
  const T factor = args.factor ? *args.factor.as<T>() : 1;
  if (width <= NarrowRows<T>::kWidest) return narrow_cross_entropy(args, factor);
  const StagedRows<T> in(args.logits), out(args.dlogits);
  for_each_row(args.logits, [&](std::int64_t row, int part) {
    T* dx = out.place(row, part);
    const T scale = args.upstream ? factor * args.upstream.as<T>()[row * args.upstream.strides[0]] : factor;
    T loss = 0;
    if (targets[row] != args.ignore_index)
      loss = cross_entropy_row(dx, in.read(row, part), width, targets[row], static_cast<T>(args.smoothing), scale);
    else if (dx != nullptr) std::fill_n(dx, width, T{0});
    out.commit(row, part);
    if (args.losses) args.losses.as<T>()[row] = loss * factor;
  });
}

template <class T>
void swiglu(const View& y, const View& gate, const View& up) {
  const StagedRows<T> out(y), gates(gate), ups(up);
  for_each_row(y, [&](std::int64_t row, int part) {
    const T *a = gates.read(row, part), *b = ups.read(row, part);
    T* result = out.place(row, part);
    sweep<T>(0, y.shape[1], [=](Columns<T> at) { at.put(result, unary<UnaryOp::silu>(at(a)) * at(b)); });
    out.commit(row, part);
  });
}

template <class T>
void swiglu_backward(const View& dgate, const View& dup, const View& dy, const View& gate, const View& up) {
  const StagedRows<T> dgates(dgate), dups(dup), upstream(dy), gates(gate), ups(up);
  for_each_row(dy, [&](std::int64_t row, int part) {
    const T *g = upstream.read(row, part), *a = gates.read(row, part), *b = ups.read(row, part);
    T *da = dgates.place(row, part), *db = dups.place(row, part);
    sweep<T>(0, dy.shape[1], [=](Columns<T> at) {
      const Vec<T> x = at(a), by_up = at(g) * unary<UnaryOp::silu>(x);
      at.put(da, unary_backward<UnaryOp::silu>(at(g) * at(b), x));
      at.put(db, by_up);
    });
    dgates.commit(row, part);
    dups.commit(row, part);
  });
}

/// Forward, or given dy, backward.
template <class T>
void bias_gelu(const View& result, const GradientSink& dbias, const View& dy, const View& x, const View& bias,
               bool tanh) {
  const StagedRows<T> out(result), upstream(dy), in(x), biases(bias);
  const ColumnSums<T> sums(dbias, x.shape[0]);
  const T* shift = biases.read();
  for_each_row(x, [&](std::int64_t row, int part) {
    const T *g = upstream.read(row, part), *values = in.read(row, part);
    T *y = out.place(row, part), *sum = sums.for_row(row, part);
    sweep<T>(0, x.shape[1], [=](Columns<T> at) {
      Vec<T> v = at(values) + at(shift);
      if (g) v = tanh ? unary_backward<UnaryOp::gelu_tanh>(at(g), v) : unary_backward<UnaryOp::gelu>(at(g), v);
      else v = tanh ? unary<UnaryOp::gelu_tanh>(v) : unary<UnaryOp::gelu>(v);
      at.put(y, v);
      if (sum) at.add(sum, v);
    });
    out.commit(row, part);
  });
  sums.finish();
}

/// Whether rows leave so many lanes empty that two elementwise passes, which run on across the rows' ends, are faster.
bool wastes_lanes(const View& y) {
  return y.dtype == f32 && y.shape[0] >= 64 && 4 * y.shape[1] < 3 * ceil_div(y.shape[1], kLanes<float>) * kLanes<float>;
}

/// Calls action(T{}) with the type in which x is computed.
template <class Action>
void run(const View& x, const Action& action) {
  context().kernel = "rows-cpu";
  if (x.dtype == f64) action(double{});
  else action(float{});
}

class Kernels final : public ScalarRowKernels {
  void softmax(const View& y, const View& x, bool log) override {
    run(x, [&]<class T>(T) {
      if (x.shape[1] <= NarrowRows<T>::kWidest) return narrow_softmax<T>(y, x, log);
      const StagedRows<T> out(y), in(x);
      for_each_row(x, [&](std::int64_t row, int part) {
        softmax_row(out.place(row, part), in.read(row, part), x.shape[1], log);
        out.commit(row, part);
      });
    });
  }
  void softmax_backward(const View& dx, const View& dy, const View& y, bool log) override {
    run(y, [&]<class T>(T) {
      const StagedRows<T> out(dx), upstream(dy), in(y);
      for_each_row(y, [&](std::int64_t row, int part) {
        softmax_backward_row(out.place(row, part), upstream.read(row, part), in.read(row, part), y.shape[1], log);
        out.commit(row, part);
      });
    });
  }
  void norm(const View& y, const NormArgs& args, const View& residual, const View& sum) override {
    run(y, [&]<class T>(T) { HWY_NAMESPACE::norm<T>(y, args, residual, sum); });
  }
  void norm_backward(const NormArgs& args, const NormGradients& gradients) override {
    run(args.x, [&]<class T>(T) { HWY_NAMESPACE::norm_backward<T>(args, gradients); });
  }
  void cross_entropy(const CrossEntropyArgs& args) override {
    run(args.logits, [&]<class T>(T) { HWY_NAMESPACE::cross_entropy<T>(args); });
  }
  bool has_swiglu() const override { return true; }
  void swiglu(const View& y, const View& gate, const View& up) override {
    run(y, [&]<class T>(T) {
      if (!wastes_lanes(y)) return HWY_NAMESPACE::swiglu<T>(y, gate, up);
      primitives().unary(UnaryOp::silu, y, gate);
      primitives().binary(BinaryOp::mul, y, {y}, {up});
    });
  }
  void swiglu_backward(const View& dgate, const View& dup, const View& dy, const View& gate, const View& up) override {
    run(dy, [&]<class T>(T) { HWY_NAMESPACE::swiglu_backward<T>(dgate, dup, dy, gate, up); });
  }
  void bias_gelu(const View& y, const View& x, const View& bias, bool tanh) override {
    if (!wastes_lanes(y) || bias.dtype != f32) return bias_gelu_backward(y, {}, {}, x, bias, tanh);
    run(y, [&](auto /*zero*/) {
      primitives().binary(BinaryOp::add, y, {x}, {{bias.data, f32, y.shape, {0, 1}}});
      primitives().unary(tanh ? UnaryOp::gelu_tanh : UnaryOp::gelu, y, y);
    });
  }
  void bias_gelu_backward(const View& dx, const GradientSink& dbias, const View& dy, const View& x, const View& bias,
                          bool tanh) override {
    run(x, [&]<class T>(T) { HWY_NAMESPACE::bias_gelu<T>(dx, dbias, dy, x, bias, tanh); });
  }
};

RowKernels* best_row_kernels() {
  static Kernels kernels;
  return &kernels;
}

}  // namespace
}  // namespace retape::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace retape::detail::cpu {

HWY_EXPORT(best_row_kernels);
RowKernels& row_kernels() { return *HWY_DYNAMIC_DISPATCH(best_row_kernels)(); }

}  // namespace retape::detail::cpu
#endif
