#include <algorithm>
#include <atomic>
#include <exception>
#include <iterator>
#include <ostream>
#include <retape/autograd/leaf.hpp>
#include <retape/core/check.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/raw.hpp>
#include <retape/core/warn.hpp>
#include <retape/nn/module.hpp>
#include <retape/nn/staged_load.hpp>
#include <unordered_set>
#include <utility>

struct retape::detail::HookState {
  HookState(std::function<Tensor(const Tensor&, const Tensor&)> function, std::string path)
      : function(std::move(function)), path(std::move(path)) {}
  /// Warns of a hook that never ran. add_hook() cannot check that, since a user's module may never call run_hooks().
  ~HookState() {
    if (has_run || std::uncaught_exceptions() > 0) return;
    warn_once(fmt::format("a hook on '{}' never ran: the module was not called, or does not call run_hooks", path));
  }

  std::function<Tensor(const Tensor&, const Tensor&)> function;
  std::string path;
  std::atomic<bool> has_run = false;
};

namespace retape::nn {
namespace {

DType buffer_dtype(const Tensor& buffer, DType model_dtype) {
  return is_floating(buffer.dtype()) ? detail::accumulator_dtype(model_dtype) : buffer.dtype();
}

}  // namespace

Module::Module(Module* parent, std::string_view name) : parent_(parent), name_in_parent_(name), path_(name) {
  if (parent == nullptr) return;
  if (!parent->path_.empty()) path_ = parent->path_ + "." + path_;
  options_ = parent->options_;
  training_ = parent->training_;
  parent->add({.name = name_in_parent_, .child = this});
}

Module::~Module() {
  for (const auto& [name, member] : members_)
    if (member.child != nullptr) member.child->parent_ = nullptr;
  if (parent_ != nullptr) parent_->members_.erase(name_in_parent_);
}

void Module::add(Member member) {
  const auto scope = enter();
  const std::string name = member.name;
  if (name.empty()) detail::fail<ValueError>("a module's member needs a name");
  member.order = members_registered_++;
  if (!members_.try_emplace(name, std::move(member)).second)
    detail::fail<ValueError>("two members of a module are named '{}'", name);
}

std::vector<const Module::Member*> Module::members_in_order() const {
  std::vector<const Member*> members;
  members.reserve(members_.size());
  for (const auto& [name, member] : members_) members.push_back(&member);
  std::ranges::sort(members, {}, &Member::order);
  return members;
}

std::vector<const Module*> Module::modules() const {
  std::vector<const Module*> found{this};
  for (const Member* member : members_in_order())
    if (member->child != nullptr) std::ranges::copy(member->child->modules(), std::back_inserter(found));
  return found;
}

std::vector<Module*> Module::modules() {
  std::vector<Module*> found;
  for (const Module* module : std::as_const(*this).modules()) found.push_back(const_cast<Module*>(module));
  return found;
}

Module& Module::submodule(std::string_view name) {
  const std::string wanted = path_.empty() ? std::string(name) : fmt::format("{}.{}", path_, name);
  for (Module* module : modules())
    if (module->path_ == wanted) return *module;
  detail::fail<IndexError>("submodule: there is no module named '{}'", wanted);
}

HookHandle Module::add_hook(std::function<Tensor(const Tensor&, const Tensor&)> hook) {
  if (!hook) detail::fail<ValueError>("add_hook: the function is empty");
  HookHandle handle;
  handle.state_ = std::make_shared<detail::HookState>(std::move(hook), path_);
  std::erase_if(output_hooks_, [](const auto& earlier) { return earlier.expired(); });
  output_hooks_.push_back(handle.state_);
  return handle;
}

Tensor Module::run_hooks(const Tensor& input, Tensor output) const {
  // A copy, since a hook may add hooks.
  for (const std::weak_ptr<detail::HookState>& entry : std::vector(output_hooks_)) {
    const std::shared_ptr<detail::HookState> hook = entry.lock();
    if (!hook) continue;
    hook->has_run = true;
    if (Tensor replacement = hook->function(input, output); replacement.defined()) output = std::move(replacement);
  }
  return output;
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
  Tensor tensor = detail::checked_clone(name, value, {buffer_dtype(value, options_.dtype), options_.device});
  add({.name = std::string(name), .tensor = tensor, .is_buffer = true});
  return tensor;
}

detail::ScopedValue<std::string_view> Module::enter() const { return {detail::context().module, path_}; }

void Module::collect(const std::string& prefix, std::vector<Member>& found) const {
  for (const Member* member : members_in_order()) {
    if (member->child != nullptr) member->child->collect(prefix + member->name + ".", found);
    else found.push_back({.name = prefix + member->name, .tensor = member->tensor, .is_buffer = member->is_buffer});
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
    if (!member.is_buffer) found.emplace_back(member.tensor, member.name, path_);
  return found;
}

std::vector<Parameter> Module::buffers() const {
  std::vector<Parameter> found;
  for (const Member& member : distinct_tensors())
    if (member.is_buffer) found.emplace_back(member.tensor, member.name, path_);
  return found;
}

StateDict Module::state_dict() const {
  StateDict state;
  for (const Member& member : distinct_tensors())
    if (!state.emplace(member.name, member.tensor).second)
      detail::fail<ValueError>("state_dict: two tensors are named '{}'", member.name);
  return state;
}

LoadResult Module::load_state_dict(const StateDict& state, const LoadOptions& options) {
  const detail::OpScope op("load_state_dict");
  detail::StagedLoad load;
  LoadResult result = load.stage(*this, state, options);
  load.commit();
  return result;
}

void Module::convert(const std::function<TensorOptions(const Member&)>& target) {
  const detail::OpScope op("to");
  detail::forbid_in_capture("moving a module would not repeat");
  // Copying everything first leaves the module whole if memory runs out or a value does not fit.
  std::vector<std::pair<Tensor, Tensor>> moved;
  for (const Member& member : distinct_tensors()) {
    const TensorOptions wanted = target(member);
    if (wanted.dtype != member.tensor.dtype() || wanted.device != member.tensor.device())
      moved.emplace_back(member.tensor, detail::checked_clone(member.name, member.tensor, wanted));
  }
  for (const auto& [tensor, data] : moved) detail::replace_data(tensor, data);
}

void Module::to(Device device) {
  convert([&](const Member& member) { return TensorOptions{member.tensor.dtype(), device}; });
  for (Module* module : modules()) module->options_.device = device;
}

void Module::to(DType dtype) {
  if (!is_floating(dtype)) detail::fail<DTypeError>("to: parameters must be floating, not {}", dtype);
  convert([&](const Member& member) {
    return TensorOptions{member.is_buffer ? buffer_dtype(member.tensor, dtype) : dtype, member.tensor.device()};
  });
  for (Module* module : modules()) module->options_.dtype = dtype;
}

void Module::train(bool training) {
  for (Module* module : modules()) module->training_ = training;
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
  for (const auto& [name, child, tensor, is_buffer, order] : members) {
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
