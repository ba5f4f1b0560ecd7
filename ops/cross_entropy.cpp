#include <algorithm>
#include <retape/core/deferral.hpp>
#include <retape/core/ordering.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/cross_entropy.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/matmul.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/row_support.hpp>
#include <retape/ops/softmax.hpp>
#include <utility>

namespace retape {
namespace {

using detail::autocast;
using detail::autocasting;
using detail::Cast;
using detail::fail;
using detail::kAnyOrder;
using detail::row_kernels;
using detail::Rows;
using detail::View;
using detail::view;
using detail::view_as;

/// Logits whose rows are padded to a multiple of this keep matrix products on their fast, aligned path.
constexpr std::int64_t kRowAlignment = 64;

bool is_soft(const Tensor& target) { return is_floating(target.dtype()); }

/// `x` is the logits, or the input of the linear layer that makes them.
void check(std::string_view name, const Tensor& x, std::int64_t classes, const Tensor& target,
           const CrossEntropyOptions& options) {
  if (x.shape()[-1] == 0) fail<ShapeError>("the last axis of {} {} is empty", name, x.shape());
  detail::check_same_device(name, x, "target", target);
  Shape of_probabilities = x.shape();
  of_probabilities[-1] = classes;
  if (target.dtype() != i64 && target.dtype() != i32 && !(is_soft(target) && target.shape() == of_probabilities))
    fail<DTypeError>("target must be class indices in i64 or i32, or floating probabilities {}, not {}{}",
                     of_probabilities, target.dtype(), target.shape());
  if (!is_soft(target) && target.shape() != detail::leading_shape(x))
    fail<ShapeError>("for {} {} the target must be {}, not {}", name, x.shape(), detail::leading_shape(x),
                     target.shape());
  const bool is_share = options.label_smoothing >= 0 && options.label_smoothing <= 1;
  if (!is_share) fail<ValueError>("label_smoothing must lie in [0, 1], but is {}", options.label_smoothing);
  if (!options.weight.defined()) return;
  detail::check_floating("the class weights", options.weight);
  detail::check_same_device(name, x, "the class weights", options.weight);
  if (options.weight.shape() != Shape{classes})
    fail<ShapeError>("the class weights must be [{}], not {}", classes, options.weight.shape());
}

void check_logits(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options) {
  detail::check_rows("logits", logits);
  check("logits", logits, logits.size(-1), target, options);
}

void check_linear(const Tensor& x, const Tensor& weight, const Tensor& target, const CrossEntropyOptions& options) {
  detail::check_rows("input", x);
  detail::check_alike("input", x, "weight", weight);
  if (weight.rank() != 2 || weight.shape()[1] != x.shape()[-1] || weight.shape()[0] == 0)
    fail<ShapeError>("input {} needs a weight [classes, {}] with at least one class, not {}", x.shape(), x.shape()[-1],
                     weight.shape());
  check("input", x, weight.size(0), target, options);
}

/// The number by which a mean multiplies the sum; undefined for other reductions.
Tensor mean_factor(const Tensor& x, const Tensor& target, const CrossEntropyOptions& options) {
  if (options.reduction != Reduction::mean || target.numel() == 0) return {};
  Tensor factor = empty({}, detail::accumulator_options(x));
  row_kernels(x).mean_factor(view(factor), view_as(target, {target.numel()}), options.ignore_index);
  return factor;
}

Tensor reduced(const Tensor& losses, Reduction reduction) {
  return reduction == Reduction::none ? losses : sum(losses);
}

/// Whether a row's loss needs a factor for each class, which the kernel does not take.
bool needs_all_classes(const Tensor& target, const CrossEntropyOptions& options) {
  return is_soft(target) || (options.weight.defined() && options.label_smoothing > 0);
}

CrossEntropyOptions unweighted_rows(const CrossEntropyOptions& options) {
  return {options.ignore_index, options.label_smoothing, Reduction::none};
}

/// The weight of each row's class, and 0 where the row is ignored.
Tensor row_weights(const Tensor& target, const CrossEntropyOptions& options, DType dtype) {
  const Tensor classes = target.to(i64), counts = classes != options.ignore_index;
  return where(counts, embedding(where(counts, classes, 0), options.weight.to(dtype).unsqueeze(1)).squeeze(-1), 0);
}

/// Reduces losses that already hold their weights. A mean over no weight at all is 0.
Tensor reduced(const Tensor& losses, const Tensor& weights, Reduction reduction) {
  if (reduction != Reduction::mean) return reduced(losses, reduction);
  const Tensor total = sum(weights);
  return sum(losses) / where(total == 0, 1, total);
}

Tensor weighted(const Tensor& losses, const Tensor& target, const CrossEntropyOptions& options) {
  const Tensor weights = row_weights(target, options, losses.dtype());
  return reduced(losses * weights, weights, options.reduction);
}

/// The loss where needs_all_classes() holds.
Tensor from_log_probabilities(const Tensor& log_p, const Tensor& target, const CrossEntropyOptions& options) {
  const double smoothing = options.label_smoothing, share = smoothing / static_cast<double>(log_p.size(-1));
  if (!is_soft(target)) {
    const Tensor classes = target.to(i64), counts = classes != options.ignore_index;
    const Tensor weights = row_weights(classes, options, log_p.dtype());
    const Tensor own = gather(log_p, -1, where(counts, classes, 0).unsqueeze(-1)).squeeze(-1);
    const Tensor all = sum(log_p * options.weight.to(log_p.dtype()), -1);
    return reduced(where(counts, own * weights * (smoothing - 1) - all * share, 0), weights, options.reduction);
  }
  Tensor factors = target.to(log_p.dtype());
  if (smoothing > 0) factors = factors * (1 - smoothing) + share;
  if (options.weight.defined()) factors = factors * options.weight.to(log_p.dtype());
  // A class that is masked with -inf and has no probability adds 0, not NaN.
  const Tensor losses = -sum(factors * where((factors != 0) | isfinite(log_p), log_p, 0), -1);
  const Tensor loss = reduced(losses, options.reduction);
  return options.reduction == Reduction::mean ? loss / std::max<std::int64_t>(losses.numel(), 1) : loss;
}

/// One upstream gradient for each row, from that of a loss with any reduction.
Tensor per_row(const Tensor& upstream, std::int64_t rows) {
  return upstream.rank() == 0 ? upstream.expand({rows}) : upstream.reshape({rows});
}

/// A tensor of x's shape with the same padding after each row, if that is small.
Tensor empty_padded_like(const Tensor& x, const Rows& rows) {
  const std::int64_t padding = rows.stride() - x.shape()[-1];
  if (padding <= 0 || padding >= kRowAlignment) return empty(x.shape(), x.options());
  Shape padded = x.shape();
  padded[-1] = rows.stride();
  const Tensor storage = empty(padded, x.options());
  return detail::alias(storage, x.shape(), storage.strides(), 0);
}

detail::CrossEntropyArgs arguments(const View& logits, const Tensor& target, const CrossEntropyOptions& options) {
  return {.logits = logits,
          .target = view_as(target, {target.numel()}),
          .ignore_index = options.ignore_index,
          .smoothing = options.label_smoothing};
}

/// Under fusion, the losses of large logits stay pending until backward. By then the user has usually dropped the
/// logits, so one kernel can compute the losses and overwrite the logits with their gradient, halving the op's memory.
class LateLosses : public std::enable_shared_from_this<LateLosses> {
 public:
  static bool pays(const Tensor& logits) {
    constexpr std::int64_t kLarge = 1 << 20;
    return logits.numel() >= kLarge && logits.device().is_gpu() && detail::fuses_reductions(logits);
  }

  Tensor defer(const Tensor& logits, const Tensor& classes, const Tensor& factor, const CrossEntropyOptions& options) {
    Tensor losses =
        detail::defer_call(classes.shape(), detail::accumulator_options(logits), {logits, classes, factor},
                           [self = shared_from_this(), options](const View& out, const std::vector<Tensor>& in) {
                             self->run(out, in, options);
                           });
    losses_ = losses.state().storage;
    return losses;
  }

  void backward(Backward& step, const CrossEntropyOptions& options) {
    const auto lock = detail::lock_fusion();  // another thread's synchronize() would compute the losses
    Tensor upstream = per_row(step.grad(), step.saved(1).numel());
    view(upstream);  // first, as the upstream gradient may depend on the losses
    std::vector<Tensor> in{step.take_saved(0), step.saved(1), step.saved(2)};
    const std::shared_ptr<detail::Storage> losses = losses_.lock();
    const bool waits = losses && losses->is_pending();
    const detail::TensorState& x = in[0].state();
    const bool is_alone = in[0].shared_state().use_count() == 1 &&
                          x.storage->references_from_recipes == (waits ? 1 : 0) && detail::claim_alone(x.storage);
    const Rows rows(in[0]);
    const bool in_place = is_alone && View(rows).data == view(in[0]).data && rows.stride() >= x.shape[-1];
    const detail::ScopedValue wanted(gradient_, in_place ? in[0] : empty_padded_like(in[0], rows)),
        times(upstream_, upstream);
    // Computing the logits may have computed the losses too.
    if (waits && losses->is_pending()) losses->data();
    else run({}, in, options);
    step.give(0, gradient_);
  }

 private:
  void run(const View& losses, const std::vector<Tensor>& in, const CrossEntropyOptions& options) const {
    const Rows rows(in[0]);
    detail::CrossEntropyArgs args = arguments(rows, in[1], options);
    args.losses = losses;
    args.factor = view(in[2]);
    args.dlogits = Rows(gradient_);
    args.upstream = view(upstream_);
    row_kernels(in[0]).cross_entropy(args);
  }

  std::weak_ptr<detail::Storage> losses_;
  Tensor gradient_, upstream_;  // only during backward
};

/// A matrix, or its transpose, as a batch of one.
View matrix(const Tensor& x, bool transposed = false) {
  return view((transposed ? x.transpose(0, 1) : x).unsqueeze(0));
}

/// Each is optional. dx has x's dtype, and dweight the accumulator's.
struct ChunkOutputs {
  Tensor losses{}, dx{}, dweight{};
};

/// An eighth of the rows, and at most kMostRows, unless that gives too few logits. Each chunk reads the weight and adds
/// to its f32 gradient, so logits that are smaller than the op's other tensors would cost time and save little memory.
std::int64_t rows_in_chunk(const Tensor& x, const Tensor& weight) {
  constexpr std::int64_t kTile = 128, kMostRows = 4096, kFewLogits = 1 << 22, kManyLogits = 1 << 25;
  const std::int64_t rows = x.size(0), classes = weight.size(0);
  const std::int64_t fewest_logits = std::clamp(x.numel() + 2 * weight.numel(), kFewLogits, kManyLogits);
  const std::int64_t wanted = std::max(std::min(rows / 8, kMostRows), fewest_logits / classes);
  return wanted >= rows ? rows : std::min(rows, std::max(wanted / kTile * kTile, kTile));
}

/// For a chunk of rows at a time: computes the logits, overwrites them with their gradient, and multiplies that into dx
/// and dweight. x is [rows, width] with rows > 0; the target is [rows]. `factor` and `upstream` are as in
/// CrossEntropyArgs.
void run_in_chunks(const Tensor& x, const Tensor& weight, const Tensor& target, const Tensor& factor,
                   const Tensor& upstream, const CrossEntropyOptions& options, const ChunkOutputs& out) {
  const std::int64_t rows = x.size(0), classes = weight.size(0), chunk = rows_in_chunk(x, weight);
  const std::int64_t stride = (classes + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
  const Tensor buffer = empty({chunk, stride}, x.options()).slice(1, 0, classes);

  detail::Primitives& primitives = detail::primitives(x);
  for (std::int64_t first = 0; first < rows; first += chunk) {
    const std::int64_t last = std::min(first + chunk, rows);
    const auto part = [&](const Tensor& whole) { return whole.defined() ? whole.slice(0, first, last) : whole; };
    const Tensor logits = buffer.slice(0, 0, last - first);
    primitives.gemm({.a = matrix(part(x)), .b = matrix(weight, true), .c = matrix(logits)});

    detail::CrossEntropyArgs args = arguments(view(logits), part(target), options);
    args.losses = view(part(out.losses));
    args.factor = view(factor);
    args.upstream = view(part(upstream));
    if (out.dx.defined() || out.dweight.defined()) args.dlogits = args.logits;
    row_kernels(x).cross_entropy(args);

    if (out.dx.defined()) primitives.gemm({.a = matrix(logits), .b = matrix(weight), .c = matrix(part(out.dx))});
    if (out.dweight.defined())
      primitives.gemm(
          {.a = matrix(logits, true), .b = matrix(part(x)), .c = matrix(out.dweight), .accumulate = first > 0});
  }
}

/// x as a contiguous [rows, width] with no history. Matrix products want plain strides even on axes of size one.
Tensor dense_matrix(const Tensor& x) {
  const Tensor dense = detail::raw_contiguous(x);
  const std::int64_t width = x.shape()[-1];
  return detail::alias(dense, {x.numel() / width, width}, {width, 1}, dense.state().offset);
}

ChunkOutputs empty_gradients(const Tensor& x, const Tensor& weight, bool for_x, bool for_weight) {
  return {.dx = for_x ? empty(x.shape(), x.options()) : Tensor{},
          .dweight = for_weight ? empty(weight.shape(), detail::accumulator_options(weight)) : Tensor{}};
}

void give_scaled(Backward& step, std::size_t input, const Shape& shape, const TensorOptions& options,
                 const Tensor& values, const Tensor& factor) {
  if (!step.needs(input)) return;
  detail::InputGradient gradient(step, input, shape, options);
  if (values.defined()) row_kernels(values).scale(gradient.sink(), view(values), view(factor));
  else gradient.set_zero();
  gradient.deliver();
}

/// Autocast for the product alone: probabilities as targets keep their precision.
Tensor with_narrow_factors(decltype(linear_cross_entropy)& op, const Tensor& x, const Tensor& weight,
                           const Tensor& target, const CrossEntropyOptions& options) {
  return autocast(Cast::narrow, [&](const Tensor& a, const Tensor& b) { return op(a, b, target, options); }, x, weight);
}

/// The backward of linear_cross_entropy under create_graph, the only pass that reads the op's inputs again. They are
/// kept here and not saved on the tape, so that a write to them does not make an ordinary backward pass throw.
class LinearTwin {
 public:
  explicit LinearTwin(std::initializer_list<Tensor> inputs) {
    for (const Tensor& x : inputs) {
      inputs_.push_back(detail::alias(x));
      versions_.push_back(x.state().storage->version);
    }
  }

  void differentiate(Backward& step, const CrossEntropyOptions& options) const {
    for (std::size_t i = 0; i < inputs_.size(); ++i)
      if (inputs_[i].state().storage->version != versions_[i])
        fail<AutogradError>("input {} {} was modified in place after the forward pass", i, inputs_[i].shape());
    step.differentiate(inputs_, [&](const std::vector<Tensor>& in) {
      return std::vector{naive::linear_cross_entropy(in[0], in[1], in[2], options)};
    });
  }

 private:
  std::vector<Tensor> inputs_;
  std::vector<std::uint64_t> versions_;
};

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options) {
  if (detail::modes().naive) return naive::cross_entropy(logits, target, options);
  const detail::OpScope scope("cross_entropy");
  check_logits(logits, target, options);
  if (needs_all_classes(target, options))
    return from_log_probabilities(log_softmax(detail::widened(logits)), target, options);
  if (options.weight.defined())
    return weighted(cross_entropy(logits, target, unweighted_rows(options)), target, options);

  const Tensor classes = detail::raw_contiguous(target.to(i64)), factor = mean_factor(logits, classes, options);
  const bool is_trained = needs_grad(logits) && options.reduction != Reduction::none;
  Tensor losses, presumed;
  std::shared_ptr<LateLosses> late;
  if (is_trained && LateLosses::pays(logits)) {
    late = std::make_shared<LateLosses>();
    losses = late->defer(logits, classes, factor, options);
  } else {
    // A scalar loss nearly always gets an upstream gradient of 1. So forward writes the logits' gradient for that case,
    // `presumed`, while each row is in cache or registers.
    losses = empty(target.shape(), detail::accumulator_options(logits));
    const Rows rows(logits);
    if (is_trained) presumed = empty_padded_like(logits, rows);
    if (losses.numel() > 0) {
      detail::CrossEntropyArgs args = arguments(rows, classes, options);
      args.losses = view(losses);
      args.dlogits = Rows(presumed);
      args.factor = view(factor);
      row_kernels(logits).cross_entropy(args);
    }
  }
  const Tensor loss = reduced(losses, options.reduction);

  record(
      "cross_entropy", {logits}, {loss}, {logits, classes, factor, presumed},
      [options, late](Backward& step) {
        const Tensor& x = step.saved(0);
        const auto twin = [&](const std::vector<Tensor>& in) {
          return std::vector{naive::cross_entropy(in[0], in[1], options)};
        };
        if (step.creates_graph()) return step.differentiate({x, step.saved(1)}, twin);
        if (late) return late->backward(step, options);
        const Rows x_rows(x);
        detail::CrossEntropyArgs args = arguments(x_rows, step.saved(1), options);
        Tensor dx = step.take_saved(3);
        args.presumed_unit = dx.defined();
        if (!dx.defined()) dx = empty_padded_like(x, x_rows);
        if (dx.numel() > 0) {
          const Tensor upstream = per_row(step.grad(), args.target.shape[0]);
          args.dlogits = Rows(dx);
          args.factor = view(step.saved(2));
          args.upstream = view(upstream);
          row_kernels(x).cross_entropy(args);
        }
        step.give(0, std::move(dx));
      },
      kAnyOrder);
  return loss;
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& target,
                            const CrossEntropyOptions& options) {
  if (autocasting()) return with_narrow_factors(linear_cross_entropy, x, weight, target, options);
  if (detail::modes().naive) return naive::linear_cross_entropy(x, weight, target, options);
  const detail::OpScope scope("linear_cross_entropy");
  check_linear(x, weight, target, options);
  if (needs_all_classes(target, options)) return cross_entropy(linear(x, weight), target, options);
  if (options.weight.defined())
    return weighted(linear_cross_entropy(x, weight, target, unweighted_rows(options)), target, options);

  const std::int64_t rows = target.numel();
  const Tensor inputs = dense_matrix(x), weights = dense_matrix(weight);
  const Tensor classes = detail::raw_contiguous(target.to(i64)).reshape({rows});
  // In f16, the mean's 1 / count is applied last: before the loss scale, it would make the gradients underflow.
  Tensor early_factor = mean_factor(x, classes, options), late_factor;
  if (x.dtype() == f16) std::swap(early_factor, late_factor);
  // A scalar loss computes its gradients now, and backward only scales them. Per-row losses recompute their logits.
  const bool separate = options.reduction == Reduction::none;
  ChunkOutputs out;
  if (!separate && rows > 0) out = empty_gradients(inputs, weights, needs_grad(x), needs_grad(weight));
  const Tensor losses = empty(target.shape(), detail::accumulator_options(x));
  out.losses = losses.reshape({rows});
  if (rows > 0) run_in_chunks(inputs, weights, classes, early_factor, {}, options, out);
  Tensor loss = reduced(losses, options.reduction);
  if (late_factor.defined()) loss = loss * late_factor;

  const auto saved = separate ? std::vector{inputs, weights, classes} : std::vector{out.dx, out.dweight, late_factor};
  record(
      "linear_cross_entropy", {x, weight}, {loss}, saved,
      [options, rows, x_shape = x.shape(), weight_shape = weight.shape(), type = x.options(),
       twin = LinearTwin({x, weight, target})](Backward& step) {
        if (step.creates_graph()) return twin.differentiate(step, options);
        ChunkOutputs gradients;
        Tensor scale = step.grad();
        if (options.reduction != Reduction::none) {
          gradients = {.dx = step.take_saved(0), .dweight = step.saved(1)};
          if (step.saved(2).defined()) scale = scale * step.saved(2);
        } else if (rows > 0) {
          gradients = empty_gradients(step.saved(0), step.saved(1), step.needs(0), step.needs(1));
          run_in_chunks(step.saved(0), step.saved(1), step.saved(2), {}, per_row(scale, rows), options, gradients);
          scale = detail::raw_full({}, 1, scale.options());
        }
        if (gradients.dx.defined() && step.needs(0)) {
          row_kernels(scale).scale({view(gradients.dx), false}, view(gradients.dx), view(scale));
          step.give(0, std::exchange(gradients.dx, {}).reshape(x_shape));
        } else {
          give_scaled(step, 0, x_shape, type, {}, scale);
        }
        give_scaled(step, 1, weight_shape, type, gradients.dweight, scale);
      },
      kAnyOrder);
  return loss;
}

Tensor naive::cross_entropy(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options) {
  const detail::OpScope scope("cross_entropy");
  check_logits(logits, target, options);
  const Tensor log_p = naive::log_softmax(detail::widened(logits));
  if (needs_all_classes(target, options)) return from_log_probabilities(log_p, target, options);
  const Tensor classes = target.to(i64), counts = classes != options.ignore_index;
  Tensor losses = -gather(log_p, -1, where(counts, classes, 0).unsqueeze(-1)).squeeze(-1);
  if (const double smoothing = options.label_smoothing; smoothing > 0)
    losses = losses * (1 - smoothing) - mean(log_p, -1) * smoothing;
  losses = where(counts, losses, 0);
  if (options.weight.defined()) return weighted(losses, classes, options);
  const Tensor loss = reduced(losses, options.reduction);
  return options.reduction == Reduction::mean ? loss / maximum(sum(counts), 1).to(loss.dtype()) : loss;
}

Tensor naive::linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& target,
                                   const CrossEntropyOptions& options) {
  if (autocasting()) return with_narrow_factors(naive::linear_cross_entropy, x, weight, target, options);
  const detail::OpScope scope("linear_cross_entropy");
  check_linear(x, weight, target, options);
  return naive::cross_entropy(linear(x, weight), target, options);
}

}  // namespace retape
