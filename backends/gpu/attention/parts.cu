#include <cmath>
#include <retape/backends/gpu/attention/parts.hpp>
#include <retape/backends/gpu/elements.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kCombinedColumns = 4;

/// Merges the parts as an online softmax does. `lanes` threads share a query, and each takes a few of its columns.
template <class T>
__global__ void __launch_bounds__(256)
    combine_parts_kernel(const RETAPE_GRID_CONSTANT AttentionArgs args, const Partials partials, int parts, int lanes) {
  constexpr int kAtOnce = 8;
  const auto dim = static_cast<int>(args.v.shape[3]), queries = static_cast<int>(args.q.shape[2]),
             heads = static_cast<int>(args.q.shape[1]);
  const auto item = static_cast<int>(grid_thread()), index = item / lanes, lane = item % lanes;
  await_previous_kernel();
  if (index >= partials.queries) return;
  float largest = -INFINITY, sum = 0, results[kCombinedColumns] = {};
#pragma unroll 1
  for (int first = 0; first < parts; first += kAtOnce) {
    float values[kAtOnce][kCombinedColumns];
    MaxAndSum statistics[kAtOnce];
    const float before = largest;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const std::int64_t at = std::min(first + i, parts - 1) * partials.queries + index;
#pragma unroll
      for (int c = 0; c < kCombinedColumns; ++c)
        values[i][c] = partials.out[at * dim + std::min(lane + c * lanes, dim - 1)];
      statistics[i] = partials.max_and_sum[at];
      largest = fmaxf(largest, statistics[i].max);
    }
    const auto weight_of = [&](float max) { return max == -INFINITY ? 1 : fast_exp2((max - largest) * kLog2E); };
    sum *= weight_of(before);
#pragma unroll
    for (float& result : results) result *= weight_of(before);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= parts) continue;
      const float weight = statistics[i].sum * weight_of(statistics[i].max);
      sum += weight;
#pragma unroll
      for (int c = 0; c < kCombinedColumns; ++c) results[c] += weight * values[i][c];
    }
  }
  T* const out = row_of<T>(args.out, index / queries / heads, index / queries % heads, index % queries);
#pragma unroll
  for (int c = 0; c < kCombinedColumns; ++c)
    if (lane + c * lanes < dim) out[lane + c * lanes] = from_float<T>(sum == 0 ? 0 : results[c] / sum);
  if (lane == 0) store_statistics(args, index, largest, sum);
}

}  // namespace

KeyParts::KeyParts(const AttentionArgs& args, int parts) : parts_(parts) {
  if (parts == 1) return;
  const std::int64_t queries = args.q.shape.product(0, 3);
  scratch_.emplace(current_device(), parts * queries * (sizeof(MaxAndSum) + args.v.shape[3] * sizeof(float)));
  partials_ = {scratch_->data<float>() + 2 * parts * queries, scratch_->data<MaxAndSum>(), queries};
}

void KeyParts::combine(const AttentionArgs& args) const {
  if (parts_ == 1) return;
  const auto lanes = static_cast<int>(ceil_div(args.v.shape[3], kCombinedColumns));
  dispatch_float(args.q.dtype, [&]<class T>(T) {
    launch(combine_parts_kernel<T>, one_thread_each(partials_.queries * lanes), args, partials_, parts_, lanes);
  });
}

}  // namespace retape::detail::gpu
