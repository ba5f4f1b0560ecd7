// Shares a fused program out among the threads. The CPU interprets it, and so needs no compiler.

#include <algorithm>
#include <retape/backends/cpu/backend.hpp>
#include <retape/backends/cpu/fused/schedule.hpp>
#include <retape/backends/cpu/parallel.hpp>
#include <retape/core/allocator.hpp>
#include <retape/core/check.hpp>

namespace retape::detail::cpu {
namespace {

using Kind = Instruction::Kind;

class CpuFusedKernels final : public FusedKernels {
 public:
  /// The number of partial sums for a column sum. It depends only on the shape, so that any number of threads gives the
  /// same bits. Capping the rows of a part limits the rounding error.
  std::int64_t parts(const Program& program) override {
    constexpr std::int64_t kWantedTasks = 32, kShortest = 32, kLongest = 512;
    const std::int64_t rows = program.rows();
    return std::max(std::min(ceil_div(kWantedTasks, program.outer()), ceil_div(rows, kShortest)),
                    ceil_div(rows, kLongest));
  }

  void run(const Program& whole) override {
    const Schedule schedule(whole);
    const Program& program = schedule.program;
    const std::int64_t rows = program.rows(), width = program.width();
    // A task is some rows, and without row reductions only some of their columns. A long program is worth sharing out
    // over fewer elements.
    const std::int64_t cost = std::clamp<std::int64_t>(std::ssize(program.code) / 3, 1, 4);
    const std::int64_t grain = std::clamp(ceil_div(program.sizes.numel(), thread_count()), kGrain / cost, kGrain);
    const std::int64_t task_width = schedule.reduces_rows ? width : std::min(width, kGrain);
    const std::int64_t row_parts =
        program.count(Kind::sum_columns) > 0 ? parts(program) : ceil_div(rows * width, std::max(width, grain));
    const std::int64_t column_parts = ceil_div(width, task_width), tasks = program.outer() * row_parts * column_parts;
    const Buffer scratch(Device::cpu(), schedule.bytes * std::min<std::int64_t>(tasks, thread_count()));
    parallel_for(tasks, grain_for(cost * program.sizes.numel() / tasks),
                 [&](std::int64_t begin, std::int64_t end, int thread) {
                   for (std::int64_t task = begin; task < end; ++task) {
                     const std::int64_t column = task % column_parts * task_width, part = task / column_parts;
                     const std::int64_t first = part / row_parts * rows, share = part % row_parts;
                     interpret(schedule, scratch.data<std::byte>() + thread * schedule.bytes,
                               {first + rows * share / row_parts, first + rows * (share + 1) / row_parts, column,
                                std::min(column + task_width, width), part});
                   }
                 });
  }

  std::string source(const Program& program) override {
    std::string text =
        fmt::format("over {} outer, {} rows, width {}:\n", program.outer(), program.rows(), program.width());
    for (std::size_t i = 0; i < program.code.size(); ++i) {
      const Instruction& instruction = program.code[i];
      text += fmt::format("  v{} = {} {}", i, instruction.dtype, name_of(instruction));
      for (const int input : instruction.inputs) text += input >= 0 ? fmt::format(" v{}", input) : "";
      if (instruction.access >= 0 && instruction.kind != Kind::sum_columns)
        text += fmt::format(" at strides {}", program.accesses[instruction.access].strides);
      text += '\n';
    }
    return text;
  }
};

}  // namespace

FusedKernels& fused_kernels() {
  static CpuFusedKernels instance;
  return instance;
}

}  // namespace retape::detail::cpu
