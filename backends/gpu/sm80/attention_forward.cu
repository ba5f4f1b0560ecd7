#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/sm80/attention_forward_kernel.hpp>

namespace retape::detail::gpu::sm80 {
namespace {

constexpr int kMaxParts = 64;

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
  const KeyParts key_parts(args, parts);
  params.partials = key_parts.partials();
  context().kernel = parts > 1 ? "attention-mma-split-keys" : L::kGeneral ? "attention-mma-general" : "attention-mma";
  launch_forward<L>(params, parts);
  key_parts.combine(args);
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
  if (args.q.dtype == f32) return keys >= (widest_head(args) > 128 ? 48 : 128);
  // On Hopper, splitting the keys means giving up the wgmma kernel, one block of which is as fast as several mma.sync
  // blocks. So it takes more keys to pay off.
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
      if constexpr (kRowBytes > 512) {
        if (has_room_for_widest_tiles()) return run<Layout<T, dim, 1, 16, true, WarpProducts, 8>>(args);
      }
      run<Layout<T, dim, 1, std::min(64, 16384 / kRowBytes), true>>(args);
    });
  });
}

}  // namespace retape::detail::gpu::sm80
