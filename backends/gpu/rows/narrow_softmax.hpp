#pragma once

#include <retape/backends/gpu/rows/narrow.hpp>
#include <retape/backends/gpu/rows/softmax.hpp>

namespace retape::detail::gpu {

template <class T, class Row>
__device__ __forceinline__ void in_one_warp(const Softmax<T>& softmax, const Row& row) {
  const auto x = row.load(softmax.inputs[0]);
  const float maximum = row.largest(x);
  std::array<Floats<Row::kSize>, Row::kPacks> terms;
  const float total = row.sum([&](int k, int i) { return terms[k][i] = fast_exp(x[k][i] - maximum); });
  if (softmax.log) {
    const float log_total = logf(total);
    row.store(softmax.out, [&](int k, int i) { return x[k][i] - maximum - log_total; });
  } else {
    const float share = fast_reciprocal(total);
    row.store(softmax.out, [&](int k, int i) { return terms[k][i] * share; });
  }
}

template <class T, class Row>
__device__ __forceinline__ void in_one_warp(const SoftmaxBackward<T>& backward, const Row& row) {
  const auto y = row.load(backward.inputs[0]), dy = row.load(backward.inputs[1]);
  if (backward.log) {
    const float total = row.sum([&](int k, int i) { return dy[k][i]; });
    row.store(backward.out, [&](int k, int i) { return dy[k][i] - fast_exp(y[k][i]) * total; });
  } else {
    const float total = row.sum([&](int k, int i) { return dy[k][i] * y[k][i]; });
    row.store(backward.out, [&](int k, int i) { return y[k][i] * (dy[k][i] - total); });
  }
}

}  // namespace retape::detail::gpu
