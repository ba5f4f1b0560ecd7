#pragma once

// When each instruction of a fused program runs on the CPU, and where its values lie. The threads share it.

#include <retape/backends/cpu/fused/strips.hpp>
#include <retape/backends/cpu/spans.hpp>
#include <retape/core/interfaces/layout.hpp>
#include <retape/core/interfaces/program.hpp>
#include <span>
#include <vector>

namespace retape::detail::cpu {

/// The elements of a tile: a run of one row, or several short rows. Enough to repay interpreting an
/// instruction, and few enough that a program's tiles stay in the nearest caches.
inline constexpr std::int64_t kTileElements = 8192;
/// Shorter rows fill too few vectors to be worked on one by one.
inline constexpr std::int64_t kShortRow = 16;

/// The dtype in which a value is held. A bool is 0 or 1 in f32.
constexpr DType held_as(DType dtype) { return dtype == boolean ? f32 : compute_dtype(dtype); }

/// A StripOp whose operand is not yet an address.
struct Link {
  enum class Place : std::uint8_t {
    none,
    values,    // wherever the instruction's values for the tile lie
    strip,     // scratch for one strip of them
    partials,  // scratch for the reduction's Fold
    tensor,    // the memory that it accesses
  };

  StripOp::Code code;
  int value;
  Place place;
  SpanKernel kernel = nullptr;
  CompareOp comparison{};
};

struct Schedule {
  struct Step {
    bool is_wide = false;         // it has a value for each column, not only one for each row
    bool spans_row = false;       // a later phase reads it, so it is kept for the whole row
    bool is_one_row = false;      // all rows have the same values, so a tile computes only its first
    bool stays_in_chain = false;  // it has no tile of values, since only its own chain reads it
    int phase = 0, last_use = 0;
    std::int64_t scratch = 0, strip = 0;  // where a tile and a strip of its values go, in bytes

    Layout<1> points{}, rows{};   // its access's layout over all its elements, and over the row axes alone
    bool has_dense_rows = false;  // a load or a store of contiguous rows, which are evenly spaced within a tile
    bool is_in_place = false;     // and of the dtype that values are held in, so its memory can serve as the tile
    int stored_by = -1;           // the in-place store into whose memory it is computed directly, if any

    SpanKernel span = nullptr;
  };
  /// One sweep over a tile: a chain of instructions on the accumulator machine, or else a single instruction.
  struct Pass {
    std::vector<Link> chain;
    int instruction = -1;
  };
  struct Phase {
    std::vector<int> once, for_each_tile;  // instructions, in order
    std::vector<Pass> passes{};            // which run those for each tile
  };

  explicit Schedule(Program whole);

  Program program;
  std::int64_t width, tile_rows;
  bool reduces_rows;
  std::int64_t rows_in_run;  // a tile never crosses a multiple of this
  std::vector<Step> steps;
  std::vector<Phase> phases;
  std::int64_t bytes = 0;                     // of one thread's scratch
  std::array<std::int64_t, 4> temporaries{};  // for the instructions outside chains

 private:
  void describe(int i);
  void form_passes(Phase& phase);
  void place_values();
};

bool fits_chain(const Schedule& schedule, int instruction);
/// Also sets `stays_in_chain`.
std::vector<Link> link_chain(Schedule& schedule, std::span<const int> chain);

/// The rows and columns that one call of interpret() evaluates. Row numbers run on across the outer axes. `part`
/// selects the row of partial sums that column sums go to.
struct Task {
  std::int64_t first_row, end_row, first_column, end_column, part;
};
void interpret(const Schedule& schedule, std::byte* scratch, const Task& task);

}  // namespace retape::detail::cpu
