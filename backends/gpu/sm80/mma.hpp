#pragma once

// A warp's products over shared tiles, on mma.sync.

#include <retape/backends/gpu/sm80/tile.hpp>

namespace retape::detail::gpu::sm80 {

namespace ptx {

/// Four 8 by 8 matrices; lanes 8i to 8i + 7 give the rows of matrix i.
template <bool Transposed>
__device__ __forceinline__ void load_matrices(std::uint32_t (&x)[4], std::uint32_t address) {
  if constexpr (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address));
}

/// d[16, 16] += a[16, 16] b[16, 16]
template <class T>
__device__ __forceinline__ void mma(float* d, const std::uint32_t* a, const std::uint32_t* b) {
#pragma unroll
  for (int half = 0; half < 2; ++half, d += 4, b += 2) {
    if constexpr (std::is_same_v<T, BFloat16>)
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    else
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

}  // namespace ptx

struct WarpProducts {
  static constexpr int kWarpsTogether = 1;
  static constexpr int kTileAlignment = 16;

  __device__ __forceinline__ static void publish_tiles() {}

  template <int Bands, class TileA, class TileB>
  __device__ __forceinline__ static void abt(Fragment<TileB::kRows> (&d)[Bands], const TileA& a, int first_row,
                                             const TileB& b) {
    using T = typename TileB::Element;
    const int lane = lane_id();
    const int a_offset = swizzled(first_row + lane % 16, lane / 16);
    const int b_offset = swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int band = 0; band < Bands; ++band) d[band].clear();
#pragma unroll
    for (int step = 0; step < TileB::kDim / 16; ++step) {
      std::uint32_t left[Bands][kPieces<T>][4];
#pragma unroll
      for (int band = 0; band < Bands; ++band) read<false>(left[band], a, a_offset, 16 * band, step);
#pragma unroll
      for (int column = 0; column < TileB::kRows; column += 16) {
        std::uint32_t right[kPieces<T>][4];
        read<false>(right, b, b_offset, column, step);
#pragma unroll
        for (int band = 0; band < Bands; ++band)
          multiply<T>(d[band].at + column / 2, left[band][0], left[band][kPieces<T> - 1], right);
      }
    }
  }

  /// The columns of b start at `panels`, a multiple of a panel, plus `within`.
  template <int Pieces, int Bands, int Columns, class T, class TileB>
  __device__ __forceinline__ static void add_ab(Fragment<Columns> (&d)[Bands],
                                                const Operand<T, TileB::kRows> (&a)[Bands], const TileB& b, int panels,
                                                int within) {
    const int b_offset = swizzled(lane_id() % 16, lane_id() / 16) + panels / kPanelColumns * TileB::kPanelBytes;
#pragma unroll
    for (int step = 0; step < TileB::kRows / 16; ++step) {
#pragma unroll
      for (int column = 0; column < Columns; column += 16) {
        std::uint32_t right[Pieces][4];
        read<true>(right, b, b_offset, 16 * step, (within + column) / 16);
#pragma unroll
        for (int band = 0; band < Bands; ++band)
          multiply<T>(d[band].at + column / 2, a[band].pieces[0].at + 4 * step,
                      a[band].pieces[Pieces - 1].at + 4 * step, right);
      }
    }
  }

 private:
  /// Reads a 16 by 16 block of each piece, by its first row and its number along the row.
  template <bool Transposed, int Pieces, class AnyTile>
  __device__ __forceinline__ static void read(std::uint32_t (&x)[Pieces][4], const AnyTile& tile, int lane_offset,
                                              int row, int step) {
    const std::uint32_t address = shared_address(&tile) + (lane_offset ^ (step % 4 * 32)) + row * kPanelRowBytes +
                                  step / 4 * AnyTile::kPanelBytes;
#pragma unroll
    for (int piece = 0; piece < Pieces; ++piece)
      ptx::load_matrices<Transposed>(x[piece], address + piece * AnyTile::kPieceBytes);
  }

  template <class T, int Pieces>
  __device__ __forceinline__ static void multiply(float* d, const std::uint32_t* high,
                                                  [[maybe_unused]] const std::uint32_t* low,
                                                  const std::uint32_t (&right)[Pieces][4]) {
    if constexpr (Pieces == 2) {
      ptx::mma<T>(d, low, right[0]);
      ptx::mma<T>(d, high, right[1]);
    }
    ptx::mma<T>(d, high, right[0]);
  }
};

}  // namespace retape::detail::gpu::sm80
