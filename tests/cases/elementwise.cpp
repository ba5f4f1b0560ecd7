#include <retape/ops/ops.hpp>

#include "support/cases.hpp"

namespace retape::test {
namespace {

const Shape kShape{3, 19};

// clang-format off
const Cases kCases{
  {"add broadcast", {normal({2, 1, 5}), normal({3, 1})}, OP(x[0] + x[1]), "x[0] + x[1]"},
  {"add a row", {normal({2, 3, 17}), normal({17})}, OP(x[0] + x[1]), "x[0] + x[1]"},
  {"add to itself", {normal(kShape)}, OP(x[0] + x[0]), "x[0] + x[0]"},
  {"add no axes", {normal({}), normal(kShape)}, OP(x[0] + x[1]), "x[0] + x[1]"},
  {"add empty", {normal({0, 3}), normal({3})}, OP(x[0] + x[1]), "x[0] + x[1]"},
  {"sub", {normal({4, 1}), normal({4, 5})}, OP(x[0] - x[1]), "x[0] - x[1]"},
  {"sub the middle", {normal({2, 3, 4}), normal({3, 1})}, OP(x[0] - x[1]), "x[0] - x[1]"},
  {"mul", {normal({2, 3, 5}), normal({2, 1, 5})}, OP(x[0] * x[1]), "x[0] * x[1]"},
  {"mul by itself", {normal(kShape)}, OP(x[0] * x[0]), "x[0] * x[0]"},
  {"div", {normal({5}), uniform({3, 5}, 0.5, 2)}, OP(x[0] / x[1]), "x[0] / x[1]"},
  {"div by a column", {normal({3, 5}), uniform({3, 1}, 0.5, 2)}, OP(x[0] / x[1]), "x[0] / x[1]"},
  {"numbers on the right", {normal(kShape)}, OP(Tensors{x[0] + 2, x[0] - 0.5, x[0] * 3, x[0] / 4}), "x[0] + 2, x[0] - 0.5, x[0] * 3, x[0] / 4"},
  {"numbers on the left", {uniform(kShape, 0.5, 2)}, OP(Tensors{2 + x[0], 3 - x[0], 0.5 * x[0], 4 / x[0]}), "2 + x[0], 3 - x[0], 0.5 * x[0], 4 / x[0]"},
  {"integer arithmetic", {indices(kShape, 99), indices({19}, 99)}, OP(abs(x[0] * x[1] - 999) + relu(-x[1] + 50)), "(x[0] * x[1] - 999).abs() + (-x[1] + 50).relu()"},
  {"neg", {normal(kShape)}, OP(-x[0]), "-x[0]"},
  {"pow", {uniform({3, 5}, 0.5, 2), normal({5})}, OP(pow(x[0], x[1])), "x[0] ** x[1]"},
  {"pow to numbers", {distinct(kShape)}, OP(Tensors{pow(x[0], 0), pow(x[0], 1), pow(x[0], 2), pow(x[0], 3)}), "[x[0] ** p for p in range(4)]"},
  {"pow to a fraction", {uniform(kShape, 0.5, 2)}, OP(pow(x[0], -1.5)), "x[0] ** -1.5"},
  {"pow of a number", {normal(kShape)}, OP(pow(2.5, x[0])), "2.5 ** x[0]"},
  {"square", {normal(kShape)}, OP(square(x[0])), "x[0].square()"},
  {"maximum", {distinct(kShape), reals({0, 1, -1}, {3, 1})}, OP(maximum(x[0], x[1])), "torch.maximum(x[0], x[1])"},
  {"minimum", {distinct(kShape), reals({0, 1, -1}, {3, 1})}, OP(minimum(x[0], x[1])), "torch.minimum(x[0], x[1])"},
  {"maximum with ties", {reals({1, 2, 3}, {3}), reals({1, 3, 2}, {3})}, OP(maximum(x[0], x[1])), "torch.maximum(x[0], x[1])"},
  {"clamp", {distinct(kShape)}, OP(Tensors{clamp(x[0], -1, 0.5), clamp(x[0], 0), clamp(x[0], {}, 1)}), "x[0].clamp(-1, 0.5), x[0].clamp(0), x[0].clamp(None, 1)"},
  {"comparisons", {indices(kShape, 3), indices({19}, 3)}, OP(Tensors{x[0] == x[1], x[0] != x[1], x[0] < x[1], x[0] <= x[1], x[0] > x[1], x[0] >= x[1]}), "[f(x[0], x[1]) for f in (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge)]"},
  {"comparisons with numbers", {reals({0, 1, 2}, {3}).constant()}, OP(Tensors{x[0] < 1, 1 < x[0], 1 <= x[0], 1 > x[0], 1 >= x[0], 1 == x[0]}), "x[0] < 1, 1 < x[0], 1 <= x[0], 1 > x[0], 1 >= x[0], 1 == x[0]"},
  {"logical", {mask(kShape), mask({19})}, OP(Tensors{x[0] & x[1], x[0] | x[1], ~x[0]}), "x[0] & x[1], x[0] | x[1], ~x[0]"},
  {"isnan and isfinite", {reals({0, 1, -1}, {3}).constant()}, OP(Tensors{isnan(log(x[0])), isfinite(log(x[0]))}), "x[0].log().isnan(), x[0].log().isfinite()"},
  {"where", {mask({3, 1, 5}), normal({4, 5}), normal({4, 1})}, OP(where(x[0], x[1], x[2])), "torch.where(*x)"},
  {"where with numbers", {mask(kShape), normal(kShape)}, OP(Tensors{where(x[0], 2, x[1]), where(x[0], x[1], 0.5), where(x[0], 3, 4)}), "torch.where(x[0], 2, x[1]), torch.where(x[0], x[1], 0.5), torch.where(x[0], 3, 4)"},
  {"masked_fill", {normal(kShape), mask({19})}, OP(masked_fill(x[0], x[1], -3)), "x[0].masked_fill(x[1], -3)"},
  {"abs", {distinct(kShape)}, OP(abs(x[0])), "x[0].abs()"},
  {"exp", {normal(kShape, 2)}, OP(exp(x[0])), "x[0].exp()"},
  {"exp empty", {normal({2, 0})}, OP(exp(x[0])), "x[0].exp()"},
  {"log", {uniform(kShape, 0.1, 9)}, OP(log(x[0])), "x[0].log()"},
  {"sqrt", {uniform(kShape, 0.1, 9)}, OP(sqrt(x[0])), "x[0].sqrt()"},
  {"rsqrt", {uniform(kShape, 0.1, 9)}, OP(rsqrt(x[0])), "x[0].rsqrt()"},
  {"sin", {normal(kShape, 9)}, OP(sin(x[0])), "x[0].sin()"},
  {"cos", {normal(kShape, 9)}, OP(cos(x[0])), "x[0].cos()"},
  {"tanh", {normal(kShape)}, OP(tanh(x[0])), "x[0].tanh()"},
  {"tanh near 0", {normal(kShape, 1e-3)}, OP(tanh(x[0])), "x[0].tanh()"},
  {"sigmoid", {normal(kShape, 2)}, OP(sigmoid(x[0])), "x[0].sigmoid()"},
  {"relu", {distinct(kShape)}, OP(relu(x[0])), "x[0].relu()"},
  {"silu", {normal(kShape, 2)}, OP(silu(x[0])), "F.silu(x[0])"},
  {"gelu", {normal(kShape, 2)}, OP(gelu(x[0])), "F.gelu(x[0])"},
  {"gelu tanh", {normal(kShape, 2)}, OP(gelu(x[0], {.tanh = true})), "F.gelu(x[0], approximate='tanh')"},
  {"dropout", {normal(kShape)}, OP(dropout(x[0], 0.25)), "x[0] * (y[0] != 0) / 0.75"},

  {"mse_loss", {normal(kShape), normal(kShape)}, OP(mse_loss(x[0], x[1])), "F.mse_loss(*x)"},
  {"mse_loss sum", {normal(kShape), normal(kShape)}, OP(mse_loss(x[0], x[1], {.reduction = Reduction::sum})), "F.mse_loss(*x, reduction='sum')"},
  {"binary_cross_entropy", {uniform(kShape, 0.1, 0.9), uniform(kShape, 0, 1)}, OP(binary_cross_entropy(x[0], x[1])), "F.binary_cross_entropy(*x)"},
  {"binary_cross_entropy_with_logits", {normal(kShape, 3), uniform(kShape, 0, 1)}, OP(binary_cross_entropy_with_logits(x[0], x[1], {.reduction = Reduction::none})), "F.binary_cross_entropy_with_logits(*x, reduction='none')"},
  {"binary_cross_entropy_with_logits at extremes", {reals({0, 90, -90}, {3}), reals({0.25, 0, 1}, {3})}, OP(binary_cross_entropy_with_logits(x[0], x[1])), "F.binary_cross_entropy_with_logits(*x)"},

  {"full, zeros and ones", {normal({2, 3}).constant()}, OP(Tensors{full_like(x[0], 2.5), zeros_like(x[0]), ones_like(x[0])}), "torch.full_like(x[0], 2.5), torch.zeros_like(x[0]), torch.ones_like(x[0])"},
  {"eye", {normal({}).constant()}, OP(eye(4, x[0].options())), "torch.eye(4)"},
  {"arange", {normal({}).constant()}, OP(Tensors{arange(9, -2, -3, {.device = x[0].device()}), arange(0.5, 2, 0.25, {x[0].dtype(), x[0].device()})}), "torch.arange(9, -2, -3), torch.arange(0.5, 2, 0.25)"},
  {"linspace", {normal({}).constant()}, OP(linspace(-1, 2, 8, x[0].options())), "torch.linspace(-1, 2, 8)"},
};
// clang-format on

}  // namespace
}  // namespace retape::test
