#pragma once

#include <retape/core/interfaces/rows.hpp>

namespace retape::detail::gpu {

/// Its methods are defined beside their kernels.
class GpuRowKernels final : public RowKernels {
 public:
  void softmax(const View& y, const View& x, bool log) override;
  void softmax_backward(const View& dx, const View& dy, const View& y, bool log) override;
  void softmax_of_columns(const View& out, const View& in, const View& dy, bool log) override;
  void norm(const View& y, const NormArgs& args, const View& residual, const View& sum) override;
  void norm_backward(const NormArgs& args, const NormGradients& gradients) override;
  void mean_factor(const View& factor, const View& target, std::int64_t ignore_index) override;
  void cross_entropy(const CrossEntropyArgs& args) override;
  void scale(const GradientSink& out, const View& values, const View& factor) override;
  void bias_gelu(const View& y, const View& x, const View& bias, bool tanh) override;
  void bias_gelu_backward(const View& dx, const GradientSink& dbias, const View& dy, const View& x, const View& bias,
                          bool tanh) override;
  void rope(const RopeArgs& args) override;
};

}  // namespace retape::detail::gpu
