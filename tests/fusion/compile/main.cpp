// Compiles what fusion generates for random programs with the GPU's run-time compiler, which needs no card.
//   fusion-compiles ARCHITECTURE WARP_SIZE PROGRAMS

#include <iostream>
#include <retape/backends/gpu/fused/tiling.hpp>
#include <retape/fusion/fuse.hpp>
#include <set>

#include "fusion/programs.hpp"

namespace {

using namespace retape;
using namespace retape::detail;

/// The CPU runs the programs that a GPU would, apart from those that lookup_with_dropout() stands for.
struct Collector : Observer {
  explicit Collector(int lanes) : warp_size(lanes) {}
  void group_begins(const FusedGroup& group) override {
    sources.insert(gpu::generate(*group.program, gpu::tiling_for(*group.program, warp_size, 2)));
    // Only a GPU makes products, whose kernels load their matrices in a way of their own.
    auto product = *group.program;
    product.has_product = true;
    if (product.count(detail::Instruction::Kind::reduce_row) > 0)
      sources.insert(gpu::generate(product, gpu::tiling_for(product, warp_size, 2)));
  }

  int warp_size;
  std::set<std::string> sources;
};

/// dropout(embedding(ids, table)) for 24 ids and rows of 64.
Program lookup_with_dropout(DType dtype) {
  using Kind = Instruction::Kind;
  Program program{.sizes = {24, 64}};
  program.accesses = {
      {nullptr, i64, {1, 0}}, {nullptr, dtype, {0, 1}}, {nullptr, i64, {64, 1}}, {nullptr, dtype, {64, 1}}};
  program.code = {{.kind = Kind::load, .dtype = i64, .access = 0},
                  {.kind = Kind::gather,
                   .dtype = dtype,
                   .inputs = {0, -1, -1},
                   .access = 1,
                   .indexed_size = 9,
                   .indexed_stride = 64},
                  {.kind = Kind::position, .dtype = i64, .access = 2, .number = 0},
                  {.kind = Kind::compute,
                   .dtype = dtype,
                   .inputs = {1, 2, -1},
                   .operation = {.kind = Operation::Kind::dropout, .dropout_rate = 0.5}},
                  {.kind = Kind::store, .dtype = dtype, .inputs = {3, -1, -1}, .access = 3}};
  return program;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  Collector collector(std::stoi(argv[2]));
  for (int seed = 0; seed < std::stoi(argv[3]); ++seed) {
    constexpr std::array kDTypes{bf16, f32, f16, f64};
    const ScopedValue<std::int64_t> any_size(modes().fewest_fused_on_cpu, 0);
    const Fuse fuse;
    test::run_random_program(seed, {.dtype = kDTypes[seed % 4]});
    const Program lookup = lookup_with_dropout(kDTypes[seed % 4]);
    collector.group_begins({.program = &lookup});
  }
  const auto compiler = gpu::open_compiler(argv[1]);
  const std::string preamble = gpu::preamble(compiler->platform());
  for (const std::string& source : collector.sources) {
    try {
      compiler->compile(preamble + source);
    } catch (const Error& error) {
      std::cout << source << error.what() << '\n';
      return 1;
    }
  }
  std::cout << collector.sources.size() << " kernels compile with " << compiler->identity() << '\n';
  return collector.sources.empty() ? 1 : 0;
}
