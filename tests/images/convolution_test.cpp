// Every kernel of convolution on small integers, which all dtypes hold exactly, at sizes around the edges of its tiles.

#include <fmt/format.h>

#include <cmath>
#include <retape/retape.hpp>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

struct Layer {
  Shape x;
  std::int64_t filters;
  Size2d window;
  Conv2dOptions options{};
};

std::vector<Layer> small_layers() {
  return {
      {{2, 8, 5, 7}, 16, 3, {.padding = 1}},
      {{3, 2, 11, 13}, 35, 2},
      {{1, 3, 2, 23}, 3, {1, 11}, {.padding = {0, 5}, .groups = 3}},
      {{1, 3, 9, 8}, 5, 3, {.padding = 1}},
      {{2, 3, 13, 11}, 8, 7, {.stride = 2, .padding = 3}},
      {{2, 3, 20, 30}, 9, 10, {.stride = 10}},
      {{2, 13, 6, 5}, 11, {2, 3}, {.stride = {1, 2}, .padding = {0, 2}, .dilation = {2, 1}}},
      {{3, 16, 4, 5}, 24, 1},
      {{3, 16, 5, 5}, 8, 1, {.stride = 2}},
      {{4, 4, 32, 32}, 8, 1, {.stride = 2}},
      {{2, 12, 6, 6}, 18, 3, {.padding = 1, .groups = 3}},
      {{2, 8, 6, 9}, 8, 3, {.padding = 1, .groups = 8}},
      {{2, 16, 7, 10}, 16, 3, {.stride = 2, .padding = 1, .groups = 16}},
      {{1, 8, 8, 9}, 8, 7, {.padding = 3, .groups = 8}},
      {{2, 5, 7, 11}, 5, {2, 5}, {.stride = {3, 1}, .padding = {1, 3}, .dilation = 2, .groups = 5}},
      {{2, 3, 9, 10}, 3, {5, 4}, {.stride = {2, 3}, .padding = 2, .dilation = {1, 2}, .groups = 3}},
      {{2, 4, 5, 5}, 8, 3, {.groups = 4}},
      {{2, 12, 6, 9}, 8, {2, 5}, {.stride = {1, 2}, .padding = 2, .groups = 4}},
      {{1, 8, 4, 11}, 12, {3, 6}, {.padding = 1, .groups = 4}},
      {{1, 17, 3, 2}, 9, 7, {.stride = 3, .padding = {2, 3}}},  // one output pixel
      {{1, 8, 3, 2}, 8, 2, {.padding = 4}},
  };
}

/// Tiles have 64 or 128 channels by 64, 128, 192 or 256 pixels, and take 32 or 64 terms at a step.
std::vector<Layer> large_layers() {
  std::vector<Layer> layers{
      {{5, 64, 17, 15}, 64, 3, {.padding = 1}},
      {{17, 64, 30, 28}, 64, 3, {.padding = 1}},
      {{40, 64, 30, 31}, 64, 3, {.padding = 1}},
      {{33, 136, 28, 28}, 200, 3, {.padding = 1}},
      {{9, 72, 15, 18}, 136, 3, {.stride = 2, .padding = 1}},
      {{3, 128, 9, 12}, 56, 4, {.stride = 2, .padding = 1}},
      {{3, 40, 20, 19}, 129, {3, 5}, {.padding = {2, 1}, .dilation = {2, 3}}},
      {{2, 24, 19, 23}, 40, 3, {.stride = {3, 4}, .padding = {4, 2}, .dilation = 2}},
      {{2, 65, 1, 700}, 63, {1, 9}, {.padding = {0, 4}}},
      {{2, 32, 1, 900}, 32, {1, 3}, {.padding = {0, 200}, .dilation = {1, 200}}},
      {{2, 16, 2, 300}, 16, {1, 20}, {.stride = {1, 10}}},
      {{4, 160, 9, 9}, 144, 3, {.padding = 1, .groups = 2}},
      {{4, 64, 9, 9}, 64, 3, {.stride = 2, .groups = 16}},
      {{7, 264, 7, 7}, 520, 1},
      {{3, 72, 12, 14}, 40, 1},
      {{1, 520, 7, 6}, 136, 3, {.padding = 1}},
      {{2, 512, 6, 7}, 512, 3, {.stride = 2, .padding = 1}},
      {{70, 4, 37, 33}, 72, {3, 5}, {.padding = {1, 4}}},
      {{3, 2, 28, 28}, 24, 3},
      {{6, 3, 64, 64}, 64, 7, {.stride = 2, .padding = 3}},
      {{9, 96, 29, 27}, 96, 5, {.padding = 2, .groups = 96}},
      {{9, 1032, 7, 7}, 1032, 3, {.stride = 2, .padding = 1, .groups = 1032}},
  };
  for (const std::int64_t pixels : {127, 129, 191, 193, 255, 256, 257})
    layers.push_back({{1, 64, 1, pixels}, 128, {1, 3}, {.padding = {0, 1}}});
  return layers;
}

Tensor integers(const Shape& shape) { return randint(-2, 3, shape, {.dtype = i64, .device = device()}).to(f64); }

Tensor channels_last(const Tensor& x) { return x.permute({0, 2, 3, 1}).contiguous().permute({0, 3, 1, 2}); }

bool lies_channels_last(const Tensor& x) { return x.permute({0, 2, 3, 1}).is_contiguous(); }

/// The output and the gradients of the input, the weight and the bias; then the transposed convolution of dy.
std::vector<Tensor> all_passes(const Layer& layer, std::vector<Tensor> operands, DType dtype, bool last) {
  for (Tensor& x : operands) x = (last && x.rank() == 4 ? channels_last(x) : x).to(dtype).detach().requires_grad_();
  const Conv2dOptions& o = layer.options;
  const Tensor y = conv2d(operands[0], operands[1], operands[2], o);
  CHECK((last ? lies_channels_last(y) : y.is_contiguous()));
  std::vector<Tensor> results = gradients({y}, {operands[0], operands[1], operands[2]}, {operands[3].detach()});
  results.push_back(y);
  results.push_back(conv2d(operands[0], operands[1], {}, o));
  results.push_back(
      conv_transpose2d(operands[3], operands[1], operands[4], {o.stride, o.padding, 0, o.dilation, o.groups}));
  return results;
}

void check_exact(const std::vector<Layer>& layers) {
  for (const Layer& layer : layers) {
    const Tensor x = integers(layer.x);
    const Tensor weight =
        integers({layer.filters, layer.x[1] / layer.options.groups, layer.window.height, layer.window.width});
    const std::vector operands{x, weight, integers({layer.filters}),
                               integers(conv2d(x, weight, {}, layer.options).shape()), integers({layer.x[1]})};
    const std::vector<Tensor> expected = [&] {
      const NaiveOps naive;
      return all_passes(layer, operands, f64, false);
    }();
    for (const char* tier : {"hopper", "mma"}) {
      const KernelLimit limit(tier);
      for (const DType dtype : {bf16, f16, f32}) {
        for (const bool last : {true, false}) {
          INFO(fmt::format("{} by {} in {}, {}, channels {}", to_string(x.shape()), to_string(weight.shape()),
                           to_string(dtype), tier, last ? "last" : "first"));
          const std::vector<Tensor> results = all_passes(layer, operands, dtype, last);
          for (std::size_t i = 0; i < results.size(); ++i) {
            INFO(fmt::format("result {}, latest kernel {}", i, last_kernel()));
            CHECK(!any(results[i] != expected[i].to(dtype)).item<bool>());
          }
        }
      }
      if (device().kind() != DeviceKind::cuda) break;
    }
  }
}

}  // namespace

TEST_CASE("every pass of a convolution is exact on integers", "[device]") { check_exact(small_layers()); }

TEST_CASE("every pass of a convolution is exact across tiles", "[gpu][large]") { check_exact(large_layers()); }

TEST_CASE("oneDNN is not given the weight gradients for which it overruns its scratch") {
  for (const std::int64_t channels : {2, 4, 12, 24}) {
    const Tensor x = channels_last(ones({4, channels, 32, 32})), weight = ones({16, channels, 1, 1}).requires_grad_();
    const Tensor y = conv2d(x, weight, {}, {.stride = 2});
    y.backward(channels_last(ones(y.shape())));
    CHECK(last_kernel() != "convolution-onednn");
    CHECK(identical(weight.grad(), full(weight.shape(), 4.0 * 16 * 16)));
  }
}

TEST_CASE("a transposed convolution's gradients skip the pixels of its output padding", "[device]") {
  const Tensor x = integers({2, 16, 5, 5}), weight = integers({16, 3, 1, 1}), dy = integers({2, 3, 6, 6});
  const auto gradients_in = [&](DType dtype) {
    const Tensor a = x.to(dtype).detach().requires_grad_(), b = weight.to(dtype).detach().requires_grad_();
    return gradients({conv_transpose2d(a, b, {}, {.output_padding = 1, .dilation = 2})}, {a, b}, {dy.to(dtype)});
  };
  const std::vector<Tensor> expected = gradients_in(f64);
  for (const DType dtype : {bf16, f32})
    for (const int i : {0, 1}) CHECK(identical(gradients_in(dtype)[i], expected[i].to(dtype)));
}

TEST_CASE("a weight's gradient adds up over backward passes, and repeats bit for bit", "[device]") {
  const Shape shape = GENERATE(Shape{6, 8, 12, 12}, Shape{1, 264, 5, 5});
  for (const DType dtype : {bf16, f32}) {
    const TensorOptions options{dtype, device()};
    const Tensor x = randn(shape, options), weight = randn({8, shape[1], 3, 3}, options).requires_grad_();
    const Tensor dy = randn({shape[0], 8, shape[2] - 2, shape[3] - 2}, options);
    conv2d(x, weight).backward(dy);
    const Tensor once = weight.grad().clone();
    CHECK(identical(gradients({conv2d(x, weight)}, {weight}, {dy})[0], once));
    conv2d(x, weight).backward(dy);
    CHECK(relative_error(weight.grad(), 2 * once) < tolerance_of(dtype));
  }
}

TEST_CASE("NaN in one group of a convolution stays there", "[device]") {
  for (const DType dtype : {bf16, f32}) {
    const Tensor x = channels_last(ones({1, 16, 4, 4}, {dtype, device()}));
    x.slice(1, 8, 16).fill_(NAN);
    const Tensor y = conv2d(x, ones({16, 8, 3, 3}, x.options()), {}, {.groups = 2});
    CHECK(close(y.slice(1, 0, 8), {72}));
  }
}

TEST_CASE("large f32 products have the accuracy, the range and the infinities of f32", "[gpu][large]") {
  const auto laid_out = [](const Tensor& x, bool by_columns) {
    return by_columns ? x.transpose(0, 1).contiguous().transpose(0, 1) : x;
  };
  for (const Shape& size : {Shape{2049, 1283, 257}, Shape{1536, 1408, 2048}, Shape{129, 255, 65537}}) {
    const Tensor a = randn({size[0], size[2]}, {.device = device()}), b = randn({size[2], size[1]}, a.options());
    // Alternate terms are huge on one side and tiny on the other, so every one of them counts.
    const Tensor scales =
        where(remainder(arange(size[2], {.device = device()}), 2) == 0, full({}, 0x1p110, a.options()), 0x1p-110);
    const Tensor broken = a.clone();
    broken.select(0, 0).select(0, 3).fill_(INFINITY);
    broken.select(0, 1).select(0, 5).fill_(NAN);
    for (const int order : {0, 1, 2, 3}) {
      INFO(to_string(size) << " in order " << order);
      const auto product = [&](const Tensor& x, const Tensor& y) {
        return matmul(laid_out(x, order % 2 == 1), laid_out(y, order > 1));
      };
      const auto check_error = [&](const Tensor& x, const Tensor& y) {
        const Tensor exact = matmul(x.to(f64), y.to(f64));
        const double ours = relative_error(product(x, y), exact);
        const KernelLimit library("mma");
        CHECK(ours <= 2 * relative_error(product(x, y), exact));
      };
      check_error(a, b);
      check_error(a * scales, b / scales.unsqueeze(1));
      const Tensor y = product(broken, b);
      CHECK(identical(y.select(0, 0), b.select(0, 3) * INFINITY));
      CHECK(identical(y.select(0, 1), b.select(0, 3) * NAN));
      CHECK(identical(y.select(0, 2), product(a, b).select(0, 2)));
    }
  }
}

TEST_CASE("pooling and batch norm keep channels last, with the same results", "[device]") {
  for (const std::int64_t channels : {3, 24, 136}) {
    for (const DType dtype : {bf16, f32}) {
      const Tensor x = randn({3, channels, 9, 7}, {dtype, device()}) + 3, weight = randn({channels}, x.options());
      const std::function<Tensor(const Tensor&)> ops[] = {
          [](const Tensor& image) { return max_pool2d(image, 3, {.stride = 2, .padding = 1}); },
          [](const Tensor& image) { return avg_pool2d(image, {2, 3}, {.stride = Size2d{1, 2}, .padding = 1}); },
          [&](const Tensor& image) { return batch_norm(image, {}, {}, weight, weight, {.training = true}); },
          [&](const Tensor& image) { return batch_norm(image, weight, abs(weight) + 1); },
          [](const Tensor& image) { return cat({pad(image, {1, -1}), image}, 1); },
          [&](const Tensor& image) { return relu(image * weight.reshape({-1, 1, 1}) + x); }};
      for (const auto& op : ops) {
        const Tensor first = x.detach().requires_grad_(), last = channels_last(x).detach().requires_grad_();
        const Tensor expected = op(first), y = op(last), dy = randn_like(expected);
        const Tensor fused = [&] {
          const Fuse fuse;
          return op(last);
        }();
        CHECK(relative_error(fused, expected) < tolerance_of(dtype));
        CHECK(expected.is_contiguous());
        CHECK(lies_channels_last(y));
        CHECK(relative_error(y, expected) < tolerance_of(dtype));
        CHECK(relative_error(gradients({y}, {last}, {dy})[0], gradients({expected}, {first}, {dy})[0]) <
              tolerance_of(dtype));
      }
    }
  }
}

TEST_CASE("a program that expects contiguous results does not see channels-last order") {
  const Tensor x = arange(0, 24, 1, {.dtype = f32}).reshape({1, 3, 4, 2}).permute({0, 3, 1, 2});
  const std::vector<float> values = x.to_vector<float>();
  const auto read = [](const Tensor& y) { return std::vector(y.data<float>(), y.data<float>() + y.numel()); };

  SECTION("data() reads row-major order, also through a view") {
    CHECK(read(x + 0) == values);
    CHECK(read((x + 0).select(1, 1)) == std::vector(values.begin() + 12, values.end()));
    CHECK(read((x + 0).permute({0, 2, 3, 1}).contiguous())[1] == 1);
  }
  SECTION("writes reach the views made before and after") {
    const Tensor y = x + 0, plane = y.select(1, 1).detach();
    y.flatten().slice(0, 12, 13).fill_(-1);
    y.mutable_data<float>()[13] = -2;
    CHECK(close(plane.flatten().slice(0, 0, 3), {-1, -2, 5}));
  }
  SECTION("a reshape that was a copy still acts as one") {
    const Tensor y = x + 0, flat = y.permute({0, 2, 3, 1}).flatten();
    flat.fill_(0);
    CHECK(identical(y, x));
  }
  SECTION("what the tape saved and what it returns stay right") {
    const Tensor input = x.detach().requires_grad_(), y = input * 2,
                 z = batch_norm(y, zeros({2}), ones({2}), {}, {}, {.eps = 0});
    CHECK(read(y)[1] == 4);
    CHECK(read(gradients({z}, {input}, {x})[0]) == (2 * x).to_vector<float>());
  }
}

TEST_CASE("the transposed layers have PyTorch's weights, and the ops name what is wrong", "[device]") {
  nn::Module model({.device = device()});
  const nn::ConvTranspose2d up(&model, "up", 4, 6, 3, {.stride = 2, .padding = 1, .output_padding = 1, .groups = 2});
  const nn::ConvTranspose1d line(&model, "line", 6, 2, 4, {.stride = 4, .bias = false});
  const Tensor x = ones({1, 4, 3, 5}, {.device = device()});
  CHECK(up.weight.shape() == Shape{4, 3, 3, 3});
  CHECK(line(up(x).flatten(2)).shape() == Shape{1, 2, 240});
  CHECK_THAT(error_of<ShapeError>([&] { up(up(x)); }),
             contains("conv_transpose2d (up): input [1, 6, 6, 10] has 6 channels"));
  CHECK_THAT(error_of<ValueError>([&] { conv_transpose2d(x, up.weight, {}, {.output_padding = 1}); }),
             contains("output_padding is 1"));
  CHECK_THAT(error_of<ShapeError>([&] { conv_transpose2d(x, up.weight, {}, {.padding = 3}); }),
             contains("leaves nothing"));
  CHECK_THAT(error_of<ShapeError>([&] { conv_transpose2d(x, up.weight, up.bias); }), contains("bias is [6]"));
}

}  // namespace retape::test
