#include <algorithm>
#include <retape/autograd/graph.hpp>
#include <retape/autograd/recompute.hpp>
#include <retape/core/check.hpp>
#include <retape/core/random.hpp>
#include <retape/core/raw.hpp>
#include <unordered_set>

namespace retape {
namespace {

using detail::AutogradState;

/// A tensor with a place in the graph but no memory.
Tensor stand_in(const std::shared_ptr<AutogradState>& state) {
  const auto& [shape, options] = state->type;
  return Tensor(std::make_shared<detail::TensorState>(
      detail::TensorState{nullptr, shape, shape, 0, options.dtype, options.device, state}));
}

/// The first run. A write to an input would be made twice, and the second run would differentiate other values.
template <class Function>
std::vector<Tensor> call_without_writes(const Function& function, const std::vector<Tensor>& inputs) {
  const auto version = [](const Tensor& x) { return x.defined() ? x.state().storage->version : 0; };
  std::vector<std::uint64_t> before(inputs.size());
  std::ranges::transform(inputs, before.begin(), version);
  std::vector<Tensor> outputs = function(inputs);
  for (std::size_t i = 0; i < inputs.size(); ++i)
    if (version(inputs[i]) != before[i])
      detail::fail<AutogradError>("recompute: the function wrote to input {} {} in place, so it cannot be run again", i,
                                  inputs[i].shape());
  return outputs;
}

/// Where the gradients of the results leave the records made since `first`: arguments, parameters and whatever
/// else the function refers to.
std::vector<Tensor> sources_of(const std::vector<Tensor>& results, std::uint64_t first) {
  std::vector<Tensor> sources;
  std::unordered_set<const AutogradState*> seen;
  const auto reach = [&](const std::shared_ptr<AutogradState>& state) {
    if (state && state->wanted && !state->made_since(first) && seen.insert(state.get()).second)
      sources.push_back(stand_in(state));
  };
  for (const Tensor& result : results)
    if (result.defined()) reach(result.state().autograd);
  for (const auto& record : detail::gather(results, first)) std::ranges::for_each(record->inputs, reach);
  return sources;
}

/// Drops the results' history, and returns what it had saved that lives on outside: weights, for the most part.
/// Saving those again lets the tape notice a write to them.
std::vector<Tensor> drop_history(std::vector<Tensor>& results, std::uint64_t first) {
  std::vector<std::pair<std::weak_ptr<detail::Storage>, detail::TensorState>> candidates;
  for (const auto& record : detail::gather(results, first)) {
    for (const auto& [tensor, version] : record->saved) {
      if (!tensor.defined()) continue;
      candidates.emplace_back(tensor.state().storage, tensor.state()).second.storage.reset();
    }
  }
  for (Tensor& result : results)
    if (result.defined()) result = result.detach();
  std::vector<Tensor> outside;
  for (auto& [weak, state] : candidates) {
    state.storage = weak.lock();
    const auto holds_it = [&storage = state.storage](const Tensor& result) {
      return result.defined() && result.state().storage == storage;
    };
    if (state.storage && std::ranges::none_of(results, holds_it))
      outside.emplace_back(std::make_shared<detail::TensorState>(std::move(state)));
  }
  return outside;
}

}  // namespace

std::vector<Tensor> recompute(std::function<std::vector<Tensor>(const std::vector<Tensor>&)> function,
                              const std::vector<Tensor>& inputs) {
  if (!detail::modes().grad) return function(inputs);
  const RandomState random = random_state();
  // This run is recorded as well, for a moment, because only its graph can tell what the function depends on.
  const std::uint64_t first = detail::next_sequence();
  std::vector<Tensor> outputs = call_without_writes(function, inputs);
  const std::vector<Tensor> sources = sources_of(outputs, first);
  std::vector<Tensor> saved = drop_history(outputs, first);
  for (const Tensor& source : sources) saved.emplace_back(source.state().autograd->leaf.lock());
  saved.insert(saved.begin(), inputs.begin(), inputs.end());

  // The record owns these states; a second owner in the closure would make destruction recursive.
  const auto watch = [](const std::vector<Tensor>& tensors) {
    std::vector<std::weak_ptr<AutogradState>> states;
    states.reserve(tensors.size());
    for (const Tensor& x : tensors) states.emplace_back(x.defined() ? x.state().autograd : nullptr);
    return states;
  };
  record("recompute", sources, outputs, saved,
         [function = std::move(function), random, modes = detail::modes(), input_states = watch(inputs),
          source_states = watch(sources)](Backward& step) {
           std::vector<Tensor> arguments(input_states.size());
           for (std::size_t i = 0; i < arguments.size(); ++i) {
             if (!step.saved(i).defined()) continue;
             arguments[i] = step.saved(i).detach();
             arguments[i].state().autograd = input_states[i].lock();
           }
           const std::uint64_t start = detail::next_sequence();
           std::vector<Tensor> again;
           {
             const detail::ScopedValue same_numbers(detail::generator(), random);
             const detail::ScopedValue same_modes(detail::modes(), modes);
             again = function(arguments);
           }
           std::vector<Tensor> results;
           std::vector<Tensor> upstream;
           for (std::size_t i = 0; i < again.size(); ++i) {
             if (!step.has_grad(i) || !again[i].requires_grad()) continue;
             results.push_back(again[i]);
             upstream.push_back(step.grad(i));
           }
           std::vector<Tensor> wanted;
           wanted.reserve(source_states.size());
           for (const auto& state : source_states) wanted.push_back(stand_in(state.lock()));
           std::vector<Tensor> gradients = detail::play(results, upstream, &wanted, start);
           for (std::size_t i = 0; i < gradients.size(); ++i) step.give(i, std::move(gradients[i]));
         });
  return outputs;
}

Tensor recompute(std::function<Tensor(const Tensor&)> function, const Tensor& input) {
  const auto on_lists = [function = std::move(function)](const std::vector<Tensor>& x) {
    return std::vector{function(x[0])};
  };
  return recompute(on_lists, std::vector{input})[0];
}

}  // namespace retape
