#include <algorithm>
#include <atomic>
#include <retape/autograd/graph.hpp>
#include <retape/core/check.hpp>
#include <retape/core/raw.hpp>

namespace retape {

// Releasing an input can destroy the record before it, and so on for a million records. Each therefore hands its
// inputs to the outermost destructor on this thread, which releases them in a loop.
detail::Record::~Record() {
  thread_local std::vector<std::shared_ptr<AutogradState>>* queue = nullptr;
  if (queue != nullptr) {
    std::ranges::move(inputs, std::back_inserter(*queue));
    return;
  }
  queue = &inputs;
  backward = nullptr;  // a recomputed function may hold an input too, and must not be the last to let go
  while (!inputs.empty()) {
    const std::shared_ptr<AutogradState> last = std::move(inputs.back());
    inputs.pop_back();
  }
  queue = nullptr;
}

std::uint64_t detail::next_sequence() {
  static std::atomic<std::uint64_t> sequence = 0;
  return sequence.fetch_add(1, std::memory_order_relaxed);
}

bool needs_grad(const Tensor& x) { return x.defined() && x.requires_grad() && detail::modes().grad; }

void record(std::string_view name, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
            const std::vector<Tensor>& saved, std::function<void(Backward&)> backward) {
  const detail::OpScope scope(name);
  for (detail::Observer* observer = detail::context().observer; observer != nullptr; observer = observer->outer)
    for (const Tensor& output : outputs)
      if (output.defined()) observer->produced(output);
  if (std::ranges::none_of(inputs, needs_grad)) return;
  if (!backward) detail::fail<AutogradError>("an input requires a gradient, but the op has no backward function");
  for (const Tensor& output : outputs)
    if (output.defined() &&
        (output.requires_grad() || std::ranges::any_of(inputs, [&](const Tensor& input) { return input.is(output); })))
      detail::fail<AutogradError>(
          "an output is an input or already has a history; compute it under NoGrad, or detach it");

  const auto made = std::make_shared<detail::Record>();
  made->name = name;
  made->module = detail::context().module;
  made->sequence = detail::next_sequence();
  made->deterministic = detail::modes().deterministic;
  made->backward = std::move(backward);
  made->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) made->inputs.push_back(needs_grad(input) ? input.state().autograd : nullptr);
  made->saved.resize(saved.size());
  for (std::size_t i = 0; i < saved.size(); ++i)
    if (saved[i].defined()) made->saved[i] = {detail::alias(saved[i]), saved[i].state().storage->version};
  made->outputs.resize(outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& output = outputs[i];
    if (!output.defined()) continue;
    made->outputs[i] = {output.shape(), output.options()};
    if (is_floating(output.dtype()))
      output.state().autograd =
          std::make_shared<detail::AutogradState>(detail::AutogradState{made, i, made->outputs[i]});
  }
}

}  // namespace retape
