#pragma once

// Norms over the last axis. A weight or bias is optional, has that axis's size, and is f32 or of the input's dtype.

#include <retape/core/tensor.hpp>

namespace retape {

struct RMSNormOptions {
  double eps = 1e-6;
  double weight_offset = 0;  // added to the weight, if there is one; Gemma uses 1
};
struct LayerNormOptions {
  double eps = 1e-5;
};

struct AddNormResult {
  Tensor normed;
  Tensor sum;  // x + residual
};

Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, const RMSNormOptions& options = {});
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {},
                  const LayerNormOptions& options = {});

/// The norm of x + residual, and that sum, in one pass. Both have the same shape and dtype.
AddNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight = {},
                           const RMSNormOptions& options = {});
AddNormResult add_layer_norm(const Tensor& x, const Tensor& residual, const Tensor& weight = {},
                             const Tensor& bias = {}, const LayerNormOptions& options = {});

namespace naive {
Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, const RMSNormOptions& options = {});
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {},
                  const LayerNormOptions& options = {});
AddNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight = {},
                           const RMSNormOptions& options = {});
AddNormResult add_layer_norm(const Tensor& x, const Tensor& residual, const Tensor& weight = {},
                             const Tensor& bias = {}, const LayerNormOptions& options = {});
}  // namespace naive

}  // namespace retape
