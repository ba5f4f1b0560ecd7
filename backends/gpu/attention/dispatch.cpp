#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/runtime.hpp>

namespace retape::detail::gpu {
namespace {

class GpuAttention : public AttentionKernels {
 public:
  void forward(const AttentionArgs& args) override {
    if constexpr (kNvidiaTiers) {
      if (tier() >= Tier::mma && sm80::serves_attention(args)) {
        const bool hopper = tier() == Tier::hopper && sm90::serves_attention(args) && !sm80::is_decoding(args);
        return hopper ? sm90::attention_forward(args) : sm80::attention_forward(args);
      }
    }
    portable_attention_forward(args);
  }

  void backward(const AttentionArgs& args, const AttentionGradients& gradients) override {
    if constexpr (kNvidiaTiers) {
      if (tier() >= Tier::mma && sm80::serves_attention(args)) {
        const bool hopper = tier() == Tier::hopper && sm90::serves_attention(args) && sm90::serves_attention(gradients);
        return hopper ? sm90::attention_backward(args, gradients) : sm80::attention_backward(args, gradients);
      }
    }
    portable_attention_backward(args, gradients);
  }
};

}  // namespace

AttentionKernels& attention_kernels() {
  static GpuAttention kernels;
  return kernels;
}

}  // namespace retape::detail::gpu
