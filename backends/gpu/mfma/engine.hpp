#pragma once

#include <retape/backends/gpu/gemm/tiles.hpp>

namespace retape::detail::gpu {

/// Fma's twin for AMD's matrix cores. Each of the block's four waves takes 16 rows of every 64.
template <class T>
struct Mfma {
  using Element = T;
  using Value = float;
  using Shared = T;

  template <int kScale, class Operand>
  __device__ __forceinline__ static void multiply(Tile<float, kScale>& c, Operand& a, Operand& b, int depth) {
    const int wave = threadIdx.x / 64, group = threadIdx.x % 64 / kTileLanes;
    const auto bits = [&](Operand& panel, int row, int k) {
      std::uint64_t word;
      __builtin_memcpy(&word, &panel.quad(row, k + 4 * group), sizeof word);
      return word;
    };
    for (int k = 0; k < depth; k += 16) {
#pragma unroll
      for (int i = 0; i < 4 * kScale; i += 4) {
        const std::uint64_t left = bits(a, i / 4 * kTileSide + c.column(wave), k);
#pragma unroll
        for (int j = 0; j < 4 * kScale; ++j) {
          const Floats<4> sums =
              mfma<T>(left, bits(b, c.column(j), k), {c.at[i][j], c.at[i + 1][j], c.at[i + 2][j], c.at[i + 3][j]});
#pragma unroll
          for (int e = 0; e < 4; ++e) c.at[i + e][j] = sums[e];
        }
      }
    }
  }
};

}  // namespace retape::detail::gpu
