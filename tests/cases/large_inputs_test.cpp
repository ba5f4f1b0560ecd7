// Paths that only inputs larger than the table's take, with and without fusion, against plain code in f64 on the CPU.

#include <algorithm>
#include <limits>
#include <retape/core/modes.hpp>
#include <retape/fusion/fuse.hpp>
#include <retape/ops/ops.hpp>

#include "cases/evaluate.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

/// The reference is the twin, or else the function itself under NaiveOps.
void check(const Case& entry, DType dtype) {
  INFO(entry.name << " in " << dtype);
  const Tensors inputs = inputs_of(entry, dtype, device());
  const Tensors expected = [&] {
    const NaiveOps naive;
    const auto exact = [](const Tensor& x) {
      return x.to(Device::cpu()).to(is_floating(x.dtype()) ? f64 : x.dtype()).clone();
    };
    return evaluate(entry.twin ? entry.twin : entry.function, changed(inputs, exact)).results();
  }();
  for (const bool fused : {false, true}) {
    const Fuse fuse(fused);
    const Tensors actual = evaluate(entry.function, inputs_of(entry, dtype, device())).results();
    for (std::size_t i = 0; i < expected.size(); ++i) {
      INFO("result " << i << (fused ? ", fused" : ""));
      if (expected[i].defined()) CHECK(relative_error(actual[i], expected[i]) <= tolerance_of(dtype));
    }
  }
}

void check_all(std::initializer_list<Case> cases) {
  // On a GPU each case compiles kernels, so the dtypes take turns.
  for (bool narrow = false; const Case& entry : cases) {
    for (const DType dtype : {f32, bf16})
      if (!device().is_gpu() || (dtype == bf16) == narrow) check(entry, dtype);
    narrow = !narrow;
  }
}

Tensors piecewise(const Tensors& x) {
  return {leaky_relu(x[0]), elu(x[0]),      softplus(x[0]),
          logsigmoid(x[0]), sign(x[0]),     lerp(x[0], x[1], x[2]),
          tril(x[0], 3),    triu(x[0], -2), index_put(x[0], {x[2].squeeze(1) > 0.5}, x[1])};
}

TEST_CASE("a large transposed operand meets a contiguous one") {
  check_all({{"on either side",
              {normal({700, 3, 260}), normal({260, 3, 700})},
              OP(Tensors{x[0] - x[1].transpose(0, 2), x[0].transpose(0, 2) * x[1]})},
             {"as a gradient", {normal({2, 3, 90001})}, OP(Tensors{x[0] * 2, x[0].transpose(0, 2).contiguous()})}});
}

TEST_CASE("the CPU fuses large composed ops by itself, with the same results") {
  check_all(
      {{"piecewise", {normal({173, 203}, 3), normal({203}), uniform({173, 1}, 0, 1)}, piecewise},
       {"softmax over a short axis", {normal({40, 7, 131}, 3)}, OP(Tensors{softmax(x[0], 1), log_softmax(x[0], 0)})}});
  const Tensor x = make({0, -0.0, 1, std::numeric_limits<double>::quiet_NaN(), -2, 90, -90}, {7});
  const auto repeated = [](const Tensor& t) { return t.repeat({5001}); };
  CHECK(identical(leaky_relu(repeated(x)), repeated(leaky_relu(x))));
  CHECK(identical(softplus(repeated(x)), repeated(softplus(x))));
  CHECK(identical(nan_to_num(repeated(x)), repeated(nan_to_num(x))));
}

TEST_CASE("group norm is right for groups of every size, in either order of memory", "[device]") {
  const auto first = OP(silu(group_norm(x[0], 2, x[1], x[2])));
  const auto last = OP(silu(group_norm(x[0].permute({0, 3, 1, 2}), 2, x[1], x[2])));
  const auto of = [](const Shape& shape, std::int64_t channels) {
    return std::vector{uniform(shape, 20, 28), normal({channels}), normal({channels})};
  };
  check_all({{"first", of({9, 16, 16, 16}, 16), first},
             {"first, beyond the registers", of({2, 8, 66, 66}, 8), first},
             {"last, beyond the registers", of({2, 48, 48, 16}, 16), last},
             {"last, beyond the registers", of({2, 48, 48, 16}, 16), last},
             {"last", of({9, 16, 16, 16}, 16), last},
             {"last, with two channels to a group", of({9, 32, 32, 4}, 4), last}});
}

TEST_CASE("narrow rows are broadcast and summed at any count", "[device]") {
  check_all({{"outer", {normal({300007}), normal({5})}, OP(outer(x[0], x[1]))},
             {"wide outer",
              {normal({301}), normal({77})},
              OP(outer(x[0], x[1])),
              "",
              OP(matmul(x[0].unsqueeze(1), x[1].unsqueeze(0)))},
             {"masked", {normal({30011, 19}), mask({19})}, OP(masked_fill(x[0], x[1], 3))},
             {"long lines", {uniform({3, 70001}, 0, 1)}, OP(Tensors{sum(x[0], 1), mean(x[0].slice(1, 0, 100), 1)})}});
}

TEST_CASE("short rows that are no whole packs are normalised in many blocks", "[device]") {
  const auto normed = OP(Tensors{layer_norm(x[0], x[1], x[1]), rms_norm(x[0] + 1, x[1])});
  // A thread takes several packs only where the rows are many.
  const std::int64_t rows = device().is_gpu() ? 40013 : 101;
  check_all({{"odd", {normal({rows, 13}), normal({13})}, normed},
             {"odd", {normal({rows, 29}), normal({29})}, normed},
             {"even", {normal({2 * rows, 14}), normal({14})}, normed},
             {"even", {normal({2 * rows, 14}), normal({14})}, normed}});
}

TEST_CASE("one long line is summed in either direction, and broadcast terms are scattered", "[device]") {
  const auto added = OP(index_put(x[0], {x[1]}, x[2], {.accumulate = true}));
  check_all({{"line", {uniform({70003}, 0, 1)}, OP(cumsum(x[0], 0))},
             {"line", {uniform({4099}, 0, 1)}, OP(cumsum(x[0], 0))},
             {"broadcast", {normal({3, 301}), indices({50}, 3), normal({301})}, added}});
}

TEST_CASE("the median of long rows is the one that sorting finds, also among ties", "[device]") {
  for (const DType dtype : {f32, bf16, i32}) {
    for (const std::int64_t n : {64, 256, 1001, 9000}) {
      CAPTURE(dtype, n);
      const Tensor noise = randn({3, n}, {.device = device()});
      const Tensor x = (noise * make({100, 2, 0}, {3, 1})).to(dtype);
      CHECK(identical(median(x, 1).indices, argsort(x).select(1, (n - 1) / 2)));
    }
  }
}

TEST_CASE("a few terms are added to a large 16-bit tensor, and odd widths are gated", "[device]") {
  const auto added = OP(index_add(x[0], 1, x[1], x[2]));
  const std::vector inputs{normal({2, 50, 33}), indices({4}, 3), normal({2, 4, 33})};
  check_all({{"swiglu", {normal({301, 19}), normal({301, 19})}, OP(swiglu(x[0], x[1]))}, {"few terms", inputs, added}});
}

TEST_CASE("cat and unbind take hundreds of small parts", "[device]") {
  const auto reversed = [](const Tensors& x) {
    Tensors parts = unbind(x[0], 1);
    std::ranges::reverse(parts);
    parts[7] = parts[7].contiguous();  // other strides
    return Tensors{stack(parts, 1), stack(parts, 2), cat(parts, 0)};
  };
  const auto flipped = [](const Tensors& x) {
    const Tensor y = flip(x[0], {1});
    return Tensors{y, y.transpose(1, 2), y.transpose(0, 1).flatten(0, 1)};
  };
  check_all({{"parts", {normal({3, 300, 5})}, reversed, "", flipped}});
}

TEST_CASE("padding and flipping give the same by a gather as by copies", "[device]") {
  const auto padded = [](const Tensor& x) {
    return Tensors{pad(x, {3, 2, 1, 4}, PadMode::reflect), pad(x, {0, 9, 2, 0}, PadMode::replicate),
                   pad(x, {6, -1, 0, 2}, PadMode::circular), flip(x, {1, 3})};
  };
  const auto channels_last = [](const Tensor& x) { return x.permute({0, 2, 3, 1}).contiguous().permute({0, 3, 1, 2}); };
  check_all({{"narrow",
              {normal({2, 3, 6, 7})},
              [&](const Tensors& x) { return padded(x[0]); },
              "",
              [&](const Tensors& x) { return padded(channels_last(x[0])); }}});
}

TEST_CASE("batches of tiny products, and a shuffle of tiny axes") {
  check_all({{"products", {normal({33, 7, 5}), normal({33, 5, 19})}, OP(matmul(x[0], x[1]))},
             {"shuffle",
              {normal({8, 50, 3})},
              OP(pixel_shuffle(x[0], 2)),
              "",
              OP(stack({stack({x[0].slice(0, 0, 8, 4), x[0].slice(0, 1, 8, 4)}, 3),
                        stack({x[0].slice(0, 2, 8, 4), x[0].slice(0, 3, 8, 4)}, 3)},
                       2)
                     .reshape({2, 100, 6}))}});
}

TEST_CASE("among thousands of values for one target, the last or the extreme wins", "[device]") {
  const Tensor index = remainder(arange(9001, {.device = device()}), 3), values = arange(9001, {f32, device()});
  const Tensor x = make({-1, 1e5, -1, -1}, {4});
  CHECK(close(scatter(x, 0, index, values), {9000, 8998, 8999, -1}, 0));
  CHECK(close(scatter_reduce(x, 0, index, values, ScatterReduction::amax), {9000, 1e5, 8999, -1}, 0));
  CHECK(close(scatter_reduce(x, 0, index, values, ScatterReduction::amin, {.include_self = false}), {0, 1, 2, -1}, 0));
}

}  // namespace
}  // namespace retape::test
