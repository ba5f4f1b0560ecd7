// Chooses a RowPlan; the constants were tuned on an H200. For RMSNorm in bf16, where a pack is 8 elements and a thread
// holds at most 4 packs, the plans on 132 multiprocessors are:
//
//   rows   width  packs a thread  threads a team  teams a block  slices a row
//   8192    4096        4              128              1             1
//      8    4096        1              512              1             1     few rows, so more threads share each
//   8192     256        2               16              8             1     short rows share a block
//   8192   32768        4              128              1             8     too wide for one block
//
// In each case width = 8 * packs * team * slices. team.hpp follows the first case through a kernel.

#include <algorithm>
#include <bit>
#include <retape/backends/gpu/rows/plan.hpp>
#include <retape/backends/gpu/runtime.hpp>

namespace retape::detail::gpu {
namespace {

constexpr std::int64_t kSmallBlock = 128;
/// The most shared memory for a block that does not prefetch rows. Such blocks hide each other's memory latency, so
/// several must fit one multiprocessor.
constexpr std::int64_t kSharingBytes = 64 << 10;

std::int64_t next_power_of_two(std::int64_t n) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(n)));
}

/// Whether a block has much work that does not depend on its number of rows, such as loading weights or storing column
/// sums. Such kernels want few, large, long-lived blocks; for the others, many small blocks balance the load better.
bool is_costly_to_start(const RowProblem& problem) { return problem.sums_columns || problem.turns > 4; }

/// Larger blocks leave fewer partial sums to add up.
std::int64_t preferred_block(const RowProblem& problem, bool fills_device) {
  if (!problem.sums_columns || !fills_device) return kSmallBlock;
  return problem.reduces ? kMaxRowBlock / 2 : kMaxRowBlock;
}

}  // namespace

RowPlan plan_rows(const RowProblem& problem, const RowLimits& limits) {
  const bool costly = is_costly_to_start(problem);
  const std::int64_t warp = limits.warp_size;
  // The packs that cover a row. A row that starts inside a pack may reach into one more.
  const std::int64_t needed = ceil_div(problem.width + (problem.ragged ? problem.pack_size - 1 : 0), problem.pack_size);
  const auto shared = static_cast<std::int64_t>(limits.shared_bytes - kRowStaticShared);
  const std::int64_t block_bytes = problem.keeps_columns ? shared : std::min(shared, kSharingBytes);
  const bool stages_one = problem.may_stage_one && needed <= std::int64_t{kMaxRowBlock} * problem.most_packs &&
                          16 * round_up(needed, warp * problem.most_packs) * problem.inputs > block_bytes;
  const int staged = stages_one ? 1 : problem.inputs;
  const std::int64_t thread_bytes = std::int64_t{16} * problem.most_packs * staged;
  const std::int64_t most_threads = std::min<std::int64_t>(kMaxRowBlock, block_bytes / thread_bytes / warp * warp);

  // The packs that each thread would get if the problem just filled the device. A small problem thus uses more threads,
  // each with less to do.
  const std::int64_t spread = ceil_div(problem.rows * needed, limits.multiprocessors * (costly ? 512 : 1024));
  const std::int64_t packs =
      std::min<std::int64_t>(std::max(spread, ceil_div(needed, most_threads)), problem.most_packs);
  std::int64_t threads = ceil_div(needed, packs), slices = 1;

  RowPlan plan{.rows = problem.rows, .width = problem.width, .inputs = problem.inputs, .stages_one = stages_one};
  if (threads > most_threads) {
    slices = ceil_div(threads, costly ? most_threads : kSmallBlock);
    if (problem.reduces)
      plan.exchange = threads <= limits.cluster * most_threads ? Exchange::cluster : Exchange::publish;
    if (plan.exchange == Exchange::cluster) slices = std::min<std::int64_t>(next_power_of_two(slices), limits.cluster);
    threads = ceil_div(threads, slices);
  }
  // Eight lanes read a whole cache line at once. A shorter row is better left with two packs for each lane.
  const std::int64_t team = threads > warp
                                ? round_up(threads, warp)
                                : next_power_of_two(std::max(threads, std::min<std::int64_t>(ceil_div(needed, 2), 8)));
  const std::int64_t block = std::min(most_threads, preferred_block(problem, spread > 1));
  plan.team = static_cast<int>(team);
  plan.teams = static_cast<int>(slices > 1 ? 1 : std::max<std::int64_t>(block / team, 1));
  plan.slices = static_cast<int>(slices);
  plan.packs = static_cast<int>(ceil_div(needed, team * slices));
  plan.stage_packs = (staged - 1) * problem.most_packs + plan.packs;
  if (problem.keeps_columns && spread > packs) {
    const std::int64_t fitting = shared / static_cast<std::int64_t>(plan.shared_bytes());
    plan.stages = static_cast<int>(std::min<std::int64_t>(problem.sums_columns ? 2 : 3, fitting));
  }
  return plan;
}

std::int64_t plan_groups(const RowProblem& problem, const RowPlan& plan, std::int64_t resident_blocks) {
  const std::int64_t batches = ceil_div(plan.rows, plan.teams);
  const bool in_cluster = plan.exchange == Exchange::cluster;
  const bool one_wave = problem.sums_columns || (in_cluster && is_costly_to_start(problem));
  const std::int64_t wanted = in_cluster && problem.turns > 1 ? std::max(problem.turns, 4) : problem.turns;
  std::int64_t turns = ceil_div(batches, std::max<std::int64_t>(resident_blocks / plan.slices, 1));
  if (!one_wave && turns > 4 * wanted) turns = wanted;  // with fewer waves, a partly filled last wave costs too much
  turns = std::max(turns, ceil_div(batches, kMaxBlocksY / 2));
  const std::int64_t groups = ceil_div(batches, turns);
  // A team's rows must all have the same misalignment, so that its threads keep their columns. Rows that are a multiple
  // of pack_size apart do.
  if (!problem.ragged || turns == 1) return groups;
  return std::max<std::int64_t>(groups / problem.pack_size, 1) * problem.pack_size;
}

}  // namespace retape::detail::gpu
