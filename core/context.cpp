#include <retape/core/check.hpp>
#include <retape/core/context.hpp>

namespace retape {
namespace detail {

Modes& modes() {
  thread_local Modes current;
  return current;
}

Context& context() {
  thread_local Context current;
  return current;
}

Observer::Observer() : outer(context().observer) { context().observer = this; }
Observer::~Observer() { context().observer = outer; }

OpScope::OpScope(std::string_view name) : outermost_(context().op.empty()) {
  if (!outermost_) return;
  Context& current = context();
  current.op = name;
  try {
    for (Observer* observer = current.observer; observer != nullptr; observer = observer->outer) observer->op_begins();
  } catch (...) {
    current.op = {};
    throw;
  }
}

OpScope::~OpScope() {
  if (!outermost_) return;
  Context& current = context();
  for (Observer* observer = current.observer; observer != nullptr; observer = observer->outer) observer->op_ends();
  current.op = {};
}

std::string error_prefix() {
  const Context& current = context();
  if (current.op.empty()) return current.module.empty() ? "" : fmt::format("{}: ", current.module);
  const std::string op = fmt::format("{}{}", current.op, current.in_backward ? " backward" : "");
  return current.module.empty() ? op + ": " : fmt::format("{} ({}): ", op, current.module);
}

}  // namespace detail

std::string_view last_kernel() { return detail::context().kernel; }

}  // namespace retape
