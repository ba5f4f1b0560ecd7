// Turns elementwise ops, cat and gather into recipes.

#include <algorithm>
#include <retape/core/context.hpp>
#include <retape/core/memory_order.hpp>
#include <retape/core/ordering.hpp>
#include <retape/fusion/recipe.hpp>

namespace retape::detail {
namespace {

using Kind = Operation::Kind;

Tensor finish(Recipe& recipe, Tensor result) {
  recipe.result = {result.state().storage.get(), result.dtype(), result.strides()};
  recipe.simplify(result.strides());
  if (recipe.has_short_runs()) return {};
  enlist(result);
  return result;
}

bool awaits_reduction(const Storage& storage, int depth = 4) {
  if (!storage.recipe || storage.recipe->accumulates || depth == 0) return false;
  return storage.recipe->is(Kind::reduce) || std::ranges::any_of(storage.recipe->inputs, [&](const Source& input) {
           return input.storage != nullptr && awaits_reduction(*input.storage, depth - 1);
         });
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_fusion() {
  static auto* mutex = new std::recursive_mutex;  // static tensors may be used after any static has died
  return std::unique_lock(*mutex);
}

Shape memory_order(const Shape& shape, const Shape& strides) {
  Shape order;
  bool broadcast = false;
  for (int axis = 0; axis < shape.rank(); ++axis) broadcast |= shape[axis] > 1 && strides[axis] == 0;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    int place = order.rank();
    while (!broadcast && place > 0 && strides[static_cast<int>(order[place - 1])] < strides[axis]) --place;
    order.insert(place, axis);
  }
  return order;
}

Recipe::~Recipe() {
  for (const Source& input : inputs)
    if (input.owner) --input.owner->references_from_recipes;
}

bool Recipe::is_own() const { return thread == std::this_thread::get_id() && capture == current_capture(); }

bool Recipe::has_short_runs() const {
  constexpr std::int64_t kVector = 16;
  if (device.is_gpu() || modes().fewest_fused_on_cpu == 0 || shape.rank() <= 1) return false;
  const bool joins_along_runs = cat_axis == shape.rank() - 1;
  return (joins_along_runs ? shape[-1] / std::ssize(inputs) : shape[-1]) < kVector;
}

void Recipe::add_input(const Tensor& x, const Shape& strides) {
  const TensorState& state = x.state();
  add_input({{state.storage.get(), state.dtype, strides, state.offset}, {}, state.storage});
}

void Recipe::add_input(Source source) {
  if (const Source& added = inputs.emplace_back(std::move(source)); added.owner) ++added.owner->references_from_recipes;
}

void Recipe::simplify(Shape order) {
  order = memory_order(shape, order);
  std::vector<Shape*> layouts{&result.strides};
  for (Source& input : inputs)
    if (input.strides.rank() > 0) layouts.push_back(&input.strides);
  shape = permuted(shape, order);
  for (Shape* strides : layouts) *strides = permuted(*strides, order);
  cat_axis = is(Kind::cat) ? static_cast<int>(std::ranges::find(order, cat_axis) - order.begin()) : -1;

  // From the back, each axis is dropped or joins the one after it where it can.
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    const auto continues = [&](const Shape* strides) {
      return (*strides)[axis] == (*strides)[axis + 1] * shape[axis + 1];
    };
    const bool joins = axis + 1 < shape.rank() && axis + 1 != cat_axis && std::ranges::all_of(layouts, continues);
    if (axis == cat_axis || shape.rank() == 1 || (shape[axis] != 1 && !joins)) continue;
    if (shape[axis] != 1) shape[axis + 1] *= shape[axis];
    shape.erase(axis);
    for (Shape* strides : layouts) strides->erase(axis);
    if (axis < cat_axis) --cat_axis;
  }
}

std::shared_ptr<Recipe> new_recipe(const Operation& operation, Device device, const Shape& shape) {
  const Context& current = context();
  auto recipe = std::make_shared<Recipe>();
  recipe->operation = operation;
  recipe->device = device;
  recipe->shape = shape;
  recipe->origin = {std::string(current.op), std::string(current.module), current.in_backward};
  recipe->thread = std::this_thread::get_id();
  recipe->capture = current_capture();
  recipe->inputs.reserve(2);
  return recipe;
}

void link_to_inputs(Storage& storage) {
  for (const Source& input : storage.recipe->inputs) {
    if (input.storage == nullptr) continue;
    auto& readers = input.storage->readers;
    // A weight gains readers in every step, so the finished readers are dropped before the list would grow.
    if (readers.size() == readers.capacity())
      std::erase_if(readers, [](const std::weak_ptr<Storage>& weak) {
        const auto reader = weak.lock();
        return !reader || !reader->recipe;
      });
    if (readers.empty() || readers.back().lock().get() != &storage) readers.push_back(storage.weak_from_this());
  }
}

std::vector<std::shared_ptr<Storage>> readers_of(const Storage& storage, std::size_t newest) {
  std::vector<std::shared_ptr<Storage>> found;
  for (const auto& weak : std::span(storage.readers).last(std::min(newest, storage.readers.size()))) {
    auto reader = weak.lock();
    if (!reader || !reader->recipe) continue;
    // The reader's recipe may have been replaced by one that no longer reads this storage. A cat skips the check: it
    // never replaces another recipe, and may have thousands of inputs.
    const Recipe& recipe = *reader->recipe;
    if (recipe.is(Kind::cat) || std::ranges::count(recipe.inputs, &storage, &Source::storage) > 0)
      found.push_back(std::move(reader));
  }
  return found;
}

bool fusing(Device device) { return modes().fuse && may_defer(device) && backend(device).fused() != nullptr; }

bool fusing(Device device, std::int64_t elements) {
  return elements > 0 && (device.is_gpu() || elements >= modes().fewest_fused_on_cpu) && fusing(device);
}

Tensor defer_elementwise(const Operation& operation, const Shape& shape, const TensorOptions& options,
                         std::span<const Argument> inputs, bool row_major) {
  const auto recipe = new_recipe(operation, options.device, shape);
  // A number takes the operands' dtype, which for a comparison is not the result's.
  const DType operands = operation.kind == Kind::compare ? inputs[0].tensor.dtype() : options.dtype;
  for (const auto& [tensor, number] : inputs) {
    if (tensor.defined()) recipe->add_input(tensor, broadcast_strides(tensor, shape));
    else recipe->add_input({{.dtype = operands}, number});
  }
  if (operation.kind == Kind::dropout) recipe->add_input({{.dtype = i64, .strides = contiguous_strides(shape)}, 0});
  return finish(*recipe, row_major ? new_tensor(shape, contiguous_strides(shape), options, recipe)
                                   : empty_like_inputs(shape, options, inputs, recipe));
}

Tensor defer_positions(std::int64_t count, Device device) {
  const auto recipe = new_recipe({}, device, {count});
  recipe->add_input({{.dtype = i64, .strides = {1}}, 0});
  return finish(*recipe, new_tensor({count}, {1}, {i64, device}, recipe));
}

Tensor defer_cat(const std::vector<Tensor>& parts, int axis, const Shape& shape, const Shape& strides) {
  const auto recipe = new_recipe({.kind = Kind::cat}, parts[0].device(), shape);
  recipe->cat_axis = axis;
  recipe->cat_starts = {0};
  for (const Tensor& part : parts) {
    if (part.numel() == 0) continue;
    recipe->add_input(part, part.strides());
    recipe->cat_starts.push_back(recipe->cat_starts.back() + part.shape()[axis]);
  }
  return finish(*recipe, new_tensor(shape, strides, parts[0].options(), recipe));
}

Tensor defer_gather(const Tensor& first, const Tensor& index, std::array<std::int64_t, 2> indexed) {
  const Shape& shape = first.shape();
  const auto recipe = new_recipe({.kind = Kind::gather}, first.device(), shape);
  recipe->add_input(first, first.strides());
  recipe->add_input(index, broadcast_strides(index, shape));
  recipe->indexed_size = indexed[0];
  recipe->indexed_stride = indexed[1];
  return finish(*recipe, new_tensor(shape, contiguous_strides(shape), first.options(), recipe));
}

Tensor defer_call(const Shape& shape, const TensorOptions& options, const std::vector<Tensor>& inputs,
                  std::function<void(const View&, const std::vector<Tensor>&)> call) {
  const auto recipe = new_recipe({}, options.device, shape);
  std::vector<Shape> shapes;
  for (const Tensor& x : inputs) {
    shapes.push_back(x.defined() ? x.shape() : Shape{});
    if (x.defined()) recipe->add_input(x, x.strides());
    else recipe->add_input({});
  }
  // The closure keeps shapes, and builds the tensors only for the call, so that it does not count as their holder.
  recipe->call = [shapes, call = std::move(call)](const Recipe& own) {
    const auto tensor_at = [&](const Place& place, const Shape& sizes) {
      if (place.storage == nullptr) return Tensor{};
      return Tensor(std::make_shared<TensorState>(TensorState{place.storage->shared_from_this(), sizes, place.strides,
                                                              place.offset, place.dtype, own.device, nullptr}));
    };
    std::vector<Tensor> tensors;
    for (const Source& input : own.inputs) tensors.push_back(tensor_at(input, shapes[tensors.size()]));
    const Place& out = own.result;
    void* memory = out.storage->memory_on(own.device);
    note_use(out.storage->shared_from_this(), own.device, true);
    call({memory, out.dtype, own.shape, out.strides}, tensors);
  };
  Tensor result = new_tensor(shape, contiguous_strides(shape), options, recipe);
  recipe->result = {result.state().storage.get(), result.dtype(), result.strides()};
  enlist(result);
  return result;
}

bool is_only_a_recipe(const Tensor& x) {
  if (!is_pending(x)) return false;
  const auto lock = lock_fusion();
  const std::shared_ptr<Recipe>& recipe = x.state().storage->recipe;
  return recipe && !recipe->accumulates;
}

bool defer_accumulation(const Tensor& total, const Tensor& addend) {
  const auto lock = lock_fusion();
  Storage& storage = *total.state().storage;
  if (!context().in_backward || storage.exposed || !total.is_contiguous() || !awaits_reduction(*addend.state().storage))
    return false;
  storage.data();  // ends an earlier accumulation
  const auto recipe = new_recipe({}, total.device(), total.shape());
  recipe->accumulates = true;
  recipe->add_input(addend, broadcast_strides(addend, total.shape()));
  recipe->result = {&storage, total.dtype(), total.strides(), total.state().offset};
  recipe->simplify(total.strides());
  storage.set_recipe(recipe);
  enlist(total);
  return true;
}

}  // namespace retape::detail
