#include <algorithm>
#include <bit>
#include <retape/backends/gpu/fused/tiling.hpp>
#include <retape/backends/gpu/runtime.hpp>

namespace retape::detail::gpu {
namespace {

using Kind = Instruction::Kind;

constexpr int kLargestTeam = 1024;

int bytes_of(const Access& access) { return static_cast<int>(size_of(access.dtype)); }

bool is_packed(const Program& program, const Instruction& instruction, int pack) {
  const Access& access = program.accesses[instruction.access];
  const auto is_whole = [&](std::int64_t count) { return count % pack == 0; };
  return access.strides[-1] == 1 && std::all_of(access.strides.begin(), access.strides.end() - 1, is_whole) &&
         is_whole(instruction.indexed_stride) && is_aligned(access.data, std::min(pack * bytes_of(access), 16)) &&
         (instruction.kind != Kind::position || is_whole(instruction.number.as<std::int64_t>()));
}

/// The elements in a pack: 16 bytes of the narrowest dtype, but at most 32 bytes of the widest, and fewer if the shape
/// or the alignment demands it.
int pack_for(const Program& program) {
  int smallest = 8, largest = 1;
  for (const Instruction& instruction : program.code) {
    if (instruction.access < 0 || instruction.kind == Kind::position) continue;
    const Access& access = program.accesses[instruction.access];
    if (access.strides[-1] == 1) smallest = std::min(smallest, std::max(bytes_of(access), 2));
    if (access.strides[-1] == 1 || instruction.kind == Kind::sum_columns) largest = std::max(largest, bytes_of(access));
  }
  for (int pack = std::min(16 / smallest, 32 / largest); pack > 1; pack /= 2) {
    const auto moves_packs = [&](const Instruction& x) {
      return x.access >= 0 && x.kind != Kind::position && is_packed(program, x, pack);
    };
    // Stored one by one, the elements of a thread's pack would each be a separate write to the same sector.
    const auto splits_sectors = [&](const Instruction& x) {
      if (x.kind != Kind::store || is_packed(program, x, pack)) return false;
      const std::int64_t stride = program.accesses[x.access].strides[-1];
      return stride > 0 && stride <= 4;
    };
    if (program.sizes[-1] % pack == 0 && std::ranges::any_of(program.code, moves_packs) &&
        std::ranges::none_of(program.code, splits_sectors))
      return pack;
  }
  return 1;
}

bool needs_wide_index(const Program& program) {
  constexpr std::int64_t kLargestIndex = 1 << 30;  // leaves room for a step past the end
  const auto reaches_far = [&](const Access& access) {
    std::int64_t last = 0;
    for (int axis = 0; axis < program.sizes.rank(); ++axis) last += (program.sizes[axis] - 1) * access.strides[axis];
    return last >= kLargestIndex;
  };
  return program.sizes.numel() >= kLargestIndex || std::ranges::any_of(program.accesses, reaches_far);
}

/// Whether it is a load that brings new elements for each row and column, and so is what a thread's registers hold.
bool is_streamed(const Program& program, const Instruction& x) {
  return (x.kind == Kind::load || x.kind == Kind::gather) &&
         program.moves(x.access, program.width_begin, program.sizes.rank()) &&
         (program.width_begin == 0 || program.moves(x.access, 0, program.width_begin));
}

int streamed_loads(const Program& program) {
  return static_cast<int>(std::ranges::count_if(program.code, [&](const auto& x) { return is_streamed(program, x); }));
}

int streamed_bytes(const Program& program, int elements) {
  int bytes = 0;
  for (const Instruction& x : program.code) bytes += is_streamed(program, x) ? static_cast<int>(size_of(x.dtype)) : 0;
  return std::max(bytes, 2) * elements;
}

/// A GPU starts less than one block a nanosecond, which is the limit if each block moves less than about 4 KiB. So
/// blocks grow, as long as there are enough of them.
int block_threads(int bytes_each, std::int64_t all_threads, int multiprocessors) {
  int threads = 128;
  while (threads < 512 && threads * bytes_each < 4096 && all_threads >= 32LL * threads * multiprocessors) threads *= 2;
  return threads;
}

/// Rounds a team's threads up to a power of two within a warp, or else to whole warps.
int team_of(std::int64_t threads, int warp_size) {
  return static_cast<int>(threads > warp_size ? round_up(threads, warp_size)
                                              : std::bit_ceil(static_cast<std::uint64_t>(threads)));
}

/// A few lanes that store narrow packs write each sector of memory in several pieces, and each piece costs as much as
/// the whole. Where a block's rows are contiguous, it can store them in whole packs instead.
std::vector<bool> staged_stores(const Program& program, const Tiling& tiling) {
  constexpr int kSector = 32, kMostBytes = 32 << 10;
  std::vector<bool> staged(program.accesses.size());
  if (program.sizes.rank() != 2 || program.rows_begin != 0 || program.width_begin != 1 || tiling.packs == 1 ||
      program.count(Kind::sum_columns) > 0 || tiling.loops_over_blocks || tiling.teams % 16 != 0 || tiling.leaves_early)
    return staged;
  int bytes = 0;
  for (const Instruction& x : program.code) {
    if (x.kind != Kind::store) continue;
    const Access& access = program.accesses[x.access];
    const int team_bytes = tiling.team * tiling.pack * bytes_of(access);
    if (team_bytes >= kSector || access.strides != contiguous_strides(program.sizes) || !is_aligned(access.data))
      continue;
    bytes += team_bytes * tiling.packs * tiling.teams;
    staged[x.access] = bytes <= kMostBytes;
  }
  return staged;
}

}  // namespace

Tiling tiling_for(const Program& program, int warp_size, int multiprocessors) {
  Tiling tiling{.pack = pack_for(program), .has_wide_index = needs_wide_index(program)};
  tiling.packed.resize(program.accesses.size());
  for (const Instruction& instruction : program.code)
    if (instruction.access >= 0) tiling.packed[instruction.access] = is_packed(program, instruction, tiling.pack);

  const bool reduces_rows = program.count(Kind::reduce_row) > 0;
  const int column_sums = program.count(Kind::sum_columns), loads = std::max(streamed_loads(program), 1);
  const std::int64_t row_packs = program.width() / tiling.pack, rows = program.outer() * program.rows();
  // Each thread should have several loads in flight, but a small problem is better spread over more threads.
  const int registers = reduces_rows ? 8 : 4;  // counted in packs of 16 bytes
  const int fitting = std::clamp((column_sums > 0 ? (reduces_rows ? 12 : 6) : registers) / (loads + 2 * column_sums), 1,
                                 reduces_rows ? 4 : 2) *
                      (tiling.pack <= 2 ? 2 : 1);
  const std::int64_t spread = rows * row_packs / (multiprocessors * (program.has_product ? 256 : 1024LL));
  const auto packs = static_cast<int>(std::clamp<std::int64_t>(spread, 1, fitting));

  if (reduces_rows) {
    constexpr std::int64_t kWidestInRegisters = 1 << 14, kMostPacks = 8, kShortRow = 16;
    tiling.loops_over_row = program.width() > kWidestInRegisters || row_packs > kLargestTeam * kMostPacks;
    // Eight lanes with wide packs read a whole cache line. Where a short row is strided, neighbouring rows share the
    // lines instead.
    const bool is_strided = std::ranges::none_of(tiling.packed, std::identity{}) && row_packs <= kShortRow;
    const std::int64_t threads =
        std::max(ceil_div(row_packs, packs), std::min<std::int64_t>(row_packs, tiling.pack > 2 ? 8 : 1));
    const std::int64_t most = row_packs <= 4 * 512 ? 512 : kLargestTeam;
    tiling.team = is_strided ? 1 : team_of(std::min(threads, most), warp_size);
    tiling.has_team_of_warps = tiling.team > warp_size;
    tiling.packs = tiling.loops_over_row ? 1 : static_cast<int>(ceil_div(row_packs, tiling.team));
  } else {
    tiling.packs =
        column_sums > 0 ? static_cast<int>(std::min<std::int64_t>(packs, ceil_div(row_packs, warp_size))) : packs;
    // Narrow tiles give a block many rows, and so leave few partial sums.
    const std::int64_t widest = column_sums > 0 ? std::max(warp_size, 64)
                                                : block_threads(streamed_bytes(program, tiling.pack * tiling.packs),
                                                                row_packs / tiling.packs, multiprocessors);
    tiling.tiles = ceil_div(row_packs, widest * tiling.packs);
    tiling.team = column_sums > 0 ? team_of(ceil_div(row_packs, tiling.tiles * tiling.packs), warp_size)
                                  : static_cast<int>(widest);
    tiling.tiles = ceil_div(row_packs, tiling.team * tiling.packs);
  }
  const int bytes_each = streamed_bytes(program, tiling.pack * tiling.packs);
  const int threads = column_sums > 0       ? 512
                      : program.has_product ? 128
                                            : block_threads(bytes_each, rows * tiling.team, multiprocessors);
  tiling.teams = std::max(threads / tiling.team, 1);
  // Of the 128 registers that a thread of such a block has, its packs and sums may take about 80.
  const int held_words = tiling.packs * tiling.pack * (column_sums + loads * (tiling.pack == 8 ? 1 : 2));
  // Of narrow rows, a thread needs several in flight.
  if (column_sums > 0 && held_words <= 80) tiling.rows_ahead = spread < 8 ? 1 : std::clamp(24 / bytes_each, 1, 8);
  tiling.loops_over_blocks =
      tiling.tiles * program.outer() * (column_sums > 0 ? 1 : ceil_div(program.rows(), tiling.teams)) > kMaxBlocks;
  tiling.loads_early = program.has_product && column_sums == 0 && !tiling.loops_over_row && !tiling.loops_over_blocks &&
                       program.accesses.size() <= 64;
  tiling.fills_width = program.width_begin > 0 && row_packs % (tiling.team * tiling.packs) == 0;
  tiling.leaves_early = tiling.team == warp_size && !tiling.loops_over_blocks && !tiling.loads_early;
  tiling.staged = staged_stores(program, tiling);
  return tiling;
}

std::string signature(const Program& program, const Tiling& tiling) {
  std::string key;
  const auto add = [&](auto... values) { (key.push_back(static_cast<char>(values)), ...); };
  add(tiling.pack, tiling.packs, tiling.team, tiling.team >> 8, tiling.teams, tiling.teams >> 8, tiling.loops_over_row,
      tiling.loops_over_blocks, tiling.has_wide_index, tiling.loads_early, tiling.fills_width, tiling.rows_ahead,
      program.sizes.rank(), program.rows_begin, program.width_begin);
  for (const Instruction& x : program.code) {
    add(x.kind, x.dtype, x.operation.kind, x.operation.unary, x.operation.binary, x.operation.compare);
    for (const int input : x.inputs) add(input, input >> 8);
    if (x.access < 0) continue;
    add(tiling.packed[x.access], tiling.staged[x.access]);
    for (const std::int64_t stride : program.accesses[x.access].strides) add(stride == 0);
  }
  return key;
}

}  // namespace retape::detail::gpu
