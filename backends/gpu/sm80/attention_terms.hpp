#pragma once

// The mask and the bias, rearranged for the tensor-core kernels. A pass before those cuts both into squares of 64 by 64
// scores, and stores each square in the order of the registers of four warps. Whatever the strides and the alignment
// were, a thread then reads its part of a square with one load for the mask and a few wide ones for the bias.

#include <optional>
#include <retape/backends/gpu/sm80/attention_tiles.hpp>
#include <retape/backends/gpu/sm80/fragment.hpp>

namespace retape::detail::gpu {

inline constexpr int kSquare = 64, kSquareThreads = 128;
/// The bits of a square's summary.
inline constexpr unsigned kSomeVisible = 1, kSomeHidden = 2;

/// Numbers the squares. A stride is 0 where the tensor is broadcast.
struct SquareStrides {
  int batch, head, row, column;
};

/// Summarises a mask over a tile of rows, with one bit for each of 32 runs of 2^shift columns. `hidden` marks runs in
/// which no score is visible, and `mixed` runs in which any score is hidden.
struct MaskOutline {
  unsigned hidden = 0, mixed = 0;
  int shift = 7;

  __device__ __forceinline__ bool hides_all(int column) const { return (hidden >> (column >> shift) & 1) != 0; }
  __device__ __forceinline__ bool hides_some(int column) const { return (mixed >> (column >> shift) & 1) != 0; }
};

/// Walks blocks of `Width` columns from the last to the first, past those that the mask hides.
template <int Width>
struct VisibleBlocks {
  MaskOutline outline;

  /// The last visible block before `block`, or -1. The caller checks the result against its own range.
  __device__ __forceinline__ int before(int block) const {
    for (--block; outline.hidden != 0 && block >= 0 && outline.hides_all(block * Width);) --block;
    return block;
  }
  __device__ __forceinline__ int count(int begin, int end) const {
    if (outline.hidden == 0) return end - begin;
    int visible = 0;
#pragma unroll 1
    for (int block = begin; block < end; ++block) visible += outline.hides_all(block * Width) ? 0 : 1;
    return visible;
  }
};

__device__ __forceinline__ MaskOutline uniform(const MaskOutline& x) {
  return {static_cast<unsigned>(uniform(x.hidden)), static_cast<unsigned>(uniform(x.mixed)), uniform(x.shift)};
}

/// A position in the matrix of scores, or in its transpose. The row is any of the calling warp's 16.
struct TermSite {
  int batch, head, row, column;

  __device__ __forceinline__ std::int64_t square(const SquareStrides& strides) const {
    return batch * strides.batch + head * strides.head + (row >> 6) * strides.row + (column >> 6) * strides.column;
  }
  __device__ __forceinline__ int thread() const { return (row & 48) * 2 + lane_id(); }
  /// The first of the thread's 32 elements in the square.
  __device__ __forceinline__ int element() const { return (column & 63) >> 1; }
};

/// Bit i % 32 of word i / 32 is set if element i of a fragment is visible.
template <int Columns>
struct MaskBits {
  std::uint32_t words[ceil_div(Columns, kSquare)];

  __device__ __forceinline__ void hide(Fragment<Columns>& scores) const {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i)
      if ((words[i / 32] >> (i % 32) & 1) == 0) scores.at[i] = -INFINITY;
  }
};

struct ScoreTerms {
  const std::uint32_t* mask = nullptr;  // [squares, threads]
  const std::uint8_t* summaries = nullptr;
  const uint4* bias = nullptr;  // [squares, loads, threads]
  bool f32_bias = false;
  SquareStrides mask_strides{}, bias_strides{};
  int column_squares = 0, outline_shift = 7;

  /// The outline over `Squares` squares of rows from `row` on, and `heads` heads from `head` on. The whole warp calls
  /// it.
  template <int Squares>
  __device__ __forceinline__ MaskOutline outline(int batch, int head, int heads, int row) const {
    if (mask == nullptr) return {0, 0, outline_shift};
    const int first = lane_id() << (outline_shift - 6), end = min(first + (1 << (outline_shift - 6)), column_squares);
    unsigned summary = 0;
#pragma unroll 1
    for (int left = mask_strides.head == 0 ? 1 : heads; left > 0; --left) {
      const std::uint8_t* at = summaries + TermSite{batch, head + left - 1, row, 0}.square(mask_strides);
#pragma unroll 1
      for (int column = first; column < end; column += 2) {
        const int second = min(column + 1, end - 1);
#pragma unroll
        for (int i = 0; i < 2 * Squares; ++i)
          summary |= at[i / 2 * mask_strides.row + (i % 2 == 0 ? column : second) * mask_strides.column];
      }
    }
    return {static_cast<unsigned>(ballot((summary & kSomeVisible) == 0)),
            static_cast<unsigned>(ballot((summary & kSomeHidden) != 0)), outline_shift};
  }

  template <int Columns>
  __device__ __forceinline__ void load(MaskBits<Columns>& bits, TermSite site) const {
    const std::uint32_t* at = mask + site.square(mask_strides) * kSquareThreads + site.thread();
#pragma unroll
    for (int i = 0; i < ceil_div(Columns, kSquare); ++i)
      bits.words[i] = at[i * mask_strides.column * kSquareThreads] >> (Columns < kSquare ? site.element() : 0);
  }

  /// Loads a 16-bit bias, or the first half of an f32 bias, for add_bias(). Calling this early hides the latency.
  template <int Columns>
  __device__ __forceinline__ void load(PackedFragment<Columns>& fetched, TermSite site) const {
    const uint4* at = first_load<Columns>(site);
    const uint4* beyond_four = at + (f32_bias ? 4 : 4 * bias_strides.column) * kSquareThreads;
#pragma unroll
    for (int i = 0; i < Columns / 16; ++i) load_four(fetched, i, (i < 4 ? at : beyond_four) + i % 4 * kSquareThreads);
  }

  /// scores = scores * factor + bias
  template <class T, int Columns>
  __device__ __forceinline__ void add_bias(Fragment<Columns>& scores, float factor, PackedFragment<Columns>& fetched,
                                           TermSite site) const {
    if constexpr (sizeof(T) == 2) {
      if (!f32_bias) {
#pragma unroll
        for (int i = 0; i < scores.kSize; ++i)
          scores.at[i] = fmaf(scores.at[i], factor, Pack<T, 2>{fetched.at[i / 2]}[i % 2]);
        return;
      }
    }
    const uint4* rest =
        first_load<Columns>(site) + (Columns > kSquare ? 8 * bias_strides.column : Columns / 16) * kSquareThreads;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores.at[i] = fmaf(scores.at[i], factor, __uint_as_float(fetched.at[i % fetched.kSize]));
      if (i < fetched.kSize && i % 4 == 3) load_four(fetched, i / 4, rest + i / 4 * kSquareThreads);
    }
  }

 private:
  template <int Columns>
  __device__ __forceinline__ const uint4* first_load(TermSite site) const {
    const int loads = f32_bias ? 8 : 4, skipped = Columns < kSquare ? site.element() * loads >> 5 : 0;
    return bias + (site.square(bias_strides) * loads + skipped) * kSquareThreads + site.thread();
  }
  template <int Columns>
  __device__ __forceinline__ static void load_four(PackedFragment<Columns>& to, int i, const uint4* from) {
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.at[4 * i]), "=r"(to.at[4 * i + 1]), "=r"(to.at[4 * i + 2]), "=r"(to.at[4 * i + 3])
                 : "l"(from));
  }
};

/// A 16-bit bias for load_in_place(), where rearranging would not pay: each element is read at most twice, or the
/// scores are few. Those few are copied if their rows do not consist of aligned pairs.
class BiasInPlace {
 public:
  explicit BiasInPlace(const View& bias);

  View view;  // absent if the bias is better rearranged

 private:
  std::optional<Buffer> copy_;
};

/// As ScoreTerms::load, from the bias itself. Queries are the rows.
template <int Columns>
__device__ __forceinline__ void load_in_place(PackedFragment<Columns>& fetched, const View& bias, TermSite site) {
  const int column = site.column + fragment_column(), left = static_cast<int>(bias.shape[3]) - column;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min((site.row & ~15) + fragment_row(half), static_cast<int>(bias.shape[2]) - 1);
    const auto* pairs =
        reinterpret_cast<const std::uint32_t*>(row_of<std::uint16_t>(bias, site.batch, site.head, row) + column);
#pragma unroll
    for (int i = 0; i < Columns / 8; ++i) fetched.at[2 * i + half] = 8 * i < left ? pairs[4 * i] : 0;
  }
}

/// Rearranges a call's mask and bias and owns the copies, for a kernel whose rows are the given side and whose tiles
/// are up to `tile` long. The pointers in `terms` stay null unless can_arrange_terms().
class ArrangedTerms {
 public:
  ArrangedTerms(const AttentionArgs& args, TileOrder::Side rows, int tile);

  ScoreTerms terms;

 private:
  std::optional<Buffer> mask_, bias_;
};

/// False for packed sequences, whose tiles do not start at squares, and where padding would waste much memory.
bool can_arrange_terms(const AttentionArgs& args, int tile);

}  // namespace retape::detail::gpu
