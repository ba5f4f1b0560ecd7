#pragma once

// Which op the calling thread is running, and what that op has launched. Error messages and the profiler read it.

#include <cstdint>
#include <retape/core/modes.hpp>
#include <string>
#include <string_view>

namespace retape {
class Tensor;
}

namespace retape::detail {

struct Program;

/// Ops that fusion runs as one kernel.
struct FusedGroup {
  std::string ops;      // "mul + silu + add"
  std::string modules;  // their paths, separated by commas
  std::string source;
  const Program* program = nullptr;  // valid until the group ends
};

/// Watches the outermost ops of one thread. Observers nest, and the innermost is notified first.
class Observer {
 public:
  Observer();
  virtual ~Observer();
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  virtual void op_begins() {}
  virtual void op_ends() noexcept {}
  /// An output of the current op, or a gradient that its backward gave.
  virtual void produced(const Tensor& /*result*/) {}
  /// A fused kernel runs when its result is needed: within some later op, or outside any.
  virtual void group_begins(const FusedGroup& /*group*/) {}
  virtual void group_ends() noexcept {}

  Observer* const outer;
};

struct Context {
  std::string_view op;
  std::string_view module;
  bool in_backward = false;
  std::string_view kernel;  // a string literal, set by fused kernels
  std::int64_t launches = 0;
  Observer* observer = nullptr;
};
Context& context();

/// Opens every public op. The outermost scope names errors, so users read the op that they called.
class [[nodiscard]] OpScope {
 public:
  explicit OpScope(std::string_view name);
  ~OpScope();
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;

 private:
  bool outermost_;
};

/// "linear (blocks.2.up): ", or nothing outside an op.
std::string error_prefix();

}  // namespace retape::detail
