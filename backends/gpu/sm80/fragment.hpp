#pragma once

// A warp's 16 rows of a matrix product, in registers. mma.sync and wgmma lay them out alike.

#include <cmath>
#include <retape/backends/gpu/sm80/attention_tiles.hpp>

namespace retape::detail::gpu {

/// A thread holds two rows, eight apart, and two neighbouring columns in every eight.
template <int Columns>
struct alignas(16) Fragment {
  static constexpr int kSize = Columns / 2;
  float at[kSize];

  /// Which of the thread's rows holds element i.
  static constexpr int half(int i) { return i / 2 % 2; }
  /// Element i's column, less the thread's first.
  static constexpr int offset(int i) { return i / 4 * 8 + i % 2; }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] = 0;
  }
  __device__ __forceinline__ void scale_rows(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] *= factors[half(i)];
  }
};

/// Counting on beyond 1 gives the rows of the fragments below.
__device__ __forceinline__ int fragment_row(int half) { return lane_id() / 4 + 8 * half; }
__device__ __forceinline__ int fragment_column() { return lane_id() % 4 * 2; }

/// Tells the compiler that the whole warp holds this value, so that it may live in a uniform register.
__device__ __forceinline__ int uniform(int x) { return __shfl_sync(~0U, x, 0); }

__device__ __forceinline__ Band uniform(const Band& x) {
  return {uniform(x.rows), uniform(x.columns), uniform(x.low), uniform(x.high)};
}

/// Four lanes share a row.
template <class Op>
__device__ __forceinline__ float across_row(float x, const Op& op) {
  return warp_reduce(x, op, 4);
}

/// A fragment rounded to 16 bits. Each four words are the left operand of the next product, for 16 of its columns.
template <int Columns>
struct PackedFragment {
  static constexpr int kSize = Columns / 4;
  std::uint32_t at[kSize];
};

template <class T, int Columns>
__device__ __forceinline__ void pack(PackedFragment<Columns>& packed, const Fragment<Columns>& x) {
#pragma unroll
  for (int i = 0; i < Columns / 4; ++i) packed.at[i] = narrow_pair<T>(x.at[2 * i], x.at[2 * i + 1]);
}

/// Sets the scores outside the band to -inf. `rows` are the thread's two, and `column` is the fragment's first.
template <int Columns>
__device__ __forceinline__ void mask(Fragment<Columns>& scores, const Band& band, const int (&rows)[2], int column) {
  int begin[2];
  unsigned count[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Range seen = band.from(rows[half]).seen(1);
    begin[half] = seen.begin - column - fragment_column();
    count[half] = seen.size();
  }
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    const int half = scores.half(i);
    if (static_cast<unsigned>(scores.offset(i) - begin[half]) >= count[half]) scores.at[i] = -INFINITY;
  }
}

/// f16 weights must stay below 2^16.
inline constexpr float kSoftmaxSlack = 8;

/// The softmax of the thread's two rows, a block of columns at a time, in base 2. With Exact, scores come already
/// scaled and the maximum is subtracted before anything is multiplied: a bias may be as large as a float can be.
template <bool Exact = false>
struct OnlineSoftmax {
  float max[2] = {-INFINITY, -INFINITY};  // times `factor`, unless Exact
  float sum[2] = {0, 0};                  // of this thread's columns, until finish()
  float correction[2];                    // what the latest update asks earlier results to be multiplied by

  /// Turns scores into weights. `factor` is the positive scale times log2(e). The maximum may lag behind by `slack`,
  /// which lets weights reach 2^slack and spares most blocks the rescaling.
  template <int Columns>
  __device__ __forceinline__ void update(Fragment<Columns>& scores, float factor, float slack) {
    float base[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores.at[2 * half];
      float odd = scores.at[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < scores.kSize; i += 4) {
        even = fmaxf(even, scores.at[i]);
        odd = fmaxf(odd, scores.at[i + 1]);
      }
      const float candidate = across_row(fmaxf(even, odd), Max{}) * (Exact ? 1 : factor);
      const float largest = candidate > max[half] + slack ? candidate : max[half];
      base[half] = largest == -INFINITY ? 0 : largest;
      correction[half] = fast_exp2((max[half] - base[half]) * (Exact ? kLog2E : 1));
      max[half] = largest;
      sum[half] *= correction[half];
    }
    if (!Exact && fmaxf(fabsf(base[0]), fabsf(base[1])) > 0x1p20F) {
      // The base is a rounded product, too coarse here to cancel the exact one of the fused multiply-add below.
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores.at[i] = __fmul_rn(scores.at[i], factor) - base[scores.half(i)];
      factor = 1;
      base[0] = base[1] = 0;
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int half = scores.half(i);
      scores.at[i] = fast_exp2(Exact ? (scores.at[i] - base[half]) * kLog2E : fmaf(scores.at[i], factor, -base[half]));
      sum[half] += scores.at[i];
    }
  }

  template <int Columns>
  __device__ __forceinline__ void rescale(Fragment<Columns>& earlier) const {
    if (ballot(correction[0] != 1 || correction[1] != 1) != 0) earlier.scale_rows(correction);
  }

  /// Completes the sums, and leaves `gain` over each in `correction`. A row that saw nothing gets 0.
  __device__ __forceinline__ void finish(float gain) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum[half] = across_row(sum[half], Sum{});
      correction[half] = sum[half] == 0 ? 0 : gain * fast_reciprocal(sum[half]);
    }
  }

  __device__ __forceinline__ float largest_score(int half) const { return max[half] * (Exact ? 1 : kLn2); }
};

__device__ __forceinline__ void store_statistics(const AttentionArgs& args, std::int64_t index, float largest_score,
                                                 float sum) {
  if (!args.lse) return;
  const float shift = sum == 0 ? 0 : largest_score;
  if (args.shift) args.shift.as<float>()[index] = shift;
  args.lse.as<float>()[index] = fmaf(fast_log2(sum), kLn2, args.shift ? 0 : shift);
}

/// What backward subtracts from a score: +inf for a query that saw nothing, which makes its weights 0.
__device__ __forceinline__ float load_lse(const AttentionArgs& args, std::int64_t index) {
  const float lse = args.lse.as<float>()[index];
  return lse == -INFINITY ? INFINITY : lse;
}

/// Shared tiles are panels of 64 16-bit columns. The 16-byte chunks of a row are permuted, as TMA's 128-byte
/// swizzle does it, so that eight rows of one column of chunks lie in different banks.
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;
constexpr int swizzled(int row, int chunk) { return row * kPanelRowBytes + (chunk ^ (row & 7)) * 16; }

/// Writes a warp's fragment to 16-byte aligned rows, through 2 KiB of shared memory of the warp's own, so that
/// each store covers whole cache lines. `row_at(r)` is the address of row r, or null to skip it.
template <class T, int Columns, class RowAt>
__device__ __forceinline__ void store_rows(const Fragment<Columns>& x, char* staging, int columns,
                                           const RowAt& row_at) {
  const int chunk = lane_id() % 8;
#pragma unroll
  for (int panel = 0; panel < Columns / kPanelColumns; ++panel) {
    sync_warp();
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      char* pair = staging + swizzled(fragment_row(x.half(i)), i / 4) + fragment_column() * 2;
      *reinterpret_cast<std::uint32_t*>(pair) = narrow_pair<T>(x.at[32 * panel + i], x.at[32 * panel + i + 1]);
    }
    sync_warp();
    const int column = panel * kPanelColumns + chunk * 8;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int row = pass * 4 + lane_id() / 8;
      const uint4 values = *reinterpret_cast<const uint4*>(staging + swizzled(row, chunk));
      if (T* start = row_at(row); start != nullptr && column < columns)
        *reinterpret_cast<uint4*>(start + column) = values;
    }
  }
}

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(1024) char swizzle_aligned[];
  return *reinterpret_cast<Shared*>(swizzle_aligned);
}

}  // namespace retape::detail::gpu
