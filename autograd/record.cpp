#include <algorithm>
#include <array>
#include <atomic>
#include <retape/autograd/graph.hpp>
#include <retape/core/check.hpp>
#include <retape/core/memory_order.hpp>
#include <retape/core/ordering.hpp>

namespace retape {

// Releasing an input can destroy the record before it, and so on for a million records. Each therefore hands its
// inputs to the outermost destructor on this thread, which releases them in a loop.
detail::Record::~Record() {
  thread_local std::vector<std::shared_ptr<AutogradState>>* queue = nullptr;
  for (Saved& entry : saved)
    if (entry.history) inputs.push_back(std::move(entry.history));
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

Tensor detail::stand_in(const std::shared_ptr<AutogradState>& state) {
  const auto& [shape, options] = state->type;
  return Tensor(
      std::make_shared<TensorState>(TensorState{nullptr, shape, shape, 0, options.dtype, options.device, state}));
}

Tensor detail::with_history(const Tensor& x, std::shared_ptr<AutogradState> history) {
  Tensor result = alias(x);
  result.state().autograd = std::move(history);
  return result;
}

const std::shared_ptr<detail::AutogradState>& detail::mark(Cut cut) {
  static const std::array<std::shared_ptr<AutogradState>, 3> marks{
      nullptr, std::make_shared<AutogradState>(AutogradState{.wanted = false, .cut = Cut::plain_gradient}),
      std::make_shared<AutogradState>(AutogradState{.wanted = false, .cut = Cut::capture})};
  return marks[static_cast<std::size_t>(cut)];
}

Tensor detail::cut_by_capture(const Tensor& result) {
  const Record* record = result.requires_grad() ? result.state().autograd->record.get() : nullptr;
  const bool had_gradient = needs_grad(result) && (record == nullptr || record->backward);
  return with_history(result, mark(had_gradient ? Cut::capture : cut_of(result)));
}

bool needs_grad(const Tensor& x) { return x.defined() && x.requires_grad() && detail::modes().grad; }

void record(std::string_view name, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
            const std::vector<Tensor>& saved, std::function<void(Backward&)> backward, const RecordOptions& options) {
  const detail::OpScope scope(name);
  for (const Tensor& output : outputs)
    if (output.defined() && !inputs.empty() && inputs[0].defined()) detail::note_view(inputs[0], output);
  for (detail::Observer* observer = detail::context().observer; observer != nullptr; observer = observer->outer)
    for (const Tensor& output : outputs)
      if (output.defined()) observer->produced(output);
  if (!detail::modes().grad) return;
  detail::Cut cut = detail::Cut::none;
  for (const Tensor& input : inputs) cut = std::max(cut, detail::cut_of(input));
  if (std::ranges::none_of(inputs, needs_grad)) {
    for (const Tensor& output : outputs)
      if (cut != detail::Cut::none && output.defined() && is_floating(output.dtype()) && !output.state().autograd)
        output.state().autograd = detail::mark(cut);
    return;
  }
  if (!backward) detail::fail<AutogradError>("an input requires a gradient, but the op has no backward function");
  for (const Tensor& output : outputs)
    if (output.defined() &&
        (output.requires_grad() || std::ranges::any_of(inputs, [&](const Tensor& input) { return input.is(output); })))
      detail::fail<AutogradError>(
          "an output is an input or already has a history; compute it from detached inputs, or detach it");

  const auto made = std::make_shared<detail::Record>();
  made->name = name;
  made->module = detail::context().module;
  made->sequence = detail::next_sequence();
  made->deterministic = detail::modes().deterministic;
  made->higher_order = options.higher_order;
  made->cut_input = cut;
  made->backward = std::move(backward);
  made->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) made->inputs.push_back(needs_grad(input) ? input.state().autograd : nullptr);
  made->saved.resize(saved.size());
  for (std::size_t i = 0; i < saved.size(); ++i) {
    const Tensor& x = saved[i];
    if (!x.defined()) continue;
    made->saved[i] = {detail::alias(x), x.state().storage->version, needs_grad(x) ? x.state().autograd : nullptr};
    for (std::size_t output = 0; output < outputs.size(); ++output)
      if (x.is(outputs[output]) && is_floating(x.dtype())) made->saved[i].output = output;
  }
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
