#include <pthread.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <retape/autograd/gradcheck.hpp>
#include <retape/autograd/recompute.hpp>
#include <retape/autograd/record.hpp>
#include <retape/autograd/tape.hpp>
#include <retape/core/allocator.hpp>
#include <retape/core/modes.hpp>
#include <retape/core/random.hpp>
#include <retape/fusion/fuse.hpp>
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
  const FuseAll fuse(GENERATE(false, true));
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

TEST_CASE("recomputation refuses a function that has changed", "[device]") {
  const std::vector<Tensor> adapters{leaf({1}, {1}), leaf({1}, {1})};
  int active = 0;
  double scale = 1;
  const auto block = [&](const Tensor& in) { return in * adapters[active] * scale; };
  const Tensor first = recompute(block, make({2}, {1}));
  active = 1;
  CHECK_THAT(error_of<AutogradError>([&] { first.backward(); }), contains("no longer uses"));
  const Tensor second = recompute(block, randn({50, 30}, device()));
  scale = 1.01;
  const auto differentiate = [&] {
    sum(second).backward();
    device().synchronize();
  };
  CHECK_THAT(error_of(differentiate), contains("other values"));
}

TEST_CASE("recomputation moves running statistics and counters once", "[device]") {
  const FuseAll fuse(GENERATE(false, true));
  const Tensor x = leaf({0, 2}, {2, 1}), mean = make({0}, {1}), variance = make({1}, {1}), calls = make({0}, {1});
  const auto inner = [&](const Tensor& in) {
    calls.add_(1);
    return batch_norm(in, mean, variance, {}, {}, {.training = true});
  };
  const Tensor y = recompute([&](const Tensor& in) { return recompute(inner, in * 1); }, x);
  const Tensor saves_calls = x * calls;
  sum(y + saves_calls).backward();
  CHECK(close(cat({mean, variance, calls}), {0.1, 1.1, 1}));
  CHECK(close(x.grad(), {1, 1}));
}

TEST_CASE("16-bit gradients add up over many passes, and one pass needs no more memory", "[device]") {
  const int passes = GENERATE(100, 200, 512, 1024);
  const TensorOptions options{bf16, device()};
  const Tensor w = ones({8, 8}, options).requires_grad_(), x = full({1, 8}, 1.0 / passes, options);
  const auto pass = [&] { sum(linear(x, w)).backward(); };
  pass();
  const std::int64_t single = device().memory().live_bytes;
  const BFloat16* address = w.grad().data<BFloat16>();
  for (int i = 1; i < passes; ++i) pass();
  CHECK(close(w.grad(), {1}, 0.01));
  CHECK(w.grad().data<BFloat16>() == address);

  w.grad().mul_(-2);
  for (int i = 0; i < passes; ++i) pass();
  CHECK(close(w.grad(), {-1}, 0.02));
  w.zero_grad();
  pass();
  CHECK(identical(w.grad(), x.expand({8, 8})));
  CHECK(device().memory().live_bytes == single);
}

TEST_CASE("so do those of a tensor that one pass uses many times", "[device]") {
  const FuseAll fuse(GENERATE(false, true));
  constexpr int kUses = 512;
  const TensorOptions options{bf16, device()};
  const auto parameter = [&](const Shape& shape) { return ones(shape, options).requires_grad_(); };
  const Tensor w = parameter({2, 2}), bias = parameter({2}), gain = parameter({2}), table = parameter({1, 2});
  const Tensor source = parameter({2}), x = ones({1, 2}, options), id = zeros({1}, {i64, device()});
  for (const double passes : {1, 2}) {
    const Tensor inner = source * 1;
    std::vector<Tensor> terms;
    for (int i = 0; i < kUses; ++i)
      terms.push_back(linear(x, w, bias) + rms_norm(x, gain) + embedding(id, table) + inner);
    mean(sum(cat(terms), 1)).backward();
    for (const Tensor& p : {w, bias, gain, table, source}) CHECK(close(p.grad(), {passes}, 0.01));
  }
}

TEST_CASE("gradients have gradients, to any order", "[device]") {
  const FuseAll fuse(GENERATE(false, true));
  const Tensor x = leaf({1, 2}, {2});
  Tensor y = x * x * x;
  for (const std::vector<double>& expected : {std::vector{3.0, 12.0}, {6, 12}, {6, 6}, {0, 0}, {0, 0}}) {
    y = gradients({sum(y)}, {x}, {}, {.create_graph = true})[0];
    CHECK(close(y, expected));
  }
  CHECK(!x.grad().defined());
  const auto slope = [](const std::vector<Tensor>& in) {
    return gradients({sum(sin(in[0]))}, in, {}, {.create_graph = true});
  };
  CHECK_NOTHROW(gradcheck(slope, {tensor({1.0, 2.0}).requires_grad_()}));
}

TEST_CASE("backward with create_graph gives grad() a history, and leaks nothing", "[device]") {
  const std::int64_t before = device().memory().live_bytes;
  {
    const Tensor x = leaf({1, 2}, {2});
    sum(x * x).backward({.create_graph = true});
    const float* address = x.grad().data<float>();
    sum(pow(x, 3)).backward({.create_graph = true});
    CHECK(close(x.grad(), {5, 16}));
    CHECK(close(gradients({sum(x.grad())}, {x}, {}, {.retain_graph = true})[0], {8, 14}));
    // This pass adds to the very memory that its first record has saved.
    const Tensor product = x * x.grad();
    sum(product + x).backward();
    CHECK(close(x.grad(), {5 + 1 + 5 + 8, 16 + 1 + 16 + 28}));
    x.zero_grad();
    CHECK(!x.grad().requires_grad());
    sum(exp(x)).backward({.create_graph = true});
    CHECK(x.grad().data<float>() == address);
  }
  CHECK(device().memory().live_bytes == before);
}

TEST_CASE("gradients() reaches any tensor, and leaves the graph before it unplayed", "[device]") {
  const Tensor x = leaf({1, 2}, {2}), h = x * x;
  const auto [a, b] = h.chunk<2>(0);
  const Tensor loss = sum(a * 3 + h);
  const std::vector<Tensor> found = gradients({loss}, {h, a, b, loss, exp(x)});
  CHECK(close(cat({found[0], found[1], found[2], found[3].unsqueeze(0), found[4]}), {7, 1, 6, 0, 1, 0, 0}));
  h.backward(found[0]);
  CHECK(close(x.grad(), {14, 4}));
  CHECK_THAT(error_of<AutogradError>([&] { gradients({sum(x)}, {x.detach()}); }), contains("does not require"));
}

TEST_CASE("a user's op takes part in create_graph only if it has opted in") {
  const Tensor x = leaf({1, -2}, {2}, f64);
  CHECK_THAT(error_of<AutogradError>([&] { sum(squared(x) + x).backward({.create_graph = true}); }),
             contains("square backward: create_graph"));
  CHECK(!x.grad().defined());

  const auto check = [&](const std::function<void(Backward&)>& backward) {
    const auto product = [&](const std::vector<Tensor>& in) {
      const Tensor y = in[0].detach() * in[0].detach();
      record("mine", {in[0], in[0]}, {y}, {in[0]}, backward, {.higher_order = true});
      return std::vector{y};
    };
    return error_of<AutogradError>([&] { gradcheck(product, {x}, {.order = 3}); });
  };
  const auto with_factor = [](bool detached) {
    return [detached](Backward& step) {
      for (const int side : {0, 1}) step.give(side, step.grad() * (detached ? step.saved(0).detach() : step.saved(0)));
    };
  };
  CHECK(check(with_factor(false)) == "nothing was thrown");
  CHECK_THAT(check(with_factor(true)), contains("order 2"));
  CHECK(check([](Backward& step) {
          step.differentiate({step.saved(0), step.saved(0)}, [](const auto& in) { return std::vector{in[0] * in[1]}; });
        }) == "nothing was thrown");
}

TEST_CASE("recomputation has gradients of gradients") {
  const auto function = [](const std::vector<Tensor>& in) {
    const Tensor outside = tanh(in[0]);
    const auto block = [=](const Tensor& h) { return dropout(sin(h * in[1]), 0.3) * outside; };
    return std::vector{recompute(block, recompute(block, in[0]))};
  };
  CHECK_NOTHROW(gradcheck(function, {leaf({1, -2, 0.5}, {3}, f64), leaf({0.7}, {1}, f64)}, {.order = 3}));
}

TEST_CASE("a penalty on a gradient without a graph is reported") {
  const Tensor x = leaf({1, 2}, {2});
  const Tensor slope = gradients({sum(x * x)}, {x})[0], penalty = sum(square(slope));
  CHECK(!penalty.requires_grad());
  CHECK_THAT(error_of<AutogradError>([&] { penalty.backward(); }), contains("create_graph"));

  const auto warning_of = [](const Tensor& loss) {
    std::FILE* file = std::tmpfile();
    const int original = dup(STDERR_FILENO);
    dup2(fileno(file), STDERR_FILENO);
    loss.backward();
    dup2(original, STDERR_FILENO);
    ::close(original);
    std::string text(500, '\0');
    std::rewind(file);
    text.resize(std::fread(text.data(), 1, text.size(), file));
    std::fclose(file);
    return text;
  };
  CHECK(warning_of(sum(x) - penalty.detach()).empty());
  CHECK_THAT(warning_of(sum(x) - penalty), contains("create_graph"));
  CHECK_THAT(warning_of(sum(maximum(x, x.grad()))), contains("create_graph"));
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
