// The GPU's sorts, scans and scatters against the CPU's, at shapes that take each of their paths.

#include <cmath>
#include <limits>
#include <retape/core/modes.hpp>
#include <retape/core/random.hpp>
#include <retape/ops/ops.hpp>

#include "support/cases.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

/// Small integers, whose sums are exact in any order.
Tensor whole(const Shape& shape, DType dtype, std::int64_t limit = 3) {
  return randint(size_of(dtype) > 1 ? 1 - limit : 0, limit, shape).to(dtype);
}

void check_against_cpu(const Tensors& inputs, const Function& function) {
  Tensors moved;
  for (const Tensor& x : inputs) moved.push_back(x.to(device()));
  const Tensors expected = function(inputs), actual = function(moved);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    INFO("result " << i << " of " << inputs[0].shape() << ' ' << inputs[0].dtype() << ", " << inputs.back().shape());
    CHECK(identical(actual[i], expected[i]));
  }
}

void check_topk(const Tensor& values, std::int64_t k) {
  INFO("k " << k);
  check_against_cpu({values}, [&](const Tensors& x) {
    const TopkResult largest = topk(x[0], k), smallest = topk(x[0], k, {.largest = false});
    return Tensors{largest.values, largest.indices, smallest.values, smallest.indices};
  });
}

void check_running_sums(const Shape& shape, DType dtype) {
  check_against_cpu({whole(shape, dtype), whole(shape, dtype)}, [](const Tensors& x) {
    if (!is_floating(x[0].dtype())) return Tensors{cumsum(x[0], 1)};
    const Tensor input = x[0].detach().requires_grad_(), sums = cumsum(input, 1);
    sums.backward(x[1]);
    return Tensors{sums.detach(), input.grad()};
  });
}

/// Half of the ids name entry 1.
Tensor skewed_ids(const Shape& shape, std::int64_t entries) {
  return where(rand(shape) < 0.5, randint(0, entries, shape), 1);
}

void check_row_sums(std::int64_t n, std::int64_t entries, std::int64_t width, DType dtype) {
  check_against_cpu({whole({entries, width}, dtype), skewed_ids({n}, entries), whole({n, width}, dtype)},
                    [](const Tensors& x) {
                      const Tensor table = x[0].detach().requires_grad_();
                      embedding(x[1], table).backward(x[2]);
                      return Tensors{table.grad(), scatter_add(x[0], 0, x[1].unsqueeze(1).expand(x[2].shape()), x[2])};
                    });
}

TEST_CASE("sorts order every dtype, with ties, both zeros, infinities and NaN", "[gpu]") {
  manual_seed(1);
  for (const DType dtype : {f32, f16, bf16, f64, i64, i32, u8}) {
    Tensor values = whole({3, 77}, dtype, 20);
    if (is_floating(dtype)) {
      std::int64_t start = 0;
      for (const double odd : {double{NAN}, -double{NAN}, double{INFINITY}, -double{INFINITY}, -0.0, 0.0})
        values.slice(1, start++, 77, 19).fill_(odd);
    } else if (dtype == i64) {
      values.select(1, 3).fill_(std::numeric_limits<std::int64_t>::max());
      values.select(1, 5).fill_(std::numeric_limits<std::int64_t>::min());
    }
    check_topk(values, 77);
  }
  const Tensor zeros = topk(make({-0.0, 0.0}, {2}), 2).values;
  CHECK(close(1 / zeros, {-INFINITY, INFINITY}));
}

TEST_CASE("sorts and top-k agree on many short rows and on long ones", "[gpu]") {
  manual_seed(2);
  for (const DType dtype : {f32, i64}) {
    for (const auto& [shape, k] : {std::pair{Shape{300, 3}, 2},
                                   {Shape{21, 128}, 8},
                                   {Shape{2, 1500}, 21},
                                   {Shape{2, 4100}, 50},
                                   {Shape{1, 8200}, 1100},
                                   {Shape{2, 4097}, 4097}})
      check_topk(whole(shape, dtype, 500), k);
  }
}

TEST_CASE("running sums agree in both directions, whole or in parts", "[gpu]") {
  manual_seed(3);
  for (const Shape& shape :
       {Shape{1, 9000, 1}, Shape{300, 5, 1}, Shape{7, 130, 1}, Shape{2, 2100, 3}, Shape{1, 330, 33}, Shape{9, 12, 16},
        Shape{2, 19, 50}, Shape{1, 4200, 32}, Shape{3, 1, 701}}) {
    for (const DType dtype : {f32, bf16, i64}) check_running_sums(shape, dtype);
  }
}

TEST_CASE("scattered sums agree, in any order and in a fixed one", "[gpu]") {
  manual_seed(4);
  const Deterministic deterministic(GENERATE(false, true));
  for (const DType dtype : {f32, bf16, f64}) {
    check_row_sums(1100, 2000, 8, dtype);
    check_row_sums(33, 2000, 5, dtype);
  }
  for (const DType dtype : {f32, f16, i32, i64}) {
    for (int axis = 0; axis < 3; ++axis) {
      check_against_cpu({whole({6, 7, 9}, dtype), randint(0, 6, {5, 7, 6}), whole({6, 7, 5}, dtype)},
                        [&](const Tensors& x) { return Tensors{scatter_add(x[0], axis, x[1], x[2].transpose(0, 2))}; });
    }
  }
  check_against_cpu({whole({8}, i32), skewed_ids({33001}, 8), whole({1}, i32) + 5},
                    OP(scatter_add(x[0], 0, x[1], x[2].expand(x[1].shape()))));
}

TEST_CASE("running products agree, by lines and as a tree", "[gpu]") {
  manual_seed(6);
  for (const Shape& shape : {Shape{3, 19, 5}, Shape{1, 530, 2}}) {
    check_against_cpu({randint(0, 2, shape).to(f32) * 2 - 1, whole(shape, f32)}, [](const Tensors& x) {
      const Tensor input = x[0].detach().requires_grad_(), products = cumprod(input, 1);
      products.backward(x[1]);
      return Tensors{products.detach(), input.grad() + 0.5, cumprod(x[0].to(i64) + 2, 1)};
    });
  }
}

TEST_CASE("the last of a scatter's values wins and gets the gradient, among few or many", "[gpu]") {
  manual_seed(7);
  for (const std::int64_t count : {2, 16, 17}) {
    for (const DType dtype : {f32, bf16}) {
      check_against_cpu({whole({3, 5, 4}, dtype), randint(0, 5, {3, count, 4}), whole({3, count, 4}, dtype, 90)},
                        [](const Tensors& x) {
                          const Tensor source = x[2].detach().requires_grad_(), y = scatter(x[0], 1, x[1], source);
                          y.backward(x[0] + 5);
                          return Tensors{y.detach(),
                                         source.grad(),
                                         scatter(x[0], 1, x[1], -2.5),
                                         scatter(x[0].to(i32), 1, x[1], -7),
                                         scatter(x[0].to(f64), 1, x[1], 0.1),
                                         scatter(x[0] > 0, 1, x[1], 1)};
                        });
    }
  }
}

TEST_CASE("a bad index in a scatter is reported, and its term skipped", "[gpu]") {
  const Deterministic deterministic(GENERATE(false, true));
  const Tensor index = tensor(std::vector<std::int64_t>{2, -4, 2, 0}).to(device());
  const Tensor sums = scatter_add(zeros({3}, {f32, device()}), 0, index, ones({4}, {f32, device()}));
  CHECK_THAT(error_of<IndexError>([] { device().synchronize(); }), contains("index -4 is outside [0, 3)"));
  CHECK(close(sums, {1, 0, 2}));
}

TEST_CASE("these primitives agree at sizes that fill a device", "[gpu][large]") {
  manual_seed(5);
  for (const std::int64_t k : {1, 50, 1000, 5000, 150001}) check_topk(randn({2, 150001}), k);
  for (const std::int64_t k : {1, 50, 1000}) check_topk(whole({9, 150001}, f32, 3000), k);
  for (const std::int64_t k : {1500, 9000}) check_topk(whole({16, 150001}, f32, 3000), k);
  check_topk(whole({2100, 601}, i64, 50), 5);
  check_topk(randn({70000}).to(f64), 70000);
  for (const Shape& shape :
       {Shape{1, 3000001, 1}, Shape{1, 40001, 40}, Shape{2, 45, 40001}, Shape{2000, 513, 1}, Shape{2, 3, 270001}})
    check_running_sums(shape, f32);
  for (const bool fixed : {false, true}) {
    const Deterministic deterministic(fixed);
    check_row_sums(100000, 5000, 16, f32);
    check_row_sums(100000, 3, 8, bf16);
    check_row_sums(9000, 2000, 264, f32);
  }
}

TEST_CASE("scattered sums repeat bit for bit under Deterministic", "[gpu][large]") {
  const Deterministic deterministic;
  const Tensor source = randn({50000, 8}, {f32, device()}), start = zeros({100, 8}, source.options());
  const Tensor index = randint(0, 100, source.shape(), {.device = device()});
  for (const Tensor& each : {index, index.slice(1, 0, 1).expand(index.shape())}) {
    const Tensor first = scatter_add(start, 0, each, source);
    for (int run = 0; run < 5; ++run) CHECK(identical(scatter_add(start, 0, each, source), first));
  }
}

}  // namespace
}  // namespace retape::test
