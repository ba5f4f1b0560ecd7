// How few kernels, and how little memory, layers and built-in ops take under fusion.

#include <cmath>
#include <retape/core/raw.hpp>
#include <retape/retape.hpp>

#include "fusion/groups.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

TEST_CASE("plain layers take one kernel in each pass", "[device]") {
  const Tensor x = randn({4, 24, 64}, here(bf16)).requires_grad_(), weight = randn({64}, here(bf16)).requires_grad_();
  const Tensor cos = randn({24, 64}, here(bf16)), sin = randn({24, 64}, here(bf16)), dy = randn(x.shape(), x.options());
  const auto kernels = [&](const std::function<Tensor()>& layer) {
    const Groups groups;
    const FuseAll fuse;
    const Tensor y = layer();
    y.data<BFloat16>();
    const std::size_t forward = groups.ops.size();
    for (const Tensor& gradient : gradients({y}, {x, weight}, {dy}))
      if (gradient.rank() == 3) gradient.data<BFloat16>();
    return std::vector{forward, groups.ops.size() - forward};
  };
  const std::vector<std::size_t> one_each{1, 1};
  CHECK(kernels([&] {
          const Tensor h = x.to(f32);
          return weight * (h * rsqrt(mean(pow(h, 2), -1, {.keepdim = true}) + 1e-6)).to(bf16);
        }) == one_each);
  CHECK(kernels([&] { return x * cos + cat({-x.slice(-1, 32, 64), x.slice(-1, 0, 32)}, -1) * sin; }) == one_each);
  CHECK(kernels([&] { return naive::layer_norm(x, weight); }) == one_each);
}

TEST_CASE("the CPU fuses large tensors with their statistics, and leaves small ones and short rows to eager kernels") {
  const auto kernels = [](const Shape& shape) {
    const Tensor x = randn(shape);
    const Groups groups;
    const Fuse fuse;
    (x * rsqrt(mean(x * x, -1, {.keepdim = true}) + 1e-6)).data<float>();
    return groups.ops;
  };
  CHECK(kernels({512, 512}) == std::vector<std::string>{"mul + mean + add + rsqrt"});
  CHECK(kernels({64, 64}).empty());
  CHECK(kernels({100000, 3}) == std::vector<std::string>{"mul"});  // x * x is one long run

  const Fuse fuse;
  CHECK(detail::is_pending(sum(randn({512, 512})) * 2));
}

TEST_CASE("a built-in norm joins the arithmetic around it", "[gpu]") {
  const auto run = [](bool fused, std::size_t* kernels) {
    manual_seed(5);
    std::vector<Tensor> in{randn({3, 20, 96}, here()), randn({3, 20, 96}, here()), randn({3, 1, 96}, here()),
                           randn({96}, here())};
    for (const Tensor& x : in) x.requires_grad_();
    const Tensor dy = randn(in[0].shape(), here());
    const Groups groups;
    const FuseAll fuse(fused);
    const Tensor y = layer_norm(in[0] + in[1], in[3]) * (1 + in[2]);
    y.data<float>();
    if (kernels != nullptr) *kernels = groups.ops.size();
    std::vector<Tensor> results = gradients({y}, in, {dy});
    results.push_back(y);
    return results;
  };
  std::size_t kernels = 0;
  const std::vector<Tensor> fused = run(true, &kernels), eager = run(false, nullptr);
  CHECK(kernels == 1);
  for (std::size_t i = 0; i < eager.size(); ++i) CHECK(close(fused[i], eager[i], 1e-4));
}

TEST_CASE("a group norm with its activation takes few kernels in either order of memory", "[gpu]") {
  for (const auto& [side, channels_last] : {std::pair{7, true}, {7, false}, {36, false}}) {
    INFO(side << (channels_last ? ", channels last" : ""));
    Tensor x = randn({2, side, side, 16}, here()).permute({0, 3, 1, 2});
    x = (channels_last ? x : x.contiguous()).requires_grad_();
    const Tensor weight = randn({16}, here()).requires_grad_(), dy = randn(x.shape(), here());
    const auto both_passes = [&] {
      const Tensor y = silu(group_norm(x, 2, weight));
      device().synchronize();
      std::vector<Tensor> results = gradients({y}, {x, weight}, {dy});
      results.push_back(y);
      device().synchronize();
      return results;
    };
    const std::vector<Tensor> eager = both_passes();
    const FuseAll fuse;
    const std::int64_t before = detail::context().launches;
    const std::vector<Tensor> fused = both_passes();
    CHECK(detail::context().launches - before <= 7);
    for (std::size_t i = 0; i < eager.size(); ++i) CHECK(close(fused[i], eager[i], 5e-4));
  }
}

TEST_CASE("swiglu is one generated kernel in each pass, also outside Fuse", "[gpu]") {
  const Tensor both = randn({9, 2, 40}, here(bf16)), dy = randn({9, 40}, here(bf16));
  const Tensor gate = both.select(1, 0).requires_grad_(), up = both.select(1, 1).requires_grad_();
  const std::int64_t before = detail::context().launches;
  const Tensor y = swiglu(gate, up);
  CHECK(detail::context().launches - before == 1);
  CHECK(last_kernel() == "generated");
  const std::vector<Tensor> found = gradients({y}, {gate, up}, {dy});
  CHECK(detail::context().launches - before == 2);
  const Tensor exact = (silu(gate.to(f32)) * up.to(f32)).to(bf16);
  CHECK(identical(y, exact));
  const std::vector<Tensor> expected = gradients({exact}, {gate, up}, {dy});
  for (const int i : {0, 1}) CHECK(identical(found[i], expected[i]));
}

TEST_CASE("a batch of dot products stores neither its terms nor a broadcast operand", "[device]") {
  const DType dtype = GENERATE(f32, bf16);
  const bool fused = GENERATE(false, true);
  const Tensor a = randn({GENERATE(1, 300), 1, 128}, here(dtype)), b = randn({300, 128, 1}, here(dtype));
  const Tensor expected = sum(a.to(f32) * b.to(f32).transpose(1, 2), -1, {.keepdim = true});
  CHECK(relative_error(matmul(a, b), expected) < tolerance_of(dtype));
  device().reset_peak_memory();
  const std::int64_t live = device().memory().live_bytes;
  const FuseAll fuse(fused);
  const Tensor y = matmul(a, b);
  device().synchronize();
  // gemm has scratch of its own: a workspace on a GPU, and on the CPU up to one widened operand.
  const std::int64_t scratch = dtype == bf16 && !fused ? 4 * b.numel() : 0;
  if (!device().is_gpu()) CHECK(device().memory().peak_bytes - live < b.numel() + scratch);
  CHECK(relative_error(y, expected) < tolerance_of(dtype));
}

TEST_CASE("a product of one row takes its norm, activation and residual along", "[gpu]") {
  const DType dtype = GENERATE(f32, bf16);
  const Tensor x = randn({1, 1, 96}, here(dtype)), gain = randn({96}, here(dtype)), bias = randn({96}, here(dtype));
  const Tensor up = randn({400, 96}, here(dtype)) * 0.1, down = randn({96, 200}, here(dtype)) * 0.1;
  const auto layer = [&](const Tensor& h) {
    const auto [gate, value] = linear(rms_norm(h, gain), up).chunk<2>(-1);
    return h + linear(swiglu(gate, value), down, bias);
  };
  const Tensor expected = layer(layer(x));
  auto step = capture(device(), [&](const Tensor& h) { return layer(layer(h)); });
  step(x);
  const Groups groups;
  step(x);
  CHECK(groups.ops.size() == 4);
  CHECK(relative_error(step(x), expected) < (dtype == f32 ? 1e-5 : 2e-2));
}

TEST_CASE("large logits become their gradient in place, unless somebody still holds them", "[gpu][large]") {
  const Tensor x = randn({512, 64}, here()).requires_grad_(), table = randn({4099, 64}, here());
  const Tensor target = randint(0, 4099, {512}, {.device = device()});
  const Tensor eager = cross_entropy(linear(x, table), target), expected = gradients({eager * 3}, {x})[0];
  std::array<std::int64_t, 2> peaks{};
  for (const bool holds : {false, true}) {
    for (const bool reads_first : {false, true}) {
      device().reset_peak_memory();
      const std::int64_t live = device().memory().live_bytes;
      const FuseAll fuse;
      Tensor logits = linear(x, table);
      const Tensor loss = cross_entropy(logits, target);
      if (!holds) logits = {};
      if (reads_first) loss.item<float>();
      loss.backward(full({}, 3, here()));
      peaks[holds ? 1 : 0] = device().memory().peak_bytes - live;
      CHECK(close(loss, eager));
      CHECK(close(x.grad(), expected));
      if (holds) CHECK(close(logits, linear(x, table)));
      x.zero_grad();
    }
  }
  CHECK(peaks[1] - peaks[0] > 512 * 4099 * 3);
}

TEST_CASE("a late loss is right when computing its logits releases a term that it is added to", "[gpu][large]") {
  const Tensor x = randn({512, 64}, here()).requires_grad_(), table = randn({4099, 64}, here());
  const Tensor target = randint(0, 4099, {512}, {.device = device()});
  const auto total = [&] {
    const Tensor extra = mean(linear(x, table.slice(0, 0, 8)));
    return cross_entropy(linear(x, table) * 0.5, target) + extra;
  };
  const Tensor eager = total(), expected = gradients({eager}, {x})[0];
  for (const int kernels_between : {0, 1, 2}) {
    for (const bool reads_first : {false, true}) {
      const FuseAll fuse;
      const Tensor loss = total();
      for (int i = 0; i < kernels_between; ++i) (table * 2 + 1).data<float>();
      if (reads_first) CHECK(close(loss, eager));
      CHECK(close(gradients({loss}, {x})[0], expected));
      CHECK(close(loss, eager));
    }
  }
}

}  // namespace
}  // namespace retape::test
