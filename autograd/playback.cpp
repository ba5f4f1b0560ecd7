#include <algorithm>
#include <retape/autograd/graph.hpp>
#include <retape/core/capture_state.hpp>
#include <retape/core/check.hpp>
#include <retape/core/raw.hpp>
#include <unordered_map>
#include <utility>

namespace retape {
namespace detail {
namespace {

/// Whether nobody else can see this tensor's memory, so that it may be changed in place.
bool is_private(const Tensor& x) {
  return x.defined() && x.shared_state().use_count() == 1 && x.is_contiguous() && claim_alone(x.state().storage);
}

void check_gradient(std::string_view what, std::size_t index, const Tensor& gradient, const TensorType& type) {
  if (!gradient.defined()) fail<AutogradError>("the gradient of {} {} is undefined", what, index);
  if (gradient.shape() != type.shape || gradient.dtype() != type.options.dtype ||
      gradient.device() != type.options.device)
    fail<AutogradError>("{} {} is {}{} on {}, but its gradient is {}{} on {}", what, index, type.options.dtype,
                        type.shape, type.options.device, gradient.dtype(), gradient.shape(), gradient.device());
}

void check_unchanged(const Record::Saved& saved) {
  if (saved.tensor.defined() && saved.tensor.state().storage->version != saved.version)
    fail<AutogradError>("the saved tensor {}{} was modified in place after the forward pass", saved.tensor.dtype(),
                        saved.tensor.shape());
}

}  // namespace

/// One backward pass.
class Playback {
 public:
  Playback(const std::vector<Tensor>& results, const std::vector<Tensor>* sources, std::uint64_t first)
      : tape_(gather(results, first)), first_(first), collects_(sources != nullptr) {
    if (collects_)
      for (const Tensor& source : *sources) collected_[source.state().autograd.get()];
    // Refusing before any gradient has been added leaves them all as they were.
    for (const auto& record : tape_) {
      const RecordScope scope(*record, false);
      if (!record->backward)
        fail<AutogradError>(
            "this graph was already differentiated and its saved tensors are freed; "
            "for a second backward, run the forward pass again");
      std::ranges::for_each(record->saved, check_unchanged);
      for (const auto& input : record->inputs)
        if (input && input->on_ready && !collects_) ++uses_left_[input.get()];
    }
  }

  void run() {
    const NoGrad no_grad;
    for (; !tape_.empty(); tape_.pop_back()) {
      Record& record = *tape_.back();
      if (auto waiting = pending_.extract(&record)) play(record, std::move(waiting.mapped()));
      record.saved.clear();
      record.backward = nullptr;
      for (const auto& input : record.inputs)
        if (const auto uses = uses_left_.find(input.get()); uses != uses_left_.end() && --uses->second == 0)
          input->on_ready();
    }
    join_branch();
  }

  bool wants(const AutogradState* target) const {
    return target != nullptr &&
           (target->made_since(first_) || (collects_ ? collected_.contains(target) : target->wanted));
  }

  void add(AutogradState& target, Tensor gradient) {
    if (gradient.requires_grad()) gradient = alias(gradient);
    if (const Tensor sum = accumulator(target); sum.defined()) return raw_add(sum, sum, gradient);
    Tensor& sum = sum_for(target);
    if (sum.defined()) {
      const Tensor total = is_private(gradient) ? gradient : empty(gradient.shape(), gradient.options());
      raw_add(total, sum, gradient);
      sum = total;
    } else if (is_stored(target)) {
      forbid_in_capture("a leaf got its first gradient, which later steps would have to add to");
      const bool fills_storage = gradient.state().storage->bytes() == gradient.numel() * size_of(gradient.dtype());
      sum = is_private(gradient) && fills_storage ? std::move(gradient) : raw_clone(gradient, gradient.options());
    } else {
      sum = std::move(gradient);
    }
  }

  Tensor accumulator(AutogradState& target) {
    const Tensor& sum = sum_for(target);
    if (!is_stored(target)) return is_private(sum) ? sum : Tensor{};
    if (sum.defined()) mark_written(sum);
    return sum;
  }

  /// Whether x lies in the memory of a gradient that this pass adds to.
  bool adds_to(const Tensor& x) const {
    const auto holds = [&](const auto& input) {
      return input && input->grad.defined() && input->grad.state().storage == x.state().storage;
    };
    return !collects_ &&
           std::ranges::any_of(tape_, [&](const auto& record) { return std::ranges::any_of(record->inputs, holds); });
  }

  Tensor collected(const Tensor& source) const {
    const Tensor& sum = collected_.at(source.state().autograd.get());
    return sum.defined() ? sum : raw_full(source.shape(), 0, source.options());
  }

 private:
  /// Makes errors and observers speak of a record's backward, which is deterministic if its forward was.
  struct RecordScope {
    RecordScope(const Record& record, bool observed)
        : module(context().module, record.module),
          in_backward(context().in_backward, true),
          observer(context().observer, observed ? context().observer : nullptr),
          deterministic(modes().deterministic, modes().deterministic || record.deterministic),
          op(record.name) {}

    ScopedValue<std::string_view> module;
    ScopedValue<bool> in_backward;
    ScopedValue<Observer*> observer;
    ScopedValue<bool> deterministic;
    OpScope op;
  };

  bool is_stored(const AutogradState& target) const { return !target.record && !collects_; }

  Tensor& sum_for(AutogradState& target) {
    if (!target.made_since(first_)) return collects_ ? collected_.at(&target) : target.grad;
    std::vector<Tensor>& sums = pending_[target.record.get()];
    sums.resize(target.record->outputs.size());
    return sums[target.output];
  }

  void play(Record& record, std::vector<Tensor> gradients) {
    const RecordScope scope(record, true);
    Backward step(*this, record, std::move(gradients));
    record.backward(step);
    for (std::size_t input = 0; input < record.inputs.size(); ++input) {
      if (!step.needs(input)) continue;
      if (!step.served_[input]) fail<AutogradError>("input {} needs a gradient, but was given none", input);
      for (Observer* observer = context().observer; observer != nullptr; observer = observer->outer)
        observer->produced(sum_for(*record.inputs[input]));
    }
  }

  std::vector<std::shared_ptr<Record>> tape_;
  std::uint64_t first_;
  bool collects_;
  std::unordered_map<const Record*, std::vector<Tensor>> pending_;
  std::unordered_map<const AutogradState*, Tensor> collected_;
  std::unordered_map<const AutogradState*, int> uses_left_;
};

std::vector<Tensor> play(const std::vector<Tensor>& results, const std::vector<Tensor>& upstream,
                         const std::vector<Tensor>* sources, std::uint64_t first) {
  if (!upstream.empty() && upstream.size() != results.size())
    fail<AutogradError>("backward: {} results were given {} upstream gradients", results.size(), upstream.size());

  std::vector<Tensor> seeds;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Tensor& result = results[i];
    if (!result.requires_grad())
      fail<AutogradError>(
          "backward: tensor {} has no history: no input required a gradient, or it was made under NoGrad",
          result.shape());
    const bool given = !upstream.empty() && upstream[i].defined();
    if (!given && result.numel() != 1)
      fail<AutogradError>("backward: tensor {} is not a single number, so it needs an upstream gradient",
                          result.shape());
    seeds.push_back(given ? upstream[i] : raw_full(result.shape(), 1, result.options()));
    check_gradient("backward: result", i, seeds.back(), {result.shape(), result.options()});
  }

  Playback playback(results, sources, first);
  for (Tensor& seed : seeds)
    if (!is_private(seed) && playback.adds_to(seed)) seed = raw_clone(seed, seed.options());
  for (std::size_t i = 0; i < results.size(); ++i)
    if (AutogradState& root = *results[i].state().autograd; playback.wants(&root))
      playback.add(root, std::move(seeds[i]));
  playback.run();

  std::vector<Tensor> collected;
  if (sources != nullptr)
    for (const Tensor& source : *sources) collected.push_back(playback.collected(source));
  return collected;
}

}  // namespace detail

namespace {

template <class List>
auto& checked_entry(List& list, std::size_t index, std::string_view what) {
  if (index >= list.size())
    detail::fail<AutogradError>("there is no {} {}: {} were recorded", what, index, list.size());
  return list[index];
}

}  // namespace

Backward::Backward(detail::Playback& playback, detail::Record& record, std::vector<Tensor> gradients)
    : playback_(playback), record_(record), gradients_(std::move(gradients)), served_(record.inputs.size()) {}

const Tensor& Backward::grad(std::size_t output) {
  if (!has_grad(output))
    gradients_[output] = detail::raw_full(record_.outputs[output].shape, 0, record_.outputs[output].options);
  return gradients_[output];
}

bool Backward::has_grad(std::size_t output) const { return checked_entry(gradients_, output, "output").defined(); }

const Tensor& Backward::saved(std::size_t index) const {
  const detail::Record::Saved& entry = checked_entry(record_.saved, index, "saved tensor");
  detail::check_unchanged(entry);
  return entry.tensor;
}

Tensor Backward::take_saved(std::size_t index) {
  saved(index);
  return std::move(record_.saved[index].tensor);
}

bool Backward::needs(std::size_t input) const {
  return playback_.wants(checked_entry(record_.inputs, input, "input").get());
}

void Backward::give(std::size_t input, Tensor gradient) {
  if (!needs(input)) return;
  detail::check_gradient("input", input, gradient, record_.inputs[input]->type);
  playback_.add(*record_.inputs[input], std::move(gradient));
  served_[input] = true;
}

Tensor Backward::accumulator(std::size_t input) {
  if (!needs(input)) return {};
  // One kernel must not add to the same memory twice over.
  if (std::ranges::count(record_.inputs, record_.inputs[input]) > 1) return {};
  Tensor sum = playback_.accumulator(*record_.inputs[input]);
  if (sum.defined()) served_[input] = true;
  return sum;
}

}  // namespace retape
