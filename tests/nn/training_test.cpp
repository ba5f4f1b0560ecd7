#include <retape/core/allocator.hpp>
#include <thread>

#include "../../examples/gpt/model.hpp"
#include "small_model.hpp"

namespace retape::test {
namespace {

nn::StateDict weights_after(int steps, DType dtype = f32) {
  const Deterministic deterministic;
  manual_seed(1);
  SmallRun run(dtype);
  for (int step = 0; step < steps; ++step) run.step();
  return run.model.state_dict();
}

TEST_CASE("four steps equal two, a checkpoint and two more", "[device]") {
  const DType dtype = GENERATE(f32, bf16);
  const Deterministic deterministic;
  const ScratchFile file;
  manual_seed(1);
  SmallRun first(dtype);
  first.step();
  first.step();
  nn::save_checkpoint(file.path, first.model, first.optimizer, {{"place", "Zoë\n"}});
  SmallRun second(dtype);
  CHECK(nn::load_checkpoint(file.path, second.model, second.optimizer).at("place") == "Zoë\n");
  second.step();
  second.step();
  CHECK(identical(second.model.state_dict(), weights_after(4, dtype)));
  CHECK(second.optimizer.status().steps == 4);
}

TEST_CASE("a checkpoint from before the first step rewinds a run that has trained", "[device]") {
  const Deterministic deterministic;
  const ScratchFile file;
  manual_seed(1);
  SmallRun run(bf16);
  nn::save_checkpoint(file.path, run.model, run.optimizer);
  auto step = capture(device(), [&] { run.step(); });
  for (int i = 0; i < 3; ++i) step();
  nn::load_checkpoint(file.path, run.model, run.optimizer);
  for (int i = 0; i < 4; ++i) step();
  CHECK(identical(run.model.state_dict(), weights_after(4, bf16)));
}

TEST_CASE("the kept checkpoint of format 1 opens, and training goes on from it") {
  gpt::Model model({.layers = 1, .heads = 1, .width = 8, .context = 8, .vocab_size = 5}, {bf16, device()});
  nn::AdamW optimizer(nn::decay_matrices_only(model.parameters()));
  CHECK(nn::load_checkpoint(RETAPE_KEPT_CHECKPOINT, model, optimizer).at("vocabulary") == "\nabcé");
  CHECK(random_state().seed == 7);
  const Tensor loss = model.loss(make({1, 2, 3, 4, 0, 1, 2}, {1, 7}, i64));
  CHECK(loss.item<double>() < 0.1);
  loss.backward();
  optimizer.step();
  CHECK(optimizer.status().steps == 101);
  CHECK(optimizer.status().lr == 0.02);
}

TEST_CASE("loading copies in place, converts, and counts as a write", "[device]") {
  const ScratchFile file;
  const SmallModel saved(bf16);
  saved.calls.fill_(7);
  nn::save(file.path, saved);
  SmallModel model;
  const float* address = model.tokens.weight.data<float>();
  const Tensor stale = sum(square(model.tokens.weight));
  nn::load(file.path, model);
  CHECK(close(model.head.weight, saved.tokens.weight, 0));
  CHECK(close(model.calls, {7}));
  CHECK(model.tokens.weight.data<float>() == address);
  CHECK_THROWS_AS(stale.backward(), AutogradError);
}

TEST_CASE("a lenient load takes the names that match, and refuses a file with none") {
  const ScratchFile file;
  SmallModel model;
  nn::StateDict expected = copy_of(model.state_dict());
  expected["norm.weight"].fill_(3);
  io::write_safetensors(file.path, {{"norm.weight", expected["norm.weight"]}, {"extra", ones({1})}});
  nn::load(file.path, model, {.strict = false});
  CHECK(identical(model.state_dict(), expected));

  io::write_safetensors(file.path, {{"module.norm.weight", ones({16})}});
  CHECK_THAT(error_of([&] { nn::load(file.path, model, {.strict = false}); }),
             contains("missing tokens.weight") && contains("unexpected module.norm.weight"));
  CHECK(identical(model.state_dict(), expected));
}

TEST_CASE("a failed load names the file and the cause, and changes nothing", "[device]") {
  const ScratchFile file;
  SmallRun other, run;
  other.step();
  nn::save_checkpoint(file.path, other.model, other.optimizer);
  const io::TensorMap good = io::Safetensors(file.path).read_all();
  const io::Metadata good_metadata = io::Safetensors(file.path).metadata();
  const nn::StateDict weights = copy_of(run.model.state_dict()), state = copy_of(run.optimizer.state_dict());
  const std::uint64_t draws = random_state().draws;

  const auto check = [&](const std::string& cause, const std::function<void(io::TensorMap&, io::Metadata&)>& damage) {
    io::TensorMap tensors = good;
    io::Metadata metadata = good_metadata;
    damage(tensors, metadata);
    io::write_safetensors(file.path, tensors, metadata);
    CHECK_THAT(error_of([&] { nn::load_checkpoint(file.path, run.model, run.optimizer); }),
               contains(cause) && contains(file.path.string()));
    CHECK(identical(run.model.state_dict(), weights));
    CHECK(identical(run.optimizer.state_dict(), state));
    CHECK(random_state().draws == draws);
  };
  using Tensors = io::TensorMap&;
  using Metadata = io::Metadata&;
  check("missing norm.weight", [](Tensors tensors, Metadata) { tensors.erase("norm.weight"); });
  check("unexpected extra", [](Tensors tensors, Metadata) { tensors["extra"] = ones({1}); });
  check("norm.weight is [16], but the one to load is [4, 4]",
        [](Tensors tensors, Metadata) { tensors["norm.weight"] = ones({4, 4}); });
  check("is i64", [](Tensors tensors, Metadata) { tensors["norm.weight"] = arange(16); });
  check("missing second_moment.norm.weight",
        [](Tensors tensors, Metadata) { tensors.erase("optimizer/second_moment.norm.weight"); });
  check("counter 0 is -1", [](Tensors tensors, Metadata) { tensors["optimizer/counters"] = full({10}, -1, {f64}); });
  check("format 2", [](Tensors, Metadata metadata) { metadata["retape.checkpoint"] = "2"; });
  check("not a whole number", [](Tensors, Metadata metadata) { metadata["retape.random_seed"] = "x"; });
  check("not a checkpoint", [](Tensors, Metadata metadata) { metadata.clear(); });
}

TEST_CASE("whichever allocation of a step fails, nothing leaks and a retry equals a clean run", "[device][large]") {
  const Deterministic deterministic;
  const int good_steps = GENERATE(0, 1);  // the first step also allocates gradients and moments
  const nn::StateDict expected = weights_after(good_steps + 1, bf16);
  const std::int64_t baseline = device().memory().live_bytes;
  std::int64_t& countdown = detail::allocator_faults().fail_countdown;
  std::int64_t failures = 0;
  for (bool failed = true; failed; failures += failed ? 1 : 0) {
    CAPTURE(failures);
    REQUIRE(device().memory().live_bytes == baseline);
    manual_seed(1);
    SmallRun run(bf16);
    for (int step = 0; step < good_steps; ++step) run.step();
    const RandomState random = random_state();
    countdown = failures;
    failed = error_of<OutOfMemoryError>([&] { run.step(); }) != "nothing was thrown";
    countdown = -1;
    set_random_state(random);
    if (failed) run.step();
    REQUIRE(identical(run.model.state_dict(), expected));
  }
  CHECK(failures > 30);
}

TEST_CASE("memory is flat over 10,000 steps", "[device][large]") {
  SmallRun run;
  auto step = capture(device(), [&] { run.step(); });
  for (int i = 0; i < 5; ++i) step();
  const MemoryStats before = device().memory();
  for (int i = 0; i < 10000; ++i) step();
  CHECK(run.optimizer.status().steps == 10005);
  CHECK(device().memory().live_bytes == before.live_bytes);
  CHECK(device().memory().system_allocations == before.system_allocations);
}

TEST_CASE("threads that train separate models do not disturb each other", "[device][large]") {
  std::array<nn::StateDict, 3> results;
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (nn::StateDict& result : results) threads.emplace_back([&result] { result = weights_after(20); });
  }
  for (const nn::StateDict& result : results) CHECK(identical(result, weights_after(20)));
}

TEST_CASE("accumulating summed losses weighs batches by their token counts", "[device]") {
  const Tensor shift = leaf({0, 0}, {2});
  const double ln3 = std::log(3.0);
  double total = 0;
  for (const Tensor& logits : {make({0, 0}, {1, 2}), make({0, ln3, 0, ln3, 0, ln3}, {3, 2})}) {
    const Tensor targets = zeros({logits.size(0)}, {i64, device()});
    const Tensor loss = cross_entropy(logits + shift, targets, {.reduction = Reduction::sum}) / 4;
    loss.backward();
    total += loss.item<double>();
  }
  CHECK(std::abs(total - 1.213008) < 1e-6);
  CHECK(close(shift.grad(), {-0.6875, 0.6875}));
}

}  // namespace
}  // namespace retape::test
