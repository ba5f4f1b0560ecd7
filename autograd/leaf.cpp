#include <retape/autograd/graph.hpp>
#include <retape/autograd/leaf.hpp>
#include <retape/autograd/tape.hpp>
#include <retape/core/check.hpp>
#include <retape/core/memory_order.hpp>
#include <retape/core/ordering.hpp>
#include <utility>

namespace retape {
namespace detail {
namespace {

AutogradState& leaf_state(const Tensor& leaf, std::string_view action) {
  if (!is_leaf(leaf))
    fail<AutogradError>("{}: tensor {} is the result of {}, not a leaf{}", action, leaf.shape(),
                        leaf.state().autograd->record->name, action == "grad" ? "; ask gradients() for it" : "");
  std::shared_ptr<AutogradState>& state = leaf.state().autograd;
  if (!state || state->cut != Cut::none)
    state = std::make_shared<AutogradState>(AutogradState{.type = {leaf.shape(), leaf.options()},
                                                          .leaf = leaf.shared_state(),
                                                          .wanted = false,
                                                          .made_in_step = is_in_step()});
  return *state;
}

void abandon(const Tensor& x) {
  if (x.defined()) x.state().storage->abandoned = true;
}

}  // namespace

bool is_leaf(const Tensor& x) { return !x.state().autograd || !x.state().autograd->record; }

void replace_data(const Tensor& leaf, const Tensor& data) {
  AutogradState& autograd = leaf_state(leaf, "to");
  if (leaf.state().storage != data.state().storage) abandon(leaf);
  abandon(std::exchange(autograd.grad, {}));
  autograd.zeroed_version.reset();
  autograd.running_sum = {};
  autograd.type = {data.shape(), data.options()};
  TensorState replacement = data.state();
  replacement.autograd = leaf.state().autograd;
  replacement.grad_with_history.reset();
  leaf.state() = std::move(replacement);
}

void set_grad(const Tensor& leaf, const Tensor& gradient) {
  Tensor& grad = leaf_state(leaf, "grad").grad;
  if (grad.defined() && (!gradient.defined() || grad.state().storage != gradient.state().storage)) abandon(grad);
  grad = gradient;
  leaf.state().grad_with_history.reset();
}

// This compares versions instead of keeping a flag, because a replayed backward pass runs no host code to set one.
bool AutogradState::grad_arrived() const {
  return grad.defined() && (!zeroed_version || *zeroed_version != grad.state().storage->version);
}

bool grad_arrived(const Tensor& leaf) { return leaf_state(leaf, "grad").grad_arrived(); }

void mark_grad_zeroed(const Tensor& leaf) {
  AutogradState& state = leaf_state(leaf, "grad");
  if (!state.grad.defined()) return;
  leaf.state().grad_with_history.reset();
  const Storage* storage = state.grad.state().storage.get();
  if (!state.zeroed_version) state.zeroed_version = std::make_shared<std::uint64_t>();
  *state.zeroed_version = storage->version;
  note_zeroed(*storage, state.zeroed_version);
}

void on_grad_ready(const Tensor& leaf, std::function<void()> hook) {
  leaf_state(leaf, "grad").on_ready = std::move(hook);
}

}  // namespace detail

bool Tensor::requires_grad() const { return state().autograd && state().autograd->wanted; }

Tensor Tensor::requires_grad_(bool wanted) const {
  if (wanted == requires_grad()) return *this;
  if (wanted) detail::check_floating("requires_grad_: a tensor with a gradient", *this);
  detail::leaf_state(*this, "requires_grad_").wanted = wanted;
  return *this;
}

Tensor Tensor::detach() const {
  Tensor result = detail::alias(*this);
  detail::note_view(*this, result);
  return result;
}

void Tensor::backward(const Tensor& upstream) const { retape::backward({*this}, {upstream}); }

void Tensor::backward(const Tensor& upstream, const BackwardOptions& options) const {
  retape::backward({*this}, {upstream}, options);
}

Tensor Tensor::grad() const {
  if (state().grad_with_history) return Tensor(state().grad_with_history);
  return state().autograd ? detail::leaf_state(*this, "grad").grad : Tensor{};
}

void Tensor::zero_grad() const {
  const Tensor gradient = grad();
  if (!gradient.defined()) return;
  detail::mark_written(gradient);
  if (gradient.numel() > 0) detail::primitives(gradient).fill(detail::view(gradient), 0);
  detail::mark_grad_zeroed(*this);
}

}  // namespace retape
