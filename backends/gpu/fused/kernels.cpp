// Finds or compiles the kernel for a fused program, and launches it.

#include <bit>
#include <cstring>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/fused/arguments.hpp>
#include <retape/backends/gpu/fused/disk_cache.hpp>
#include <retape/backends/gpu/fused/tiling.hpp>
#include <retape/core/check.hpp>
#include <retape/core/warn.hpp>
#include <unordered_map>

namespace retape::detail::gpu {
namespace {

using Kind = Instruction::Kind;

FusedDivisor divisor(std::int64_t value) {
  if (value > INT32_MAX) return {value, 0, 0};  // only 64-bit indices use such a divisor, and they need no magic
  const auto shift = static_cast<std::uint32_t>(std::bit_width(static_cast<std::uint64_t>(value - 1)));
  return {value, static_cast<std::uint32_t>((((std::uint64_t{1} << shift) - value) << 32) / value + 1), shift};
}

/// The bytes of a FusedArguments.
class Words {
 public:
  template <class... Values>
  void add(const Values&... values) {
    (append(values), ...);
  }

  /// Appends the instruction's scalar, GatheredAxis or Dropout, laid out as the generated kernel reads it.
  void add_for(const Instruction& x) {
    if (x.kind == Kind::gather) {
      const ScopedValue<std::string_view> op(context().op, x.origin->op), module(context().module, x.origin->module);
      const ScopedValue in_backward(context().in_backward, x.origin->in_backward);
      add(x.indexed_size, x.indexed_stride, bad_index_flag("index"));
    } else if (x.operation.kind == Operation::Kind::dropout) {
      add(x.operation.key, DropoutRule(x.operation.dropout_rate));
    } else if (word_count(x) > 0) {
      if (x.dtype == f64) add(x.number.as<double>());
      else if (is_floating(x.dtype)) add(x.number.as<float>());
      else add(x.number.as<std::int64_t>());
    }
  }

  std::vector<std::uint64_t> all;

 private:
  template <class T>
  void append(const T& value) {
    const std::size_t first = all.size();
    all.resize(first + ceil_div(sizeof(T), sizeof all[0]));
    std::memcpy(&all[first], static_cast<const void*>(&value), sizeof(T));
  }
};

/// The elements [first, first + count) of a program over one axis.
Program part_of(Program program, std::int64_t first, std::int64_t count) {
  program.sizes[0] = count;
  for (Instruction& instruction : program.code) {
    if (instruction.access < 0) continue;
    auto& [data, dtype, strides, is_settled] = program.accesses[instruction.access];
    if (instruction.kind == Kind::position)
      instruction.number = instruction.number.as<std::int64_t>() + first * strides[0];
    else data = static_cast<std::byte*>(data) + first * strides[0] * size_of(dtype);
  }
  return program;
}

/// Has no lock of its own: callers hold fusion's.
class GpuFusedKernels final : public FusedKernels {
 public:
  GpuFusedKernels()
      : compiler_(open_compiler()), preamble_(preamble(compiler_->platform())), identity_(compiler_->identity()) {
    // A compiler that loads may still lack its support libraries, or not know this card. Compiling an empty kernel
    // finds that out before any op is deferred.
    load("extern \"C\" __global__ void fused(int) {}\n");
  }

  std::int64_t parts(const Program& program) override { return parts(program, tiling(program)); }

  void run(const Program& program) override {
    // A long vector is worth a second launch for the few elements that fill no pack, and sooner in narrow dtypes.
    constexpr std::int64_t kPack = 8;
    const auto is_narrow = [](const Access& x) { return size_of(x.dtype) < 4; };
    const std::int64_t shortest = std::ranges::any_of(program.accesses, is_narrow) ? 1 << 19 : 1 << 20;
    const std::int64_t count = program.sizes[0], odd = count % kPack;
    if (program.sizes.rank() > 1 || program.count(Kind::reduce_row) > 0 || count < shortest || odd == 0)
      return launch(program);
    launch(part_of(program, 0, count - odd));
    launch(part_of(program, count - odd, odd));
  }

  std::string source(const Program& program) override { return generate(program, tiling(program)); }

 private:
  struct Compiled {
    void* kernel = nullptr;
    int resident_blocks = 0;
  };

  static Tiling tiling(const Program& program) {
    return tiling_for(program, properties().warp_size, properties().multiprocessors);
  }

  void* load(const std::string& kernel_source) const {
    const std::string source = preamble_ + kernel_source, key = identity_ + '\n' + source;
    if (const auto cached = read_cached(key))
      if (void* kernel = compiler_->load(*cached)) return kernel;
    const std::string binary = compiler_->compile(source);
    void* kernel = compiler_->load(binary);
    if (kernel == nullptr) fail<DeviceError>("the driver refuses a kernel from {}", identity_);
    write_cached(key, binary);
    return kernel;
  }

  const Compiled& compiled(const Program& program, const Tiling& tiling) {
    Compiled& known = compiled_[signature(program, tiling)];
    if (known.kernel == nullptr) {
      void* kernel = load(generate(program, tiling));
      known = {kernel, compiler_->blocks_per_multiprocessor(kernel, tiling.threads()) * properties().multiprocessors};
    }
    return known;
  }

  /// With column sums, one wave of blocks takes all the rows, so that there are few partial sums.
  std::int64_t parts(const Program& program, const Tiling& tiling) {
    const std::int64_t batches = ceil_div(program.rows(), tiling.teams);
    if (program.count(Kind::sum_columns) == 0) return batches;
    const std::int64_t wave = compiled(program, tiling).resident_blocks / (program.outer() * tiling.tiles);
    return ceil_div(batches, ceil_div(batches, std::max<std::int64_t>(wave, 1)));
  }

  void launch(const Program& program) {
    const Tiling tiling = GpuFusedKernels::tiling(program);
    const std::int64_t row_parts = parts(program, tiling), blocks = program.outer() * row_parts * tiling.tiles;
    Words words;
    std::uint64_t settled = 0;
    for (std::size_t i = 0; i < std::min<std::size_t>(program.accesses.size(), 64); ++i)
      settled |= std::uint64_t{program.accesses[i].is_settled} << i;
    words.add(blocks, program.rows(), program.width(), settled, divisor(tiling.tiles), divisor(row_parts));
    for (const std::int64_t size : program.sizes) words.add(divisor(size));
    for (const Access& access : program.accesses) words.add(access.data);
    for (const Access& access : program.accesses)
      for (const std::int64_t stride : access.strides) words.add(stride);
    for (const Instruction& instruction : program.code) words.add_for(instruction);
    words.add(0);
    compiler_->launch(compiled(program, tiling).kernel, std::min(blocks, +kMaxBlocks), tiling.threads(), words.all);
    ++context().launches;
  }

  std::unique_ptr<RuntimeCompiler> compiler_;
  std::string preamble_, identity_;
  std::unordered_map<std::string, Compiled> compiled_;
};

}  // namespace

std::unique_ptr<FusedKernels> start_fused_kernels() {
  try {
    return std::make_unique<GpuFusedKernels>();
  } catch (const DeviceError& error) {
    warn_once(fmt::format("ops on {} run one by one, which is slower, since fusion has no compiler: {}",
                          current_device(), error.what()));
    return nullptr;
  }
}

}  // namespace retape::detail::gpu
