#include <pthread.h>

#include <cmath>
#include <retape/autograd/gradcheck.hpp>
#include <retape/autograd/recompute.hpp>
#include <retape/autograd/record.hpp>
#include <retape/autograd/tape.hpp>
#include <retape/core/allocator.hpp>
#include <retape/core/modes.hpp>
#include <retape/core/random.hpp>
#include <retape/ops/ops.hpp>
#include <sstream>

#include "support/tensors.hpp"
#include "support/test.hpp"

using namespace retape;
using namespace retape::test;

namespace {

/// x squared, as a user would write it, with `slope` in place of the right factor of 2.
Tensor squared(const Tensor& x, double slope = 2) {
  Tensor y = x.detach() * x.detach();
  record("square", {x}, {y}, {x}, [slope](Backward& step) { step.give(0, step.grad() * step.saved(0) * slope); });
  return y;
}

void on_a_small_stack(std::function<void()> action) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);
  pthread_t thread{};
  const auto call = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  REQUIRE(pthread_create(&thread, &attributes, call, &action) == 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

}  // namespace

TEST_CASE("gradients add up in a buffer that stays where it is", "[device]") {
  const Tensor x = leaf({1, 2}, {2});
  CHECK(!x.grad().defined());
  sum(x * x + x).backward();
  const float* address = x.grad().data<float>();
  sum(x).backward();
  CHECK(close(x.grad(), {4, 6}));
  x.zero_grad();
  sum(x * x.detach()).backward();
  CHECK(close(x.grad(), {1, 2}));
  CHECK(x.grad().data<float>() == address);
}

TEST_CASE("a leaf's own gradient can be the upstream one", "[device]") {
  const Tensor a = leaf({1, 2}, {2});
  const Tensor b = leaf({3, 4}, {2});
  sum(a).backward();
  (a + b).backward(a.grad());
  CHECK(close(a.grad(), {2, 2}));
  CHECK(close(b.grad(), {1, 1}));
}

TEST_CASE("no gradient shares memory with another or with the upstream one", "[device]") {
  const Tensor a = leaf({1, 2}, {2});
  const Tensor b = leaf({3, 4}, {2});
  const Tensor upstream = make({1, 5}, {2});
  const Tensor both = a + b;
  (both + both + a).backward(upstream);
  sum(a).backward();
  CHECK(close(a.grad(), {4, 16}));
  CHECK(close(b.grad(), {2, 10}));
  CHECK(close(upstream, {1, 5}));
}

TEST_CASE("gradients() leaves grad() alone", "[device]") {
  const Tensor x = leaf({3}, {1});
  const Tensor other = leaf({2}, {1});
  const Tensor unused = leaf({1, 1}, {2});
  const std::vector<Tensor> found = gradients({x * x * other}, {x, unused});
  CHECK(close(found[0], {12}));
  CHECK(close(found[1], {0, 0}));
  CHECK(!x.grad().defined());
  CHECK(!other.grad().defined());

  const Tensor part = unused.slice(0, 0, 1), row = embedding(zeros({1}, {i64, device()}), other.unsqueeze(0));
  CHECK(close(gradients({x * part * row}, {x})[0], {2}));
}

TEST_CASE("misuse of the tape is named", "[device]") {
  const Tensor x = leaf({1, 2}, {2});
  const auto error = [](const auto& action) { return error_of<AutogradError>(action); };
  const Tensor loss = sum(exp(x));
  loss.backward();
  CHECK_THAT(error([&] { loss.backward(); }), contains("second backward"));
  CHECK_THAT(error([&] { exp(x).backward(); }), contains("not a single number"));
  CHECK_THAT(error([&] { exp(x).backward(make({1}, {1})); }), contains("its gradient is f32[1]"));
  CHECK_THAT(error([&] { exp(x).grad(); }), contains("result of exp"));
  CHECK_THAT(error_of<DTypeError>([] { arange(2).requires_grad_(); }), contains("i64"));
  const NoGrad no_grad;
  CHECK_THAT(error([&] { sum(x).backward(); }), contains("NoGrad"));
}

TEST_CASE("a write through any view of a saved tensor stops backward before it adds anything", "[device]") {
  const Tensor x = leaf({1, 2}, {2});
  const Tensor y = exp(x);
  const Tensor loss = sum(y) + sum(x);
  {
    const NoGrad no_grad;
    y.slice(0, 0, 1).add_(1);
  }
  CHECK_THAT(error_of<AutogradError>([&] { loss.backward(); }),
             contains("exp backward: the saved tensor f32[2] was modified"));
  CHECK(!x.grad().defined());
}

TEST_CASE("a user's op is checked like a built-in one") {
  const Tensor x = leaf({1, -2}, {2}, f64);
  const auto check = [&](const std::function<Tensor(const Tensor&)>& op) {
    return error_of<AutogradError>(
        [&] { gradcheck([&](const std::vector<Tensor>& in) { return std::vector{op(in[0])}; }, {x}); });
  };
  const auto with_backward = [](const std::function<void(Backward&)>& backward) {
    return [backward](const Tensor& in) {
      Tensor y = in.detach();
      record("mine", {in}, {y}, {}, backward);
      return y;
    };
  };
  CHECK(check([](const Tensor& in) { return squared(in); }) == "nothing was thrown");
  CHECK_THAT(check([](const Tensor& in) { return squared(in, 2.001); }), contains("element 0 of input 0"));
  CHECK_THAT(check([](const Tensor& in) { return squared(in, NAN); }), contains("nan"));
  CHECK_THAT(check([](const Tensor& in) { return in.detach(); }), contains("the tape gives 0"));
  CHECK_THAT(check(with_backward([](Backward&) {})), contains("mine backward: input 0 needs a gradient"));
  CHECK_THAT(check(with_backward([](Backward& step) { step.give(0, sum(step.grad())); })),
             contains("gradient is f64[]"));
  CHECK_THAT(check(with_backward(nullptr)), contains("no backward function"));
}

TEST_CASE("a tape prints its records and counts what they save") {
  const Tensor y = squared(exp(leaf({1, 2}, {2})));
  std::ostringstream text;
  text << Tape(y);
  CHECK(text.str() == "%0 = exp(leaf [2]) -> f32[2]  saves f32[2]\n%1 = square(%0) -> f32[2]  saves f32[2]\n");
  CHECK(Tape(y).saved_bytes() == 8);
}

TEST_CASE("deep graphs are walked and freed without recursion") {
  const Tensor x = leaf({0}, {1}, f64);
  const auto chain = [&](int depth, const std::function<Tensor(const Tensor&)>& op) {
    Tensor y = x;
    for (int i = 0; i < depth; ++i) y = op(y);
    return y;
  };
  const std::int64_t before = device().memory().live_bytes;
  on_a_small_stack([&] {
    chain(100000, [](const Tensor& y) { return tanh(y); });
    chain(20000, [&](const Tensor& y) { return slice_scatter(x, y, 0, 0, 1); });
    chain(20000, [](const Tensor& y) { return recompute([](const Tensor& z) { return tanh(z); }, y); });
    chain(20000, [](const Tensor& y) { return recompute([y](const Tensor& z) { return z * y; }, y); });
  });
  CHECK(device().memory().live_bytes == before);
  Tensor y;
  on_a_small_stack([&] {
    y = chain(1000000, [](const Tensor& z) { return z + 1; });
    y.backward();
  });
  CHECK(close(y, {1e6}));
  CHECK(close(x.grad(), {1}));
  x.zero_grad();
  chain(60, [](const Tensor& z) { return z + z; }).backward();
  CHECK(close(x.grad(), {0x1p60}));
}

TEST_CASE("a graph that is never differentiated dies with its outputs", "[device]") {
  const Tensor w = randn({256}, {.device = device()}).requires_grad_();
  const std::int64_t before = device().memory().live_bytes;
  for (int i = 0; i < 10; ++i) softmax(exp(w));
  CHECK_THROWS_AS(softmax(exp(w)) + ones({3}, {.device = device()}), ShapeError);
  CHECK(device().memory().live_bytes == before);
  CHECK(w.state().autograd.use_count() == 1);
}

TEST_CASE("recomputation saves memory and changes neither gradients nor later draws", "[device]") {
  const Tensor x = randn({4, 64}, {.device = device()}).requires_grad_();
  const Tensor weight = randn({64, 64}, {.device = device()}).requires_grad_();
  std::int64_t saved[2];
  std::vector<Tensor> results[2];
  for (const int again : {0, 1}) {
    manual_seed(3);
    const Tensor outside = tanh(x);
    const auto block = [&](const Tensor& in) { return dropout(gelu(linear(exp(in), weight)), 0.5) * outside; };
    const Tensor y = again != 0 ? recompute(block, recompute(block, sin(x)) * 0.01) : block(block(sin(x)) * 0.01);
    saved[again] = Tape(y).saved_bytes();
    results[again] = gradients({sum(y)}, {x, weight});
    results[again].push_back(rand({8}));
  }
  CHECK(saved[1] < saved[0]);
  for (int i = 0; i < 3; ++i) CHECK(relative_error(results[1][i], results[0][i]) < 1e-6);
}

TEST_CASE("recomputation reaches parameters behind a constant input, and notices a write to them", "[device]") {
  const Tensor weight = leaf({2}, {1});
  const Tensor bias = leaf({1}, {1});
  const auto block = [&](const Tensor& in) { return squared(in * weight + bias); };
  recompute(block, make({3}, {1})).backward();
  CHECK(close(weight.grad(), {42}));
  for (const Tensor& parameter : {weight, bias}) {
    const Tensor y = recompute(block, make({3}, {1}));
    parameter.detach().add_(1);
    CHECK_THAT(error_of<AutogradError>([&] { y.backward(); }), contains("modified in place"));
  }
}

TEST_CASE("recomputation refuses a function that writes to its input", "[device]") {
  const Tensor weight = leaf({1}, {1});
  const auto block = [&](const Tensor& in) { return in.mul_(0.5) * weight; };
  CHECK_THAT(error_of<AutogradError>([&] { recompute(block, make({8}, {1})); }), contains("wrote to input 0 [1]"));
}

TEST_CASE("recomputation passes undefined tensors in and out", "[device]") {
  const Tensor x = leaf({3}, {1});
  const auto block = [](const std::vector<Tensor>& in) { return std::vector{in[0], in[1] * in[1]}; };
  const std::vector<Tensor> outputs = recompute(block, {Tensor{}, x});
  outputs[1].backward();
  CHECK(!outputs[0].defined());
  CHECK(close(x.grad(), {6}));
}

TEST_CASE("backward is deterministic if forward was, also after the scope has ended") {
  const bool asked = GENERATE(false, true);
  const Tensor x = ones({}).requires_grad_(), y = ones({});
  bool seen = !asked;
  {
    const Deterministic mode(asked);
    record("probe", {x}, {y}, {}, [&](Backward& step) {
      seen = detail::modes().deterministic;
      step.give(0, step.grad());
    });
  }
  y.backward();
  CHECK(seen == asked);
  CHECK(!detail::modes().deterministic);
}
