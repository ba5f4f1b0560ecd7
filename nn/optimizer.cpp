#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>
#include <retape/autograd/leaf.hpp>
#include <retape/core/check.hpp>
#include <retape/core/memory_order.hpp>
#include <retape/core/ordering.hpp>
#include <retape/nn/optimizer_state.hpp>
#include <retape/nn/staged_load.hpp>
#include <retape/ops/elementwise.hpp>
#include <set>
#include <unordered_map>

namespace retape::detail {

void check_range(std::string_view name, double value, double limit) {
  if (value >= 0 && value < limit) return;
  if (std::isinf(limit)) fail<ValueError>("{} is {}, but must be finite and not negative", name, value);
  fail<ValueError>("{} is {}, but must be at least 0 and below {}", name, value, limit);
}

void* address_to_write(const Tensor& x) {
  if (x.defined()) mark_written(x);
  return view(x).data;
}

Tensor OptimizerNumbers::counter(std::size_t byte_offset) const {
  return alias(values, {}, {}, static_cast<std::int64_t>(byte_offset / sizeof(double)));
}

Tensor OptimizerNumbers::steps_of(const OptimizerSlot& slot) const {
  return counter(sizeof(OptimizerCounters) + slot.index * sizeof(ParameterClock) + offsetof(ParameterClock, steps));
}

void OptimizerNumbers::advance(const std::vector<OptimizerSlot*>& stepped, const OptimizerRule& rule) const {
  std::vector<OptimizerTensor> tensors;
  tensors.reserve(stepped.size());
  for (const OptimizerSlot* slot : stepped)
    tensors.emplace_back(slot->describe()).grad = view(slot->parameter.grad()).data;
  auto* const counters = static_cast<OptimizerCounters*>(address_to_write(values));
  const auto clocks = static_cast<std::size_t>((values.numel() - kCounters) / kClock);
  backend(values).optimizer().advance(tensors, rule, counters,
                                      {reinterpret_cast<ParameterClock*>(counters + 1), clocks});
}

void OptimizerNumbers::update(const std::vector<OptimizerTensor>& tensors, const OptimizerRule& rule) const {
  const auto* const counters = static_cast<const OptimizerCounters*>(view(values).data);
  backend(values).optimizer().update(tensors, rule, counters, reinterpret_cast<const ParameterClock*>(counters + 1));
}

void OptimizerState::check_unmoved(const OptimizerSlot& slot) const {
  const nn::Parameter& parameter = slot.parameter;
  if (parameter.device() != numbers.values.device())
    fail<DeviceError>("{} is on {}, but the optimizer is on {}; move a model before building its optimizer",
                      parameter.name, parameter.device(), numbers.values.device());
  if (slot.prepared_as && slot.prepared_as != parameter.dtype())
    fail<DTypeError>("{} became {} after the optimizer was built; build a new one", parameter.name, parameter.dtype());
}

}  // namespace retape::detail

namespace retape::nn {
namespace {

using detail::address_to_write;
using detail::check_range;
using detail::fail;
using detail::OptimizerCounters;
using detail::OptimizerNumbers;
using detail::UpdateMethod;
using Slot = detail::OptimizerSlot;

detail::OptimizerRule checked_rule(const detail::OptimizerSettings& settings) {
  const OptimizerOptions& options = settings.options;
  const detail::OptimizerRule rule{.method = settings.method,
                                   .beta1 = settings.beta1,
                                   .beta2 = settings.beta2,
                                   .eps = settings.eps,
                                   .max_grad_norm = options.max_grad_norm,
                                   .warmup_steps = static_cast<double>(options.schedule.warmup_steps),
                                   .decay_steps = static_cast<double>(options.schedule.decay_steps),
                                   .min_lr = options.schedule.min_lr,
                                   .scales_loss = options.loss_scale != 0};
  const bool adam = rule.method == UpdateMethod::adam;
  check_range("lr", options.lr);
  check_range(adam ? "beta1" : "momentum", rule.beta1, 1);
  check_range("beta2", rule.beta2, 1);
  check_range("eps", rule.eps);
  if (adam && rule.eps < std::numeric_limits<float>::min())
    fail<ValueError>("eps is {}, which would turn a zero gradient into NaN", rule.eps);
  check_range("max_grad_norm", rule.max_grad_norm);
  check_range("warmup_steps", rule.warmup_steps);
  check_range("decay_steps", rule.decay_steps);
  check_range("min_lr", rule.min_lr);
  check_range("loss_scale", options.loss_scale);
  return rule;
}

std::vector<Slot> make_slots(const std::vector<ParameterGroup>& groups, double usual_decay) {
  std::vector<Slot> slots;
  std::unordered_map<const detail::TensorState*, const ParameterGroup*> seen;
  std::set<std::string> names;
  std::vector<std::string> given_names;
  for (const ParameterGroup& group : groups) {
    const double weight_decay = group.weight_decay.value_or(usual_decay);
    check_range("weight_decay", weight_decay);
    check_range("lr_scale", group.lr_scale);
    for (Parameter parameter : group.parameters) {
      const std::string given_name = parameter.name;
      if (parameter.name.empty()) parameter.name = fmt::format("parameter_{}", slots.size());
      if (const auto [first, is_first] = seen.try_emplace(&parameter.state(), &group); !is_first) {
        if (first->second != &group) fail<ValueError>("{} is in two groups", parameter.name);
        continue;
      }
      // Separate modules may each have a "weight".
      while (!names.insert(parameter.name).second) parameter.name += fmt::format("_{}", slots.size());
      detail::check_floating(parameter.name, parameter);
      if (!detail::is_leaf(parameter)) fail<AutogradError>("{} is the result of an op, not a leaf", parameter.name);
      detail::settle_order(parameter);
      if (!parameter.is_contiguous()) fail<ValueError>("{} is not contiguous; train a clone of it", parameter.name);
      slots.push_back({parameter, static_cast<std::int32_t>(slots.size()), group.lr_scale, weight_decay});
      given_names.push_back(given_name);
    }
  }
  if (slots.empty()) fail<ValueError>("there are no parameters");

  std::unordered_map<std::string, int> uses;
  for (const std::string& name : given_names) ++uses[name];
  for (Slot& slot : slots) {
    const std::string &name = given_names[slot.index], &owner = slot.parameter.owner;
    if (uses[name] > 1) slot.origin = owner.empty() ? name : fmt::format("{}.{}", owner, name);
  }
  return slots;
}

/// The slots that this step updates.
std::vector<Slot*> with_gradients(detail::OptimizerState& state) {
  std::vector<Slot*> stepped;
  std::string unused;
  for (Slot& slot : state.slots) {
    if (!slot.parameter.requires_grad()) continue;
    state.check_unmoved(slot);
    if (detail::grad_arrived(slot.parameter)) stepped.push_back(&slot);
    else unused += (unused.empty() ? "" : ", ") + slot.parameter.name;
  }
  if (stepped.empty() && unused.empty()) fail<AutogradError>("no parameter requires a gradient");
  if (stepped.empty() && unused.find(',') != std::string::npos)
    fail<AutogradError>("no parameter got a gradient; call backward() after zero_grad() and before step()");
  if (!unused.empty() && !state.settings.options.allow_unused)
    fail<AutogradError>("{} got no gradient; freeze what should not train, or set allow_unused", unused);
  return stepped;
}

/// AdamW and SGD, whose whole update is one kernel.
void step_built_in(const detail::OptimizerState& state, const std::vector<Slot*>& stepped) {
  std::vector<detail::OptimizerTensor> tensors;
  tensors.reserve(stepped.size());
  for (const Slot* slot : stepped) {
    const auto moment = [&](const char* name) {
      const auto found = slot->state.find(name);
      return found == slot->state.end() ? nullptr : address_to_write(found->second);
    };
    detail::OptimizerTensor& tensor = tensors.emplace_back(slot->describe());
    tensor.weight = address_to_write(slot->parameter);
    tensor.grad = detail::view(slot->parameter.grad()).data;
    tensor.master = address_to_write(slot->master);
    tensor.first_moment = moment("first_moment");
    tensor.second_moment = moment("second_moment");
  }
  state.numbers.advance(stepped, state.rule);
  state.numbers.update(tensors, state.rule);
}

}  // namespace

std::vector<ParameterGroup> decay_matrices_only(const std::vector<Parameter>& parameters) {
  std::vector<ParameterGroup> groups{{}, {.weight_decay = 0}};
  for (const Parameter& parameter : parameters) groups[parameter.rank() >= 2 ? 0 : 1].parameters.push_back(parameter);
  return groups;
}

Optimizer::Optimizer(const std::vector<ParameterGroup>& groups, const detail::OptimizerSettings& settings)
    : state_(std::make_unique<detail::OptimizerState>(detail::OptimizerState{settings})) {
  const detail::OpScope scope(settings.name);
  detail::forbid_in_capture("build the optimizer outside the step");
  detail::OptimizerRule& rule = state_->rule = checked_rule(settings);
  const std::vector<Slot>& slots = state_->slots = make_slots(groups, settings.options.weight_decay);
  const auto has_f32_state = [](const Slot& slot) { return slot.parameter.dtype() != f64; };
  if (rule.method != UpdateMethod::sgd && std::ranges::any_of(slots, has_f32_state))
    rule.largest_norm = std::sqrt(std::numeric_limits<float>::max() / (1 - rule.beta2)) / 2;

  const OptimizerCounters first{.base_lr = settings.options.lr,
                                .loss_scale = rule.scales_loss ? settings.options.loss_scale : 1};
  std::vector<double> numbers(OptimizerNumbers::kCounters + slots.size() * OptimizerNumbers::kClock);
  std::memcpy(numbers.data(), &first, sizeof first);
  state_->numbers = {detail::raw_clone(tensor(numbers), {f64, slots.front().parameter.device()})};
  for (const Slot& slot : slots) state_->check_unmoved(slot);
}

Optimizer::~Optimizer() = default;

void Optimizer::zero_grad() {
  const detail::OpScope scope("zero_grad");
  for (const Slot& slot : state_->slots) state_->check_unmoved(slot);
  std::vector<detail::OptimizerTensor> tensors;
  for (const Slot& slot : state_->slots)
    if (const Tensor grad = slot.parameter.grad(); grad.defined())
      tensors.push_back({.grad = address_to_write(grad), .size = grad.numel(), .dtype = grad.dtype()});
  detail::backend(state_->numbers.values).optimizer().zero_gradients(tensors);
  for (const Slot& slot : state_->slots) detail::mark_grad_zeroed(slot.parameter);
}

void Optimizer::step() {
  const detail::OpScope scope(state_->settings.name);
  const std::vector<Slot*> stepped = with_gradients(*state_);
  for (Slot* slot : stepped)
    if (!slot->prepared_as) state_->prepare(*slot, slot->parameter);
  if (state_->settings.custom != nullptr) state_->step_custom(stepped);
  else step_built_in(*state_, stepped);
  for (Slot& slot : state_->slots)
    if (!std::ranges::binary_search(stepped, &slot)) slot.has_missed_a_step = true;
}

Tensor Optimizer::scaled(const Tensor& loss) const {
  if (!state_->rule.scales_loss) return loss;
  const detail::OpScope scope("scaled");
  const Tensor wide = loss.to(detail::accumulator_dtype(loss.dtype()));
  return wide * detail::raw_clone(state_->numbers.counter(offsetof(OptimizerCounters, loss_scale)), wide.options());
}

void Optimizer::set_lr(double lr) {
  const detail::OpScope scope("set_lr");
  detail::forbid_in_capture("every replay would set the same rate; set it between steps, or use a Schedule");
  check_range("lr", lr);
  const OptimizerNumbers& numbers = state_->numbers;
  numbers.counter(offsetof(OptimizerCounters, base_lr)).fill_(lr);
  if (state_->rule.decay_steps == 0) return;
  detail::raw_copy(numbers.counter(offsetof(OptimizerCounters, rate_set_at)),
                   numbers.counter(offsetof(OptimizerCounters, steps)));
  state_->rate_was_set = true;
}

OptimizerStatus Optimizer::status() const {
  const detail::OpScope scope("status");
  const auto values = detail::alias(state_->numbers.values, {OptimizerNumbers::kCounters}, {1}, 0).to_vector<double>();
  OptimizerCounters counters;
  std::memcpy(static_cast<void*>(&counters), values.data(), sizeof counters);
  return {static_cast<std::int64_t>(counters.steps), static_cast<std::int64_t>(counters.skipped_steps), counters.lr,
          counters.grad_norm, counters.loss_scale};
}

StateDict Optimizer::state_dict() const { return state_->state_dict(); }

void Optimizer::load_state_dict(const StateDict& state) {
  const detail::OpScope scope("load_state_dict");
  detail::StagedLoad load;
  state_->stage(load, state);
  load.commit();
}

AdamW::AdamW(const std::vector<Parameter>& parameters, const AdamWOptions& options)
    : AdamW(std::vector{ParameterGroup{parameters}}, options) {}
AdamW::AdamW(const std::vector<ParameterGroup>& groups, const AdamWOptions& options)
    : Optimizer(groups, {"AdamW", detail::common_options(options), UpdateMethod::adam, options.beta1, options.beta2,
                         options.eps}) {}

SGD::SGD(const std::vector<Parameter>& parameters, const SGDOptions& options)
    : SGD(std::vector{ParameterGroup{parameters}}, options) {}
SGD::SGD(const std::vector<ParameterGroup>& groups, const SGDOptions& options)
    : Optimizer(groups, {"SGD", detail::common_options(options), UpdateMethod::sgd, options.momentum}) {}

}  // namespace retape::nn
