// The fused row ops against their twins in f64, at sizes on either side of every threshold in the kernels.

#include <cmath>
#include <retape/autograd/tape.hpp>
#include <retape/core/context.hpp>
#include <retape/core/random.hpp>
#include <retape/ops/ops.hpp>

#include "support/cases.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"

using namespace retape;
using namespace retape::test;

namespace {

/// A function of two matrices, two vectors and one target for each row.
struct RowOp {
  const char* name;
  Function function;
};

Tensors both(const AddNormResult& result) { return {result.normed, result.sum}; }

const std::vector<RowOp> kOps{
    {"softmax", OP(softmax(x[0]))},
    {"log_softmax", OP(log_softmax(x[0]))},
    {"rms_norm", OP(rms_norm(x[0], x[2], {.eps = 0.5}))},
    {"layer_norm", OP(layer_norm(x[0], x[2], x[3], {.eps = 0.5}))},
    {"add_layer_norm", OP(both(add_layer_norm(x[0], x[1], x[2], x[3], {.eps = 0.5})))},
    {"swiglu", OP(swiglu(x[0], x[1]))},
    {"bias_gelu", OP(bias_gelu(x[0], x[3], {.tanh = true}))},
};

/// The outputs, then the gradient of each floating input. A single number gets an upstream gradient of 1.
Tensors results(const Function& function, const Tensors& inputs, DType dtype) {
  Tensors arguments, leaves, upstream;
  for (const Tensor& input : inputs) {
    arguments.push_back(is_floating(input.dtype()) ? input.detach().requires_grad_() : input);
    if (is_floating(input.dtype())) leaves.push_back(arguments.back());
  }
  Tensors all = function(arguments);
  manual_seed(7);
  for (const Tensor& y : all)
    upstream.push_back(y.rank() == 0 ? ones_like(y) : randn(y.shape(), {dtype, device()}).to(y.device()).to(y.dtype()));
  for (const Tensor& gradient : gradients(all, leaves, upstream)) all.push_back(gradient);
  return all;
}

void check_against_twin(const Function& function, const Tensors& inputs) {
  const DType dtype = inputs[0].dtype();
  const Tensors actual = results(function, inputs, dtype);
  const Device judge = inputs[0].numel() > 100000 ? device() : Device::cpu();
  Tensors exact;
  for (const Tensor& input : inputs) exact.push_back(input.to(judge).to(is_floating(input.dtype()) ? f64 : i64));
  const NaiveOps naive;
  const Tensors expected = results(function, exact, dtype);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    // The floor is for results that are exactly 0.
    const auto error = sum(square(actual[i].to(judge).to(f64) - expected[i])).item<double>();
    const double size = sum(square(expected[i])).item<double>() + 1e-12;
    CAPTURE(i);
    CHECK(std::sqrt(error / size) < tolerance_of(dtype));
  }
}

/// `skip` columns before each row, and `after` columns after it, hold NaN.
void check_ops(std::int64_t rows, std::int64_t width, DType dtype, std::int64_t skip = 0, std::int64_t after = 0) {
  const auto values = [&](const Shape& shape) {
    return pad(randn(shape, {dtype, device()}), {skip, after}, NAN).slice(-1, skip, skip + width);
  };
  manual_seed(width);
  const Tensors inputs{values({rows, width}), values({rows, width}), values({width}), values({width}),
                       randint(0, width, {rows}, {.device = device()})};
  inputs[4].select(0, 0).fill_(width - 1);
  // A mean over many rows has gradients below f16's range.
  const Reduction reduction = dtype == f16 && rows > 1000 ? Reduction::sum : Reduction::mean;
  std::vector<RowOp> ops = kOps;
  ops.push_back({"cross_entropy", [=](const Tensors& x) -> Tensors {
                   return {
                       cross_entropy(x[0], x[4], {.ignore_index = 1, .label_smoothing = 0.1, .reduction = reduction})};
                 }});
  for (const RowOp& op : ops) {
    CAPTURE(op.name, rows, width, dtype, skip, after);
    check_against_twin(op.function, inputs);
  }
}

}  // namespace

TEST_CASE("row ops are right at narrow widths", "[device]") {
  for (const std::int64_t width :
       {1, 2, 7, 8, 9, 15, 16, 17, 23, 24, 47, 64, 65, 255, 256, 257, 264, 520, 776, 1023, 1024})
    for (const DType dtype : {f32, bf16}) check_ops(11, width, dtype);
  check_ops(101, 5, f32);
  check_ops(11, 72, f16);
  check_ops(11, 77, f16);
}

TEST_CASE("row ops are right at any alignment", "[device]") {
  for (const DType dtype : {f32, bf16}) {
    check_ops(9, 61, dtype, 0, 3);
    check_ops(9, 64, dtype, 1, 7);
    check_ops(9, 64, dtype, 8, 0);
    check_ops(9, 64, dtype, 0, 3);
    check_ops(1, 3, dtype, 2, 0);
  }
}

TEST_CASE("row ops are right when a block takes many rows", "[device]") {
  check_ops(2531, 40, bf16);
  check_ops(531, 43, f32);
  check_ops(67, 600, bf16);
}

TEST_CASE("row ops are right when a row fills a block", "[device]") {
  check_ops(19, 8192, f32);
  check_ops(3, 6000, f32);
  check_ops(3, 16384, bf16);
}

TEST_CASE("row ops are right when a row spans several blocks", "[device]") {
  check_ops(3, 16392, bf16);
  check_ops(3, 8195, f32);
}

TEST_CASE("row ops are right on either side of each width at which the launch changes", "[gpu][large]") {
  for (const auto tier : {detail::Tier::hopper, detail::Tier::portable}) {
    const detail::ScopedValue scope(detail::modes().tier, tier);
    CAPTURE(tier);
    for (std::int64_t width = 1024; width <= 262144; width *= 2) {
      for (const std::int64_t step : {-1, 0, 8}) check_ops(3, width + step, bf16);
      for (const std::int64_t step : {0, 1}) check_ops(3, width + step, f32);
    }
    check_ops(2, 1200007, bf16);
  }
}

TEST_CASE("row ops are right when there are more rows than the GPU holds at once", "[gpu][large]") {
  for (const auto tier : {detail::Tier::hopper, detail::Tier::portable}) {
    const detail::ScopedValue scope(detail::modes().tier, tier);
    CAPTURE(tier);
    check_ops(65537, 200, bf16);
    check_ops(65537, 65, f32);
    check_ops(80021, 768, bf16);
    check_ops(9001, 1025, f16);
    check_ops(301, 50304, bf16);
    check_ops(301, 50257, bf16);
    check_ops(301, 50257, bf16, 0, 7);
    check_ops(101, 131072, f32);
  }
}

TEST_CASE("linear_cross_entropy is right across chunks", "[device][large]") {
  // Three chunks, the last of them short, over an odd vocabulary.
  const std::int64_t rows = 270, classes = 17001;
  const Tensors inputs{randn({rows, 8}, {f32, device()}), randn({classes, 8}, {f32, device()}),
                       randint(0, classes, {rows}, {.device = device()})};
  for (const Reduction reduction : {Reduction::mean, Reduction::none})
    check_against_twin(
        [=](const Tensors& x) { return Tensors{linear_cross_entropy(x[0], x[1], x[2], {.reduction = reduction})}; },
        inputs);
}

TEST_CASE("linear_cross_entropy scales its gradients anew in each backward of a retained graph", "[device]") {
  const Tensor x = randn({3, 5, 8}, {f32, device()}).requires_grad_(), weight = randn({7, 8}, {f32, device()});
  const Tensor target = randint(0, 7, {3, 5}, {.device = device()});
  const Tensor loss = linear_cross_entropy(x, weight, target);
  const Tensor expected = gradients({naive::linear_cross_entropy(x, weight, target)}, {x})[0];
  for (const double factor : {3.0, 1.0, -0.5}) {
    const Tensor dx = gradients({loss}, {x}, {full({}, factor, loss.options())}, {.retain_graph = true})[0];
    CHECK(max(abs(dx - expected * factor)).item<float>() < 1e-5);
  }
}

TEST_CASE("rope reads heads in place from a fused projection, and keeps their order", "[device]") {
  for (const DType dtype : {f32, bf16}) {
    const Tensor heads = randn({2, 37, 11, 64}, {dtype, device()}).transpose(1, 2);
    const Tensor q = heads.slice(1, 0, 9), k = heads.slice(1, 9, 11);
    CHECK(rope(q, k).q.transpose(1, 2).is_contiguous());
    for (const bool interleaved : {false, true}) {
      check_against_twin(
          [=](const Tensors& x) {
            const RopeResult turned = rope(x[0], x[1], {.interleaved = interleaved, .offset = 1000000});
            return Tensors{turned.q, turned.k};
          },
          {q, k});
    }
  }
}
