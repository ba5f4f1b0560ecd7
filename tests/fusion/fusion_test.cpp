#include <cmath>
#include <cstdlib>
#include <future>
#include <retape/core/allocator.hpp>
#include <retape/core/context.hpp>
#include <retape/core/raw.hpp>
#include <retape/retape.hpp>
#include <sstream>

#include "fusion/groups.hpp"
#include "fusion/programs.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

/// Each new program costs a GPU a compilation.
int programs() {
  const char* wanted = std::getenv("RETAPE_TEST_PROGRAMS");
  return wanted != nullptr ? std::atoi(wanted) : device().is_gpu() ? 3 : 60;
}

void check_program(std::uint64_t seed, const ProgramOptions& options, const std::vector<Tensor>& fused) {
  const std::vector<Tensor> eager = run_random_program(seed, options);
  REQUIRE(fused.size() == eager.size());
  for (std::size_t i = 0; i < eager.size(); ++i) {
    INFO("seed " << seed << ", " << options.dtype << ", result " << i);
    if (options.reduces && !detail::modes().deterministic)
      CHECK(close(fused[i], eager[i], options.dtype == f64 ? 1e-10 : 5e-4));
    else CHECK(identical(fused[i], eager[i]));
  }
}

std::vector<Tensor> run_fused(std::uint64_t seed, const ProgramOptions& options) {
  const FuseAll fuse;
  return run_random_program(seed, options);
}

TEST_CASE("random elementwise programs give eager's bits", "[device]") {
  constexpr std::array kDTypes{bf16, f32, f16, f64};
  for (int seed = 0; seed < programs(); ++seed) {
    const ProgramOptions options{kDTypes[seed % 4], device(), false};
    check_program(seed, options, run_fused(seed, options));
  }
}

TEST_CASE("random programs with reductions agree with eager", "[device]") {
  for (int seed = 1000; seed < 1000 + programs(); ++seed) {
    const ProgramOptions options{seed % 2 == 0 || device().is_gpu() ? f32 : f64, device()};
    check_program(seed, options, run_fused(seed, options));
  }
}

TEST_CASE("under Deterministic, reductions give eager's bits too", "[device]") {
  const Deterministic deterministic;
  for (int seed = 2000; seed < 2000 + (programs() + 2) / 3; ++seed) {
    const ProgramOptions options{seed % 2 == 0 ? bf16 : f32, device()};
    check_program(seed, options, run_fused(seed, options));
  }
}

TEST_CASE("random programs agree with eager when the CPU fuses only some of their ops") {
  for (int seed = 3000; seed < 3000 + 2 * programs(); ++seed) {
    const ProgramOptions options{seed % 4 == 0 ? bf16 : f32, Device::cpu(), seed % 2 == 1};
    const std::vector<Tensor> results = [&] {
      const detail::ScopedValue<std::int64_t> fewest(detail::modes().fewest_fused_on_cpu, 16 << (seed % 7));
      const Fuse fuse;
      return run_random_program(seed, options);
    }();
    check_program(seed, options, results);
  }
}

TEST_CASE("equal rows have equal sums, wherever they lie") {
  const FuseAll fuse;
  for (std::int64_t width = 13; width < 140; width += 9) {
    const Tensor sums = sum(randn({width}).expand({11, width}).contiguous() * 3, 1);
    CHECK(equal(sums, sums.slice(0, 0, 1).expand({11})));
  }
}

TEST_CASE("threads fuse side by side, and read one pending tensor", "[device]") {
  const ProgramOptions options{f32, device(), false};
  const Tensor x = randn({64, 32}, here());
  const FuseAll fuse;
  const Tensor shared = sigmoid(x) * 2;
  std::vector<std::future<std::vector<Tensor>>> threads;
  // The emulator runs one kernel at a time, on one thread.
  const auto policy = device().description().starts_with("emulated") ? std::launch::deferred : std::launch::async;
  for (int thread = 0; thread < 4; ++thread) {
    threads.push_back(std::async(policy, [&] {
      const FuseAll own;
      std::vector<Tensor> results = run_random_program(1, options);
      results.push_back(shared + 1);
      return results;
    }));
  }
  for (auto& thread : threads) {
    std::vector<Tensor> results = thread.get();
    const Fuse off(false);
    CHECK(identical(results.back(), sigmoid(x) * 2 + 1));
    results.pop_back();
    check_program(1, options, results);
  }
}

TEST_CASE("a write in place waits for those that read the old values", "[device]") {
  const FuseAll fuse;
  const Tensor x = make({1, 2, 3, 4}, {2, 2});
  x.copy_(x.transpose(0, 1) * 1);
  CHECK(close(x, {1, 3, 2, 4}, 0));

  const std::int64_t side = device().description().starts_with("emulated") ? 160 : 1456;  // 2^21 elements and more
  const Tensor large = arange(side * side, {f32, device()}).reshape({side, side}),
               expected = large.transpose(0, 1).clone();
  large.copy_(large.transpose(0, 1) * 1);
  CHECK(identical(large, expected));

  const Tensor s = make({1, 2}, {2}), y = s * 2;
  s.add_(10);
  CHECK(close(y, {2, 4}, 0));
  CHECK(close(s, {11, 12}, 0));
}

TEST_CASE("compound assignments to a pending value go on fusing, unless a view sees them", "[device]") {
  const Tensor x = make({1, 2}, {2});
  const FuseAll fuse;
  const Tensor y = x * 2, before = y + 1;
  const std::vector handles{y};
  y += x;
  y *= y;
  CHECK(detail::is_pending(y));
  CHECK(close(handles[0], {9, 36}));
  CHECK(close(before, {3, 5}));

  const Tensor z = x * 2, first = z.slice(0, 0, 1);
  z += x;
  CHECK(close(first, {3}));
}

TEST_CASE("recompute sees a compound assignment to a pending value", "[device]") {
  const Tensor x = leaf({1, 2}, {2});
  const FuseAll fuse;
  const Tensor count = zeros({}, x.options());
  const auto counting = [&](const Tensor& h) {
    count += 1;
    return tanh(h);
  };
  sum(recompute(counting, x)).backward();
  CHECK(close(count, {1}));

  const auto writing = [&](const Tensor& h) { return (h += 1) * x; };
  CHECK_THAT(error_of<AutogradError>([&] { recompute(writing, x.detach() * 2); }), contains("wrote to input 0"));
}

TEST_CASE("memory that a user can write is read at once") {
  const FuseAll fuse;
  const Tensor x = ones({4});
  float* values = x.mutable_data<float>();
  const Tensor y = x * 2 + 1, total = sum(x);
  values[0] = 100;
  CHECK(close(y, {3}, 0));
  CHECK(close(total, {4}, 0));

  std::vector<float> own{1, 2};
  const Tensor z = from_blob(own.data(), {2}) * 2;
  own[1] = 5;
  CHECK(close(z, {2, 4}, 0));
}

TEST_CASE("fused values are rounded as eager ones are", "[device]") {
  const FuseAll fuse;
  CHECK(close(make({1 + 0x1p-10}, {1}).to(bf16).to(f32) - 1, {0}, 0));

  const Tensor x = leaf({1, 3}, {2}, bf16);
  max(x * 1.3).backward();
  CHECK(close(x.grad(), {0, 1.296875}, 0));

  const Tensor scores = make({1e10, 0}, {2}) * 0.7, weights = exp(scores - max(scores));
  CHECK(close(weights / sum(weights), {1, 0}, 0));
  CHECK(identical(maximum(make({NAN, 1}, {2}) + 0, make({1, NAN}, {2})), make({NAN, NAN}, {2})));
}

TEST_CASE("numbers are arguments, so a cached kernel keeps none", "[device]") {
  const Tensor x = make({5}, {1});
  const FuseAll fuse;
  for (const double high : {1, 2, 3}) CHECK(clamp(x * 1, {}, high).item<double>() == high);
}

TEST_CASE("dropout of a transposed tensor has eager's mask, also when recomputed", "[device]") {
  const auto run = [](bool fused) {
    manual_seed(3);
    const Tensor x = randn({24, 16}, here()).requires_grad_();
    const FuseAll fuse(fused);
    const Tensor y =
        recompute([](const Tensor& h) { return dropout(tanh(h).transpose(0, 1), 0.5).transpose(0, 1) * 2; }, x);
    y.backward(ones_like(y));
    return std::pair{y, x.grad()};
  };
  const auto [y, dx] = run(true);
  const auto [eager_y, eager_dx] = run(false);
  CHECK(identical(y, eager_y));
  CHECK(identical(dx, eager_dx));
}

TEST_CASE("numbers and lengths cause no new kernels, and leave nothing behind", "[device]") {
  const Groups groups;
  const FuseAll fuse;
  const std::int64_t live = device().memory().live_bytes;
  const int calls = device().description().starts_with("emulated") ? 200 : 5000;
  double wrong = 0;
  for (int i = 1; i <= calls; ++i)
    wrong += std::abs((empty({i}, here()).fill_(2) * i + 1).to_vector<double>().back() - (2 * i + 1));
  CHECK(wrong == 0);
  CHECK(groups.ops.size() == static_cast<std::size_t>(calls));
  if (device().is_gpu()) CHECK(groups.sources.size() <= 4);
  CHECK(device().memory().live_bytes == live);
}

TEST_CASE("recipes keep little memory alive", "[device]") {
  const FuseAll fuse;
  constexpr std::int64_t kCount = 4096;
  device().reset_peak_memory();
  const std::int64_t live = device().memory().live_bytes;
  std::vector<Tensor> means;
  Tensor total = zeros({kCount}, here());
  for (int i = 0; i < 400; ++i) {
    const Tensor x = empty({kCount}, here()).fill_(i);
    means.push_back(mean(x));
    total = total + x;
  }
  CHECK(device().memory().peak_bytes - live < 64 * kCount * 4);
  CHECK(close(total, {399 * 200}, 0));
  CHECK(close(means[123], {123}, 0));
}

TEST_CASE("rows that lie far apart are found", "[device][large]") {
  constexpr std::int64_t kStride = 1 << 30;
  const Tensor whole = empty({5, kStride}, here(u8)), x = whole.slice(1, 0, 8);
  for (int i = 0; i < 5; ++i) x.select(0, i).fill_(i + 1);
  const FuseAll fuse;
  CHECK(close(sum(x.to(f32) * 2, 1), {16, 32, 48, 64, 80}, 0));
}

TEST_CASE("reductions of any form agree with eager", "[device]") {
  const std::vector<std::pair<Shape, Shape>> forms{
      {{3, 20000}, {1}},        {{70001}, {0}},          {{2, 70000}, {1}},       {{300, 24}, {0}},
      {{4, 40, 16}, {1}},       {{6, 5, 7}, {0, 2}},     {{3, 520}, {0}},         {{130, 1030}, {0}},
      {{2, 16411}, {1}},        {{5, 9, 33}, {0, 1, 2}}, {{3, 49, 5, 4}, {1, 3}}, {{2, 70, 3, 9}, {1, 3}},
      {{300, 3, 4, 5}, {0, 2}}, {{300, 42, 5}, {1}}};
  for (const auto& [shape, list] : forms) {
    INFO(shape << " over " << list);
    Axes axes;
    axes.list = list;
    const Tensor x = randint(-4, 5, shape, {f32, device()});
    const Tensor sums = sum(x * 2 + 1, axes), largest = max(x + 1, axes);
    const FuseAll fuse;
    CHECK(identical(sum(x * 2 + 1, axes), sums));
    CHECK(identical(max(x + 1, axes), largest));
  }
}

TEST_CASE("rows that end within a vector, a strip or a tile agree with eager") {
  // Small integers, so that sums are exact in any order.
  const auto results = [](const Tensor& x, const Tensor& weight) {
    const Tensor shifted = x - max(x, -1, {.keepdim = true}), wide = (shifted * weight).to(f32);
    return std::vector{minimum(shifted, min(x, -1, {.keepdim = true})) / 3 - relu(weight), sum(wide, -1), sum(wide, 0),
                       max(shifted - 100, -1), min(100 - shifted, -1)};
  };
  for (const DType dtype : {f32, bf16, f16})
    for (const std::int64_t width : {15, 16, 17, 63, 127, 255, 8192, 8192 + 255}) {
      INFO(dtype << " of width " << width);
      const Tensor x = randint(-4, 5, {5, width + 2}, {dtype}).slice(1, 1, width + 1);
      const Tensor weight = randint(-2, 3, {width}, {dtype});
      const std::vector<Tensor> eager = results(x, weight);
      const FuseAll fuse;
      const std::vector<Tensor> fused = results(x, weight);
      for (std::size_t i = 0; i < eager.size(); ++i) CHECK(identical(fused[i], eager[i]));

      x.select(0, 2).slice(0, width - 1, width).copy_(full({1}, NAN, {dtype}));
      CHECK(std::isnan(max(x + 1, -1).to_vector<float>()[2]));
      CHECK(std::isnan(min(x + 1, -1).to_vector<float>()[2]));
    }
}

TEST_CASE("a bad index in a fused gather names its op", "[device]") {
  const FuseAll fuse;
  const Tensor ids = tensor(std::vector<std::int64_t>{1, 7}).to(device()), table = ones({4, 8}, here());
  CHECK_THAT(error_of<IndexError>([&] { sum(embedding(ids, table) * 2).item<float>(); }), contains("embedding"));
}

TEST_CASE("an allocation that fails late names its op, and loses nothing", "[device]") {
  const FuseAll fuse;
  const Tensor y = silu(make({1, 2}, {2}) * 0);
  detail::allocator_faults().fail_countdown = 0;
  CHECK_THAT(error_of<OutOfMemoryError>([&] { y.to_vector<float>(); }), contains("silu"));
  CHECK(close(y, {0}, 0));
}

TEST_CASE("a captured step is fused unless it is asked not to be", "[gpu]") {
  const Tensor x = randn({64}, here());
  Tensor kept;
  for (const bool fuses : {true, false}) {
    auto step = capture(device(),
                        [&](const Tensor& h) {
                          kept = h * 3;
                          return tanh(h * 2 + 1);
                        },
                        {.fuse = fuses});
    const Groups groups;
    for (int call = 0; call < 3; ++call) {
      const Tensor h = x + call;
      CHECK(identical(step(h), tanh(h * 2 + 1)));
      CHECK(identical(kept, h * 3));
    }
    CHECK(groups.ops.empty() != fuses);
  }
}

TEST_CASE("a captured step reuses the memory of its fused results", "[gpu]") {
  const Tensor x = randn({1 << 14}, here());
  auto step = capture(device(), [&] {
    Tensor h = x;
    for (int i = 0; i < 32; ++i) h = cumsum(h * 0.01 + 1, 0);
    return h;
  });
  device().reset_peak_memory();
  const std::int64_t live = device().memory().live_bytes;
  for (int call = 0; call < 3; ++call) step();
  CHECK(device().memory().peak_bytes - live < 8 * x.numel() * 4);
}

TEST_CASE("the profiler shows fused groups with their ops and modules, and their source", "[device]") {
  struct Model : nn::Module {
    using Module::Module;
    nn::LayerNorm norm{this, "norm", 32};
  } model({.device = device()});
  const Tensor x = randn({8, 32}, here());
  const nn::Profiler profiler(device());
  {
    const FuseAll fuse;
    const NaiveOps naive;
    silu(model.norm(x)).data<float>();
  }
  std::ostringstream table, sources;
  table << profiler;
  profiler.print_fused_kernels(sources);
  CHECK_THAT(table.str(), contains("fused: layer_norm + silu"));
  CHECK_THAT(sources.str(), contains("// fused: layer_norm + silu, in norm"));
  CHECK_THAT(sources.str(), contains("rsqrt"));
}

}  // namespace
}  // namespace retape::test
