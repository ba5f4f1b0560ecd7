#pragma once

// Backward is two kernels, each of which recomputes the weights: one keeps queries and sums dQ, the other keeps keys
// and sums dK and dV. That takes seven products instead of five, but needs no atomics and no scratch for dQ.

#include <optional>
#include <retape/backends/gpu/sm80/attention_common.hpp>

namespace retape::detail::gpu::sm80 {

/// The first kernel leaves these for the second; both are [batch, heads, queries].
struct QueryStatistics {
  float* lse;    // +inf for a query that saw nothing; in base 2 for the fast kernel
  float* delta;  // the sum of dO O over the row, less the gradient of the lse
};

template <class T, int Dim>
inline constexpr bool kHasFastKernels = Dim * sizeof(T) <= 256;

struct BackwardParams {
  AttentionArgs args;
  AttentionGradients gradients;
  QueryStatistics statistics;
  bool aligned;
  bool plain;  // the fast kernels can serve, where they exist for this head size
};

/// Allocates the QueryStatistics in `statistics`, which the caller keeps until both kernels are queued.
BackwardParams backward_params(const AttentionArgs& args, const AttentionGradients& gradients,
                               std::optional<Buffer>& statistics);
void key_gradients(const BackwardParams& params);

/// Into how many parts dQ's kernel cuts the keys, so that `blocks` blocks for each part fill the device.
inline int key_splits(const AttentionArgs& args, std::int64_t blocks) {
  constexpr std::int64_t kFewestKeys = 64, kMostSplits = 32;
  if (args.visibility.query_offsets != nullptr || args.k.shape[2] < 4 * kFewestKeys) return 1;
  const std::int64_t fitting = 2 * properties().multiprocessors / blocks;
  return static_cast<int>(std::clamp<std::int64_t>(std::min(fitting, args.k.shape[2] / kFewestKeys), 1, +kMostSplits));
}

/// For f32 heads wider than 128, on a device whose shared memory is too small for PairedLayout.
template <class T, int Dim>
using TwoWarpLayout = Layout<T, Dim, 1, 16, true, WarpProducts, 2>;

/// f32 tiles take so much shared memory that few blocks fit a multiprocessor. Here two warps share each band of rows,
/// which adds parallelism when a multiprocessor runs only one block.
template <class T, int Dim>
using PairedLayout = Layout<T, Dim, 1, 4096 / Dim, true, WarpProducts, 4, true>;
inline bool pairs_warps(const View& kept) {
  return kept.shape.product(0, 2) * ceil_div(kept.shape[2], 64) <= properties().multiprocessors;
}

/// Calls action(L{}) with the general layout for a kernel whose blocks keep rows of `kept`.
template <class T, int Dim, class Action>
void dispatch_general_layout([[maybe_unused]] const View& kept, const Action& action) {
  constexpr int kRowBytes = Dim * sizeof(T);
  if constexpr (kRowBytes > 512) {
    if (has_room_for_widest_tiles()) action(PairedLayout<T, Dim>{});
    else action(TwoWarpLayout<T, Dim>{});
  } else {
    if constexpr (kPieces<T> == 2 && Dim == 128) {
      if (pairs_warps(kept)) return action(PairedLayout<T, Dim>{});
    }
    action(Layout<T, Dim, 1, kRowBytes <= 256 ? 32 : 16, true>{});
  }
}

/// One warp of a pair multiplies the first two tiles and the other the last two, and each gets both products.
template <class L>
struct PairedProducts {
  using Product = Fragment<L::kBlock>[1];
  float products[L::kPaired ? L::kThreads * Fragment<L::kBlock>::kSize : 1];

  __device__ __forceinline__ void multiply(Product& first, const typename L::KeptTile& a,
                                           const typename L::StreamedTile& b, Product& second,
                                           const typename L::KeptTile& c, const typename L::StreamedTile& d) {
    const bool leads = warp_id() % 2 == 0;
    Product own;
    multiply_abt<typename L::Products>(own, leads ? a : c, L::warp_row(), leads ? b : d);
#pragma unroll
    for (int i = 0; i < own[0].kSize; ++i) products[i * L::kThreads + threadIdx.x] = own[0].at[i];
    asm volatile("bar.sync %0, 64;" ::"r"(1 + warp_id() / 2) : "memory");
#pragma unroll
    for (int i = 0; i < own[0].kSize; ++i) {
      const float other = products[i * L::kThreads + (threadIdx.x ^ kWarpSize)];
      first[0].at[i] = leads ? own[0].at[i] : other;
      second[0].at[i] = leads ? other : own[0].at[i];
    }
  }
};

/// Wider heads are done in slices, because the sums would not fit the registers: by the two warps of a pair, or else by
/// separate blocks.
template <class L>
inline constexpr int kSliceColumns = L::kPaired ? L::kDim / 2 : std::min(L::kDim, 128);
template <class L>
inline constexpr int kSliceBlocks = L::kPaired ? 1 : L::kDim / kSliceColumns<L>;

template <class L>
__device__ __forceinline__ int first_column_of_slice() {
  if constexpr (L::kPaired) return uniform(warp_id() % 2) * kSliceColumns<L>;
  else return kSliceBlocks<L> > 1 ? blockIdx.y * kSliceColumns<L> : 0;
}

template <class L>
__device__ __forceinline__ float recomputed_weight(float score, float factor, float shift, float lse) {
  return fast_exp2(L::kGeneral ? (score - shift - lse) * kLog2E : fmaf(score, factor, -lse));
}

}  // namespace retape::detail::gpu::sm80
