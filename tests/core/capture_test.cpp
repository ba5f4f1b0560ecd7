#include <unistd.h>

#include <array>
#include <cstdio>
#include <retape/autograd/leaf.hpp>
#include <retape/autograd/tape.hpp>
#include <retape/core/capture.hpp>
#include <retape/core/context.hpp>
#include <retape/core/modes.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/random.hpp>
#include <retape/core/storage.hpp>
#include <retape/ops/ops.hpp>
#include <tuple>
#include <utility>

#include "support/tensors.hpp"
#include "support/test.hpp"

using namespace retape;
using namespace retape::test;

TEST_CASE("a captured step sees new arguments and shapes, and its results are the caller's", "[device]") {
  const Tensor total = make({0}, {});
  auto step = capture(device(), [&](const Tensor& x) {
    total.add_(sum(x));
    return x * 2;
  });
  std::vector<Tensor> results;
  for (int i = 0; i < 8; ++i) results.push_back(step(full({2 + i % 2}, i)));
  for (int i = 0; i < 8; ++i) CHECK(close(results[i], full({2 + i % 2}, 2 * i)));
  CHECK(close(total, {2 * 12 + 3 * 16}));
  CHECK_THAT(error_of<ValueError>([&] { step(); }), contains("too few"));
}

TEST_CASE("a step may return several tensors", "[device]") {
  auto pair = capture(device(), [](const Tensor& x) { return std::pair{x + 1, x * 2}; });
  auto list = capture(device(), [](const Tensor& x) { return std::vector{x + 1, Tensor{}, x * 2}; }, {.fuse = false});
  auto tuple = capture(device(), [](const auto& x, const auto& y) { return std::tuple{x + y, x * y}; });
  auto array = capture(device(), [](const Tensor& x) { return std::array{x + 1, x * 2}; });
  for (const double i : {1, 2, 3, 4}) {
    const Tensor x = full({1}, i);
    const auto [a, b] = pair(x);
    const auto [c, d] = tuple(x, x);
    CHECK(close(cat({a, b, c, d, array(x)[1], list(x)[2]}), {i + 1, 2 * i, 2 * i, i * i, 2 * i, 2 * i}));
    CHECK(!list(x)[1].defined());
  }
}

TEST_CASE("gradients pass through a step's arguments", "[device]") {
  const Tensor w = leaf({1}, {1});
  auto tenfold = capture(device(), [](const Tensor& h) { return h * 10; });
  auto differentiate = capture(device(), [](const Tensor& h) { sum(h * 2).backward(); });
  for (int i = 0; i < 4; ++i) {
    w.zero_grad();
    sum(w + tenfold(w)).backward();
    CHECK(close(w.grad(), {11}));
    differentiate(w * 3);
    CHECK(close(w.grad(), {17}));
  }
}

TEST_CASE("a step may differentiate twice, with respect to a leaf of its own", "[device]") {
  const Tensor w = leaf({2}, {1});
  auto step = capture(device(), [&](const Tensor& x) {
    w.zero_grad();
    x.requires_grad_();
    gradients({w * x * x}, {x}, {}, {.create_graph = true})[0].backward();
    return cat({x.grad(), w.grad()});
  });
  for (const double x : {1, 2, 3, 4}) CHECK(close(step(full({1}, x)), {4, 2 * x}));
}

TEST_CASE("a backward pass that meets a history which a step has cut throws", "[device]") {
  const Tensor w = leaf({2}, {1}), x = make({3}, {1});
  auto predict = capture(device(), [&](const Tensor& h) { return h * w; });
  auto train = capture(device(), [&](const Tensor& h) {
    const Tensor y = h * w;
    y.backward();
    return y;
  });
  for (int i = 0; i < 4; ++i) {
    w.zero_grad();
    const Tensor y = predict(x);
    CHECK((close(y, {6}) && !y.requires_grad()));
    CHECK_THAT(error_of<AutogradError>([&] { (w + exp(y)).backward(); }), contains("captured step"));
    CHECK_THAT(error_of<AutogradError>([&] { y.backward(); }), contains("captured step"));
    (w * y.detach() + train(x)).backward();
    CHECK(close(w.grad(), {9}));
  }
}

TEST_CASE("a step's writes to its arguments reach the caller", "[device]") {
  auto step = capture(device(), [](const Tensor& total, const Tensor& term) { total.add_(term); });
  const Tensor on_device = make({0, 0, 0, 0}, {2, 2}), on_host = zeros({2}), term = make({1, 2}, {2});
  for (int i = 0; i < 3; ++i) {
    step(on_device.select(1, 0), term);
    step(on_host, term);
  }
  CHECK(close(on_device, {3, 0, 6, 0}));
  CHECK(close(on_host, {3, 6}));
  CHECK(term.state().storage->version == 0);
  CHECK_THAT(error_of<ValueError>([&] { step(zeros({1}).expand({2}), term); }), contains("repeats its elements"));
}

TEST_CASE("from its second call on, a step on the CPU warns once of what a GPU could not replay") {
  std::FILE* const log = std::tmpfile();
  const int standard_error = dup(STDERR_FILENO);
  dup2(fileno(log), STDERR_FILENO);
  auto step = capture(Device::cpu(), [] { detail::forbid_in_capture("the test's reason"); });
  std::vector<off_t> written;
  for (int i = 0; i < 3; ++i) {
    step();
    written.push_back(lseek(STDERR_FILENO, 0, SEEK_CUR));
  }
  detail::forbid_in_capture("a reason outside any step");
  dup2(standard_error, STDERR_FILENO);
  ::close(standard_error);
  std::string text(200, '\0');
  text.resize(static_cast<std::size_t>(pread(fileno(log), text.data(), text.size(), 0)));
  std::fclose(log);
  CHECK(text == "retape: warning: on a GPU this step could not be captured: the test's reason\n");
  CHECK(written == std::vector<off_t>{0, std::ssize(text), std::ssize(text)});
}

TEST_CASE("16-bit gradients add up over captured passes as over plain ones", "[device]") {
  constexpr int kPasses = 100;
  const TensorOptions options{GENERATE(bf16, f16), device()};
  const Tensor w = ones({2}, options).requires_grad_(), share = full({2}, 1.0 / kPasses, options);
  const auto pass = [&] { sum(w * share).backward(); };
  const auto passes = [&](const auto& one) {
    for (int i = 0; i < kPasses; ++i) one();
  };
  passes(pass);
  const Tensor expected = w.grad().clone();
  CHECK(close(expected, {1}, 0.01));

  auto zero = capture(device(), [&] { w.zero_grad(); });
  auto micro = capture(device(), pass);
  auto whole = capture(device(), [&] {
    w.zero_grad();
    passes(pass);
  });
  // Steps of one pass come first, so that the micro-step is recorded for gradients that start at zero.
  const int single_passes = GENERATE(0, 4);
  for (int i = 0; i < single_passes; ++i) {
    zero();
    micro();
    CHECK(identical(w.grad(), share));
  }
  for (int i = 0; i < 3; ++i) {
    zero();
    passes([&] { micro(); });
    CHECK(identical(w.grad(), expected));
  }
  for (int i = 0; i < 3; ++i) {
    whole();
    CHECK(identical(w.grad(), expected));
  }
}

TEST_CASE("replays draw the random numbers that plain calls draw", "[device]") {
  const auto draw = [] { return dropout(ones({64}, {.device = device()}), 0.5) + rand({64}, {.device = device()}); };
  auto step = capture(device(), draw);
  for (const int seed : {1, 2}) {
    std::vector<Tensor> plain(4);
    manual_seed(seed);
    for (Tensor& x : plain) x = draw();
    manual_seed(seed);
    for (const Tensor& x : plain) CHECK(identical(step(), x));
    CHECK(random_state().draws == 8);
  }
}

TEST_CASE("a replay counts as a write, and follows a tensor that has moved", "[device]") {
  const Tensor weight = make({1}, {1});
  auto step = capture(device(), [&] { weight.add_(1); });
  for (int i = 0; i < 3; ++i) step();
  const Tensor y = leaf({1}, {1}) * weight;
  step();
  CHECK_THAT(error_of<AutogradError>([&] { y.backward(); }), contains("modified in place"));
  detail::replace_data(weight, make({10}, {1}));
  for (int i = 0; i < 3; ++i) step();
  CHECK(close(weight, {13}));
}

TEST_CASE("a gradient that a replay zeroed does not count as having arrived", "[device]") {
  const Tensor weight = leaf({1}, {1});
  auto step = capture(device(), [&] {
    (weight * 2).backward();
    weight.zero_grad();
  });
  for (int i = 0; i < 4; ++i) {
    step();
    CHECK(!detail::grad_arrived(weight));
  }
}

TEST_CASE("weights' gradients that run on a branch of the graph equal the plain ones", "[device]") {
  const Deterministic deterministic;
  const TensorOptions options{GENERATE(f32, bf16), device()};
  manual_seed(3);
  const auto parameter = [&](const Shape& shape) { return (randn(shape, options) / 6).requires_grad_(); };
  const std::vector<Tensor> parameters{parameter({32, 32}), parameter({32}), parameter({32, 32})};
  const Tensor &tied = parameters[0], &bias = parameters[1], &scaled = parameters[2];
  // A tied weight, a shared bias, a residual, a weight that is a result, a frozen one, and an input that is its own
  // weight.
  const auto differentiate = [&](const Tensor& x) {
    for (const Tensor& weight : parameters) weight.zero_grad();
    const Tensor doubled = scaled * 2;
    const Tensor first = tanh(linear(x + tied, tied, bias));
    const Tensor second = matmul(layer_norm(first, {}, bias), doubled) + first;
    const Tensor third = linear(linear(linear(second, tied, bias), tied.detach(), bias), doubled) + doubled;
    sum(tanh(matmul(third, third) / 100)).backward();
    return cat({tied.grad(), scaled.grad(), bias.grad().unsqueeze(0)}, 0);
  };
  auto step = capture(device(), differentiate);
  for (int i = 0; i < 4; ++i) {
    const Tensor x = randn({32, 32}, options);
    const Tensor plain = differentiate(x);
    CHECK(identical(step(x), plain));
  }
}

TEST_CASE("a step that fails while it is recorded gives its memory back, and can be tried again", "[gpu]") {
  const Tensor x = leaf({1, 2}, {1, 2}), weight = leaf({3, 4}, {1, 2});
  bool fails = false;
  auto step = capture(device(), [&] {
    const Tensor large = ones({1 << 20}, {.device = device()});
    linear(x, weight).backward();
    if (fails) throw ValueError("stop");
  });
  step();
  device().release_cached_memory();
  const std::int64_t reserved = device().memory().reserved_bytes;
  fails = true;
  CHECK_THAT(error_of<ValueError>([&] { step(); }), contains("stop"));
  CHECK(device().memory().reserved_bytes < reserved + (1 << 20));
  fails = false;
  step();
  CHECK(close(weight.grad(), make({2, 4}, {1, 2})));
}

TEST_CASE("what a replay could not repeat throws, and leaves the device usable", "[gpu]") {
  const Tensor x = make({1}, {1});
  const auto refusal = [](const std::function<void()>& action) {
    auto step = capture(device(), action);
    step();
    return error_of<CaptureError>([&] { step(); });
  };
  CHECK_THAT(refusal([&] { (x + 1).item<float>(); }), contains("item()"));
  CHECK_THAT(refusal([] { ones({2}).to(device()); }), contains("would not repeat"));
  CHECK_THAT(refusal([] { manual_seed(1); }), contains("seed"));
  CHECK_THAT(refusal([] { device().synchronize(); }), contains("synchronize"));
  const Tensor early = leaf({1}, {1}), late = leaf({1}, {1});
  int calls = 0;
  CHECK_THAT(refusal([&] { ((calls++ == 0 ? early : late) * 2).backward(); }), contains("first gradient"));
  CHECK(close(x + 1, {2}));
}

TEST_CASE("a step is recorded again under another limit on the kernels", "[gpu]") {
  int runs = 0;
  auto step = capture(device(), [&] { return ones({1}, {.device = device()}) * ++runs; });
  for (int i = 0; i < 3; ++i) step();
  CHECK(runs == 2);
  const detail::ScopedValue limit(detail::modes().tier, detail::Tier::portable);
  CHECK(step().item<float>() == 3);
}
