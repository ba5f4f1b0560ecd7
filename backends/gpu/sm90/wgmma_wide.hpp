#pragma once

// The forms of wgmma that the product kernel adds to those of attention: up to 256 columns, and TF32.

#include <retape/backends/gpu/sm90/wgmma.hpp>

namespace retape::detail::gpu::sm90 {
namespace ptx {

/// The low word of a descriptor, whose address counts in units of 16 bytes. An operand may start at any row of a tile,
/// because the swizzle is a function of the address.
__device__ __forceinline__ std::uint32_t operand_at(const void* start, int panel_bytes = 0) {
  return (shared_address(start) & 0x3FFFF) / 16 | static_cast<std::uint32_t>(panel_bytes) / 16 << 16;
}
inline constexpr int kOperandRow = kPanelRowBytes / 16;
__device__ __forceinline__ std::uint64_t descriptor(std::uint32_t operand) {
  return std::uint64_t{1024 / 16 | 1U << 30} << 32 | operand;
}

// clang-format off
#define RETAPE_8(i) "+f"(d.at[i]), "+f"(d.at[(i) + 1]), "+f"(d.at[(i) + 2]), "+f"(d.at[(i) + 3]), \
                    "+f"(d.at[(i) + 4]), "+f"(d.at[(i) + 5]), "+f"(d.at[(i) + 6]), "+f"(d.at[(i) + 7])
#define RETAPE_32(i) RETAPE_8(i), RETAPE_8((i) + 8), RETAPE_8((i) + 16), RETAPE_8((i) + 24)
#define RETAPE_64(i) RETAPE_32(i), RETAPE_32((i) + 32)
#define RETAPE_TO_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25," \
                     "%26,%27,%28,%29,%30,%31"
#define RETAPE_TO_64 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55," \
                     "%56,%57,%58,%59,%60,%61,%62,%63"
#define RETAPE_TO_96 "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87," \
                     "%88,%89,%90,%91,%92,%93,%94,%95"
#define RETAPE_TO_128 "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115," \
                      "%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define RETAPE_ADD(n, type, registers, operands, ...)                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" n "k16.f32." type "." type " {" registers "}," operands ";" \
               : __VA_ARGS__ : "l"(descriptor(a)), "l"(descriptor(b)), "n"(int{TransposedA}), "n"(int{TransposedB}))
#define RETAPE_ADD_OF(type)                                                                                       \
  if constexpr (N == 64)                                                                                          \
    RETAPE_ADD("64", type, RETAPE_TO_32, "%32, %33, 1, 1, 1, %34, %35", RETAPE_32(0));                            \
  else if constexpr (N == 128)                                                                                    \
    RETAPE_ADD("128", type, RETAPE_TO_32 "," RETAPE_TO_64, "%64, %65, 1, 1, 1, %66, %67", RETAPE_64(0));          \
  else if constexpr (N == 192)                                                                                    \
    RETAPE_ADD("192", type, RETAPE_TO_32 "," RETAPE_TO_64 "," RETAPE_TO_96, "%96, %97, 1, 1, 1, %98, %99",        \
               RETAPE_64(0), RETAPE_32(64));                                                                      \
  else                                                                                                            \
    RETAPE_ADD("256", type, RETAPE_TO_32 "," RETAPE_TO_64 "," RETAPE_TO_96 "," RETAPE_TO_128,                     \
               "%128, %129, 1, 1, 1, %130, %131", RETAPE_64(0), RETAPE_64(64))
#define RETAPE_TF32(n, registers, operands, ...)                                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" n "k8.f32.tf32.tf32 {" registers "}," operands ", 1, 1;"    \
               : __VA_ARGS__ : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), \
                 "r"(__float_as_uint(a[3])), "l"(descriptor(b)), "n"(int{Add}))

/// d += a b, over 16 terms.
template <class T, bool TransposedA, bool TransposedB, int N>
__device__ __forceinline__ void wgmma_add(Fragment<N>& d, std::uint32_t a, std::uint32_t b) {
  if constexpr (std::is_same_v<T, Half>) { RETAPE_ADD_OF("f16"); }
  else { RETAPE_ADD_OF("bf16"); }
}

/// Eight terms, with the left operand in four registers.
template <bool Add, int N>
__device__ __forceinline__ void wgmma_tf32(Fragment<N>& d, const float* a, std::uint32_t b) {
  if constexpr (N == 64) RETAPE_TF32("64", RETAPE_TO_32, "{%32,%33,%34,%35}, %36, %37", RETAPE_32(0));
  else RETAPE_TF32("128", RETAPE_TO_32 "," RETAPE_TO_64, "{%64,%65,%66,%67}, %68, %69", RETAPE_64(0));
}
// clang-format on
#undef RETAPE_8
#undef RETAPE_32
#undef RETAPE_64
#undef RETAPE_TO_32
#undef RETAPE_TO_64
#undef RETAPE_TO_96
#undef RETAPE_TO_128
#undef RETAPE_ADD
#undef RETAPE_ADD_OF
#undef RETAPE_TF32

}  // namespace ptx

/// d = a b, or with `Add` d += a b, over the 32 terms in a row of the right operand.
template <bool Add, int N>
__device__ __forceinline__ void issue_tf32(Fragment<N>& d, const Fragment<32>& a, std::uint32_t b) {
  if constexpr (!Add) ptx::discard(d);
  ptx::begin_product();
  ptx::wgmma_tf32<Add>(d, a.at, b);
#pragma unroll
  for (int step = 1; step < 4; ++step) ptx::wgmma_tf32<true>(d, a.at + 4 * step, b + 2 * step);
  ptx::end_product();
}

}  // namespace retape::detail::gpu::sm90
