#pragma once

// The host side of a kernel: the device that the calling thread last activated, and how to launch on it.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <retape/backends/gpu/bad_index_flag.hpp>
#include <retape/backends/gpu/vendor/build.hpp>
#include <retape/core/allocator.hpp>
#include <retape/core/context.hpp>
#include <retape/core/interfaces/view.hpp>
#include <string_view>

namespace retape::detail::gpu {

struct Properties {
  int multiprocessors = 0;
  int warp_size = 0;
  int capability = 0;            // 90 for Hopper; 0 outside CUDA builds
  std::size_t shared_limit = 0;  // for one block
  Tier tier = Tier::portable;    // on AMD, mma means MFMA
};

const Properties& properties();
/// The device to allocate scratch on. A scratch Buffer may be destroyed as soon as its launches are queued, because the
/// stream orders any reuse of the memory after them.
Device current_device();
/// The cudaStream_t or hipStream_t, which differs while this thread captures.
void* current_stream();
/// The best tier that both the device and this thread's KernelLimit allow.
inline Tier tier() { return std::min(properties().tier, modes().tier); }

template <class A, class B>
constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}
template <class A, class B>
constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}
inline bool is_aligned(const void* pointer, std::size_t bytes = 16) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

/// HIP limits grid.x times the block size to 2^32, so kernels with unbounded work use a grid-stride loop over at most
/// this many blocks.
inline constexpr std::int64_t kMaxBlocks = (std::int64_t{1} << 22) - 1;
/// The limit of grid.y and grid.z.
inline constexpr std::int64_t kMaxBlocksY = 65535;
constexpr std::int64_t capped_blocks(std::int64_t items, std::int64_t per_block = 1) {
  return std::min(ceil_div(items, per_block), +kMaxBlocks);
}

struct Grid {
  constexpr Grid(std::int64_t blocks_x = 1, std::int64_t blocks_y = 1, std::int64_t blocks_z = 1)
      : x(blocks_x), y(blocks_y), z(blocks_z) {}
  std::int64_t x, y, z;
};

struct LaunchConfig {
  Grid grid{};      // an empty grid launches nothing
  int block = 256;  // a multiple of the warp size
  std::size_t shared_bytes = 0;
  int cluster = 1;  // along x; Hopper only
  /// The kernel calls await_previous_kernel() before it touches global memory, so Hopper may start it early.
  bool early = false;
};

// What launch() and resident_blocks() call.
int count_resident_blocks(const void* kernel, const LaunchConfig& config);
void launch_kernel(const void* kernel, const LaunchConfig& config, void** arguments);

/// Gives "OP: `what` 7 is outside [0, 4)", or without a limit "OP: `what`".
BadIndexFlag bad_index_flag(std::string_view what);

[[noreturn]] void unsupported_dtype(DType dtype);

/// Calls `[&](auto zero) { using T = decltype(zero); ... }` with float, Half or BFloat16, or throws DTypeError.
template <class F>
void dispatch_float(DType dtype, const F& function) {
  if (dtype == f32) function(float{});
  else if (dtype == bf16) function(BFloat16{});
  else if (dtype == f16) function(Half{});
  else unsupported_dtype(dtype);
}

}  // namespace retape::detail::gpu
