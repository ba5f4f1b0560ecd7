#include <functional>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/rows/kernels.hpp>
#include <retape/backends/gpu/rows/narrow_softmax.hpp>
#include <retape/backends/gpu/rows/short_cross_entropy.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kCountingBlock = 1024;

/// Sums term(value) over the values. A single block writes 1 / sum to `factor`, or 0 if the sum is 0. With several
/// blocks, each writes its partial sum to `sums`, for a second launch to finish.
template <class Term>
__global__ void __launch_bounds__(kCountingBlock)
    mean_factor_kernel(float* factor, std::int64_t* sums, const std::int64_t* values, std::int64_t count, Term term) {
  await_previous_kernel();
  std::int64_t sum = 0;
#pragma unroll 4
  for (std::int64_t i = grid_thread(); i < count; i += grid_threads()) sum += term(values[i]);
  sum = block_reduce(sum, Sum{}, std::int64_t{0});
  if (threadIdx.x != 0) return;
  if (gridDim.x > 1) sums[blockIdx.x] = sum;
  else *factor = sum > 0 ? 1 / static_cast<float>(sum) : 0;
}

struct IsCounted {
  std::int64_t ignore_index;

  constexpr std::int64_t operator()(std::int64_t target) const { return target != ignore_index ? 1 : 0; }
};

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
  constexpr std::int64_t kMostForOneBlock = 8 * kCountingBlock;
  const std::int64_t rows = target.shape[0];
  const std::int64_t blocks = rows <= kMostForOneBlock ? 1
                                                       : std::min<std::int64_t>(ceil_div(rows, 4 * kCountingBlock),
                                                                                2 * properties().multiprocessors);
  const Buffer sums(current_device(), blocks > 1 ? blocks * sizeof(std::int64_t) : 0);
  launch(mean_factor_kernel<IsCounted>, {.grid = blocks, .block = kCountingBlock, .early = true}, factor.as<float>(),
         sums.data<std::int64_t>(), target.as<std::int64_t>(), rows, {ignore_index});
  if (blocks > 1)
    launch(mean_factor_kernel<std::identity>, {.early = true}, factor.as<float>(), nullptr, sums.data<std::int64_t>(),
           blocks, {});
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
    if (!launch_short_cross_entropy(kernel, args.logits.shape[0])) launch_rows(kernel, args.logits.shape);
  });
}

}  // namespace retape::detail::gpu
