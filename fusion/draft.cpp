#include <algorithm>
#include <retape/core/formulas/elementwise.hpp>
#include <retape/core/modes.hpp>
#include <retape/fusion/draft.hpp>

namespace retape::detail {
namespace {

using Kind = Instruction::Kind;

/// These bound a kernel's registers, its arguments and the time to compile it.
constexpr std::size_t kMostInstructions = 160, kMostAccesses = 28, kMostRequests = 8;
/// To sum columns while it reduces rows, a thread must hold its share of a row in registers.
constexpr std::int64_t kWidestSummedRow = 8192;
/// Below this many elements a launch costs more than any repeated arithmetic.
constexpr std::int64_t kSmallDomain = 1 << 14;

template <class Action>
void for_each_place(Job& job, const Action& action) {
  for (auto* list : {&job.requests, &job.proposals}) {
    for (Request& request : *list) {
      action(request.value);
      if (request.destination.storage != nullptr) action(request.destination);
    }
  }
}

bool is_instruction_or_two(const Recipe& recipe) {
  const BinaryOp op = recipe.operation.binary;
  return recipe.is(Operation::Kind::copy) || recipe.is(Operation::Kind::compare) ||
         (recipe.is(Operation::Kind::binary) && detail::is_simple(op) && op != BinaryOp::div);
}

/// Whether the recipe is an instruction or two on at most one array, such as a cast, a square or 1 + scale.
bool is_simple(const Recipe& recipe) {
  const Storage* array = nullptr;
  for (const Source& input : recipe.inputs) {
    if (array != nullptr && input.storage != nullptr && input.storage != array) return false;
    if (input.storage != nullptr) array = input.storage;
  }
  return is_instruction_or_two(recipe);
}

bool is_cheap(const Storage* storage, int depth = 3) {
  if (storage == nullptr || !storage->recipe) return true;
  return depth > 0 && is_simple(*storage->recipe) &&
         std::ranges::all_of(storage->recipe->inputs, [&](const Source& x) { return is_cheap(x.storage, depth - 1); });
}

/// Whether the value takes only a few instructions on positions and numbers, as indices and triangular masks do.
bool is_index_arithmetic(const Storage* storage, int depth = 10) {
  if (storage == nullptr) return true;
  if (!storage->recipe || storage->recipe->call || depth == 0) return false;
  const Recipe& recipe = *storage->recipe;
  return is_instruction_or_two(recipe) &&
         std::ranges::all_of(recipe.inputs, [&](const Source& x) { return is_index_arithmetic(x.storage, depth - 1); });
}

/// Whether the storage is a few ops after a row reduction other than a product, as the steps of a norm are.
bool follows_statistic(const Storage* storage, int depth = 8) {
  if (storage == nullptr || !storage->recipe || depth == 0) return false;
  const Recipe& recipe = *storage->recipe;
  if (recipe.is(Operation::Kind::reduce)) return !recipe.is_product;
  return std::ranges::any_of(recipe.inputs, [&](const Source& x) { return follows_statistic(x.storage, depth - 1); });
}

}  // namespace

void Job::split(const Split& split) {
  sizes.insert(split.axis, sizes[split.axis] / split.inner);
  sizes[split.axis + 1] = split.inner;
  for_each_place(*this,
                 [&](Place& place) { place.strides.insert(split.axis, place.strides[split.axis] * split.inner); });
}

void Job::unroll(const Split& split) {
  std::vector<Request> pieces;
  for (std::int64_t first = 0; first < sizes[split.axis]; first += split.inner) {
    for (Request piece : requests) {
      for (Place* place : {&piece.value, &piece.destination}) place->offset += first * place->strides[split.axis];
      pieces.push_back(piece);
    }
  }
  requests = std::move(pieces);
  sizes[split.axis] = split.inner;
  if (split.inner > 1) return;
  sizes.erase(split.axis);
  for_each_place(*this, [&](Place& place) { place.strides.erase(split.axis); });
}

void Job::extend(const Shape& row) {
  for (const std::int64_t size : row) {
    sizes.push_back(size);
    for_each_place(*this, [](Place& place) { place.strides.push_back(0); });
  }
}

int repeats_from(const Shape& strides) {
  int axis = strides.rank();
  while (axis > 0 && strides[axis - 1] == 0) --axis;
  return axis;
}

Draft::Draft(const Job& job) : sizes(job.sizes), requests_(job.requests.size()) {
  has_column_request_ = std::ranges::count(job.requests, Request::Kind::sum_columns, &Request::kind) > 0;
  may_unroll_ = !has_column_request_;
  for (const auto& [kind, value, destination] : job.requests) {
    if (kind == Request::Kind::sum_columns) continue;
    int result = value_at(value);
    if (kind == Request::Kind::evaluate) continue;
    if (kind == Request::Kind::accumulate) {
      const int before = emit({.kind = Kind::load, .dtype = value.dtype}, destination);
      result = emit({Kind::compute, value.dtype, {before, result, -1}, -1, {.kind = Operation::Kind::binary}});
    }
    emit({Kind::store, value.dtype, {result, -1, -1}}, destination);
  }
  // Column sums come last, so that they can use the width that a row reduction has set.
  for (const Request& request : job.requests)
    if (request.kind == Request::Kind::sum_columns) sum_columns(request.value);
}

int Draft::emit(const Instruction& instruction) {
  // The backward of x * x computes the same product twice.
  const auto is_same_binary = [&](const Instruction& x) {
    return x.kind == Kind::compute && x.operation.kind == Operation::Kind::binary &&
           x.operation.binary == instruction.operation.binary && x.dtype == instruction.dtype &&
           x.inputs == instruction.inputs;
  };
  if (is_same_binary(instruction))
    if (const auto same = std::ranges::find_if(code, is_same_binary); same != code.end())
      return static_cast<int>(same - code.begin());
  code.push_back(instruction);
  return static_cast<int>(code.size()) - 1;
}

int Draft::emit(Instruction instruction, const Place& place) {
  instruction.access = static_cast<int>(places.size());
  places.push_back(place);
  return emit(instruction);
}

int Draft::blocked(const Obstacle& by) {
  if (!obstacle) obstacle = by;
  return -1;
}

int Draft::value_at(const Place& place) {
  if (obstacle) return -1;
  if (const auto known = std::ranges::find(visits, place, &Visit::place); known != visits.end()) return known->value;
  const Recipe* recipe = place.storage->recipe.get();
  const std::size_t before = code.size();
  const ScopedValue nested(depth_, depth_ + 1);
  const int value =
      recipe != nullptr ? evaluate(place, *recipe) : emit({.kind = Kind::load, .dtype = place.dtype}, place);
  visits.push_back({place, value});
  if (recipe != nullptr && depth_ > 1 && code.size() - before > largest_size_) {
    largest_ = place.storage;
    largest_size_ = code.size() - before;
  }
  if (code.size() > kMostInstructions || places.size() > kMostAccesses) blocked({.compute_first = largest_});
  return value;
}

int Draft::position_at(const Place& place) {
  return emit({.kind = Kind::position, .dtype = i64, .number = place.offset}, place);
}

int Draft::value_of(const Source& source, const IndexMap& map) {
  if (source.storage != nullptr) return value_at(map.apply(source));
  if (source.strides.rank() > 0) return position_at(map.apply(source));
  return emit({.kind = Kind::number, .dtype = source.dtype, .number = source.number});
}

std::optional<IndexMap> Draft::map_onto(const Place& place, const Recipe& recipe, const Place& layout) {
  const Match found = match(sizes, place, recipe.shape, layout);
  if (!found.map) blocked(found.split ? Obstacle{.split = found.split} : Obstacle{.compute_first = place.storage});
  return found.map;
}

/// Whether to inline a pending value. If it is broadcast, it is evaluated once for each copy, except along the last
/// axes, where a thread reuses the result.
bool Draft::is_worth_repeating(const Place& place) const {
  // In a matrix-vector product, each row can afford to normalise the vector again, which saves a launch.
  // That takes registers from the matrix's loads, which for a vocabulary's matrix costs more than the launch.
  constexpr std::int64_t kHugeMatrix = 1 << 26;
  if (in_product_ && distinct_elements(sizes, place.strides) < sizes.numel()) {
    if (sizes.numel() > kHugeMatrix) return place.storage->recipe->is(Operation::Kind::copy);
    return is_simple(*place.storage->recipe) || follows_statistic(place.storage);
  }
  const std::int64_t shared = sizes.product(repeats_from(place.strides), sizes.rank());
  const std::int64_t distinct = distinct_elements(sizes, place.strides);
  return distinct * shared == sizes.numel() || sizes.numel() <= kSmallDomain || is_cheap(place.storage) ||
         is_index_arithmetic(place.storage);
}

int Draft::evaluate(const Place& place, const Recipe& recipe) {
  if (recipe.accumulates || recipe.call || recipe.result.dtype != place.dtype || !is_worth_repeating(place))
    return blocked({.compute_first = place.storage});
  const std::optional<IndexMap> map = map_onto(place, recipe, recipe.result);
  if (!map) return -1;
  if (recipe.is(Operation::Kind::cat)) return evaluate_cat(recipe, *map);
  if (recipe.is(Operation::Kind::reduce)) return evaluate_reduction(place, recipe, *map);

  Instruction instruction{.kind = Kind::compute, .dtype = place.dtype, .operation = recipe.operation};
  const Source& first = recipe.inputs[0];
  if (recipe.is(Operation::Kind::gather)) {
    if (first.storage->recipe) return blocked({.compute_first = first.storage});
    instruction.kind = Kind::gather;
    instruction.inputs[0] = value_of(recipe.inputs[1], *map);
    instruction.indexed_size = recipe.indexed_size;
    instruction.indexed_stride = recipe.indexed_stride;
    instruction.origin = &recipe.origin;
    return emit(instruction, map->apply(first));
  }
  instruction.inputs[0] = value_of(first, *map);
  if (recipe.is(Operation::Kind::copy) && first.dtype == place.dtype &&
      (first.storage != nullptr || first.strides.rank() > 0))
    return instruction.inputs[0];
  if (recipe.is(Operation::Kind::dropout)) {
    instruction.inputs[1] = position_at(map->apply(recipe.inputs[1]));
  } else {
    for (std::size_t i = 1; i < recipe.inputs.size(); ++i) instruction.inputs[i] = value_of(recipe.inputs[i], *map);
  }
  return emit(instruction);
}

int Draft::evaluate_cat(const Recipe& recipe, IndexMap map) {
  const int axis = recipe.cat_axis;
  const auto end = std::ranges::upper_bound(recipe.cat_starts, map.start[axis]);
  if (map.last[axis] < *end) {
    map.start[axis] -= end[-1];
    return value_of(recipe.inputs[end - recipe.cat_starts.begin() - 1], map);
  }
  // The domain spans several pieces. Of its axes that step through them, the one with the longest steps is unrolled.
  int along = -1;
  for (int i = 0; i < sizes.rank(); ++i)
    if (map.steps[i] > 0 && map.axes[i] == axis && (along < 0 || map.steps[i] > map.steps[along])) along = i;
  const std::int64_t inner = std::max<std::int64_t>((*end - map.start[axis]) / map.steps[along], 1);
  const std::int64_t pieces = sizes[along] / inner;
  if (may_unroll_ && pieces > 1 && sizes[along] % inner == 0 && pieces * requests_ <= kMostRequests)
    return blocked({.unroll = Split{along, inner}});
  return blocked({.compute_first = recipe.result.storage});
}

int Draft::evaluate_reduction(const Place& place, const Recipe& recipe, const IndexMap& map) {
  const bool is_of_vector = in_product_ && repeats_from(place.strides) == 0 && !recipe.is_product;
  const int first = is_of_vector ? width_begin : repeats_from(place.strides),
            reduced = repeats_from(recipe.result.strides);
  const Shape row(std::span(recipe.shape.begin() + reduced, recipe.shape.end()));
  const std::int64_t width = sizes.product(first, sizes.rank());
  const bool once_for_each_row =
      recipe.along_rows && (is_of_vector || distinct_elements(sizes, place.strides) * width == sizes.numel());
  if (once_for_each_row && width == 1 && width_begin < 0 && !has_column_request_ &&
      sizes.rank() + row.rank() <= kMaxRank)
    return blocked({.extend = row});
  if (!once_for_each_row || width != row.numel() || (width_begin >= 0 && width_begin != first))
    return blocked({.compute_first = place.storage});
  width_begin = first;
  has_row_reduction_ = true;

  Place indices = map.apply(indices_of(recipe));
  for (int axis = first; axis < sizes.rank(); ++axis) indices.strides[axis] = sizes.product(axis + 1, sizes.rank());
  const std::optional<IndexMap> whole = map_onto(indices, recipe, indices_of(recipe));
  if (!whole) return -1;
  has_product_ |= recipe.is_product;
  const ScopedValue whole_rows(may_unroll_, false), product(in_product_, in_product_ || recipe.is_product);
  return emit({Kind::reduce_row, place.dtype, {value_of(recipe.inputs[0], *whole), -1, -1}, -1, recipe.operation});
}

void Draft::sum_columns(const Place& indices) {
  if (obstacle) return;
  const Recipe& recipe = *indices.storage->recipe;
  const std::optional<IndexMap> map = map_onto(indices, recipe, indices_of(recipe));
  if (!map) return;
  const ScopedValue nested(depth_, 1);
  const int term = value_of(recipe.inputs[0], *map);
  if (obstacle) return;

  // The kernel sums over the run of reduced axes just before the width. Other reduced axes stay in the partial sums.
  const Shape strides = map->apply(recipe.result).strides;
  const auto run_before = [&](int end) {
    while (end > 0 && strides[end - 1] == 0) --end;
    return end;
  };
  int end = width_begin;
  if (end < 0) {
    // That is the innermost run, unless it is short and an outer one is longer.
    constexpr std::int64_t kShortRun = 256;
    std::int64_t longest = 0;
    end = 0;
    for (int axis = repeats_from(strides); axis > 0 && longest < kShortRun; --axis) {
      const std::int64_t length = strides[axis - 1] == 0 ? sizes.product(run_before(axis), axis) : 0;
      if (length > longest) end = axis;
      longest = std::max(longest, length);
    }
  }
  const int begin = run_before(end);
  // The second stage takes one team for each result, so it must not be left with many terms.
  constexpr std::int64_t kMostLateTerms = 32;
  std::int64_t late_terms = 1;
  for (int axis = end; axis < sizes.rank(); ++axis) late_terms *= strides[axis] == 0 ? sizes[axis] : 1;
  const bool suits_row = sizes.product(end, sizes.rank()) <= kWidestSummedRow && late_terms <= kMostLateTerms;
  if (begin == end || (has_row_reduction_ && !suits_row)) {
    const auto row = std::ranges::find_if(visits, [](const Visit& visit) {
      return visit.place.storage->recipe && visit.place.storage->recipe->is(Operation::Kind::reduce);
    });
    blocked({.compute_first = row != visits.end() ? row->place.storage : indices.storage});
    return;
  }
  width_begin = end;
  rows_begin = std::max(rows_begin, begin);
  Place partial_sums{nullptr, recipe.result.dtype, strides};
  for (int axis = 0; axis < sizes.rank(); ++axis) partial_sums.strides[axis] = 0;
  column_sums.push_back(
      {indices.storage, emit({Kind::sum_columns, recipe.result.dtype, {term, -1, -1}}, partial_sums), strides});
}

}  // namespace retape::detail
