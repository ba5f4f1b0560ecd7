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

constexpr std::int64_t kVectorBytes = kStep * sizeof(float);

struct Operand {
  void* first;
  std::int64_t row_bytes;  // between the vectors of a strip that runs down the rows
};

/// Every loop is unrolled, or the vectors would live in memory. A strip runs along a row, or with kDown takes one
/// vector from each of several rows. Along a row, only a strip of one vector may be partly filled.
template <int kVectors, bool kDown>
class Strip {
 public:
  HWY_INLINE explicit Strip(std::int64_t columns_left) : lanes_(std::min(columns_left, kStep)) {}

  template <class T>
  HWY_INLINE void read(Operand from) {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = load(at<T>(from, k), lanes());
  }

  HWY_INLINE void fill(Operand scalar) {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = value_of(scalar, k, true);
  }

  template <class T>
  HWY_INLINE void write(Operand to) const {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) store(at<T>(to, k), vectors_[k], lanes());
  }

  template <class T>
  HWY_INLINE void round_to() {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = rounded<T>(vectors_[k]);
  }

  template <BinaryOp kOp, bool kIsScalar = false>
  HWY_INLINE void combine(Operand other) {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = binary<kOp>(vectors_[k], value_of(other, k, kIsScalar));
  }

  HWY_INLINE void read_flags(Operand from) {
    const hn::Rebind<std::uint8_t, Tag<float>> bytes;
    std::array<std::uint8_t, kStep> padded{};
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) {
      const auto* flags = at<std::uint8_t>(from, k);
      if (lanes() < kStep) flags = std::copy_n(flags, lanes(), padded.data()) - lanes();
      vectors_[k] = hn::ConvertTo(Tag<float>(), hn::PromoteTo(Integers(), hn::LoadU(bytes, flags)));
    }
  }

  HWY_INLINE void write_flags(Operand to) const {
    const hn::Rebind<std::uint8_t, Tag<float>> bytes;
    std::array<std::uint8_t, kStep> padded;
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) {
      hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<29>(hn::BitCast(Integers(), vectors_[k]))), bytes,
                 lanes() < kStep ? padded.data() : at<std::uint8_t>(to, k));  // 1.0 is 0x3F800000
      if (lanes() < kStep) std::copy_n(padded.data(), lanes(), at<std::uint8_t>(to, k));
    }
  }

  template <bool kIsScalar>
  HWY_INLINE void compare(CompareOp op, Operand operand) {
    switch (op) {
      case CompareOp::eq: return compare<CompareOp::eq, kIsScalar>(operand);
      case CompareOp::ne: return compare<CompareOp::ne, kIsScalar>(operand);
      case CompareOp::lt: return compare<CompareOp::lt, kIsScalar>(operand);
      case CompareOp::le: return compare<CompareOp::le, kIsScalar>(operand);
      case CompareOp::gt: return compare<CompareOp::gt, kIsScalar>(operand);
      case CompareOp::ge: return compare<CompareOp::ge, kIsScalar>(operand);
    }
  }

  HWY_INLINE void choose(Operand first, bool first_is_scalar, Operand second, bool second_is_scalar) {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k)
      vectors_[k] = hn::IfThenElse(vectors_[k] == splat(0.0F), value_of(second, k, second_is_scalar),
                                   value_of(first, k, first_is_scalar));
  }

  template <UnaryOp kOp>
  HWY_INLINE void apply() {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = unary<kOp>(vectors_[k]);
  }

  template <UnaryOp kOp>
  HWY_INLINE void apply_backward(Operand saved) {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = unary_backward<kOp>(vectors_[k], value_of(saved, k));
  }

  /// For a unary kernel, `second` is null.
  HWY_INLINE void call(SpanKernel kernel, Operand second) {
    std::array<float, kVectors * kStep> values, others;
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) {
      store(&values[k * kStep], vectors_[k]);
      if (kDown && second.first != nullptr) store(&others[k * kStep], value_of(second, k));
    }
    const void* other = second.first == nullptr ? values.data() : (kDown ? others.data() : second.first);
    kernel(values.data(), values.data(), other, kVectors > 1 ? kVectors * kStep : lanes());
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) vectors_[k] = load(&values[k * kStep]);
  }

  HWY_INLINE void add_to(Operand sums) const {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) store(at<float>(sums, k), value_of(sums, k) + vectors_[k], lanes());
  }

  /// Each row has one vector of partial results.
  template <BinaryOp kOp>
  HWY_INLINE void fold(Operand partials) const {
    const auto absorb = [&](int row, Vec<float> terms) HWY_ATTR {
      if (lanes() < kStep)
        terms =
            hn::IfThenElse(hn::FirstN(Tag<float>(), static_cast<std::size_t>(lanes_)), terms, splat(identity_of(kOp)));
      store(at<float>(partials, row), binary<kOp>(load(at<float>(partials, row)), terms));
    };
    if constexpr (kDown) {
#pragma GCC unroll 8
      for (int k = 0; k < kVectors; ++k) absorb(k, vectors_[k]);
    } else if constexpr (kOp == BinaryOp::add) {
      absorb(0, combined<kOp, 0, kVectors>());
    } else {  // the processor's own maximum and minimum may drop a NaN
      auto has_nan = hn::IsNaN(vectors_[0]);
#pragma GCC unroll 8
      for (int k = 1; k < kVectors; ++k) has_nan = hn::Or(has_nan, hn::IsNaN(vectors_[k]));
      absorb(0, hn::IfThenElse(has_nan, splat(kNan), combined<kOp, 0, kVectors>()));
    }
  }

 private:
  HWY_INLINE std::int64_t lanes() const { return kVectors > 1 && !kDown ? kStep : lanes_; }

  template <class T>
  static HWY_INLINE T* at(Operand operand, int k) {
    if constexpr (kDown)
      return static_cast<T*>(static_cast<void*>(static_cast<std::byte*>(operand.first) + k * operand.row_bytes));
    else return static_cast<T*>(operand.first) + k * kStep;
  }

  HWY_INLINE Vec<float> value_of(Operand operand, int k, bool is_scalar = false) const {
    return is_scalar ? splat(*at<float>(operand, kDown ? k : 0)) : load(at<float>(operand, k), lanes());
  }

  template <CompareOp kOp, bool kIsScalar>
  HWY_INLINE void compare(Operand other) {
    const Vec<float> one = splat(1.0F);
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) {
      const Vec<float> a = vectors_[k], b = value_of(other, k, kIsScalar);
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
template <int kVectors, bool kDown = false>
HWY_INLINE std::int64_t run_row(std::span<const StripOp> ops, std::int64_t row, std::int64_t column, std::int64_t end) {
  constexpr std::int64_t kColumns = kDown ? kStep : kVectors * kStep;
  const auto operand_of = [&](const StripOp& op) {
    return Operand{op.operand + row * op.row_bytes + column * op.column_bytes,
                   op.is_strip ? kVectorBytes : op.row_bytes};
  };
  for (; end - column >= (kColumns > kStep ? kColumns : 1); column += kColumns) {
    Strip<kVectors, kDown> strip(end - column);
    for (const StripOp* next = ops.data(); next != ops.data() + ops.size();) {
      const StripOp& op = *next++;
      const Operand operand = operand_of(op);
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
          strip.choose(operand, op.code == choose_scalar, operand_of(*next), next->code == load_scalar);
          ++next;
          break;
        case exp: strip.template apply<UnaryOp::exp>(); break;
        case silu: strip.template apply<UnaryOp::silu>(); break;
        case silu_backward: strip.template apply_backward<UnaryOp::silu>(operand); break;
        case sigmoid: strip.template apply<UnaryOp::sigmoid>(); break;
        case sigmoid_backward: strip.template apply_backward<UnaryOp::sigmoid>(operand); break;
        case tanh: strip.template apply<UnaryOp::tanh>(); break;
        case tanh_backward: strip.template apply_backward<UnaryOp::tanh>(operand); break;
        case call_unary: strip.call(op.kernel, {}); break;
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

HWY_INLINE void finish(const Fold& fold, std::int64_t row, Vec<float> partials) {
  float& total = fold.totals[row];
  const float earlier = fold.continues ? total : identity_of(fold.op);
  if (fold.op == BinaryOp::add) total = earlier + sum_lanes(partials);
  else if (!hn::AllFalse(Tag<float>(), hn::IsNaN(partials))) total = kNan;
  else if (fold.op == BinaryOp::max) total = detail::binary<BinaryOp::max>(earlier, max_lanes(partials));
  else total = detail::binary<BinaryOp::min>(earlier, -max_lanes(hn::Neg(partials)));
}

void run_tile(std::span<const StripOp> ops, std::span<const Fold> folds, TileSize size) {
  std::int64_t row = 0;
  // In a narrow row, choosing each op would take longer than running it. Strips down the rows are harder to prefetch,
  // so only reductions, which also finish each row, take them for four vectors or more.
  const bool is_narrow = size.columns < (folds.empty() ? 4 : 8) * kStep;
  for (; is_narrow && row + 8 <= size.rows; row += 8) {
    for (const Fold& fold : folds) std::fill_n(fold.partials, 8 * kStep, identity_of(fold.op));
    run_row<8, true>(ops, row, 0, size.columns);
    for (const Fold& fold : folds)
      for (int k = 0; k < 8; ++k) finish(fold, row + k, load(fold.partials + k * kStep));
  }
  for (; row < size.rows; ++row) {
    for (const Fold& fold : folds) store(fold.partials, splat(identity_of(fold.op)));
    std::int64_t column = 0;
    if (!is_narrow || folds.empty()) {  // the last few rows must add their terms in the same order as the others
      column = run_row<8>(ops, row, column, size.columns);
      column = run_row<4>(ops, row, column, size.columns);
      column = run_row<2>(ops, row, column, size.columns);
    }
    run_row<1>(ops, row, column, size.columns);
    for (const Fold& fold : folds) finish(fold, row, load(fold.partials));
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
