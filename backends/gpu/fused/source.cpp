// Writes a fused program as a kernel, in the terms of support.hpp.

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <retape/backends/gpu/fused/tiling.hpp>
#include <utility>

namespace retape::detail::gpu {
namespace {

using Kind = Instruction::Kind;
using Indices = std::vector<int>;  // of instructions

constexpr int kGatherWords = 5, kDropoutWords = 5;

std::string_view element_type(DType dtype) {
  switch (dtype) {
    case f32: return "float";
    case f16: return "Half";
    case bf16: return "BFloat16";
    case f64: return "double";
    case i64: return "std::int64_t";
    case i32: return "std::int32_t";
    case u8: return "std::uint8_t";
    case boolean: return "bool";
  }
  return "";
}

std::string_view value_type(DType dtype) {
  return element_type(dtype == boolean ? boolean : is_floating(dtype) ? accumulator_dtype(dtype) : i64);
}

/// How often a thread evaluates an instruction.
enum class Level : std::uint8_t { row, pack, element };

class Writer {
 public:
  Writer(const Program& program, const Tiling& tiling)
      : program_(program),
        code_(program.code),
        tiling_(tiling),
        rank_(program.sizes.rank()),
        phases_(program.phases()),
        sums_columns_(program.count(Kind::sum_columns) > 0) {
    const std::vector<bool> along_width = program.varies(program.width_begin, rank_),
                            within_pack = program.varies(rank_ - 1, rank_);
    int words = 0;
    for (int i = 0; i < std::ssize(code_); ++i) {
      levels_.push_back(within_pack[i] ? Level::element : along_width[i] ? Level::pack : Level::row);
      first_words_.push_back(std::exchange(words, words + word_count(code_[i])));
    }
    line("namespace retape::detail::gpu {{\n");
    line("using Index = {};", tiling.has_wide_index ? "std::int64_t" : "int");
    line("using Arguments = FusedArguments<{}, {}, {}>;", rank_, program.accesses.size(), words);
    line("constexpr int kPack = {}, kPacks = {}, kTeam = {}, kTeams = {};\n", tiling.pack, tiling.packs, tiling.team,
         tiling.teams);
    open(
        "extern \"C\" __global__ void __launch_bounds__(kTeam * kTeams) fused(const RETAPE_GRID_CONSTANT Arguments a)");
    write_kernel();
    close();
    line("\n}}");
  }

  std::string text;

 private:
  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text.append(2 * depth_, ' ').append(fmt::format(format, std::forward<Args>(args)...)).push_back('\n');
  }
  void open(std::string_view head) {
    line("{}{{", head.empty() ? "" : std::string(head) + ' ');
    ++depth_;
  }
  void close(std::string_view after = "") {
    --depth_;
    line("}}{}", after);
  }
  void open_unrolled(std::string_view loop) {
    line("#pragma unroll");
    open(loop);
  }
  template <class Wanted>
  Indices those(const Wanted& wanted) const {
    Indices found;
    for (int i = 0; i < std::ssize(code_); ++i)
      if (wanted(i)) found.push_back(i);
    return found;
  }
  Indices those_of(Kind kind) const {
    return those([&](int i) { return code_[i].kind == kind; });
  }

  std::string offset(int i) const {
    std::string terms;
    for (int axis = 0; axis < rank_; ++axis) {
      if (program_.accesses[code_[i].access].strides[axis] == 0) continue;
      terms += fmt::format("{}at[{}]", terms.empty() ? "" : " + ", axis);
      if (axis + 1 < rank_ || !tiling_.packed[code_[i].access])
        terms += fmt::format(" * Index(a.strides[{}][{}])", code_[i].access, axis);
    }
    return terms.empty() ? "0" : terms;
  }
  std::string inner_stride(int i) const {
    return tiling_.packed[code_[i].access] ? "1" : fmt::format("Index(a.strides[{}][{}])", code_[i].access, rank_ - 1);
  }
  std::string pack_type(int i) const {
    return fmt::format("{}<{}, {}>", tiling_.packed[code_[i].access] ? "Packed" : "Strided",
                       element_type(code_[i].dtype), levels_[i] == Level::element ? "kPack" : "1");
  }

  /// Whether a load is hoisted above all arithmetic, so that it is in flight together with the other such loads.
  bool is_loaded_first(int i) const {
    const bool is_early = tiling_.rows_ahead > 0 || tiling_.loads_early;
    return code_[i].kind == Kind::load && !tiling_.loops_over_row && (levels_[i] != Level::row || is_early);
  }
  /// The hoisted loads that a block repeats for each of its rows, or else those that it does only once.
  Indices first_loads(bool for_each_row) const {
    return those([&](int i) {
      if (!is_loaded_first(i)) return false;
      return for_each_row ==
             (!sums_columns_ || program_.moves(code_[i].access, program_.rows_begin, program_.width_begin));
    });
  }
  bool is_output(int i) const {
    return code_[i].kind == Kind::store || code_[i].kind == Kind::sum_columns || code_[i].kind == Kind::reduce_row;
  }
  bool is_staged(int i) const { return code_[i].kind == Kind::store && tiling_.staged[code_[i].access]; }
  bool gathers_packs(int i) const {
    return code_[i].kind == Kind::gather && levels_[i] == Level::element &&
           levels_[code_[i].inputs[0]] != Level::element;
  }
  bool draws_once_a_pack(int i) const {
    return code_[i].operation.kind == Operation::Kind::dropout && tiling_.packed[code_[code_[i].inputs[1]].access];
  }

  std::string formula(int i) const {
    const Instruction& x = code_[i];
    const Operation& operation = x.operation;
    const auto [a, b, c] = x.inputs;
    const std::string math = size_of(x.dtype) == 2 ? "float, NarrowMath" : std::string(value_type(x.dtype));
    switch (operation.kind) {
      case Operation::Kind::unary: return fmt::format("unary<UnaryOp::{}, {}>(v{})", name_of(operation.unary), math, a);
      case Operation::Kind::unary_backward:
        return fmt::format("unary_backward<UnaryOp::{}, {}>(v{}, v{})", name_of(operation.unary), math, a, b);
      case Operation::Kind::binary:
        return fmt::format("binary<BinaryOp::{}>(v{}, v{})", name_of(operation.binary), a, b);
      case Operation::Kind::compare:
        return fmt::format("compare(CompareOp::{}, v{}, v{})", name_of(operation.compare), a, b);
      case Operation::Kind::where: return fmt::format("v{} ? v{} : v{}", a, b, c);
      case Operation::Kind::dropout:
        return draws_once_a_pack(i)
                   ? fmt::format("dropout{0}.apply<kPack>(v{1}, words{0}, x{2}, e)", i, a, b)
                   : fmt::format("dropout{0}.apply<1>(v{1}, dropout{0}.words(v{2}), v{2}, 0)", i, a, b);
      case Operation::Kind::copy:
      case Operation::Kind::gather:
      case Operation::Kind::reduce:
      case Operation::Kind::cat: break;
    }
    return fmt::format("v{}", a);
  }

  std::string expression(int i) const {
    const Instruction& x = code_[i];
    const bool by_element = levels_[i] == Level::element;
    if (x.kind == Kind::number) return fmt::format("a.word<{}>({})", value_type(x.dtype), first_words_[i]);
    if (x.kind == Kind::compute) {
      const bool is_exact = element_type(x.dtype) == value_type(x.dtype) && x.operation.kind != Operation::Kind::copy;
      return is_exact ? formula(i) : fmt::format("rounded<{}>({})", element_type(x.dtype), formula(i));
    }
    if (is_loaded_first(i))
      return fmt::format("x{}[{}][{}]", i, levels_[i] == Level::row ? "0" : "k", by_element ? "e" : "0");
    if (by_element && (x.kind == Kind::load || gathers_packs(i))) return fmt::format("x{}[e]", i);
    const std::string place = by_element ? fmt::format("{} + e * {}", offset(i), inner_stride(i)) : offset(i);
    if (x.kind == Kind::position) return fmt::format("a.word<std::int64_t>({}) + {}", first_words_[i], place);
    if (x.kind == Kind::gather) return fmt::format("widened(p{0}[axis{0}.offset(v{1}) + {2}])", i, x.inputs[0], place);
    return fmt::format("widened(p{}[{}])", i, place);
  }

  void define(int i) { line("const {} v{} = {};", value_type(code_[i].dtype), i, expression(i)); }
  std::string combine(int i) const { return fmt::format("Combine<BinaryOp::{}>", name_of(code_[i].operation.binary)); }

  void write_arguments() {
    for (const int i : those([&](int i) { return code_[i].access >= 0 && code_[i].kind != Kind::position; })) {
      line("auto* const p{} = static_cast<{}{}*>(a.data[{}]);", i, is_output(i) ? "" : "const ",
           element_type(code_[i].dtype), code_[i].access);
    }
    for (const int i : those([&](int i) { return word_count(code_[i]) > 1; })) {
      if (code_[i].kind == Kind::gather) line("const auto& axis{} = a.word<GatheredAxis>({});", i, first_words_[i]);
      else line("auto dropout{} = a.word<Dropout>({});", i, first_words_[i]);
    }
    line("const Index rows = a.rows, width = a.width;");
  }

  void write_kernel() {
    write_arguments();
    line("const int lane = threadIdx.x % kTeam, team = threadIdx.x / kTeam;");
    if (tiling_.has_team_of_warps) line("int turn = 0;");
    if (!tiling_.loads_early) line("await_previous_kernel();");
    // Only the host writes a replay's random key, so reading it need not wait for the previous kernel.
    for (const int i : those([&](int i) { return code_[i].operation.kind == Operation::Kind::dropout; }))
      line("dropout{0}.key = dropout{0}.key.resolved();", i);
    if (tiling_.loops_over_blocks) open("for (Index block = blockIdx.x; block < a.blocks; block += gridDim.x)");
    line("Index outer = {}, at[{}];", tiling_.loops_over_blocks ? "block" : "blockIdx.x", rank_);
    if (program_.width_begin == 0) {
      line("const Index tile = outer, part = 0;");
    } else {
      line("const Index tile = {};", program_.count(Kind::reduce_row) > 0 ? "0" : "a.tiles.divide(outer)");
      line("const Index part = {};", program_.rows_begin > 0 ? "a.parts.divide(outer)" : "outer");
    }
    line("const Index first_column = tile * (kPacks * kTeam * kPack);");
    if (program_.rows_begin > 0) line("a.unravel<0, {}>(outer, at);", program_.rows_begin);
    for (const int i : those([&](int i) { return is_loaded_first(i); })) line("{} x{}[kPacks];", pack_type(i), i);
    if (sums_columns_) {
      write_rows();
    } else {
      line("const Index row = part * kTeams + team;");
      if (tiling_.leaves_early) line("if (row >= rows) return;");
      const Indices staged = those([&](int i) { return is_staged(i); });
      for (const int i : staged)
        line("__shared__ StagedRows<{}, kTeams * kTeam * kPacks * kPack> staged{};", element_type(code_[i].dtype), i);
      write_row();
      if (!staged.empty()) {
        line("__syncthreads();");
        line("const Index first = part * kTeams, count = (rows - first < kTeams ? rows - first : kTeams) * width;");
      }
      for (const int i : staged) line("staged{0}.flush(p{0} + first * width, int(count));", i);
    }
    if (tiling_.loops_over_blocks) close();
  }

  void write_rows() {
    const Indices sums = those_of(Kind::sum_columns);
    for (const int i : sums) line("{} sums{}[kPacks][kPack] = {{}};", value_type(code_[i].dtype), i);
    line("const Index step = Index(a.parts.value) * kTeams;");
    write_loads(first_loads(false), "x");
    if (tiling_.rows_ahead > 0) {
      line("constexpr int kAhead = {};", tiling_.rows_ahead);
      for (const int i : first_loads(true)) line("{} next{}[kAhead][kPacks];", pack_type(i), i);
      open("const auto prefetch = [&](int slot, Index row)");
      enter_row();
      write_loads(first_loads(true), "next", "[slot]");
      close(";");
      line("#pragma unroll");
      line("for (int slot = 0; slot < kAhead; ++slot) prefetch(slot, part * kTeams + team + slot * step);");
    }
    // All of a block's teams run the same number of iterations, because they share barriers.
    const int rows_at_once = std::max(tiling_.rows_ahead, 1);
    open(fmt::format("for (Index first = part * kTeams; first < rows; first += {} * step)", rows_at_once));
    open_unrolled(fmt::format("for (int slot = 0; slot < {}; ++slot)", rows_at_once));
    line("const Index row = first + slot * step + team;");
    write_row();
    close();
    close();
    open_unrolled("for (int k = 0; k < kPacks; ++k)");
    line("const Index column = first_column + k * (kTeam * kPack);");
    line("const std::int64_t first = (std::int64_t{{{}}} * a.parts.value + part) * width + column;",
         program_.rows_begin > 0 ? "outer" : "0");
    for (const int i : sums) line("store_column_sums<kTeam, kTeams>(p{0} + first, width - column, sums{0}[k]);", i);
    close();
  }

  /// Threads beyond the last row or column evaluate row or column 0 instead, and drop their results.
  void enter_row() {
    if (program_.width_begin > 0)
      line("a.unravel<{}, {}>(row < rows ? row : 0, at);", program_.rows_begin, program_.width_begin);
  }
  void open_packs() {
    if (tiling_.loops_over_row) {
      line("#pragma unroll 2");
      open("for (Index column = lane * kPack; column < width; column += kTeam * kPack)");
    } else {
      open_unrolled("for (int k = 0; k < kPacks; ++k)");
      line("const Index column = first_column + (k * kTeam + lane) * kPack;");
    }
    // A kernel that reduces rows holds a whole row, so only a thread's last pack can lie past the end. Testing only
    // that pack lets the compiler address the others at constant offsets.
    const std::string_view test =
        program_.count(Kind::reduce_row) > 0 ? "k + 1 < kPacks || column < width" : "column < width";
    line("const bool inside = {};", tiling_.fills_width || tiling_.loops_over_row ? "true" : test);
    line("a.unravel<{}, {}>(inside ? column : 0, at);", program_.width_begin, rank_);
  }

  /// With `settled` given, each load runs only if its array's bit in Arguments::settled has that value.
  void write_loads(const Indices& loads, std::string_view name, std::string_view slot = "",
                   std::optional<bool> settled = {}) {
    if (loads.empty()) return;
    open_packs();
    for (const int i : loads) {
      const std::string condition =
          settled ? fmt::format("if ((a.settled >> {} & 1) == {:d}) ", code_[i].access, *settled) : "";
      line("{}{}{}{}[k].load(p{} + ({}), {});", condition, name, i, slot, i, offset(i), inner_stride(i));
    }
    close();
  }

  void write_row() {
    const Indices loads = first_loads(true);
    if (tiling_.rows_ahead > 0) {
      open_unrolled("for (int k = 0; k < kPacks; ++k)");
      for (const int i : loads) line("x{0}[k] = next{0}[slot][k];", i);
      close();
      line("if (row + kAhead * step < rows) prefetch(slot, row + kAhead * step);");
    }
    enter_row();
    if (tiling_.loads_early) {
      line("// Weights are fetched while the kernel before this one still runs.");
      write_loads(loads, "x", "", true);
      line("await_previous_kernel();");
      write_loads(loads, "x", "", false);
    } else if (tiling_.rows_ahead == 0) {
      write_loads(loads, "x");
    }
    for (int phase = 0; phase <= *std::ranges::max_element(phases_); ++phase) write_phase(phase);
    if (tiling_.has_team_of_warps) line("turn ^= 1;");
  }

  /// Values from earlier phases are emitted again; the compiler keeps them in registers where that beats recomputing.
  void write_phase(int phase) {
    std::vector<bool> needed(code_.size());
    for (int i = static_cast<int>(code_.size()) - 1; i >= 0; --i) {
      if (phases_[i] == phase && is_output(i) && (code_[i].kind != Kind::store || levels_[i] != Level::row))
        needed[i] = true;
      for (const int input : code_[i].inputs)
        if (needed[i] && input >= 0 && levels_[input] != Level::row) needed[input] = true;
    }
    for (const int i : those([&](int i) { return phases_[i] == phase && levels_[i] == Level::row && !needed[i]; })) {
      if (code_[i].kind != Kind::store) define(i);
      else
        line("if (lane == 0 && row < rows) p{}[{}] = narrowed<{}>(v{});", i, offset(i), element_type(code_[i].dtype),
             code_[i].inputs[0]);
    }
    const Indices reductions = those([&](int i) { return needed[i] && code_[i].kind == Kind::reduce_row; });
    for (const int i : reductions)
      line("auto total{} = {}::identity<{}>();", i, combine(i), value_type(code_[i].dtype));
    write_packs(those([&](int i) { return needed[i]; }));
    write_reductions(reductions);
  }

  void write_reductions(const Indices& reductions) {
    if (!tiling_.has_team_of_warps) {
      for (const int i : reductions) line("const auto v{0} = warp_reduce(total{0}, {1}{{}}, kTeam);", i, combine(i));
      return;
    }
    // The warps' totals are double-buffered, so that a reduction needs only one barrier.
    for (const int i : reductions) {
      line("__shared__ {} warp_totals{}[2][kMaxWarps];", value_type(code_[i].dtype), i);
      line("offer<{1}>(warp_totals{0}[turn], total{0});", i, combine(i));
    }
    if (!reductions.empty()) line("__syncthreads();");
    for (const int i : reductions)
      line("const auto v{0} = team_total<{1}, kTeam>(warp_totals{0}[turn]);", i, combine(i));
  }

  /// What a thread does once for each pack, before it goes through the elements.
  void prepare_pack(int i) {
    const Instruction& x = code_[i];
    if (x.kind == Kind::store) {
      line("std::array<{}, {}> y{};", value_type(x.dtype), levels_[i] == Level::element ? "kPack" : "1", i);
    } else if (levels_[i] == Level::pack && !is_output(i)) {
      define(i);
    } else if ((x.kind == Kind::load && !is_loaded_first(i)) || gathers_packs(i)) {
      const std::string entry = x.kind == Kind::gather ? fmt::format(" + axis{}.offset(v{})", i, x.inputs[0]) : "";
      line("{} x{};", pack_type(i), i);
      line("x{0}.load(p{0} + ({1}){2}, {3});", i, offset(i), entry, inner_stride(i));
    } else if (x.kind == Kind::compute && draws_once_a_pack(i)) {
      line("const std::int64_t x{0} = a.word<std::int64_t>({1}) + {2};", x.inputs[1], first_words_[x.inputs[1]],
           offset(x.inputs[1]));
      line("const auto words{0} = dropout{0}.words(x{1});", i, x.inputs[1]);
    }
  }

  void write_packs(const Indices& needed) {
    if (needed.empty()) return;
    open_packs();
    line("const bool counts = inside && row < rows;");
    for (const int i : needed) prepare_pack(i);
    open_unrolled("for (int e = 0; e < kPack; ++e)");
    for (const int i : needed) {
      const Kind kind = code_[i].kind;
      const int input = code_[i].inputs[0];
      if (kind == Kind::store) line("y{}[{}] = v{};", i, levels_[i] == Level::element ? "e" : "0", input);
      else if (kind == Kind::sum_columns) line("if (counts) sums{}[k][e] += v{};", i, input);
      else if (kind == Kind::reduce_row) line("if (inside) total{0} = {1}{{}}(total{0}, v{2});", i, combine(i), input);
      else if (levels_[i] == Level::element) define(i);
    }
    close();
    for (const int i : needed) {
      if (code_[i].kind != Kind::store) continue;
      const std::string place = is_staged(i) ? fmt::format("staged{}.elements + (team * width + column)", i)
                                             : fmt::format("p{} + ({})", i, offset(i));
      line("if (counts) {}::store({}, {}, y{});", pack_type(i), place, inner_stride(i), i);
    }
    close();
  }

  const Program& program_;
  const std::vector<Instruction>& code_;
  const Tiling& tiling_;
  int rank_;
  std::vector<int> phases_, first_words_;
  std::vector<Level> levels_;
  bool sums_columns_;
  std::size_t depth_ = 0;
};

}  // namespace

int word_count(const Instruction& instruction) {
  if (instruction.kind == Kind::number || instruction.kind == Kind::position) return 1;
  if (instruction.kind == Kind::gather) return kGatherWords;
  return instruction.operation.kind == Operation::Kind::dropout ? kDropoutWords : 0;
}

std::string generate(const Program& program, const Tiling& tiling) { return Writer(program, tiling).text; }

std::string preamble(const PlatformText& platform) {
  constexpr std::string_view kDefinitions = R"(
#define RETAPE_HOST_DEVICE __device__
#define RETAPE_MATH_FUNCTIONS(F) F(fabs) F(exp) F(log) F(pow) F(sqrt) F(sin) F(cos) F(erf) F(tanh) F(floor) F(ceil) \
  F(rint) F(log1p) F(expm1) F(acos) F(atan2) F(fmod) F(copysign)
)";
  // cmake/fusion.cmake makes these from the headers that the eager kernels use.
  constexpr std::string_view kTypes =
#include <embedded/types.inc>
      ;
  constexpr std::string_view kFormulas =
#include <embedded/formulas.inc>
      ;
  return fmt::format("{}{}{}{}{}", kDefinitions, platform.language, kTypes, platform.intrinsics, kFormulas);
}

}  // namespace retape::detail::gpu
