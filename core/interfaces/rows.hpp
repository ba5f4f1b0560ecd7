#pragma once

// Fused kernels that work row by row. Unless said otherwise a view is [rows, width], not empty, with a unit last
// stride and any row stride. Statistics are contiguous [rows] in the accumulator dtype. All are deterministic.

#include <cstdint>
#include <retape/core/interfaces/view.hpp>

namespace retape::detail {

/// Where a contiguous gradient goes; absent if it is not wanted.
struct GradientSink {
  View view{};
  bool accumulate = false;
};

struct NormArgs {
  View x{};
  View weight{}, bias{};  // optional and contiguous; x's dtype or f32
  View mean{}, rstd{};    // forward may be given neither, and only LayerNorm has a mean
  bool centered = false;  // LayerNorm, not RMSNorm
  double eps = 0;
  double weight_offset = 0;
};

struct NormGradients {
  View dy{};
  View dx{};      // optional
  View addend{};  // optional; added to dx, and may be the very same view
  GradientSink dweight{}, dbias{};
};

struct CrossEntropyArgs {
  View logits{};
  View target{};  // contiguous i64 [rows]; a target out of range is a bad index
  std::int64_t ignore_index = 0;
  double smoothing = 0;
  View losses{};   // optional; laid out as statistics
  View dlogits{};  // optional, and may be the very same view as logits
  // Both are optional, and have the accumulator dtype.
  View factor{};    // one number, which multiplies losses and gradients
  View upstream{};  // [rows] with any stride, which multiplies gradients
  /// dlogits already holds the gradient for an upstream gradient of 1, and `upstream` has stride 0.
  bool presumed_unit = false;
};

/// Views are [batch, heads, length, dim] with a unit last stride. Either pair may be absent.
struct RopeArgs {
  View q{}, q_out{}, k{}, k_out{};
  View offsets{};      // optional i64 [batch], with any stride
  View frequencies{};  // optional, contiguous; f32 or f64
  std::int64_t offset = 0;
  double base = 0;
  bool interleaved = false;
  bool inverse = false;  // rotates the other way, as backward does
};

class RowKernels {
 public:
  virtual ~RowKernels() = default;

  virtual void softmax(const View& y, const View& x, bool log) = 0;
  virtual void softmax_backward(const View& dx, const View& dy, const View& y, bool log) = 0;
  /// Along the middle axis of contiguous [outer, n, inner]. Forward maps x to y, and backward y and dy to dx.
  /// Only a GPU has it.
  virtual void softmax_of_columns(const View& /*out*/, const View& /*in*/, const View& /*dy*/, bool /*log*/) {}

  /// With a residual, writes x + residual to `sum` and normalises that rounded value.
  virtual void norm(const View& y, const NormArgs& args, const View& residual, const View& sum) = 0;
  virtual void norm_backward(const NormArgs& args, const NormGradients& gradients) = 0;

  /// factor = 1 / the number of targets that are not ignored, or 0 if there are none.
  virtual void mean_factor(const View& factor, const View& target, std::int64_t ignore_index) = 0;
  virtual void cross_entropy(const CrossEntropyArgs& args) = 0;
  /// Contiguous values of any shape and floating dtype, times one number in the accumulator dtype. It may work in
  /// place, and a factor of 1 then costs nothing.
  virtual void scale(const GradientSink& out, const View& values, const View& factor) = 0;

  /// A backend needs kernels for SwiGLU only if fusion cannot generate them as well.
  virtual bool has_swiglu() const { return false; }
  virtual void swiglu(const View& /*y*/, const View& /*gate*/, const View& /*up*/) {}
  virtual void swiglu_backward(const View& /*dgate*/, const View& /*dup*/, const View& /*dy*/, const View& /*gate*/,
                               const View& /*up*/) {}
  /// The bias is contiguous, in x's dtype or f32.
  virtual void bias_gelu(const View& y, const View& x, const View& bias, bool tanh) = 0;
  virtual void bias_gelu_backward(const View& dx, const GradientSink& dbias, const View& dy, const View& x,
                                  const View& bias, bool tanh) = 0;

  virtual void rope(const RopeArgs& args) = 0;
};

}  // namespace retape::detail
