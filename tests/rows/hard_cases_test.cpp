// Faults that row kernels elsewhere have shipped with, and the errors for bad arguments.

#include <cfloat>
#include <cmath>
#include <retape/autograd/record.hpp>
#include <retape/autograd/tape.hpp>
#include <retape/core/modes.hpp>
#include <retape/ops/ops.hpp>

#include "support/tensors.hpp"
#include "support/test.hpp"

using namespace retape;
using namespace retape::test;

namespace {

Tensor targets(const std::vector<std::int64_t>& values) { return tensor(values).to(device()); }
TensorOptions on_device(DType dtype = f32) { return {dtype, device()}; }

/// The most memory that an action holds beyond what was there before, in MiB.
template <class Action>
double peak_mib(const Action& action) {
  device().reset_peak_memory();
  const std::int64_t before = device().memory().live_bytes;
  action();
  return static_cast<double>(device().memory().peak_bytes - before) / (1 << 20);
}

}  // namespace

TEST_CASE("softmax has a gradient, and handles extreme values", "[device]") {
  const NaiveOps naive(GENERATE(false, true));
  const Tensor x = leaf({0, 0}, {2});
  softmax(x).select(0, 0).backward();
  CHECK(close(x.grad(), {0.25, -0.25}));
  // Padded to whole packs, the rows take another kernel.
  const std::int64_t padding = GENERATE(0, 6);
  const auto rows = [&](const std::vector<double>& values) {
    return pad(make(values, {std::ssize(values) / 2, 2}), {0, padding}, -INFINITY);
  };
  CHECK(close(softmax(rows({-FLT_MAX, -FLT_MAX, FLT_MAX, -FLT_MAX, 1e9, 1e9})).slice(1, 0, 2),
              {0.5, 0.5, 1, 0, 0.5, 0.5}));
  CHECK(close(log_softmax(rows({1e9, 1e9, -200, 0})).slice(1, 0, 2), {-M_LN2, -M_LN2, -200, 0}));
  const Tensor broken = rows({-INFINITY, -INFINITY, NAN, 1, 1, INFINITY});
  CHECK(all(isnan(softmax(broken)) & isnan(log_softmax(broken))).item<bool>());
}

TEST_CASE("a long run of -inf gets no probability, and a very negative row beats the padding", "[device]") {
  for (const std::int64_t width : {65, 776, 3001, 40000}) {
    const Tensor x = full({2, width}, -INFINITY, on_device(f16));
    x.select(1, width - 2).fill_(-256);
    const Tensor expected = zeros_like(x);
    expected.select(1, width - 2).fill_(1);
    CHECK(close(softmax(x), expected));
    x.requires_grad_();
    const Tensor loss = cross_entropy(x, targets({width - 2, width - 2}));
    loss.backward();
    CHECK(close(loss, {0}));
    CHECK(close(x.grad(), {0}));
  }
}

TEST_CASE("rms_norm takes an expanded or a strided gradient", "[device]") {
  const Tensor ones = make({1}, {1, 1}).expand({2, 2});
  for (const Tensor& dy : {ones, make({1, 1}, {1, 2}).expand({2, 2}), rearranged(ones, Arrangement::spaced)}) {
    const Tensor x = leaf({3, 4, 3, 4}, {2, 2}), weight = leaf({1, 1}, {2});
    const Tensor y = rms_norm(x, weight, {.eps = 0});
    y.backward(dy);
    CHECK(close(y, {0.848528, 1.131371, 0.848528, 1.131371}));
    CHECK(close(x.grad(), {0.045255, -0.033941, 0.045255, -0.033941}));
    CHECK(close(weight.grad(), {1.697056, 2.262742}));
  }
}

TEST_CASE("norm backward leaves a shared gradient alone", "[device]") {
  const Tensor a = leaf({3, 4}, {2}), b = leaf({3, 4}, {2}), dy = make({1, 0}, {2});
  (rms_norm(a, {}, {.eps = 0}) + rms_norm(b, {}, {.eps = 0})).backward(dy);
  CHECK(close(a.grad(), {0.181019, -0.135765}));
  CHECK(close(b.grad(), {0.181019, -0.135765}));
  CHECK(close(dy, {1, 0}));
}

TEST_CASE("gradients are added to those that are there", "[device]") {
  const auto step = [](const std::vector<Tensor>& p) {
    Tensor x = p[0] * 2;
    x = x + bias_gelu(layer_norm(x, p[1], p[2]), p[2]);
    x = x * rms_norm(x, p[1]) + layer_norm(p[0], p[1], p[1]);
    const AddNormResult added = add_layer_norm(x, p[0], p[1], p[2]);
    return linear_cross_entropy(added.normed + add_rms_norm(added.sum, x).sum, p[0], targets({0, 4, 2, 2, 1}));
  };
  std::vector<Tensor> parameters;
  for (const Shape& shape : {Shape{5, 24}, Shape{24}, Shape{24}})
    parameters.push_back((randn(shape, on_device()) * 0.3).requires_grad_());
  step(parameters).backward();
  (step(parameters) * 2).backward();
  const NaiveOps naive;
  const std::vector<Tensor> expected = gradients({step(parameters) * 3}, parameters);
  for (std::size_t i = 0; i < parameters.size(); ++i) CHECK(relative_error(parameters[i].grad(), expected[i]) < 1e-5);
}

TEST_CASE("layer_norm survives a mean far larger than the spread", "[device]") {
  for (const double c : {1e4, 1e6}) {
    const Tensor x = make({c, c + 1, c + 2, c + 3}, {1, 4}),
                 y = make({-1.341635, -0.447212, 0.447212, 1.341635}, {1, 4});
    CHECK(close(layer_norm(x), y));
    CHECK(close(layer_norm(x.expand({1000, 4}).flatten()), y.expand({1000, 4}).flatten()));
  }
  for (const std::int64_t width : {256, 1001, 40000})
    for (const double value : {1234.0, 1234.567}) CHECK(close(layer_norm(full({2, width}, value, on_device())), {0}));
}

TEST_CASE("16-bit inputs are computed in f32", "[device]") {
  const NaiveOps naive(GENERATE(false, true));
  CHECK(close(rms_norm(make({300, -300, 300, -300}, {4}, f16)), {1, -1, 1, -1}));
  const Tensor loss = cross_entropy(zeros({70000, 3}, on_device(f16)), zeros({70000}, on_device(i64)));
  CHECK(loss.dtype() == f32);
  CHECK(close(loss, {1.098612}));
  const Tensor pair = make({1, 0}, {1, 1, 1, 2}, bf16);
  CHECK(close(rope(pair, pair, {.offset = 257}).k, {0.8193, -0.5734}, 4e-3));
}

TEST_CASE("a scaled f16 loss keeps gradients that would have underflowed unscaled", "[device]") {
  const Tensor x = make({0, -20}, {1, 2}, f16).requires_grad_();
  (cross_entropy(x, targets({0})) * 1e6).backward();
  CHECK(close(x.grad().select(1, 1).to(f32) * 1000, {2.061154}, 1e-3));
}

TEST_CASE("a scaled f16 linear_cross_entropy does not lose its gradients to the mean", "[device]") {
  const Tensor x = ones({4096, 1}, on_device(f16)), weight = leaf({0, -9}, {2, 1}, f16);
  (linear_cross_entropy(x, weight, zeros({4096}, on_device(i64))) * 8192).backward();
  CHECK(close(weight.grad(), {-1.010848, 1.010848}, 2e-3));
}

TEST_CASE("tanh GELU does not overflow", "[device]") {
  const Tensor x = leaf({-100, -14, 1, 11, 100}, {5});
  const Tensor y = bias_gelu(x, zeros({5}, on_device()), {.tanh = true});
  sum(y).backward();
  CHECK(close(y, {0, 0, 0.841192, 11, 100}));
  CHECK(close(x.grad(), {0, 0, 1.082964, 1, 1}));
}

TEST_CASE("a row of 32768 fits any warp width", "[device]") {
  CHECK(close(rms_norm(ones({2, 32768}, on_device()), {}, {.eps = 0}), {1}));
}

TEST_CASE("weight gradients are summed in f32, and repeat bit for bit", "[device]") {
  const Tensor x = randn({4096, 24}, on_device(bf16)), dy = randn_like(x);
  const Tensor weight = ones({24}, on_device(bf16)).requires_grad_(), bias = zeros_like(weight).requires_grad_();
  CHECK(close(gradients({layer_norm(x, weight, bias)}, {bias}, {ones_like(x)})[0], {4096}));
  const auto dweight = [&] { return gradients({layer_norm(x, weight, bias)}, {weight}, {dy})[0]; };
  const Tensor first = dweight();
  for (int run = 0; run < 3; ++run) CHECK(identical(dweight(), first));
}

TEST_CASE("cross_entropy does not overwrite its input", "[device]") {
  const Tensor x = leaf({0, 0}, {1, 2}), p = softmax(x);
  const Tensor loss = cross_entropy(p, targets({0}));
  loss.backward();
  CHECK(close(loss, {0.693147}));
  CHECK(close(x.grad(), {-0.25, 0.25}));
  CHECK(close(p, {0.5, 0.5}));
}

TEST_CASE("ignored targets add nothing", "[device]") {
  const NaiveOps naive(GENERATE(false, true));
  for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
    const Tensor x = zeros({2, 3}, on_device()).requires_grad_();
    const Tensor loss = cross_entropy(x, targets({-100, -100}), {.reduction = reduction});
    sum(loss).backward();
    CHECK(close(loss, {0}));
    CHECK(close(x.grad(), {0}));
  }
  const Tensor x = zeros({2, 3}, on_device()).requires_grad_();
  const Tensor loss = cross_entropy(x, targets({0, 255}), {.ignore_index = 255});
  loss.backward();
  CHECK(close(loss, {1.098612}));
  CHECK(close(x.grad(), {-2.0 / 3, 1.0 / 3, 1.0 / 3, 0, 0, 0}));
}

TEST_CASE("the mean counts the targets of many rows", "[device]") {
  const Tensor target = where(remainder(arange(40001, {.device = device()}), 3) == 0, -100, 1);
  CHECK(close(cross_entropy(zeros({40001, 2}, {.device = device()}), target), {M_LN2}));
  CHECK(close(cross_entropy(zeros({40001, 2}, {.device = device()}), full_like(target, -100)), {0}));
}

TEST_CASE("softmax over a short outer axis treats extreme values as rows do", "[device]") {
  const Tensor lines = make({-FLT_MAX, -FLT_MAX, FLT_MAX, -FLT_MAX, -INFINITY, 3, 2,   -INFINITY, -INFINITY, -INFINITY,
                             INFINITY, 1,        1,       INFINITY, NAN,       0, 1e9, 1e9,       -200,      0},
                            {10, 2});
  const Tensor x = cat({lines, lines}, 0), columns = x.transpose(0, 1).contiguous();
  const auto comparable = [](const Tensor& y) { return nan_to_num(y, {.nan = 7, .posinf = 8, .neginf = -9}); };
  CHECK(close(comparable(softmax(columns, 0).transpose(0, 1)), comparable(softmax(x))));
  CHECK(close(comparable(log_softmax(columns, 0).transpose(0, 1)), comparable(log_softmax(x))));
}

TEST_CASE("softmax over an outer axis is right in both passes, however threads share its columns", "[device]") {
  for (const Shape& shape : {Shape{3, 21, 50}, Shape{2, 5, 131072}, Shape{2, 300, 9}, Shape{1, 20011, 3},
                             Shape{5, 701, 3}, Shape{1, 16411, 64}}) {
    for (const DType dtype : {f32, bf16}) {
      const Tensor x = randn(shape, {dtype, device()}).requires_grad_(), dy = randn_like(x);
      const Tensor y = dtype == f32 ? softmax(x, 1) : log_softmax(x, 1);
      const Tensor expected = dtype == f32 ? naive::softmax(x, 1) : naive::log_softmax(x, 1);
      CHECK(relative_error(y, expected) < tolerance_of(dtype));
      CHECK(relative_error(gradients({y}, {x}, {dy})[0], gradients({expected}, {x}, {dy})[0]) < tolerance_of(dtype));
    }
  }
}

TEST_CASE("a target out of range is an error, and leaves the device usable", "[device]") {
  const Tensor x = zeros({2, 4}, on_device());
  for (const std::int64_t bad : {std::int64_t{4}, std::int64_t{-1}, std::int64_t{1} << 32}) {
    CHECK_THAT(error_of<IndexError>([&] { cross_entropy(x, targets({0, bad})).item<float>(); }),
               contains("cross_entropy: target " + std::to_string(bad)));
    CHECK(close(cross_entropy(x, targets({0, 3})), {std::log(4)}));
  }
}

TEST_CASE("the gradient of padded logits has their row stride", "[device]") {
  const Tensor padded = randn({2, 3, 72}, on_device(bf16)).requires_grad_();
  Tensor logits = padded.slice(2, 0, 65).detach();
  Shape strides;
  record("spy", {padded}, {logits}, {}, [&](Backward& backward) {
    strides = backward.grad().strides();
    backward.give(0, pad(backward.grad(), {0, 7}));
  });
  cross_entropy(logits, zeros({2, 3}, on_device(i64))).backward();
  CHECK(strides == Shape{216, 72, 1});
}

TEST_CASE("no rows give empty results and zero weight gradients", "[device]") {
  const NaiveOps naive(GENERATE(false, true));
  const Tensor x = zeros({0, 4}, on_device()).requires_grad_(), vector = leaf({1, 2, 3, 4}, {4});
  const Tensor matrix = ones({3, 4}, on_device()).requires_grad_(), none = zeros({0}, on_device(i64));
  const Tensor y = swiglu(bias_gelu(layer_norm(softmax(x), vector), vector), x);
  const Tensor loss = cross_entropy(y, none) + linear_cross_entropy(y, matrix, none);
  loss.backward();
  CHECK(close(loss, {0}));
  CHECK(x.grad().shape() == Shape{0, 4});
  CHECK(close(vector.grad(), {0}));
  CHECK(close(matrix.grad(), {0}));
  CHECK(softmax(zeros({3, 0}, on_device())).shape() == Shape{3, 0});
  CHECK(rope(zeros({1, 2, 0, 4}, on_device()), zeros({1, 1, 0, 4}, on_device())).k.shape() == Shape{1, 1, 0, 4});
}

TEST_CASE("rows may lie 2^30 elements apart", "[gpu][large]") {
  const Tensor x = empty({5, std::int64_t{1} << 30}, on_device(f16)).slice(1, 0, 8);
  x.copy_(make({1, 2, 3, 4, 5}, {5, 1}, f16));
  CHECK(close(add_rms_norm(x, x).sum.select(1, 7), {2, 4, 6, 8, 10}));
}

TEST_CASE("2^23 + 1 rows are all normalised", "[gpu][large]") {
  const Tensor y = layer_norm(make({0, 1, 2}, {1, 3}).expand({(1 << 23) + 1, 3}).contiguous());
  CHECK(close(min(y, 0), {-1.224736, 0, 1.224736}));
  CHECK(close(max(y, 0), {-1.224736, 0, 1.224736}));
}

TEST_CASE("cross_entropy and swiglu reach beyond 2^31 elements", "[gpu][large]") {
  const std::int64_t rows = 42752;
  const Tensor x = zeros({rows, 50257}, on_device(bf16));
  x.select(0, rows - 1).select(0, 0).fill_(20);
  const Tensor losses = cross_entropy(x, zeros({rows}, on_device(i64)), {.reduction = Reduction::none});
  CHECK(close(losses.slice(0, 0, rows - 1), {10.82491}));
  CHECK(close(losses.select(0, rows - 1), {1.036e-4}, 2e-6));
  CHECK(close(swiglu(x, x).select(0, rows - 1).slice(0, 0, 2), {400, 0}));
}

TEST_CASE("layer_norm reaches beyond 2^32 elements", "[gpu][large]") {
  const std::int64_t rows = 1048577;
  const Tensor x = zeros({rows, 4096}, on_device(f16)), last = make({1, -1}, {1, 2}, f16).expand({2048, 2}).flatten();
  x.select(0, rows - 1).copy_(last);
  const Tensor y = layer_norm(x);
  CHECK(close(y.select(0, rows - 1), last));
  CHECK(close(max(y.slice(0, 0, rows - 1)), {0}));
  CHECK(close(min(y.slice(0, 0, rows - 1)), {0}));
}

TEST_CASE("the row ops take little memory beyond their results", "[device]") {
  const Tensor x = ones({1024, 1024}, on_device()).requires_grad_(), dy = ones_like(x);
  const Tensor weight = ones({1024}, on_device()).requires_grad_(), bias = ones_like(weight).requires_grad_();
  CHECK(peak_mib([&] { gradients({rms_norm(x, weight)}, {x, weight}, {dy}); }) <= 13);
  CHECK(peak_mib([&] { gradients({layer_norm(x, weight, bias)}, {x, weight, bias}, {dy}); }) <= 14);
  const NoGrad no_grad;
  CHECK(peak_mib([&] { rms_norm(x, weight); }) == 4);
  CHECK(peak_mib([&] { layer_norm(x, weight, bias); }) == 4);
  CHECK(peak_mib([&] { softmax(x.reshape({128, 8192})); }) == 4);
}

TEST_CASE("softmax and both norms take the narrow kernel at a small model's width", "[gpu]") {
  const Tensor x = ones({8, 768}, on_device(GENERATE(f32, bf16))), weight = x.select(0, 0);
  softmax(x);
  CHECK(last_kernel() == "rows-narrow");
  rms_norm(x, weight);
  CHECK(last_kernel() == "rows-narrow");
  layer_norm(x, weight, weight);
  CHECK(last_kernel() == "rows-narrow");
}

TEST_CASE("linear_cross_entropy holds under a quarter of GPT-2's logits", "[gpu][large]") {
  const Tensor x = randn({16384, 768}, on_device(bf16)).requires_grad_();
  const Tensor weight = (randn({50304, 768}, on_device(bf16)) * 0.02).requires_grad_();
  const Tensor target = randint(0, 50304, {16384}, {.device = device()});
  std::vector<Tensor> chunked;
  CHECK(peak_mib([&] { chunked = gradients({linear_cross_entropy(x, weight, target)}, {x, weight}); }) <
        16384.0 * 50304 * 2 / 4 / (1 << 20));
  const std::vector<Tensor> whole = gradients({cross_entropy(linear(x, weight), target)}, {x, weight});
  CHECK(relative_error(chunked[0], whole[0]) < tolerance_of(bf16));
  CHECK(relative_error(chunked[1].slice(0, 0, 2000), whole[1].slice(0, 0, 2000)) < tolerance_of(bf16));
}

TEST_CASE("bad arguments to the row ops are named") {
  const NaiveOps naive(GENERATE(false, true));
  const Tensor x = ones({2, 4}), target = zeros({2}, {i64}), heads = ones({1, 2, 3, 4});
  CHECK_THAT(error_of<DTypeError>([&] { softmax(target); }), contains("softmax: input must be"));
  CHECK_THAT(error_of([&] { log_softmax(x, 2); }), contains("[2, 4]"));
  CHECK_THAT(error_of<ShapeError>([&] { layer_norm(ones({3, 0})); }), contains("[3, 0] has no columns"));
  CHECK_THAT(error_of<ShapeError>([&] { layer_norm(ones({})); }), contains("at least one axis"));
  CHECK_THAT(error_of<ShapeError>([&] { rms_norm(x, ones({5})); }), contains("weight must be [4], not [5]"));
  CHECK_THAT(error_of<DTypeError>([&] { layer_norm(x, {}, ones({4}, {bf16})); }), contains("bias is bf16"));
  for (const double eps : {-1.0, double{NAN}, double{INFINITY}})
    CHECK_THAT(error_of<ValueError>([&] { rms_norm(x, {}, {.eps = eps}); }), contains("rms_norm: eps"));
  CHECK_THAT(error_of<ShapeError>([&] { add_rms_norm(x, ones({4})); }), contains("residual [4]"));
  CHECK_THAT(error_of<ValueError>([&] { add_layer_norm(x, {}); }), contains("add_layer_norm: the residual"));
  CHECK_THAT(error_of<ShapeError>([&] { cross_entropy(x, target.unsqueeze(1)); }), contains("must be [2], not [2, 1]"));
  CHECK_THAT(error_of<DTypeError>([&] { cross_entropy(x, ones({2})); }), contains("target must be class indices"));
  CHECK_THAT(error_of<ValueError>([&] { cross_entropy(x, target, {.label_smoothing = 2}); }),
             contains("label_smoothing"));
  CHECK_THAT(error_of<ShapeError>([&] { linear_cross_entropy(x, ones({4, 9}), target); }), contains("not [4, 9]"));
  CHECK_THAT(error_of<ShapeError>([&] { swiglu(x, ones({4})); }), contains("up [4]"));
  CHECK_THAT(error_of<ShapeError>([&] { bias_gelu(x, x); }), contains("bias must be [4]"));
  CHECK_THAT(error_of<ShapeError>([&] { rope(heads, ones({1, 2, 5, 4})); }), contains("[1, 2, 5, 4]"));
  CHECK_THAT(error_of<ShapeError>([&] { rope(heads.transpose(2, 3), heads.transpose(2, 3)); }), contains("odd"));
  CHECK_THAT(error_of<ShapeError>([&] { rope(heads, heads, {.offsets = target}); }), contains("offsets [2]"));
  CHECK_THAT(error_of<ValueError>([&] { rope(heads, heads, {.base = 0}); }), contains("base"));
}
