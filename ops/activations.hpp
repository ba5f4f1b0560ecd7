#pragma once

#include <retape/core/tensor.hpp>
#include <retape/ops/elementwise.hpp>

namespace retape {

/// silu(gate) * up, of one shape. The two halves of a fused projection are read in place.
Tensor swiglu(const Tensor& gate, const Tensor& up);
/// gelu(x + bias). The bias has the size of x's last axis, and is f32 or of x's dtype.
Tensor bias_gelu(const Tensor& x, const Tensor& bias, const GeluOptions& options = {});

namespace naive {
Tensor swiglu(const Tensor& gate, const Tensor& up);
Tensor bias_gelu(const Tensor& x, const Tensor& bias, const GeluOptions& options = {});
}  // namespace naive

}  // namespace retape
