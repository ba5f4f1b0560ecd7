#pragma once

// A GPU on the CPU. Each thread is a fibre that runs until it must wait for others, and blocks run one after another.

#include <hip/hip_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace retape::emulator {

inline constexpr int kWarpSize = RETAPE_EMULATED_WARP_SIZE;
inline constexpr unsigned kMaxBlockThreads = 1024;
inline constexpr std::size_t kSharedBytes = std::size_t{64} * 1024;

/// What the running thread sees.
struct Registers {
  dim3 thread{0, 0, 0}, block, block_size, grid_size;
  void* dynamic_shared = nullptr;
};
inline Registers registers;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

void wait_for_block();

struct Offer {
  std::uint32_t word = 0;
  std::array<float, 4> a{}, b{};
};
/// Waits for the rest of the warp, and returns what each lane offered.
const Offer* exchange_in_warp(const Offer& offer);
/// V_MFMA_F32_16X16X16: element e of lane l is A[l % 16][4 (l / 16) + e], B[4 (l / 16) + e][l % 16], and
/// C[4 (l / 16) + e][l % 16].
std::array<float, 4> multiply_in_wave(const Offer& operands, std::array<float, 4> c);

struct Kernel {
  void (*function)();
  void (*call)(void (*function)(), void** arguments);
  std::span<const std::size_t> argument_sizes;
};
/// An address that stays the same for each function.
const Kernel* intern(const Kernel& kernel);

/// Null, or what the kernel did wrong.
const char* run(const Kernel& kernel, dim3 grid, unsigned block_threads, void** arguments, std::size_t shared_bytes);

}  // namespace retape::emulator
