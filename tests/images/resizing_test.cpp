#include <algorithm>
#include <cmath>
#include <retape/retape.hpp>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

enum class Method : std::uint8_t { average, linear, aligned };

/// [inputs, outputs] in f64: each input's weight in each output.
Tensor weights_of(Method method, std::int64_t inputs, std::int64_t outputs) {
  std::vector<double> weights(inputs * outputs);
  const auto length = static_cast<double>(inputs), size = static_cast<double>(outputs);
  for (std::int64_t o = 0; o < outputs; ++o) {
    const auto at = static_cast<double>(o);
    const double begin = std::floor(at * length / size), end = std::ceil((at + 1) * length / size);
    const double centre =
        method == Method::aligned ? at * (length - 1) / std::max(size - 1, 1.0) : (at + 0.5) * length / size - 0.5;
    for (std::int64_t i = 0; i < inputs; ++i) {
      const auto input = static_cast<double>(i);
      weights[i * outputs + o] = method == Method::average
                                     ? (input >= begin && input < end ? 1 / (end - begin) : 0)
                                     : std::max(1 - std::abs(std::clamp(centre, 0.0, length - 1) - input), 0.0);
    }
  }
  return tensor(weights, {inputs, outputs});
}

Tensor in_either_order(const Tensor& x, bool channels_last) {
  return channels_last ? x.permute({0, 2, 3, 1}).contiguous().permute({0, 3, 1, 2}) : x;
}

struct Sizes {
  Shape input;
  Size2d result;
};
const Sizes kSizes[] = {{{1, 8, 5, 7}, {10, 21}}, {{3, 3, 9, 4}, {4, 9}},    {{1, 8, 40, 70}, {3, 2}},
                        {{2, 5, 1, 300}, {1, 7}}, {{1, 16, 2, 1}, {33, 40}}, {{2, 8, 6, 6}, {1, 1}},
                        {{1, 2, 6, 5}, {6, 5}}};

TEST_CASE("adaptive averages and linear interpolation are products with their weights, in both passes", "[device]") {
  const Method method = GENERATE(Method::average, Method::linear, Method::aligned);
  const DType dtype = GENERATE(f32, bf16);
  for (const auto& [shape, size] : kSizes) {
    for (const bool channels_last : {false, true}) {
      INFO(shape << (channels_last ? ", channels last" : ""));
      const Tensor x = in_either_order(randn(shape, {dtype, device()}), channels_last).requires_grad_();
      const Tensor y = method == Method::average
                           ? adaptive_avg_pool2d(x, size)
                           : interpolate(x, {size, 0, Interpolation::bilinear, method == Method::aligned});
      const Tensor exact = x.detach().to(Device::cpu()).to(f64).requires_grad_(), dy = randn_like(y);
      const Tensor expected = matmul(weights_of(method, shape[2], size.height).transpose(0, 1),
                                     matmul(exact, weights_of(method, shape[3], size.width)));
      CHECK(relative_error(y, expected) < tolerance_of(dtype));
      CHECK(relative_error(gradients({y}, {x}, {dy})[0],
                           gradients({expected}, {exact}, {dy.to(Device::cpu()).to(f64)})[0]) < tolerance_of(dtype));
    }
  }
}

TEST_CASE("an adaptive maximum is that of its window, and a tie's gradient goes to the first", "[device]") {
  for (const auto& [shape, size] : kSizes) {
    if (size.height * size.width > 100) continue;
    for (const bool channels_last : {false, true}) {
      INFO(shape << (channels_last ? ", channels last" : ""));
      const Tensor x = in_either_order(randint(0, 9, shape, {.device = device()}).to(f32), channels_last);
      const Tensor on_cpu = x.to(Device::cpu()).clone().requires_grad_();
      std::vector<Tensor> maxima;
      for (std::int64_t i = 0; i < size.height * size.width; ++i) {
        const auto window = [&](const Tensor& image, int axis, std::int64_t at, std::int64_t count) {
          return image.slice(axis, at * shape[axis] / count, ((at + 1) * shape[axis] + count - 1) / count);
        };
        const Tensor part = window(window(on_cpu, 2, i / size.width, size.height), 3, i % size.width, size.width);
        maxima.push_back(max_pool2d(part, {part.size(2), part.size(3)}).flatten(2));
      }
      const Tensor expected = cat(maxima, 2).unflatten(2, {size.height, size.width});
      CHECK(identical(adaptive_max_pool2d(x, size), expected));
      const Tensor y = adaptive_max_pool2d(x.requires_grad_(), size), dy = randint(1, 9, y.shape()).to(f32);
      CHECK(identical(gradients({y}, {x}, {dy.to(device())})[0], gradients({expected}, {on_cpu}, {dy})[0]));
    }
  }
}

TEST_CASE("resizing spreads NaN only to the pixels that read it", "[device]") {
  const Tensor x = make({1, 2, 3, 4, 5, NAN}, {1, 1, 6});
  CHECK(identical(adaptive_max_pool1d(x, 4), make({2, 3, 5, NAN}, {1, 1, 4})));
  CHECK(identical(adaptive_avg_pool1d(x, 3), make({1.5, 3.5, NAN}, {1, 1, 3})));
  CHECK(identical(interpolate(x, {.size = 6, .mode = Interpolation::linear}), x));
  const Tensor short_signal = leaf({0, 0, 0}, {1, 1, 3});
  interpolate(short_signal, {.size = 6, .mode = Interpolation::linear}).backward(x);
  CHECK(identical(short_signal.grad(), make({3.25, 7, NAN}, {1, 1, 3})));
}

TEST_CASE("max pooling of long rows gives the same with and without a gradient", "[device]") {
  const Tensor x = randn({2, 2, 5, 131}, {GENERATE(f32, bf16), device()}), tracked = x.detach();
  x.slice(3, 77, 78).fill_(NAN);
  tracked.requires_grad_();
  for (const std::int64_t stride : {1, 2, 3, 4}) {
    for (const Size2d window : {Size2d(1), Size2d(1, 3), Size2d(3, 4)}) {
      const Pool2dOptions options{.stride = stride, .padding = {window.height / 2, window.width / 4}};
      CHECK(identical(max_pool2d(x, window, options), max_pool2d(tracked, window, options)));
    }
  }
}

}  // namespace
}  // namespace retape::test
