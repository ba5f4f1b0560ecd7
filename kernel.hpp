#pragma once

// Tools for the kernels of your own ops; docs/custom-ops.md shows them at work. retape.hpp does not include this.
// It compiles as C++, CUDA and HIP. A function that is marked RETAPE_KERNEL and written in packs serves all three.

#include <cstdint>
#include <functional>
#include <retape/core/dtype.hpp>
#include <retape/core/error.hpp>
#include <string>

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#elif defined(__CUDACC__)
#include <cuda_fp16.h>
#endif

#if defined(__HIP__) || defined(__CUDACC__)
#define RETAPE_KERNEL __device__ __forceinline__
#define RETAPE_KERNEL_TARGET gpu
#else
#define RETAPE_KERNEL [[gnu::always_inline]] inline
#define RETAPE_KERNEL_TARGET cpu
#endif

namespace retape::kernel {

/// Calls body.operator()<T>() with the listed type that holds `dtype`, and throws DTypeError if none does.
template <class... Types, class Body>
void dispatch(std::string_view op, DType dtype, const Body& body) {
  if (((dtype == dtype_of<Types>() && (body.template operator()<Types>(), true)) || ...)) return;
  std::string message = std::string(op).append(": no kernel for ").append(to_string(dtype)).append(", only for");
  (message.append(" ").append(to_string(dtype_of<Types>())), ...);
  throw DTypeError(message);
}

/// The most parts into which parallel_for cuts its range.
int thread_count();
/// Cuts [0, count) into even ranges and calls body(begin, end, part) for each, on retape's threads. `cost` is about how
/// many simple operations an item takes: little work stays on this thread. An exception reaches the caller.
void parallel_for(std::int64_t count, std::int64_t cost,
                  const std::function<void(std::int64_t, std::int64_t, int)>& body);

inline namespace RETAPE_KERNEL_TARGET {

#if defined(__HIP__) || defined(__CUDACC__)
using Lanes = float;
inline constexpr int kPackSize = 8;
#else
using Lanes [[gnu::vector_size(32)]] = float;           // on the CPU, a 32-byte vector of floats; on a GPU, one float
using Words [[gnu::vector_size(32)]] = std::uint32_t;   // on the CPU, a 32-byte vector of 32-bit words
using Shorts [[gnu::vector_size(32)]] = std::uint16_t;  // on the CPU, a 32-byte vector of 16-bit words
inline constexpr int kPackSize = 16;  // two vectors, so that all instruction sets pass a pack alike; 8 on a GPU
#endif

/// kPackSize floats that one thread works on at once. A float converts to a pack of that value.
struct Pack {
  static constexpr int kParts = kPackSize * sizeof(float) / sizeof(Lanes);
  Lanes parts[kParts];

  RETAPE_KERNEL Pack(float value = 0) {
    // Through memory, since GCC would build a vector's broadcast lane by lane before it knows that AVX2 is on.
    float values[kPackSize];
    for (float& each : values) each = value;
    __builtin_memcpy(parts, values, sizeof parts);
  }
  RETAPE_KERNEL Pack& operator+=(const Pack& other) { return *this = *this + other; }
  RETAPE_KERNEL Pack operator-() const { return *this * -1; }

#define RETAPE_PACK_FUNCTION(name, expression)                   \
  RETAPE_KERNEL friend Pack name(const Pack& x, const Pack& y) { \
    Pack result;                                                 \
    for (int i = 0; i < kParts; ++i) {                           \
      const Lanes a = x.parts[i], b = y.parts[i];                \
      result.parts[i] = expression;                              \
    }                                                            \
    return result;                                               \
  }
  RETAPE_PACK_FUNCTION(operator+, a + b)
  RETAPE_PACK_FUNCTION(operator-, a - b)
  RETAPE_PACK_FUNCTION(operator*, (a) * (b))
  RETAPE_PACK_FUNCTION(operator/, a / b)
  /// Both give their first argument where either is NaN.
  RETAPE_PACK_FUNCTION(maximum, a < b ? b : a)
  RETAPE_PACK_FUNCTION(minimum, a > b ? b : a)
#undef RETAPE_PACK_FUNCTION
};

#if defined(__HIP__) || defined(__CUDACC__)

/// The threads of a block share a row. A block is one-dimensional, and a multiple of 64 threads.
RETAPE_KERNEL std::int64_t first_column() { return threadIdx.x * kPackSize; }
RETAPE_KERNEL std::int64_t column_step() { return blockDim.x * kPackSize; }

namespace detail {

#if defined(__HIP__)
RETAPE_KERNEL float widen(Half x) { return __builtin_bit_cast(_Float16, x.bits); }
RETAPE_KERNEL void narrow(Half& to, float x) { to.bits = __builtin_bit_cast(std::uint16_t, static_cast<_Float16>(x)); }
RETAPE_KERNEL float exchange(float x, int mask) { return __shfl_xor(x, mask); }
#else
RETAPE_KERNEL float widen(Half x) { return __half2float(__ushort_as_half(x.bits)); }
RETAPE_KERNEL void narrow(Half& to, float x) { to.bits = __half_as_ushort(__float2half_rn(x)); }
RETAPE_KERNEL float exchange(float x, int mask) { return __shfl_xor_sync(~0U, x, mask); }
#endif
RETAPE_KERNEL float widen(float x) { return x; }
RETAPE_KERNEL void narrow(float& to, float x) { to = x; }
RETAPE_KERNEL float widen(BFloat16 x) { return __uint_as_float(unsigned{x.bits} << 16); }
RETAPE_KERNEL void narrow(BFloat16& to, float x) {
  const unsigned word = __float_as_uint(x);
  to.bits = static_cast<std::uint16_t>(x != x ? 0x7FC0U : (word + 0x7FFFU + (word >> 16 & 1U)) >> 16);
}

template <class T>
struct alignas(16) Stored {
  T elements[kPackSize];
};
RETAPE_KERNEL bool is_aligned(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % 16 == 0; }

template <class Op>
RETAPE_KERNEL float reduce(const Pack& x, const Op& op) {
  __shared__ float of_warps[32];
  float value = x.parts[0];
  for (int i = 1; i < kPackSize; ++i) value = op(value, x.parts[i]);
  for (int mask = warpSize / 2; mask > 0; mask /= 2) value = op(value, exchange(value, mask));
  __syncthreads();  // the previous reduction has been read
  if (threadIdx.x % warpSize == 0) of_warps[threadIdx.x / warpSize] = value;
  __syncthreads();
  value = of_warps[0];
  for (unsigned warp = 1; warp < blockDim.x / warpSize; ++warp) value = op(value, of_warps[warp]);
  return value;
}

}  // namespace detail

template <class T>
RETAPE_KERNEL Pack load(const T* source, std::int64_t left, float beyond = 0) {
  Pack x;
  if (left >= kPackSize && detail::is_aligned(source)) {
    const auto stored = *reinterpret_cast<const detail::Stored<T>*>(source);
    for (int i = 0; i < kPackSize; ++i) x.parts[i] = detail::widen(stored.elements[i]);
  } else {
    for (int i = 0; i < kPackSize; ++i) x.parts[i] = i < left ? detail::widen(source[i]) : beyond;
  }
  return x;
}

template <class T>
RETAPE_KERNEL void store(T* destination, std::int64_t left, const Pack& x) {
  if (left >= kPackSize && detail::is_aligned(destination)) {
    detail::Stored<T> stored;
    for (int i = 0; i < kPackSize; ++i) detail::narrow(stored.elements[i], x.parts[i]);
    // As words, or the compiler may split the store.
    uint4 words[sizeof stored / 16];
    memcpy(words, &stored, sizeof stored);
    for (unsigned i = 0; i < sizeof stored / 16; ++i) reinterpret_cast<uint4*>(destination)[i] = words[i];
  } else {
    for (int i = 0; i < kPackSize; ++i)
      if (i < left) detail::narrow(destination[i], x.parts[i]);
  }
}

RETAPE_KERNEL Pack exp(Pack x) {
  for (float& part : x.parts) part = expf(part);
  return x;
}

#else

/// This thread's share of a row starts here and advances by column_step(). On the CPU one thread has the whole row.
RETAPE_KERNEL std::int64_t first_column() { return 0; }
RETAPE_KERNEL std::int64_t column_step() { return kPackSize; }

namespace detail {

template <class Op>
RETAPE_KERNEL float reduce(const Pack& x, const Op& op) {
  float values[8];
  for (int i = 0; i < 8; ++i) values[i] = op(x.parts[0][i], x.parts[1][i]);
  for (int half = 4; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) values[i] = op(values[i], values[i + half]);
  return values[0];
}

#if defined(__x86_64__)
template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void with_avx2(const Body& body) {
  body();
}
#endif

}  // namespace detail

/// Calls a function, compiled for AVX2 if this CPU has it. That covers the RETAPE_KERNEL functions that it calls.
template <class Body>
void vectorized(const Body& body) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return detail::with_avx2(body);
#endif
  body();
}

/// Reads floats, Halfs or BFloat16s at any alignment. `left` is how many the row still has; other lanes get `beyond`.
template <class T>
RETAPE_KERNEL Pack load(const T* source, std::int64_t left, float beyond = 0) {
  float values[kPackSize];
  const bool by_element = left < kPackSize || std::is_same_v<T, Half>;
  if (by_element)
    for (int i = 0; i < kPackSize; ++i) values[i] = i < left ? static_cast<float>(source[i]) : beyond;
  Pack x;
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (!by_element) {
      // Each element goes above 16 zero bits. With the middle quarters exchanged first, that is one instruction a
      // vector.
      Shorts bits;
      __builtin_memcpy(&bits, source, sizeof bits);
      bits = __builtin_shufflevector(bits, bits, 0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
      x.parts[0] = __builtin_bit_cast(
          Lanes, __builtin_shufflevector(Shorts{}, bits, 0, 16, 1, 17, 2, 18, 3, 19, 8, 24, 9, 25, 10, 26, 11, 27));
      x.parts[1] = __builtin_bit_cast(
          Lanes, __builtin_shufflevector(Shorts{}, bits, 4, 20, 5, 21, 6, 22, 7, 23, 12, 28, 13, 29, 14, 30, 15, 31));
      return x;
    }
  }
  for (int i = 0; i < Pack::kParts; ++i) {
    Lanes lanes;
    if (by_element) {
      __builtin_memcpy(&lanes, &values[8 * i], sizeof lanes);
    } else if constexpr (sizeof(T) != 2) {
      static_assert(std::is_same_v<T, float>);
      __builtin_memcpy(&lanes, &source[8 * i], sizeof lanes);
    }
    x.parts[i] = lanes;
  }
  return x;
}

/// Rounds to nearest, and writes no more than `left` elements.
template <class T>
RETAPE_KERNEL void store(T* destination, std::int64_t left, const Pack& x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (left >= kPackSize) {
      Shorts rounded[Pack::kParts];  // every second element is a result
      for (int i = 0; i < Pack::kParts; ++i) {
        const Lanes lanes = x.parts[i];
        const auto words = __builtin_bit_cast(Words, lanes);
        rounded[i] =
            __builtin_bit_cast(Shorts, lanes == lanes ? words + 0x7FFFU + (words >> 16 & 1U) : Words{} + 0x7FC00000U);
      }
      const Shorts bits =
          __builtin_shufflevector(rounded[0], rounded[1], 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
      __builtin_memcpy(static_cast<void*>(destination), &bits, sizeof bits);
      return;
    }
  }
  for (int i = 0; i < Pack::kParts; ++i) {
    const Lanes lanes = x.parts[i];
    if (left < kPackSize || sizeof(T) == 2) {
      float values[8];
      __builtin_memcpy(values, &lanes, sizeof lanes);
      for (int j = 0; j < 8 && 8 * i + j < left; ++j) destination[8 * i + j] = T(values[j]);
    } else if constexpr (sizeof(T) != 2) {
      static_assert(std::is_same_v<T, float>);
      __builtin_memcpy(&destination[8 * i], &lanes, sizeof lanes);
    }
  }
}

/// Right at NaN and both infinities. It gives 0 below -86.9, and so never a slow subnormal.
RETAPE_KERNEL Pack exp(const Pack& given) {
  constexpr float kRounder = 0x1.8p23F + 126;  // adding it leaves round(y) + 126 in the low bits
  const Pack x = minimum(maximum(given, -86.9F), 89);
  Pack power = x * 1.44269504F + kRounder;
  const Pack n = power - kRounder, r = x - n * 0.693359375F + n * 2.12194440e-4F;
  // 2 e^r times 2^(n - 1), since 2^128 is not a float.
  const Pack twice =
      (((((r * 2.76292e-3F + 1.673742e-2F) * r + 8.333678e-2F) * r + 0.33333042F) * r + 0.99999988F) * r + 2) * r + 2;
  for (int i = 0; i < Pack::kParts; ++i)
    power.parts[i] =
        given.parts[i] < -86.9F ? Lanes{} : __builtin_bit_cast(Lanes, __builtin_bit_cast(Words, power.parts[i]) << 23);
  return twice * power;
}

#endif

RETAPE_KERNEL Pack sigmoid(const Pack& x) { return 1 / (1 + exp(-x)); }

/// Over all lanes of all the threads that share the row. Each of them must make the call, and gets the result.
RETAPE_KERNEL float row_sum(const Pack& x) {
  return detail::reduce(x, [](float a, float b) { return a + b; });
}
/// As row_sum. It may drop a NaN.
RETAPE_KERNEL float row_max(const Pack& x) {
  return detail::reduce(x, [](float a, float b) { return a < b ? b : a; });
}

}  // namespace RETAPE_KERNEL_TARGET
}  // namespace retape::kernel

#undef RETAPE_KERNEL_TARGET
