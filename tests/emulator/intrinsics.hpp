#pragma once

// The kernel language, and the names of backends/gpu/vendor/nvidia.hpp, for a host compiler.

#include <bit>
#include <cmath>
#include <cstring>
#include <retape/core/dtype.hpp>
#include <utility>

#include "emulator/machine.hpp"

// NOLINTBEGIN: the language's own names.
#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define RETAPE_LAUNCH_BOUNDS(threads, blocks)
#define RETAPE_GRID_CONSTANT

#define threadIdx (::retape::emulator::registers.thread)
#define blockIdx (::retape::emulator::registers.block)
#define blockDim (::retape::emulator::registers.block_size)
#define gridDim (::retape::emulator::registers.grid_size)

inline void __syncthreads() { retape::emulator::wait_for_block(); }
inline void __threadfence() {}
inline float __uint_as_float(std::uint32_t x) { return std::bit_cast<float>(x); }
inline std::uint32_t __float_as_uint(float x) { return std::bit_cast<std::uint32_t>(x); }
inline std::uint64_t __umul64hi(std::uint64_t a, std::uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline int __clz(std::uint32_t x) { return std::countl_zero(x); }
inline int __popc(std::uint32_t x) { return std::popcount(x); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> x) {
  return std::exchange(*address, *address + x);
}
template <class T>
T atomicCAS(T* address, T expected, T x) {
  return *address == expected ? std::exchange(*address, x) : *address;
}
// NOLINTEND

namespace retape::detail::gpu {

using emulator::kWarpSize;

template <class... Parameters>
const void* kernel_handle(void (*kernel)(Parameters...)) {
  static constexpr std::array<std::size_t, sizeof...(Parameters)> kSizes{sizeof(Parameters)...};
  const auto call = [](void (*function)(), void** arguments) {
    [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      reinterpret_cast<void (*)(Parameters...)>(function)(*static_cast<Parameters*>(arguments[kIndex])...);
    }(std::index_sequence_for<Parameters...>{});
  };
  return emulator::intern({reinterpret_cast<void (*)()>(kernel), call, kSizes});
}

template <class T>
T* dynamic_shared() {
  return static_cast<T*>(emulator::registers.dynamic_shared);
}

inline void await_previous_kernel() {}
inline unsigned fresh_thread_index() { return threadIdx.x; }

inline void copy_async(void* shared, const void* global) {
  struct alignas(16) Bytes {
    std::array<std::byte, 16> all;
  };
  *static_cast<Bytes*>(shared) = *static_cast<const Bytes*>(global);
}
inline void commit_copies() {}
template <int kPending>
void await_copies() {}

inline std::uint32_t shuffle_word(std::uint32_t x, int lane) {
  return emulator::exchange_in_warp({x})[lane & (kWarpSize - 1)].word;
}
inline std::uint32_t shuffle_word_xor(std::uint32_t x, int mask) {
  return shuffle_word(x, static_cast<int>(threadIdx.x) ^ mask);
}

inline float to_float(BFloat16 x) { return static_cast<float>(x); }
inline float to_float(Half x) { return static_cast<float>(x); }
template <class T>
[[gnu::noinline]] std::uint32_t narrow_pair(float low, float high) {
  return T(low).bits | std::uint32_t{T(high).bits} << 16;
}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float fast_log2(float x) { return std::log2(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_rsqrt(float x) { return 1 / std::sqrt(x); }

template <class T>
[[gnu::noinline]] std::array<float, 4> mfma(std::uint64_t a, std::uint64_t b, std::array<float, 4> c) {
  emulator::Offer mine{};
  for (unsigned e = 0; e < 4; ++e) {
    mine.a[e] = to_float(std::bit_cast<T>(static_cast<std::uint16_t>(a >> (16 * e))));
    mine.b[e] = to_float(std::bit_cast<T>(static_cast<std::uint16_t>(b >> (16 * e))));
  }
  return emulator::multiply_in_wave(mine, c);
}

}  // namespace retape::detail::gpu
