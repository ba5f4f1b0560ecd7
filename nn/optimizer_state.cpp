// Making, listing and loading an optimizer's state. docs/checkpoints.md describes the entries.

#include <algorithm>
#include <map>
#include <retape/core/check.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/raw.hpp>
#include <retape/core/warn.hpp>
#include <retape/nn/optimizer_state.hpp>
#include <retape/nn/staged_load.hpp>
#include <set>

namespace retape::detail {
namespace {

constexpr const char* kCountersName = "counters";
constexpr const char* kRateSetName = "rate_set_at";
constexpr std::int64_t kSavedCounters = offsetof(OptimizerCounters, rate_set_at) / sizeof(double);
constexpr std::string_view kSamplePrefix = "sample.";

Tensor saved_counters(const OptimizerNumbers& numbers) { return alias(numbers.values, {kSavedCounters}, {1}, 0); }
Tensor rate_set_at(const OptimizerNumbers& numbers) {
  return numbers.counter(offsetof(OptimizerCounters, rate_set_at));
}
std::string steps_name(const OptimizerSlot& slot) { return "steps." + slot.parameter.name; }

void list_tensors(const OptimizerSlot& slot, nn::StateDict& list) {
  if (slot.master.defined()) list.emplace("master." + slot.parameter.name, slot.master);
  for (const auto& [kind, tensor] : slot.state) list.emplace(kind + "." + slot.parameter.name, tensor);
}

/// A few elements of a contiguous weight, by which a parameter without a unique name is recognised.
Tensor sample_of(const Tensor& weight) {
  const std::int64_t count = std::min<std::int64_t>(weight.numel(), 16);
  const Shape strides{count == 0 ? 1 : weight.numel() / count};
  return raw_clone(alias(weight, {count}, strides, weight.state().offset), weight.options());
}

std::string sample_key(const std::string& origin, const Tensor& sample) {
  const std::vector<double> values = sample.to_vector<double>();
  return origin + std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
}

/// Parameters without a unique name are numbered in the order in which they were listed, and that order may have
/// changed since the save. This gives each such slot the name that it was saved under, matching by module path, or
/// where paths repeat by a sample of the weight's values. It also removes the "sample." entries from `state`.
void recover_names(std::vector<OptimizerSlot>& slots, nn::StateDict& state, const StagedLoad& load) {
  std::map<std::string, std::vector<std::string>> by_origin, by_values;
  for (const auto& [key, sample] : state) {
    const std::size_t bar = key.find('|');
    if (!key.starts_with(kSamplePrefix) || bar == std::string::npos) continue;
    const std::string name = key.substr(kSamplePrefix.size(), bar - kSamplePrefix.size()), origin = key.substr(bar + 1);
    by_origin[origin].push_back(name);
    by_values[sample_key(origin, sample)].push_back(name);
  }
  if (std::erase_if(state, [](const auto& entry) { return entry.first.starts_with(kSamplePrefix); }) == 0) return;

  std::vector<std::string> names;
  bool all_found = true;
  for (const OptimizerSlot& slot : slots) {
    std::string& name = names.emplace_back(slot.parameter.name);
    if (!slot.origin) continue;
    std::vector<std::string>& same_origin = by_origin[*slot.origin];
    std::vector<std::string>& candidates =
        same_origin.size() == 1 ? same_origin
                                : by_values[sample_key(*slot.origin, sample_of(load.value_of(slot.parameter)))];
    if (candidates.empty()) all_found = false;
    else if (std::ranges::find(candidates, name) == candidates.end()) name = candidates.front();
    std::erase(candidates, name);
  }
  if (!all_found || std::set(names.begin(), names.end()).size() < names.size()) {
    warn_once(
        "an optimizer's state is matched by the order of its parameters alone; give them unique names, or load their "
        "weights first");
    return;
  }
  for (OptimizerSlot& slot : slots) slot.parameter.name = names[slot.index];
}

/// Validates the saved counters, and returns the step count.
double checked_steps(const nn::StateDict& state, const OptimizerState& optimizer) {
  const auto found = state.find(kCountersName);
  if (found == state.end()) fail<ValueError>("missing {}", kCountersName);
  if (found->second.shape() != Shape{kSavedCounters})
    fail<ShapeError>("{} is [{}], but the one to load is {}", kCountersName, kSavedCounters, found->second.shape());
  const std::vector<double> counters = found->second.to_vector<double>();
  for (std::size_t i = 0; i < offsetof(OptimizerCounters, grad_norm) / sizeof(double); ++i)
    check_range(fmt::format("the optimizer's counter {}", i), counters[i], 0x1p53);
  const double loss_scale = counters[offsetof(OptimizerCounters, loss_scale) / sizeof(double)];
  if (loss_scale == 0 || (loss_scale != 1 && !optimizer.rule.scales_loss))
    fail<ValueError>("the state has a loss scale of {}, which does not fit this optimizer's options", loss_scale);
  return counters[offsetof(OptimizerCounters, steps) / sizeof(double)];
}

}  // namespace

void OptimizerState::prepare(OptimizerSlot& slot, const Tensor& weight) const {
  forbid_in_capture("a parameter trains for the first time, so the optimizer must make its state");
  const TensorOptions wide{accumulator_dtype(slot.parameter.dtype()), slot.parameter.device()};
  nn::StateDict state;
  if (settings.custom != nullptr) {
    for (const auto& [kind, value] : settings.custom->initial_state(raw_clone(weight, wide))) {
      if (kind.empty() || kind.find('.') != std::string::npos || kind == "master" || kind == "steps" ||
          kind == "sample")
        fail<ValueError>("'{}' cannot name a part of an optimizer's state", kind);
      state[kind] = raw_clone(value, wide);
    }
  } else {
    if (rule.method == UpdateMethod::adam || rule.beta1 != 0) state["first_moment"] = raw_full(weight.shape(), 0, wide);
    if (rule.method == UpdateMethod::adam) state["second_moment"] = raw_full(weight.shape(), 0, wide);
  }
  slot.master = wide.dtype != slot.parameter.dtype() ? raw_clone(weight, wide) : Tensor{};
  slot.state = std::move(state);
  slot.prepared_as = slot.parameter.dtype();
}

nn::StateDict OptimizerState::state_dict() const {
  nn::StateDict list{{kCountersName, saved_counters(numbers)}};
  if (rate_was_set) list[kRateSetName] = rate_set_at(numbers);
  for (const OptimizerSlot& slot : slots) {
    list_tensors(slot, list);
    const bool has_own_steps =
        settings.custom != nullptr || (rule.method == UpdateMethod::adam && slot.has_missed_a_step);
    if (slot.prepared_as && has_own_steps) list[steps_name(slot)] = numbers.steps_of(slot);
    if (slot.origin)
      list[fmt::format("{}{}|{}", kSamplePrefix, slot.parameter.name, *slot.origin)] = sample_of(slot.parameter);
  }
  return list;
}

void OptimizerState::stage(StagedLoad& load, nn::StateDict state) {
  forbid_in_capture("loading would not repeat");
  const double steps = checked_steps(state, *this);
  std::vector<OptimizerSlot> loaded = slots;
  for (const OptimizerSlot& slot : loaded) check_unmoved(slot);
  recover_names(loaded, state, load);
  std::set<std::string> trained;
  for (const auto& [key, tensor] : state)
    if (const std::size_t dot = key.find('.'); dot != std::string::npos) trained.insert(key.substr(dot + 1));
  if (steps > 0 && trained.empty() && rule.method != UpdateMethod::sgd)
    fail<ValueError>("the state has {} steps and no moments, as SGD leaves it, and does not fit {}", steps,
                     settings.name);

  // Entries that a saved state may omit are filled in with their defaults, so that one strict load sets everything.
  const auto number = [](double value) { return raw_full({}, value, {f64}); };
  const bool has_set_rate = !state.try_emplace(kRateSetName, number(0)).second;
  nn::StateDict targets{{kCountersName, saved_counters(numbers)}, {kRateSetName, rate_set_at(numbers)}};
  for (OptimizerSlot& slot : loaded) {
    const bool has_trained = trained.contains(slot.parameter.name);
    if (has_trained && !slot.prepared_as) prepare(slot, slot.parameter);
    if (!has_trained && slot.prepared_as) {
      OptimizerSlot fresh = slot;
      prepare(fresh, load.value_of(slot.parameter));
      list_tensors(fresh, state);
    }
    list_tensors(slot, targets);
    const auto [own_steps, is_implied] = state.try_emplace(steps_name(slot), number(has_trained ? steps : 0));
    if (own_steps->second.rank() == 0) check_range(own_steps->first, own_steps->second.item<double>(), 0x1p53);
    if (!is_implied || (!has_trained && steps > 0)) slot.has_missed_a_step = true;
    targets[steps_name(slot)] = numbers.steps_of(slot);
  }

  std::vector<nn::Parameter> named_targets;
  named_targets.reserve(targets.size());
  for (const auto& [name, tensor] : targets) named_targets.emplace_back(tensor, name);
  load.stage(named_targets, state, {});
  load.on_commit([this, has_set_rate, loaded = std::move(loaded)]() mutable {
    slots = std::move(loaded);
    rate_was_set = has_set_rate;
  });
}

}  // namespace retape::detail
