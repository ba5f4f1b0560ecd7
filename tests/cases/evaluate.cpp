#include "cases/evaluate.hpp"

#include <algorithm>
#include <retape/autograd/tape.hpp>
#include <retape/core/random.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/elementwise.hpp>

namespace retape::test {

Tensors inputs_of(const Case& entry, DType dtype, Device device) {
  manual_seed(1);
  Tensors inputs;
  for (const Input& input : entry.inputs) {
    Tensor x = input.make();
    const bool under_test = x.dtype() == f64;
    if (under_test) x = x.to(input.at_least_f32 && dtype != f64 ? f32 : dtype);
    inputs.push_back(x.to(device).requires_grad_(under_test && input.differentiable));
  }
  return inputs;
}

Tensors Evaluation::results() const {
  Tensors all = outputs;
  all.insert(all.end(), gradients.begin(), gradients.end());
  return all;
}

Evaluation evaluate(const Function& function, const Tensors& inputs,
                    const std::function<Tensor(const Tensor&)>& arrange) {
  manual_seed(2);
  Evaluation result{function(inputs)};
  manual_seed(3);
  Tensors roots, seeds;
  for (const Tensor& y : result.outputs) {
    Tensor& dy = result.upstream.emplace_back();
    if (!is_floating(y.dtype())) continue;
    dy = (randint(-128, 128, y.shape(), {.dtype = f32}) / 64).to(y.dtype()).to(y.device());
    if (arrange) dy = arrange(dy);
    if (!y.requires_grad()) continue;
    roots.push_back(y);
    seeds.push_back(dy);
  }
  if (!roots.empty()) backward(roots, seeds);
  for (const Tensor& x : inputs) result.gradients.push_back(x.requires_grad() ? x.grad() : Tensor{});
  return result;
}

Tensors changed(const Tensors& inputs, const std::function<Tensor(const Tensor&)>& change) {
  Tensors result;
  for (const Tensor& x : inputs) result.push_back(change(x.detach()).requires_grad_(x.requires_grad()));
  return result;
}

}  // namespace retape::test
