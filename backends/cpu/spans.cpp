#include <retape/backends/cpu/spans.hpp>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "retape/backends/cpu/spans.cpp"
#include <hwy/foreach_target.h>

#include <retape/backends/cpu/simd-inl.hpp>

HWY_BEFORE_NAMESPACE();
namespace retape::detail::cpu::HWY_NAMESPACE {
namespace {

template <Vec<float> (*kFormula)(Vec<float>, Vec<float>)>
void vector_span(void* out, const void* a, const void* b, std::int64_t count) {
  const auto *x = static_cast<const float*>(a), *y = static_cast<const float*>(b);
  for (std::int64_t i = 0; i < count; i += kLanes<float>)
    store(static_cast<float*>(out) + i, kFormula(load(x + i, count - i), load(y + i, count - i)), count - i);
}

template <UnaryOp kOp>
HWY_INLINE Vec<float> unary_of_first(Vec<float> x, Vec<float> /*unused*/) {
  return unary<kOp>(x);
}

template <class To, class From>
void convert_span(To* out, const From* in, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += kLanes<float>) store(out + i, load(in + i, count - i), count - i);
}

SpanKernel vector_unary(UnaryOp op, bool backward) {
  SpanKernel kernel = nullptr;
  with_op(op, [&](auto k) {
    kernel = backward ? vector_span<unary_backward<k(), Vec<float>>> : vector_span<unary_of_first<k()>>;
  });
  return kernel;
}

/// A cube, as in a GELU written by hand, needs no logarithm. Lanes decide alone, so a result does not depend on where
/// its vector begins.
HWY_INLINE Vec<float> power(Vec<float> x, Vec<float> exponent) {
  const auto cubes = exponent == splat(3.0F);
  const Vec<float> cube = x * x * x;
  return hn::AllTrue(Tag<float>(), cubes) ? cube : hn::IfThenElse(cubes, cube, pow(x, exponent));
}

SpanKernel vector_binary(BinaryOp op) {
  SpanKernel kernel = nullptr;
  with_op(op, [&](auto k) {
    if constexpr (is_simple(k())) kernel = vector_span<binary<k(), Vec<float>>>;
  });
  if (op == BinaryOp::pow) kernel = vector_span<power>;
  if (op == BinaryOp::atan2) kernel = vector_span<atan2>;
  if (op == BinaryOp::remainder) kernel = vector_span<floored_division<BinaryOp::remainder>>;
  if (op == BinaryOp::floor_divide) kernel = vector_span<floored_division<BinaryOp::floor_divide>>;
  return kernel;
}

/// A row's last vector overlaps the one before it, since masked stores are slow. It is computed first, as out may be an
/// input.
template <BinaryOp kOp, bool kRepeatsA, bool kRepeatsB>
void combine_rows(TileView out, TileView a, TileView b, std::int64_t columns, std::int64_t rows) {
  static_assert(kLanes<float> <= kWidestVector);
  const std::int64_t last = columns - kLanes<float>;
  for (std::int64_t row = 0; row < rows; ++row) {
    const float *x = static_cast<float*>(a.data) + row * a.row_stride,
                *y = static_cast<float*>(b.data) + row * b.row_stride;
    float* to = static_cast<float*>(out.data) + row * out.row_stride;
    const Vec<float> first_x = splat(*x), first_y = splat(*y);
    const auto at = [&](std::int64_t i) HWY_ATTR {
      return binary<kOp>(kRepeatsA ? first_x : load(x + i), kRepeatsB ? first_y : load(y + i));
    };
    const Vec<float> end = at(last);
#pragma GCC unroll 2
    for (std::int64_t i = 0; i < last; i += kLanes<float>) store(to + i, at(i));
    store(to + last, end);
  }
}

template <BinaryOp kOp>
void combine_tile(const TileView& out, const TileView& a, const TileView& b, std::int64_t columns, std::int64_t rows) {
  if (a.column_stride == 0) combine_rows<kOp, true, false>(out, a, b, columns, rows);
  else if (b.column_stride == 0) combine_rows<kOp, false, true>(out, a, b, columns, rows);
  else combine_rows<kOp, false, false>(out, a, b, columns, rows);
}

TileKernel vector_binary_tile(BinaryOp op) {
  TileKernel kernel = nullptr;
  with_op(op, [&](auto k) {
    if constexpr (is_simple(k())) kernel = combine_tile<k()>;
  });
  return kernel;
}

void sum_lines(float* totals, const float* in, std::int64_t lines, std::int64_t n) {
  for (std::int64_t line = 0; line < lines; ++line, in += n) {
    const std::int64_t whole = n / (2 * kLanes<float>)*(2 * kLanes<float>), rest = n - whole;
    Vec<float> even = load(in + whole, rest),
               odd = load(in + whole + kLanes<float>, std::max<std::int64_t>(rest - kLanes<float>, 0));
    for (std::int64_t i = 0; i < whole; i += 2 * kLanes<float>) {
      even += load(in + i);
      odd += load(in + i + kLanes<float>);
    }
    totals[line] = sum_lanes(even + odd);
  }
}

void compare_span(CompareOp op, bool* out, const void* a, const void* b, DType dtype, std::int64_t count) {
  with_compute_type(dtype, [&]<class T>(T) HWY_ATTR {
    const auto *x = static_cast<const T*>(a), *y = static_cast<const T*>(b);
    with_op(op, [=](auto k) HWY_ATTR {
#pragma omp simd
      for (std::int64_t i = 0; i < count; ++i) out[i] = detail::compare(k(), x[i], y[i]);
    });
  });
}

template <class Bits>
void choose_bits(void* out, const std::uint8_t* chosen, const void* a, const void* b, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const Bits first = static_cast<const Bits*>(a)[i], second = static_cast<const Bits*>(b)[i];
    static_cast<Bits*>(out)[i] = chosen[i] != 0 ? first : second;
  }
}

void choose_span(void* out, const std::uint8_t* chosen, const void* a, const void* b, DType dtype, std::int64_t count) {
  (dtype == f32   ? choose_bits<float>
   : dtype == f64 ? choose_bits<double>
                  : choose_bits<std::int64_t>)(out, chosen, a, b, count);
}

void widen(float* out, const void* in, DType dtype, std::int64_t count) {
  if (dtype == f16) convert_span(out, static_cast<const Half*>(in), count);
  else convert_span(out, static_cast<const BFloat16*>(in), count);
}

void narrow(void* out, const float* in, DType dtype, std::int64_t count) {
  if (dtype == f16) convert_span(static_cast<Half*>(out), in, count);
  else convert_span(static_cast<BFloat16*>(out), in, count);
}

}  // namespace
}  // namespace retape::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace retape::detail::cpu {
namespace {

HWY_EXPORT(vector_unary);
HWY_EXPORT(vector_binary);
HWY_EXPORT(vector_binary_tile);
HWY_EXPORT(sum_lines);
HWY_EXPORT(compare_span);
HWY_EXPORT(choose_span);
HWY_EXPORT(widen);
HWY_EXPORT(narrow);

template <class T, T (*kFormula)(T, T)>
void scalar_span(void* out, const void* a, const void* b, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i)
    static_cast<T*>(out)[i] = kFormula(static_cast<const T*>(a)[i], static_cast<const T*>(b)[i]);
}

template <UnaryOp kOp>
double unary_of_first(double x, double /*unused*/) {
  return unary<kOp>(x);
}

template <class T>
void copy_run(T* out, std::int64_t out_stride, const T* in, std::int64_t in_stride, std::int64_t count) {
  if (out_stride == 1 && in_stride == 1) {
    move_bytes(out, in, count * sizeof(T));
  } else if (out_stride == 1 && in_stride == 0) {
    fill_dense(out, *in, count);
  } else {
    for (std::int64_t i = 0; i < count; ++i) out[i * out_stride] = in[i * in_stride];
  }
}

/// Every CPU has a vector instruction for floats that fit an i32. False if one did not, and `out` is then wrong.
template <class Integer>
bool truncate_small(Integer* out, const float* in, std::int64_t count) {
  int misfits = 0;
#pragma omp simd reduction(| : misfits)
  for (std::int64_t i = 0; i < count; ++i) {
    const int misfit = -int{(std::bit_cast<std::int32_t>(in[i]) & INT32_MAX) >= std::bit_cast<std::int32_t>(0x1p31F)};
    misfits |= misfit;
    out[i] = static_cast<Integer>(
        static_cast<std::int32_t>(std::bit_cast<float>(std::bit_cast<std::int32_t>(in[i]) & ~misfit)));
  }
  return misfits == 0;
}

template <class T>
using Arithmetic = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

}  // namespace

SpanKernel unary_kernel(UnaryOp op, DType dtype) {
  if (dtype == f32) return HWY_DYNAMIC_DISPATCH(vector_unary)(op, false);
  SpanKernel kernel = nullptr;
  with_op(op, [&](auto k) { kernel = scalar_span<double, unary_of_first<k()>>; });
  return kernel;
}

SpanKernel unary_backward_kernel(UnaryOp op, DType dtype) {
  if (dtype == f32) return HWY_DYNAMIC_DISPATCH(vector_unary)(op, true);
  SpanKernel kernel = nullptr;
  with_op(op, [&](auto k) { kernel = scalar_span<double, unary_backward<k(), double>>; });
  return kernel;
}

SpanKernel binary_kernel(BinaryOp op, DType dtype) {
  SpanKernel kernel = dtype == f32 ? HWY_DYNAMIC_DISPATCH(vector_binary)(op) : nullptr;
  if (kernel != nullptr) return kernel;
  with_op(op, [&](auto k) {
    with_compute_type(dtype, [&]<class T>(T) {
      constexpr BinaryOp kOp = decltype(k)::value;
      if constexpr (std::is_floating_point_v<T> || takes_integers(kOp)) kernel = scalar_span<T, binary<kOp, T>>;
    });
  });
  return kernel;
}

TileKernel binary_tile_kernel(BinaryOp op) { return HWY_DYNAMIC_DISPATCH(vector_binary_tile)(op); }

void sum_rows(float* totals, const float* in, std::int64_t rows, std::int64_t n) {
  HWY_DYNAMIC_DISPATCH(sum_lines)(totals, in, rows, n);
}

void compare_run(CompareOp op, bool* out, const void* a, const void* b, DType dtype, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(compare_span)(op, out, a, b, dtype, count);
}

void choose_run(void* out, const void* condition, const void* a, const void* b, DType dtype, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(choose_span)(out, static_cast<const std::uint8_t*>(condition), a, b, dtype, count);
}

void convert_run(void* out, DType out_dtype, std::int64_t out_stride, const void* in, DType in_dtype,
                 std::int64_t in_stride, std::int64_t count) {
  const bool dense = out_stride == 1 && in_stride == 1;
  if (out_dtype == in_dtype) {
    with_type(out_dtype, [&]<class T>(T) {
      copy_run(static_cast<T*>(out), out_stride, static_cast<const T*>(in), in_stride, count);
    });
  } else if (dense && out_dtype == f32 && size_of(in_dtype) == 2) {
    HWY_DYNAMIC_DISPATCH(widen)(static_cast<float*>(out), in, in_dtype, count);
  } else if (dense && in_dtype == f32 && size_of(out_dtype) == 2) {
    HWY_DYNAMIC_DISPATCH(narrow)(out, static_cast<const float*>(in), out_dtype, count);
  } else {
    const std::int64_t different = in_stride == 0 ? std::min<std::int64_t>(count, 1) : count;
    with_type(out_dtype, [&]<class To>(To) {
      with_type(in_dtype, [&]<class From>(From) {
        auto* to = static_cast<To*>(out);
        const auto* from = static_cast<const From*>(in);
        const auto converted = [](From x) { return To(convert<Arithmetic<To>>(static_cast<Arithmetic<From>>(x))); };
        if (!dense) {
          for (std::int64_t i = 0; i < different; ++i) to[i * out_stride] = converted(from[i * in_stride]);
          return;
        }
        const std::int64_t size = count;
        if constexpr (std::is_same_v<From, float> && std::is_integral_v<To> && !std::is_same_v<To, bool>)
          if (truncate_small(to, from, size)) return;
#pragma omp simd
        for (std::int64_t i = 0; i < size; ++i) to[i] = converted(from[i]);
      });
    });
    if (different < count) convert_run(out, out_dtype, out_stride, out, out_dtype, 0, count);
  }
}

const void* Block::read(DType dtype, const void* in, DType in_dtype, std::int64_t stride, std::int64_t count) {
  if (dtype == in_dtype && stride == 1) return in;
  convert_run(data(), dtype, 1, in, in_dtype, stride, count);
  return data();
}

}  // namespace retape::detail::cpu
#endif
