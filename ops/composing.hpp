#pragma once

// Steps that several composed ops share. Not part of the public interface.

#include <retape/core/modes.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/support.hpp>
#include <vector>

namespace retape::detail {

/// Whether the CPU should fuse a composed op on x even outside Fuse: it needs no compiler, and x is large enough to
/// repay the planning.
inline bool pays_to_fuse(const Tensor& x) {
  constexpr std::int64_t kLarge = 1 << 15;
  return !x.device().is_gpu() && !modes().naive && x.numel() >= kLarge;
}

/// formula() under fusion. Outside Fuse its tensor, or its tensors, are computed before this returns. Inside they stay
/// pending, and fuse further.
template <class Formula>
auto fused(const Formula& formula) {
  const ScopedValue<std::int64_t> any_size(modes().fewest_fused_on_cpu, 0);
  if (modes().fuse) return formula();
  const ScopedValue fusion(modes().fuse, true);
  auto results = formula();
  for (const Tensor& result : std::vector<Tensor>{results}) view(result);
  return results;
}

/// formula(), in as few passes over memory as fusion makes of it, if that pays.
template <class Formula>
Tensor in_few_passes(const Tensor& x, const Formula& formula) {
  return pays_to_fuse(x) ? fused(formula) : formula();
}

/// The p-th root of x >= 0, with a gradient of 0 instead of infinity at 0.
inline Tensor root(const Tensor& x, double p) {
  const Tensor zero = x == 0, safe = where(zero, 1, x);
  return where(zero, 0, p == 2 ? sqrt(safe) : pow(safe, 1 / p));
}

/// A list of indices, repeated along the other axes of `shape`, as gather and scatter_add take it.
inline Tensor spread_along(const Tensor& list, int axis, Shape shape) {
  Shape line = shape;
  for (int other = 0; other < shape.rank(); ++other) line[other] = 1;
  shape[axis] = line[axis] = list.numel();
  return list.reshape(line).expand(shape);
}

/// One gather along all the axes from `first` on, in which lists[i] holds the indices along axis first + i.
inline Tensor remapped(const Tensor& x, int first, const std::vector<Tensor>& lists) {
  Shape shape = x.shape();
  Tensor index;
  for (int axis = first; const Tensor& list : lists) {
    index = index.defined() ? (index * x.size(axis)).unsqueeze(-1) + list : list;
    shape[axis++] = list.numel();
  }
  return index_select(x.flatten(first, first + static_cast<int>(lists.size()) - 1), first, index.flatten())
      .reshape(shape);
}

}  // namespace retape::detail
