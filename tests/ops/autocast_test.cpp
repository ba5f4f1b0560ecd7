#include <retape/autograd/recompute.hpp>
#include <retape/autograd/tape.hpp>
#include <retape/core/capture.hpp>
#include <retape/core/random.hpp>
#include <retape/fusion/fuse.hpp>
#include <retape/ops/ops.hpp>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

Tensor of(DType dtype, const Shape& shape = {2, 2}) { return ones(shape, {dtype, device()}); }

TEST_CASE("Autocast promotes as PyTorch does, and only while it lives", "[device]") {
  const Tensor narrow = of(bf16), wide = of(f32), mask = of(boolean), ids = of(i64);
  {
    const Autocast autocast(bf16);
    const std::vector<std::pair<Tensor, DType>> results{
        {narrow + wide, f32},
        {narrow * of(f16), f32},
        {narrow - of(f64), f64},
        {narrow * mask, bf16},
        {narrow * ids, bf16},
        {narrow * of(f32, {}), bf16},
        {of(bf16, {}) * of(f32, {}), f32},
        {ids * of(f16, {}), f16},
        {of(u8) + of(i64, {}), u8},
        {of(u8) + of(i32), i32},
        {ids * 0.5, f32},
        {ids / ids, f32},
        {mask + 1, i64},
        {mask * mask, boolean},
        {tril(mask), boolean},
        {narrow < wide, boolean},
        {where(mask, narrow, wide), f32},
        {masked_fill(ids, mask, 2.0), i64},
        {maximum(narrow, wide), f32},
        {clamp(ids, 0.5), f32},
        {cat({narrow, wide, ids}), f32},
        {stack({narrow, ids}), bf16},
        {scatter_add(wide, 0, ids, narrow), f32},
        {swiglu(narrow, wide), f32},
        {sin(ids), f32},
        {narrow.clone().add_(wide), bf16},
        {mse_loss(narrow, wide), f32},
    };
    for (std::size_t i = 0; i < results.size(); ++i) {
      INFO("result " << i);
      CHECK(results[i].first.dtype() == results[i].second);
    }
    CHECK(close(of(f16) * 0x1p-10 * make({0x1p20}, {}), {1024}));
    CHECK_THROWS_AS(ids.clone().add_(wide), DTypeError);
    const Autocast strict(std::nullopt);
    CHECK_THROWS_AS(narrow + wide, DTypeError);
  }
  CHECK_THROWS_AS(narrow + wide, DTypeError);
  CHECK_THROWS_AS(linear(narrow, wide), DTypeError);
  CHECK_THROWS_AS(Autocast(i32), DTypeError);
}

TEST_CASE("Autocast narrows products, and widens what needs the range", "[device]") {
  const DType dtype = GENERATE(bf16, f16);
  const Tensor narrow = of(dtype), wide = of(f32), batch = of(f32, {3, 2, 2});
  const Autocast autocast(dtype);
  for (const Tensor& y :
       {linear(wide, wide, of(f32, {2})), linear(of(bf16), of(f16)), matmul(narrow, wide), matmul(batch, batch),
        matmul(wide, of(f32, {2})), tanh(narrow), gelu(narrow), mean(narrow), bias_gelu(narrow, of(f32, {2}))})
    CHECK(y.dtype() == dtype);
  for (const Tensor& y : {exp(narrow), log(narrow), pow(narrow, 3), rsqrt(narrow), sum(narrow), cumsum(narrow, 0),
                          logsumexp(narrow), softmax(narrow), log_softmax(narrow), layer_norm(narrow), rms_norm(narrow),
                          add_layer_norm(narrow, wide).sum, linear_cross_entropy(wide, wide, of(i64, {2}))})
    CHECK(y.dtype() == f32);
  CHECK(matmul(of(f64), of(f64)).dtype() == f64);
}

TEST_CASE("an f32 model under Autocast has the gradients of plain f32, however it is run", "[device]") {
  const FuseAll fuse(GENERATE(false, true));
  manual_seed(1);
  const auto parameter = [](const Shape& shape) { return (randn(shape, device()) / 4).requires_grad_(); };
  const std::vector<Tensor> weights{parameter({16, 16}), parameter({16}), parameter({5, 16})};
  const Tensor x = randn({8, 16}, device()), labels = randint(0, 5, {8}, device());
  const auto block = [&](const Tensor& h) { return h + gelu(linear(layer_norm(h), weights[0], weights[1])); };
  const auto differentiate = [&](std::optional<DType> dtype, bool recomputes) {
    const Autocast autocast(dtype);
    for (const Tensor& weight : weights) weight.zero_grad();
    Tensor h = x;
    for (int i = 0; i < 2; ++i) h = recomputes ? recompute(block, h) : block(h);
    cross_entropy(linear(h, weights[2]), labels).backward();
    return cat({weights[0].grad().flatten(), weights[1].grad(), weights[2].grad().flatten()});
  };
  auto step = capture(device(), [&] { return differentiate(bf16, false); });
  for (int i = 0; i < 4; ++i) {
    const Tensor plain = differentiate(std::nullopt, false), narrow = differentiate(bf16, false);
    CHECK(narrow.dtype() == f32);
    CHECK(relative_error(narrow, plain) < tolerance_of(bf16));
    CHECK(relative_error(narrow, plain) > 1e-4);
    CHECK(relative_error(differentiate(bf16, true), narrow) < 1e-5);
    CHECK(relative_error(step(), narrow) < tolerance_of(bf16));
    weights[0].detach().mul_(-1);
  }

  const auto penalty_gradient = [&](std::optional<DType> dtype) {
    const Autocast autocast(dtype);
    const Tensor input = x.detach().requires_grad_();
    const Tensor slope = gradients({sum(sin(block(input)))}, {input}, {}, {.create_graph = true})[0];
    return gradients({sum(square(slope))}, {weights[0]})[0];
  };
  CHECK(relative_error(penalty_gradient(bf16), penalty_gradient(std::nullopt)) < tolerance_of(bf16));
}

TEST_CASE("Autocast converts a weight once for all its uses, and again after a write", "[device]") {
  const Tensor weight = eye(64, device()).requires_grad_();
  const Autocast autocast(bf16);
  Tensor h = of(f32, {1, 64}).requires_grad_();
  for (int i = 0; i < 10; ++i) h = linear(h, weight);
  CHECK(Tape(h).saved_bytes() == (64 * 64 + 10 * 64) * 2);
  weight.detach().mul_(2);
  CHECK(close(linear(h, weight), {2}));
}

}  // namespace
}  // namespace retape::test
