#include <algorithm>
#include <retape/autograd/playback.hpp>
#include <retape/core/check.hpp>
#include <retape/core/deferral.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/warn.hpp>
#include <utility>

namespace retape::detail {
namespace {

std::string_view why_constant(Cut cut) {
  switch (cut) {
    case Cut::plain_gradient:
      return "it was computed from a gradient, which is a constant unless its pass had {.create_graph = true}";
    case Cut::capture:
      return "it was computed from the result of a captured step, which keeps no history; call backward inside the "
             "step";
    case Cut::none: break;
  }
  return "no input required a gradient, or it was made under NoGrad";
}

/// Attributes errors and observed work to a record's backward, and makes that deterministic if its forward was.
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

Tensor checked_seed(const Tensor& result, std::size_t index, const Tensor& upstream) {
  if (!result.requires_grad())
    fail<AutogradError>("backward: tensor {} has no history: {}", result.shape(), why_constant(cut_of(result)));
  if (!upstream.defined() && result.numel() != 1)
    fail<AutogradError>("backward: tensor {} is not a single number, so it needs an upstream gradient", result.shape());
  Tensor seed = upstream.defined() ? upstream : raw_full(result.shape(), 1, result.options());
  check_gradient("backward: result", index, seed, {result.shape(), result.options()});
  return seed;
}

}  // namespace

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

Playback::Playback(const std::vector<Tensor>& results, const BackwardOptions& options,
                   const std::vector<Tensor>* sources, std::uint64_t first)
    : tape_(gather(results, first)), options_(options), sources_(sources), first_(first) {
  if (sources_ != nullptr) keep_what_leads_to_sources();
  for (const auto& record : tape_)
    if (plays(*record)) check(*record);
  if (sources_ != nullptr) return;
  for (const Tensor& result : results) count_use(result.state().autograd);
  for (const auto& record : tape_)
    for (const auto& input : record->inputs) count_use(input);
}

void Playback::keep_what_leads_to_sources() {
  for (const Tensor& source : *sources_) {
    const AutogradState& state = *source.state().autograd;
    if (state.made_since(first_)) source_outputs_[state.record.get()];
    else ends_[&state];
  }
  for (const auto& record : tape_)
    if (plays(*record) || source_outputs_.contains(record.get())) leads_to_source_.insert(record.get());
  std::erase_if(tape_, [&](const auto& record) { return !leads_to_source_.contains(record.get()); });
}

bool Playback::wants(const AutogradState* target) const {
  if (target == nullptr) return false;
  if (sources_ == nullptr) return target->wanted;
  return target->made_since(first_) ? leads_to_source_.contains(target->record.get()) : ends_.contains(target);
}

bool Playback::plays(const Record& record) const {
  return sources_ == nullptr || std::ranges::any_of(record.inputs, [&](const auto& x) { return wants(x.get()); });
}

void Playback::check(const Record& record) const {
  const RecordScope scope(record, false);
  if (!record.backward)
    fail<AutogradError>(
        "this graph was already differentiated and its saved tensors are freed; for a second backward, pass "
        "{{.retain_graph = true}} to the first, or run the forward pass again");
  if (creates_graph() && !record.higher_order)
    fail<AutogradError>(
        "create_graph needs a backward function that can be differentiated, and this op was not recorded with "
        "{{.higher_order = true}}");
  std::ranges::for_each(record.saved, check_unchanged);
  if (record.cut_input == Cut::none) return;
  const std::string complaint =
      fmt::format("{}an input passes no gradient on: {}. If it is meant as a constant, detach() it", error_prefix(),
                  why_constant(record.cut_input));
  // Gradients have their uses as constants, as in adversarial training, so those only warn.
  if (record.cut_input == Cut::capture) throw AutogradError(complaint);
  warn_once(complaint);
}

void Playback::count_use(const std::shared_ptr<AutogradState>& target) {
  if (!target || target->record) return;
  End& end = ends_[target.get()];
  if (end.uses_left++ == 0 && target->wanted) end.sum = begin_leaf_sum(*target);
}

void Playback::finish_use(const std::shared_ptr<AutogradState>& target) {
  if (sources_ != nullptr || !target || target->record) return;
  End& end = ends_.at(target.get());
  if (--end.uses_left > 0) return;
  end_leaf_sum(target, end.sum);
  if (target->on_ready) target->on_ready();
}

GradientSum& Playback::sum_for(const AutogradState& target) {
  if (!target.made_since(first_)) return ends_.at(&target).sum;
  std::vector<GradientSum>& sums = pending_[target.record.get()];
  sums.resize(target.record->outputs.size());
  return sums[target.output];
}

void Playback::add(const AutogradState& target, Tensor gradient) {
  if (!creates_graph() && gradient.state().autograd) gradient = alias(gradient);
  sum_for(target).add(std::move(gradient));
}

/// A leaf's grad() may itself be an upstream gradient or a saved tensor. Those are copied, since this pass adds to
/// grad() while it still has to read them.
void Playback::copy_what_aliases_a_grad(std::vector<Tensor>& seeds) {
  const auto reads_gradient = [](const auto& record) {
    return record->cut_input != Cut::none || record->name == "grad";
  };
  if (std::ranges::all_of(seeds, is_private) && std::ranges::none_of(tape_, reads_gradient)) return;
  std::unordered_set<const Storage*> grads;
  for (const auto& [leaf, end] : ends_)
    if (leaf->grad.defined()) grads.insert(leaf->grad.state().storage.get());
  const auto copy_if_grad = [&](Tensor& x) {
    if (!x.defined() || !grads.contains(x.state().storage.get())) return false;
    x = with_history(raw_clone(x, x.options()), x.state().autograd);
    return true;
  };
  for (Tensor& seed : seeds) copy_if_grad(seed);
  for (const auto& record : tape_)
    for (Record::Saved& saved : record->saved)
      if (copy_if_grad(saved.tensor)) saved.version = saved.tensor.state().storage->version;
}

std::vector<Tensor> Playback::run(const std::vector<Tensor>& results, std::vector<Tensor> seeds) {
  if (sources_ == nullptr) copy_what_aliases_a_grad(seeds);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const std::shared_ptr<AutogradState>& root = results[i].state().autograd;
    if (wants(root.get())) add(*root, std::move(seeds[i]));
    finish_use(root);
  }
  for (; !tape_.empty(); tape_.pop_back()) visit(tape_.back());
  compute_pending(Pending::accumulations);
  await_background_work();
  if (sources_ == nullptr) return {};

  std::unordered_map<const AutogradState*, Tensor> at_ends;
  for (auto& [state, end] : ends_) at_ends[state] = end.sum.take();
  std::vector<Tensor> found;
  found.reserve(sources_->size());
  for (const Tensor& source : *sources_) {
    const AutogradState& state = *source.state().autograd;
    Tensor gradient;
    if (!state.made_since(first_)) gradient = at_ends[&state];
    else if (const auto& outputs = source_outputs_[state.record.get()]; !outputs.empty())
      gradient = outputs[state.output];
    found.push_back(gradient.defined() ? gradient : raw_full(source.shape(), 0, source.options()));
  }
  return found;
}

void Playback::visit(const std::shared_ptr<Record>& record) {
  const bool is_played = plays(*record);
  if (auto waiting = pending_.extract(record.get())) {
    std::vector<Tensor> gradients(waiting.mapped().size());
    std::ranges::transform(waiting.mapped(), gradients.begin(), [](GradientSum& sum) { return sum.take(); });
    if (const auto kept = source_outputs_.find(record.get()); kept != source_outputs_.end()) kept->second = gradients;
    if (is_played) play(record, std::move(gradients));
  }
  if (is_played && !retains_graph()) {
    record->saved.clear();
    record->backward = nullptr;
  }
  for (const auto& input : record->inputs) finish_use(input);
}

void Playback::play(const std::shared_ptr<Record>& record, std::vector<Tensor> gradients) {
  const RecordScope scope(*record, true);
  Backward step(*this, record, std::move(gradients));
  record->backward(step);
  for (std::size_t input = 0; input < record->inputs.size(); ++input) {
    if (!step.needs(input)) continue;
    if (!step.served_[input]) fail<AutogradError>("input {} needs a gradient, but was given none", input);
    for (Observer* observer = context().observer; observer != nullptr; observer = observer->outer)
      observer->produced(sum_for(*record->inputs[input]).latest());
  }
}

std::vector<Tensor> play(const std::vector<Tensor>& results, const std::vector<Tensor>& upstream,
                         const BackwardOptions& options, const std::vector<Tensor>* sources, std::uint64_t first) {
  if (!upstream.empty() && upstream.size() != results.size())
    fail<AutogradError>("backward: {} results were given {} upstream gradients", results.size(), upstream.size());
  std::vector<Tensor> seeds;
  seeds.reserve(results.size());
  for (std::size_t i = 0; i < results.size(); ++i)
    seeds.push_back(checked_seed(results[i], i, upstream.empty() ? Tensor{} : upstream[i]));

  // The forward pass has settled every dtype, so Autocast has nothing left to decide.
  const ScopedValue strict(modes().autocast, {});
  const ScopedValue recording(modes().grad, options.create_graph);
  return Playback(results, options, sources, first).run(results, std::move(seeds));
}

}  // namespace retape::detail
