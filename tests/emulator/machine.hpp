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

using Offer = std::array<std::uint64_t, 2>;
/// Waits for the rest of the warp, and returns what each lane offered.
const Offer* exchange_in_warp(Offer offer);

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
