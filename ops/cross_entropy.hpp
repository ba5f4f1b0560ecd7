#pragma once

#include <cstdint>
#include <retape/core/tensor.hpp>
#include <retape/ops/losses.hpp>

namespace retape {

struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;  // the mean is over the targets not ignored, and 0 if there are none
};

/// Logits [..., classes] against i64 targets [...]. The loss is f32, or f64 for f64 logits.
Tensor cross_entropy(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options = {});

/// cross_entropy(linear(x, weight), target) with weight [classes, width], never holding all the logits.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& target,
                            const CrossEntropyOptions& options = {});

namespace naive {
Tensor cross_entropy(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options = {});
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& target,
                            const CrossEntropyOptions& options = {});
}  // namespace naive

}  // namespace retape
