#pragma once

// Attention on any GPU, with every option, in f32, f16 and bf16. Only the gradient of a broadcast bias needs
// AttentionGradients::deterministic to repeat its bits.
// On AMD's matrix cores, 16-bit products go through MFMA.

#include <retape/core/kernels/attention.hpp>

namespace retape::detail::gpu {

void portable_attention_forward(const AttentionArgs& args);
void portable_attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);

}  // namespace retape::detail::gpu
