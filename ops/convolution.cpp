// A convolution is the product of its weight with the input's patches, which are built a few images at a time.

#include <algorithm>
#include <retape/ops/support.hpp>
#include <retape/ops/windows.hpp>
#include <utility>

namespace retape {
namespace {

using detail::accumulator_options;
using detail::View;

View transposed(View matrices) {
  std::swap(matrices.shape[1], matrices.shape[2]);
  std::swap(matrices.strides[1], matrices.strides[2]);
  return matrices;
}

/// One pass over contiguous tensors, none of them empty. Each group of each image is one matrix product.
class Convolution {
 public:
  Convolution(const Tensor& x, const Tensor& weight, const detail::Windows& windows)
      : x_(x),
        weights_(weight),
        windows_(windows),
        groups_(x.size(1) / weight.size(1)),
        filters_(weight.size(0) / groups_),
        depth_(weight.numel() / weight.size(0)) {
    const auto bytes = static_cast<std::int64_t>(size_of(accumulator_options(x).dtype)) *
                       (groups_ * depth_ * windows.outputs() + weight.numel());
    chunk_ = std::clamp<std::int64_t>(images().convolution_scratch_bytes() / bytes, 1, x.size(0));
    if (groups_ == 1) return;
    // A batched product has one batch stride, so the groups' weights are repeated for each image.
    weights_ = empty({chunk_, weight.numel()}, weight.options());
    detail::raw_copy(weights_, detail::alias(weight, {weight.numel()}, {1}, weight.state().offset));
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

  Tensor input_gradient(const Tensor& dy) const {
    Tensor dx = empty(x_.shape(), x_.options());
    const Tensor scratch = patch_scratch(accumulator_options(x_));
    for_each_chunk([&](std::int64_t first, std::int64_t count) {
      gemm({.a = transposed(weights(count)), .b = results(dy, first, count), .c = patches(scratch, count)});
      images().fold(planes(dx, first, count), patches(scratch, count), windows_);
    });
    return dx;
  }

  /// In the accumulator dtype.
  Tensor weight_gradient(const Tensor& dy, const Shape& shape) const {
    Tensor sum = empty(shape, accumulator_options(x_));
    const Tensor scratch = patch_scratch(x_.options()), shares = empty({chunk_, sum.numel()}, sum.options());
    for_each_chunk([&](std::int64_t first, std::int64_t count) {
      gemm({.a = results(dy, first, count),
            .b = transposed(unfold(scratch, first, count)),
            .c = matrices(shares, 0, count, filters_, depth_)});
      detail::primitives(x_).reduce(detail::ReduceOp::sum, detail::view_as(sum, {1, sum.numel()}),
                                    part(shares, 0, {1, count, sum.numel()}), first > 0);
    });
    return sum;
  }

 private:
  detail::ImageKernels& images() const { return detail::backend(x_).images(); }
  void gemm(const detail::GemmArgs& args) const { detail::primitives(x_).gemm(args); }

  template <class Visit>
  void for_each_chunk(const Visit& visit) const {
    for (std::int64_t first = 0; first < x_.size(0); first += chunk_)
      visit(first, std::min(chunk_, x_.size(0) - first));
  }

  static View part(const Tensor& x, std::int64_t start, const Shape& shape) {
    return detail::view(detail::alias(x, shape, detail::contiguous_strides(shape), x.state().offset + start));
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
  detail::Windows windows_;
  std::int64_t groups_, filters_, depth_, chunk_ = 1;
};

/// In the accumulator dtype.
Tensor bias_gradient(const Tensor& dy) {
  const std::int64_t batch = dy.size(0), channels = dy.size(1), planes = batch * channels;
  if (planes == 0) return detail::raw_full({channels}, 0, accumulator_options(dy));
  const Tensor plane_sums = empty({planes, 1}, accumulator_options(dy));
  Tensor sum = empty({channels}, accumulator_options(dy));
  detail::Primitives& primitives = detail::primitives(dy);
  primitives.reduce(detail::ReduceOp::sum, detail::view(plane_sums),
                    detail::view_as(dy, {planes, dy.numel() / planes, 1}), false);
  primitives.reduce(detail::ReduceOp::sum, detail::view_as(sum, {1, channels}),
                    detail::view_as(plane_sums, {1, batch, channels}), false);
  return sum;
}

void convolution_backward(Backward& step, const detail::Windows& windows) {
  const Tensor& x = step.saved(0);
  const Tensor& weight = step.saved(1);
  const Tensor dy = detail::raw_contiguous(step.grad());
  const auto rounded = [&](const Tensor& sum) {
    return sum.dtype() == x.dtype() ? sum : detail::raw_clone(sum, x.options());
  };
  if (step.needs(2)) step.give(2, rounded(bias_gradient(dy)));
  if (x.numel() == 0 || weight.numel() == 0) {
    step.give(0, detail::raw_full(x.shape(), 0, x.options()));
    step.give(1, detail::raw_full(weight.shape(), 0, x.options()));
    return;
  }
  const Convolution convolution(x, weight, windows);
  if (step.needs(0)) step.give(0, convolution.input_gradient(dy));
  if (step.needs(1)) step.give(1, rounded(convolution.weight_gradient(dy, weight.shape())));
}

void check_parameters(const Tensor& x, const Tensor& weight, const Tensor& bias, std::int64_t groups) {
  detail::check_alike("input", x, "weight", weight);
  if (weight.rank() != x.rank()) {
    detail::fail<ShapeError>("weight {} must have {} axes, like input {}", weight.shape(), x.rank(), x.shape());
  }
  if (groups < 1) detail::fail<ValueError>("groups is {}, and must be positive", groups);
  if (x.size(1) % groups != 0 || x.size(1) / groups != weight.size(1)) {
    detail::fail<ShapeError>("input {} has {} channels, weight {} needs {} in each of {} group(s)", x.shape(),
                             x.size(1), weight.shape(), weight.size(1), groups);
  }
  if (weight.size(0) % groups != 0) {
    detail::fail<ShapeError>("the {} filters of weight {} do not divide into {} groups", weight.size(0), weight.shape(),
                             groups);
  }
  if (!bias.defined()) return;
  detail::check_alike("input", x, "bias", bias);
  if (bias.shape() != Shape{weight.size(0)}) {
    detail::fail<ShapeError>("bias is {}, weight {} needs [{}]", bias.shape(), weight.shape(), weight.size(0));
  }
}

Tensor convolve(std::string_view name, int axes, const Tensor& x, const Tensor& weight, const Tensor& bias,
                const Conv2dOptions& options) {
  const detail::OpScope scope(name);
  detail::check_image(x, axes);
  check_parameters(x, weight, bias, options.groups);
  const detail::Windows windows =
      detail::plan_windows(x, {weight.size(-2), weight.size(-1)}, options.stride, options.padding, options.dilation);
  const Tensor dense_x = detail::raw_contiguous(x), dense_weight = detail::raw_contiguous(weight);
  const Shape shape = detail::swept_shape(x, weight.size(0), windows);
  const bool has_products = x.numel() > 0 && weight.numel() > 0;
  Tensor out = has_products ? empty(shape, x.options()) : detail::raw_full(shape, 0, x.options());
  if (bias.defined()) {
    Shape strides{0, bias.strides()[0], 0};
    if (axes == 2) strides.push_back(0);
    detail::raw_copy(out, detail::alias(bias, shape, strides, bias.state().offset));
  }
  if (has_products) Convolution(dense_x, dense_weight, windows).forward(out, bias.defined());
  record(name, {x, weight, bias}, {out}, {dense_x, dense_weight},
         [windows](Backward& step) { convolution_backward(step, windows); });
  return out;
}

}  // namespace

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv1dOptions& options) {
  return convolve("conv1d", 1, x, weight, bias, {options.stride, options.padding, options.dilation, options.groups});
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv2dOptions& options) {
  return convolve("conv2d", 2, x, weight, bias, options);
}

}  // namespace retape
