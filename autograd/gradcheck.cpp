#include <cmath>
#include <random>
#include <retape/autograd/gradcheck.hpp>
#include <retape/autograd/tape.hpp>
#include <retape/core/check.hpp>
#include <retape/core/random.hpp>
#include <retape/core/raw.hpp>

namespace retape {
namespace {

Tensor like(const Tensor& model, const std::vector<double>& values) {
  return detail::raw_clone(tensor(values, model.shape()), model.options());
}

}  // namespace

void gradcheck(const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& function,
               const std::vector<Tensor>& inputs, const GradcheckOptions& options) {
  const auto evaluate = [&, start = random_state()](const std::vector<Tensor>& arguments) {
    set_random_state(start);
    return function(arguments);
  };

  std::vector<Tensor> arguments = inputs;
  std::vector<Tensor> leaves;
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || !inputs[i].requires_grad()) continue;
    detail::check_dtype(fmt::format("gradcheck: input {}", i), inputs[i], f64);
    arguments[i] = leaves.emplace_back(inputs[i].detach().requires_grad_());
    positions.push_back(i);
  }
  if (leaves.empty()) detail::fail<AutogradError>("gradcheck: no input requires a gradient");

  // An output without a history still counts below, so an op that cuts the graph fails the check.
  const std::vector<Tensor> outputs = evaluate(arguments);
  std::vector<std::vector<double>> weights(outputs.size());
  std::vector<Tensor> results;
  std::vector<Tensor> upstream;
  std::mt19937_64 engine(outputs.size());
  std::normal_distribution<double> normal;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].defined() || !is_floating(outputs[i].dtype())) continue;
    weights[i].resize(outputs[i].numel());
    for (double& weight : weights[i]) weight = normal(engine);
    if (!outputs[i].requires_grad()) continue;
    results.push_back(outputs[i]);
    upstream.push_back(like(outputs[i], weights[i]));
  }
  const std::vector<Tensor> analytic = gradients(results, leaves, upstream);

  const NoGrad no_grad;
  const auto slope = [&](std::size_t position, std::vector<double> values, std::size_t element) {
    std::vector<Tensor> moved = arguments;
    values[element] += options.step;
    moved[position] = like(inputs[position], values);
    const std::vector<Tensor> above = evaluate(moved);
    values[element] -= 2 * options.step;
    moved[position] = like(inputs[position], values);
    const std::vector<Tensor> below = evaluate(moved);
    double rise = 0;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (weights[i].empty()) continue;
      const std::vector<double> high = above[i].to_vector<double>();
      const std::vector<double> low = below[i].to_vector<double>();
      for (std::size_t j = 0; j < high.size(); ++j)
        if (high[j] != low[j]) rise += weights[i][j] * (high[j] - low[j]);  // a constant infinity has no slope
    }
    return rise / (2 * options.step);
  };
  for (std::size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    const std::vector<double> values = leaves[leaf].to_vector<double>();
    const std::vector<double> claimed = analytic[leaf].to_vector<double>();
    for (std::size_t element = 0; element < values.size(); ++element) {
      const double numeric = slope(positions[leaf], values, element);
      const bool agrees = std::abs(claimed[element] - numeric) <= options.atol + options.rtol * std::abs(numeric);
      if (!agrees || !std::isfinite(numeric))
        detail::fail<AutogradError>("gradcheck: at element {} of input {} the tape gives {}, but differences give {}",
                                    element, positions[leaf], claimed[element], numeric);
    }
  }
}

}  // namespace retape
