// Composed ops and layers where the table of cases cannot reach: kinks, NaN, large inputs, spellings and errors.

#include <cmath>
#include <limits>
#include <retape/autograd/tape.hpp>
#include <retape/core/capture.hpp>
#include <retape/core/random.hpp>
#include <retape/nn/nn.hpp>
#include <retape/ops/ops.hpp>
#include <type_traits>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity(), kNan = std::numeric_limits<double>::quiet_NaN();

Tensor ints(const std::vector<double>& values) { return make(values, {std::ssize(values)}, i64); }
Tensor gradient_of(const Tensor& y, const Tensor& x) { return gradients({sum(y)}, {x})[0]; }

TEST_CASE("what PyTorch users type", "[device]") {
  const Tensor x = tensor({1.F, 2.F, 3.F, 4.F}, {2, 2}).to(device());
  CHECK(x[1][-1].item<float>() == 4);
  static_assert(!std::is_assignable_v<decltype(x[0]), Tensor>);
  CHECK(close(x.sum(), {10}));
  CHECK(close(x.pow(2).mean(1).sqrt().log().exp(), {std::sqrt(2.5), std::sqrt(12.5)}));
  CHECK(close((-x).abs().max(0) - x.min(0), {2, 2}));
  CHECK(close(x.argmax(), {3}));
  CHECK(identical(tensor({1, 2}).to(x.options()), x[0]));
  CHECK(empty(std::vector<std::size_t>{2, 3}, bf16).shape() == Shape{2, 3});
}

TEST_CASE("compound assignment writes in place when there are no gradients", "[device]") {
  const Tensor x = make({1, 2, 3, 4}, {2, 2}), row = x[1];
  x += 1;
  x[1] *= x[0];
  x -= make({1, 2}, {2});
  x /= 2;
  CHECK(close(x, {0.5, 0.5, 3.5, 6.5}));
  CHECK(close(row, {3.5, 6.5}));
  CHECK_THAT(error_of<ShapeError>([&] { row += x; }), contains("+=: the right side [2, 2] does not broadcast to [2]"));
}

TEST_CASE("compound assignment carries gradients, or throws and changes nothing", "[device]") {
  const Tensor w = leaf({1, 2}, {2});
  const Tensor loss = zeros({}, w.options()), same = loss;  // NOLINT(performance-unnecessary-copy-initialization)
  for (int power = 1; power <= 2; ++power) loss += sum(pow(w, power));
  CHECK(close(same, {8}));
  CHECK(close(gradient_of(same, w), {3, 5}));

  const Tensor h = w * 1;
  h += h * h;
  CHECK(close(gradient_of(h, w), {3, 5}));

  const Tensor table = zeros({2, 2}, w.options()), row = table[0];
  CHECK_THAT(error_of<AutogradError>([&] { w += 1; }), contains("leaf"));
  CHECK_THAT(error_of<AutogradError>([&] { table[0] += w; }), contains("slice_scatter"));
  CHECK_THAT(error_of<AutogradError>([&] { row += w; }), contains("slice_scatter"));
  CHECK(close(table, {0}));
  const NoGrad no_grad;
  w -= 1;
  CHECK(close(w, {0, 1}));
  CHECK(w.requires_grad());
}

TEST_CASE("+= passes on what a plain sum would: the chosen memory order, and the mark of a constant", "[device]") {
  const Tensor x = randn({2, 3, 3, 4}, device()).requires_grad_(), image = x.permute({0, 3, 1, 2}) * 1;
  image += image;
  image.flatten(1).detach().fill_(3);
  CHECK(close(image, {3}));

  auto step = capture(device(), [&] { return sum(x); });
  const Tensor total = zeros({}, device());
  total += step();
  CHECK_THAT(error_of<AutogradError>([&] { (total + sum(x)).backward(); }), contains("captured"));
}

TEST_CASE("a captured step accumulates with +=", "[device]") {
  const Tensor w = leaf({2}, {}), total = zeros({}, w.options());
  auto step = capture(device(), [&](const Tensor& x) {
    const Tensor loss = sum(x * w);
    loss += w;
    total += loss;
    return loss.detach();
  });
  for (const std::int64_t size : {1, 1, 1, 2, 2, 2, 1, 1}) step(ones({size}));
  CHECK(close(total, {5 * 4 + 3 * 6}));
}

TEST_CASE("activations are right at their kinks and at infinity", "[device]") {
  const Tensor x = leaf({-kInf, -100, 0, 100, kInf}, {5});
  CHECK(close(softplus(x), {0, 0, std::log(2), 100, kInf}));
  CHECK(close(softplus(x, {.threshold = 1000}), {0, 0, std::log(2), 100, kInf}));
  CHECK(close(logsigmoid(x), {-kInf, -100, -std::log(2), 0, 0}));
  CHECK(close(elu(x, 2), {-2, -2, 0, 100, kInf}));
  CHECK(close(gradient_of(softplus(x), x), {0, 0, 0.5, 1, 1}));
  CHECK(close(gradient_of(logsigmoid(x), x), {1, 1, 0.5, 0, 0}));
  CHECK(close(gradient_of(elu(x, 2), x), {0, 0, 2, 1, 1}));
  CHECK(close(gradient_of(leaky_relu(x, 0.5), x), {0.5, 0.5, 0.5, 1, 1}));
  CHECK(close(gradient_of(huber_loss(x, zeros_like(x), {.reduction = Reduction::sum}), x), {-1, -1, 0, 1, 1}));
  CHECK(close(softplus(make({-30}, {})) / std::exp(-30), {1}));

  const Tensor nan = make({kNan}, {1});
  for (const Tensor& y : {softplus(nan), logsigmoid(nan), elu(nan), leaky_relu(nan), norm(nan), norm(nan, 3)})
    CHECK(isnan(y).item<bool>());
  CHECK(close(sign(nan), {0}));
  for (const DType dtype : {f32, f16, bf16})
    CHECK(all(isfinite(nan_to_num(make({kNan, kInf, -kInf}, {3}, dtype)))).item<bool>());
  CHECK(identical(lerp(make({1e8}, {}), make({1}, {}), 1), make({1}, {})));
}

TEST_CASE("a norm, a deviation or a distance of 0 has a gradient of 0", "[device]") {
  const Tensor x = leaf({0, 0, 0, 0}, {2, 2});
  for (const double p : {0.5, 1.0, 2.0, 3.0, kInf, -1.0}) {
    INFO("p = " << p);
    CHECK(close(norm(x, p), {0}));
    CHECK(close(gradient_of(norm(x, p), x), {0}));
  }
  CHECK(close(gradient_of(retape::std(x), x), {0}));
  CHECK(close(gradient_of(cdist(x, x), x), {0}));
  CHECK(close(gradient_of(cosine_similarity(x, x), x), {0}));
  CHECK(close(normalize(x.to(f16)), {0}));
}

TEST_CASE("cdist of many rows is exact for equal points, far from the origin too", "[device]") {
  manual_seed(1);
  const Tensor points = (randn({2, 30, 8}, {.device = device()}) + 1000).requires_grad_();
  const Tensor exact = points.detach().to(Device::cpu()).to(f64).requires_grad_();
  const Tensor distances = cdist(points, points), expected = norm(exact.unsqueeze(2) - exact.unsqueeze(1), 2, -1);
  CHECK(close(distances, expected));
  CHECK(close(distances.diagonal(0, 1, 2), {0}, 0));
  CHECK(relative_error(gradient_of(distances, points), gradient_of(expected, exact)) < 1e-5);
  CHECK(cdist(points.slice(0, 0, 0), points[0]).shape() == Shape{0, 30, 30});
}

TEST_CASE("order statistics with NaN, ties and nothing", "[device]") {
  const Tensor x = make({3, kNan, 1, 5, 2, 2}, {2, 3});
  CHECK(close(argsort(x), {2, 0, 1, 1, 2, 0}));
  CHECK(identical(median(x, 1).values, make({kNan, 2}, {2})));
  CHECK(isnan(median(x)).item<bool>());
  CHECK(isnan(median(x.slice(0, 0, 0))).item<bool>());
  CHECK(close(searchsorted(make({1, 2, kNan}, {3}), make({kNan, kInf, 2}, {3})), {3, 2, 1}));
  const Tensor tied = leaf({2, 9, 2, 0}, {4});
  CHECK(close(gradient_of(median(tied), tied), {0.5, 0, 0.5, 0}));

  const Tensor none = ints({});
  for (const Tensor& y : {unique(none), unique_with_counts(none).counts, bincount(none), nonzero(none), argsort(none),
                          cumprod(none, 0), roll(none, 1, 0), diag(none), masked_select(none, none > 0)})
    CHECK(y.numel() == 0);
  CHECK(close(searchsorted(none, ints({4})), {0}));
  CHECK(close(bincount(ints({3, 1, 3})), {0, 1, 0, 2}));
  CHECK(nonzero(make({2}, {})).shape() == Shape{1, 0});
}

TEST_CASE("scattered values that meet, and bad indices", "[device]") {
  const Tensor x = leaf({3, 0, kInf}, {3}), source = leaf({3, 3, 1, -0.0}, {4}), index = ints({0, 0, 0, 2});
  CHECK(close(1 / scatter(x, 0, index, source), {1, kInf, -kInf}));
  CHECK(close(gradient_of(scatter(x, 0, index, source), source), {0, 0, 1, 1}));
  const auto largest = [&] { return scatter_reduce(x, 0, index, source, ScatterReduction::amax); };
  CHECK(close(largest(), {3, 0, kInf}));
  CHECK(close(gradient_of(largest(), source), {1.0 / 3, 1.0 / 3, 0, 0}));
  CHECK(isnan(scatter_reduce(x, 0, index, make({1, kNan, 0, 0}, {4}), ScatterReduction::amin)[0]).item<bool>());
  CHECK(close(scatter(x, 0, ints({}), source), x));

  const auto is_refused = [](const auto& action) {
    return error_of<IndexError>([&] { action(), device().synchronize(); }) != "nothing was thrown";
  };
  const Tensor grid = zeros({2, 3}, x.options()), one = make({1}, {});
  CHECK(is_refused([&] { index_put(grid, {ints({0}), ints({3})}, one); }));
  CHECK(is_refused([&] { index_put(grid, {ints({-3})}, one); }));
  CHECK(is_refused([&] { scatter(x, 0, ints({-1}), source); }));
  CHECK(is_refused([&] { bincount(ints({2, -1})); }));
  CHECK(is_refused([&] { nll_loss(grid, ints({0, 3})); }));
}

TEST_CASE("a few 16-bit terms are added to a large tensor in f32", "[device][large]") {
  const TensorOptions narrow{bf16, device()};
  const Tensor y = scatter_add(full({3'000'000}, 256, narrow), 0, ints({7, 9, 7, 7, 7}), full({5}, 0.5, narrow));
  CHECK(close(y.slice(0, 6, 10), {256, 258, 256, 256}, 0));
  CHECK(sum(y != 256).item<std::int64_t>() == 1);
}

TEST_CASE("losses ignore what has no weight, even if it is infinite", "[device]") {
  const Tensor x = leaf({-kInf, 0, -kInf, -1}, {2, 2}), target = leaf({0, 1, 0, 1}, {2, 2});
  CHECK(close(kl_div(x, target, {.batchmean = true}), {0.5}));
  CHECK(close(kl_div(x, log(target.detach()), {.batchmean = true, .log_target = true}), {0.5}));
  CHECK(close(gradient_of(kl_div(x, target, {.batchmean = true}), target), {0, 0.5, 0, 1}));
  CHECK(close(nll_loss(x, ints({-100, 1}), {.weight = make({1, 2}, {2})}), {1}));
  CHECK(close(nll_loss(x, ints({-100, -100})), {0}));
}

TEST_CASE("long products and scatters take few ops", "[device]") {
  const Tensor x = ones({4096}, {.device = device()}).requires_grad_();
  const Tensor index = zeros({4096}, {.dtype = i64, .device = device()});
  for (const Tensor& y : {prod(x), cumprod(x, 0), scatter_reduce(x, 0, index, x, ScatterReduction::prod)}) {
    CHECK(close(y, {1}));
    CHECK(Tape(y).size() < 250);
  }
}

TEST_CASE("channels that are innermost stay so", "[device]") {
  const Tensor x = randn({2, 3, 3, 4}, {.device = device()}).permute({0, 3, 1, 2});
  for (const Tensor& y : {group_norm(x, 2), interpolate(x, {.scale_factor = 2}), adaptive_avg_pool2d(x, 2)})
    CHECK(y.permute({0, 2, 3, 1}).is_contiguous());
}

TEST_CASE("under Autocast, composed ops keep their precision and take mixed dtypes", "[device]") {
  manual_seed(1);
  const Tensor x = randn({30, 8}, device()), half = x.to(bf16), exact = half.to(f32);
  const Tensor index = randint(0, 30, {30, 8}, device());
  const auto results = [&](const Tensor& y) {
    return std::vector{softplus(y),
                       prod(y, 1),
                       cumprod(y, 1),
                       norm(y),
                       normalize(y),
                       cdist(x, y),
                       lerp(x, y, 0.25),
                       cosine_similarity(x, y),
                       l1_loss(y, x),
                       huber_loss(y, x),
                       kl_div(y, abs(x)),
                       group_norm(y, 2),
                       scatter(x, 0, index, y),
                       scatter_reduce(y, 0, index, x, ScatterReduction::amax),
                       searchsorted(sort(x).values, y)};
  };
  const std::vector<Tensor> expected = results(exact);
  const Autocast autocast(bf16);
  const std::vector<Tensor> actual = results(half);
  for (std::size_t i = 0; i < actual.size(); ++i) CHECK(identical(actual[i], expected[i]));
  CHECK(einsum("ik,jk", {x, half}).dtype() == bf16);
  half += x;
  CHECK(identical(half, (exact + x).to(bf16)));
  CHECK_THROWS_AS(index += x, DTypeError);
}

TEST_CASE("composed ops name what is wrong") {
  const Tensor x = ones({2, 3}), image = ones({1, 4, 2, 2});
  CHECK_THAT(error_of<ValueError>([&] { einsum("ij,jk", {x}); }), contains("einsum: 'ij,jk' has subscripts for 2"));
  CHECK_THAT(error_of<ShapeError>([&] { einsum("ij,jk", {x, x}); }), contains("'j' has size 2 in [2, 3], but 3"));
  CHECK_THAT(error_of<ShapeError>([&] { einsum("ijk", {x}); }), contains("do not fit the 2 axes"));
  CHECK_THAT(error_of<ShapeError>([&] { einsum("ii", {x}); }), contains("repeated"));
  for (const char* equation : {"i1", "..i", "......", "ij->k", "ij->ii", "ij->i->j", "i\xC3\xA9"})
    CHECK_THROWS_AS(einsum(equation, {x}), ValueError);
  CHECK_THAT(error_of<DTypeError>([&] { l1_loss(x, x.to(bf16)); }), contains("l1_loss: input is f32"));
  CHECK_THAT(error_of<ShapeError>([&] { huber_loss(x, x[0]); }), contains("[3]"));
  CHECK_THAT(error_of<ShapeError>([&] { group_norm(image, 3); }), contains("4 channels of [1, 4, 2, 2]"));
  CHECK_THAT(error_of<ValueError>([&] { interpolate(image, {}); }), contains("either a size or a scale_factor"));
  CHECK_THAT(error_of<ShapeError>([&] { interpolate(image, {.size = -1}); }), contains("cannot be resized"));
  CHECK_THAT(error_of<ShapeError>([&] { pixel_shuffle(image, 3); }), contains("square of 3"));
  CHECK_THAT(error_of<ShapeError>([&] { x.unfold(1, 4, 1); }), contains("a window of 4"));
  CHECK_THAT(error_of<ValueError>([&] { roll(x, {1, 2}, 0); }), contains("shifts [1, 2]"));
  CHECK_THAT(error_of<AutogradError>([&] { unique(x.clone().requires_grad_()); }), contains("detach"));
}

TEST_CASE("ops whose shape depends on the data refuse a capture, and bincount keeps to its minlength", "[gpu]") {
  auto finds = capture(device(), [](const Tensor& x) { return nonzero(x); });
  finds(ints({1, 0}));
  CHECK_THAT(error_of<CaptureError>([&] { finds(ints({1, 0})); }), contains("depends on the data"));
  auto counts = capture(device(), [](const Tensor& x) { return bincount(x, {.minlength = 3}); });
  for (int i = 0; i < 3; ++i) CHECK(close(counts(ints({1, 1, 0})), {1, 2, 0}));
}

// Layers

std::string names_in(const nn::Module& module) {
  std::string names;
  for (const nn::Parameter& parameter : module.parameters()) names += parameter.name + " ";
  return names;
}

TEST_CASE("layers have PyTorch's parameter names") {
  CHECK(names_in(nn::GRU(nullptr, "gru", 2, 3, {.bidirectional = true})) ==
        "weight_ih_l0 weight_hh_l0 bias_ih_l0 bias_hh_l0 "
        "weight_ih_l0_reverse weight_hh_l0_reverse bias_ih_l0_reverse bias_hh_l0_reverse ");
  CHECK(names_in(nn::LSTM(nullptr, "lstm", 2, 3, {.layers = 2, .bias = false})) ==
        "weight_ih_l0 weight_hh_l0 weight_ih_l1 weight_hh_l1 ");
  CHECK(names_in(nn::MultiheadAttention(nullptr, "attention", 4, 2)) ==
        "in_proj_weight in_proj_bias out_proj.weight out_proj.bias ");
  CHECK(names_in(nn::MultiheadAttention(nullptr, "attention", 4, 2, {.bias = false, .kdim = 3})) ==
        "q_proj_weight k_proj_weight v_proj_weight out_proj.weight ");
  CHECK(names_in(nn::GroupNorm(nullptr, "norm", 2, 4)) == "weight bias ");
  CHECK(names_in(nn::InstanceNorm(nullptr, "norm", 4)).empty());
}

TEST_CASE("a Sequential calls its layers in order", "[device]") {
  using nn::layer;
  nn::Sequential model({layer<nn::Conv2d>(1, 4, 1), layer<nn::LeakyReLU>(0.2), layer<nn::PixelShuffle>(2),
                        layer<nn::Upsample>(InterpolateOptions{.scale_factor = 2}), layer<nn::AdaptiveAvgPool2d>(3),
                        layer<nn::Flatten>(), layer<nn::Dropout>(0.5)},
                       {.device = device()});
  const nn::Linear& head = model.add<nn::Linear>(9, 2, nn::LinearOptions{.bias = false});
  model.add<nn::Lambda>([](const Tensor& x) { return x * 2; });
  model.eval();
  CHECK(names_in(model) == "0.weight 0.bias 7.weight ");

  const Tensor x = randn({2, 1, 2, 2}, {.device = device()});
  const Tensor image = pixel_shuffle(leaky_relu(dynamic_cast<nn::Conv2d&>(model[0])(x), 0.2), 2);
  CHECK(close(model(x), head(adaptive_avg_pool2d(interpolate(image, {.size = 8}), 3).flatten(1)) * 2));
  CHECK_THAT(error_of<ShapeError>([&] { model(x[0]); }), contains("conv2d (0)"));
  CHECK_THROWS_AS(model[9], IndexError);
}

TEST_CASE("each layer without parameters is its op") {
  const Tensor x = randn({2, 4, 6}), image = x.unflatten(2, {2, 3}).transpose(1, 3);
  const auto is = []<class Layer>(const Layer& layer, const Tensor& input, const Tensor& expected) {
    return identical(layer(input), expected);
  };
  CHECK(is(nn::Identity(nullptr, "f"), x, x));
  CHECK(is(nn::ReLU(nullptr, "f"), x, relu(x)));
  CHECK(is(nn::SiLU(nullptr, "f"), x, silu(x)));
  CHECK(is(nn::Sigmoid(nullptr, "f"), x, sigmoid(x)));
  CHECK(is(nn::Tanh(nullptr, "f"), x, tanh(x)));
  CHECK(is(nn::LogSigmoid(nullptr, "f"), x, logsigmoid(x)));
  CHECK(is(nn::GELU(nullptr, "f", {.tanh = true}), x, gelu(x, {.tanh = true})));
  CHECK(is(nn::ELU(nullptr, "f", 2), x, elu(x, 2)));
  CHECK(is(nn::Softplus(nullptr, "f", {.beta = 2}), x, softplus(x, {.beta = 2})));
  CHECK(is(nn::Softmax(nullptr, "f", 1), x, softmax(x, 1)));
  CHECK(is(nn::LogSoftmax(nullptr, "f"), x, log_softmax(x)));
  CHECK(is(nn::Unflatten(nullptr, "f", 1, {2, 2}), x, x.reshape({2, 2, 2, 6})));
  CHECK(is(nn::MaxPool1d(nullptr, "f", 2), x, max_pool1d(x, 2)));
  CHECK(is(nn::AvgPool1d(nullptr, "f", 2), x, avg_pool1d(x, 2)));
  CHECK(is(nn::AdaptiveAvgPool1d(nullptr, "f", 4), x, adaptive_avg_pool1d(x, 4)));
  CHECK(is(nn::AdaptiveMaxPool1d(nullptr, "f", 4), x, adaptive_max_pool1d(x, 4)));
  CHECK(is(nn::AdaptiveMaxPool2d(nullptr, "f", {1, 2}), image, adaptive_max_pool2d(image, {1, 2})));
  CHECK(is(nn::PixelUnshuffle(nullptr, "f", 2), image, pixel_unshuffle(image, 2)));
}

TEST_CASE("an f32 GRU runs under Autocast, and its hooks see its output", "[device]") {
  manual_seed(1);
  nn::GRU gru(nullptr, "gru", 8, 8);
  gru.to(device());
  const Tensor x = randn({4, 6, 8}, device()), state = randn({1, 4, 8}, device()), weight = gru.parameters()[1];
  const Tensor expected = gradient_of(gru(x, state).output * 2, weight);
  const nn::HookHandle hook = gru.add_hook([](const Tensor&, const Tensor& output) { return output * 2; });
  const Autocast autocast(bf16);
  const Tensor output = gru(x, state).output;
  CHECK(output.dtype() == bf16);
  CHECK(relative_error(gradient_of(output, weight), expected) < tolerance_of(bf16));
}

TEST_CASE("a recurrent layer continues from its state, and drops only between layers in training", "[device]") {
  nn::LSTM lstm(nullptr, "lstm", 3, 4, {.layers = 2, .dropout = 0.5});
  lstm.to(device());
  const Tensor x = randn({2, 5, 3}, {.device = device()});
  const nn::LSTMResult dropped = lstm(x);
  lstm.eval();
  const nn::LSTMResult whole = lstm(x), start = lstm(x.slice(1, 0, 2));
  CHECK(close(lstm(x.slice(1, 2, 5), start.hidden, start.cell).output, whole.output.slice(1, 2, 5)));
  CHECK(close(dropped.hidden[0], whole.hidden[0]));
  CHECK_FALSE(close(dropped.hidden[1], whole.hidden[1]));
  CHECK(all(dropped.output != 0).item<bool>());
  CHECK_THAT(error_of<ShapeError>([&] { lstm(x, whole.hidden[0]); }),
             contains("lstm (lstm): the hidden state is [2, 4]"));
  CHECK_THAT(error_of<ShapeError>([&] { lstm(x[0]); }), contains("[batch, length, 3]"));
}

}  // namespace
}  // namespace retape::test
