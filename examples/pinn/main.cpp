// A physics-informed network solves the heat equation du/dt = k d2u/dx2 on a rod, for x and t from 0 to 1.
//
// It sees no solved values. Its loss is how badly it breaks the equation at random points, which takes its own first
// and second derivatives, and then the gradient of those. The known solution serves only to measure the error.
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <retape/compare/chart.hpp>
#include <retape/retape.hpp>

#include "common/cli.hpp"

namespace {

namespace rt = retape;
namespace nn = retape::nn;
using rt::Tensor;
using std::numbers::pi;

constexpr double kDiffusivity = 0.05;
constexpr std::int64_t kWidth = 32, kPoints = 256;

/// The temperature at t = 0. Both ends of the rod are held at 0.
Tensor initial(const Tensor& x) { return rt::sin(pi * x) + 0.5 * rt::sin(3 * pi * x); }

/// Each sine decays on its own, at a rate that grows with the square of its frequency.
Tensor exact(const Tensor& x, const Tensor& t) {
  const Tensor decay = -kDiffusivity * pi * pi * t;
  return rt::exp(decay) * rt::sin(pi * x) + 0.5 * rt::exp(9 * decay) * rt::sin(3 * pi * x);
}

struct Temperature : nn::Module {
  using Module::Module;
  nn::Linear first{this, "first", 2, kWidth, {.weight_init = nn::init::normal(0, 1.5)}};
  nn::Linear second{this, "second", kWidth, kWidth};
  nn::Linear out{this, "out", kWidth, 1};

  /// x and t are [points, 1]. The network's part vanishes at t = 0 and at both ends, so those conditions hold exactly.
  Tensor operator()(const Tensor& x, const Tensor& t) const {
    const Tensor free = out(rt::tanh(second(rt::tanh(first(2 * rt::cat({x, t}, 1) - 1)))));
    return initial(x) + 4 * t * x * (1 - x) * free;
  }
};

/// A point's temperature depends only on that point, so the gradient of the sum holds each point's own derivatives.
Tensor equation_loss(const Temperature& model, rt::Device device) {
  const Tensor x = rt::rand({kPoints, 1}, {.device = device}).requires_grad_();
  const Tensor t = rt::rand({kPoints, 1}, {.device = device}).requires_grad_();
  const std::vector<Tensor> slopes = rt::gradients({rt::sum(model(x, t))}, {x, t}, {}, {.create_graph = true});
  const Tensor curvature = rt::gradients({rt::sum(slopes[0])}, {x}, {}, {.create_graph = true})[0];
  return rt::mean(rt::square(slopes[1] - kDiffusivity * curvature));
}

/// The norm of the error over a grid, as a share of the solution's norm.
double relative_error(const Temperature& model, rt::Device device) {
  constexpr std::int64_t kSide = 101;
  const Tensor x = rt::linspace(0, 1, kSide, {.device = device}).expand({kSide, kSide});
  const Tensor xs = x.reshape({-1, 1}), ts = x.transpose(0, 1).reshape({-1, 1});
  const Tensor truth = exact(xs, ts);
  return rt::sqrt(rt::sum(rt::square(model(xs, ts) - truth)) / rt::sum(rt::square(truth))).item<double>();
}

/// An SVG picture of the temperature along the rod at four times: lines are exact, and dots are the network's.
std::string plot(const Temperature& model, rt::Device device, double error) {
  namespace chart = rt::chart;
  constexpr std::array kTimes{0.0, 0.15, 0.4, 1.0};
  constexpr std::array kColours{chart::kRed, chart::kOrange, chart::kGreen, chart::kBlue};
  const Tensor x = rt::linspace(0, 1, 101, {.device = device}).unsqueeze(1);
  std::vector<chart::Series> curves;
  for (std::size_t curve = 0; curve < kTimes.size(); ++curve) {
    const Tensor t = rt::full_like(x, kTimes[curve]);
    const std::vector<double> xs = x.to_vector<double>(), truth = exact(x, t).to_vector<double>();
    const std::vector<double> learnt = model(x, t).to_vector<double>();
    curves.push_back({fmt::format("t = {}", kTimes[curve]), kColours[curve]});
    for (std::size_t i = 0; i < xs.size(); ++i) {
      curves.back().line.push_back({xs[i], truth[i]});
      if (i % 4 == 0) curves.back().dots.push_back({xs[i], learnt[i]});
    }
  }
  return chart::line_chart(
      fmt::format("Temperature in a rod: exact (lines) and learnt (dots). Relative error {:.2f}%", 100 * error),
      "position x", chart::round_axis(0, 1, 0.1), chart::round_axis(0, 1.1, 0.1), curves);
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run("retape-pinn", "Solves the heat equation with a physics-informed network", [&](CLI::App& app) {
    std::int64_t steps = 500;
    std::uint64_t seed = 1;
    std::string out = "heat.svg", device_name, json;
    app.add_option("--steps", steps, "Steps to train")->check(examples::between(1, 1e9))->capture_default_str();
    examples::add_path_option(app, "--out", out, "The SVG plot to write")->capture_default_str();
    examples::add_seed_option(app, seed, "For weights and points");
    examples::add_device_option(app, device_name);
    examples::add_path_option(app, "--json", json, "Write the results to this file");
    app.parse(argc, argv);
    const rt::Device device = examples::choose_device(device_name);
    examples::check_outputs({out, json});

    rt::manual_seed(seed);
    Temperature model({.device = device});
    nn::AdamW optimizer(
        model.parameters(),
        {.lr = 0.02, .beta2 = 0.99, .weight_decay = 0, .schedule = {.warmup_steps = steps / 20, .decay_steps = steps}});
    auto train_step = rt::capture(device, [&] {
      optimizer.zero_grad();
      const Tensor loss = equation_loss(model, device);
      loss.backward();
      optimizer.step();
      return loss;
    });
    examples::Progress progress(steps);
    for (std::int64_t step = 1; step <= steps; ++step) {
      const Tensor loss = train_step();
      progress.update(step);
      if (step % 100 == 0) examples::log("step {}: loss {:.2e}", step, loss.item<double>());
    }

    const rt::NoGrad no_grad;
    const double error = relative_error(model, device);
    rt::io::write_file(out, plot(model, device, error));
    examples::write_json(json, device, {{"steps", steps}, {"relative_error", error}});
    examples::log("wrote {}", out);
    fmt::print("relative error {:.3f}%\n", 100 * error);
    return 0;
  });
}
