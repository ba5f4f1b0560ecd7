#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>
#include <retape/autograd/leaf.hpp>
#include <retape/core/check.hpp>
#include <retape/core/kernels/optimizer.hpp>
#include <retape/core/raw.hpp>
#include <retape/nn/optimizer.hpp>
#include <retape/nn/staged_load.hpp>
#include <retape/ops/elementwise.hpp>
#include <set>
#include <unordered_map>

namespace retape::nn {
namespace {

using detail::fail;
using detail::OptimizerCounters;
using detail::view;

constexpr std::int64_t kCounters = sizeof(OptimizerCounters) / sizeof(double);
constexpr const char* kCountersName = "counters";

/// A parameter and what the optimizer keeps for it, which is made when it first trains.
struct Slot {
  Parameter parameter;
  double lr_scale = 1;
  double weight_decay = 0;
  std::optional<DType> prepared_as{};
  Tensor master{}, first_moment{}, second_moment{};

  void prepare(const detail::OptimizerRule& rule) {
    detail::forbid_in_capture("a parameter trains for the first time, so the optimizer must make its state");
    const TensorOptions wide{detail::accumulator_dtype(parameter.dtype()), parameter.device()};
    const auto zeros_if = [&](bool wanted) { return wanted ? detail::raw_full(parameter.shape(), 0, wide) : Tensor{}; };
    master = wide.dtype != parameter.dtype() ? detail::raw_clone(parameter, wide) : Tensor{};
    first_moment = zeros_if(rule.adam || rule.beta1 != 0);
    second_moment = zeros_if(rule.adam);
    prepared_as = parameter.dtype();
  }

  void list_state(std::vector<Parameter>& list) const {
    if (!prepared_as) return;
    if (master.defined()) list.emplace_back(master, "master." + parameter.name);
    if (first_moment.defined()) list.emplace_back(first_moment, "first_moment." + parameter.name);
    if (second_moment.defined()) list.emplace_back(second_moment, "second_moment." + parameter.name);
  }
};

void check_range(std::string_view name, double value, double limit = std::numeric_limits<double>::infinity()) {
  if (value >= 0 && value < limit) return;
  if (std::isinf(limit)) fail<ValueError>("{} is {}, but must be finite and not negative", name, value);
  fail<ValueError>("{} is {}, but must be at least 0 and below {}", name, value, limit);
}

void* written(const Tensor& x) {
  if (x.defined()) detail::mark_written(x);
  return view(x).data;
}

template <class Options>
detail::OptimizerRule common_rule(const Options& options) {
  return {.max_grad_norm = options.max_grad_norm,
          .warmup_steps = static_cast<double>(options.schedule.warmup_steps),
          .decay_steps = static_cast<double>(options.schedule.decay_steps),
          .min_lr = options.schedule.min_lr,
          .scales_loss = options.loss_scale != 0};
}

}  // namespace

struct Optimizer::Settings {
  std::string_view name;
  detail::OptimizerRule rule;
  double lr, weight_decay, loss_scale;
  bool allow_unused;

  explicit Settings(const AdamWOptions& options) : Settings("AdamW", options) {
    rule.beta1 = options.beta1;
    rule.beta2 = options.beta2;
    rule.eps = options.eps;
  }
  explicit Settings(const SGDOptions& options) : Settings("SGD", options) {
    rule.adam = false;
    rule.beta1 = options.momentum;
  }
  template <class Options>
  Settings(std::string_view name, const Options& options)
      : name(name),
        rule(common_rule(options)),
        lr(options.lr),
        weight_decay(options.weight_decay),
        loss_scale(options.loss_scale),
        allow_unused(options.allow_unused) {}

  void check() const {
    check_range("lr", lr);
    check_range(rule.adam ? "beta1" : "momentum", rule.beta1, 1);
    check_range("beta2", rule.beta2, 1);
    check_range("eps", rule.eps);
    if (rule.adam && rule.eps < std::numeric_limits<float>::min())
      fail<ValueError>("eps is {}, which would turn a zero gradient into NaN", rule.eps);
    check_range("max_grad_norm", rule.max_grad_norm);
    check_range("warmup_steps", rule.warmup_steps);
    check_range("decay_steps", rule.decay_steps);
    check_range("min_lr", rule.min_lr);
    check_range("loss_scale", loss_scale);
  }
};

struct Optimizer::State {
  Settings settings;
  std::vector<Slot> slots{};
  Tensor counters{};

  Tensor counter(std::size_t byte_offset) const {
    return detail::alias(counters, {}, {}, static_cast<std::int64_t>(byte_offset / sizeof(double)));
  }

  void check_unmoved(const Slot& slot) const {
    const Parameter& parameter = slot.parameter;
    if (parameter.device() != counters.device())
      fail<DeviceError>("{} is on {}, but the optimizer is on {}; move a model before building its optimizer",
                        parameter.name, parameter.device(), counters.device());
    if (slot.prepared_as && slot.prepared_as != parameter.dtype())
      fail<DTypeError>("{} became {} after the optimizer was built; build a new one", parameter.name,
                       parameter.dtype());
  }
};

std::vector<ParameterGroup> decay_matrices_only(const std::vector<Parameter>& parameters) {
  std::vector<ParameterGroup> groups{{}, {.weight_decay = 0}};
  for (const Parameter& parameter : parameters) groups[parameter.rank() >= 2 ? 0 : 1].parameters.push_back(parameter);
  return groups;
}

Optimizer::Optimizer(const std::vector<ParameterGroup>& groups, const Settings& settings)
    : state_(std::make_unique<State>(State{settings})) {
  const detail::OpScope scope(settings.name);
  detail::forbid_in_capture("build the optimizer outside the step");
  settings.check();
  std::vector<Slot>& slots = state_->slots;
  std::unordered_map<const detail::TensorState*, const ParameterGroup*> seen;
  std::set<std::string> names;
  for (const ParameterGroup& group : groups) {
    const double weight_decay = group.weight_decay.value_or(settings.weight_decay);
    check_range("weight_decay", weight_decay);
    check_range("lr_scale", group.lr_scale);
    for (Parameter parameter : group.parameters) {
      if (parameter.name.empty()) parameter.name = fmt::format("parameter_{}", slots.size());
      if (const auto [first, is_first] = seen.try_emplace(&parameter.state(), &group); !is_first) {
        if (first->second != &group) fail<ValueError>("{} is in two groups", parameter.name);
        continue;
      }
      // Separate modules may each have a "weight".
      while (!names.insert(parameter.name).second) parameter.name += fmt::format("_{}", slots.size());
      detail::check_floating(parameter.name, parameter);
      if (!detail::is_leaf(parameter)) fail<AutogradError>("{} is the result of an op, not a leaf", parameter.name);
      if (!parameter.is_contiguous()) fail<ValueError>("{} is not contiguous; train a clone of it", parameter.name);
      slots.push_back({.parameter = parameter, .lr_scale = group.lr_scale, .weight_decay = weight_decay});
    }
  }
  if (slots.empty()) fail<ValueError>("there are no parameters");

  const OptimizerCounters first{.base_lr = settings.lr,
                                .loss_scale = settings.rule.scales_loss ? settings.loss_scale : 1};
  state_->counters = detail::raw_clone(detail::from_host(&first, kCounters, {kCounters}, f64),
                                       {f64, slots.front().parameter.device()});
  for (const Slot& slot : slots) state_->check_unmoved(slot);
}

Optimizer::~Optimizer() = default;

void Optimizer::zero_grad() {
  const detail::OpScope scope("zero_grad");
  std::vector<detail::OptimizerTensor> tensors;
  for (const Slot& slot : state_->slots) {
    state_->check_unmoved(slot);
    if (const Tensor grad = slot.parameter.grad(); grad.defined())
      tensors.push_back({.grad = written(grad), .size = grad.numel(), .dtype = grad.dtype()});
  }
  detail::backend(state_->counters).optimizer().zero_gradients(tensors);
  for (const Slot& slot : state_->slots) detail::mark_grad_zeroed(slot.parameter);
}

void Optimizer::step() {
  const Settings& settings = state_->settings;
  const detail::OpScope scope(settings.name);
  std::vector<Slot*> stepped;
  std::string unused;
  for (Slot& slot : state_->slots) {
    if (!slot.parameter.requires_grad()) continue;
    state_->check_unmoved(slot);
    if (detail::grad_arrived(slot.parameter)) stepped.push_back(&slot);
    else unused += (unused.empty() ? "" : ", ") + slot.parameter.name;
  }
  if (stepped.empty() && unused.empty()) fail<AutogradError>("no parameter requires a gradient");
  if (stepped.empty() && unused.find(',') != std::string::npos)
    fail<AutogradError>("no parameter got a gradient; call backward() after zero_grad() and before step()");
  if (!unused.empty() && !settings.allow_unused)
    fail<AutogradError>("{} got no gradient; freeze what should not train, or set allow_unused", unused);

  for (Slot* slot : stepped)
    if (!slot->prepared_as) slot->prepare(settings.rule);
  std::vector<detail::OptimizerTensor> tensors;
  tensors.reserve(stepped.size());
  for (const Slot* slot : stepped) {
    const Tensor& weight = slot->parameter;
    tensors.push_back({written(weight), view(weight.grad()).data, written(slot->master), written(slot->first_moment),
                       written(slot->second_moment), weight.numel(), weight.dtype(), slot->lr_scale,
                       slot->weight_decay});
  }
  const Tensor& counters = state_->counters;
  detail::backend(counters).optimizer().step(tensors, settings.rule,
                                             static_cast<OptimizerCounters*>(written(counters)));
}

Tensor Optimizer::scaled(const Tensor& loss) const {
  if (!state_->settings.rule.scales_loss) return loss;
  const detail::OpScope scope("scaled");
  const Tensor wide = loss.to(detail::accumulator_dtype(loss.dtype()));
  return wide * detail::raw_clone(state_->counter(offsetof(OptimizerCounters, loss_scale)), wide.options());
}

void Optimizer::set_lr(double lr) {
  const detail::OpScope scope("set_lr");
  detail::forbid_in_capture("every replay would set the same rate; set it between steps, or use a Schedule");
  check_range("lr", lr);
  const Tensor base_lr = state_->counter(offsetof(OptimizerCounters, base_lr));
  detail::primitives(base_lr).fill(view(base_lr), lr);
}

OptimizerStatus Optimizer::status() const {
  const detail::OpScope scope("status");
  const std::vector<double> values = state_->counters.to_vector<double>();
  OptimizerCounters counters;
  std::memcpy(static_cast<void*>(&counters), values.data(), sizeof counters);
  return {static_cast<std::int64_t>(counters.steps), static_cast<std::int64_t>(counters.skipped_steps), counters.lr,
          counters.grad_norm, counters.loss_scale};
}

StateDict Optimizer::state_dict() const {
  std::vector<Parameter> list{{state_->counters, kCountersName}};
  for (const Slot& slot : state_->slots) slot.list_state(list);
  StateDict state;
  for (const Parameter& entry : list) state.emplace(entry.name, entry);
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  load_together(state, [] {});
}

void Optimizer::load_together(const StateDict& state, const std::function<void()>& load_other) {
  const detail::OpScope scope("load_state_dict");
  std::vector<Slot> slots = state_->slots;
  std::vector<Parameter> targets{{state_->counters, kCountersName}}, untrained;
  for (Slot& slot : slots) {
    state_->check_unmoved(slot);
    const std::string& name = slot.parameter.name;
    const bool saved = state.contains("first_moment." + name) || state.contains("master." + name);
    if (saved && !slot.prepared_as) slot.prepare(state_->settings.rule);
    slot.list_state(saved ? targets : untrained);
  }
  detail::StagedLoad load;
  load.stage(targets, state, {});
  const std::vector<double> counters = state.at(kCountersName).to_vector<double>();
  for (std::size_t i = 0; i < offsetof(OptimizerCounters, grad_norm) / sizeof(double); ++i)
    check_range(fmt::format("the optimizer's counter {}", i), counters[i], 0x1p53);
  const double loss_scale = counters[offsetof(OptimizerCounters, loss_scale) / sizeof(double)];
  if (loss_scale == 0 || (loss_scale != 1 && !state_->settings.rule.scales_loss))
    fail<ValueError>("the state has a loss scale of {}, which does not fit this optimizer's options", loss_scale);

  load_other();
  load.commit();
  // A parameter that had not trained when the state was saved starts afresh.
  for (const Tensor& tensor : untrained)
    if (tensor.numel() > 0) detail::primitives(tensor).fill(view(tensor), 0);
  state_->slots = std::move(slots);
}

AdamW::AdamW(const std::vector<Parameter>& parameters, const AdamWOptions& options)
    : AdamW(std::vector{ParameterGroup{parameters}}, options) {}
AdamW::AdamW(const std::vector<ParameterGroup>& groups, const AdamWOptions& options)
    : Optimizer(groups, Settings(options)) {}

SGD::SGD(const std::vector<Parameter>& parameters, const SGDOptions& options)
    : SGD(std::vector{ParameterGroup{parameters}}, options) {}
SGD::SGD(const std::vector<ParameterGroup>& groups, const SGDOptions& options) : Optimizer(groups, Settings(options)) {}

}  // namespace retape::nn
