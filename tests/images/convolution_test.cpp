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
      {{3, 128, 11, 9}, 128, 3, {.padding = 1, .groups = 32}},
      {{2, 96, 7, 8}, 160, 3, {.stride = 2, .padding = 1, .groups = 32}},
      {{2, 80, 5, 6}, 40, 1, {.groups = 10}},
      {{2, 68, 5, 6}, 68, 3, {.groups = 17}},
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
  const Conv2dOptions grouped{.groups = GENERATE(1, 4)};
  for (const DType dtype : {bf16, f32}) {
    const TensorOptions options{dtype, device()};
    const Tensor x = randn(shape, options),
                 weight = randn({8, shape[1] / grouped.groups, 3, 3}, options).requires_grad_();
    const Tensor dy = randn({shape[0], 8, shape[2] - 2, shape[3] - 2}, options);
    conv2d(x, weight, {}, grouped).backward(dy);
    const Tensor once = weight.grad().clone();
    CHECK(identical(gradients({conv2d(x, weight, {}, grouped)}, {weight}, {dy})[0], once));
    conv2d(x, weight, {}, grouped).backward(dy);
    CHECK(relative_error(weight.grad(), 2 * once) < tolerance_of(dtype));
  }
}

TEST_CASE("NaN in one group of a convolution stays there", "[device]") {
  const DType dtype = GENERATE(bf16, f32);
  const std::int64_t groups = GENERATE(2, 8), stride = GENERATE(1, 2);
  const Conv2dOptions options{.stride = stride, .padding = 1, .groups = groups};
  for (const bool last : {true, false}) {
    const auto passes = [&](double poison) {
      manual_seed(2);
      const auto image = [&](const Shape& shape) {
        const Tensor x = integers(shape).to(dtype);
        x.slice(1, 16 - 16 / groups, 16).fill_(poison);
        return last ? channels_last(x) : x;
      };
      const Tensor x = image({3, 16, 15, 13}).requires_grad_();
      const Tensor weight = integers({16, 16 / groups, 3, 3}).to(dtype).requires_grad_();
      const Tensor y = conv2d(x, weight, integers({16}).to(dtype), options);
      const std::vector<Tensor> found = gradients({y}, {x, weight}, {image(y.shape())});
      return std::vector{y.transpose(0, 1), found[0].transpose(0, 1), found[1]};
    };
    const std::vector<Tensor> clean = passes(0), poisoned = passes(NAN);
    for (std::size_t i = 0; i < clean.size(); ++i) {
      CHECK(identical(poisoned[i].slice(0, 0, 16 - 16 / groups), clean[i].slice(0, 0, 16 - 16 / groups)));
      CHECK(all(isnan(poisoned[i].select(0, 15))).item<bool>());
    }
  }
}

}  // namespace retape::test
