#pragma once

// Shared tiles and a warp's products over them, on mma.sync.
// An f32 value is scaled into f16's range and split into two f16 pieces, high and low; a product is then
// low high + high low + high high, which keeps 22 bits.

#include <retape/backends/gpu/sm80/fragment.hpp>

namespace retape::detail::gpu::sm80 {

template <class T>
inline constexpr int kPieces = std::is_same_v<T, float> ? 2 : 1;

namespace ptx {

/// Writes zeros unless `present`.
__device__ __forceinline__ void copy_16_async(void* shared, const void* global, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(present ? 16 : 0)
               : "memory");
}
__device__ __forceinline__ void copy_4_async(void* shared, const void* global, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(present ? 4 : 0)
               : "memory");
}
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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

/// The power of two in whose multiples values up to `largest` are counted, so that they stay below 2^15.
__device__ __forceinline__ float unit_for(float largest) {
  return __int_as_float((std::clamp(__float_as_int(largest) >> 23, 15, 254) - 14) << 23);
}
/// Exact for a power of two.
__device__ __forceinline__ float inverse_of(float unit) { return __int_as_float((254 << 23) - __float_as_int(unit)); }

__device__ __forceinline__ void split_pair(float a, float b, std::uint32_t& high, std::uint32_t& low) {
  high = narrow_pair<Half>(a, b);
  const Pack<Half, 2> rounded{high};
  low = narrow_pair<Half>(a - rounded[0], b - rounded[1]);
}

template <class T>
struct StridedRows {
  T* first;
  std::int64_t stride;

  __device__ __forceinline__ T* operator()(int row) const { return first + row * stride; }
};

template <class T, int Rows, int Dim, int Threads>
struct alignas(16) Tile {
  using Element = T;
  static constexpr int kRows = Rows;
  static constexpr int kDim = Dim;
  static constexpr int kPanelBytes = Rows * kPanelRowBytes;
  static constexpr int kPieceBytes = Rows * Dim * 2;
  char bytes[kPieces<T> * kPieceBytes];

  /// Starts to copy `rows` by `columns` elements, and zeroes the rest. f32 values wait for split() as they are.
  template <class RowAt>
  __device__ __forceinline__ void load(const RowAt& row_at, int rows, int columns, bool aligned) {
    if (!aligned) return load_by_element(row_at, rows, columns);
    const T* source = nullptr;
    for_own_chunks([&](char* chunk, int pass, int row, int column) {
      if constexpr (std::is_same_v<RowAt, StridedRows<T>>)
        source = pass == 0 ? row_at(row) + column : source + kPassRows * row_at.stride;
      else source = row_at(row) + column;
#pragma unroll
      for (int piece = 0; piece < kPieces<T>; ++piece)
        ptx::copy_16_async(chunk + piece * kPieceBytes, source + 4 * piece, row < (column < columns ? rows : 0));
    });
  }

  /// Each thread splits what it loaded itself, so this needs no barrier before it.
  __device__ __forceinline__ void split([[maybe_unused]] float unit) {
    if constexpr (kPieces<T> == 2) {
      const float factor = inverse_of(unit);
      for_own_chunks([&](char* chunk, int, int, int) {
        const float4 a = *reinterpret_cast<float4*>(chunk);
        const float4 b = *reinterpret_cast<float4*>(chunk + kPieceBytes);
        uint4 high;
        uint4 low;
        split_pair(a.x * factor, a.y * factor, high.x, low.x);
        split_pair(a.z * factor, a.w * factor, high.y, low.y);
        split_pair(b.x * factor, b.y * factor, high.z, low.z);
        split_pair(b.z * factor, b.w * factor, high.w, low.w);
        *reinterpret_cast<uint4*>(chunk) = high;
        *reinterpret_cast<uint4*>(chunk + kPieceBytes) = low;
      });
    }
  }

  /// Reads a 16 by 16 block of each piece, by its first row and its number along the row.
  template <bool Transposed, int Pieces>
  __device__ __forceinline__ void read(std::uint32_t (&x)[Pieces][4], int lane_offset, int row, int step) const {
    const std::uint32_t address =
        shared_address(bytes) + (lane_offset ^ (step % 4 * 32)) + row * kPanelRowBytes + step / 4 * kPanelBytes;
#pragma unroll
    for (int piece = 0; piece < Pieces; ++piece)
      ptx::load_matrices<Transposed>(x[piece], address + piece * kPieceBytes);
  }

 private:
  static constexpr int kRowChunks = Dim / 8;
  static constexpr int kPassRows = Threads / kRowChunks;

  __device__ __forceinline__ char* chunk_at(int row, int chunk) {
    return bytes + chunk / 8 * kPanelBytes + swizzled(row, chunk % 8);
  }

  template <class F>
  __device__ __forceinline__ void for_own_chunks(const F& function) {
    const int chunk = threadIdx.x % kRowChunks;
    const int first = threadIdx.x / kRowChunks;
#pragma unroll
    for (int row = 0; row < Rows; row += kPassRows)
      function(chunk_at(first + row % 8, chunk) + row / 8 * 8 * kPanelRowBytes, row / kPassRows, first + row, chunk * 8);
  }

  template <class RowAt>
  __device__ __forceinline__ void load_by_element(const RowAt& row_at, int rows, int columns) {
    const int chunk = threadIdx.x % kRowChunks;
#pragma unroll 1
    for (int row = threadIdx.x / kRowChunks; row < Rows; row += kPassRows) {
      const T* source = row_at(row) + chunk * 8;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        reinterpret_cast<T*>(chunk_at(row, chunk) + i / kPackSize<T> * kPieceBytes)[i % kPackSize<T>] =
            row < rows && chunk * 8 + i < columns ? source[i] : T{};
    }
  }
};

/// Runs `compute` on each step's tiles while the next step's are loading into the other stage.
template <class Load, class Split, class Compute>
__device__ __forceinline__ void stream_tiles(int steps, const Load& load, const Split& split, const Compute& compute) {
#pragma unroll 1
  for (int step = -1; step < steps; ++step) {
    if (step >= 0) {
      ptx::wait_for_copies();
      split(step, step & 1);
      __syncthreads();
    }
    if (step + 1 < steps) load(step + 1, (step + 1) & 1);
    if (step >= 0) compute(step, step & 1);
  }
}

/// d = a[first_row : first_row + 16 Bands] bᵀ
template <int Bands, class TileA, class TileB>
__device__ __forceinline__ void multiply_abt(Fragment<TileB::kRows> (&d)[Bands], const TileA& a, int first_row,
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
    for (int band = 0; band < Bands; ++band) a.template read<false>(left[band], a_offset, 16 * band, step);
#pragma unroll
    for (int column = 0; column < TileB::kRows; column += 16) {
      std::uint32_t right[kPieces<T>][4];
      b.template read<false>(right, b_offset, column, step);
#pragma unroll
      for (int band = 0; band < Bands; ++band) {
        if constexpr (kPieces<T> == 2) {
          ptx::mma<T>(d[band].at + column / 2, left[band][1], right[0]);
          ptx::mma<T>(d[band].at + column / 2, left[band][0], right[1]);
        }
        ptx::mma<T>(d[band].at + column / 2, left[band][0], right[0]);
      }
    }
  }
}

/// A fragment as the left operand of a product.
template <class T, int Columns>
struct Operand {
  PackedFragment<Columns> pieces[kPieces<T>];
  float units[2];

  /// For values in [0, 1].
  __device__ __forceinline__ void set_weights(const Fragment<Columns>& x) {
    units[0] = units[1] = 0x1p-14F;
    convert(x);
  }
  __device__ __forceinline__ void set(const Fragment<Columns>& x) {
    if constexpr (kPieces<T> == 2) {
      float largest[2] = {};
#pragma unroll
      for (int i = 0; i < x.kSize; ++i) largest[x.half(i)] = fmaxf(largest[x.half(i)], fabsf(x.at[i]));
#pragma unroll
      for (int half = 0; half < 2; ++half) units[half] = unit_for(across_row(largest[half], Max{}));
    }
    convert(x);
  }

 private:
  __device__ __forceinline__ void convert(const Fragment<Columns>& x) {
    if constexpr (kPieces<T> == 2) {
#pragma unroll
      for (int i = 0; i < x.kSize; i += 2) {
        const float factor = inverse_of(units[x.half(i)]);
        split_pair(x.at[i] * factor, x.at[i + 1] * factor, pieces[0].at[i / 2], pieces[1].at[i / 2]);
      }
    } else {
      pack<T>(pieces[0], x);
    }
  }
};

/// d += a b[:, first_column : first_column + Columns], in the unit of b. `Rough` takes only the high pieces.
template <bool Rough = false, int Bands, int Columns, class T, class TileB>
__device__ __forceinline__ void add_ab(Fragment<Columns> (&d)[Bands], const Operand<T, TileB::kRows> (&a)[Bands],
                                       const TileB& b, int first_column = 0) {
  const int b_offset = swizzled(lane_id() % 16, lane_id() / 16) + first_column / kPanelColumns * TileB::kPanelBytes;
  if constexpr (kPieces<T> == 1) {
#pragma unroll
    for (int step = 0; step < TileB::kRows / 16; ++step) {
#pragma unroll
      for (int column = 0; column < Columns; column += 16) {
        std::uint32_t right[1][4];
        b.template read<true>(right, b_offset, 16 * step, column / 16);
#pragma unroll
        for (int band = 0; band < Bands; ++band)
          ptx::mma<T>(d[band].at + column / 2, a[band].pieces[0].at + 4 * step, right[0]);
      }
    }
  } else {
#pragma unroll
    for (int column = 0; column < Columns; column += 16) {
      // Tensor cores truncate as they add, which would bias a long sum; ordinary additions carry it on.
      Fragment<16> sums[Bands] = {};
#pragma unroll
      for (int step = 0; step < TileB::kRows / 16; ++step) {
        std::uint32_t right[Rough ? 1 : 2][4];
        b.template read<true>(right, b_offset, 16 * step, column / 16);
#pragma unroll
        for (int band = 0; band < Bands; ++band) {
          if constexpr (!Rough) {
            ptx::mma<T>(sums[band].at, a[band].pieces[1].at + 4 * step, right[0]);
            ptx::mma<T>(sums[band].at, a[band].pieces[0].at + 4 * step, right[1]);
          }
          ptx::mma<T>(sums[band].at, a[band].pieces[0].at + 4 * step, right[0]);
        }
      }
#pragma unroll
      for (int band = 0; band < Bands; ++band) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          d[band].at[column / 2 + i] += sums[band].at[i] * a[band].units[Fragment<16>::half(i)];
      }
    }
  }
}

}  // namespace retape::detail::gpu::sm80
