#include <algorithm>
#include <bit>
#include <cstdlib>
#include <retape/backends/gpu/rows/plan.hpp>
#include <retape/backends/gpu/runtime.hpp>

namespace retape::detail::gpu {
namespace {

std::int64_t knob(const RowProblem& problem, const char* name, std::int64_t fallback) {
  const char* text = std::getenv(name);
  const char* only = std::getenv("RT_SUMS");
  if (only && (*only == '1') != problem.sums_columns) return fallback;
  return text ? std::atoi(text) : fallback;
}

std::int64_t next_power_of_two(std::int64_t n) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(n)));
}

}  // namespace

RowPlan plan_rows(const RowProblem& problem, const RowLimits& limits) {
  const std::int64_t warp = limits.warp_size;
  const std::int64_t needed = ceil_div(problem.width + (problem.ragged ? problem.pack_size - 1 : 0), problem.pack_size);
  const auto shared = static_cast<std::int64_t>(limits.shared_bytes - kRowStaticShared);
  const std::int64_t thread_bytes = std::int64_t{16} * problem.most_packs * problem.inputs;
  // Several blocks must share a multiprocessor if none of them fetches ahead.
  const std::int64_t block_bytes =
      problem.keeps_columns ? shared : std::min<std::int64_t>(shared, knob(problem, "RT_KB", 64) << 10);
  const std::int64_t most_threads =
      std::min<std::int64_t>(problem.most_threads, block_bytes / thread_bytes / warp * warp);

  // A small problem is spread over more threads, each with less to do.
  const std::int64_t busy_threads =
      std::int64_t{limits.multiprocessors} * knob(problem, "RT_BUSY", problem.keeps_columns ? 256 : 512);
  const std::int64_t spread = ceil_div(problem.rows * needed, busy_threads);
  const std::int64_t packs =
      std::min<std::int64_t>(std::max(spread, ceil_div(needed, most_threads)),
                             std::min<std::int64_t>(problem.most_packs, knob(problem, "RT_PACKS", 99)));
  std::int64_t threads = ceil_div(needed, packs), slices = 1;

  RowPlan plan{.rows = problem.rows, .width = problem.width, .inputs = problem.inputs};
  if (threads > most_threads) {
    const bool clusters = threads <= limits.cluster * most_threads;
    slices = ceil_div(threads,
                      std::min(most_threads, knob(problem, "RT_SLICE", problem.keeps_columns ? most_threads : 128)));
    if (problem.reduces) plan.exchange = clusters ? Exchange::cluster : Exchange::publish;
    if (plan.exchange == Exchange::cluster) slices = std::min<std::int64_t>(next_power_of_two(slices), limits.cluster);
    threads = ceil_div(threads, slices);
  }
  // Eight lanes read a whole cache line at once.
  const std::int64_t team = threads > warp ? round_up(threads, warp)
                                           : next_power_of_two(std::max(threads, std::min<std::int64_t>(needed, 8)));
  const std::int64_t block =
      std::min(most_threads, knob(problem, "RT_BLOCK", problem.sums_columns && spread > 1 ? 512 : 128));
  plan.team = static_cast<int>(team);
  plan.teams = static_cast<int>(slices > 1 ? 1 : std::max<std::int64_t>(block / team, 1));
  plan.slices = static_cast<int>(slices);
  plan.packs = static_cast<int>(ceil_div(needed, team * slices));
  plan.stage_packs = (problem.inputs - 1) * problem.most_packs + plan.packs;
  const std::int64_t stages = !problem.keeps_columns || spread <= packs ? 1 : (problem.sums_columns ? 2 : 3);
  plan.stages = static_cast<int>(
      std::min(knob(problem, "RT_STAGES", stages), shared / static_cast<std::int64_t>(plan.shared_bytes())));
  return plan;
}

std::int64_t plan_groups(const RowProblem& problem, const RowPlan& plan, std::int64_t resident_blocks) {
  const std::int64_t batches = ceil_div(plan.rows, plan.teams);
  const bool in_cluster = plan.exchange == Exchange::cluster;
  const bool one_wave = problem.sums_columns || (in_cluster && problem.keeps_columns);
  const std::int64_t wanted = knob(problem, "RT_TURNS", one_wave ? kEveryRow : problem.turns * (in_cluster ? 2 : 1));
  std::int64_t turns = ceil_div(batches, std::max<std::int64_t>(resident_blocks / plan.slices, 1));
  if (turns > 2 * wanted) turns = wanted;  // with fewer waves than that, a partly filled one would cost too much
  turns = std::max(turns, ceil_div(batches, kMaxBlocksY / 2));
  const std::int64_t groups = ceil_div(batches, turns);
  // A team's rows must all start at the same place in a pack, so that its threads keep their columns.
  if (!problem.ragged || turns == 1) return groups;
  return std::max<std::int64_t>(groups / problem.pack_size, 1) * problem.pack_size;
}

}  // namespace retape::detail::gpu
