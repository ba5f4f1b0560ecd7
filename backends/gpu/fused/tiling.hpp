#pragma once

// How a fused program is spread over a GPU. A team of threads takes one row, or without row reductions one tile of
// its columns. Each thread holds `packs` packs of `pack` neighbours, a team's width apart. With rows of 768 in bf16,
// say, a pack has 8 elements, and a team of 32 threads holds 3 packs each.

#include <cstdint>
#include <retape/backends/gpu/vendor/compiler.hpp>
#include <retape/core/interfaces/program.hpp>
#include <string>
#include <vector>

namespace retape::detail::gpu {

struct Tiling {
  int pack = 1, packs = 1, team = 1;
  int teams = 1;                   // in a block
  bool loops_over_row = false;     // the row does not fit the registers, so each phase reads it again
  bool loops_over_blocks = false;  // the work needs more blocks than a grid can have
  bool has_team_of_warps = false;  // a team is several warps, so row reductions go through shared memory
  bool fills_width = false;        // no thread lies beyond the row's end
  bool leaves_early = false;       // a team beyond the last row returns at once, as no barrier waits for it
  int rows_ahead = 0;              // rows that are being loaded while the current row is computed
  bool loads_early = false;        // settled arrays are loaded before await_previous_kernel()
  bool has_wide_index = false;
  std::vector<bool> packed{};  // for each access: whether its packs are contiguous and aligned
  std::vector<bool> staged{};  // and whether the block collects its rows in shared memory, to store them together
  std::int64_t tiles = 1;      // across the width

  int threads() const { return team * teams; }
};

Tiling tiling_for(const Program& program, int warp_size, int multiprocessors);

/// The key of a compiled kernel: everything that generate()'s result depends on.
std::string signature(const Program& program, const Tiling& tiling);
/// A kernel named `fused`. It needs the text of preamble() before it.
std::string generate(const Program& program, const Tiling& tiling);
std::string preamble(const PlatformText& platform);

/// How many of FusedArguments::words an instruction takes.
int word_count(const Instruction& instruction);

}  // namespace retape::detail::gpu
