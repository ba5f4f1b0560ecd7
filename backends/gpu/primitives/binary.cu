#include <retape/backends/gpu/primitives/map.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>

namespace retape::detail::gpu {
namespace {

template <BinaryOp kOp>
struct Arithmetic {
  __device__ __forceinline__ float operator()(const Floats<2>& x) const { return binary<kOp>(x[0], x[1]); }
};

struct AnyArithmetic {
  BinaryOp op;

  template <class Value>
  __device__ __forceinline__ Value operator()(const std::array<Value, 2>& x) const {
    switch (op) {
      case BinaryOp::add: return binary<BinaryOp::add>(x[0], x[1]);
      case BinaryOp::sub: return binary<BinaryOp::sub>(x[0], x[1]);
      case BinaryOp::mul: return binary<BinaryOp::mul>(x[0], x[1]);
      case BinaryOp::div: return binary<BinaryOp::div>(x[0], x[1]);
      case BinaryOp::pow: return binary<BinaryOp::pow>(x[0], x[1]);
      case BinaryOp::max: return binary<BinaryOp::max>(x[0], x[1]);
      default: return binary<BinaryOp::min>(x[0], x[1]);
    }
  }
};

struct Comparison {
  CompareOp op;

  template <class Value>
  __device__ __forceinline__ Value operator()(const std::array<Value, 2>& x) const {
    return compare(op, x[0], x[1]) ? 1 : 0;
  }
};

struct Choice {
  using Condition = bool;
  template <class Value>
  __device__ __forceinline__ Value operator()(const std::array<Value, 3>& x) const {
    return x[0] != 0 ? x[1] : x[2];
  }
};

template <BinaryOp kOp>
void run_packs(Map<2>& map, DType dtype) {
  // A power is bound by arithmetic, and slow to compile.
  if constexpr (kOp != BinaryOp::pow)
    dispatch_float(dtype, [&](auto zero) { map.run_packs<decltype(zero)>(Arithmetic<kOp>{}); });
}

}  // namespace

void GpuPrimitives::binary(BinaryOp op, const View& out, const Operand& a, const Operand& b) {
  Map<2> map = make_map(out, a, b);
  if (is_packable(out.dtype)) with_op(op, [&](auto constant) { run_packs<decltype(constant)::value>(map, out.dtype); });
  dispatch_value(out.dtype, [&](auto zero) { map.run_elements<decltype(zero)>(AnyArithmetic{op}); });
}

void GpuPrimitives::compare(CompareOp op, const View& out, const View& a, const Operand& b) {
  Map<2> map = make_map(out, Operand{a}, b);
  if (is_packable(a.dtype))
    dispatch_float(a.dtype, [&](auto zero) { map.run_packs<bool, decltype(zero)>(Comparison{op}); });
  dispatch_value(a.dtype, [&](auto zero) { map.run_elements<decltype(zero)>(Comparison{op}); });
}

void GpuPrimitives::where(const View& out, const View& condition, const Operand& a, const Operand& b) {
  Map<3> map = make_map(out, Operand{condition}, a, b);
  if (is_packable(out.dtype)) dispatch_float(out.dtype, [&](auto zero) { map.run_packs<decltype(zero)>(Choice{}); });
  dispatch_value(out.dtype, [&](auto zero) { map.run_elements<decltype(zero)>(Choice{}); });
}

}  // namespace retape::detail::gpu
