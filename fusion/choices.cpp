// Heuristics for what a kernel computes and stores beyond what was asked for. They affect speed, never correctness.

#include <algorithm>
#include <retape/fusion/kernel.hpp>
#include <utility>

namespace retape::detail {
namespace {

using Kind = Instruction::Kind;

/// A thread keeps its columns' sums in registers, beside its share of the row.
constexpr std::size_t kMostColumnSums = 4;
/// A reduction of fewer terms is not worth adding to another kernel, which it would turn into a reduction kernel.
constexpr std::int64_t kFewestTerms = 8;

bool is_visited(const Draft& draft, const Storage* storage) {
  return std::ranges::any_of(draft.visits, [&](const Draft::Visit& visit) { return visit.place.storage == storage; }) ||
         std::ranges::count(draft.column_sums, storage, &Draft::ColumnSum::storage) > 0;
}

/// Whether loading the result is cheaper than recomputing it, as it is on a CPU for exp and the like.
bool is_dear(const Instruction& instruction, Device device) {
  const Operation& operation = instruction.operation;
  const bool is_function =
      operation.kind == Operation::Kind::unary || operation.kind == Operation::Kind::unary_backward;
  return !device.is_gpu() && is_function && operation.unary != UnaryOp::relu && operation.unary != UnaryOp::abs;
}

bool is_whole(const Draft& draft, const Place& place) {
  return distinct_elements(draft.sizes, place.strides) == draft.sizes.numel();
}

std::int64_t whole_loads(const Draft& draft) {
  return std::ranges::count_if(draft.code, [&](const Instruction& instruction) {
    return instruction.kind == Kind::gather ||
           (instruction.kind == Kind::load && is_whole(draft, draft.places[instruction.access]));
  });
}

}  // namespace

Draft draft_of(Job& job) {
  while (true) {
    Draft draft(job);
    const Obstacle& obstacle = draft.obstacle;
    if (obstacle.split) job.split(*obstacle.split);
    else if (obstacle.unroll) job.unroll(*obstacle.unroll);
    else if (obstacle.extend) job.extend(*obstacle.extend);
    else return draft;
  }
}

/// Proposes the pending reductions and held results that read this place at the kernel's own index, and then their
/// readers, up to `depth` ops away.
void Kernel::propose_readers(const Place& place, int depth) {
  // A value may have thousands of readers, as in an unrolled loop, and each proposal costs a draft.
  constexpr std::size_t kMostProposed = 64;
  for (const std::shared_ptr<Storage>& reader : readers_of(*place.storage, 4 * kMostProposed)) {
    if (proposed_.size() >= kMostProposed) return;
    const Recipe& recipe = *reader->recipe;
    if (!recipe.is_own() || recipe.accumulates || recipe.call || recipe.stays || recipe.is(Operation::Kind::cat) ||
        recipe.is(Operation::Kind::gather) || recipe.shape.numel() != job_.sizes.numel() ||
        is_visited(draft_, reader.get()) || std::ranges::count(proposed_, reader) > 0)
      continue;
    const Source& source = *std::ranges::find(recipe.inputs, place.storage, &Source::storage);
    const auto [map, split] = match(job_.sizes, place, recipe.shape, source);
    if (split) wanted_split_ = split;
    if (!map) continue;
    const Place indices = map->apply(indices_of(recipe)), result = map->apply(recipe.result);
    if (!covers(job_.sizes, {&indices}, recipe.shape.numel())) continue;

    const bool is_held = holders(*reader) > 1;  // the list that this loop runs over is one holder
    proposed_.push_back(reader);
    if (!recipe.is(Operation::Kind::reduce)) {
      if (is_held) job_.proposals.push_back({Request::Kind::evaluate, result});
      if (depth > 0) propose_readers(result, depth - 1);
    } else if (job_.sizes.numel() >= kFewestTerms * distinct_elements(job_.sizes, result.strides)) {
      // Reductions gain the most, so they are tried first.
      job_.proposals.insert(job_.proposals.begin(), recipe.along_rows ? Request{Request::Kind::evaluate, result}
                                                                      : Request{Request::Kind::sum_columns, indices});
    }
  }
}

void Kernel::try_proposal() {
  Job trial = job_;
  const Request proposal = trial.proposals.front();
  trial.proposals.erase(trial.proposals.begin());
  job_.proposals.erase(job_.proposals.begin());
  if (is_visited(draft_, proposal.value.storage)) return;
  trial.requests.push_back(proposal);
  Draft draft(trial);
  for (; draft.obstacle.split; draft = Draft(trial)) trial.split(*draft.obstacle.split);
  if (draft.obstacle || draft.column_sums.size() > kMostColumnSums) return;
  // A reduction saves a pass even if it needs another input. An elementwise result that needs more loads saves only the
  // load that it shares, which on a GPU does not pay for the registers.
  const std::int64_t allowed = whole_loads(draft_) + (job_.device.is_gpu() ? 0 : 1);
  if (!proposal.value.storage->recipe->is(Operation::Kind::reduce) && whole_loads(draft) > allowed) return;
  job_ = std::move(trial);
  draft_ = std::move(draft);
}

void Kernel::take_along() {
  constexpr int kFarthest = 12;
  while (true) {
    for (const Draft::Visit& visit : draft_.visits)
      if (visit.place.storage->references_from_recipes > 0 && is_whole(draft_, visit.place))
        propose_readers(visit.place, kFarthest);
    if (!wanted_split_) break;
    // A split changes no code: the axes are merged again wherever that is possible.
    Job finer = job_;
    finer.proposals.clear();
    finer.split(*std::exchange(wanted_split_, std::nullopt));
    Draft draft(finer);
    if (draft.obstacle) break;
    job_ = std::move(finer);
    draft_ = std::move(draft);
    proposed_.clear();
  }
  while (!job_.proposals.empty()) try_proposal();
}

bool Kernel::is_needed_later(const Storage& storage) const {
  std::int64_t inside = std::ranges::count(proposed_, &storage, &std::shared_ptr<Storage>::get);
  for (const auto& reader : readers_of(storage)) {
    const bool written_here = std::ranges::count(job_.requests, reader.get(), [](const Request& request) {
                                return request.destination.storage;
                              }) > 0;
    if (written_here || is_visited(draft_, reader.get()))
      inside += std::ranges::count(reader->recipe->inputs, &storage, &Source::storage);
  }
  return storage.weak_from_this().use_count() > inside;
}

/// The instructions from which recomputing the value would start: loads, stored values, row reductions and costly ops.
std::vector<int> Kernel::leaves_of(int value) const {
  std::vector<bool> reached(value + 1);
  std::vector<int> leaves;
  reached[value] = true;
  for (int i = value; i >= 0; --i) {
    const Instruction& instruction = draft_.code[i];
    if (!reached[i]) continue;
    if (stored_bytes_[i] > 0 || instruction.kind == Kind::reduce_row || is_dear(instruction, job_.device)) {
      leaves.push_back(i);
      continue;
    }
    for (const int input : instruction.inputs)
      if (input >= 0) reached[input] = true;
  }
  return leaves;
}

bool Kernel::store_if_covered(Storage& storage) {
  if (std::ranges::count(stored_, &storage) > 0) return true;
  std::vector<Draft::Visit> visits;
  std::ranges::copy_if(draft_.visits, std::back_inserter(visits),
                       [&](const auto& visit) { return visit.place.storage == &storage; });
  std::vector<const Place*> places;
  places.reserve(visits.size());
  for (const Draft::Visit& visit : visits) places.push_back(&visit.place);
  const Place& first = *places[0];
  const std::int64_t count = distinct_elements(draft_.sizes, first.strides);
  const bool one_for_each_row = draft_.has_row_reduction() && repeats_from(first.strides) == draft_.width_begin &&
                                count == draft_.sizes.product(0, draft_.width_begin);
  if ((!is_whole(draft_, first) && !one_for_each_row) ||
      !covers(draft_.sizes, places, static_cast<std::int64_t>(storage.bytes() / size_of(first.dtype))))
    return false;
  for (const auto& [place, value] : visits) {
    draft_.emit({Kind::store, place.dtype, {value, -1, -1}}, place);
    stored_bytes_[value] = count * static_cast<std::int64_t>(size_of(place.dtype));
  }
  stored_.push_back(&storage);
  return true;
}

void Kernel::choose_stores(const Wishes& wishes) {
  const auto bytes_at = [&](const Place& place) {
    return distinct_elements(draft_.sizes, place.strides) * static_cast<std::int64_t>(size_of(place.dtype));
  };
  stored_bytes_.assign(draft_.code.size(), 0);
  for (std::size_t i = 0; i < draft_.code.size(); ++i) {
    const Instruction& instruction = draft_.code[i];
    if (instruction.kind == Kind::load) stored_bytes_[i] = bytes_at(draft_.places[instruction.access]);
    if (instruction.kind == Kind::gather)
      stored_bytes_[i] = draft_.sizes.numel() * static_cast<std::int64_t>(size_of(instruction.dtype));
  }
  for (const auto& [place, value] : draft_.visits) {
    Storage& storage = *place.storage;
    if (std::ranges::count(job_.requests, &storage,
                           [](const Request& request) { return request.destination.storage; }) > 0) {
      if (storage.recipe) stored_bytes_[value] = bytes_at(place);
      continue;
    }
    if (!storage.recipe || std::ranges::count(wishes.temporaries, &storage) > 0 || !is_needed_later(storage)) continue;

    // The value is left pending if recomputing it reads at most 9/8 of its own size, so that it keeps little memory
    // alive. If only other recipes need it, they run soon, and it may read as much as storing and loading it would
    // move. The row reductions that it depends on are then stored, so that no reduction runs twice.
    const std::vector<int> leaves = leaves_of(value);
    std::int64_t bytes = 0;
    bool repeats_work = false;
    for (const int leaf : leaves) {
      bytes += stored_bytes_[leaf];
      repeats_work |= stored_bytes_[leaf] == 0 && draft_.code[leaf].kind == Kind::compute;
    }
    const bool is_row_result = draft_.has_row_reduction() && !is_whole(draft_, place);
    const bool is_held = holders(storage) > std::ranges::count(proposed_, &storage, &std::shared_ptr<Storage>::get);
    const std::int64_t eighths = is_held || !job_.device.is_gpu() ? 9 : 17;
    if (wishes.store_all || &storage == wishes.wanted || is_row_result || repeats_work ||
        8 * bytes > eighths * bytes_at(place)) {
      store_if_covered(storage);
      continue;
    }
    storage.recipe->stays = true;
    for (const Draft::Visit& visit : draft_.visits) {
      const Recipe* recipe = visit.place.storage->recipe.get();
      if (recipe != nullptr && recipe->is(Operation::Kind::reduce) && stored_bytes_[visit.value] == 0 &&
          std::ranges::count(leaves, visit.value) > 0)
        store_if_covered(*visit.place.storage);
    }
  }
}

}  // namespace retape::detail
