// A user's program, which tries fusion, second derivatives, from_blob, composed ops and Autocast. It must compile as
// written against the installed package and exit with 0, with or without a GPU.
#include <iostream>
#include <retape/retape.hpp>
#include <vector>

namespace rt = retape;
namespace nn = retape::nn;
using rt::Tensor;

int failures = 0;
void expect(const char* what, bool holds) {
  if (!holds) std::cout << "wrong: " << what << '\n', ++failures;
}
bool near(const Tensor& a, const Tensor& b) { return rt::allclose(a, b, {.rtol = 1e-4, .atol = 1e-5}); }

struct Model : nn::Module {
  using Module::Module;
  nn::LSTM lstm{this, "lstm", 8, 16, {.layers = 2}};  // takes [batch, length, features]
  nn::Linear head{this, "head", 16, 4};

  Tensor operator()(const Tensor& x) const { return head(lstm(x).output.select(1, -1)); }
};

int main() {
  rt::manual_seed(1);
  const rt::Device device = rt::Device::best();
  const rt::TensorOptions here{.device = device};

  const Tensor x = rt::randn({64, 256}, here);

  // Plain arithmetic is fused.
  const Tensor large = rt::randn({512, 256}, here);
  Tensor normed;
  {
    const rt::Fuse fuse;
    normed = large * rt::rsqrt(rt::mean(large * large, -1, {.keepdim = true}) + 1e-6);
  }
  expect("fused RMSNorm", near(normed, rt::rms_norm(large)));

  // Gradients of gradients.
  const Tensor t = rt::tensor({1.F, 2.F}).to(device).requires_grad_();
  const Tensor slope = rt::gradients({rt::sum(rt::pow(t, 3))}, {t}, {}, {.create_graph = true})[0];
  rt::sum(slope).backward();
  expect("second derivative", near(t.grad(), rt::tensor({6.F, 12.F})));

  // A tensor over the user's own memory.
  std::vector<float> values{1, 2, 3, 4, 5, 6};
  const Tensor borrowed = rt::from_blob(values.data(), {2, 3});
  values[5] = 60;
  expect("from_blob", borrowed[1][2].item<float>() == 60);

  Tensor total = rt::zeros({64, 64}, here);
  total += rt::einsum("ik,jk->ij", {x, x});
  expect("einsum", rt::allclose(total, rt::linear(x, x), {.rtol = 1e-4, .atol = 1e-3}));
  expect("softplus", near(rt::softplus(rt::tensor({-100.F, 100.F})), rt::tensor({0.F, 100.F})));

  Tensor image = rt::randn({2, 8, 5, 5}, here);
  image = rt::conv_transpose2d(image, rt::randn({8, 4, 4, 4}, here), {}, {.stride = 2, .padding = 1});
  image = rt::interpolate(rt::group_norm(image, 2), {.size = 20});
  expect("image shape", image.shape() == rt::Shape{2, 4, 20, 20});

  // An f32 model trains with bf16 products.
  Model model({.device = device});
  nn::AdamW optimizer(model.parameters(), {.lr = 0.02});
  const Tensor inputs = rt::randn({16, 5, 8}, here), labels = rt::randint(0, 4, {16}, {.device = device});
  auto step = rt::capture(device, [&] {
    optimizer.zero_grad();
    const rt::Autocast autocast(rt::bf16);
    const Tensor loss = rt::cross_entropy(model(inputs), labels);
    loss.backward();
    optimizer.step();
    return loss;
  });
  for (int i = 0; i < 200; ++i) step();
  expect("training", step().item<float>() < 0.1);
  return failures;
}
