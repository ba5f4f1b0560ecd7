#include <cstring>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/primitives.hpp>
#include <retape/backends/cpu/spans.hpp>
#include <utility>

namespace retape::detail::cpu {
namespace {

constexpr std::int64_t kShortRun = 16;
constexpr std::int64_t kTileSide = 64, kTileSize = kTileSide * kTileSide;

TileView transposed(const TileView& tile) { return {tile.data, tile.dtype, tile.row_stride, tile.column_stride}; }

template <class T>
void copy_rows(const TileView& out, const TileView& in, std::int64_t columns, std::int64_t rows) {
  const std::int64_t stride = in.column_stride;
  for (std::int64_t row = 0; row < rows; ++row) {
    T* to = static_cast<T*>(out.data) + row * out.row_stride;
    const T* from = static_cast<const T*>(in.data) + row * in.row_stride;
    if (stride == 1) {
      move_bytes(to, from, columns * sizeof(T));
    } else if (stride == -1) {
#pragma omp simd
      for (std::int64_t i = 0; i < columns; ++i) to[i] = from[-i];
    } else if (stride == 0) {
      fill_dense(to, *from, columns);
    } else {
#pragma GCC unroll 4
      for (std::int64_t i = 0; i < columns; ++i) to[i] = from[i * stride];
    }
  }
}

/// For rows of kMove to 2 kMove bytes, where a call for each would cost more than the copy: two moves that overlap.
template <class T, std::size_t kMove>
void copy_short_rows(const TileView& out, const TileView& in, std::int64_t columns, std::int64_t rows) {
  constexpr std::int64_t kCount = kMove / sizeof(T);
  if constexpr (kMove < 64) {
    if (columns > 2 * kCount) return copy_short_rows<T, 2 * kMove>(out, in, columns, rows);
  }
  constexpr std::int64_t kPiece = std::min<std::int64_t>(kCount, 16 / sizeof(T));  // which fits any vector register
  const std::int64_t last = columns - kCount, out_stride = out.row_stride, in_stride = in.row_stride;
  T* to = static_cast<T*>(out.data);
  const T* from = static_cast<const T*>(in.data);
  auto copy = [=](auto repeats) mutable {
    for (; rows > 0; --rows, to += out_stride, from += in_stride) {
      [[maybe_unused]] const T value = *from;
#pragma GCC unroll 8
      for (std::int64_t i = 0; i < 2 * kCount; i += kPiece) {
        const std::int64_t column = i < kCount ? i : last + i - kCount;
        std::array<T, kPiece> piece;
        if constexpr (repeats) piece.fill(value);
        else std::memcpy(piece.data(), from + column, sizeof piece);
        std::memcpy(to + column, piece.data(), sizeof piece);
      }
    }
  };
  in.column_stride == 0 ? copy(std::true_type{}) : copy(std::false_type{});
}

/// For a layout in which the output runs along axis 0 and the input along axis 1. Going through a small buffer, both
/// are walked in whole cache lines, and strides that are powers of two do not compete for one set of the cache.
void transpose(const View& out, const View& in, const Layout<2>& layout, std::int64_t elements) {
  const std::int64_t width = layout.sizes[0], height = layout.sizes[1];
  const std::int64_t tile_width = std::min(width, kTileSize / std::min(height, kTileSide));
  const std::int64_t tile_height = std::min(height, kTileSize / tile_width);
  const std::int64_t across = ceil_div(width, tile_width), down = ceil_div(height, tile_height);
  const std::int64_t tiles = elements / (width * height) * across * down;
  parallel_for(tiles, grain_for(tile_width * tile_height), [&](std::int64_t begin, std::int64_t end) {
    std::array<Block, kTileSize / Block::kSize> buffer;
    for (std::int64_t tile = begin; tile < end; ++tile) {
      const std::int64_t column = tile % across * tile_width, row = tile / across % down * tile_height;
      const std::int64_t columns = std::min(tile_width, width - column), rows = std::min(tile_height, height - row);
      const auto offsets = layout.offsets((tile / (across * down) * height + row) * width + column);
      TileView source = tile_at(in, layout, offsets, 1);
      if (std::min(columns, rows) >= kShortRun) {
        const TileView staged{buffer.data(), out.dtype, rows, 1};
        convert_tile(transposed(staged), transposed(std::exchange(source, staged)), rows, columns);
      }
      convert_tile(tile_at(out, layout, offsets, 0), source, columns, rows);
    }
  });
}

/// For a layout whose innermost axes are all tiny, as in a pixel shuffle. A table holds the offsets within one cell,
/// which is those axes together. False, with nothing done, for other layouts.
bool copy_cells(const View& out, const View& in, const Layout<2>& layout) {
  constexpr std::int64_t kLargestCell = 256;
  const bool is_tiny = std::max(layout.sizes[0], layout.sizes[1]) < kShortRun ||
                       (layout.strides[1][1] == 1 && layout.sizes[0] * layout.sizes[1] <= kLargestCell);
  if (out.dtype != in.dtype || layout.rank < 3 || !is_tiny) return false;
  int axes = 0;
  std::int64_t cell = 1;
  while (axes + 1 < layout.rank && cell * layout.sizes[axes] <= kLargestCell) cell *= layout.sizes[axes++];
  std::array<Layout<2>::Offsets, kLargestCell> table;
  for (std::int64_t i = 0; i < cell; ++i) table[i] = layout.offsets(i);
  Layout<2> cells{layout.rank - axes};
  std::copy(layout.sizes.begin() + axes, layout.sizes.end(), cells.sizes.begin());
  std::copy(layout.strides.begin() + axes, layout.strides.end(), cells.strides.begin());
  parallel_for(out.shape.numel() / cell, grain_for(cell), [&](std::int64_t begin, std::int64_t end) {
    with_type(out.dtype, [&]<class T>(T) {
      for_each_run(cells, begin, end, end, [&](const auto& offsets, std::int64_t count) {
        T* to = out.as<T>() + offsets[0];
        const T* from = in.as<T>() + offsets[1];
        for (; count > 0; --count, to += cells.strides[0][0], from += cells.strides[0][1])
          for (std::int64_t i = 0; i < cell; ++i) to[table[i][0]] = from[table[i][1]];
      });
    });
  });
  return true;
}

/// For a layout in which both views run along axis 0.
void copy_tiles(const View& out, const View& in, Layout<2> layout, std::int64_t elements) {
  const std::int64_t width = std::max<std::int64_t>(layout.sizes[0], 1);
  // If axes 0 and 1 are both short, a tile over them is mostly overhead. Tiles then span axes 0 and 2, and an inner
  // loop steps along axis 1.
  const bool skips_axis =
      layout.rank > 2 && elements > 0 && width <= kTileSide && layout.sizes[1] < std::min(kShortRun, layout.sizes[2]);
  const std::int64_t repeats = skips_axis ? layout.sizes[1] : 1;
  const auto steps = layout.strides[1];
  if (skips_axis) {
    std::shift_left(layout.sizes.begin() + 1, layout.sizes.end(), 1);
    std::shift_left(layout.strides.begin() + 1, layout.strides.end(), 1);
    --layout.rank;
  }
  // Elements that lie apart cost up to a cache line each.
  const std::int64_t cost = std::clamp<std::int64_t>(layout.rank > 1 ? kShortRun / width : layout.strides[0][0], 1, 8);
  parallel_for(elements / repeats, grain_for(cost * repeats), [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t most = width < kShortRun || skips_axis ? kTileSize / repeats : end;
    for_each_tile(layout, begin, end, most, [&](auto offsets, std::int64_t columns, std::int64_t rows) {
      for (std::int64_t i = 0; i < repeats; ++i, offsets[0] += steps[0], offsets[1] += steps[1])
        convert_tile(tile_at(out, layout, offsets, 0), tile_at(in, layout, offsets, 1), columns, rows);
    });
  });
}

}  // namespace

void convert_tile(const TileView& out, const TileView& in, std::int64_t columns, std::int64_t rows) {
  if (out.is_one_run(columns, rows) && in.is_one_run(columns, rows)) {
    convert_run(out.data, out.dtype, out.column_stride, in.data, in.dtype, in.column_stride, columns * rows);
  } else if (out.dtype == in.dtype && out.column_stride == 1 && (in.column_stride == 0 || in.column_stride == 1) &&
             columns > 1 && columns * size_of(in.dtype) <= 128) {
    with_type(out.dtype, [&]<class T>(T) { copy_short_rows<T, 2 * sizeof(T)>(out, in, columns, rows); });
  } else if (columns < kShortRun && rows > columns) {
    convert_tile(transposed(out), transposed(in), rows, columns);
  } else if (out.dtype == in.dtype && out.column_stride == 1) {
    with_type(out.dtype, [&]<class T>(T) { copy_rows<T>(out, in, columns, rows); });
  } else {
    for (std::int64_t row = 0; row < rows; ++row)
      convert_run(out.row(row), out.dtype, out.column_stride, in.row(row), in.dtype, in.column_stride, columns);
  }
}

void CpuPrimitives::copy(const View& out, const View& in) {
  auto layout = coalesce(out, in);
  const std::int64_t elements = out.shape.numel();
  if (elements > 0 && copy_cells(out, in, layout)) return;
  int densest = 0;  // the axis along which the input lies closest together
  for (int axis = 1; axis < layout.rank; ++axis)
    if (layout.strides[axis][1] > 0 && layout.strides[axis][1] < layout.strides[densest][1]) densest = axis;
  if (densest != 0 && elements > 0) {
    std::swap(layout.sizes[1], layout.sizes[densest]);
    std::swap(layout.strides[1], layout.strides[densest]);
    if (!copy_cells(out, in, layout)) transpose(out, in, layout, elements);
    return;
  }
  copy_tiles(out, in, layout, elements);
}

void CpuPrimitives::copy_each(const View& out, std::int64_t step, const View& in, std::span<void* const> sources) {
  // With a small step, neighbouring sources write to the same cache lines, so each thread takes a long run of sources.
  // If that leaves only one run, this loop is serial and copy() can use all the threads.
  const std::int64_t grain = std::max(grain_for(out.shape.numel()), 2 * kShortRun / std::max<std::int64_t>(step, 1));
  parallel_for(std::ssize(sources), grain, [&](std::int64_t begin, std::int64_t end) {
    View to = out, from = in;
    for (std::int64_t i = begin; i < end; ++i) {
      to.data = element(out, i * step);
      from.data = sources[i];
      copy(to, from);
    }
  });
}

}  // namespace retape::detail::cpu
