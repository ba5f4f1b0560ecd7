#include <optional>
#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/sm80/attention_forward_kernel.hpp>

namespace retape::detail::gpu::sm80 {
namespace {

constexpr int kMaxParts = 64;

/// Merges the parts as an online softmax does. One thread for each column of each query.
template <class T>
__global__ void combine_parts_kernel(const __grid_constant__ AttentionArgs args, const Partials partials, int parts) {
  constexpr int kAtOnce = 8;
  const auto dim = static_cast<int>(args.v.shape[3]), queries = static_cast<int>(args.q.shape[2]),
             heads = static_cast<int>(args.q.shape[1]);
  const auto item = static_cast<int>(grid_thread()), index = item / dim, column = item % dim;
  await_previous_kernel();
  if (index >= partials.queries) return;
  float largest = -INFINITY, sum = 0, result = 0;
#pragma unroll 1
  for (int first = 0; first < parts; first += kAtOnce) {
    float values[kAtOnce];
    float2 statistics[kAtOnce];
    const float before = largest;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const std::int64_t at = min(first + i, parts - 1) * partials.queries + index;
      values[i] = partials.out[at * dim + column];
      statistics[i] = partials.max_and_sum[at];
      largest = fmaxf(largest, statistics[i].x);
    }
    const auto weight_of = [&](float max) { return max == -INFINITY ? 1 : fast_exp2((max - largest) * kLog2E); };
    sum *= weight_of(before);
    result *= weight_of(before);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = first + i < parts ? statistics[i].y * weight_of(statistics[i].x) : 0;
      sum += weight;
      if (first + i < parts) result += weight * values[i];
    }
  }
  row_of<T>(args.out, index / queries / heads, index / queries % heads, index % queries)[column] =
      from_float<T>(sum == 0 ? 0 : result / sum);
  if (column == 0) store_statistics(args, index, largest, sum);
}

bool is_decoding(const AttentionArgs& args) {
  const std::int64_t sequences = std::max<std::int64_t>(args.visibility.packed, 1);
  return args.q.shape[2] * group_size(args) <= 64 * sequences && args.k.shape[2] >= 256 * sequences;
}

template <class L>
void run(const AttentionArgs& args) {
  const bool splits = L::kGeneral && splits_keys(args);
  // With dropout, heads cannot share a tile: each head has its own key words, and a tile loads only one head's. Shared
  // tiles read a mask or a bias element by element.
  const bool shares = splits && args.dropout.query_words == nullptr && (is_decoding(args) || !(args.mask || args.bias));
  const int fold = shares ? group_size(args) : 1;
  ForwardParams params{args,
                       TileOrder(args, TileOrder::Side::queries, L::kRows, fold),
                       {},
                       is_aligned_throughout(args),
                       bad_sequence_flag()};

  // As many parts as fill the multiprocessors once.
  const int resident = properties().multiprocessors * L::kResident;
  const auto most_parts = static_cast<int>(std::clamp<std::int64_t>(args.k.shape[2] / L::kBlock, 1, +kMaxParts));
  const int parts = splits ? std::clamp(resident / params.order.count(), 1, most_parts) : 1;
  const std::int64_t queries = args.q.shape.product(0, 3);
  std::optional<Buffer> scratch;
  if (parts > 1) {
    scratch.emplace(current_device(), parts * queries * (sizeof(float2) + args.v.shape[3] * sizeof(float)));
    params.partials = {scratch->data<float>() + 2 * parts * queries, scratch->data<float2>(), queries};
  }
  context().kernel = parts > 1 ? "attention-mma-split-keys" : L::kGeneral ? "attention-mma-general" : "attention-mma";
  launch_forward<L>(params, parts);
  if (parts > 1)
    launch(combine_parts_kernel<typename L::Element>, one_thread_each(queries * args.v.shape[3]), args, params.partials,
           parts);
}

}  // namespace

bool serves_attention(const AttentionArgs& args) {
  // Positions and tile numbers are 32-bit here, and the widest f32 tiles do not fit the smaller cards.
  constexpr std::int64_t kLimit = 1 << 29;
  const std::int64_t longest = std::max(args.q.shape[2], args.k.shape[2]);
  const std::int64_t tiles = args.q.shape[1] * (args.q.shape[0] * ceil_div(longest, 32) + args.visibility.sequences());
  const bool fits = args.q.dtype != f32 || widest_head(args) <= 128 || properties().shared_limit >= 132 << 10;
  return longest * group_size(args) < kLimit && tiles < kLimit / 8 && fits;
}

bool splits_keys(const AttentionArgs& args) {
  if (is_decoding(args)) return true;
  const std::int64_t tiles = args.q.shape.product(0, 2) * ceil_div(args.q.shape[2], 64), keys = args.k.shape[2];
  if (args.visibility.query_offsets != nullptr || tiles > properties().multiprocessors) return false;
  if (args.q.dtype == f32) return keys >= 128;
  // One block of wgmma is as fast as several of these.
  const std::int64_t keys_for_a_tile = tier() == Tier::hopper ? (widest_head(args) > 128 ? 56 : 28) : 0;
  return 2 * tiles <= properties().multiprocessors && keys >= std::max<std::int64_t>(1024, keys_for_a_tile * tiles);
}

void attention_forward(const AttentionArgs& args) {
  const bool plain = has_plain_scores(args) && is_aligned_throughout(args) && !splits_keys(args);
  dispatch_float(args.q.dtype, [&]<class T>(T) {
    dispatch_dim(args, [&](auto dim) {
      constexpr int kRowBytes = dim * sizeof(T);
      if constexpr (kRowBytes <= 256) {
        if (plain) return run<Layout<T, dim, 2, dim == 64 ? 64 : 32, false>>(args);
      }
      run<Layout<T, dim, 1, std::min(64, 16384 / kRowBytes), true>>(args);
    });
  });
}

}  // namespace retape::detail::gpu::sm80
