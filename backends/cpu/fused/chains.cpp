// Turns consecutive f32 instructions into ops of the accumulator machine. With c = a * b; d = c + a; sum(d), they are
// load a, mul b, add a, fold_add: neither c nor d is ever stored.

#include <algorithm>
#include <optional>
#include <retape/backends/cpu/fused/schedule.hpp>
#include <utility>

namespace retape::detail::cpu {
namespace {

using Kind = Instruction::Kind;
using Code = StripOp::Code;
using Place = Link::Place;

Code by_dtype(DType dtype, Code for_f32, Code for_f16, Code for_bf16, Code for_bool) {
  if (dtype == f32) return for_f32;
  if (dtype == boolean) return for_bool;
  return dtype == f16 ? for_f16 : for_bf16;
}

/// The strip interpreter's opcodes for a binary operation: one for a second operand with a value in each column, and
/// one for a scalar. Empty if the operation has no opcode, and must call a kernel.
std::optional<std::pair<Code, Code>> arithmetic_for(const Operation& operation) {
  if (operation.kind == Operation::Kind::compare) return {{Code::compare, Code::compare_scalar}};
  if (operation.kind == Operation::Kind::unary_backward && operation.unary == UnaryOp::exp)
    return {{Code::mul, Code::mul_scalar}};
  if (operation.kind != Operation::Kind::binary) return {};
  if (operation.binary == BinaryOp::add) return {{Code::add, Code::add_scalar}};
  if (operation.binary == BinaryOp::sub) return {{Code::sub, Code::sub_scalar}};
  if (operation.binary == BinaryOp::mul) return {{Code::mul, Code::mul_scalar}};
  if (operation.binary == BinaryOp::div) return {{Code::div, Code::div_scalar}};
  return {};
}

/// The commonest functions are part of the machine, where their arithmetic overlaps with the loads around them.
Code function_for(const Operation& operation) {
  const bool is_forward = operation.kind == Operation::Kind::unary;
  if (!is_forward && operation.kind != Operation::Kind::unary_backward) return Code::call_binary;
  if (operation.unary == UnaryOp::silu) return is_forward ? Code::silu : Code::silu_backward;
  if (operation.unary == UnaryOp::sigmoid) return is_forward ? Code::sigmoid : Code::sigmoid_backward;
  if (operation.unary == UnaryOp::tanh) return is_forward ? Code::tanh : Code::tanh_backward;
  if (!is_forward) return Code::call_binary;
  return operation.unary == UnaryOp::exp ? Code::exp : Code::call_unary;
}

class Linker {
 public:
  Linker(Schedule& schedule, std::span<const int> chain)
      : code_(schedule.program.code), steps_(schedule.steps), chain_(chain) {}

  std::vector<Link> link() {
    for (const int i : chain_) {
      const Instruction& instruction = code_[i];
      if (instruction.kind == Kind::load) load(i);
      else if (instruction.kind == Kind::compute) compute(i);
      else if (instruction.kind == Kind::store) store(i);
      else reduce(i);
    }
    // Dead store elimination: values were stored to strips in case a later op read them. Drop the stores that no op
    // reads.
    const std::vector<Link> all = links_;
    std::erase_if(links_, [&](const Link& link) {
      const auto reads_it = [&](const Link& other) {
        return other.value == link.value && other.place == Place::strip && other.code != Code::store;
      };
      return link.code == Code::store && link.place == Place::strip && std::ranges::none_of(all, reads_it);
    });
    return links_;
  }

 private:
  template <class Test>
  bool all_readers(int value, const Test& test) const {
    for (int i = value + 1; i < std::ssize(code_); ++i)
      if (std::ranges::count(code_[i].inputs, value) > 0 && !test(i)) return false;
    return true;
  }

  void emit_with(int value, Code if_wide, Code if_scalar, SpanKernel kernel = nullptr) {
    const Schedule::Step& step = steps_[value];
    links_.push_back(
        {step.is_wide ? if_wide : if_scalar, value, step.stays_in_chain ? Place::strip : Place::values, kernel});
  }

  void fetch(int value) {
    if (std::exchange(accumulated_, value) != value) emit_with(value, Code::load, Code::load_scalar);
  }

  /// The accumulator now holds the instruction's value.
  void save(int i) {
    accumulated_ = i;
    steps_[i].stays_in_chain =
        steps_[i].stored_by < 0 && all_readers(i, [&](int reader) { return std::ranges::count(chain_, reader) > 0; });
    emit_with(i, Code::store, Code::store);
  }

  void load(int i) {
    if (steps_[i].is_in_place) return;
    links_.push_back(
        {by_dtype(code_[i].dtype, Code::load, Code::load_f16, Code::load_bf16, Code::load_bool), i, Place::tensor});
    save(i);
  }

  void compute(int i) {
    const Instruction& instruction = code_[i];
    const Operation& operation = instruction.operation;
    int first = instruction.inputs[0], second = instruction.inputs[1];
    if (const auto codes = arithmetic_for(operation)) {
      const bool commutes = codes->first == Code::add || codes->first == Code::mul;
      if (commutes && second == accumulated_) std::swap(first, second);
      fetch(first);
      emit_with(second, codes->first, codes->second);
      links_.back().comparison = operation.compare;
    } else if (operation.kind == Operation::Kind::where) {
      fetch(first);
      emit_with(second, Code::choose, Code::choose_scalar);
      emit_with(instruction.inputs[2], Code::load, Code::load_scalar);
    } else if (second < 0) {
      fetch(first);
      if (operation.kind != Operation::Kind::copy)
        links_.push_back({function_for(operation), i, Place::none, steps_[i].span});
    } else if (steps_[second].is_wide) {
      fetch(first);
      emit_with(second, function_for(operation), function_for(operation), steps_[i].span);
    } else {  // a span kernel takes no scalar
      fetch(second);
      links_.push_back({Code::store, i, Place::strip});
      fetch(first);
      links_.push_back({Code::call_binary, i, Place::strip, steps_[i].span});
    }
    const auto rounds_it = [&](int reader) {
      return code_[reader].kind == Kind::store && code_[reader].dtype == instruction.dtype;
    };
    if (size_of(instruction.dtype) == 2 && !all_readers(i, rounds_it))
      links_.push_back({instruction.dtype == f16 ? Code::round_f16 : Code::round_bf16, i, Place::none});
    save(i);
  }

  void store(int i) {
    if (steps_[code_[i].inputs[0]].stored_by == i) return;
    fetch(code_[i].inputs[0]);
    links_.push_back(
        {by_dtype(code_[i].dtype, Code::store, Code::store_f16, Code::store_bf16, Code::store_bool), i, Place::tensor});
  }

  void reduce(int i) {
    const BinaryOp op = code_[i].operation.binary;
    fetch(code_[i].inputs[0]);
    if (code_[i].kind == Kind::sum_columns) links_.push_back({Code::add_to_operand, i, Place::tensor});
    else if (op == BinaryOp::add) links_.push_back({Code::fold_add, i, Place::partials});
    else links_.push_back({op == BinaryOp::max ? Code::fold_max : Code::fold_min, i, Place::partials});
  }

  const std::vector<Instruction>& code_;
  std::vector<Schedule::Step>& steps_;
  std::span<const int> chain_;
  std::vector<Link> links_;
  int accumulated_ = -1;  // the instruction whose value the accumulator holds
};

}  // namespace

bool fits_chain(const Schedule& schedule, int i) {
  const std::vector<Instruction>& code = schedule.program.code;
  const Instruction& instruction = code[i];
  const auto is_f32 = [&](int value) { return value < 0 || held_as(code[value].dtype) == f32; };
  if (schedule.width < kShortRow || !is_f32(i) || !std::ranges::all_of(instruction.inputs, is_f32)) return false;
  if (instruction.kind == Kind::reduce_row || instruction.kind == Kind::sum_columns) return true;
  if (!schedule.steps[i].is_wide) return false;
  if (instruction.kind != Kind::compute) return schedule.steps[i].has_dense_rows;
  using enum Operation::Kind;
  const Operation::Kind kind = instruction.operation.kind;
  // An f32 function without an opcode stays out of chains, as its kernel is faster called once for a tile than once for
  // each strip. In 16 bits it joins, because outside a chain rounding the result would take extra passes.
  if (kind == unary) return instruction.dtype != f32 || function_for(instruction.operation) != Code::call_unary;
  return kind != copy || instruction.dtype != boolean;
}

std::vector<Link> link_chain(Schedule& schedule, std::span<const int> chain) { return Linker(schedule, chain).link(); }

}  // namespace retape::detail::cpu
