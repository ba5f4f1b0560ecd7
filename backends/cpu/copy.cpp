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
      std::memmove(to, from, columns * sizeof(T));
    } else if (stride == 0) {
      const T value = *from;
#pragma omp simd
      for (std::int64_t i = 0; i < columns; ++i) to[i] = value;
    } else {
#pragma GCC unroll 4
      for (std::int64_t i = 0; i < columns; ++i) to[i] = from[i * stride];
    }
  }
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
  if (out.dtype != in.dtype || layout.rank < 3 || std::max(layout.sizes[0], layout.sizes[1]) >= kShortRun) return false;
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

}  // namespace

void convert_tile(const TileView& out, const TileView& in, std::int64_t columns, std::int64_t rows) {
  if (out.is_one_run(columns, rows) && in.is_one_run(columns, rows)) {
    convert_run(out.data, out.dtype, out.column_stride, in.data, in.dtype, in.column_stride, columns * rows);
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
    return transpose(out, in, layout, elements);
  }
  parallel_for(elements, kGrain, [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t most = layout.sizes[0] < kShortRun ? kTileSize : end;
    for_each_tile(layout, begin, end, most, [&](const auto& offsets, std::int64_t columns, std::int64_t rows) {
      convert_tile(tile_at(out, layout, offsets, 0), tile_at(in, layout, offsets, 1), columns, rows);
    });
  });
}

void CpuPrimitives::copy_each(const View& out, std::int64_t step, const View& in, std::span<void* const> sources) {
  parallel_for(std::ssize(sources), grain_for(out.shape.numel()), [&](std::int64_t begin, std::int64_t end) {
    View to = out, from = in;
    for (std::int64_t i = begin; i < end; ++i) {
      to.data = element(out, i * step);
      from.data = sources[i];
      copy(to, from);
    }
  });
}

}  // namespace retape::detail::cpu
