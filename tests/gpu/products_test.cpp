// Whichever algorithm cuBLASLt picks must be exact on small integers. Its choice depends on every size, so sizes are
// swept.

#include <cmath>
#include <random>
#include <retape/retape.hpp>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

/// A matrix in either memory order.
Tensor laid_out(const Tensor& x, bool transposed) {
  return transposed ? x.transpose(-1, -2).contiguous().transpose(-1, -2) : x;
}

TEST_CASE("a product keeps its last terms at every inner length", "[gpu][large]") {
  const DType dtype = GENERATE(f16, bf16);
  const TensorOptions options{dtype, device()};
  constexpr std::int64_t kLongest = 32768;
  const Tensor ones_at_end = cat({zeros({64, kLongest - 8}, options), ones({64, 8}, options)}, 1),
               all_ones = ones({kLongest, 64}, options);
  for (std::int64_t k = dtype == bf16 ? 1024 : 11528; k <= kLongest; k += dtype == bf16 ? 8 : 1024) {
    const Tensor a = ones_at_end.slice(1, kLongest - k, kLongest).contiguous(), b = all_ones.slice(0, 0, k);
    for (int layout = 0; layout < 4; ++layout) {
      if (k != 11528 && layout != k / 8 % 4) continue;
      INFO(dtype << ", k " << k << ", layout " << layout);
      REQUIRE(all(matmul(laid_out(a, layout % 2 == 1), laid_out(b, layout >= 2)) == 8).item<bool>());
    }
  }

  const Tensor weight = zeros({64, 64}, options).requires_grad_();
  linear(all_ones.slice(0, 0, 11528), weight)
      .backward(ones_at_end.slice(1, -11528, kLongest).transpose(0, 1).contiguous());
  CHECK(close(weight.grad(), {8}, 0));
}

TEST_CASE("a long sum into a small result takes its bias, and adds to an earlier gradient", "[gpu][large]") {
  manual_seed(2);
  for (const std::int64_t k : {19200, 20000}) {
    for (const std::int64_t n : {1, 5, 67}) {
      CAPTURE(k, n);
      const auto sparse = [](const Shape& shape) {
        return (randint(-1, 2, shape) * (rand(shape) < 0.1).to(i64)).to(f32);
      };
      const Tensor x = sparse({3, k}), weight = sparse({n, k}), bias = sparse({n}) + 2;
      const auto moved = [](const Tensor& t) { return t.to(device()); };
      CHECK(equal(linear(moved(x), moved(weight), moved(bias)).to(Device::cpu()), linear(x, weight, bias)));

      const Tensor narrow = moved(zeros({n, 3})).requires_grad_();
      for (int pass = 0; pass < 2; ++pass)
        linear(moved(x.transpose(0, 1)), narrow).backward(moved(weight.transpose(0, 1)));
      CHECK(equal(narrow.grad().to(Device::cpu()), 2 * linear(weight, x)));
    }
  }
}

TEST_CASE("the weight gradient of a layer with few outputs or inputs is exact, and adds up", "[gpu]") {
  manual_seed(3);
  for (const DType dtype : {f32, bf16}) {
    for (const Shape& size : {Shape{3, 70}, Shape{13, 300}, Shape{67, 5}, Shape{1, 2}}) {
      CAPTURE(dtype, size);
      const auto sparse = [&](const Shape& shape) {
        return (randint(-1, 2, shape) * (rand(shape) < 0.2).to(i64)).to(dtype);
      };
      const Tensor x = sparse({1031, size[1]}), dy = sparse({1031, size[0]});
      const Tensor weight = zeros(size, {dtype, device()}).requires_grad_();
      for (int pass = 0; pass < 2; ++pass) linear(x.to(device()), weight).backward(dy.to(device()));
      CHECK(identical(weight.grad(), 2 * matmul(dy.transpose(0, 1), x)));
    }
  }
}

TEST_CASE("products of random sizes, layouts and dtypes are exact", "[gpu][large]") {
  std::mt19937_64 engine(1);
  manual_seed(1);
  // Uniform in the logarithm, and half of the time a multiple of 8, which the fast kernels want.
  const auto size = [&](double largest) {
    const auto drawn = static_cast<std::int64_t>(std::pow(largest, std::uniform_real_distribution<double>()(engine)));
    return engine() % 2 == 0 ? (drawn + 7) / 8 * 8 : drawn;
  };
  for (int round = 0; round < 600; ++round) {
    constexpr std::array kDTypes{bf16, f16, f32};
    const TensorOptions options{kDTypes[round % 3], device()};
    const bool is_long = round % 2 == 0;
    const std::int64_t m = size(is_long ? 512 : 4096), n = size(is_long ? 512 : 4096),
                       k = is_long ? 1000 + size(100000) : size(2048);
    const std::int64_t batch = round % 5 == 0 && !is_long ? size(6) : 1;
    const std::uint64_t layout = engine() % 4;
    INFO(options.dtype << ": " << batch << " of " << m << " by " << n << " by " << k << ", layout " << layout);
    // Sums stay below 256, which bf16 holds exactly, and every term of the last 32 counts in some of them.
    const auto integers = [&](const Shape& shape) { return randint(-1, 2, shape, {options.dtype, options.device}); };
    const Tensor last = arange(k, {.device = device()}) >= k - 32;
    const Tensor a = where((rand({batch, m, k}, {f32, device()}) < 200.0 / static_cast<double>(k)) | last,
                           integers({batch, m, k}), 0);
    const Tensor b = integers({batch, k, n});
    const Tensor left = laid_out(a, layout % 2 == 1), right = laid_out(b, layout >= 2);
    Tensor expected;
    {
      const KernelLimit own_kernel("portable");
      expected = matmul(a.to(f32), b.to(f32));
    }
    if (batch > 1) {
      REQUIRE(all(matmul(left, right).to(f32) == expected).item<bool>());
    } else {
      const Tensor bias = round % 4 < 2 ? integers({n}) : Tensor{};
      if (bias.defined()) expected = expected + bias.to(f32);
      REQUIRE(all(linear(left, right.squeeze(0).transpose(0, 1), bias).to(f32) == expected).item<bool>());
    }
  }
}

}  // namespace
}  // namespace retape::test
