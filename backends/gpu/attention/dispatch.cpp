#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/runtime.hpp>

namespace retape::detail::gpu {
namespace {

/// Hopper's backward takes at least 32 KiB of scratch for each head of each sequence, which for many short sequences
/// would dwarf the tensors themselves.
bool is_many_and_short(const AttentionArgs& args) {
  constexpr std::int64_t kMany = 1024, kLongest = 16;
  return args.visibility.sequences() * args.q.shape[1] > kMany &&
         std::max(args.q.shape[2], args.k.shape[2]) <= kLongest * std::max<std::int64_t>(args.visibility.packed, 1);
}

/// The kernel for short sequences wins if there are at most 64 queries or keys, which would leave the other kernels'
/// larger tiles mostly empty, or if the whole problem is small.
bool suits_short_forward(const AttentionArgs& args) {
  const std::int64_t tiles = args.q.shape.product(0, 2) * ceil_div(args.q.shape[2], 64);
  return std::min(args.q.shape[2], args.k.shape[2]) <= 64 || tiles <= 3 * properties().multiprocessors;
}

/// One block walks all the queries of a KV head, so those must be few unless the heads are many.
bool suits_short_backward(const AttentionArgs& args) {
  const std::int64_t steps = args.q.shape[1] / args.k.shape[1] * ceil_div(args.q.shape[2], 64);
  return steps <= 4 || args.k.shape.product(0, 2) >= properties().multiprocessors;
}

class GpuAttention : public AttentionKernels {
 public:
  void forward(const AttentionArgs& args) override {
    if constexpr (kNvidiaTiers) {
      if (tier() >= Tier::mma && sm80::serves_attention(args)) {
        if (sm80::serves_decoding(args)) return sm80::attention_decode(args);
        if (suits_few_queries(args)) return few_queries_forward(args);
        if (sm80::serves_short(args) && suits_short_forward(args)) return sm80::short_attention_forward(args);
        const bool hopper = tier() == Tier::hopper && sm90::serves_attention(args) && !sm80::splits_keys(args);
        return hopper ? sm90::attention_forward(args) : sm80::attention_forward(args);
      }
    }
    (suits_few_queries(args) ? few_queries_forward : portable_attention_forward)(args);
  }

  void backward(const AttentionArgs& args, const AttentionGradients& gradients) override {
    if constexpr (kNvidiaTiers) {
      if (tier() >= Tier::mma && sm80::serves_attention(args)) {
        if (sm80::serves_short(args, gradients) && suits_short_backward(args))
          return sm80::short_attention_backward(args, gradients);
        if (suits_few_queries(args, gradients)) return few_queries_backward(args, gradients);
        const bool hopper = tier() == Tier::hopper && sm90::serves_attention(args) &&
                            sm90::serves_attention(args, gradients) && !is_many_and_short(args);
        return hopper ? sm90::attention_backward(args, gradients) : sm80::attention_backward(args, gradients);
      }
    }
    (suits_few_queries(args, gradients) ? few_queries_backward : portable_attention_backward)(args, gradients);
  }
};

}  // namespace

AttentionKernels& attention_kernels() {
  static GpuAttention kernels;
  return kernels;
}

}  // namespace retape::detail::gpu
