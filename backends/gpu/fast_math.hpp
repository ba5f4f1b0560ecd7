#pragma once

#include <retape/backends/gpu/kernel.hpp>
#include <retape/core/kernels/formulas.hpp>

namespace retape::detail::gpu {

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * kLog2E); }

/// For the formulas of core/kernels/, on the hardware's approximate exponential and reciprocal.
struct FastMath : StandardMath<float> {
  __device__ __forceinline__ static float exp(float x) { return fast_exp(x); }
  __device__ __forceinline__ static float sigmoid(float x) { return fast_reciprocal(1 + exp(-x)); }
};

}  // namespace retape::detail::gpu
