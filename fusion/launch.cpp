// Hands a finished draft to its device.

#include <algorithm>
#include <retape/core/context.hpp>
#include <retape/core/formulas/elementwise.hpp>
#include <retape/core/ordering.hpp>
#include <retape/fusion/kernel.hpp>

namespace retape::detail {
namespace {

using Kind = Instruction::Kind;

/// Drops the instructions that lead to no output, and merges the axes within each group.
Program tidied(const Program& draft) {
  std::vector<bool> live(draft.code.size());
  for (int i = static_cast<int>(live.size()) - 1; i >= 0; --i) {
    const Instruction& instruction = draft.code[i];
    if (instruction.kind == Kind::store || instruction.kind == Kind::sum_columns) live[i] = true;
    for (const int input : instruction.inputs)
      if (live[i] && input >= 0) live[input] = true;
  }
  Program program{draft.sizes, draft.rows_begin, draft.width_begin, {}, {}, draft.has_product};
  std::vector<int> renumbered;
  for (Instruction instruction : draft.code) {
    const bool is_live = live[renumbered.size()];
    renumbered.push_back(static_cast<int>(program.code.size()));
    if (!is_live) continue;
    for (int& input : instruction.inputs) input = input < 0 ? input : renumbered[input];
    if (instruction.access >= 0) {
      program.accesses.push_back(draft.accesses[instruction.access]);
      instruction.access = static_cast<int>(program.accesses.size()) - 1;
    }
    program.code.push_back(instruction);
  }
  if (program.count(Kind::reduce_row) + program.count(Kind::sum_columns) == 0) program.width_begin = 0;

  Shape& sizes = program.sizes;
  for (int axis = sizes.rank() - 2; axis >= 0; --axis) {
    const auto continues = [&](const Access& x) { return x.strides[axis] == x.strides[axis + 1] * sizes[axis + 1]; };
    if (axis + 1 == program.rows_begin || axis + 1 == program.width_begin ||
        !std::ranges::all_of(program.accesses, continues))
      continue;
    sizes[axis + 1] *= sizes[axis];
    sizes.erase(axis);
    for (Access& access : program.accesses) access.strides.erase(axis);
    for (int* begin : {&program.rows_begin, &program.width_begin}) *begin -= axis < *begin ? 1 : 0;
  }
  if (sizes.rank() == 0) {
    sizes.push_back(1);
    for (Access& access : program.accesses) access.strides.push_back(1);
  }
  return program;
}

/// Whether a GPU's eager kernel would move 16-byte packs, or the work is so small that it does not matter. Otherwise a
/// generated kernel is two or three times as fast.
bool suits_eager_gpu_kernel(const Program& program) {
  constexpr std::int64_t kSmall = 1 << 16, kPack = 8;
  const auto has_packs = [](const Access& x) { return is_floating(x.dtype) && x.strides[-1] <= 1; };
  const auto is_common = [](const Instruction& x) {
    return is_simple(x.operation.binary) && x.operation.unary != UnaryOp::acos;
  };
  return program.sizes.numel() < kSmall ||
         ((program.sizes.rank() == 1 || program.sizes[-1] % kPack == 0) &&
          std::ranges::all_of(program.accesses, has_packs) && std::ranges::all_of(program.code, is_common));
}

/// Runs a program of one primitive as that primitive, which needs no compiler. False for other programs.
bool run_as_primitive(const Program& program, Primitives& primitives) {
  const int operands = program.count(Kind::load) + program.count(Kind::number);
  const Instruction& store = program.code.back();
  if (store.kind != Kind::store || operands + 1 + program.count(Kind::compute) != std::ssize(program.code) ||
      program.count(Kind::compute) > 1)
    return false;
  const auto operand = [&](int value) -> Operand {
    if (value < 0) return {};
    const Instruction& instruction = program.code[value];
    if (instruction.access < 0) return {.number = instruction.number};
    const Access& access = program.accesses[instruction.access];
    return {{access.data, access.dtype, program.sizes, access.strides}};
  };
  const View out = operand(static_cast<int>(program.code.size()) - 1).view;
  const Instruction& result = program.code[store.inputs[0]];
  if (result.kind == Kind::load) primitives.copy(out, operand(store.inputs[0]).view);
  else
    launch(primitives, result.operation, out,
           {operand(result.inputs[0]), operand(result.inputs[1]), operand(result.inputs[2])});
  return true;
}

void append_once(std::vector<std::string>& list, const std::string& name) {
  if (!name.empty() && std::ranges::count(list, name) == 0) list.push_back(name);
}

std::string joined(const std::vector<std::string>& list, std::string_view separator) {
  std::string text;
  for (const std::string& name : list) text.append(text.empty() ? "" : separator).append(name);
  return text;
}

/// Tells the observers when a fused kernel begins and ends, and which ops it holds.
class GroupScope {
 public:
  GroupScope(const std::vector<const Recipe*>& recipes, const Program& program, FusedKernels& kernels) {
    if (context().observer == nullptr) return;
    std::vector<std::string> ops, modules;
    for (const Recipe* recipe : recipes) {
      const auto& [op, module, in_backward] = recipe->origin;
      append_once(ops, op.empty() || !in_backward ? op : op + " backward");
      append_once(modules, module);
    }
    const FusedGroup group{joined(ops, " + "), joined(modules, ", "), kernels.source(program), &program};
    for (Observer* observer = context().observer; observer != nullptr; observer = observer->outer)
      observer->group_begins(group);
  }
  ~GroupScope() {
    for (Observer* observer = context().observer; observer != nullptr; observer = observer->outer)
      observer->group_ends();
  }
  GroupScope(const GroupScope&) = delete;
  GroupScope& operator=(const GroupScope&) = delete;
};

}  // namespace

Program Kernel::program() const {
  Program program{draft_.sizes, draft_.rows_begin, std::max(draft_.width_begin, 0),
                  {},           draft_.code,       draft_.has_product()};
  for (const Place& place : draft_.places) {
    std::byte* data = nullptr;
    if (place.storage != nullptr) {
      data = static_cast<std::byte*>(place.storage->memory_on(job_.device)) + place.offset * size_of(place.dtype);
    }
    program.accesses.push_back({data, place.dtype, place.strides, data != nullptr && is_settled(*place.storage)});
  }
  return tidied(program);
}

/// Replaces a column sum's recipe with one that adds up its partial sums.
void Kernel::finish_column_sum(const Draft::ColumnSum& sum, const Tensor& partial_sums, std::int64_t parts) const {
  Shape shape, strides;
  for (int axis = 0; axis < draft_.sizes.rank(); ++axis) {
    if (axis > draft_.rows_begin && axis < draft_.width_begin) continue;
    shape.push_back(axis == draft_.rows_begin ? parts : draft_.sizes[axis]);
    strides.push_back(sum.result_strides[axis]);
  }
  const Recipe& before = *sum.storage->recipe;
  const bool is_complete = partial_sums.numel() == distinct_elements(shape, strides);
  const auto recipe = new_recipe(is_complete ? Operation{} : before.operation, job_.device, shape);
  recipe->origin = before.origin;
  recipe->add_input(partial_sums, contiguous_strides(shape));
  recipe->result = {sum.storage, before.result.dtype, strides};
  // The CPU's vectors run along a row, so for it many partial sums are again a column sum, of fewer rows.
  constexpr std::int64_t kMany = 8192;
  if (!job_.device.is_gpu() && parts > 1 && draft_.rows_begin == 0 && shape.numel() >= kMany &&
      shape.numel() == parts * distinct_elements(shape, strides)) {
    recipe->simplify(contiguous_strides(shape));
  } else {
    recipe->along_rows = recipe->adds_partial_sums = true;
    move_reduced_axes_last(*recipe);
  }
  sum.storage->set_recipe(recipe);
  link_to_inputs(*sum.storage);
}

void Kernel::run() {
  std::vector<const Recipe*> recipes;
  for (const Draft::Visit& visit : draft_.visits)
    if (const Recipe* recipe = visit.place.storage->recipe.get()) recipes.push_back(recipe);
  for (const Draft::ColumnSum& sum : draft_.column_sums) recipes.push_back(sum.storage->recipe.get());
  for (const Recipe* recipe : recipes)
    if (recipe->capture != current_capture())
      forbid_in_capture("another thread made this tensor under Fuse while the step was being recorded");
  for (const Instruction& instruction : draft_.code)
    if (Storage* storage = instruction.access < 0 ? nullptr : draft_.places[instruction.access].storage)
      note_use(storage->shared_from_this(), job_.device, instruction.kind == Kind::store);

  Program ready = program();
  Backend& device = backend(job_.device);
  FusedKernels& kernels = *device.fused();
  const std::int64_t parts = draft_.column_sums.empty() ? 0 : kernels.parts(ready);
  std::vector<Tensor> partial_sums;
  for (const Instruction& instruction : ready.code) {
    if (instruction.kind != Kind::sum_columns) continue;
    partial_sums.push_back(empty({ready.outer() * parts * ready.width()}, {instruction.dtype, job_.device}));
    ready.accesses[instruction.access].data = view(partial_sums.back()).data;
  }
  {
    const GroupScope scope(recipes, ready, kernels);
    const bool may_be_eager = !job_.device.is_gpu() || suits_eager_gpu_kernel(ready);
    if (!may_be_eager || !run_as_primitive(ready, device.primitives())) kernels.run(ready);
  }

  // Dropping one recipe can destroy the storage of another.
  std::vector<std::shared_ptr<Storage>> alive;
  for (Storage* storage : stored_) alive.push_back(storage->shared_from_this());
  for (const Draft::ColumnSum& sum : draft_.column_sums) alive.push_back(sum.storage->shared_from_this());
  for (std::size_t i = 0; i < partial_sums.size(); ++i) {
    finish_column_sum(draft_.column_sums[i], partial_sums[i], parts);
    draft_.column_sums[i].storage->recipe->siblings.assign(alive.begin() + std::ssize(stored_), alive.end());
  }
  for (Storage* storage : stored_) storage->set_recipe(nullptr);
}

}  // namespace retape::detail
