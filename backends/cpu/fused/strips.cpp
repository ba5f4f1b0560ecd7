#include <retape/backends/cpu/fused/strips.hpp>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "retape/backends/cpu/fused/strips.cpp"
#include <hwy/foreach_target.h>

#include <retape/backends/cpu/simd-inl.hpp>

HWY_BEFORE_NAMESPACE();
namespace retape::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kStep = kLanes<float>;
static_assert(8 * kStep * sizeof(float) <= kStripBytes);

constexpr float identity_of(BinaryOp op) {
  if (op == BinaryOp::add) return 0;
  return op == BinaryOp::max ? -kInfinity : kInfinity;
}

/// Every loop is unrolled, or the vectors would live in memory. Only a strip of one vector may be partly filled.
template <int kVectors>
class Strip {
 public:
  HWY_INLINE explicit Strip(std::int64_t columns_left) : lanes_(kVectors > 1 ? kStep : std::min(columns_left, kStep)) {}

  template <class T>
  HWY_INLINE void read(const void* from) {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = load(static_cast<const T*>(from) + k * kStep, lanes());
  }

  HWY_INLINE void fill(const void* scalar) {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = splat(*static_cast<const float*>(scalar));
  }

  template <class T>
  HWY_INLINE void write(void* to) const {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) store(static_cast<T*>(to) + k * kStep, vectors_[k], lanes());
  }

  template <class T>
  HWY_INLINE void round_to() {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = rounded<T>(vectors_[k]);
  }

  template <BinaryOp kOp, bool kIsScalar = false>
  HWY_INLINE void combine(const void* operand) {
    const auto* other = static_cast<const float*>(operand);
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k)
      vectors_[k] = binary<kOp>(vectors_[k], kIsScalar ? splat(*other) : load(other + k * kStep, lanes()));
  }

  HWY_INLINE void read_flags(const void* from) {
    const hn::Rebind<std::uint8_t, Tag<float>> bytes;
    std::array<std::uint8_t, kStep> padded{};
    const auto* flags = static_cast<const std::uint8_t*>(from);
    if (lanes() < kStep) flags = std::copy_n(flags, lanes(), padded.data()) - lanes();
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k)
      vectors_[k] = hn::ConvertTo(Tag<float>(), hn::PromoteTo(Integers(), hn::LoadU(bytes, flags + k * kStep)));
  }

  HWY_INLINE void write_flags(void* to) const {
    const hn::Rebind<std::uint8_t, Tag<float>> bytes;
    std::array<std::uint8_t, kStep> padded;
    std::uint8_t* flags = lanes() < kStep ? padded.data() : static_cast<std::uint8_t*>(to);
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k)
      hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<29>(hn::BitCast(Integers(), vectors_[k]))), bytes,
                 flags + k * kStep);  // 1.0 is 0x3F800000
    if (lanes() < kStep) std::copy_n(flags, lanes(), static_cast<std::uint8_t*>(to));
  }

  template <bool kIsScalar>
  HWY_INLINE void compare(CompareOp op, const void* operand) {
    switch (op) {
      case CompareOp::eq: return compare<CompareOp::eq, kIsScalar>(operand);
      case CompareOp::ne: return compare<CompareOp::ne, kIsScalar>(operand);
      case CompareOp::lt: return compare<CompareOp::lt, kIsScalar>(operand);
      case CompareOp::le: return compare<CompareOp::le, kIsScalar>(operand);
      case CompareOp::gt: return compare<CompareOp::gt, kIsScalar>(operand);
      case CompareOp::ge: return compare<CompareOp::ge, kIsScalar>(operand);
    }
  }

  HWY_INLINE void choose(const void* first, bool first_is_scalar, const void* second, bool second_is_scalar) {
    const auto *a = static_cast<const float*>(first), *b = static_cast<const float*>(second);
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k)
      vectors_[k] =
          hn::IfThenElse(vectors_[k] == splat(0.0F), second_is_scalar ? splat(*b) : load(b + k * kStep, lanes()),
                         first_is_scalar ? splat(*a) : load(a + k * kStep, lanes()));
  }

  template <UnaryOp kOp>
  HWY_INLINE void apply() {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = unary<kOp>(vectors_[k]);
  }

  template <UnaryOp kOp>
  HWY_INLINE void apply_backward(const void* saved) {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k)
      vectors_[k] = unary_backward<kOp>(vectors_[k], load(static_cast<const float*>(saved) + k * kStep, lanes()));
  }

  HWY_INLINE void call(SpanKernel kernel, const void* second) {
    std::array<float, kVectors * kStep> values;
    write<float>(values.data());
    kernel(values.data(), values.data(), second != nullptr ? second : values.data(), kVectors * lanes());
    read<float>(values.data());
  }

  HWY_INLINE void add_to(void* operand) const {
    auto* sums = static_cast<float*>(operand);
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) store(sums + k * kStep, load(sums + k * kStep, lanes()) + vectors_[k], lanes());
  }

  template <BinaryOp kOp>
  HWY_INLINE void fold(void* operand) const {
    auto* partials = static_cast<float*>(operand);
    Vec<float> terms = combined<kOp, 0, kVectors>();
    if constexpr (kOp != BinaryOp::add) {  // the processor's own maximum and minimum may drop a NaN
      auto has_nan = hn::IsNaN(vectors_[0]);
#pragma GCC unroll 8
      for (int k = 1; k < kVectors; ++k) has_nan = hn::Or(has_nan, hn::IsNaN(vectors_[k]));
      terms = hn::IfThenElse(has_nan, splat(kNan), terms);
    }
    if (lanes() < kStep)
      terms =
          hn::IfThenElse(hn::FirstN(Tag<float>(), static_cast<std::size_t>(lanes_)), terms, splat(identity_of(kOp)));
    store(partials, binary<kOp>(load(partials), terms));
  }

 private:
  HWY_INLINE std::int64_t lanes() const { return kVectors > 1 ? kStep : lanes_; }

  template <CompareOp kOp, bool kIsScalar>
  HWY_INLINE void compare(const void* operand) {
    const auto* other = static_cast<const float*>(operand);
    const Vec<float> one = splat(1.0F);
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) {
      const Vec<float> a = vectors_[k], b = kIsScalar ? splat(*other) : load(other + k * kStep, lanes());
      if constexpr (kOp == CompareOp::eq) vectors_[k] = hn::IfThenElseZero(a == b, one);
      else if constexpr (kOp == CompareOp::ne) vectors_[k] = hn::IfThenZeroElse(a == b, one);
      else if constexpr (kOp == CompareOp::lt) vectors_[k] = hn::IfThenElseZero(a < b, one);
      else if constexpr (kOp == CompareOp::le) vectors_[k] = hn::IfThenElseZero(a <= b, one);
      else if constexpr (kOp == CompareOp::gt) vectors_[k] = hn::IfThenElseZero(a > b, one);
      else vectors_[k] = hn::IfThenElseZero(a >= b, one);
    }
  }

  template <class T>
  static HWY_INLINE Vec<float> rounded(Vec<float> x) {
    if constexpr (std::is_same_v<T, BFloat16>) {  // as store() rounds, without leaving the lanes
      const auto word = hn::BitCast(Words(), hn::IfThenElse(hn::IsNaN(x), splat(kNan), x));
      const auto odd = hn::And(hn::ShiftRight<16>(word), hn::Set(Words(), 1));
      return hn::BitCast(Tag<float>(), hn::And(word + hn::Set(Words(), 0x7FFF) + odd, hn::Set(Words(), 0xFFFF0000)));
    } else {
      std::array<T, kStep> narrow;
      store(narrow.data(), x);
      return load(narrow.data());
    }
  }

  template <BinaryOp kOp, int kFirst, int kCount>
  HWY_INLINE Vec<float> combined() const {
    if constexpr (kCount == 1) {
      return vectors_[kFirst];
    } else {
      const Vec<float> a = combined<kOp, kFirst, kCount / 2>(), b = combined<kOp, kFirst + kCount / 2, kCount / 2>();
      if constexpr (kOp == BinaryOp::add) return a + b;
      else return kOp == BinaryOp::max ? hn::Max(a, b) : hn::Min(a, b);
    }
  }

  std::array<Vec<float>, kVectors> vectors_{};
  std::int64_t lanes_;
};

/// Runs strips of this many vectors while they fit into the row, and gives the column after them.
template <int kVectors>
HWY_INLINE std::int64_t run_row(std::span<const StripOp> ops, std::int64_t row, std::int64_t column, std::int64_t end) {
  for (; end - column >= (kVectors > 1 ? kVectors * kStep : 1); column += kVectors * kStep) {
    Strip<kVectors> strip(end - column);
    for (const StripOp* next = ops.data(); next != ops.data() + ops.size();) {
      const StripOp& op = *next++;
      void* operand = op.operand + row * op.row_bytes + column * op.column_bytes;
      switch (op.code) {
        using enum StripOp::Code;
        case load: strip.template read<float>(operand); break;
        case load_scalar: strip.fill(operand); break;
        case load_f16: strip.template read<Half>(operand); break;
        case load_bf16: strip.template read<BFloat16>(operand); break;
        case load_bool: strip.read_flags(operand); break;
        case store_bool: strip.write_flags(operand); break;
        case store: strip.template write<float>(operand); break;
        case store_f16: strip.template write<Half>(operand); break;
        case store_bf16: strip.template write<BFloat16>(operand); break;
        case round_f16: strip.template round_to<Half>(); break;
        case round_bf16: strip.template round_to<BFloat16>(); break;
        case add: strip.template combine<BinaryOp::add>(operand); break;
        case add_scalar: strip.template combine<BinaryOp::add, true>(operand); break;
        case sub: strip.template combine<BinaryOp::sub>(operand); break;
        case sub_scalar: strip.template combine<BinaryOp::sub, true>(operand); break;
        case mul: strip.template combine<BinaryOp::mul>(operand); break;
        case mul_scalar: strip.template combine<BinaryOp::mul, true>(operand); break;
        case div: strip.template combine<BinaryOp::div>(operand); break;
        case div_scalar: strip.template combine<BinaryOp::div, true>(operand); break;
        case compare: strip.template compare<false>(op.comparison, operand); break;
        case compare_scalar: strip.template compare<true>(op.comparison, operand); break;
        case choose:
        case choose_scalar:
          strip.choose(operand, op.code == choose_scalar,
                       next->operand + row * next->row_bytes + column * next->column_bytes, next->code == load_scalar);
          ++next;
          break;
        case exp: strip.template apply<UnaryOp::exp>(); break;
        case silu: strip.template apply<UnaryOp::silu>(); break;
        case silu_backward: strip.template apply_backward<UnaryOp::silu>(operand); break;
        case call_unary: strip.call(op.kernel, nullptr); break;
        case call_binary: strip.call(op.kernel, operand); break;
        case add_to_operand: strip.add_to(operand); break;
        case fold_add: strip.template fold<BinaryOp::add>(operand); break;
        case fold_max: strip.template fold<BinaryOp::max>(operand); break;
        case fold_min: strip.template fold<BinaryOp::min>(operand); break;
        default: __builtin_unreachable();  // spares each op a range check
      }
    }
  }
  return column;
}

HWY_INLINE void finish(const Fold& fold, std::int64_t row) {
  const Vec<float> partials = load(fold.partials);
  float& total = fold.totals[row];
  const float earlier = fold.continues ? total : identity_of(fold.op);
  if (fold.op == BinaryOp::add) total = earlier + sum_lanes(partials);
  else if (!hn::AllFalse(Tag<float>(), hn::IsNaN(partials))) total = kNan;
  else if (fold.op == BinaryOp::max) total = detail::binary<BinaryOp::max>(earlier, max_lanes(partials));
  else total = detail::binary<BinaryOp::min>(earlier, -max_lanes(hn::Neg(partials)));
}

void run_tile(std::span<const StripOp> ops, std::span<const Fold> folds, TileSize size) {
  for (std::int64_t row = 0; row < size.rows; ++row) {
    for (const Fold& fold : folds) store(fold.partials, splat(identity_of(fold.op)));
    std::int64_t column = run_row<8>(ops, row, 0, size.columns);
    column = run_row<4>(ops, row, column, size.columns);
    column = run_row<2>(ops, row, column, size.columns);
    run_row<1>(ops, row, column, size.columns);
    for (const Fold& fold : folds) finish(fold, row);
  }
}

}  // namespace
}  // namespace retape::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace retape::detail::cpu {
namespace {
HWY_EXPORT(run_tile);
}  // namespace

void run_strips(std::span<const StripOp> ops, std::span<const Fold> folds, TileSize size) {
  HWY_DYNAMIC_DISPATCH(run_tile)(ops, folds, size);
}

}  // namespace retape::detail::cpu
#endif
