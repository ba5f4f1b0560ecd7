// When pending values are computed: when their memory is needed, before their inputs are written, at the end of a
// scope, and before they keep too much memory alive.

#include <algorithm>
#include <retape/core/context.hpp>
#include <retape/core/ordering.hpp>
#include <retape/fusion/fuse.hpp>
#include <retape/fusion/kernel.hpp>
#include <unordered_set>
#include <utility>

namespace retape {
namespace detail {
namespace {

using Storages = std::vector<std::shared_ptr<Storage>>;

/// At most this many pieces of a cat, or final stages of column sums, share a launch.
constexpr std::size_t kMostTogether = 8;

void advance(Storage& storage, const Wishes& wishes);

Shape result_shape(const Recipe& recipe) {
  Shape shape = recipe.shape;
  for (int axis = 0; axis < shape.rank(); ++axis)
    if (recipe.result.strides[axis] == 0) shape[axis] = 1;
  return shape;
}

/// A job over the axes of a shape that are longer than 1, in the memory order of the first destination.
Job job_for(Device device, const Shape& shape, std::vector<Request> requests) {
  const Request& first = requests[0];
  const Shape order =
      memory_order(shape, (first.destination.storage != nullptr ? first.destination : first.value).strides);
  const auto rearranged = [&](const Shape& values) {
    Shape result;
    for (const std::int64_t axis : order)
      if (shape[static_cast<int>(axis)] > 1) result.push_back(values[static_cast<int>(axis)]);
    return result;
  };
  for (Request& request : requests) {
    request.value.strides = rearranged(request.value.strides);
    if (request.destination.storage != nullptr) request.destination.strides = rearranged(request.destination.strides);
  }
  return {device, rearranged(shape), std::move(requests)};
}

/// Runs the job and returns null, or else returns what has to be computed first.
Storage* try_to_run(Job job, const Wishes& wishes) {
  Draft draft = draft_of(job);
  if (draft.obstacle) return draft.obstacle.compute_first;
  Kernel kernel(std::move(job), std::move(draft));
  kernel.take_along();
  kernel.choose_stores(wishes);
  kernel.run();
  return nullptr;
}

/// Runs the job, after whatever it needs first. No kernel on the way may compute the job's destinations.
void run(const Job& job, Wishes wishes) {
  wishes.wanted = nullptr;
  while (Storage* first = try_to_run(job, wishes)) advance(*first, wishes);
}

void compute_pieces(Storage& storage, const Wishes& wishes) {
  const std::shared_ptr<Recipe> recipe = storage.recipe;
  const std::vector<std::int64_t>& starts = recipe->cat_starts;
  for (std::size_t i = 0; i < recipe->inputs.size();) {
    Shape shape = recipe->shape;
    shape[recipe->cat_axis] = starts[i + 1] - starts[i];
    std::vector<Request> pieces;
    for (; i < recipe->inputs.size() && pieces.size() < kMostTogether &&
           starts[i + 1] - starts[i] == shape[recipe->cat_axis];
         ++i) {
      pieces.push_back({Request::Kind::store, recipe->inputs[i], recipe->result});
      pieces.back().destination.offset = starts[i] * recipe->result.strides[recipe->cat_axis];
    }
    run(job_for(recipe->device, shape, std::move(pieces)), wishes);
  }
  storage.set_recipe(nullptr);
}

/// The inputs are computed first and fusion is off, so that the scheduler is not entered again during the call.
void call(Storage& storage, const Recipe& recipe, const Wishes& wishes) {
  for (const Source& input : recipe.inputs)
    while (input.storage != nullptr && input.storage->recipe) advance(*input.storage, wishes);
  const ScopedValue unfused(modes().fuse, false);
  recipe.call(recipe);
  storage.set_recipe(nullptr);
}

/// For results of one shape, none of them a column sum.
Job job_for(std::span<const std::shared_ptr<Storage>> results) {
  std::vector<Request> requests;
  for (const auto& storage : results) {
    const Recipe& recipe = *storage->recipe;
    if (recipe.accumulates) requests.push_back({Request::Kind::accumulate, recipe.inputs[0], recipe.result});
    else requests.push_back({Request::Kind::store, recipe.result, recipe.result});
  }
  return job_for(results[0]->recipe->device, result_shape(*results[0]->recipe), std::move(requests));
}

/// Computes the first of the results, in one launch with those of the others that have its shape and need no other
/// kernel first. False, with nothing done, if there are none.
bool run_together(const Storages& results) {
  Storages together{results[0]};
  for (const auto& next : results) {
    if (together.size() == kMostTogether || std::ranges::count(together, next) > 0 ||
        next->recipe->device != together[0]->recipe->device ||
        result_shape(*next->recipe) != result_shape(*together[0]->recipe))
      continue;
    together.push_back(next);
    if (Job job = job_for(together); draft_of(job).obstacle) together.pop_back();
  }
  if (together.size() == 1 || try_to_run(job_for(together), {}) != nullptr) return false;
  for (const auto& result : together) result->set_recipe(nullptr);
  return true;
}

/// Makes progress on a pending storage: runs its kernel, or a kernel that must run before that.
void advance(Storage& storage, const Wishes& wishes) {
  const std::shared_ptr<Storage> alive = storage.shared_from_this();
  const std::shared_ptr<Recipe> recipe = storage.recipe;
  // Errors name the op that made the recipe, not the one that happens to need its result.
  const ScopedValue<std::string_view> op(context().op, recipe->origin.op),
      module(context().module, recipe->origin.module);
  const ScopedValue in_backward(context().in_backward, recipe->origin.in_backward);

  if (recipe->call) return call(storage, *recipe, wishes);

  Storages final_stages{alive};
  for (const auto& weak : recipe->siblings)
    if (auto sibling = weak.lock(); sibling && sibling->recipe && sibling->recipe->adds_partial_sums)
      final_stages.push_back(std::move(sibling));
  if (final_stages.size() > 2 && run_together(final_stages)) return;

  const bool sums_columns = recipe->is(Operation::Kind::reduce) && !recipe->along_rows;
  Storage* first = try_to_run(
      sums_columns ? job_for(recipe->device, recipe->shape, {{Request::Kind::sum_columns, indices_of(*recipe)}})
                   : job_for({&alive, 1}),
      wishes);
  if (first == &storage) compute_pieces(storage, wishes);  // only a cat can be its own obstacle
  else if (first != nullptr)
    advance(*first, {wishes.store_all, wishes.wanted != nullptr ? wishes.wanted : &storage, wishes.temporaries});
  else if (!sums_columns) storage.set_recipe(nullptr);
}

void compute(Storage& storage, const Wishes& wishes = {}) {
  while (storage.recipe) advance(storage, wishes);
}

/// Whether all that is left to do is to add up partial sums, and perhaps to add those to a gradient.
bool ends_column_sum(const Storage& storage, int depth = 3) {
  if (!storage.recipe || depth == 0) return false;
  return storage.recipe->adds_partial_sums || std::ranges::any_of(storage.recipe->inputs, [&](const Source& input) {
           return input.storage != nullptr && storage.recipe->is(Operation::Kind::copy) &&
                  ends_column_sum(*input.storage, depth - 1);
         });
}

/// Runs the final stage of the column sums among the results. Each is so small that those of one shape share a launch.
void end_column_sums(Storages results) {
  const auto drop_others = [&] {
    std::erase_if(results, [](const auto& result) { return !ends_column_sum(*result); });
  };
  for (drop_others(); !results.empty(); drop_others())
    if (!run_together(results)) advance(*results[0], {});
}

/// The pending storages that depend on this one and that something other than a recipe holds, deepest first.
std::vector<std::weak_ptr<Storage>> held_dependents(const Storage& storage) {
  Storages found = readers_of(storage);
  std::unordered_set<const Storage*> seen;
  std::erase_if(found, [&](const auto& reader) { return !seen.insert(reader.get()).second; });
  for (std::size_t i = 0; i < found.size(); ++i)
    for (auto& reader : readers_of(*found[i]))
      if (seen.insert(reader.get()).second) found.push_back(std::move(reader));
  std::erase_if(found, [](const auto& reader) { return holders(*reader) == 1 && !reader->recipe->accumulates; });
  std::ranges::sort(found, std::greater{}, [](const auto& reader) { return reader->recipe->depth; });
  return {found.begin(), found.end()};
}

/// The bytes of the computed inputs, direct or not, that this storage's recipe needs and that only recipes still hold.
std::size_t bytes_kept_alive(const Storage& storage, std::unordered_set<const Storage*>& seen) {
  if (!seen.insert(&storage).second) return 0;
  if (!storage.recipe) return holders(storage) == 0 ? storage.bytes() : 0;
  std::size_t bytes = 0;
  for (const Source& input : storage.recipe->inputs)
    if (input.storage != nullptr) bytes += bytes_kept_alive(*input.storage, seen);
  return bytes;
}

/// Every pending storage, oldest first. Entries that have been computed or freed remain until forget_computed().
std::vector<std::weak_ptr<Storage>>& enlisted() {
  static auto* list = new std::vector<std::weak_ptr<Storage>>;
  return *list;
}
/// Lets programs that never fuse skip the lock.
std::atomic<bool> any_enlisted = false;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

void forget_computed() {
  std::erase_if(enlisted(), [](const std::weak_ptr<Storage>& weak) {
    const auto storage = weak.lock();
    return !storage || !storage->recipe;
  });
  any_enlisted = !enlisted().empty();
}

/// This thread's pending storages that a tensor, a record or a graph still holds.
Storages own_pending() {
  Storages found;
  for (const auto& weak : enlisted())
    if (auto storage = weak.lock(); storage && storage->recipe && storage->recipe->is_own() && holders(*storage) > 1)
      found.push_back(std::move(storage));
  return found;
}

/// Bounds the memory that deferral keeps alive, by watching the inputs of this thread's latest recipes. An orphan is an
/// input that only recipes still hold, which eager code would have freed. release() is called on an input that is an
/// orphan after two kernels in a row, when orphans pile up, and after kLongestWait recipes.
class Inputs {
 public:
  void watch(const std::shared_ptr<Storage>& storage) {
    constexpr std::size_t kNegligible = 1024;
    if (storage->bytes() > kNegligible && storage->references_from_recipes <= 2)
      watched_.push_back({storage, recipes_});
  }

  void after_recipe() {
    constexpr std::size_t kMostOrphans = 8, kMostBytes = std::size_t{64} << 20;
    constexpr std::int64_t kLongestWait = 128;  // recipes
    ++recipes_;
    std::size_t orphans = 0, bytes = 0;
    release_if([&](Watched& entry, const Storage& storage, bool is_orphan) {
      orphans += is_orphan ? 1 : 0;
      bytes += is_orphan ? storage.bytes() : 0;
      return (is_orphan && orphans > kMostOrphans && bytes > kMostBytes) || recipes_ - entry.since > kLongestWait;
    });
  }

  void after_kernel() {
    release_if([](Watched& entry, const Storage& /*storage*/, bool is_orphan) {
      return std::exchange(entry.was_orphan, is_orphan) && is_orphan;
    });
  }

 private:
  struct Watched {
    std::weak_ptr<Storage> storage;
    std::int64_t since = 0;
    bool was_orphan = false;
  };

  /// Goes from the newest to the oldest.
  template <class IsDue>
  void release_if(const IsDue& is_due) {
    std::vector<std::weak_ptr<Storage>> due;
    for (std::size_t i = watched_.size(); i-- > 0;) {
      const std::shared_ptr<Storage> storage = watched_[i].storage.lock();
      if (storage && storage->references_from_recipes > 0) {
        if (!is_due(watched_[i], *storage, !storage->recipe && holders(*storage) == 1)) continue;
        due.push_back(storage);
      }
      watched_.erase(watched_.begin() + static_cast<std::ptrdiff_t>(i));
    }
    for (const auto& weak : due) release(weak);
  }

  /// Computes the dependents whose recipes keep more memory alive than their results would take.
  static void release(const std::weak_ptr<Storage>& input) {
    std::vector<std::weak_ptr<Storage>> dependents;
    if (const auto storage = input.lock()) dependents = held_dependents(*storage);
    for (const auto& weak : dependents) {
      const auto reader = weak.lock();
      std::unordered_set<const Storage*> seen;
      if (reader && ends_column_sum(*reader)) end_column_sums(own_pending());
      if (reader && reader->recipe && reader->recipe->is_own() &&
          8 * bytes_kept_alive(*reader, seen) > 9 * reader->bytes())
        compute(*reader);
    }
  }

  std::vector<Watched> watched_;
  std::int64_t recipes_ = 0;
};

Inputs& inputs() {
  thread_local Inputs own;
  return own;
}

}  // namespace

void enlist(const Tensor& pending) {
  const auto lock = lock_fusion();
  const std::shared_ptr<Storage>& storage = pending.state().storage;
  const std::shared_ptr<Recipe> recipe = storage->recipe;
  bool reads_exposed = false;
  for (const Source& input : recipe->inputs) {
    if (input.storage == nullptr) continue;
    if (input.storage->recipe && input.storage->recipe->depth >= kDeepest) compute(*input.storage);
    if (input.storage->recipe) recipe->depth = std::max(recipe->depth, input.storage->recipe->depth + 1);
    reads_exposed |= input.storage->exposed;
    inputs().watch(input.owner);
  }
  link_to_inputs(*storage);
  if (enlisted().size() == enlisted().capacity()) forget_computed();
  enlisted().push_back(storage);
  any_enlisted = true;
  if (reads_exposed) compute(*storage);
  inputs().after_recipe();
}

bool still_reads(const Tensor& pending, const Tensor& input) {
  const auto lock = lock_fusion();
  return std::ranges::any_of(held_dependents(*input.state().storage),
                             [&](const auto& weak) { return weak.lock() == pending.state().storage; });
}

void Storage::compute() {
  const auto lock = lock_fusion();
  while (recipe) {
    if (ends_column_sum(*this)) end_column_sums(own_pending());
    if (recipe) advance(*this, {});
  }
  inputs().after_kernel();
}

void write_pending(const Tensor& destination, const Tensor& value, const Tensor& temporary) {
  const auto lock = lock_fusion();
  const TensorState &to = destination.state(), &from = value.state();
  compute(*to.storage);
  const Request request{Request::Kind::store,
                        {from.storage.get(), from.dtype, broadcast_strides(value, to.shape), from.offset},
                        {to.storage.get(), to.dtype, to.strides, to.offset}};
  run(job_for(to.device, to.shape, {request}),
      {.temporaries = {from.storage.get(), temporary.defined() ? temporary.state().storage.get() : nullptr}});
}

void compute_readers(Storage& storage) {
  if (storage.references_from_recipes == 0) return;
  const auto lock = lock_fusion();
  // Held dependents go first: computing them frees the unheld intermediates, which then never need memory.
  for (const auto& weak : held_dependents(storage))
    if (const auto reader = weak.lock(); reader && storage.references_from_recipes > 0)
      compute(*reader, {.store_all = true});
  for (const auto& reader : readers_of(storage)) compute(*reader);
}

void compute_pending(Pending which) {
  if (!any_enlisted) return;
  const auto lock = lock_fusion();
  forget_computed();
  const auto is_due = [&](const std::shared_ptr<Storage>& storage) {
    if (!storage || !storage->recipe || holders(*storage) == 1) return false;
    const Recipe& recipe = *storage->recipe;
    // What another thread is recording belongs to its graph.
    if (which == Pending::everything) return recipe.capture == current_capture();
    return recipe.is_own() && (recipe.accumulates || (which == Pending::unevaluated && !recipe.stays));
  };
  const std::vector<std::weak_ptr<Storage>> list = enlisted();
  Storages due = own_pending();
  std::erase_if(due, [&](const auto& storage) { return !is_due(storage); });
  end_column_sums(std::move(due));
  // The newest go first, since their kernels can store the older ones on the way.
  for (auto weak = list.rbegin(); weak != list.rend(); ++weak)
    if (const auto storage = weak->lock(); is_due(storage))
      compute(*storage, {.store_all = which == Pending::everything});
}

}  // namespace detail

Fuse::~Fuse() {
  try {
    detail::compute_pending(detail::Pending::unevaluated);
  } catch (
      const std::exception&) {  // NOLINT(bugprone-empty-catch): the value stays pending, and throws when it is used
  }
}

}  // namespace retape
