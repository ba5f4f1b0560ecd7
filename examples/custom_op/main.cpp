// A fused op written outside the library, compared with its naive twin and with what fusion makes of that twin.

#include <algorithm>
#include <iostream>
#include <retape/retape.hpp>

#include "kernels.hpp"

namespace rt = retape;
using rt::Tensor;
using Tensors = std::vector<Tensor>;

namespace {

#ifdef WITH_CUDA
constexpr bool kHasGpuKernels = true;
#else
constexpr bool kHasGpuKernels = false;
#endif

/// The op in ordinary ops: the reference, the baseline, and the way to gradients of gradients.
Tensors twin(const Tensors& in) {
  const rt::DType wide = in[0].dtype() == rt::bf16 ? rt::f32 : in[0].dtype();
  const Tensor h = in[0].to(wide) * rt::silu(in[1].to(wide));
  const Tensor normed = h * rt::rsqrt(rt::mean(h * h, -1, {.keepdim = true}) + kEps);
  return {(normed * in[2].to(wide)).to(in[0].dtype())};
}

/// How many blocks or threads share the rows.
int parts_for(const Tensor& x) {
  const std::int64_t rows = x.numel() / std::max<std::int64_t>(x.size(-1), 1);
  return x.device().is_gpu() ? static_cast<int>(std::min<std::int64_t>(rows, 2048)) : rk::thread_count();
}

/// Runs a kernel for each row of x, on its device.
template <class Kernel>
void launch(const Tensor& x, const Kernel& kernel) {
  if (x.numel() == 0) return;
  const std::int64_t rows = x.numel() / kernel.width;
  if (x.device().is_gpu()) {
    if constexpr (kHasGpuKernels) return launch_on_gpu(kernel, rows, parts_for(x), x.device().stream());
    else throw rt::DeviceError("gated_norm: this program was built without GPU kernels");
  }
  rk::parallel_for(rows, kernel.width, [&](std::int64_t begin, std::int64_t end, int part) {
    rk::vectorized([=] {
      for (std::int64_t row = begin; row < end; ++row) kernel(row, part);
    });
  });
}

template <class T>
Tensor gated_norm_of(const Tensor& x, const Tensor& gate, const Tensor& weight) {
  const Tensor y = rt::empty(x.shape(), x.options());
  launch(x, ForwardKernel<T>{x.size(-1), x.data<T>(), gate.data<T>(), weight.data<T>(), y.mutable_data<T>()});

  const auto backward = [](rt::Backward& step) {
    if (step.creates_graph()) return step.differentiate({step.saved(0), step.saved(1), step.saved(2)}, twin);
    const Tensor dy = step.grad().contiguous();
    const Tensor dx = rt::empty(dy.shape(), dy.options()), dgate = rt::empty(dy.shape(), dy.options());
    const Tensor sums = rt::zeros({parts_for(dy), dy.size(-1)}, {rt::f32, dy.device()});
    const Tensor gates = rt::empty(sums.shape(), sums.options());
    launch(dy, BackwardKernel<T>{dy.size(-1), step.saved(0).data<T>(), step.saved(1).data<T>(), step.saved(2).data<T>(),
                                 dy.data<T>(), dx.mutable_data<T>(), dgate.mutable_data<T>(),
                                 sums.mutable_data<float>(), gates.mutable_data<float>()});
    step.give(0, dx);
    step.give(1, dgate);
    step.give(2, rt::sum(sums, 0).to(dy.dtype()));
  };
  // The name, the inputs, the outputs, what backward will read, and backward itself.
  rt::record("gated_norm", {x, gate, weight}, {y}, {x, gate, weight}, backward, {.higher_order = true});
  return y;
}

/// rms_norm(x * silu(gate)) * weight over the last axis, in f32 or bf16.
Tensor gated_norm(const Tensor& x, const Tensor& gate, const Tensor& weight) {
  if (gate.shape() != x.shape() || weight.shape() != rt::Shape{x.size(-1)})
    throw rt::ShapeError("gated_norm: gate must have the shape of x, and weight that of one row");
  if (gate.device() != x.device() || weight.device() != x.device())
    throw rt::DeviceError("gated_norm: the tensors are on different devices");
  Tensor y;
  rk::dispatch<float, rt::BFloat16>("gated_norm", x.dtype(), [&]<class T>() {
    y = gated_norm_of<T>(x.contiguous(), gate.contiguous(), weight.contiguous());
  });
  return y;
}

std::vector<rt::compare::Row> check_and_time(rt::DType dtype, rt::Device device) {
  const auto draw = [=](std::int64_t rows, std::int64_t width) {
    const auto leaf = [=](const rt::Shape& shape) { return rt::randn(shape, {dtype, device}).requires_grad_(); };
    return Tensors{leaf({rows, width}), leaf({rows, width}), leaf({width})};
  };
  const rt::compare::Case compared{
      .op = "gated_norm",
      .inputs = [=] { return draw(device.is_gpu() ? 16384 : 1024, 2048); },
      .fused = [](const Tensors& in) { return Tensors{gated_norm(in[0], in[1], in[2])}; },
      .naive = twin,
      .inputs_of_size = [=](std::int64_t width) { return draw(37, width); },
  };
  return rt::compare::run(compared, {.automatic = true});
}

}  // namespace

int main() {
  try {
    bool passed = true;
    for (const rt::DType dtype : {rt::f32, rt::bf16}) {
      const auto rows = check_and_time(dtype, kHasGpuKernels ? rt::Device::best() : rt::Device::cpu());
      std::cout << rt::compare::table(rows, dtype == rt::f32);
      passed = passed && rt::compare::passed(rows);
    }
    return passed ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
