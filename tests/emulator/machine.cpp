// A warp runs as far as it can before the next one starts, and every second block runs its threads in reverse.
// So a thread that needs a barrier it lacks does read too early, whichever thread it depends on.

#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include "emulator/machine.hpp"

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace retape::emulator {
namespace {

constexpr std::size_t kStackBytes = std::size_t{128} * 1024 + 320;  // the odd size spreads stacks over cache sets
constexpr std::size_t kGuardBytes = 1024;
constexpr std::uint8_t kPoison = 0xFF;  // NaN in every floating dtype

enum class State : std::uint8_t { ready, at_exchange, at_barrier, done };

// Fibres switch with _longjmp, since swapcontext makes a system call each time.
// NOLINTBEGIN(cert-err52-cpp)
struct Fibre {
  std::jmp_buf resume{};
  State state = State::done;
  bool started = false;
  unsigned exchanges = 0;
  std::unique_ptr<std::array<std::byte, kStackBytes>> stack;
};

struct Machine {
  std::mutex mutex;
  std::jmp_buf scheduler{};
  std::array<Fibre, kMaxBlockThreads> fibres;
  /// Two sets, so that a lane may make its next offer before the others have read this one.
  std::array<std::array<Offer, kMaxBlockThreads>, 2> offers{};
  alignas(256) std::array<std::uint8_t, kSharedBytes + kGuardBytes> shared{};
  const Kernel* kernel = nullptr;
  void** arguments = nullptr;
  bool reversed = false;
};

Machine& machine() {
  static Machine instance;
  return instance;
}

void yield(State state) {
  Machine& m = machine();
  Fibre& fibre = m.fibres[registers.thread.x];
  fibre.state = state;
  if (_setjmp(fibre.resume) == 0) _longjmp(m.scheduler, 1);
}

[[noreturn]] void serve() {
  for (;;) {
    machine().kernel->call(machine().kernel->function, machine().arguments);
    yield(State::done);
  }
}

void start(Fibre& fibre) {
  if (!fibre.stack) fibre.stack = std::make_unique_for_overwrite<std::array<std::byte, kStackBytes>>();
  fibre.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibre.stack->data(), .ss_flags = 0, .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

void resume(unsigned thread) {
  Machine& m = machine();
  registers.thread.x = thread;
  if (_setjmp(m.scheduler) != 0) return;
  if (m.fibres[thread].started) _longjmp(m.fibres[thread].resume, 1);
  start(m.fibres[thread]);
}
// NOLINTEND(cert-err52-cpp)

/// Returns when all its lanes are done or at a barrier, or else with State::at_exchange if they went separate ways.
State run_warp(unsigned first) {
  Machine& m = machine();
  for (;;) {
    bool exchanging = false, waiting = false;
    for (unsigned i = 0; i < kWarpSize; ++i) {
      const unsigned thread = first + (m.reversed ? kWarpSize - 1 - i : i);
      if (m.fibres[thread].state != State::done) resume(thread);
      exchanging |= m.fibres[thread].state == State::at_exchange;
      waiting |= m.fibres[thread].state == State::at_barrier;
    }
    if (!exchanging) return waiting ? State::at_barrier : State::done;
    if (waiting) return State::at_exchange;
  }
}

const char* run_block(unsigned threads, std::size_t shared_bytes) {
  Machine& m = machine();
  m.reversed = !m.reversed;
  std::fill_n(m.shared.begin(), shared_bytes + kGuardBytes, kPoison);
  for (Fibre& fibre : std::span(m.fibres).first(threads)) {
    fibre.started &= fibre.state == State::done;  // a failed launch leaves fibres halfway
    fibre.state = State::ready;
    fibre.exchanges = 0;
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (unsigned first = 0; first < threads; first += kWarpSize) {
      const State state = run_warp(m.reversed ? threads - kWarpSize - first : first);
      if (state == State::at_exchange) return "some lanes of a warp wait at a shuffle, and others at a barrier";
      waiting |= state == State::at_barrier;
    }
  }
  const auto guard = std::span(m.shared).subspan(shared_bytes, kGuardBytes);
  return std::ranges::count(guard, kPoison) == kGuardBytes ? nullptr : "a block wrote beyond its shared memory";
}

}  // namespace

void wait_for_block() { yield(State::at_barrier); }

const Offer* exchange_in_warp(const Offer& offer) {
  const unsigned thread = registers.thread.x;
  auto& offers = machine().offers[machine().fibres[thread].exchanges++ % 2];
  offers[thread] = offer;
  yield(State::at_exchange);
  return &offers[thread - thread % kWarpSize];
}

std::array<float, 4> multiply_in_wave(const Offer& operands, std::array<float, 4> c) {
  const unsigned lane = registers.thread.x % kWarpSize;
  const Offer* lanes = exchange_in_warp(operands);
  for (unsigned group = 0; group < 64; group += 16) {
    const std::array<float, 4>& column = lanes[group + lane % 16].b;
    for (unsigned e = 0; e < 4; ++e) {
      const std::array<float, 4>& row = lanes[group + lane / 16 * 4 + e].a;
      c[e] += row[0] * column[0] + row[1] * column[1] + row[2] * column[2] + row[3] * column[3];
    }
  }
  return c;
}

const Kernel* intern(const Kernel& kernel) {
  static std::map<void (*)(), Kernel> known;
  const std::lock_guard lock(machine().mutex);
  return &known.try_emplace(kernel.function, kernel).first->second;
}

const char* run(const Kernel& kernel, dim3 grid, unsigned block_threads, void** arguments, std::size_t shared_bytes) {
  Machine& m = machine();
  const std::lock_guard lock(m.mutex);
  m.kernel = &kernel;
  m.arguments = arguments;
  Registers& r = registers;
  r.grid_size = grid;
  r.block_size = block_threads;
  r.dynamic_shared = m.shared.data();
  for (r.block.z = 0; r.block.z < grid.z; ++r.block.z) {
    for (r.block.y = 0; r.block.y < grid.y; ++r.block.y) {
      for (r.block.x = 0; r.block.x < grid.x; ++r.block.x) {
        if (const char* fault = run_block(block_threads, shared_bytes)) return fault;
      }
    }
  }
  return nullptr;
}

}  // namespace retape::emulator
