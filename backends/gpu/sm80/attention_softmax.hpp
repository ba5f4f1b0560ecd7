#pragma once

// From a fragment of scores to attention's weights, for both of NVIDIA's tiers.

#include <cmath>
#include <retape/backends/gpu/sm80/attention_tiles.hpp>
#include <retape/backends/gpu/sm80/fragment.hpp>

namespace retape::detail::gpu {

__device__ __forceinline__ Band uniform(const Band& x) {
  return {uniform(x.rows), uniform(x.columns), uniform(x.low), uniform(x.high)};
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

/// x = tanh(x factor). The hardware's approximation is as good as a 16-bit input.
template <class T, int Columns>
__device__ __forceinline__ void apply_tanh(Fragment<Columns>& x, float factor) {
#pragma unroll
  for (int i = 0; i < x.kSize; ++i) {
    if constexpr (sizeof(T) == 2) asm("tanh.approx.f32 %0, %1;" : "=f"(x.at[i]) : "f"(x.at[i] * factor));
    else x.at[i] = tanhf(x.at[i] * factor);
  }
}

/// How far the running maximum may lag behind the true one. Weights then reach 2^8 or e^8, which f16 still holds.
inline constexpr float kSoftmaxSlack = 8;

/// How a softmax keeps its maximum. A bias may be as large as a float can be, and would overflow in base 2.
enum class Units : std::uint8_t {
  base_2,   // the factor includes log2(e)
  natural,  // it does not; a small maximum is still subtracted by the multiply-add that scales
  exact,    // scores come scaled, and the maximum is always subtracted first
};

/// The softmax of the thread's two rows, a block of columns at a time.
template <Units kUnits = Units::base_2>
struct OnlineSoftmax {
  static constexpr bool kExact = kUnits == Units::exact;
  static constexpr float kToBase2 = kUnits == Units::base_2 ? 1 : kLog2E;

  float max[2] = {-INFINITY, -INFINITY};  // times `factor`, unless exact
  float sum[2] = {0, 0};                  // of this thread's columns, until finish()
  float correction[2];                    // the factor by which the latest update rescales earlier results

  /// Turns scores into unnormalised weights. `factor` is the positive scale, in these units. The running maximum may
  /// lag behind by `slack`, which lets weights exceed 1 and spares most blocks the rescaling.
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
      const float candidate = across_row(fmaxf(even, odd), Max{}) * (kExact ? 1 : factor);
      const float largest = candidate > max[half] + slack ? candidate : max[half];
      base[half] = largest == -INFINITY ? 0 : largest;
      correction[half] = fast_exp2((max[half] - base[half]) * kToBase2);
      max[half] = largest;
      sum[half] *= correction[half];
    }
    if (!kExact && fmaxf(fabsf(base[0]), fabsf(base[1])) > (kUnits == Units::base_2 ? 0x1p20F : 0x1p8F)) {
      // The maximum is a rounded product, but the fused multiply-add below does not round its own. At this magnitude
      // the two would differ too much, so the scores are rounded in the same way first.
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores.at[i] = __fmul_rn(scores.at[i], factor) - base[scores.half(i)];
      factor = 1;
      base[0] = base[1] = 0;
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int half = scores.half(i);
      scores.at[i] = fast_exp2(kExact ? (scores.at[i] - base[half]) * kLog2E
                                      : fmaf(scores.at[i], factor * kToBase2, -base[half] * kToBase2));
      sum[half] += scores.at[i];
    }
  }

  template <int Columns>
  __device__ __forceinline__ void rescale(Fragment<Columns>& earlier) const {
    if (ballot(correction[0] != 1 || correction[1] != 1) != 0) earlier.scale_rows(correction);
  }

  /// Completes each row's sum, and sets `correction` to gain / sum, or to 0 for a row that saw no key.
  __device__ __forceinline__ void finish(float gain) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum[half] = across_row(sum[half], Sum{});
      correction[half] = sum[half] == 0 ? 0 : gain * fast_reciprocal(sum[half]);
    }
  }

  __device__ __forceinline__ float largest_score(int half) const {
    return max[half] * (kUnits == Units::base_2 ? kLn2 : 1);
  }
};

}  // namespace retape::detail::gpu
