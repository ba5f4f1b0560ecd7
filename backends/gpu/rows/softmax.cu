#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/rows/kernels.hpp>
#include <retape/backends/gpu/rows/narrow_softmax.hpp>
#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::gpu {
namespace {

__global__ void mean_factor_kernel(float* factor, const std::int64_t* targets, std::int64_t rows,
                                   std::int64_t ignore_index) {
  await_previous_kernel();
  std::int64_t counted = 0;
#pragma unroll 8
  for (std::int64_t row = threadIdx.x; row < rows; row += blockDim.x) counted += targets[row] != ignore_index ? 1 : 0;
  counted = block_reduce(counted, Sum{}, std::int64_t{0});
  if (threadIdx.x == 0) *factor = counted > 0 ? 1 / static_cast<float>(counted) : 0;
}

/// The same on the whole device, for more targets than one block can count quickly.
void mean_factor_of_many(const View& factor, const View& target, std::int64_t ignore_index) {
  const std::int64_t rows = target.shape[0];
  const Buffer flags(current_device(), rows), ones(current_device(), rows * sizeof(float));
  const Buffer total(current_device(), sizeof(float));
  const View counts{flags.data(), boolean, {rows}, {1}};
  const View count{total.data(), f32, {1, 1}, {1, 1}}, result{factor.data, f32, {1, 1}, {1, 1}};
  primitives().compare(CompareOp::ne, counts, target, {.number = ignore_index});
  primitives().copy({ones.data(), f32, {rows}, {1}}, counts);
  primitives().reduce(ReduceOp::sum, count, {ones.data(), f32, {1, rows, 1}, {rows, 1, 1}}, false);
  primitives().binary(BinaryOp::div, result, {.number = 1.0}, {count});
  primitives().binary(BinaryOp::min, result, {result}, {count});  // 0 instead of infinity, if no target counts
}

}  // namespace

RowKernels& row_kernels() {
  static GpuRowKernels kernels;
  return kernels;
}

void GpuRowKernels::softmax(const View& y, const View& x, bool log) {
  dispatch_float(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_narrow_or_rows(Softmax<T>{{{Matrix<T>(x)}, Matrix<T>(y)}, log}, x.shape);
  });
}

void GpuRowKernels::softmax_backward(const View& dx, const View& dy, const View& y, bool log) {
  dispatch_float(y.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_narrow_or_rows(SoftmaxBackward<T>{{{Matrix<T>(y), Matrix<T>(dy)}, Matrix<T>(dx)}, log}, y.shape);
  });
}

void GpuRowKernels::mean_factor(const View& factor, const View& target, std::int64_t ignore_index) {
  if (factor.dtype != f32) unsupported_dtype(factor.dtype);
  if (target.shape[0] > 1 << 15) return mean_factor_of_many(factor, target, ignore_index);
  launch(mean_factor_kernel, {.block = 1024, .early = true}, factor.as<float>(), target.as<std::int64_t>(),
         target.shape[0], ignore_index);
}

void GpuRowKernels::cross_entropy(const CrossEntropyArgs& args) {
  dispatch_float(args.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    CrossEntropy<T> kernel{{{Matrix<T>(args.logits)}, Matrix<T>(args.dlogits)}};
    kernel.targets = args.target.as<std::int64_t>();
    kernel.classes = args.logits.shape[1];
    kernel.ignore_index = args.ignore_index;
    kernel.smoothing = static_cast<float>(args.smoothing);
    kernel.smoothing_each = static_cast<float>(args.smoothing / static_cast<double>(kernel.classes));
    kernel.losses = args.losses.as<float>();
    kernel.factor = args.factor.as<float>();
    kernel.upstream = args.upstream.as<float>();
    kernel.upstream_stride = args.upstream.strides[0];
    kernel.presumed_unit = args.presumed_unit;
    kernel.bad_target = bad_index_flag("target");
    launch_rows(kernel, args.logits.shape);
  });
}

}  // namespace retape::detail::gpu
