// A product of f32 matrices is a convolution with a window of one pixel, so it runs on the same kernels.

#include <cmath>
#include <retape/backends/gpu/gemm/gemm.hpp>
#include <retape/backends/gpu/images/convolution.hpp>

namespace retape::detail::gpu {
namespace {

/// One axis of a matrix as the pixels of an image, and the other as its channels.
View as_image(const View& x, int pixel_axis) {
  const int other = 3 - pixel_axis;
  return {x.data, f32, {1, x.shape[other], 1, x.shape[pixel_axis]}, {0, x.strides[other], 0, x.strides[pixel_axis]}};
}

View as_weight(const View& x, int filter_axis) {
  const int other = 3 - filter_axis;
  return {x.data, f32, {x.shape[filter_axis], x.shape[other], 1, 1}, {x.strides[filter_axis], x.strides[other], 0, 0}};
}

/// The product kernel's estimated cycles.
double estimated_cycles(std::int64_t m, std::int64_t n, std::int64_t k, bool splits_k) {
  constexpr double kStep = 1700, kEpilogue = 3500, kLaunch = 3000, kSummingATile = 100;
  const auto processors = static_cast<double>(properties().multiprocessors);
  const auto tiles = static_cast<double>(ceil_div(m, 128) * ceil_div(n, 128)),
             steps = static_cast<double>(ceil_div(k, 32));
  const double splits = splits_k ? std::max(1.0, std::floor(processors / tiles)) : 1;
  // Split sums pass through memory once more.
  const double summing = splits_k ? kLaunch + tiles * splits * kSummingATile : 0;
  return kLaunch + std::ceil(tiles / processors) * (std::ceil(steps / splits) * kStep + kEpilogue) + summing;
}

double estimated_cublas_cycles(std::int64_t m, std::int64_t n, std::int64_t k) {
  constexpr double kProductsPerCycle = 108;
  return static_cast<double>(m) * static_cast<double>(n) * static_cast<double>(k) /
         (properties().multiprocessors * kProductsPerCycle);
}

double transposing_cycles(std::int64_t elements) {
  constexpr double kLaunch = 3000, kElementsPerCycle = 200;
  return kLaunch + static_cast<double>(elements) / kElementsPerCycle;
}

}  // namespace

bool f32_gemm_on_tensor_cores(const GemmArgs& args) {
  const std::int64_t m = args.c.shape[1], n = args.c.shape[2], k = args.a.shape[2];
  // A short k stays with cuBLASLt, which is more than twice as accurate there.
  if (args.c.shape[0] > 1 || std::max({m, n, k}) > INT32_MAX || k < 128) return false;
  // The kernel that splits k reads both operands with k as their outer axis, and first transposes any other.
  const bool a_by_columns = args.a.strides[2] != 1, b_by_rows = args.b.strides[2] == 1;
  const double split = estimated_cycles(m, n, k, true) + (a_by_columns ? 0 : transposing_cycles(m * k)) +
                       (b_by_rows ? 0 : transposing_cycles(n * k));
  const double whole = estimated_cycles(m, n, k, false);
  const bool splits_k = !args.bias && ((a_by_columns && b_by_rows) || split < whole);
  if ((splits_k ? split : whole) >= estimated_cublas_cycles(m, n, k)) return false;
  const auto pixels = static_cast<int>(splits_k ? k : m);
  const auto run = [&](ConvolutionPass pass, const View& x, const View& weight, const View& y) {
    return convolve_on_hopper(
        {pass, x, weight, y, args.bias, {.x = {.inputs = pixels, .outputs = pixels}}, args.accumulate});
  };
  if (splits_k) return run(kWeight, as_image(args.b, 1), as_weight(args.c, 1), as_image(args.a, 2));
  if (b_by_rows) return run(kInput, as_image(args.c, 1), as_weight(args.b, 1), as_image(args.a, 1));
  return run(kOutput, as_image(args.a, 1), as_weight(args.b, 2), as_image(args.c, 1));
}

}  // namespace retape::detail::gpu
