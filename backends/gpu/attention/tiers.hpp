#pragma once

// Attention's tiers of kernels. Each `serves` says whether the functions after it take these arguments.

#include <retape/backends/gpu/runtime.hpp>
#include <retape/core/interfaces/attention.hpp>

namespace retape::detail::gpu {

inline BadIndexFlag bad_sequence_flag() { return bad_index_flag("a key length or sequence offset is out of range"); }

/// For any GPU and any arguments, on AMD's matrix cores where there are some.
void portable_attention_forward(const AttentionArgs& args);
void portable_attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);

/// For any GPU, when a KV head has very few queries.
bool suits_few_queries(const AttentionArgs& args);
void few_queries_forward(const AttentionArgs& args);
bool suits_few_queries(const AttentionArgs& args, const AttentionGradients& gradients);
void few_queries_backward(const AttentionArgs& args, const AttentionGradients& gradients);

/// mma.sync, for Ampere and later: every dtype, option and alignment.
namespace sm80 {
bool serves_attention(const AttentionArgs& args);
bool serves_decoding(const AttentionArgs& args);
void attention_decode(const AttentionArgs& args);
bool serves_short(const AttentionArgs& args);
void short_attention_forward(const AttentionArgs& args);
bool serves_short(const AttentionArgs& args, const AttentionGradients& gradients);
void short_attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);
/// Whether there are so few queries that blocks split the keys.
bool splits_keys(const AttentionArgs& args);
void attention_forward(const AttentionArgs& args);
void attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);
}  // namespace sm80

/// wgmma, for aligned rows: every head size in 16 bits, and up to 64 in f32 with none of the options below.
namespace sm90 {
/// Which options a kernel is compiled for: none, dropout alone, or any of dropout, mask, bias and soft cap, which it
/// then tests for at run time.
enum class Options : std::uint8_t { none, dropout, any };
inline Options options_of(const AttentionArgs& args) {
  if (args.mask || args.bias || args.softcap > 0) return Options::any;
  return args.dropout.query_words != nullptr ? Options::dropout : Options::none;
}

/// DeepSeek's head sizes, which would leave over a third of the widest tiles empty.
inline bool fits_192_and_128(const AttentionArgs& args) { return args.q.shape[3] <= 192 && args.v.shape[3] <= 128; }

bool serves_attention(const AttentionArgs& args);
bool serves_attention(const AttentionArgs& args, const AttentionGradients& gradients);
void attention_forward(const AttentionArgs& args);
void attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);
void wide_attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);
void f32_attention_forward(const AttentionArgs& args);
void f32_attention_backward(const AttentionArgs& args, const AttentionGradients& gradients);
}  // namespace sm90

}  // namespace retape::detail::gpu
