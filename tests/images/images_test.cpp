#include <cmath>
#include <retape/retape.hpp>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

Tensor blank(const Shape& shape) { return zeros(shape, {.device = device()}); }

/// A 3 by 3 convolution with padding 1, as nine shifted matrix products.
Tensor shifted_products(const Tensor& x, const Tensor& weight) {
  const Tensor padded = pad(x, {1, 1, 1, 1});
  Tensor sum = zeros({}, x.options());
  for (int i = 0; i < 3; ++i) {
    for (int j = 0; j < 3; ++j) {
      const Tensor shifted = padded.slice(2, i, i + x.size(2)).slice(3, j, j + x.size(3));
      sum = sum + matmul(weight.select(3, j).select(2, i), shifted.flatten(2));
    }
  }
  return sum.unflatten(2, {x.size(2), x.size(3)});
}

}  // namespace

TEST_CASE("a convolution that takes its batch in several chunks sums them all") {
  const Tensor x = randn({11, 8, 30, 29}).requires_grad_(), weight = randn({5, 8, 3, 3}).requires_grad_();
  const Tensor y = conv2d(x, weight, {}, {.padding = 1}), expected = shifted_products(x, weight), dy = randn_like(y);
  CHECK(relative_error(y, expected) < 1e-5);
  const std::vector<Tensor> ours = gradients({y}, {x, weight}, {dy}), theirs = gradients({expected}, {x, weight}, {dy});
  CHECK(relative_error(ours[0], theirs[0]) < 1e-5);
  CHECK(relative_error(ours[1], theirs[1]) < 1e-5);
}

TEST_CASE("a convolution without input channels gives its bias", "[device]") {
  CHECK(close(conv1d(blank({1, 0, 3}), blank({2, 0, 2}), make({1, 2}, {2})), {1, 1, 2, 2}));
}

TEST_CASE("max pooling lets NaN win, never picks padding, and sends a tie's gradient to the first", "[device]") {
  const Tensor x = leaf({-INFINITY, 1, NAN, 2, 2}, {1, 1, 5}), y = max_pool1d(x, 2, {.padding = 1});
  CHECK(identical(y, make({-INFINITY, NAN, 2}, {1, 1, 3})));
  y.backward(ones_like(y));
  CHECK(close(x.grad(), {1, 0, 1, 1, 0}));
}

TEST_CASE("average pooling is a depthwise convolution with equal weights", "[device]") {
  const Tensor x = randn({2, 3, 7, 8}, {.device = device()}).requires_grad_();
  for (const std::int64_t stride : {1, 2, 5}) {
    const Tensor y = avg_pool2d(x, {3, 4}, {.stride = stride, .padding = {1, 2}}), dy = randn_like(y);
    const Tensor expected = conv2d(x, blank({3, 1, 3, 4}) + 1.0 / 12, {}, {stride, {1, 2}, 1, 3});
    CHECK(close(y, expected));
    CHECK(close(gradients({y}, {x}, {dy})[0], gradients({expected}, {x}, {dy})[0]));
  }
}

TEST_CASE("batch norm keeps a small spread about a large mean, and squares f16 without overflow", "[device]") {
  const auto normalised = [](const Tensor& x) { return batch_norm(x, {}, {}, {}, {}, {.training = true}); };
  for (const double mean : {1e4, 1e6, 1e7}) {
    CHECK(close(normalised(make({0, 1, 2, 3}, {4, 1}) + mean), {-1.341635, -0.447212, 0.447212, 1.341635}));
  }
  CHECK(close(normalised(blank({256, 2}) + 1234), {0}));
  CHECK(close(normalised(make({300, -300, 300, -300}, {2, 1, 2}, f16)), {1, -1, 1, -1}));
}

TEST_CASE("batch norm is right whether blocks share a channel or take many", "[device]") {
  const Shape shape = GENERATE(Shape{7, 3, 211}, Shape{21, 2, 211}, Shape{81, 2, 211}, Shape{2, 3, 4},
                               Shape{5, 1200, 1}, Shape{9, 1200, 1}, Shape{3, 34000, 5}, Shape{700, 40, 1});
  const Tensor x = randn(shape, {.device = device()}).requires_grad_(), dy = randn_like(x);
  const Tensor centred = x - mean(x, {0, 2}, {.keepdim = true});
  const Tensor expected = centred * rsqrt(mean(square(centred), {0, 2}, {.keepdim = true}) + 1e-5);
  const Tensor y = batch_norm(x, {}, {}, {}, {}, {.training = true});
  CHECK(close(y, expected));
  CHECK(close(gradients({y}, {x}, {dy})[0], gradients({expected}, {x}, {dy})[0]));
}

TEST_CASE("16-bit batch norm is right on planes that hold half packs", "[device]") {
  const Tensor x = randn({3, 2, 14, 14}, {bf16, device()}).requires_grad_(), dy = randn_like(x);
  const Tensor y = batch_norm(x, {}, {}, {}, {}, {.training = true});
  const Tensor expected = batch_norm(x.to(f32), {}, {}, {}, {}, {.training = true}).to(bf16);
  CHECK(close(y, expected));
  CHECK(close(gradients({y}, {x}, {dy})[0], gradients({expected}, {x}, {dy})[0]));
}

TEST_CASE("the batch norm layer follows the batch in training and only then", "[device]") {
  nn::Module model({.dtype = bf16, .device = device()});
  const nn::BatchNorm norm(&model, "norm", 1, {.eps = 0, .momentum = 0.5});
  const Tensor x = make({1, 5}, {2, 1}, bf16);
  CHECK(close(norm(x), {-1, 1}));
  model.eval();
  CHECK(close(norm(x), {-0.5 / std::sqrt(4.5), 3.5 / std::sqrt(4.5)}, 1e-2));
  CHECK(identical(cat({norm.running_mean, norm.running_var}), make({1.5, 4.5}, {2})));
}

TEST_CASE("image layers make PyTorch's shapes, and every parameter gets a gradient", "[device]") {
  nn::Module model({.device = device()});
  const nn::Conv2d image(&model, "image", 4, 6, {3, 2}, {.stride = 2, .groups = 2});
  const nn::MaxPool2d largest(&model, "largest", 2);
  const nn::AvgPool2d average(&model, "average", {2, 1});
  const nn::Conv1d signal(&model, "signal", 6, 5, 3, {.padding = 1, .bias = false});
  CHECK(image.weight.shape() == Shape{6, 2, 3, 2});
  CHECK(max(abs(image.weight)).item<double>() <= 1 / std::sqrt(12) + 1e-6);
  const Tensor y = signal(average(largest(image(blank({2, 4, 9, 12}) + 1))).flatten(2));
  CHECK(y.shape() == Shape{2, 5, 3});
  sum(y).backward();
  CHECK(model.parameters().size() == 3);
  for (const nn::Parameter& parameter : model.parameters()) CHECK(any(parameter.grad() != 0).item<bool>());
  CHECK_THAT(error_of([&] { image(blank({2, 3, 9, 9})); }),
             contains("conv2d (image): input [2, 3, 9, 9] has 3 channels"));
  CHECK_THAT(error_of([&] { const nn::Conv1d bad(nullptr, "bad", 4, 6, 1, {.groups = 0}); }), contains("0 groups"));
}

TEST_CASE("image ops name what is wrong with their arguments", "[device]") {
  const Tensor x = blank({1, 2, 4, 4}), weight = blank({3, 2, 3, 3}), two = blank({2});
  CHECK_THAT(error_of<ShapeError>([&] { conv1d(x, weight); }), contains("[batch, channels, length]"));
  CHECK_THAT(error_of<ShapeError>([&] { conv2d(x, weight, two); }), contains("bias is [2]"));
  CHECK_THAT(error_of<ShapeError>([&] { conv2d(x, weight, {}, {.dilation = 2}); }), contains("the window spans 5"));
  CHECK_THAT(error_of<ValueError>([&] { conv2d(x, weight, {}, {.stride = 0}); }), contains("stride is 0"));
  CHECK_THAT(error_of<ValueError>([&] { conv2d(x, weight, {}, {.padding = 1 << 20}); }), contains("padded plane"));
  CHECK_THAT(error_of<DTypeError>([&] { conv2d(x, weight.to(bf16)); }), contains("bf16"));
  CHECK_THAT(error_of<ValueError>([&] { max_pool2d(x, 2, {.padding = 2}); }), contains("more than half"));
  CHECK_THAT(error_of<ValueError>([&] { avg_pool2d(x, -1); }), contains("the window is -1"));
  CHECK_THAT(error_of<ValueError>([&] { batch_norm(x, {}, {}); }), contains("running_mean"));
  CHECK_THAT(error_of<ValueError>([&] { batch_norm(x, two, two, {}, {}, {.eps = -1}); }), contains("eps is -1"));
  CHECK_THAT(error_of<ShapeError>([&] { batch_norm(x, two, two, blank({3})); }), contains("weight is [3]"));
  CHECK_THAT(error_of<ShapeError>([&] { batch_norm(blank({1, 2}), {}, {}, {}, {}, {.training = true}); }),
             contains("one value"));
}

}  // namespace retape::test
