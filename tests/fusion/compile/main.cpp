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

/// The CPU runs the same programs as a GPU would.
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

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  Collector collector(std::stoi(argv[2]));
  for (int seed = 0; seed < std::stoi(argv[3]); ++seed) {
    constexpr std::array kDTypes{bf16, f32, f16, f64};
    const Fuse fuse;
    test::run_random_program(seed, {.dtype = kDTypes[seed % 4]});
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
