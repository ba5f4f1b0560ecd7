// A convolution as the product of its weight with the input's patches (im2col), built a few images at a time.
// It is the naive twin, and serves the devices and dtypes that have no convolution kernel.

#include <algorithm>
#include <retape/core/interfaces/matrices.hpp>
#include <retape/ops/convolution.hpp>
#include <retape/ops/support.hpp>

namespace retape::detail {
namespace {

/// One pass over contiguous tensors, none of them empty. Each group of each image is one matrix product.
class Patches {
 public:
  Patches(const Tensor& x, const Tensor& weight, const Windows& windows)
      : x_(x),
        weights_(weight),
        windows_(windows),
        groups_(x.size(1) / weight.size(1)),
        filters_(weight.size(0) / groups_),
        depth_(weight.numel() / weight.size(0)) {
    const auto bytes = static_cast<std::int64_t>(size_of(accumulator_options(x).dtype)) *
                       (groups_ * depth_ * windows.outputs() + weight.numel());
    chunk_ = std::clamp<std::int64_t>(images().convolution_scratch_bytes() / bytes, 1, x.size(0));
  }

  /// A batched product has one batch stride, so the groups' weights are repeated for each image.
  void repeat_weights() {
    if (groups_ == 1) return;
    const Tensor flat = alias(weights_, {weights_.numel()}, {1}, weights_.state().offset);
    weights_ = empty({chunk_, flat.numel()}, flat.options());
    raw_copy(weights_, flat);
  }

  void forward(const Tensor& out, bool accumulate) const {
    const Tensor scratch = patch_scratch(x_.options());
    for_each_chunk([&](std::int64_t first, std::int64_t count) {
      gemm({.a = weights(count),
            .b = unfold(scratch, first, count),
            .c = results(out, first, count),
            .accumulate = accumulate});
    });
  }

  void input_gradient(const Tensor& dy) const {
    const Tensor scratch = patch_scratch(accumulator_options(x_));
    for_each_chunk([&](std::int64_t first, std::int64_t count) {
      gemm({.a = transposed(weights(count)), .b = results(dy, first, count), .c = patches(scratch, count)});
      images().fold(planes(x_, first, count), patches(scratch, count), windows_);
    });
  }

  /// In the accumulator dtype.
  Tensor weight_gradient(const Tensor& dy, const Shape& shape) const {
    Tensor sum = empty(shape, accumulator_options(x_));
    const Tensor scratch = patch_scratch(x_.options()), shares = empty({chunk_, sum.numel()}, sum.options());
    for_each_chunk([&](std::int64_t first, std::int64_t count) {
      gemm({.a = results(dy, first, count),
            .b = transposed(unfold(scratch, first, count)),
            .c = matrices(shares, 0, count, filters_, depth_)});
      primitives(x_).reduce(ReduceOp::sum, view_as(sum, {1, sum.numel()}), part(shares, 0, {1, count, sum.numel()}),
                            first > 0);
    });
    return sum;
  }

 private:
  ImageKernels& images() const { return backend(x_).images(); }
  void gemm(const GemmArgs& args) const { primitives(x_).gemm(args); }

  template <class Visit>
  void for_each_chunk(const Visit& visit) const {
    for (std::int64_t first = 0; first < x_.size(0); first += chunk_)
      visit(first, std::min(chunk_, x_.size(0) - first));
  }

  static View part(const Tensor& x, std::int64_t start, const Shape& shape) {
    return view(alias(x, shape, contiguous_strides(shape), x.state().offset + start));
  }
  View matrices(const Tensor& x, std::int64_t first, std::int64_t count, std::int64_t rows,
                std::int64_t columns) const {
    return part(x, first * groups_ * rows * columns, {count * groups_, rows, columns});
  }
  View planes(const Tensor& x, std::int64_t first, std::int64_t count) const {
    return matrices(x, first, count, x.size(1) / groups_, windows_.inputs());
  }
  View results(const Tensor& y, std::int64_t first, std::int64_t count) const {
    return matrices(y, first, count, filters_, windows_.outputs());
  }
  View weights(std::int64_t count) const {
    View view = matrices(weights_, 0, groups_ == 1 ? 1 : count, filters_, depth_);
    view.shape[0] = count * groups_;
    if (groups_ == 1) view.strides[0] = 0;
    return view;
  }

  Tensor patch_scratch(const TensorOptions& options) const {
    return empty({chunk_ * groups_, depth_, windows_.outputs()}, options);
  }
  View patches(const Tensor& scratch, std::int64_t count) const {
    return matrices(scratch, 0, count, depth_, windows_.outputs());
  }
  View unfold(const Tensor& scratch, std::int64_t first, std::int64_t count) const {
    images().unfold(patches(scratch, count), planes(x_, first, count), windows_);
    return patches(scratch, count);
  }

  Tensor x_, weights_;
  Windows windows_;
  std::int64_t groups_, filters_, depth_, chunk_ = 1;
};

}  // namespace

void convolve_by_patches(ConvolutionPass pass, const ConvolutionTensors& tensors, const Tensor& bias,
                         const Windows& windows) {
  const Tensor& result = tensors[pass];
  const auto dense = [&](const Tensor& x) {
    return x.is(result) && !x.is_contiguous() ? empty(x.shape(), x.options()) : raw_contiguous(x);
  };
  const Tensor x = dense(tensors[kInput]), weight = dense(tensors[kWeight]), y = dense(tensors[kOutput]);
  Patches patches(x, weight, windows);
  if (pass == kWeight) return raw_copy(result, patches.weight_gradient(y, weight.shape()));
  patches.repeat_weights();
  const Tensor& written = pass == kOutput ? y : x;
  if (pass == kOutput) {
    if (bias.defined()) raw_copy(y, over_channels(bias, y.shape()));
    patches.forward(y, bias.defined());
  } else {
    patches.input_gradient(y);
    if (bias.defined()) raw_add(x, x, over_channels(bias, x.shape()));
  }
  if (!written.is(result)) raw_copy(result, written);
}

}  // namespace retape::detail
