// The GPU's ImageKernels, with im2col (unfold) and col2im (fold) for the fallback convolution. Every thread gathers its
// own results, so nothing here needs atomics and every sum has a fixed order.

#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/images/convolution.hpp>
#include <retape/backends/gpu/images/kernels.hpp>

namespace retape::detail::gpu {
namespace {

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class F>
void dispatch_floating(DType dtype, const F& function) {
  if (dtype == f64) function(double{});
  else dispatch_float(dtype, function);
}

/// Element `index` of planes that have `size` elements in rows of `width`.
struct Place {
  __device__ Place(std::int64_t index, int size, int width)
      : plane(index / size),
        position(static_cast<int>(index - plane * size)),
        row(position / width),
        column(position - row * width) {}
  std::int64_t plane;
  int position, row, column;
};

/// The output whose window has this tap on this input, or -1.
__device__ __forceinline__ int reader(const Sweep& sweep, int input, int tap) {
  const int distance = input - sweep.source(0, tap), output = sweep.stride == 1 ? distance : distance / sweep.stride;
  return distance >= 0 && output * sweep.stride == distance && output < sweep.outputs ? output : -1;
}

/// Calls visit(tap, output) for each window that covers the place.
template <class Visit>
__device__ __forceinline__ void for_each_reader(const Windows& windows, const Place& place, const Visit& visit) {
  for (int i = 0; i < windows.y.taps; ++i) {
    const int row = reader(windows.y, place.row, i);
    for (int j = 0; row >= 0 && j < windows.x.taps; ++j) {
      const int column = reader(windows.x, place.column, j);
      if (column >= 0) visit(i * windows.x.taps + j, row * windows.x.outputs + column);
    }
  }
}

template <class T>
__global__ void unfold_kernel(T* patches, const T* planes, Windows windows, std::int64_t count) {
  await_previous_kernel();
  for (std::int64_t index = grid_thread(); index < count; index += grid_threads()) {
    const Place place(index, windows.outputs(), windows.x.outputs);
    const T* plane = planes + place.plane * windows.inputs();
    T* out = patches + place.plane * windows.taps() * windows.outputs() + place.position;
    for (int i = 0; i < windows.y.taps; ++i) {
      const int row = windows.y.source(place.row, i);
      for (int j = 0; j < windows.x.taps; ++j, out += windows.outputs()) {
        const int column = windows.x.source(place.column, j);
        *out = windows.y.holds(row) && windows.x.holds(column) ? plane[row * windows.x.inputs + column] : T{};
      }
    }
  }
}

template <class T>
__global__ void fold_kernel(T* planes, const Wide<T>* patches, Windows windows, std::int64_t count) {
  await_previous_kernel();
  for (std::int64_t index = grid_thread(); index < count; index += grid_threads()) {
    const Place place(index, windows.inputs(), windows.x.inputs);
    Wide<T> sum = 0;
    for_each_reader(windows, place, [&](int tap, int output) {
      sum += patches[(place.plane * windows.taps() + tap) * windows.outputs() + output];
    });
    planes[index] = static_cast<T>(sum);
  }
}

class Images final : public ImageKernels {
 public:
  bool convolve(const ConvolutionArgs& args) override { return gpu::convolve(args); }
  bool wants_channels_last(const ConvolutionArgs& args, ConvolutionPass operand) const override {
    return gpu::wants_channels_last(args, operand);
  }
  void copy_to_channels_last(const View& out, const View& image) override { gpu::copy_to_channels_last(out, image); }

  std::int64_t convolution_scratch_bytes() const override { return std::int64_t{256} << 20U; }

  void unfold(const View& patches, const View& planes, const Windows& windows) override {
    const std::int64_t count = patches.shape.numel() / windows.taps();
    dispatch_floating(planes.dtype, [&](auto zero) {
      using T = decltype(zero);
      launch(unfold_kernel<T>, one_thread_each(count), patches.as<T>(), planes.as<T>(), windows, count);
    });
  }

  void fold(const View& planes, const View& patches, const Windows& windows) override {
    const std::int64_t count = planes.shape.numel();
    dispatch_floating(planes.dtype, [&](auto zero) {
      using T = decltype(zero);
      launch(fold_kernel<T>, one_thread_each(count), planes.as<T>(), patches.as<Wide<T>>(), windows, count);
    });
  }

  void pool(const PoolArgs& args) override { args.resizes ? resize_images(args, false) : pool_images(args); }
  void pool_backward(const PoolArgs& args) override { args.resizes ? resize_images(args, true) : unpool_images(args); }
  void batch_norm(const BatchNormArgs& args) override { normalise_channels(args); }
};

}  // namespace

ImageKernels& image_kernels() {
  static Images kernels;
  return kernels;
}

}  // namespace retape::detail::gpu
