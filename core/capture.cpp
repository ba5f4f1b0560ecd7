#include <algorithm>
#include <array>
#include <map>
#include <retape/core/capture.hpp>
#include <retape/core/capture_state.hpp>
#include <retape/core/check.hpp>
#include <retape/core/deferral.hpp>
#include <retape/core/random.hpp>
#include <retape/core/warn.hpp>

namespace retape {
namespace detail {
namespace {

using Tensors = std::vector<Tensor>;

Tensors copies_on(Device device, const Tensors& arguments) {
  Tensors copies;
  copies.reserve(arguments.size());
  for (const Tensor& argument : arguments) copies.push_back(raw_clone(argument, {argument.dtype(), device}));
  return copies;
}

std::vector<std::uint64_t> versions_of(const Tensors& tensors) {
  std::vector<std::uint64_t> versions;
  for (const Tensor& x : tensors) versions.push_back(x.state().storage->version);
  return versions;
}

void copy_back(const Tensors& copies, const Tensors& arguments, std::size_t index) {
  const Tensor& argument = arguments[index];
  for (int axis = 0; axis < argument.rank(); ++axis)
    if (argument.size(axis) > 1 && argument.strides()[axis] == 0)
      fail<ValueError>("capture: the step wrote to argument {} {}, which repeats its elements; clone it first", index,
                       argument.shape());
  mark_written(argument);
  raw_copy(argument, copies[index]);
}

/// The results of one run of the function on copies of the arguments, and the indices of the arguments it wrote to.
struct Outcome {
  Tensors results;
  std::vector<std::size_t> written;

  /// Each run gets handles of its own, so that no gradient carries over from the one before.
  template <class Call>
  static Outcome of(const Call& call, const Tensors& copies) {
    Tensors handles;
    for (const Tensor& copy : copies) handles.push_back(alias(copy));
    const std::vector<std::uint64_t> before = versions_of(copies);
    Outcome outcome{call(handles)};
    for (Tensor& result : outcome.results)
      if (result.defined()) result = cut_by_capture(result);
    // A graph must hold all of the step's work, also for tensors that outlive it in other variables.
    compute_pending(Pending::everything);
    for (std::size_t i = 0; i < copies.size(); ++i)
      if (copies[i].state().storage->version != before[i]) outcome.written.push_back(i);
    return outcome;
  }

  /// Copies written arguments back to the caller's tensors, and returns copies of the results, safe from later runs.
  Tensors deliver(const Tensors& copies, const Tensors& arguments) const {
    for (const std::size_t i : written) copy_back(copies, arguments, i);
    Tensors owned = results;
    for (Tensor& result : owned) {
      if (!result.defined()) continue;
      const Tensor copy = raw_clone(result, result.options());
      copy.state().autograd = result.state().autograd;
      result = copy;
    }
    return owned;
  }
};

}  // namespace

/// The graph for one set of shapes and modes. On the CPU it only notes that those were seen before.
struct Recordings::Recording {
  Modes modes = detail::modes();
  std::vector<std::pair<Shape, DType>> types;
  Tensors arguments;
  Tensor random;
  std::uint64_t draws = 0;
  CaptureState state;
  Outcome outcome;
  std::unique_ptr<Graph> graph;
  bool keeps_tensors = false;  // the function left tensors of the graph's pools with its caller

  bool serves(const Tensors& given) const {
    const auto alike = [](const auto& type, const Tensor& x) {
      return type.first == x.shape() && type.second == x.dtype();
    };
    return modes == detail::modes() && std::equal(types.begin(), types.end(), given.begin(), given.end(), alike);
  }

  /// False once a tensor that the step uses has been given other memory, as when a module is moved.
  bool is_current() const {
    return std::ranges::none_of(state.uses, [](const auto& use) { return use.second.storage->abandoned; }) &&
           std::ranges::all_of(state.assumptions, [](const auto& holds) { return holds(); });
  }

  /// The reference count of the graph's pools, to which each live block adds 1, less the blocks that only the results
  /// hold. If recording raises the count, the function has left tensors with its caller.
  std::int64_t references_to_pools() const {
    std::map<const Storage*, std::int64_t> seen;
    std::int64_t references = state.pool.use_count() + state.branch_pool.use_count();
    for (const Tensor& result : outcome.results) {
      if (!result.defined()) continue;
      const std::shared_ptr<Storage>& storage = result.state().storage;
      const bool in_pools = storage->pool() == state.pool.get() || storage->pool() == state.branch_pool.get();
      if (in_pools && ++seen[storage.get()] == holders(storage)) --references;
    }
    return references;
  }

  /// The graphs of one step never run at once, so they share their pools, unless a graph's tensors outlive its replay.
  void record(Device device, const Function& function, const std::vector<std::shared_ptr<Recording>>& all) {
    const auto sibling = std::ranges::find_if(all, [](const auto& other) { return other->state.pool != nullptr; });
    const bool shares =
        sibling != all.end() && std::ranges::none_of(all, [](const auto& other) { return other->keeps_tensors; });
    random = empty({2}, {i64, device});
    state = {.device = device,
             .pool = shares ? (*sibling)->state.pool : make_pool(device),
             .random = {random_state().draws, view(random).as<std::uint64_t>()},
             .branch_pool = shares ? (*sibling)->state.branch_pool : make_pool(device)};
    const std::int64_t references_before = references_to_pools();
    // The first run's blocks would otherwise lie idle beside the graph's own.
    device.release_cached_memory();
    const ScopedValue rewind(generator(), random_state());
    const ScopedValue capturing(current_step().capture, &state);
    backend(device).begin_capture();
    try {
      outcome = Outcome::of(function, arguments);
      await_background_work();
    } catch (...) {
      backend(device).end_capture();
      throw;
    }
    graph = backend(device).end_capture();
    keeps_tensors = references_to_pools() > references_before;
    for (const auto& other : all)
      if (keeps_tensors && other.get() != this && other->state.pool == state.pool) other->discard();
    draws = random_state().draws - state.random.first_draw;
    std::erase_if(state.marks, [&](const auto& mark) {
      return !state.uses.contains(mark.first) || *mark.second != mark.first->version;
    });
  }

  /// Shapes that keep growing leave a shared pool full of segments that are too small. The graphs then give it up for
  /// one that starts large enough, and each is recorded again when its shape next comes.
  static void leave_outgrown_pool(Device device, const std::vector<std::shared_ptr<Recording>>& all) {
    const auto holder = std::ranges::find_if(all, [](const auto& other) { return other->state.pool != nullptr; });
    if (holder == all.end() || std::ranges::any_of(all, [](const auto& other) { return other->keeps_tensors; })) return;
    const std::shared_ptr<Pool> pool = replacement_if_outgrown(*(*holder)->state.pool);
    if (!pool) return;
    const std::shared_ptr<Pool> branch_pool = make_pool(device);
    for (const auto& recording : all) {
      recording->discard();
      recording->state.pool = pool;
      recording->state.branch_pool = branch_pool;
    }
  }

  /// Gives back the graph's memory, which no other op could use.
  void discard() {
    graph.reset();
    outcome = {};
    state = {};
  }

  void replay() const {
    if (draws > 0) {
      const std::array words{generator().seed, generator().draws};
      backend(state.device).upload(view(random).data, words.data(), sizeof words);
      generator().draws += draws;
    }
    graph->launch();
    for (const auto& [address, use] : state.uses) use.storage->version += use.written ? 1 : 0;
    for (const auto& [storage, version] : state.marks) *version = storage->version;
  }
};

Recordings::Recordings(Device device, Function function, const CaptureOptions& options)
    : device_(device), function_(std::move(function)), options_(options) {}

Tensors Recordings::call(const Tensors& arguments) const {
  const ScopedValue fusion(modes().fuse, options_.fuse && (device_.is_gpu() || modes().fuse));
  return function_(arguments);
}

/// An argument that requires a gradient has a new tape at each call, and its backward runs later on the host. A graph
/// can repeat neither, so the function is simply called.
Tensors Recordings::call_with_gradients(const Tensors& arguments) const {
  if (backend(device_).can_capture() && !is_capturing())
    warn_once(
        "capture: an argument requires a gradient, so the step is called and not replayed; detach() it if it can be");
  Tensors moved;
  for (const Tensor& argument : arguments) moved.push_back(argument.to(device_));
  const std::vector<std::uint64_t> before = versions_of(moved);
  Tensors results = call(moved);
  const std::vector<std::uint64_t> after = versions_of(moved);
  for (std::size_t i = 0; i < moved.size(); ++i)
    if (after[i] != before[i] && !moved[i].is(arguments[i])) copy_back(moved, arguments, i);
  return results;
}

Tensors Recordings::run(const Tensors& arguments) {
  if (modes().grad && std::ranges::any_of(arguments, &Tensor::requires_grad)) return call_with_gradients(arguments);
  const auto function = [this](const Tensors& handles) { return call(handles); };
  const auto run_on = [&](const Tensors& copies) { return Outcome::of(function, copies).deliver(copies, arguments); };
  // A step inside another one becomes part of the outer graph.
  if (is_capturing()) return run_on(copies_on(device_, arguments));

  const bool can_capture = backend(device_).can_capture();
  const auto found = std::ranges::find_if(recordings_, [&](const auto& known) { return known->serves(arguments); });
  if (found == recordings_.end()) {
    Recording::leave_outgrown_pool(device_, recordings_);
    // Whatever a first call sets up, such as gradients and optimizer state, must not be part of the graph.
    auto recording = std::make_shared<Recording>();
    for (const Tensor& argument : arguments) recording->types.emplace_back(argument.shape(), argument.dtype());
    const Tensors copies = copies_on(device_, arguments);
    Tensors results = run_on(copies);
    if (can_capture) recording->arguments = copies;
    recordings_.push_back(std::move(recording));
    return results;
  }
  if (!can_capture) {
    const ScopedValue in_step(current_step().on_cpu, true);
    return run_on(copies_on(device_, arguments));
  }

  Recording& recording = **found;
  if (!recording.graph || recording.is_current()) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      mark_written(recording.arguments[i]);
      raw_copy(recording.arguments[i], arguments[i]);
    }
    // Pending fused work runs first: it must not be recorded into the graph, nor read memory after a replay wrote it.
    compute_pending(Pending::everything);
    try {
      if (!recording.graph) recording.record(device_, function, recordings_);
      if (!recording.state.needs_eager_run) recording.replay();
    } catch (...) {
      recording.discard();
      throw;
    }
    if (!recording.state.needs_eager_run) return recording.outcome.deliver(recording.arguments, arguments);
  }
  recordings_.erase(found);
  return run(arguments);
}

}  // namespace detail

CapturedStep::CapturedStep(Device device, Function function, const CaptureOptions& options)
    : recordings_(
          device,
          [function = std::move(function)](const std::vector<Tensor>& arguments) {
            return std::vector{function(arguments)};
          },
          options) {}

}  // namespace retape
