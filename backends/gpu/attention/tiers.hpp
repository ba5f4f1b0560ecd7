#pragma once

// Attention's tiers of kernels. Each `serves` says whether the functions after it take these arguments.

#include <retape/backends/gpu/runtime.hpp>
#include <retape/core/kernels/attention.hpp>

namespace retape::detail::gpu {

inline BadIndexFlag bad_sequence_flag() { return bad_index_flag("a key length or sequence offset"); }

/// For any GPU and any arguments, on AMD's matrix cores where there are some.
void portable_attention_forward(const AttentionArgs& args);
void portable_attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);

/// mma.sync, for Ampere and later: every dtype, option and alignment.
namespace sm80 {
bool serves_attention(const AttentionArgs& args);
/// Whether there are so few queries that heads share a tile and blocks split the keys.
bool is_decoding(const AttentionArgs& args);
void attention_forward(const AttentionArgs& args);
void attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);
}  // namespace sm80

/// wgmma, for aligned rows without bias or mask: head sizes up to 128 in 16 bits, and up to 64 in f32 without dropout.
namespace sm90 {
bool serves_attention(const AttentionArgs& args);
bool serves_attention(const AttentionGradients& gradients);
void attention_forward(const AttentionArgs& args);
void attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);
void f32_attention_forward(const AttentionArgs& args);
void f32_attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);
}  // namespace sm90

}  // namespace retape::detail::gpu
