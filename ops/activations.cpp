#include <retape/ops/activations.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/composing.hpp>
#include <retape/ops/row_support.hpp>

namespace retape {
namespace {

using detail::autocast;
using detail::autocasting;
using detail::Cast;
using detail::kAnyOrder;
using detail::Rows;
using detail::widened;

void check_swiglu(const Tensor& gate, const Tensor& up) {
  detail::check_rows("gate", gate);
  detail::check_alike("gate", gate, "up", up);
  detail::check_same_shape("gate", gate, "up", up);
}

void check_bias_gelu(const Tensor& x, const Tensor& bias) {
  detail::check_rows("input", x);
  if (!bias.defined()) detail::fail<ValueError>("the bias is undefined; use gelu() where there is none");
  detail::check_column_vector("bias", bias, x);
}

/// Whether Autocast must promote the operands. An f32 bias needs no promotion: the kernel adds it to a 16-bit input.
bool promotes(const Tensor& x, const Tensor& bias) {
  return autocasting() && bias.defined() && bias.dtype() != detail::accumulator_dtype(x.dtype());
}

/// The formula's results, without history, from a generated kernel.
template <class Formula>
auto generated(const Formula& formula) {
  const NoGrad no_grad;
  detail::context().kernel = "generated";
  return detail::fused(formula);
}

Tensor swiglu_forward(const Tensor& gate, const Tensor& up) {
  // Without gradients, the formula can fuse with the kernel that computes its inputs, such as a one-row linear.
  const bool joins_producer =
      detail::is_pending(gate) && !needs_grad(gate) && !needs_grad(up) && detail::fuses_reductions(gate);
  if (joins_producer || !detail::row_kernels(gate).has_swiglu())
    return generated([&] { return detail::raw_contiguous((silu(widened(gate)) * widened(up)).to(gate.dtype())); });
  Tensor y = empty(gate.shape(), gate.options());
  if (y.numel() > 0) detail::row_kernels(y).swiglu(Rows(y), Rows(gate), Rows(up));
  return y;
}

/// The gradients of gate and up.
std::vector<Tensor> swiglu_backward(const Tensor& dy, const Tensor& gate, const Tensor& up) {
  if (!detail::row_kernels(dy).has_swiglu()) {
    return generated([&] {
      const Tensor wide_dy = widened(dy), wide_gate = widened(gate);
      const Tensor dgate = detail::raw_unary_backward(detail::UnaryOp::silu, wide_dy * widened(up), wide_gate);
      return std::vector{dgate.to(dy.dtype()), (wide_dy * silu(wide_gate)).to(dy.dtype())};
    });
  }
  std::vector gradients{empty(dy.shape(), dy.options()), empty(dy.shape(), dy.options())};
  if (dy.numel() > 0)
    detail::row_kernels(dy).swiglu_backward(Rows(gradients[0]), Rows(gradients[1]), Rows(dy), Rows(gate), Rows(up));
  return gradients;
}

}  // namespace

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  if (autocasting()) return autocast(Cast::promote, swiglu, gate, up);
  if (detail::modes().naive) return naive::swiglu(gate, up);
  const detail::OpScope scope("swiglu");
  check_swiglu(gate, up);
  const Tensor y = swiglu_forward(gate, up);

  record(
      "swiglu", {gate, up}, {y}, {gate, up},
      [](Backward& step) {
        const auto twin = [](const std::vector<Tensor>& x) { return std::vector{naive::swiglu(x[0], x[1])}; };
        if (step.creates_graph()) return step.differentiate({step.saved(0), step.saved(1)}, twin);
        std::vector<Tensor> gradients = swiglu_backward(step.grad(), step.saved(0), step.saved(1));
        for (const int i : {0, 1}) step.give(i, std::move(gradients[i]));
      },
      kAnyOrder);
  return y;
}

Tensor naive::swiglu(const Tensor& gate, const Tensor& up) {
  if (autocasting()) return autocast(Cast::promote, naive::swiglu, gate, up);
  const detail::OpScope scope("swiglu");
  check_swiglu(gate, up);
  return silu(gate) * up;
}

Tensor bias_gelu(const Tensor& x, const Tensor& bias, const GeluOptions& options) {
  if (promotes(x, bias)) return autocast(Cast::promote, bias_gelu, x, bias, options);
  if (detail::modes().naive) return naive::bias_gelu(x, bias, options);
  const detail::OpScope scope("bias_gelu");
  check_bias_gelu(x, bias);
  // The GPU's kernel is for many rows of whole packs.
  constexpr std::int64_t kFewRows = 16, kPack = 8;
  const bool is_odd = x.numel() <= kFewRows * x.size(-1) || x.size(-1) % kPack != 0;
  if (is_odd && x.device().is_gpu() && detail::fuses_reductions(x))
    return gelu(widened(x) + widened(bias), options).to(x.dtype()).contiguous();
  const Tensor y = empty(x.shape(), x.options()), dense_bias = detail::raw_contiguous(bias);
  if (y.numel() > 0) detail::row_kernels(y).bias_gelu(Rows(y), Rows(x), detail::view(dense_bias), options.tanh);

  record(
      "bias_gelu", {x, bias}, {y}, {x, dense_bias},
      [options](Backward& step) {
        const auto twin = [&](const std::vector<Tensor>& in) {
          return std::vector{naive::bias_gelu(in[0], in[1], options)};
        };
        if (step.creates_graph()) return step.differentiate({step.saved(0), step.saved(1)}, twin);
        const Tensor &dy = step.grad(), &saved_bias = step.saved(1);
        Tensor dx = empty(dy.shape(), dy.options());
        detail::InputGradient dbias(step, 1, saved_bias.shape(), saved_bias.options());
        if (dy.numel() > 0) {
          detail::row_kernels(dy).bias_gelu_backward(Rows(dx), dbias.sink(), Rows(dy), Rows(step.saved(0)),
                                                     detail::view(saved_bias), options.tanh);
        } else {
          dbias.set_zero();
        }
        dbias.deliver();
        step.give(0, std::move(dx));
      },
      kAnyOrder);
  return y;
}

Tensor naive::bias_gelu(const Tensor& x, const Tensor& bias, const GeluOptions& options) {
  if (promotes(x, bias)) return autocast(Cast::promote, naive::bias_gelu, x, bias, options);
  const detail::OpScope scope("bias_gelu");
  check_bias_gelu(x, bias);
  Tensor y = x.to(bias.dtype()) + bias;
  y = gelu(y, options);
  return y.to(x.dtype());
}

}  // namespace retape
