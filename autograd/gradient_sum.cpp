#include <algorithm>
#include <retape/autograd/gradient_sum.hpp>
#include <retape/core/context.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/raw.hpp>
#include <utility>

namespace retape::detail {
namespace {

// The tape lies below ops/, so it has a cast and an addition of its own. They record only under create_graph.

Tensor converted(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  Tensor y = raw_convert(x, dtype);
  if (needs_grad(x))
    record("to", {x}, {y}, {}, [from = x.dtype()](Backward& step) { step.give(0, converted(step.grad(), from)); },
           {.higher_order = true});
  return y;
}

void give_to_both(Backward& step) {
  step.give(0, step.grad());
  step.give(1, step.grad());
}

Tensor added(const Tensor& a, const Tensor& b) {
  Tensor y = raw_binary(BinaryOp::add, {a}, {b});
  if (needs_grad(a) || needs_grad(b)) record("add", {a, b}, {y}, {}, give_to_both, {.higher_order = true});
  return y;
}

void add_in_place(const Tensor& sum, const Tensor& term) {
  mark_written(sum);
  raw_add(sum, sum, term);
}

/// A graph that adds to a 16-bit gradient in place is accurate only if that gradient is zero when it is replayed.
void assume_zero_at_replay(const AutogradState& leaf) {
  if (leaf.grad_arrived()) require_uncaptured_run();  // which allocates the running sum
  else assume_zeroed(leaf.grad.state().storage, leaf.zeroed_version);
}

/// Adds to the leaf's f32 running sum, and rounds the result into grad. Anyone may have written to grad since the last
/// pass, even a replayed graph, which the host does not see. So an element of the sum that no longer rounds to grad's
/// element is stale, and is reset from grad.
void add_to_running_sum(const AutogradState& leaf, const Tensor& gradient) {
  const Tensor &grad = leaf.grad, &running = leaf.running_sum;
  const Tensor is_current = raw_compare(CompareOp::eq, converted(running, grad.dtype()), {grad});
  const Tensor total = added(raw_where(is_current, {running}, {converted(grad, f32)}, f32), converted(gradient, f32));
  mark_written(running);
  raw_copy(running, total);
  mark_written(grad);
  raw_copy(grad, running);
}

void store(AutogradState& leaf, Tensor gradient) {
  if (leaf.running_sum.defined()) return add_to_running_sum(leaf, gradient);
  if (leaf.grad.defined()) return add_in_place(leaf.grad, gradient);
  if (!leaf.made_in_step) forbid_in_capture("a leaf got its first gradient, which later steps would have to add to");
  const bool fills_storage = gradient.state().storage->bytes() == gradient.numel() * size_of(gradient.dtype());
  leaf.grad = is_private(gradient) && fills_storage ? std::move(gradient) : raw_clone(gradient, gradient.options());
  leaf.grad.state().autograd = mark(Cut::plain_gradient);
}

}  // namespace

bool is_private(const Tensor& x) {
  return x.defined() && x.shared_state().use_count() == 1 && x.is_contiguous() && claim_alone(x.state().storage);
}

void GradientSum::continue_in(const Tensor& grad) {
  total_ = grad;
  in_leaf_ = true;
}

bool GradientSum::may_write(const Tensor& sum) const {
  return (in_leaf_ && sum.is(total_)) || (!modes().grad && is_private(sum));
}

void GradientSum::add(Tensor gradient) {
  const bool is_wide = next_is_wide(gradient.dtype());
  ++terms_;
  if (is_wide) gradient = converted(gradient, f32);
  Tensor& sum = is_wide ? wide_ : total_;
  if (!sum.defined()) {
    sum = std::move(gradient);
  } else if (fusing(sum.device(), sum.numel()) && !in_leaf_) {
    sum = added(sum, gradient);  // unlike a write, this can join the kernel that computes the terms
  } else if (may_write(sum)) {
    add_in_place(sum, gradient);
  } else if (may_write(gradient)) {
    add_in_place(gradient, sum);
    sum = std::move(gradient);
  } else {
    sum = added(sum, gradient);
  }
}

Tensor GradientSum::accumulator(const TensorType& type, Accumulation kind) {
  const bool is_wide = kind != Accumulation::slice && next_is_wide(type.options.dtype);
  if (modes().grad || (is_wide && kind == Accumulation::own_dtype)) return {};
  if (is_wide && !wide_.defined()) wide_ = raw_full(type.shape, 0, {f32, type.options.device});
  const Tensor& sum = is_wide ? wide_ : total_;
  if (!may_write(sum)) return {};
  if (kind != Accumulation::slice) ++terms_;
  mark_written(sum);
  return sum;
}

Tensor GradientSum::take() {
  Tensor total = std::exchange(total_, {});
  if (!wide_.defined()) return total;
  const Tensor whole = added(converted(total, f32), std::exchange(wide_, {}));
  if (!in_leaf_) return converted(whole, total.dtype());
  mark_written(total);
  raw_copy(total, whole);
  return total;
}

GradientSum begin_leaf_sum(AutogradState& leaf) {
  GradientSum sum;
  if (!leaf.grad.defined()) return sum;
  // Only accumulating a 16-bit grad over several passes needs the f32 running sum. A pass that adds to zeros has none.
  if (size_of(leaf.grad.dtype()) == 2) {
    Tensor& running = leaf.running_sum;
    if (is_capturing()) {
      if (!running.defined()) assume_zero_at_replay(leaf);
    } else if (!leaf.grad_arrived()) {
      if (is_private(running)) running = {};  // otherwise a graph uses it
    } else if (!running.defined()) {
      running = raw_clone(leaf.grad, {f32, leaf.grad.device()});
    }
  }
  if (!leaf.running_sum.defined() && !modes().grad) sum.continue_in(leaf.grad);
  return sum;
}

void end_leaf_sum(const std::shared_ptr<AutogradState>& leaf, GradientSum& sum) {
  Tensor gradient = sum.take();
  if (!gradient.defined() || sum.is_in_leaf()) return;
  if (!modes().grad) return store(*leaf, std::move(gradient));

  store(*leaf, alias(gradient));
  // The history leads back to the leaf's AutogradState, so only the leaf's handle can own it without a cycle.
  if (const std::shared_ptr<TensorState> handle = leaf->leaf.lock()) {
    const Tensor whole = alias(leaf->grad), earlier(handle->grad_with_history);
    record("grad", {earlier, differentiable(gradient, leaf)}, {whole}, {}, give_to_both, {.higher_order = true});
    handle->grad_with_history = whole.shared_state();
  }
}

Tensor differentiable(const Tensor& gradient, const std::shared_ptr<AutogradState>& source) {
  if (gradient.requires_grad()) return gradient;
  const ScopedValue recording(modes().grad, true);
  Tensor result = alias(gradient);
  record("constant", {stand_in(source)}, {result}, {},
         [](Backward& step) { step.give(0, raw_full(step.grad().shape(), 0, step.grad().options())); },
         {.higher_order = true});
  return result;
}

}  // namespace retape::detail
