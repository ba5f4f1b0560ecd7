#include <pthread.h>
#include <sys/time.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <retape/ops/ops.hpp>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

thread_local std::uintptr_t stack_begin = 0, stack_end = 0;
std::atomic<int> handled = 0, outside_the_stack = 0;

void note_stack(int /*signal*/) {
  const auto frame = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
  if (stack_end != 0 && (frame < stack_begin || frame >= stack_end)) ++outside_the_stack;
  ++handled;
}

TEST_CASE("a signal that arrives during a matrix product is handled on the thread's own stack") {
  pthread_attr_t attributes;
  void* stack = nullptr;
  std::size_t bytes = 0;
  REQUIRE(pthread_getattr_np(pthread_self(), &attributes) == 0);
  pthread_attr_getstack(&attributes, &stack, &bytes);
  pthread_attr_destroy(&attributes);
  stack_begin = reinterpret_cast<std::uintptr_t>(stack);
  stack_end = stack_begin + bytes;

  const Tensor a = ones({768, 128}), b = ones({768, 512});
  const auto earlier = std::signal(SIGALRM, note_stack);
  const itimerval often{{0, 500}, {0, 500}}, never{};
  setitimer(ITIMER_REAL, &often, nullptr);
  while (handled < 200) matmul(a.transpose(0, 1), b);
  setitimer(ITIMER_REAL, &never, nullptr);
  std::signal(SIGALRM, earlier);
  CHECK(outside_the_stack == 0);
}

}  // namespace
}  // namespace retape::test
