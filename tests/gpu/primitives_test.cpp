// The GPU's primitives against the CPU's, at sizes on both sides of each tile, pack and split.
// Most inputs are small integers, whose sums are exact in any order.

#include <cmath>
#include <functional>
#include <future>
#include <retape/core/context.hpp>
#include <retape/core/random.hpp>
#include <retape/core/raw.hpp>
#include <retape/ops/ops.hpp>

#include "support/cases.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

Tensor whole(const Shape& shape, DType dtype, std::int64_t limit = 5) {
  return randint(is_floating(dtype) ? 1 - limit : 0, limit, shape).to(dtype);
}

void check_against_cpu(const Tensors& inputs, const Function& function, double tolerance = 0) {
  Tensors moved;
  for (const Tensor& x : inputs) moved.push_back(x.to(device()));
  manual_seed(7);
  const Tensors expected = function(inputs);
  manual_seed(7);
  const Tensors actual = function(moved);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    INFO("result " << i << " of " << inputs[0].shape() << ' ' << inputs[0].dtype());
    CHECK((tolerance == 0 ? identical(actual[i], expected[i]) : close(actual[i], expected[i], tolerance)));
  }
}

Tensor gradient(const Tensor& x, const std::function<Tensor(const Tensor&)>& function, const Tensor& upstream) {
  const Tensor input = x.detach().requires_grad_();
  function(input).backward(upstream);
  return input.grad();
}

TEST_CASE("elementwise kernels broadcast, with and without whole packs", "[gpu]") {
  for (const DType dtype : {f32, f16, bf16, f64, i32, u8}) {
    for (const Shape& shape :
         {Shape{3, 171, 8}, Shape{2, 5, 33}, Shape{1, 1, 65541}, Shape{1, 1, 4103}, Shape{1, 1, 22}, Shape{1, 1, 3}}) {
      check_against_cpu(
          {whole(shape, dtype), whole({shape[2]}, dtype), whole({shape[1], 1}, dtype), whole(shape, boolean, 2)},
          OP(Tensors{x[0] + x[1], x[2] * x[0], 3 - x[0], maximum(x[0], x[2]), x[0] < x[1], where(x[3], x[0], x[1]),
                     where(x[2] > 1, x[0], 2), full_like(x[0], 3), zeros_like(x[0]), x[0].clone().add_(x[1]), abs(x[0]),
                     x[0].to(bf16)}));
    }
  }
}

TEST_CASE("unary kernels keep their accuracy over the whole range", "[gpu]") {
  const std::vector<std::function<Tensor(const Tensor&)>> functions{
      [](const Tensor& x) { return gelu(x); },    [](const Tensor& x) { return gelu(x, {.tanh = true}); },
      [](const Tensor& x) { return silu(x); },    [](const Tensor& x) { return tanh(x); },
      [](const Tensor& x) { return sigmoid(x); }, [](const Tensor& x) { return exp(-abs(x)); }};
  for (const DType dtype : {f32, f16, bf16}) {
    const Tensor values = cat({linspace(-6, 6, 2000), linspace(-300, 300, 48)}, 0).to(dtype);
    for (const auto& function : functions) {
      const auto both = [&](const Tensors& x) {
        return Tensors{function(x[0]), gradient(x[0], function, ones_like(x[0]))};
      };
      check_against_cpu({values}, both, dtype == f32 ? 2e-6 : (dtype == f16 ? 1e-3 : 8e-3));
    }
  }
}

TEST_CASE("copies convert and transpose", "[gpu]") {
  for (const DType from : {f32, f16, bf16, f64, i64, i32, u8, boolean}) {
    for (const DType to : {f32, f16, bf16, f64, i64, i32, u8, boolean})
      check_against_cpu({(randn({5, 48}) * 40).to(from)}, [&](const Tensors& x) { return Tensors{x[0].to(to)}; });
    for (const Shape& shape : {Shape{2, 136, 72}, Shape{8, 3, 144}, Shape{2, 7, 9}, Shape{3, 37, 65}, Shape{2, 3, 301},
                               Shape{301, 3, 2}, Shape{13, 3, 70}, Shape{70, 3, 5}}) {
      check_against_cpu({whole(shape, from, 100)},
                        OP(Tensors{x[0].transpose(1, 2).clone(), x[0].transpose(0, 2).clone(),
                                   x[0].transpose(0, 1).clone(), x[0].slice(2, 0, 1).expand(x[0].shape()).clone()}));
    }
  }
}

TEST_CASE("reductions agree along rows and columns, whole or split", "[gpu]") {
  const std::vector<Shape> shapes{{67, 1, 1},  {67, 9, 1},   {35, 257, 1}, {3, 1031, 1}, {2, 70001, 1}, {3, 16, 24},
                                  {2, 17, 40}, {1, 768, 65}, {2, 300, 72}, {1, 8200, 8}, {1, 8200, 3}};
  for (const DType dtype : {f32, bf16, f64, i64}) {
    for (const Shape& shape : shapes) {
      check_against_cpu({whole(shape, dtype), whole(shape, dtype, 5000)},
                        OP(Tensors{sum(x[0], 1), max(x[1], 1), min(x[1], 1), argmax(x[1], 1), argmin(x[0], 1)}));
    }
  }
  Tensor values = randn({2, 70001}) - 1e4;
  check_against_cpu({values}, OP(mean(x[0], 1)), 1e-6);
  values.select(0, 1).slice(0, 50000, 70001, 7000).fill_(NAN);
  check_against_cpu({values}, OP(Tensors{max(x[0], 1), min(x[0], 1), argmax(x[0], 1), argmin(x[0], 1)}));
}

TEST_CASE("running sums and sorts agree on long lines", "[gpu]") {
  for (const Shape& shape : {Shape{1, 5000, 1}, Shape{3, 70, 5}, Shape{2, 3, 300}})
    check_against_cpu({whole(shape, f32), whole(shape, i64)}, OP(Tensors{cumsum(x[0], 1), cumsum(x[1], 1)}));
  for (const Shape& shape : {Shape{1, 40}, Shape{1, 1100}, Shape{9, 601}}) {
    const Tensor values = whole(shape, f32, 50);
    values.slice(1, 3, shape[1], 17).fill_(NAN);
    for (const std::int64_t k : {std::int64_t{1}, std::int64_t{37}, shape[1]}) {
      check_against_cpu({values, whole(shape, i32, 50)}, [&](const Tensors& x) {
        const TopkResult largest = topk(x[0], k), smallest = topk(x[1], k, {.largest = false});
        return Tensors{largest.values, largest.indices, smallest.values, smallest.indices};
      });
    }
  }
}

TEST_CASE("rows are taken and added for rare and for frequent ids", "[gpu]") {
  for (const DType dtype : {f32, bf16, f64}) {
    for (const auto& [entries, width] :
         {std::pair{3, 72}, std::pair{30, 5}, std::pair{40, 8}, std::pair{150, 72}, std::pair{5000, 13}}) {
      check_against_cpu({whole({entries, width}, dtype), randint(0, entries, {700}), whole({700, width}, dtype)},
                        [](const Tensors& x) {
                          const auto take = [&](const Tensor& table) { return embedding(x[1], table); };
                          const Tensor index = x[1].unsqueeze(1).expand(x[2].shape()).slice(0, 0, 90);
                          return Tensors{take(x[0]), gradient(x[0], take, x[2]), gather(x[0], 0, index),
                                         scatter_add(x[0], 0, index, x[2].slice(0, 0, 90))};
                        });
    }
  }
}

TEST_CASE("random draws are those of the CPU", "[gpu]") {
  for (const DType dtype : {f32, bf16}) {
    for (const std::int64_t count : {1028, 1031, 2048}) {
      const Tensor values = whole({count}, dtype);
      check_against_cpu({values}, OP(Tensors{dropout(x[0], 0.5), rand_like(x[0]),
                                             randint(-9, 1000, x[0].shape(), {.device = x[0].device()})}));
      check_against_cpu({values}, OP(randn_like(x[0])), tolerance_of(dtype));
    }
  }
}

/// The leading columns of a matrix whose rows are whole packs, as a batch of one.
Tensor aligned_rows(const Tensor& x) {
  const Tensor wide = full({1, x.size(0), x.size(1) / 64 * 64 + 64}, NAN, x.options());
  return wide.slice(2, 0, x.size(1)).copy_(x);
}

/// c + a b + bias in c's dtype, straight from the primitive, for each way that a and b can lie.
void check_products(std::int64_t m, std::int64_t n, std::int64_t k, DType dtype, DType result) {
  const Tensor a = whole({m, k}, dtype, 2), b = whole({k, n}, dtype, 2);
  const Tensor bias = whole({n}, result), c = whole({m, n}, result);
  const Tensor expected = (matmul(a.to(f32), b.to(f32)) + bias.to(f32) + c.to(f32)).to(result);
  for (int layout = 0; layout < 4; ++layout) {
    INFO(m << " by " << n << " by " << k << ' ' << dtype << " to " << result << ", layout " << layout);
    const auto place = [](const Tensor& x, bool transposed) {
      const Tensor moved = x.to(device());
      return transposed ? aligned_rows(moved.transpose(0, 1)).transpose(1, 2) : aligned_rows(moved);
    };
    const Tensor left = place(a, layout % 2 == 1), right = place(b, layout >= 2), out = place(c, false);
    const Tensor added = bias.to(device());
    detail::primitives(out).gemm(
        {detail::view(left), detail::view(right), detail::view(out), detail::view(added), true});
    CHECK(all(out.to(Device::cpu()) == expected).item<bool>());
  }
}

TEST_CASE("matrix products are exact on small integers, in every tier", "[gpu]") {
  const detail::ScopedValue tier(detail::modes().tier, GENERATE(detail::Tier::portable, detail::Tier::hopper));
  for (const auto& [dtype, result] :
       {std::pair{f32, f32}, std::pair{f64, f64}, std::pair{f16, f16}, std::pair{bf16, bf16}, std::pair{bf16, f32}}) {
    check_products(1, 65, 1, dtype, result);
    check_products(63, 1, 33, dtype, result);
    check_products(129, 131, 70, dtype, result);
    check_against_cpu({whole({3, 17, 9}, dtype), whole({3, 9, 65}, dtype)}, OP(matmul(x[0], x[1])));
  }
}

TEST_CASE("large products with odd sizes are cut, timed and still exact", "[gpu][large]") {
  const detail::ScopedValue tier(detail::modes().tier, GENERATE(detail::Tier::portable, detail::Tier::hopper));
  check_products(2049, 2051, 1027, f16, f16);
  check_products(2048, 2048, 520, bf16, f32);
  check_against_cpu({whole({65537, 2, 3}, f32), whole({65537, 3, 2}, f32)}, OP(matmul(x[0], x[1])));
}

TEST_CASE("f32 products keep all their bits", "[gpu]") {
  const Tensor a = randn({130, 256}), b = randn({256, 140});
  CHECK(relative_error(matmul(a.to(device()), b.to(device())), matmul(a.to(f64), b.to(f64))) < 1e-6);
}

TEST_CASE("primitives reach beyond 2^32 elements", "[gpu][large]") {
  const Tensor x = zeros({1048577, 4096}, {f16, device()});
  x.select(0, 1048576).fill_(2);
  x.add_(1);
  CHECK(close(sum(x, 1).slice(0, 1048575, 1048577), {4096, 12288}));
  CHECK(close(max(x, 0), {3}));
  CHECK(argmax(x).item<std::int64_t>() == std::int64_t{1} << 32);
  CHECK(close(embedding(full({1}, 1048576, {i64, device()}), x), {3}));
}

TEST_CASE("a bad index is reported once, by name and value, and the device goes on", "[gpu]") {
  const Tensor table = ones({4, 8}, {f32, device()});
  const Tensor rows = embedding(full({3}, 7, {i64, device()}), table);
  CHECK(error_of<IndexError>([] { device().synchronize(); }) == "embedding: index 7 is outside [0, 4)");
  CHECK_NOTHROW(device().synchronize());
  CHECK(close(rows + 1, {1}));
}

TEST_CASE("a bad index reaches the thread that caused it, even if another sees it first", "[gpu]") {
  const auto look_up = [](int id) { embedding(full({3}, id, {i64, device()}), ones({4, 8}, {f32, device()})); };
  const auto error = [] { return error_of<IndexError>([] { device().synchronize(); }); };
  const bool both_bad = GENERATE(false, true);
  look_up(7);
  auto other = std::async(std::launch::async, [&] {
    look_up(both_bad ? 9 : 0);
    return error();
  });
  CHECK_THAT(other.get(), contains(both_bad ? "index 9" : "index 7"));
  look_up(8);
  CHECK(error() == "embedding: index 7 is outside [0, 4)");
  CHECK_NOTHROW(device().synchronize());
}

TEST_CASE("uploads larger than the staging ring arrive whole", "[gpu]") {
  const Tensor values = randn({1200001});
  CHECK(all(values.to(device()).to(Device::cpu()) == values).item<bool>());
}

}  // namespace
}  // namespace retape::test
