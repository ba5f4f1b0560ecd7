#include <retape/backends/gpu/fast_math.hpp>
#include <retape/backends/gpu/primitives/map.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>

namespace retape::detail::gpu {
namespace {

/// Far better than 16 bits need, in few enough instructions to stay bound by memory.
struct NarrowMath : FastMath {
  /// Abramowitz and Stegun, 7.1.26: within 2e-7.
  __device__ __forceinline__ static float erf(float x) {
    const float t = fast_reciprocal(1 + 0.3275911F * fabsf(x));
    const float series =
        t * (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
    return copysignf(1 - series * exp(-x * x), x);
  }
};

/// One input is the forward pass, and two are the backward pass.
template <UnaryOp kOp, class Math>
struct Formula {
  template <class Value, std::size_t kInputs>
  __device__ __forceinline__ Value operator()(const std::array<Value, kInputs>& x) const {
    if constexpr (kInputs == 1) return unary<kOp, Value, Math>(x[0]);
    else return unary_backward<kOp, Value, Math>(x[0], x[1]);
  }
};

template <class Math>
struct AnyFormula {
  UnaryOp op;

  template <UnaryOp kOp = UnaryOp{}, class Value, std::size_t kInputs>
  __device__ __forceinline__ Value apply(const std::array<Value, kInputs>& x) const {
    if constexpr (kOp != UnaryOp::gelu_tanh) {
      if (op != kOp) return apply<static_cast<UnaryOp>(static_cast<int>(kOp) + 1)>(x);
    }
    return Formula<kOp, Math>{}(x);
  }
  template <class Value, std::size_t kInputs>
  __device__ __forceinline__ Value operator()(const std::array<Value, kInputs>& x) const {
    return apply(x);
  }
};

template <UnaryOp kOp, std::size_t kInputs>
void run_packs(Map<kInputs>& map, DType dtype) {
  // Sine and cosine are bound by arithmetic, and slow to compile.
  if constexpr (kOp != UnaryOp::sin && kOp != UnaryOp::cos) {
    if (dtype == f32) map.template run_packs<float>(Formula<kOp, StandardMath<float>>{});
    if (dtype == f16) map.template run_packs<Half>(Formula<kOp, NarrowMath>{});
    if (dtype == bf16) map.template run_packs<BFloat16>(Formula<kOp, NarrowMath>{});
  }
}

template <std::size_t kInputs>
void run(UnaryOp op, Map<kInputs> map) {
  const DType dtype = map.arrays[0].dtype;
  with_op(op, [&](auto constant) { run_packs<decltype(constant)::value>(map, dtype); });
  if (dtype == f64) map.template run_elements<double>(AnyFormula<StandardMath<double>>{op});
  else if (dtype == f32) map.template run_elements<float>(AnyFormula<StandardMath<float>>{op});
  else map.template run_elements<float>(AnyFormula<NarrowMath>{op});
}

}  // namespace

void GpuPrimitives::unary(UnaryOp op, const View& out, const View& x) { run(op, make_map(out, Operand{x})); }

void GpuPrimitives::unary_backward(UnaryOp op, const View& dx, const View& dy, const View& saved) {
  run(op, make_map(dx, Operand{dy}, Operand{saved}));
}

}  // namespace retape::detail::gpu
