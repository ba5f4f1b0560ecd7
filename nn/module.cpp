#include <algorithm>
#include <ostream>
#include <retape/autograd/leaf.hpp>
#include <retape/core/check.hpp>
#include <retape/core/raw.hpp>
#include <retape/nn/module.hpp>
#include <retape/nn/staged_load.hpp>
#include <unordered_set>

namespace retape::nn {
namespace {

DType buffer_dtype(const Tensor& buffer, DType model_dtype) {
  return is_floating(buffer.dtype()) ? detail::accumulator_dtype(model_dtype) : buffer.dtype();
}

}  // namespace

Module::Module(Module* parent, std::string_view name) : parent_(parent), path_(name) {
  if (parent == nullptr) return;
  if (!parent->path_.empty()) path_ = parent->path_ + "." + path_;
  options_ = parent->options_;
  training_ = parent->training_;
  parent->add({.name = std::string(name), .child = this});
}

Module::~Module() {
  for (const Member& member : members_)
    if (member.child != nullptr) member.child->parent_ = nullptr;
  if (parent_ != nullptr) std::erase_if(parent_->members_, [&](const Member& member) { return member.child == this; });
}

void Module::add(Member member) {
  const auto scope = enter();
  if (member.name.empty()) detail::fail<ValueError>("a module's member needs a name");
  if (std::ranges::count(members_, member.name, &Member::name) > 0)
    detail::fail<ValueError>("two members of a module are named '{}'", member.name);
  members_.push_back(std::move(member));
}

Tensor Module::parameter(std::string_view name, const Shape& shape, const Initializer& initializer) {
  const auto scope = enter();
  const detail::OpScope op("parameter");
  if (!initializer) detail::fail<ValueError>("{} has no initializer", name);
  const Tensor tensor = empty(shape, options());
  detail::check_floating(name, tensor);
  if (options_.initialize) initializer(tensor);
  add({.name = std::string(name), .tensor = tensor});
  return tensor.requires_grad_();
}

Tensor Module::tie(std::string_view name, const Tensor& parameter) {
  const auto scope = enter();
  if (!detail::is_leaf(parameter))
    detail::fail<AutogradError>("{} can be tied only to a parameter itself, not to the result of an op", name);
  add({.name = std::string(name), .tensor = parameter});
  return parameter;
}

Tensor Module::buffer(std::string_view name, const Tensor& value) {
  Tensor tensor = detail::raw_clone(value, {buffer_dtype(value, options_.dtype), options_.device});
  add({.name = std::string(name), .tensor = tensor, .is_buffer = true});
  return tensor;
}

detail::ScopedValue<std::string_view> Module::enter() const { return {detail::context().module, path_}; }

void Module::collect(const std::string& prefix, std::vector<Member>& found) const {
  for (const Member& member : members_) {
    if (member.child != nullptr) member.child->collect(prefix + member.name + ".", found);
    else found.push_back({.name = prefix + member.name, .tensor = member.tensor, .is_buffer = member.is_buffer});
  }
}

std::vector<Module::Member> Module::distinct_tensors() const {
  std::vector<Member> all, distinct;
  collect("", all);
  std::unordered_set<const detail::TensorState*> seen;
  for (Member& member : all)
    if (seen.insert(&member.tensor.state()).second) distinct.push_back(std::move(member));
  return distinct;
}

std::vector<Parameter> Module::parameters() const {
  std::vector<Parameter> found;
  for (const Member& member : distinct_tensors())
    if (!member.is_buffer) found.emplace_back(member.tensor, member.name);
  return found;
}

std::vector<Parameter> Module::buffers() const {
  std::vector<Parameter> found;
  for (const Member& member : distinct_tensors())
    if (member.is_buffer) found.emplace_back(member.tensor, member.name);
  return found;
}

StateDict Module::state_dict() const {
  StateDict state;
  for (const Member& member : distinct_tensors())
    if (!state.emplace(member.name, member.tensor).second)
      detail::fail<ValueError>("state_dict: two tensors are named '{}'", member.name);
  return state;
}

void Module::load_state_dict(const StateDict& state, const LoadOptions& options) {
  const detail::OpScope op("load_state_dict");
  std::vector<Member> all;
  collect("", all);
  std::vector<Parameter> targets;
  targets.reserve(all.size());
  for (const Member& member : all) targets.emplace_back(member.tensor, member.name);
  detail::StagedLoad load;
  load.stage(targets, state, options);
  load.commit();
}

void Module::for_each_module(const std::function<void(Module&)>& action) {
  action(*this);
  for (const Member& member : members_)
    if (member.child != nullptr) member.child->for_each_module(action);
}

void Module::convert(const std::function<TensorOptions(const Member&)>& target) {
  const detail::OpScope op("to");
  detail::forbid_in_capture("moving a module would not repeat");
  // Copying everything first leaves the module whole if memory runs out.
  std::vector<std::pair<Tensor, Tensor>> moved;
  for (const Member& member : distinct_tensors()) {
    const TensorOptions wanted = target(member);
    if (wanted.dtype != member.tensor.dtype() || wanted.device != member.tensor.device())
      moved.emplace_back(member.tensor, detail::raw_clone(member.tensor, wanted));
  }
  for (const auto& [tensor, data] : moved) detail::replace_data(tensor, data);
}

void Module::to(Device device) {
  convert([&](const Member& member) { return TensorOptions{member.tensor.dtype(), device}; });
  for_each_module([&](Module& module) { module.options_.device = device; });
}

void Module::to(DType dtype) {
  if (!is_floating(dtype)) detail::fail<DTypeError>("to: parameters must be floating, not {}", dtype);
  convert([&](const Member& member) {
    return TensorOptions{member.is_buffer ? buffer_dtype(member.tensor, dtype) : dtype, member.tensor.device()};
  });
  for_each_module([&](Module& module) { module.options_.dtype = dtype; });
}

void Module::train(bool training) {
  for_each_module([&](Module& module) { module.training_ = training; });
}

void Module::requires_grad_(bool wanted) {
  for (const Parameter& parameter : parameters()) parameter.requires_grad_(wanted);
}

void Module::zero_grad() {
  for (const Parameter& parameter : parameters()) parameter.zero_grad();
}

std::ostream& operator<<(std::ostream& out, const Module& module) {
  const std::vector<Module::Member> members = module.distinct_tensors();
  std::size_t width = 0;
  for (const Module::Member& member : members) width = std::max(width, member.name.size());
  std::int64_t total = 0, trainable = 0;
  double bytes = 0;
  for (const auto& [name, child, tensor, is_buffer] : members) {
    const char* note = tensor.requires_grad() ? "" : "  frozen";
    out << fmt::format("{:<{}}  {:<18} {:<4} {:>11}{}\n", name, width, to_string(tensor.shape()),
                       to_string(tensor.dtype()), tensor.numel(), is_buffer ? "  buffer" : note);
    total += is_buffer ? 0 : tensor.numel();
    trainable += tensor.requires_grad() ? tensor.numel() : 0;
    bytes += static_cast<double>(tensor.numel() * size_of(tensor.dtype()));
  }
  return out << fmt::format("{} parameters, {} trainable, {:.2f} MiB on {}\n", total, trainable, bytes / 0x1p20,
                            module.options_.device);
}

}  // namespace retape::nn
