#include <nlohmann/json.hpp>
#include <sstream>

#include "small_model.hpp"

namespace retape::test {
namespace {

TEST_CASE("the profiler reports both passes by op and by module, and writes a trace", "[device]") {
  SmallRun run;
  const ScratchFile file;
  const nn::Profiler profiler(device());
  run.step();
  const Tensor kept = exp(zeros({1 << 18}, {.device = device()}));
  std::ostringstream table;
  table << profiler;
  for (const char* row :
       {"\nlinear ", "\nlinear backward ", "\nattention [", "\nAdamW ", "\nblocks.*.qkv ", "\ntotal "})
    CHECK_THAT(table.str(), contains(row));

  profiler.write_trace(file.path);
  const nlohmann::json events = nlohmann::json::parse(io::read_file(file.path)).at("traceEvents");
  const nlohmann::json& last = events.at(events.size() - 2);
  CHECK(last.at("name") == "exp");
  CHECK(last.at("dur").get<double>() > 0);
  CHECK(last.at("args").at("launches") == (device().is_gpu() ? 1 : 0));
  CHECK(events.back().at("args").at("bytes").get<std::int64_t>() == device().memory().live_bytes + (1 << 20));
}

TEST_CASE("DetectNaN names the first op to make a NaN, in either pass", "[device]") {
  SmallRun run;
  const nn::DetectNaN detect;
  run.step();
  CHECK_THAT(error_of<ValueError>([] { exp(log(make({1, -1, 2}, {3}))); }),
             contains("log: the result f32[3] is NaN in 1 of 3"));
  const Tensor norm = sqrt(sum(square(leaf({0, 0}, {2})) * 0));
  CHECK_THAT(error_of<ValueError>([&] { norm.backward(); }), contains("mul backward: the gradient f32[2] is NaN"));
  run.model.blocks[1].qkv.bias.detach().fill_(NAN);
  CHECK_THAT(error_of<ValueError>([&] { run.step(); }), contains("linear (blocks.1.qkv): the result"));
}

}  // namespace
}  // namespace retape::test
