#pragma once

#include <algorithm>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/parallel.hpp>
#include <retape/core/interfaces/layout.hpp>
#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::cpu {

class CpuPrimitives final : public Primitives {
 public:
  // elementwise.cpp
  void fill(const View& out, Scalar value) override;
  void unary(UnaryOp op, const View& out, const View& x) override;
  void unary_backward(UnaryOp op, const View& dx, const View& dy, const View& saved) override;
  void binary(BinaryOp op, const View& out, const Operand& a, const Operand& b) override;
  void compare(CompareOp op, const View& out, const View& a, const Operand& b) override;
  void where(const View& out, const View& condition, const Operand& a, const Operand& b) override;
  void arange(const View& out, Scalar start, Scalar step) override;
  void random(RandomKind kind, const View& out, RandomKey key, Scalar a, Scalar b) override;
  void dropout(const View& out, const View& x, RandomKey key, double p) override;
  // copy.cpp
  void copy(const View& out, const View& in) override;
  void copy_each(const View& out, std::int64_t step, const View& in, std::span<void* const> sources) override;
  // reductions.cpp
  void reduce(ReduceOp op, const View& out, const View& in, bool accumulate) override;
  void cumsum(const View& out, const View& in, bool reverse) override;
  bool holds(const View& condition, std::string_view message) override;
  void recur(const View& out, const View& factors, const View& terms, bool reverse) override;
  // sort.cpp
  bool kth_smallest(const View& indices, const View& in, std::int64_t k) override;
  void topk(const View& values, const View& indices, const View& in, bool largest) override;
  void search(const View& places, const View& sorted, const View& values, bool right) override;
  // indexing.cpp
  void gather(const View& out, const View& source, const View& index, int axis) override;
  void scatter_add(const View& out, const View& source, const View& index, int axis) override;
  void scatter(std::initializer_list<Scattered> pairs, const View& index, int axis) override;
  void scatter_with(BinaryOp op, const View& out, const View& source, const View& index, int axis) override;
  void take_rows(const View& rows, const View& table, const View& ids) override;
  void add_rows(const View& table, const View& rows, const View& ids) override;
  // gemm.cpp
  void gemm(const GemmArgs& args) override;
};

/// Walks elements [begin, end) of a layout in tiles of at most `most` elements: body(offsets, columns, rows). A tile is
/// a part of the innermost axis, or several whole rows along the next.
template <std::size_t N, class Body>
void for_each_tile(const Layout<N>& layout, std::int64_t begin, std::int64_t end, std::int64_t most, const Body& body) {
  const std::int64_t width = layout.sizes[0], height = layout.sizes[1];
  while (begin < end) {
    const std::int64_t room = std::min(end - begin, most), columns = std::min(room, width - begin % width);
    const bool several = layout.rank > 1 && columns == width && room >= 2 * width;
    const std::int64_t rows = several ? std::min(room / width, height - begin / width % height) : 1;
    body(layout.offsets(begin), columns, rows);
    begin += columns * rows;
  }
}

/// The same along the innermost axis alone: body(offsets, count), with count <= longest.
template <std::size_t N, class Body>
void for_each_run(const Layout<N>& layout, std::int64_t begin, std::int64_t end, std::int64_t longest,
                  const Body& body) {
  for_each_tile(layout, begin, end, longest, [&](auto offsets, std::int64_t columns, std::int64_t rows) {
    for (std::int64_t row = 0; row < rows; ++row) {
      body(offsets, columns);
      for (std::size_t view = 0; view < N; ++view) offsets[view] += layout.strides[1][view];
    }
  });
}

/// The tile that starts at `offsets` in `view`, which is the layout's view number `which`.
template <std::size_t N>
TileView tile_at(const View& view, const Layout<N>& layout, const std::array<std::int64_t, N>& offsets,
                 std::size_t which) {
  return {view.as<std::byte>() + offsets[which] * static_cast<std::int64_t>(size_of(view.dtype)), view.dtype,
          layout.strides[0][which], layout.strides[1][which]};
}

}  // namespace retape::detail::cpu
