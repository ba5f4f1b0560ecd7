// Fits a line through every layer of the library, and exits with 0 if that worked.

#include <iostream>
#include <retape/retape.hpp>

namespace rt = retape;

struct Model : rt::nn::Module {
  rt::nn::Linear line{this, "line", 3, 1};
};

int main() {
  const rt::Device device = rt::Device::best();
  const rt::Tensor x = rt::randn({64, 3}, {.device = device});
  const rt::Tensor y = rt::sum(x, -1, {.keepdim = true}) + 2;

  Model model;
  model.to(device);
  rt::nn::AdamW optimizer(model.parameters(), {.lr = 0.05, .weight_decay = 0});
  for (int step = 0; step < 300; ++step) {
    optimizer.zero_grad();
    rt::mse_loss(model.line(x), y).backward();
    optimizer.step();
  }
  const auto loss = rt::mse_loss(model.line(x), y).item<float>();
  std::cout << "loss " << loss << " on " << device << '\n';
  if (!(loss < 1e-4F)) return 1;

  // Typed errors cross the library's boundary.
  try {
    rt::matmul(x, x);
  } catch (const rt::ShapeError&) {
    return 0;
  }
  return 2;
}
