// The CPU's vector maths, sort, folds and copies against plain loops, at the sizes where their paths change.

#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>
#include <random>
#include <retape/core/random.hpp>
#include <retape/ops/ops.hpp>
#include <vector>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

void on_every_instruction_set(const std::function<void()>& action) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    INFO("target: " << hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    action();
    hwy::SetSupportedTargetsForTest(0);
  }
}

std::vector<float> special_floats() {
  std::vector<float> values{NAN};
  for (const float x : {0.0F, FLT_TRUE_MIN, FLT_MIN, 1e-20F, 0.5F, 0.99999994F, 1.0F, 1.0000001F, 2.0F, 2.5F, 3.0F,
                        88.7F, 88.8F, 0x1p20F, 8388609.0F, 0x1p24F, 1e20F, FLT_MAX, INFINITY})
    values.insert(values.end(), {x, -x});
  return values;
}

/// Special values, random bits, and many of ordinary size.
std::vector<float> all_kinds_of_floats(unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values = special_floats();
  for (int i = 0; i < 10000; ++i) {
    values.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(random())));
    for (const float bound : {1.2F, 30.0F}) values.push_back(std::uniform_real_distribution(-bound, bound)(random));
    values.push_back(static_cast<float>(static_cast<double>(random() % 700000) * std::numbers::pi / 2));
  }
  return values;
}

Verdict within_3_ulp(const Tensor& actual, const std::vector<double>& expected) {
  const std::vector<float> values = actual.to_vector<float>();
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto rounded = static_cast<float>(expected[i]);
    const double ulp = std::max<double>(std::ldexp(1.0, std::max(std::ilogb(rounded), -200) - 23), FLT_TRUE_MIN);
    const bool near = std::isfinite(rounded) ? std::abs(values[i] - expected[i]) <= 3 * ulp : values[i] == rounded;
    if (std::isnan(rounded) ? !std::isnan(values[i]) : !near || std::signbit(values[i]) != std::signbit(rounded))
      return {"element " + std::to_string(i) + " is " + std::to_string((values[i] - expected[i]) / ulp) + " ulp off"};
  }
  return {};
}

TEST_CASE("elementary functions are within 3 ulp everywhere, and follow C at special values") {
  struct Function {
    const char* name;
    Tensor (*op)(const Tensor&);
    double (*exact)(double);
  };
  const std::vector<float> x = all_kinds_of_floats(1);
  for (const Function& f : {Function{"sin", sin, std::sin},
                            {"cos", cos, std::cos},
                            {"log", log, std::log},
                            {"log1p", log1p, std::log1p},
                            {"expm1", expm1, std::expm1},
                            {"erf", erf, std::erf},
                            {"acos", acos, std::acos}}) {
    INFO(f.name);
    std::vector<double> expected(x.size());
    std::ranges::transform(x, expected.begin(), f.exact);
    on_every_instruction_set([&] { CHECK(within_3_ulp(f.op(tensor(x)), expected)); });
  }
}

TEST_CASE("pow, atan2 and remainder are within 3 ulp everywhere, and follow C at special values") {
  std::vector<float> x = all_kinds_of_floats(2), y = all_kinds_of_floats(3);
  std::shuffle(y.begin(), y.end(), std::mt19937(4));
  for (std::size_t i = 0; i < y.size(); i += 3) y[i] = std::round(y[i]);
  for (const float a : special_floats()) {
    for (const float b : special_floats()) {
      x.push_back(a);
      y.push_back(b);
    }
  }
  std::vector<double> powers(x.size()), angles(x.size());
  std::ranges::transform(x, y, powers.begin(), [](double a, double b) { return std::pow(a, b); });
  std::ranges::transform(x, y, angles.begin(), [](double a, double b) { return std::atan2(a, b); });
  const auto in_f64 = [&](const auto& op) {
    return op(tensor(x).to(f64), tensor(y).to(f64)).template to_vector<double>();
  };
  const std::vector<double> rests = in_f64([](const Tensor& a, const Tensor& b) { return remainder(a, b); });
  const std::vector<double> quotients = in_f64([](const Tensor& a, const Tensor& b) { return floor_divide(a, b); });
  on_every_instruction_set([&] {
    CHECK(within_3_ulp(remainder(tensor(x), tensor(y)), rests));
    CHECK(within_3_ulp(floor_divide(tensor(x), tensor(y)), quotients));
    CHECK(within_3_ulp(pow(tensor(x), tensor(y)), powers));
    CHECK(within_3_ulp(atan2(tensor(x), tensor(y)), angles));
  });
}

TEST_CASE("every f16 and bf16 value survives a trip through f32") {
  std::vector<std::uint16_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  const auto check = [&]<class T>(T) {
    std::vector<float> expected(bits.size());
    std::ranges::transform(bits, expected.begin(), [](auto x) { return static_cast<float>(std::bit_cast<T>(x)); });
    const Tensor wide = tensor(expected), narrow = wide.to(f64).to(dtype_of<T>());
    on_every_instruction_set([&] {
      CHECK(identical(narrow.to(f32), wide));
      CHECK(identical(wide.to(dtype_of<T>()), narrow));
      CHECK(identical((wide * 1.5).to(dtype_of<T>()), (wide * 1.5).to(f64).to(dtype_of<T>())));
    });
  };
  check(Half{});
  check(BFloat16{});
}

/// Small whole numbers with many ties. Floating ones also hold both zeros, and with `nans` infinities and NaNs.
Tensor tied_values(const Shape& shape, DType dtype, bool nans) {
  Tensor x = randint(dtype == u8 ? 0 : -20, 20, shape).to(dtype);
  if (!is_floating(dtype)) return x;
  x = where(rand(shape) < 0.5, x, -x);
  for (const double rare : {NAN, -NAN, INFINITY, -INFINITY}) x = masked_fill(x, rand(shape) < (nans ? 0.002 : 0), rare);
  return x;
}

TEST_CASE("topk equals a stable sort, with NaN largest") {
  manual_seed(1);
  for (const DType dtype : {f32, bf16, f64, i64, i32, u8}) {
    for (const auto& [n, k] : {std::pair{1, 1}, {9, 2}, {17, 17}, {513, 1}, {600, 171}, {1500, 40}, {1500, 1500}}) {
      const Tensor x = tied_values({n}, dtype, true);
      const std::vector<double> values = x.to_vector<double>();
      const auto less = [&](auto i, auto j) { return !std::isnan(values[i]) && !(values[i] >= values[j]); };
      for (const bool largest : {false, true}) {
        CAPTURE(dtype, n, k, largest);
        std::vector<std::int64_t> order(n);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, [&](auto i, auto j) { return largest ? less(j, i) : less(i, j); });
        order.resize(k);
        on_every_instruction_set([&, n = n, k = k] {
          const TopkResult top = topk(x.expand({3, n}), k, {.largest = largest});
          CHECK(identical(top.indices, tensor(order).expand({3, k})));
          CHECK(identical(top.values.select(0, 2), index_select(x, 0, tensor(order))));
        });
      }
    }
  }
  // These differ in their highest bits and in their lowest.
  const Tensor x = randint(-2, 2, {900}) * (std::int64_t{1} << 61) + randint(0, 50, {900});
  std::vector<std::int64_t> sorted = x.to_vector<std::int64_t>();
  std::ranges::sort(sorted);
  for (const int k : {3, 40, 900})
    CHECK(identical(topk(x, k, {.largest = false}).values, tensor(sorted).slice(0, 0, k)));
}

TEST_CASE("reductions and running sums are right for short and long lines, and for narrow and wide strips") {
  manual_seed(2);
  for (const Shape& shape : {Shape{1030, 3, 1},
                             {40, 16, 1},
                             {9, 37, 1},
                             {3, 512, 1},
                             {2, 1300, 1},
                             {1, 40000, 1},
                             {2, 700, 3},
                             {300, 3, 5},
                             {1, 20001, 2},
                             {2, 9, 128},
                             {2, 5, 600}}) {
    for (const DType dtype : {f32, bf16, i32}) {
      CAPTURE(shape, dtype);
      const Tensor x = tied_values(shape, dtype, shape[1] < 2000);
      const std::int64_t n = shape[1], inner = shape[2];
      const std::vector<double> values = x.to_vector<double>();
      std::vector<double> running(values.size()), highest(shape[0] * inner);
      std::vector<std::int64_t> first_highest(highest.size()), first_lowest(highest.size());
      for (std::int64_t line = 0; line < std::ssize(highest); ++line) {
        const auto place = [&](std::int64_t i) { return (line / inner * n + i) * inner + line % inner; };
        for (std::int64_t i = 0; i < n; ++i) {
          const double value = values[place(i)], high = values[place(first_highest[line])];
          running[place(i)] = value + (i > 0 ? running[place(i - 1)] : 0);
          if (std::isnan(high)) continue;
          if (!(value <= high)) first_highest[line] = i;
          if (!(value >= values[place(first_lowest[line])])) first_lowest[line] = i;
        }
        highest[line] = values[place(first_highest[line])];
      }
      const Shape reduced{shape[0], inner};
      const Tensor sums = tensor(running, shape).to(is_floating(dtype) ? dtype : i64);
      CHECK(identical(cumsum(x, 1).to(sums.dtype()), sums));
      CHECK(identical(sum(x, 1).to(sums.dtype()), sums.select(1, -1)));
      CHECK(identical(max(x, 1), tensor(highest, reduced).to(dtype)));
      CHECK(identical(argmax(x, 1), tensor(first_highest, reduced)));
      CHECK(identical(argmin(x, 1), tensor(first_lowest, reduced)));
    }
  }
}

TEST_CASE("copies and elementwise ops follow any order of axes, across tiles") {
  for (const Shape& shape : {Shape{2, 70, 131}, {3, 5000, 3}, {17, 16, 300}}) {
    const Tensor x = arange(shape.numel(), {i32}).reshape(shape);
    for (const Shape& axes : {Shape{0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}}) {
      CAPTURE(shape, axes);
      const Tensor turned = x.permute(axes);
      std::vector<double> expected;
      const Shape sizes = turned.shape(), strides = turned.strides();
      for (std::int64_t i = 0; i < sizes[0]; ++i)
        for (std::int64_t j = 0; j < sizes[1]; ++j)
          for (std::int64_t k = 0; k < sizes[2]; ++k)
            expected.push_back(static_cast<double>(i * strides[0] + j * strides[1] + k * strides[2]));
      const Tensor dense = tensor(expected, sizes), narrow = zeros(sizes);
      CHECK(equal(turned.contiguous(), dense));
      narrow.copy_(turned.to(f32));
      CHECK(equal(narrow + turned.to(f32) + ones({sizes[2]}), dense * 2 + 1));
    }
  }
}

TEST_CASE("short rows are copied and broadcast whole, and no further") {
  for (const DType dtype : {u8, bf16, f32, i64}) {
    for (std::int64_t width = 1; width <= 130; ++width) {
      CAPTURE(dtype, width);
      const Tensor x = randint(1, 100, {5, width}).to(dtype), column = x.slice(1, 0, 1);
      const Tensor padded = pad(x, {1, 2}), spread = pad(column.expand(x.shape()), {1, 2});
      CHECK(padded.slice(1, 1, width + 1).to_vector<double>() == x.to_vector<double>());
      CHECK(equal(sum(padded.to(f64), 1), sum(x.to(f64), 1)));
      CHECK(equal(sum(spread.to(f64), 1), column.to(f64).flatten() * width));
    }
  }
}

TEST_CASE("borders and flips take the elements that indices name, also of short axes") {
  for (const Shape& shape : {Shape{700, 3, 28}, Shape{5, 90, 6}, Shape{2, 4, 5000}}) {
    const Tensor x = randn(shape), tracked = x.clone().requires_grad_();
    for (const PadMode mode : {PadMode::reflect, PadMode::replicate, PadMode::circular}) {
      for (const std::vector<std::int64_t>& padding : {std::vector<std::int64_t>{4, 1, 2, -1}, {-2, 3}, {-1, -2, 1, 0}})
        CHECK(equal(pad(x, padding, mode), pad(tracked, padding, mode).detach()));
    }
    const auto backwards = [&](int axis) { return arange(shape[axis] - 1, -1, -1); };
    const Tensor expected = index_select(index_select(x, 0, backwards(0)), 2, backwards(2));
    CHECK(equal(flip(x, {0, 2}), expected));
    CHECK(equal(flip(x.transpose(0, 2), {0, 2}), expected.transpose(0, 2)));
  }
}

TEST_CASE("sums of bytes do not wrap") {
  for (const Shape& shape : {Shape{3, 13}, Shape{700, 1000}, Shape{1, 300001}}) {
    CHECK(equal(sum(full(shape, 255, {u8}), 1), full({shape[0]}, 255 * shape[1], {i64})));
    const Tensor mask = rand(shape) < 0.5;
    CHECK(equal(sum(mask, 1), sum(mask.to(i64), 1)));
  }
}

TEST_CASE("activations of many narrow rows match their twins") {
  const Tensor x = randn({100, 2, 5}), gate = x.select(1, 0), up = x.select(1, 1), bias = randn({5});
  CHECK(close(swiglu(gate, up), naive::swiglu(gate, up)));
  for (const bool tanh : {false, true}) CHECK(close(bias_gelu(up, bias, {tanh}), naive::bias_gelu(up, bias, {tanh})));
}

TEST_CASE("triangles keep the right side of any diagonal") {
  for (const Shape& shape : {Shape{2, 3, 40}, Shape{1, 7, 5}, Shape{2, 1, 1}}) {
    const Tensor x = randn(shape), distance = arange(shape[2]) - arange(shape[1]).unsqueeze(1);
    for (std::int64_t diagonal = -9; diagonal <= 42; ++diagonal) {
      CHECK(equal(tril(x, diagonal), where(distance <= diagonal, x, 0)));
      CHECK(equal(triu(x, diagonal), where(distance >= diagonal, x, 0)));
    }
  }
}

TEST_CASE("many tiny rows sort as the start of longer ones does") {
  for (const DType dtype : {f32, bf16, i64}) {
    for (const std::int64_t n : {2, 7, 16}) {
      const Tensor x = randint(0, 5, {1501, n}).to(dtype), longer = pad(x, {0, 20}, 9);
      CHECK(equal(argsort(x), argsort(longer).slice(1, 0, n)));
      CHECK(equal(topk(x, 2, {.largest = false}).values, sort(longer).values.slice(1, 0, 2)));
    }
  }
}

TEST_CASE("the median is the middle of the sorted line, with ties and in any order") {
  for (const std::int64_t n : {5, 17, 18, 1000}) {
    const Tensor rising = arange(2 * n).reshape({2, n});
    for (const Tensor& x : {randn({3, n}), randint(0, 3, {3, n}), rising, -rising, randn({3, n}).to(f64)}) {
      const auto [values, indices] = median(x.transpose(0, 1), 0);
      CHECK(equal(values, sort(x).values.select(1, (n - 1) / 2)));
      CHECK(equal(indices, argsort(x).select(1, (n - 1) / 2)));
    }
  }
}

TEST_CASE("a product's gradient survives where the product itself underflows") {
  const Tensor x = tensor({1e-30F, 1e-30F, 4.0F}).requires_grad_();
  prod(x).backward();
  CHECK(close(x.grad() * 1e30, {4, 4, 0}));
}

TEST_CASE("reductions follow any order of axes") {
  for (const Shape& shape : {Shape{3, 5, 4, 2}, Shape{3, 1, 4, 2}}) {
    std::array order{0, 1, 2, 3};
    do {
      const Tensor x = randint(0, 9, shape).to(f32).permute({order[0], order[1], order[2], order[3]}),
                   copy = x.contiguous();
      for (const Shape& axes : {Shape{0}, Shape{2}, Shape{0, 3}, Shape{1, 2}, Shape{0, 2, 3}, Shape{0, 1, 2, 3}})
        CHECK(equal(sum(x, axes), sum(copy, axes)));
      CHECK(equal(argmax(x), argmax(copy)));
    } while (std::next_permutation(order.begin(), order.end()));
  }
}

TEST_CASE("a wide layer on a small batch is exact, with its bias and its gradients") {
  for (const DType dtype : {f32, bf16}) {
    for (const std::int64_t batch : {9, 33, 64}) {
      const auto whole = [](const Shape& shape) { return randint(-1, 2, shape).to(f64); };
      const Tensor x = whole({batch, 515}), weight = whole({131, 515}), bias = whole({131});
      CHECK(equal(linear(x.to(dtype), weight.to(dtype), bias.to(dtype)).to(f64), linear(x, weight, bias)));
      const Tensor leaf = zeros({batch, 131}, {dtype}).requires_grad_();
      for (int pass = 0; pass < 2; ++pass) matmul(leaf, weight.to(dtype)).backward(x.to(dtype));
      CHECK(equal(leaf.grad().to(f64), 2 * linear(x, weight)));
    }
  }
}

TEST_CASE("arithmetic broadcasts rows and columns of any width, also in place") {
  for (const std::int64_t width : {16, 17, 31, 113}) {
    const Tensor row = randint(1, 9, {width}).to(f32), column = randint(1, 9, {300, 1}).to(f32);
    const Tensor exact = column.to(f64) - row.to(f64);
    Tensor x = column - row;
    CHECK(equal(x.to(f64), exact));
    x *= column;
    x += row;
    CHECK(equal(x.to(f64), exact * column.to(f64) + row.to(f64)));
  }
}

TEST_CASE("scatter_add is right when threads share the other axes") {
  manual_seed(3);
  for (const int axis : {0, 1, 2}) {
    const Shape shape{3, 70, 200};
    const Tensor source = randint(-9, 9, shape).to(f32), index = randint(0, 3, shape);
    std::vector<Tensor> slices;
    for (int i = 0; i < 3; ++i) slices.push_back(sum(where(index == i, source, 0), axis));
    const Tensor expected = stack(slices, axis);
    CHECK(equal(scatter_add(zeros_like(expected), axis, index, source), expected));
  }
}

}  // namespace
}  // namespace retape::test
