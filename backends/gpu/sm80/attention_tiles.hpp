#pragma once

// How the tensor-core kernels cut attention into tiles, and which of those are visible.

#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/attention/views.hpp>

namespace retape::detail::gpu {

struct Range {
  int begin = 0, end = 0;

  constexpr int size() const { return end - begin; }
};

/// The visible part of a score matrix: row r sees column c if r + low <= c <= r + high.
struct Band {
  int rows, columns, low, high;

  static constexpr Band of_queries(const Sequence& s) {
    return {static_cast<int>(s.queries), static_cast<int>(s.keys), static_cast<int>(s.low), static_cast<int>(s.high)};
  }
  /// The transpose, in which keys are the rows.
  static constexpr Band of_keys(const Sequence& s) {
    const Band band = of_queries(s);
    return {band.columns, band.rows, -band.high, -band.low};
  }

  /// The band as seen from one of its rows.
  constexpr Band from(int row) const { return {rows - row, columns, low + row, high + row}; }

  /// The columns that the first `height` rows see.
  constexpr Range seen(int height) const {
    const Range range{std::max(low, 0), std::min(std::min(rows, height) + high, columns)};
    return rows > 0 && range.begin < range.end ? range : Range{};
  }
  /// The same in blocks of `width` columns.
  constexpr Range blocks(int height, int width) const {
    const Range range = seen(height);
    return {range.begin / width, ceil_div(range.end, width)};
  }
  /// Whether a tile needs no mask.
  constexpr bool covers(int height, int column, int width) const {
    return height <= rows && column >= height - 1 + low && column + width <= std::min(high + 1, columns);
  }
};

struct TileIndex {
  int sequence, head;
  int first_row;  // within the sequence; a packed batch has some tiles that start beyond its end
};

/// Numbers the tiles of rows of all sequences and heads, in the order in which they should run.
struct TileOrder {
  enum class Side : std::uint8_t { queries, keys };

  const std::int64_t* offsets;
  int sequences, heads, length;
  int height;  // of a tile
  int fold;    // query heads that share a tile, and so rows for each position
  int tiles;   // of a sequence, or of the whole batch if it is packed
  int cohort = 1;
  bool descending = false;

  TileOrder(const AttentionArgs& args, Side side, int tile_height, int heads_folded = 1)
      : offsets(side == Side::queries ? args.visibility.query_offsets : args.visibility.key_offsets),
        sequences(static_cast<int>(args.visibility.sequences())),
        heads(static_cast<int>((side == Side::queries ? args.q : args.k).shape[1] / heads_folded)),
        length(static_cast<int>((side == Side::queries ? args.q : args.k).shape[2])),
        height(tile_height),
        fold(heads_folded),
        tiles(offsets != nullptr ? length * fold / height + sequences : ceil_div(length * fold, height)) {
    if (!args.visibility.causal || args.visibility.window > 0 || offsets != nullptr) return;
    // Causal tiles differ in cost, so the longest go first. They are ordered within cohorts: as many heads as fit the
    // L2 cache together.
    constexpr std::int64_t kCacheBytes = 16 << 20;
    const std::int64_t streamed_bytes = side == Side::queries ? 4 : 8;
    const std::int64_t head_bytes = args.k.shape[2] * args.k.shape[3] * streamed_bytes;
    const std::int64_t cohorts = ceil_div(std::int64_t{sequences} * heads * head_bytes, kCacheBytes);
    cohort = static_cast<int>(ceil_div(std::int64_t{sequences} * heads, cohorts));
    descending = side == Side::queries;
  }

  /// The tiles of one head.
  constexpr int slots() const { return offsets != nullptr ? tiles : sequences * tiles; }
  constexpr int count() const { return heads * slots(); }

  /// The number of a sequence's first tile. Each packed sequence starts a new tile; allowing one spare tile for each
  /// sequence avoids a prefix sum over the earlier ones.
  __device__ __forceinline__ int first_slot(int sequence) const {
    if (offsets == nullptr) return sequence * tiles;
    return static_cast<int>(std::clamp<std::int64_t>(offsets[sequence], 0, length)) * fold / height + sequence;
  }

  __device__ __forceinline__ TileIndex operator[](int index) const {
    if (offsets != nullptr) {
      const int slot = index % tiles;
      int sequence = 0;
      for (int beyond = sequences; beyond - sequence > 1;) {
        const int middle = (sequence + beyond) / 2;
        if (first_slot(middle) <= slot) sequence = middle;
        else beyond = middle;
      }
      return {sequence, index / tiles, std::max(slot - first_slot(sequence), 0) * height};
    }
    const int first = index / (cohort * tiles) * cohort;
    const int members = std::min(cohort, sequences * heads - first);
    const int within = index - first * tiles;
    const int member = first + within % members;
    const int tile = within / members;
    return {member / heads, member % heads, (descending ? tiles - 1 - tile : tile) * height};
  }
};

/// Reports lengths or offsets that are out of range. The whole block calls it.
__device__ __forceinline__ bool sequences_are_valid(const Visibility& visibility, const BadIndexFlag& flag) {
  if (visibility.key_lengths == nullptr && visibility.query_offsets == nullptr) return true;
  bool valid = true;
  for (std::int64_t i = threadIdx.x; i < visibility.sequences(); i += blockDim.x) valid &= visibility.sequence(i).valid;
  if (!valid) flag.report();
  return __syncthreads_and(valid) != 0;
}

}  // namespace retape::detail::gpu
