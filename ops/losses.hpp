#pragma once

// A loss refuses shapes that match only by broadcasting. 16-bit inputs give an f32 loss.

#include <cstdint>
#include <retape/core/tensor.hpp>

namespace retape {

enum class Reduction : std::uint8_t { mean, sum, none };

struct LossOptions {
  Reduction reduction = Reduction::mean;
};

Tensor mse_loss(const Tensor& x, const Tensor& target, const LossOptions& options = {});
/// Takes probabilities. As in PyTorch, each logarithm is at least -100.
Tensor binary_cross_entropy(const Tensor& x, const Tensor& target, const LossOptions& options = {});
Tensor binary_cross_entropy_with_logits(const Tensor& x, const Tensor& target, const LossOptions& options = {});

}  // namespace retape
