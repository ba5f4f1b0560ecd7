#include <algorithm>
#include <retape/autograd/graph.hpp>
#include <retape/autograd/recompute.hpp>
#include <retape/core/check.hpp>
#include <retape/core/random.hpp>
#include <retape/core/raw.hpp>
#include <retape/core/require.hpp>
#include <unordered_set>

namespace retape {
namespace {

using namespace detail;
using Function = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

constexpr std::string_view kChanged = "the function, or something that it refers to, changed after the forward pass";

/// A view that does not keep its memory alive.
class WeakTensor {
 public:
  explicit WeakTensor(const Tensor& x) : storage_(x.state().storage), view_(alias(x).state()) { view_.storage.reset(); }

  /// Undefined once the memory has died.
  Tensor lock() const {
    TensorState state = view_;
    state.storage = storage_.lock();
    return state.storage ? Tensor(std::make_shared<TensorState>(std::move(state))) : Tensor{};
  }

 private:
  std::weak_ptr<Storage> storage_;
  TensorState view_;
};

/// The candidates that outlive the function and are not among its outputs: weights and buffers, for the most part.
std::vector<Tensor> living_outside(const std::vector<WeakTensor>& candidates, const std::vector<Tensor>& outputs) {
  std::vector<Tensor> outside;
  for (const WeakTensor& candidate : candidates) {
    const Tensor x = candidate.lock();
    const auto holds_it = [&](const Tensor& y) { return y.defined() && y.state().storage == x.state().storage; };
    // An intermediate that only fusion's pending work still holds is about to die.
    if (x.defined() && holders(x.state().storage) > 1 && std::ranges::none_of(outputs, holds_it)) outside.push_back(x);
  }
  return outside;
}

/// Runs the function for the first time, and lists in `written` the tensors that it writes in place.
std::vector<Tensor> run_and_log_writes(const Function& function, const std::vector<Tensor>& inputs,
                                       std::vector<WeakTensor>& written) {
  std::vector<Tensor> log, outputs;
  {
    const ScopedValue logging(write_log(), &log);
    outputs = function(inputs);
  }
  for (const Tensor& x : log) {
    // The second run would differentiate other values.
    for (std::size_t i = 0; i < inputs.size(); ++i)
      if (inputs[i].defined() && inputs[i].state().storage == x.state().storage)
        fail<AutogradError>("recompute: the function wrote to input {} {} in place, so it cannot be run again", i,
                            inputs[i].shape());
    written.emplace_back(x);
    if (write_log() != nullptr) write_log()->push_back(x);
  }
  return outputs;
}

/// Undoes the second run's writes, so that a running mean or a counter moves once for each forward pass.
class Rollback {
 public:
  explicit Rollback(const std::vector<WeakTensor>& written) {
    for (const WeakTensor& weak : written)
      if (const Tensor x = weak.lock(); x.defined())
        entries_.push_back({x, raw_clone(x, x.options()), x.state().storage->version});
  }

  void apply() const {
    for (const Entry& entry : entries_) {
      mark_written(entry.tensor);
      raw_copy(entry.tensor, entry.values);
      entry.tensor.state().storage->version = entry.version;
    }
  }

 private:
  struct Entry {
    Tensor tensor, values;
    std::uint64_t version;
  };
  std::vector<Entry> entries_;
};

/// Stand-ins for the tensors from before record `first` that the results' gradients reach: arguments, parameters and
/// whatever else the function refers to.
std::vector<Tensor> sources_of(const std::vector<Tensor>& results, std::uint64_t first) {
  std::vector<Tensor> sources;
  std::unordered_set<const AutogradState*> seen;
  const auto reach = [&](const std::shared_ptr<AutogradState>& state) {
    if (state && state->wanted && !state->made_since(first) && seen.insert(state.get()).second)
      sources.push_back(stand_in(state));
  };
  for (const Tensor& result : results)
    if (result.defined()) reach(result.state().autograd);
  for (const auto& record : gather(results, first)) std::ranges::for_each(record->inputs, reach);
  return sources;
}

/// Drops the results' history, and returns what it had saved.
std::vector<WeakTensor> drop_history(std::vector<Tensor>& results, std::uint64_t first) {
  std::vector<WeakTensor> saved;
  for (const auto& record : gather(results, first))
    for (const Record::Saved& entry : record->saved)
      if (entry.tensor.defined()) saved.emplace_back(entry.tensor);
  for (Tensor& result : results)
    if (result.defined()) result = result.detach();
  return saved;
}

/// An f32 copy of at most 256 elements, spread over a floating output, for comparing the two runs. If a captured
/// number, a mask or a module's mode changes in between, the graph looks the same but the outputs differ.
Tensor sample_of(const Tensor& y) {
  constexpr std::int64_t kMost = 256, kStep = 3;
  if (!y.defined() || !is_floating(y.dtype()) || y.numel() == 0) return {};
  view(y);  // under fusion, this computes y whole, and so frees the intermediates that it reads
  Shape shape = y.shape(), strides = y.strides();
  while (shape.numel() > kMost) {
    const auto longest = static_cast<int>(std::ranges::max_element(shape) - shape.begin());
    shape[longest] = (shape[longest] + kStep - 1) / kStep;
    strides[longest] *= kStep;
  }
  Tensor sample = empty(shape, {f32, y.device()});
  raw_copy(sample, alias(y, shape, strides, y.state().offset));
  return sample;
}

/// A kernel may add in another order each time, so the runs may differ by some units in the last place of their
/// narrowest dtype.
double tolerance_for(const std::vector<Tensor>& outputs, std::uint64_t first) {
  const auto is_narrow = [](const TensorType& type) { return size_of(type.options.dtype) == 2; };
  const auto has_narrow = [&](const auto& record) { return std::ranges::any_of(record->outputs, is_narrow); };
  return std::ranges::any_of(gather(outputs, first), has_narrow) ? 0x1p-6 : 0x1p-14;
}

void check_sample(const Tensor& y, const Tensor& before, double tolerance) {
  const Tensor now = sample_of(y);
  if (now.defined() != before.defined() || (now.defined() && now.shape() != before.shape()))
    fail<AutogradError>("{}: it gives other shapes", kChanged);
  if (!now.defined()) return;
  Shape single = now.shape();
  for (int axis = 0; axis < single.rank(); ++axis) single[axis] = 1;
  const Tensor largest = raw_reduce(ReduceOp::max, raw_unary(UnaryOp::abs, before), single, f32);
  const Tensor limit = raw_binary(BinaryOp::mul, {largest}, {.number = tolerance});
  const Tensor distance = raw_unary(UnaryOp::abs, raw_binary(BinaryOp::sub, {now}, {before}));
  // Written as "not greater", so that NaN and infinities pass.
  require<AutogradError>(raw_compare(CompareOp::eq, raw_compare(CompareOp::gt, distance, {limit}), {.number = 0}),
                         fmt::format("{}: it gives other values", kChanged));
}

/// Weak pointers, since the record owns these states. A second owner in its closure would make destruction recursive.
std::vector<std::weak_ptr<AutogradState>> histories_of(const std::vector<Tensor>& tensors) {
  std::vector<std::weak_ptr<AutogradState>> states;
  states.reserve(tensors.size());
  for (const Tensor& x : tensors) states.emplace_back(x.defined() ? x.state().autograd : nullptr);
  return states;
}

/// The backward function. Its record saves the inputs, then one sample for each output.
struct SecondRun {
  Function function;
  RandomState random;
  Modes modes;
  std::size_t outputs = 0;
  std::vector<std::weak_ptr<AutogradState>> inputs, sources;
  std::vector<WeakTensor> written;

  void operator()(Backward& step) const {
    const Rollback rollback(written);
    try {
      differentiate(step);
    } catch (...) {
      rollback.apply();
      throw;
    }
    rollback.apply();
  }

  std::vector<Tensor> run(Backward& step) const {
    std::vector<Tensor> arguments(inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i)
      if (step.saved(i).defined()) arguments[i] = with_history(step.saved(i), inputs[i].lock());
    const ScopedValue same_numbers(generator(), random);
    const ScopedValue same_modes(detail::modes(), modes);
    return function(arguments);
  }

  void differentiate(Backward& step) const {
    const std::uint64_t first = next_sequence();
    const std::vector<Tensor> again = run(step);
    if (again.size() != outputs)
      fail<AutogradError>("{}: it gives {} outputs, not {}", kChanged, again.size(), outputs);

    std::unordered_set<const AutogradState*> reached;
    for (const Tensor& source : sources_of(again, first)) reached.insert(source.state().autograd.get());
    std::vector<Tensor> wanted;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (!step.needs(i)) continue;
      const std::shared_ptr<AutogradState> source = sources[i].lock();
      const bool was_temporary = !source->record && source->leaf.expired();  // each run makes such a leaf anew
      if (!was_temporary && !reached.contains(source.get()))
        fail<AutogradError>("{}: it no longer uses a tensor {}", kChanged, source->type.shape);
      wanted.push_back(stand_in(source));
    }

    const double tolerance = tolerance_for(again, first);
    std::vector<Tensor> results, upstream;
    for (std::size_t i = 0; i < outputs; ++i) {
      if (!step.has_grad(i) || !again[i].requires_grad()) continue;
      check_sample(again[i], step.saved(inputs.size() + i), tolerance);
      results.push_back(again[i]);
      upstream.push_back(step.grad(i));
    }
    std::vector<Tensor> found = play(results, upstream, {.create_graph = step.creates_graph()}, &wanted, first);
    for (std::size_t i = 0, next = 0; i < sources.size(); ++i)
      if (step.needs(i)) step.give(i, std::move(found[next++]));
  }
};

}  // namespace

std::vector<Tensor> recompute(Function function, const std::vector<Tensor>& inputs) {
  if (!modes().grad) return function(inputs);
  SecondRun second{.function = std::move(function), .random = random_state(), .modes = modes()};
  // This run is recorded as well, for a moment, because only its graph can tell what the function depends on.
  const std::uint64_t first = next_sequence();
  std::vector<WeakTensor> written;
  std::vector<Tensor> outputs = run_and_log_writes(second.function, inputs, written);
  const std::vector<Tensor> sources = sources_of(outputs, first);
  const std::vector<WeakTensor> once_saved = drop_history(outputs, first);
  if (sources.empty()) return outputs;

  std::vector<Tensor> saved = inputs;
  for (const Tensor& output : outputs) saved.push_back(sample_of(output));
  // Saving the weights lets the tape notice a write to them.
  for (const Tensor& x : living_outside(once_saved, outputs)) saved.push_back(x);
  for (const Tensor& source : sources) saved.emplace_back(source.state().autograd->leaf.lock());
  for (const Tensor& x : living_outside(written, outputs)) second.written.emplace_back(x);
  second.outputs = outputs.size();
  second.inputs = histories_of(inputs);
  second.sources = histories_of(sources);
  record("recompute", sources, outputs, saved, std::move(second), {.higher_order = true});
  return outputs;
}

Tensor recompute(std::function<Tensor(const Tensor&)> function, const Tensor& input) {
  const auto on_lists = [function = std::move(function)](const std::vector<Tensor>& x) {
    return std::vector{function(x[0])};
  };
  return recompute(on_lists, std::vector{input})[0];
}

}  // namespace retape
