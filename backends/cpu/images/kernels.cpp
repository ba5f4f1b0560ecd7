#include <retape/backends/cpu/backend.hpp>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/images/kernels.hpp>
#include <retape/backends/cpu/parallel.hpp>
#include <retape/core/interfaces/images.hpp>
#include <vector>

namespace retape::detail::cpu {
namespace {

/// The range of output positions for which a filter tap reads the image, not its padding.
struct Inside {
  Inside(const Sweep& sweep, int tap) {
    const auto first_reaching = [&](int input) {
      const std::int64_t steps = ceil_div(std::max(0, input - sweep.source(0, tap)), sweep.stride);
      return static_cast<int>(std::min<std::int64_t>(steps, sweep.outputs));
    };
    begin = first_reaching(0);
    end = first_reaching(sweep.inputs);
  }
  int begin = 0, end = 0;
};

/// For im2col: maps one filter tap's row of the patch matrix to the elements of the input plane that it reads.
class Tap {
 public:
  Tap(const Windows& windows, int row, int column)
      : rows_(windows.y, row),
        columns_(windows.x, column),
        width_(windows.x.outputs),
        size_(windows.outputs()),
        origin_(windows.y.source(0, row) * windows.x.inputs + windows.x.source(0, column)),
        row_step_(std::int64_t{windows.y.stride} * windows.x.inputs),
        step_(windows.x.stride) {}

  /// Calls visit(in patch, in plane, step in plane, count). Where the patch is just the plane shifted, one run covers
  /// all the rows, and the padding between them too.
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    const int count = columns_.end - columns_.begin, rows = rows_.end - rows_.begin;
    const bool joined = step_ == 1 && row_step_ == width_;
    for (int row = rows_.begin; count > 0 && row < rows_.end; row += joined ? rows : 1) {
      visit(row * width_ + columns_.begin, origin_ + row * row_step_ + columns_.begin * step_, step_,
            joined ? (rows - 1) * width_ + count : count);
    }
  }

  template <class T>
  void zero_padding(T* patch) const {
    std::fill_n(patch, rows_.begin * width_, T{});
    std::fill_n(patch + rows_.end * width_, size_ - rows_.end * width_, T{});
    const auto zero_columns = [&](int begin, int end) {
      for (int column = begin; column < end; ++column) {
        for (int row = rows_.begin; row < rows_.end; ++row) patch[row * width_ + column] = T{};
      }
    };
    zero_columns(0, columns_.begin);
    zero_columns(columns_.end, width_);
  }

 private:
  Inside rows_, columns_;
  int width_, size_;
  std::int64_t origin_, row_step_, step_;
};

std::vector<Tap> taps_of(const Windows& windows) {
  std::vector<Tap> taps;
  for (int row = 0; row < windows.y.taps; ++row) {
    for (int column = 0; column < windows.x.taps; ++column) taps.emplace_back(windows, row, column);
  }
  return taps;
}

template <class Visit>
void for_each_plane(const View& planes, const Windows& windows, const Visit& visit) {
  const std::int64_t count = planes.shape.numel() / windows.inputs();
  parallel_for(count, grain_for(windows.taps() * windows.outputs()), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t plane = begin; plane < end; ++plane) visit(plane);
  });
}

/// Lets add(plane, sums) build each plane from zeros in the accumulator type, and rounds once.
template <class A, class Add>
void sum_into_planes(const View& planes, const Windows& windows, const Add& add) {
  const std::int64_t size = windows.inputs();
  for_each_plane(planes, windows, [&](std::int64_t plane) {
    const bool narrow = planes.dtype != dtype_of<A>();
    std::vector<A> wide(narrow ? size : 0);
    A* sums = narrow ? wide.data() : planes.as<A>() + plane * size;
    std::fill_n(sums, size, A{0});
    add(plane, sums);
    if (narrow) convert_run(planes.as<std::uint16_t>() + plane * size, planes.dtype, 1, sums, dtype_of<A>(), 1, size);
  });
}

template <class T>
void unfold_planes(T* patches, const View& planes, const Windows& windows) {
  const std::vector<Tap> taps = taps_of(windows);
  for_each_plane(planes, windows, [&](std::int64_t plane) {
    const T* in = planes.as<T>() + plane * windows.inputs();
    T* patch = patches + plane * windows.taps() * windows.outputs();
    for (const Tap& tap : taps) {
      tap.for_each_run([&](std::int64_t to, std::int64_t from, std::int64_t step, int count) {
        if (step == 1) std::copy_n(in + from, count, patch + to);
        for (int i = 0; step > 1 && i < count; ++i) patch[to + i] = in[from + i * step];
      });
      tap.zero_padding(patch);
      patch += windows.outputs();
    }
  });
}

template <class A>
void fold_patches(const View& planes, A* patches, const Windows& windows) {
  const std::vector<Tap> taps = taps_of(windows);
  sum_into_planes<A>(planes, windows, [&](std::int64_t plane, A* sums) {
    A* patch = patches + plane * windows.taps() * windows.outputs();
    for (const Tap& tap : taps) {
      tap.zero_padding(patch);
      tap.for_each_run([&](std::int64_t from, std::int64_t to, std::int64_t step, int count) {
        for (int i = 0; step > 1 && i < count; ++i) sums[to + i * step] += patch[from + i];
        if (step > 1) return;
#pragma omp simd
        for (int i = 0; i < count; ++i) sums[to + i] += patch[from + i];
      });
      patch += windows.outputs();
    }
  });
}

class Images final : public ImageKernels {
 public:
  bool convolve(const ConvolutionArgs& args) override { return convolve_with_dnnl(args); }

  /// About what each thread's second-level cache holds.
  std::int64_t convolution_scratch_bytes() const override { return std::int64_t{thread_count()} << 20U; }

  void unfold(const View& patches, const View& planes, const Windows& windows) override {
    with_floating_type(planes.dtype, [&]<class T>(T) { unfold_planes(patches.as<T>(), planes, windows); });
  }

  void fold(const View& planes, const View& patches, const Windows& windows) override {
    if (patches.dtype == f64) fold_patches(planes, patches.as<double>(), windows);
    else fold_patches(planes, patches.as<float>(), windows);
  }

  void pool(const PoolArgs& args) override {
    if (args.resizes && args.average) blend_images(args, false);
    else pool_images(args);
  }
  void pool_backward(const PoolArgs& args) override {
    if (args.resizes && args.average) blend_images(args, true);
    else unpool_images(args);
  }
  void batch_norm(const BatchNormArgs& args) override { normalise_channels(args); }
};

}  // namespace

ImageKernels& image_kernels() {
  static Images kernels;
  return kernels;
}

}  // namespace retape::detail::cpu
