#pragma once

// Finding rows in attention's [batch, heads, length, dim] views, and in the statistics of its queries.

#include <cmath>
#include <retape/backends/gpu/kernel.hpp>
#include <retape/core/interfaces/attention.hpp>

namespace retape::detail::gpu {

/// Whether every row of a [batch, heads, length, dim] view is made of whole, aligned 16-byte chunks.
inline bool has_aligned_rows(const View& x) {
  const auto chunk = static_cast<std::int64_t>(16 / size_of(x.dtype));
  for (int axis = 0; axis < 3; ++axis)
    if (x.shape[axis] > 1 && x.strides[axis] % chunk != 0) return false;
  return is_aligned(x.data) && x.shape[3] % 8 == 0;
}

inline bool has_aligned_rows(const AttentionGradients& gradients) {
  return has_aligned_rows(gradients.dout) && has_aligned_rows(gradients.dq) && has_aligned_rows(gradients.dk) &&
         has_aligned_rows(gradients.dv);
}

/// Whether the gradient of a broadcast bias must be deterministic, which rules out atomic additions of floats.
inline bool sums_bias_in_order(const AttentionGradients& gradients) {
  const View& dbias = gradients.dbias;
  for (int axis = 0; gradients.deterministic && dbias && axis < 4; ++axis)
    if (dbias.strides[axis] == 0 && dbias.shape[axis] > 1) return true;
  return false;
}

template <class T>
__device__ __forceinline__ T* row_of(const View& x, std::int64_t batch, std::int64_t head, std::int64_t position) {
  return x.as<T>() + batch * x.strides[0] + head * x.strides[1] + position * x.strides[2];
}

/// Indexes the statistics and dropout words, which are [batch, heads, length].
__device__ __forceinline__ std::int64_t query_index(const AttentionArgs& args, std::int64_t batch, int head,
                                                    std::int64_t position) {
  return (batch * args.q.shape[1] + head) * args.q.shape[2] + position;
}
__device__ __forceinline__ std::int64_t key_index(const AttentionArgs& args, std::int64_t batch, int head,
                                                  std::int64_t position) {
  return (batch * args.q.shape[1] + head) * args.k.shape[2] + position;
}

/// The fast kernels mask and take maxima before they scale, which is right only for a positive scale.
inline bool has_plain_scale(const AttentionArgs& args) {
  const auto is_moderate = [](double x) { return x > 1e-12 && x < 1e12; };
  return is_moderate(args.scale) && (args.softcap == 0 || is_moderate(args.softcap));
}

/// The query heads that share a KV head.
constexpr int group_size(const AttentionArgs& args) {
  return static_cast<int>(args.q.shape[1]) / static_cast<int>(args.k.shape[1]);
}

__device__ __forceinline__ void store_statistics(const AttentionArgs& args, std::int64_t index, float largest_score,
                                                 float sum) {
  if (!args.lse) return;
  const float shift = sum == 0 ? 0 : largest_score;
  if (args.shift) args.shift.as<float>()[index] = shift;
  args.lse.as<float>()[index] = fmaf(fast_log2(sum), kLn2, args.shift ? 0 : shift);
}

/// What backward subtracts from a score: +inf for a query that saw nothing, which makes its weights 0.
__device__ __forceinline__ float load_lse(const AttentionArgs& args, std::int64_t index) {
  const float lse = args.lse.as<float>()[index];
  return lse == -INFINITY ? INFINITY : lse;
}

}  // namespace retape::detail::gpu
