#include <algorithm>
#include <cstring>
#include <retape/core/check.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/raw.hpp>
#include <retape/nn/staged_load.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/reductions.hpp>
#include <set>
#include <unordered_map>

namespace retape::detail {
namespace {

/// "a, b, c and 12 more"
std::string some_of(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 3;
  std::string text;
  for (std::size_t i = 0; i < std::min(names.size(), kShown); ++i) text += (i > 0 ? ", " : "") + names[i];
  return names.size() > kShown ? fmt::format("{} and {} more", text, names.size() - kShown) : text;
}

bool same_bits(const Tensor& a, const Tensor& b) {
  const Tensor first = raw_clone(a, {.dtype = a.dtype()}), second = raw_clone(b, {.dtype = a.dtype()});
  return std::memcmp(view(first).data, view(second).data, first.numel() * size_of(first.dtype())) == 0;
}

/// Checks `source` against its target, and returns it in a form that commit() can copy without allocating. A source
/// that the load itself will overwrite is cloned.
Tensor prepared(const nn::Parameter& target, const Tensor& source, bool is_overwritten) {
  if (source.shape() != target.shape())
    fail<ShapeError>("{} is {}, but the one to load is {}", target.name, target.shape(), source.shape());
  if (is_floating(source.dtype()) != is_floating(target.dtype()))
    fail<DTypeError>("{} is {}, but the one to load is {}", target.name, target.dtype(), source.dtype());
  const bool ready = source.dtype() == target.dtype() && source.is_contiguous() && !is_overwritten &&
                     (source.device() == target.device() || !source.device().is_gpu());
  return ready ? source : checked_clone(target.name, source, {.dtype = target.dtype()});
}

/// PyTorch saves these beside the weights, and no layer here needs them.
bool is_bookkeeping(std::string_view name) {
  const std::string_view last = name.substr(name.rfind('.') + 1);
  return last == "num_batches_tracked" || last == "position_ids";
}

}  // namespace

Tensor checked_clone(std::string_view name, const Tensor& x, const TensorOptions& options) {
  Tensor copy = raw_clone(x, options);
  const bool widens = size_of(options.dtype) > size_of(x.dtype());
  if (options.dtype == x.dtype() || widens || x.numel() == 0) return copy;
  const bool floating = is_floating(options.dtype);
  if (floating && all(isfinite(copy)).item<bool>()) return copy;

  const Tensor before = raw_clone(x, {.dtype = x.dtype()}), after = raw_clone(copy, before.options());
  const Tensor lost = (floating ? isfinite(before) & ~isfinite(after) : before != after).flatten();
  if (!any(lost).item<bool>()) return copy;
  const Tensor value = before.flatten().select(0, argmax(lost.to(i32)).item<std::int64_t>());
  fail<ValueError>("{} has the value {:g}, which does not fit in {}", name, value.item<double>(), options.dtype);
}

nn::LoadResult StagedLoad::stage(nn::Module& module, const nn::StateDict& state, const nn::LoadOptions& options) {
  std::vector<nn::Module::Member> members;
  module.collect("", members);
  std::vector<nn::Parameter> targets;
  targets.reserve(members.size());
  for (const nn::Module::Member& member : members) targets.emplace_back(member.tensor, member.name);
  return stage(targets, state, options);
}

nn::LoadResult StagedLoad::stage(const std::vector<nn::Parameter>& targets, const nn::StateDict& state,
                                 const nn::LoadOptions& options) {
  forbid_in_capture("loading would not repeat");
  std::set<std::string> names;
  std::set<const Storage*> overwritten;
  for (const nn::Parameter& target : targets) {
    names.insert(target.name);
    overwritten.insert(target.state().storage.get());
  }

  std::unordered_map<const TensorState*, nn::Parameter> sources;
  for (const nn::Parameter& target : targets) {
    const auto found = state.find(target.name);
    if (found == state.end()) continue;
    const Tensor source = prepared(target, found->second, overwritten.contains(found->second.state().storage.get()));
    const auto [first, is_first] = sources.try_emplace(&target.state(), source, target.name);
    if (is_first) copies_[&target.state()] = {target, source};
    else if (!same_bits(first->second, source))
      fail<ValueError>("{} and {} are tied, but the ones to load differ", first->second.name, target.name);
  }

  std::vector<std::string> missing, unexpected;
  for (const nn::Parameter& target : targets)
    if (!sources.contains(&target.state())) missing.push_back(target.name);
  for (const auto& [name, tensor] : state)
    if (!names.contains(name) && !is_bookkeeping(name)) unexpected.push_back(name);
  // Even a lenient load is a mistake if nothing matches, as when every name has a prefix.
  if (!options.strict && !sources.empty()) return {std::move(missing), std::move(unexpected)};
  if (!missing.empty() && !unexpected.empty())
    fail<ValueError>("missing {}; unexpected {}", some_of(missing), some_of(unexpected));
  if (!missing.empty()) fail<ValueError>("missing {}", some_of(missing));
  if (!unexpected.empty()) fail<ValueError>("unexpected {}", some_of(unexpected));
  return {};
}

Tensor StagedLoad::value_of(const Tensor& x) const {
  const auto found = copies_.find(&x.state());
  return found == copies_.end() ? x : found->second.second;
}

void StagedLoad::commit() const {
  for (const auto& [key, copy] : copies_) {
    mark_written(copy.first);
    raw_copy(copy.first, copy.second);
  }
  for (const auto& action : actions_) action();
}

}  // namespace retape::detail
