#pragma once

// What the mma.sync attention kernels share. Each keeps a tile of rows, queries or keys, and streams the other side.

#include <retape/backends/gpu/sm80/attention_softmax.hpp>
#include <retape/backends/gpu/sm80/attention_terms.hpp>
#include <retape/backends/gpu/sm80/mma.hpp>

namespace retape::detail::gpu::sm80 {

/// A warp owns `Bands` times 16 rows and takes `Block` columns a step. General kernels serve every option and
/// alignment; the fast kernels serve neither, and spend the registers on larger tiles. In a `Paired` layout two warps
/// own the same rows, and each sums half of the columns of their gradients.
template <class T, int Dim, int Bands, int Block, bool General, class Multiplier = WarpProducts, int Warps = 4,
          bool Paired = false>
struct Layout {
  static_assert(Bands == 1 || !General);
  using Element = T;
  using Products = Multiplier;
  static constexpr int kDim = Dim;
  static constexpr int kBands = Bands;
  static constexpr int kBlock = Block;
  static constexpr bool kGeneral = General;
  static constexpr bool kPaired = Paired;
  static constexpr int kThreads = (Paired ? 2 : 1) * Warps * kWarpSize;
  static constexpr int kResident = Paired || Dim * sizeof(T) > 512 ? 1 : 2;  // blocks that share a multiprocessor
  static constexpr int kWarpRows = 16 * Bands;
  static constexpr int kRows = Warps * kWarpRows;
  /// The rows that one mma.sync or wgmma covers together, which can therefore skip a block of columns only together.
  static constexpr int kTeamRows = Products::kWarpsTogether * kWarpRows;
  /// The length of the per-column arrays for dropout and the shift, which only the general kernels use.
  static constexpr int kOptionWords = General ? Block : 1;
  using KeptTile = Tile<T, kRows, Dim, kThreads, Products::kTileAlignment>;
  using StreamedTile = Tile<T, Block, Dim, kThreads, Products::kTileAlignment>;

  __device__ __forceinline__ static int warp_row() { return uniform(warp_id() / (Paired ? 2 : 1)) * kWarpRows; }
  __device__ __forceinline__ static int team_row() { return warp_row() / kTeamRows * kTeamRows; }
};

/// Calls `function(std::integral_constant<int, Dim>{})` with the smallest tile width that holds a head.
template <class F>
void dispatch_dim(const AttentionArgs& args, const F& function) {
  if (widest_head(args) <= 64) function(std::integral_constant<int, 64>{});
  else if (widest_head(args) <= 128) function(std::integral_constant<int, 128>{});
  else function(std::integral_constant<int, 256>{});
}

/// With f32 heads beyond 128, the tiles of eight warps fit only the largest shared memories.
inline bool has_room_for_widest_tiles() { return tier() == Tier::hopper && properties().shared_limit >= 208 << 10; }

inline bool is_aligned_throughout(const AttentionArgs& args) {
  return has_aligned_rows(args.q) && has_aligned_rows(args.k) && has_aligned_rows(args.v) && has_aligned_rows(args.out);
}
inline bool has_plain_scores(const AttentionArgs& args) {
  return !args.bias && !args.mask && args.softcap == 0 && args.dropout.query_words == nullptr && has_plain_scale(args);
}

/// Where a thread's scores lie in the whole [batch, heads, queries, keys] matrix.
template <bool KeysAreRows>
struct ScoreSite {
  std::int64_t batch;
  int heads[2];
  std::int64_t rows[2];
  std::int64_t column;  // the fragment's first

  /// The offset of element i in a view of that matrix.
  __device__ __forceinline__ std::int64_t in(const View& x, int i) const {
    const int half = Fragment<8>::half(i);
    return batch * x.strides[0] + heads[half] * x.strides[1] + rows[half] * x.strides[KeysAreRows ? 3 : 2] +
           (column + fragment_column() + Fragment<8>::offset(i)) * x.strides[KeysAreRows ? 2 : 3];
  }
};

/// What turns a product of tiles into a score, or in the fast kernels into a score in base 2.
template <class L>
__device__ __forceinline__ float score_factor(const AttentionArgs& args) {
  return static_cast<float>(args.scale) * (L::kGeneral ? 1 : kLog2E);
}

/// Masks products. The general kernels also scale and cap them, and apply the bias and the mask: from `terms` if
/// those are present, and otherwise an element at a time from the tensors.
template <class L, bool KeysAreRows>
__device__ __forceinline__ void make_scores(Fragment<L::kBlock>& scores, const AttentionArgs& args,
                                            const ScoreTerms& terms, float factor, const Band& band,
                                            const int (&rows)[2], int column, bool covered,
                                            const ScoreSite<KeysAreRows>& site) {
  using T = typename L::Element;
  if constexpr (L::kGeneral) {
    const TermSite at{static_cast<int>(site.batch), site.heads[0], static_cast<int>(site.rows[0]), column};
    MaskBits<L::kBlock> bits{};
    if (terms.mask != nullptr) terms.load(bits, at);
    if (args.softcap > 0) {
      apply_tanh<T>(scores, factor / static_cast<float>(args.softcap));
      factor = static_cast<float>(args.softcap);
    }
    if (terms.bias != nullptr) {
      PackedFragment<L::kBlock> bias;
      terms.load(bias, at);
      terms.add_bias<T>(scores, factor, bias, at);
    } else {
      scores.scale_rows({factor, factor});
    }
    if (terms.mask != nullptr) bits.hide(scores);
  }
  if (!covered) mask(scores, band, rows, column);
  if constexpr (L::kGeneral) {
    // The band has hidden all that lies outside the tensors.
    // Hidden scores read the first element, so that no load waits for the branch before it.
    const auto for_each_term = [&]<class Term>(const View& x, const Term* data, const auto& apply) {
      constexpr int kAtOnce = 8;
#pragma unroll
      for (int first = 0; first < scores.kSize; first += kAtOnce) {
        Term loaded[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          loaded[i] = data[scores.at[first + i] != -INFINITY ? site.in(x, first + i) : 0];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          scores.at[first + i] = scores.at[first + i] != -INFINITY ? apply(scores.at[first + i], loaded[i]) : -INFINITY;
      }
    };
    if (args.mask && terms.mask == nullptr)
      for_each_term(args.mask, args.mask.as<bool>(),
                    [](float score, bool visible) { return visible ? score : -INFINITY; });
    const auto add_bias = [&](const auto* bias) {
      for_each_term(args.bias, bias, [](float score, auto term) { return score + to_float(term); });
    };
    if (!args.bias || terms.bias != nullptr) return;
    if (args.bias.dtype == f32) add_bias(args.bias.as<float>());
    else if constexpr (sizeof(T) == 2) add_bias(args.bias.as<T>());
  }
}

/// Replaces each product with the soft cap's derivative at that product, 1 - tanh^2.
template <class L>
__device__ __forceinline__ void to_cap_slopes(Fragment<L::kBlock>& products, const AttentionArgs& args, float factor) {
  apply_tanh<typename L::Element>(products, factor / static_cast<float>(args.softcap));
#pragma unroll
  for (int i = 0; i < products.kSize; ++i) products.at[i] = __saturatef(fmaf(-products.at[i], products.at[i], 1));
}

/// The general kernels skip the blocks that the mask hides from all of a tile's rows.
template <class L>
__device__ __forceinline__ MaskOutline outline_of(const ScoreTerms& terms, std::int64_t batch, int head, int heads,
                                                  int row) {
  if constexpr (L::kGeneral)
    return terms.outline<ceil_div(L::kRows, kSquare)>(static_cast<int>(batch), head, heads, row);
  else return {};
}

/// Starts to copy one word for each column of a step.
template <int Columns, class Word>
__device__ __forceinline__ void load_words(Word (&shared)[Columns], const Word* global, int count) {
  for (int i = threadIdx.x; i < Columns; i += blockDim.x) ptx::copy_4_async(shared + i, global + i, i < count);
}

/// Rows that follow each other in a [batch, heads, length, dim] view.
template <class T>
__device__ __forceinline__ StridedRows<T> rows_from(const View& x, std::int64_t batch, int head,
                                                    std::int64_t position) {
  return {row_of<T>(x, batch, head, position), x.strides[2]};
}

/// Stores the first `rows` rows of a fragment. `staging` is 2 KiB of the warp's own.
template <class T, int Columns, class RowAt>
__device__ __forceinline__ void store_result(const Fragment<Columns>& x, char* staging, int rows, int columns,
                                             bool aligned, const RowAt& row_at) {
  if constexpr (kPieces<T> == 1) {
    if (aligned) return store_rows<T>(x, staging, columns, [&](int row) { return row < rows ? row_at(row) : nullptr; });
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (fragment_row(half) >= rows) continue;
    T* start = row_at(fragment_row(half)) + fragment_column();
#pragma unroll
    for (int i = 2 * half; i < x.kSize; i += 4) {
      const int left = columns - fragment_column() - x.offset(i);
      if (aligned && left > 0) {
        store_floats(start + x.offset(i), Floats<2>{x.at[i], x.at[i + 1]});
      } else {
        if (left > 0) start[x.offset(i)] = from_float<T>(x.at[i]);
        if (left > 1) start[x.offset(i) + 1] = from_float<T>(x.at[i + 1]);
      }
    }
  }
}

}  // namespace retape::detail::gpu::sm80
