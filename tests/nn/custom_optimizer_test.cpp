#include <cmath>

#include "small_model.hpp"

namespace retape::test {
namespace {

void step_with(nn::Optimizer& optimizer, const Tensor& p, const Tensor& grad) {
  optimizer.zero_grad();
  p.backward(grad);
  optimizer.step();
}

/// AdamW as a user would write it, partly in place.
struct OwnAdam : nn::CustomOptimizer {
  OwnAdam(const nn::ParameterList& parameters, const nn::OptimizerOptions& options)
      : CustomOptimizer("OwnAdam", parameters, options) {}

  nn::StateDict initial_state(const Tensor& weight) const override {
    const Tensor zero = zeros_like(weight);
    return {{"mean", zero}, {"square", zero}};
  }
  Tensor direction(nn::ParameterStep& step) const override {
    const Tensor grad = step.grad(), mean = step.state("mean").mul_(0.9).add_(0.1 * grad);
    Tensor& square = step.state("square");
    square = 0.75 * square + 0.25 * grad * grad;
    if (fails) return sum(grad);
    return mean / (1 - pow(0.9, step.steps())) / (sqrt(square / (1 - pow(0.75, step.steps()))) + 1e-8);
  }
  bool fails = false;
};

TEST_CASE("a user's optimizer gets master weights, clipping, the schedule, skipping and capture", "[device]") {
  const DType dtype = GENERATE(f32, bf16, f16, f64);
  const FuseAll fuse(GENERATE(false, true));
  manual_seed(1);
  const Tensor start = randn({37}, {dtype, device()});
  const Tensor p = start.clone().requires_grad_(), q = start.clone().requires_grad_();
  const nn::Schedule schedule{.warmup_steps = 2, .decay_steps = 5, .min_lr = 1e-3};
  nn::AdamW built_in(
      {{p, "w"}},
      {.lr = 0.01, .beta2 = 0.75, .weight_decay = 0.3, .max_grad_norm = 1, .schedule = schedule, .loss_scale = 4});
  OwnAdam own({{q, "w"}}, {.lr = 0.01, .weight_decay = 0.3, .max_grad_norm = 1, .schedule = schedule, .loss_scale = 4});
  auto step = capture(device(), [&](const Tensor& grad) { step_with(own, q, grad); });
  for (int i = 0; i < 7; ++i) {
    const Tensor grad = i == 3 ? full_like(start, NAN) : randn_like(start) * (i % 2 + 0.25);
    step_with(built_in, p, grad);
    step(grad);
  }
  CHECK(own.status().skipped_steps == 1);
  CHECK(close(own.state_dict().at("mean.w"), built_in.state_dict().at("first_moment.w")));
  if (size_of(dtype) == 2) CHECK(close(own.state_dict().at("master.w"), built_in.state_dict().at("master.w")));
  else CHECK(close(q, p, dtype == f64 ? 1e-12 : 1e-5));
}

TEST_CASE("a user's optimizer that throws changes nothing", "[device]") {
  const Tensor p = leaf({1, 2}, {2});
  OwnAdam own(std::vector{p}, {});
  step_with(own, p, ones_like(p));
  const Tensor weight = p.detach().clone();
  const nn::StateDict state = copy_of(own.state_dict());
  own.fails = true;
  CHECK_THAT(error_of<ShapeError>([&] { own.step(); }),
             contains("OwnAdam: the direction of parameter_0 is [], but must be [2]"));
  CHECK(identical(p, weight));
  CHECK(identical(own.state_dict(), state));
}

/// The manual's example.
struct Lion : nn::CustomOptimizer {
  Lion(const nn::ParameterList& parameters, const nn::OptimizerOptions& options)
      : CustomOptimizer("Lion", parameters, options) {}

  nn::StateDict initial_state(const Tensor& weight) const override { return {{"momentum", zeros_like(weight)}}; }

  Tensor direction(nn::ParameterStep& step) const override {
    const Tensor grad = step.grad();
    Tensor& momentum = step.state("momentum");
    Tensor direction = sign(0.9 * momentum + 0.1 * grad);
    momentum = 0.99 * momentum + 0.01 * grad;
    return direction;
  }
};

TEST_CASE("a user's optimizer follows groups, and passes over a frozen parameter", "[device]") {
  const Tensor p = leaf({1}, {1}), q = leaf({1}, {1}), frozen = make({1}, {1});
  Lion lion({{.parameters = {p, frozen}}, {.parameters = {q}, .lr_scale = 0.5, .weight_decay = 1}}, {.lr = 0.25});
  for (const double grad : {100.0, -1.0}) {
    lion.zero_grad();
    sum((p + q + frozen) * grad).backward();
    lion.step();
  }
  CHECK(close(cat({p, q, frozen}), {0.5, 0.53125, 1}));
}

TEST_CASE("RMSprop follows its formula", "[device]") {
  const double momentum = GENERATE(0.0, 0.5);
  const FuseAll fuse(GENERATE(false, true));
  const Tensor p = leaf({1}, {1});
  nn::RMSprop optimizer({p}, {.lr = 0.1, .alpha = 0.9, .weight_decay = 0.25, .momentum = momentum});
  double weight = 1, square = 0, velocity = 0;
  for (const double grad : {2.0, -1.0, 0.5}) {
    step_with(optimizer, p, make({grad}, {1}));
    const double total = grad + 0.25 * weight;
    square = 0.9 * square + 0.1 * total * total;
    velocity = momentum * velocity + total / (std::sqrt(square) + 1e-8);
    CHECK(close(p, {weight -= 0.1 * velocity}));
  }
}

TEST_CASE("Muon maps each singular value through its polynomial, in batches of any shapes", "[device]") {
  const auto iterated = [](double s) {
    for (int i = 0; i < 5; ++i) s = 3.4445 * s - 4.775 * std::pow(s, 3) + 2.0315 * std::pow(s, 5);
    return s;
  };
  const DType dtype = GENERATE(f32, f64);
  const FuseAll fuse(GENERATE(false, true));
  const double a = iterated(0.6), b = iterated(0.8), tall = std::sqrt(1.5);
  // bf16's rounding grows through the iterations.
  const double tolerance = dtype == f64 ? 1e-12 : device().is_gpu() ? 0.15 : 1e-4;
  const std::vector<Tensor> grads{make({0, 3, 0, 0, 0, -4}, {2, 3}, dtype), make({0, 40, 0, 0, 30, 0}, {3, 2}, dtype),
                                  make({4, 0, 0, 0, 3, 0}, {2, 3}, dtype), make({3, 0, 0, 0, 4, 0}, {2, 1, 3}, dtype)};
  std::vector<Tensor> weights;
  weights.reserve(grads.size());
  for (const Tensor& grad : grads) weights.push_back(zeros_like(grad).requires_grad_());
  nn::Muon optimizer(weights, {.lr = 1});
  backward(weights, grads);
  optimizer.step();
  CHECK(close(weights[0], {0, -a, 0, 0, 0, b}, tolerance));
  CHECK(close(weights[1], {0, -b * tall, 0, 0, -a * tall, 0}, tolerance));
  CHECK(close(weights[2], {-b, 0, 0, 0, -a, 0}, tolerance));
  CHECK(close(weights[3], {-a, 0, 0, 0, -b, 0}, tolerance));

  // Nesterov's momentum after the gradients g and h is a multiple of 0.95^2 g + 1.95 h.
  optimizer.zero_grad();
  backward(weights, {grads[0], grads[1], make({-1, 0, 0, 0, 0, 0}, {2, 3}, dtype), grads[3]});
  const Tensor before = weights[2].detach().clone();
  optimizer.step();
  const double c = 0.9025 * 4 - 1.95, d = 0.9025 * 3, norm = std::hypot(c, d);
  CHECK(close(weights[2] - 0.9 * before, {-iterated(c / norm), 0, 0, 0, -iterated(d / norm), 0}, tolerance));
  CHECK_THAT(error_of<ShapeError>([] { const nn::Muon made({{leaf({1}, {1}), "bias"}}); }),
             contains("bias [1] is not a matrix"));
}

TEST_CASE("a weight average is unbiased and keeps what bf16 would round away", "[device]") {
  const FuseAll fuse(GENERATE(false, true));
  nn::BatchNorm model(nullptr, "norm", 1);
  model.to(bf16);
  model.to(device());
  nn::WeightAverage average(model, 0.999);
  auto update = capture(device(), [&] { average.update(); });
  double sum = 0, total = 0;
  for (const double value : {2.0, 2.0, 2.015625, 2.0}) {
    model.weight.detach().fill_(value);
    model.running_mean.fill_(value);
    update();
    sum = 0.999 * sum + value;
    total = 0.999 * total + 1;
    CHECK(close(average.state_dict().at("weight"), {sum / total}, 1e-6));
    CHECK(close(average.state_dict().at("running_mean"), {value}));
  }
  nn::BatchNorm other(nullptr, "other", 1);
  average.copy_to(other);
  CHECK(close(other.weight, {sum / total}, 1e-6));
}

/// Two models, three optimizers and an average.
struct ManyParts {
  SmallRun run{bf16};
  SmallModel critic;
  nn::Muon muon{{critic.blocks[0].qkv.weight, critic.blocks[1].qkv.weight}, {.lr = 0.02}};
  nn::RMSprop rmsprop{critic.norm.parameters()};
  nn::WeightAverage average{run.model, 0.5};
  const std::vector<nn::CheckpointPart> parts{{"", run.model},  {"", run.optimizer}, {"critic", critic},
                                              {"critic", muon}, {"gains", rmsprop},  {"average", average}};

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      run.step();
      average.update();
      critic.zero_grad();
      critic.loss(randint(0, 8, {3, 6}, {.device = device()})).backward();
      muon.step();
      rmsprop.step();
    }
  }
};

TEST_CASE("a checkpoint of several models and optimizers resumes exactly, or changes nothing", "[device]") {
  const Deterministic deterministic;
  const FuseAll fuse(GENERATE(false, true));
  const ScratchFile file;
  ManyParts first, second;
  SmallModel alone;
  first.train(2);
  nn::save_checkpoint(file.path, first.parts, {{"epoch", "1"}});
  nn::load(file.path, "critic", alone);
  CHECK(identical(alone.state_dict(), first.critic.state_dict()));
  CHECK_THAT(error_of([&] { nn::load(file.path, "judge", alone); }), contains("no model named 'judge'"));
  first.train(2);

  const nn::StateDict untouched = copy_of(second.critic.state_dict());
  const auto refusal = [&](std::size_t index, const nn::CheckpointPart& replacement) {
    std::vector<nn::CheckpointPart> parts = second.parts;
    parts[index] = replacement;
    return error_of<ValueError>([&] { nn::load_checkpoint(file.path, parts); });
  };
  nn::RMSprop with_momentum(second.critic.norm.parameters(), {.momentum = 0.5});
  CHECK_THAT(refusal(4, {"gains", with_momentum}), contains("missing momentum.weight"));
  CHECK_THAT(refusal(3, {"critic", second.rmsprop}), contains("Muon does not fit RMSprop"));
  CHECK_THAT(refusal(5, {"mean", second.average}), contains("no model named 'mean'"));
  CHECK_THAT(error_of([&] { nn::load_checkpoint(file.path, second.run.model, second.run.optimizer); }),
             contains("not asked for"));
  CHECK(identical(second.critic.state_dict(), untouched));

  CHECK(nn::load_checkpoint(file.path, second.parts).at("epoch") == "1");
  second.train(2);
  CHECK(identical(second.critic.state_dict(), first.critic.state_dict()));
  CHECK(identical(second.average.state_dict(), first.average.state_dict()));
}

}  // namespace
}  // namespace retape::test
