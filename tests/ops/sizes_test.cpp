// Sizes around each vector, block and thread boundary, against plain loops. Small integers make the results exact.

#include <algorithm>
#include <retape/core/random.hpp>
#include <retape/ops/ops.hpp>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

Tensor small_integers(const Shape& shape, DType dtype = f32) { return randint(-4, 5, shape, {dtype, device()}); }

TEST_CASE("elementwise ops at every length", "[device]") {
  for (const DType dtype : {f32, bf16, i32}) {
    for (const std::int64_t width : {1, 7, 15, 16, 17, 511, 512, 513, 11003}) {
      INFO(dtype << ", width " << width);
      const Tensor a = small_integers({3, width}, dtype), b = small_integers({width}, dtype);
      std::vector<double> expected = a.to_vector<double>();
      const std::vector<double> row = b.to_vector<double>();
      for (std::size_t i = 0; i < expected.size(); ++i) expected[i] = std::max(expected[i] * row[i % width] - 1, 0.0);
      CHECK(close(relu(a * b - 1), expected, 0));
    }
  }
}

TEST_CASE("reductions of every shape", "[device]") {
  for (const Shape& shape : std::vector<Shape>{{3, 1, 1},
                                               {3, 31, 1},
                                               {2, 511, 1},
                                               {2, 513, 1},
                                               {1, 70001, 1},
                                               {3, 33, 5},
                                               {2, 65, 513},
                                               {1, 768, 128},
                                               {1, 20011, 3},
                                               {65537, 2, 1}}) {
    INFO(shape);
    const Tensor x = randint(-100, 100, shape, {f32, device()});
    const std::vector<double> values = x.to_vector<double>();
    const std::int64_t n = shape[1], inner = shape[2];
    std::vector<double> sums(shape[0] * inner), largest(sums.size(), -999), places(sums.size()), running(values.size());
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      const std::int64_t line = i / (n * inner) * inner + i % inner;
      running[i] = sums[line] += values[i];
      if (values[i] <= largest[line]) continue;
      largest[line] = values[i];
      places[line] = static_cast<double>(i / inner % n);
    }
    CHECK(close(sum(x, 1), sums, 0));
    CHECK(close(sum(x.to(i32), 1), sums, 0));
    CHECK(close(mean(x, 1) * n, sums));
    CHECK(close(max(x.to(bf16), 1), largest, 0));
    CHECK(close(argmax(x, 1), places, 0));
    CHECK(close(cumsum(x, 1), running, 0));
    if (shape[0] < 100) CHECK(close(topk(x, 1, {.axis = 1}).indices, places, 0));
  }
}

TEST_CASE("products of every shape and layout", "[device]") {
  for (const Shape& sizes : std::vector<Shape>{{1, 1, 1},
                                               {1, 131, 67},
                                               {2, 3, 16},
                                               {6, 65, 33},
                                               {7, 65, 33},
                                               {1, 1, 40},
                                               {40, 1, 9},
                                               {9, 40, 1},
                                               {33, 47, 50},
                                               {2, 301, 130}}) {
    const std::int64_t m = sizes[0], n = sizes[1], k = sizes[2];
    const Tensor a = small_integers({m, k}), b = small_integers({k, n}), bias = small_integers({n});
    const Tensor expected = sum(a.unsqueeze(2) * b, 1);
    for (const DType dtype : {f32, f16, bf16}) {
      for (int layouts = 0; layouts < 4; ++layouts) {
        INFO(sizes << ", " << dtype << ", layouts " << layouts);
        const auto arranged = [&](const Tensor& x, int bit) {
          return rearranged(x.to(dtype), (layouts & bit) != 0 ? Arrangement::transposed : Arrangement::padded);
        };
        const Tensor left = arranged(a, 1), right = arranged(b, 2);
        CHECK(identical(linear(left, right.transpose(0, 1), bias.to(dtype)), (expected + bias).to(dtype)));
        CHECK(identical(matmul(left.expand({3, m, k}), stack({right, right, right})),
                        expected.to(dtype).expand({3, m, n})));
      }
    }
  }
}

TEST_CASE("a batch of more than 65535 products", "[device]") {
  const Tensor a = small_integers({65537, 1, 2}), b = small_integers({65537, 2, 1});
  CHECK(identical(matmul(a, b).flatten(), sum(a.squeeze(1) * b.squeeze(2), 1)));
}

TEST_CASE("a wide embedding and its gradient", "[device]") {
  const Tensor table = small_integers({9, 515}).requires_grad_(), dy = small_integers({70, 515});
  const Tensor ids = randint(0, 8, {70}, {.device = device()}), chosen = one_hot(ids, 9).to(f32);
  const Tensor rows = embedding(ids, table);
  rows.backward(dy);
  CHECK(identical(rows, matmul(chosen, table)));
  CHECK(identical(table.grad(), matmul(chosen.transpose(0, 1), dy)));
}

TEST_CASE("a repeated step takes no new memory from the system", "[device]") {
  const Tensor x = small_integers({64, 32}, bf16), weight = small_integers({32, 32}, bf16).requires_grad_();
  const auto step = [&] { mean(gelu(linear(x, weight)) * x).backward(); };
  step();
  step();
  const std::int64_t before = device().memory().system_allocations;
  step();
  CHECK(device().memory().system_allocations == before);
}

}  // namespace
}  // namespace retape::test
