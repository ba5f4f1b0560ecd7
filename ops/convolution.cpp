// A convolution, its input's gradient and its weight's gradient are linear in each of their two operands, so the
// backward of each is the other two. One op therefore serves all three passes, and gradients of any order.

#include <retape/core/memory_order.hpp>
#include <retape/core/ordering.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/convolution.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/support.hpp>
#include <utility>
#include <vector>

namespace retape {
namespace {

using namespace detail;

/// What the passes of one convolution have in common.
struct Convolution {
  std::string_view name;
  std::array<Shape, 3> shapes;  // indexed like ConvolutionTensors
  Windows windows;
  bool channels_last = false;  // the memory order of the images that the passes write
  bool naive = modes().naive;

  bool has_products() const { return shapes[kInput].numel() > 0 && shapes[kWeight].numel() > 0; }
};

/// A signal counts as an image of height 1.
View as_image(View x) {
  if (x.shape.rank() == 4) return x;
  x.strides.insert(2, x.shape[2] * x.strides[2]);
  x.shape.insert(2, 1);
  return x;
}

/// tensors[operand] in the order in which the device's kernel reads it.
Tensor in_kernel_order(const Convolution& convolution, const ConvolutionTensors& tensors, ConvolutionPass operand) {
  const Tensor& x = tensors[operand];
  if (convolution.naive || !convolution.has_products() || !x.defined() || x.strides()[1] == 1) return x;
  const auto outline = [&](ConvolutionPass pass) {
    return as_image({nullptr, x.dtype(), convolution.shapes[pass], contiguous_strides(convolution.shapes[pass])});
  };
  ImageKernels& kernels = backend(x).images();
  if (!kernels.wants_channels_last(
          {.x = outline(kInput), .weight = outline(kWeight), .y = outline(kOutput), .windows = convolution.windows},
          operand))
    return x;
  Tensor copy = new_tensor(x.shape(), channels_last_strides(x.shape()), x.options());
  kernels.copy_to_channels_last(as_image(view(copy)), as_image(view(x)));
  return copy;
}

/// Writes tensors[pass], or with `accumulate` adds to it.
void compute(const Convolution& convolution, ConvolutionPass pass, ConvolutionTensors tensors, const Tensor& bias = {},
             bool accumulate = false) {
  const Tensor result = tensors[pass];
  if (result.numel() == 0) return;
  if (!convolution.has_products()) {
    if (bias.defined()) raw_copy(result, over_channels(bias, result.shape()));
    else if (!accumulate) raw_fill(result, 0);
    return;
  }
  const Tensor dense_bias = raw_contiguous(bias);
  if (!convolution.naive && backend(result).images().convolve(
                                {pass, as_image(view(tensors[kInput])), as_image(view(tensors[kWeight])),
                                 as_image(view(tensors[kOutput])), view(dense_bias), convolution.windows, accumulate}))
    return;
  if (!convolution.naive) context().kernel = "convolution-patches";
  if (accumulate) tensors[pass] = empty(result.shape(), accumulator_options(result));
  convolve_by_patches(pass, tensors, bias, convolution.windows);
  if (accumulate)
    raw_copy(result, raw_binary(BinaryOp::add, {raw_convert(result, tensors[pass].dtype())}, {tensors[pass]}));
}

Tensor empty_result(const Convolution& convolution, ConvolutionPass pass, const TensorOptions& options) {
  const Shape& shape = convolution.shapes[pass];
  return convolution.channels_last && pass != kWeight ? empty_channels_last(shape, options) : empty(shape, options);
}

/// Sums dy over all axes but the channels, in an order that needs no transposing copy.
Tensor bias_gradient(const Tensor& dy) {
  if (is_channels_last(dy))
    return dy.rank() == 3 ? sum(dy.transpose(1, 2), {0, 1}) : sum(dy.permute({0, 2, 3, 1}), {0, 1, 2});
  if (needs_grad(dy)) return dy.rank() == 3 ? sum(dy, {0, 2}) : sum(dy, {0, 2, 3});
  Shape planes = dy.shape();
  for (int axis = 2; axis < dy.rank(); ++axis) planes[axis] = 1;
  return sum(raw_reduce(ReduceOp::sum, dy, planes, accumulator_dtype(dy.dtype())), 0).flatten().to(dy.dtype());
}

void backward(Backward& step, const Convolution& convolution, ConvolutionPass pass);

/// The recorded op. operands[pass] is ignored.
Tensor run_pass(const Convolution& convolution, ConvolutionPass pass, ConvolutionTensors operands,
                const Tensor& bias = {}) {
  operands[pass] = {};
  const Tensor ordered_weight = in_kernel_order(convolution, operands, kWeight);
  ConvolutionTensors tensors{operands[kInput], ordered_weight, operands[kOutput]};
  tensors[pass] = empty_result(convolution, pass, operands[pass == kInput ? kOutput : kInput].options());
  compute(convolution, pass, tensors, bias);

  // An operand is read only for the other operand's gradient.
  std::vector<Tensor> saved(4);
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (i != pass && needs_grad(operands[3 - pass - i])) saved[i] = operands[i];
  }
  if (saved[kWeight].defined()) saved[3] = ordered_weight;
  record(
      convolution.name, {operands[kInput], operands[kWeight], operands[kOutput], bias}, {tensors[pass]}, saved,
      [convolution, pass](Backward& step) { backward(step, convolution, pass); }, kAnyOrder);
  return tensors[pass];
}

void backward(Backward& step, const Convolution& convolution, ConvolutionPass pass) {
  ConvolutionTensors operands{step.saved(kInput), step.saved(kWeight), step.saved(kOutput)};
  operands[pass] = step.grad();
  if (step.creates_graph()) {
    for (const ConvolutionPass other : {kInput, kWeight, kOutput}) {
      if (step.needs(other)) step.give(other, run_pass(convolution, other, operands));
    }
    if (step.needs(3)) step.give(3, bias_gradient(step.grad()));
    return;
  }
  const TensorOptions options = step.grad().options();
  operands[pass] = in_kernel_order(convolution, operands, pass);
  if (pass != kWeight) operands[kWeight] = step.saved(3);
  if (step.needs(kWeight)) {
    BackgroundWork background;  // nothing in a backward pass waits for the weight's gradient
    background.offer({operands[kInput], operands[kOutput]});
    InputGradient gradient(step, kWeight, convolution.shapes[kWeight], options, Accumulation::any_width);
    compute(convolution, kWeight, {operands[kInput], gradient.tensor(), operands[kOutput]}, {}, gradient.accumulates());
    gradient.deliver();
  }
  for (const ConvolutionPass image : {kInput, kOutput}) {
    if (!step.needs(image)) continue;
    ConvolutionTensors tensors = operands;
    tensors[image] = empty_result(convolution, image, options);
    compute(convolution, image, tensors);
    step.give(image, std::move(tensors[image]));
  }
  if (step.needs(3)) step.give(3, bias_gradient(step.grad()));
}

void check_operands(const Tensor& x, int axes, const Tensor& weight, std::int64_t groups) {
  check_image(x, axes);
  check_alike("input", x, "weight", weight);
  if (weight.rank() != x.rank())
    fail<ShapeError>("weight {} must have {} axes, like input {}", weight.shape(), x.rank(), x.shape());
  if (groups < 1) fail<ValueError>("groups is {}, and must be positive", groups);
  if (weight.size(0) % groups != 0)
    fail<ShapeError>("the {} filters of weight {} do not divide into {} groups", weight.size(0), weight.shape(),
                     groups);
}

void check_bias(const Tensor& bias, const Tensor& x, const Tensor& weight, std::int64_t channels) {
  if (!bias.defined()) return;
  check_alike("input", x, "bias", bias);
  if (bias.shape() != Shape{channels})
    fail<ShapeError>("bias is {}, weight {} needs [{}]", bias.shape(), weight.shape(), channels);
}

Tensor convolve(std::string_view name, int axes, const Tensor& x, const Tensor& weight, const Tensor& bias,
                const Conv2dOptions& options) {
  if (autocasting()) return autocast(Cast::narrow, convolve, name, axes, x, weight, bias, options);
  const OpScope scope(name);
  check_operands(x, axes, weight, options.groups);
  if (x.size(1) % options.groups != 0 || x.size(1) / options.groups != weight.size(1)) {
    fail<ShapeError>("input {} has {} channels, weight {} needs {} in each of {} group(s)", x.shape(), x.size(1),
                     weight.shape(), weight.size(1), options.groups);
  }
  check_bias(bias, x, weight, weight.size(0));
  const Windows windows =
      plan_windows(x, {weight.size(-2), weight.size(-1)}, options.stride, options.padding, options.dilation);
  const Shape shape = swept_shape(x, weight.size(0), windows);
  return run_pass({name, {x.shape(), weight.shape(), shape}, windows, is_channels_last(x)}, kOutput, {x, weight, {}},
                  bias);
}

Tensor convolve_transposed(std::string_view name, int axes, const Tensor& x, const Tensor& weight, const Tensor& bias,
                           const ConvTranspose2dOptions& options) {
  if (autocasting()) return autocast(Cast::narrow, convolve_transposed, name, axes, x, weight, bias, options);
  const OpScope scope(name);
  check_operands(x, axes, weight, options.groups);
  if (x.size(1) != weight.size(0))
    fail<ShapeError>("input {} has {} channels, weight {} needs {}", x.shape(), x.size(1), weight.shape(),
                     weight.size(0));
  check_sizes({options.groups, weight.size(1)});
  const Windows windows = plan_transposed_windows(x, {weight.size(-2), weight.size(-1)}, options);
  Shape shape{x.size(0), options.groups * weight.size(1), windows.x.inputs};
  if (axes == 2) shape.insert(2, windows.y.inputs);
  check_bias(bias, x, weight, shape[1]);
  return run_pass({name, {shape, weight.shape(), x.shape()}, windows, is_channels_last(x)}, kInput,
                  {Tensor{}, weight, x}, bias);
}

}  // namespace

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv1dOptions& options) {
  return convolve("conv1d", 1, x, weight, bias, {options.stride, options.padding, options.dilation, options.groups});
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv2dOptions& options) {
  return convolve("conv2d", 2, x, weight, bias, options);
}

Tensor naive::conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv2dOptions& options) {
  const NaiveOps naive;
  return retape::conv2d(x, weight, bias, options);
}

Tensor adl_barrier::conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                     const ConvTranspose1dOptions& options) {
  return convolve_transposed(
      "conv_transpose1d", 1, x, weight, bias,
      {options.stride, options.padding, options.output_padding, options.dilation, options.groups});
}

Tensor adl_barrier::conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                     const ConvTranspose2dOptions& options) {
  return convolve_transposed("conv_transpose2d", 2, x, weight, bias, options);
}

}  // namespace retape
