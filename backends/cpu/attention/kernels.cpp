#include <retape/backends/cpu/attention/tiles.hpp>
#include <retape/backends/cpu/backend.hpp>
#include <retape/core/check.hpp>

namespace retape::detail::cpu {
namespace {

[[noreturn]] void fail_sequence(const Visibility& visibility, const Sequence& sequence, std::int64_t index) {
  const auto check_offsets = [&](std::string_view name, const std::int64_t* offsets, std::int64_t total) {
    for (std::int64_t i = 0; offsets != nullptr && i <= visibility.packed; ++i) {
      if (i == 0 ? offsets[i] == 0 : offsets[i - 1] <= offsets[i] && offsets[i] <= total) continue;
      fail<IndexError>("{}[{}] is {}; offsets must rise from 0 to at most {}", name, i, offsets[i], total);
    }
  };
  check_offsets("query_offsets", visibility.query_offsets, visibility.queries);
  check_offsets("key_offsets", visibility.key_offsets, visibility.keys);
  fail<IndexError>("key_lengths[{}] is {}, not in [0, {}]", index, visibility.key_lengths[index], sequence.stored_keys);
}

std::vector<Sequence> checked_sequences(const Visibility& visibility) {
  std::vector<Sequence> sequences;
  for (std::int64_t index = 0; index < visibility.sequences(); ++index) {
    sequences.push_back(visibility.sequence(index));
    if (!sequences.back().valid) fail_sequence(visibility, sequences.back(), index);
  }
  return sequences;
}

class Attention final : public AttentionKernels {
 public:
  void forward(const AttentionArgs& args) override { attention_forward(args, checked_sequences(args.visibility)); }
  void backward(const AttentionArgs& args, const AttentionGradients& gradients) override {
    attention_backward(args, gradients, checked_sequences(args.visibility));
  }
};

}  // namespace

AttentionKernels& attention_kernels() {
  static Attention kernels;
  return kernels;
}

}  // namespace retape::detail::cpu
