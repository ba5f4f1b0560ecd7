// What must hold for every case of the table.

#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <retape/autograd/gradcheck.hpp>
#include <retape/autograd/tape.hpp>
#include <retape/core/modes.hpp>
#include <retape/core/random.hpp>
#include <retape/fusion/fuse.hpp>
#include <retape/ops/ops.hpp>
#include <set>

#include "cases/evaluate.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

void for_each_case(const std::function<void(const Case&)>& check) {
  for (const Case& entry : all_cases()) {
    INFO("case: " << entry.name);
    CHECK_NOTHROW(check(entry));
  }
}

Tensor as_reference(const Tensor& x) {
  return x.to(Device::cpu()).to(is_floating(x.dtype()) ? f64 : x.dtype()).clone();
}

void check_same(const Tensors& actual, const Tensors& expected, double tolerance) {
  REQUIRE(actual.size() == expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    INFO("result " << i << " (outputs, then gradients)");
    CHECK(actual[i].defined() == expected[i].defined());
    if (actual[i].defined() && expected[i].defined()) CHECK(relative_error(actual[i], expected[i]) <= tolerance);
  }
}

/// Compares with f64 on the CPU, for the very same input values.
void check_against_reference(const Case& entry, const Function& function, DType dtype) {
  INFO("dtype: " << dtype);
  const Tensors inputs = inputs_of(entry, dtype, device());
  check_same(evaluate(function, inputs).results(), evaluate(entry.function, changed(inputs, as_reference)).results(),
             tolerance_of(dtype));
}

TEST_CASE("case names are unique") {
  std::set<std::string> names;
  for_each_case([&](const Case& entry) { CHECK(names.insert(entry.name).second); });
}

TEST_CASE("gradients agree with finite differences") {
  for_each_case([](const Case& entry) {
    const Tensors inputs = inputs_of(entry, f64, Device::cpu());
    if (std::ranges::any_of(inputs, &Tensor::requires_grad)) CHECK_NOTHROW(gradcheck(entry.function, inputs));
  });
}

/// The case as one number, which depends on one step along a random line through each input that takes a gradient.
/// So gradcheck needs few evaluations. The sine makes the upstream gradients depend on the steps too.
Function along_lines(const Case& entry, const Tensors& inputs) {
  Tensors lines;
  for (const Tensor& x : inputs)
    lines.push_back(x.requires_grad() ? where(isfinite(x) & (x != 0), randn_like(x), 0) : Tensor{});
  return [&entry, inputs, lines](const Tensors& steps) {
    Tensors moved = inputs;
    for (std::size_t i = 0; i < inputs.size(); ++i)
      if (lines[i].defined()) moved[i] = inputs[i].detach() + lines[i] * steps[i];
    Tensor total = zeros({}, f64);
    for (const Tensor& y : entry.function(moved))
      if (is_floating(y.dtype())) total = total + sum(sin(where(isfinite(y), y, 0).to(f64) / 4 + 1));
    return Tensors{total};
  };
}

TEST_CASE("so do gradients of the second and third order") {
  for_each_case([](const Case& entry) {
    const Tensors inputs = inputs_of(entry, f64, Device::cpu());
    if (std::ranges::none_of(inputs, &Tensor::requires_grad)) return;
    // The steps start a little away from 0, because at a tie the gradient jumps.
    Tensors steps;
    for (const Tensor& x : inputs) steps.push_back(full({}, 1e-4, f64).requires_grad_(x.requires_grad()));
    gradcheck(along_lines(entry, inputs), steps, {.order = 3});
  });
}

TEST_CASE("create_graph gives the same gradients, and they can be differentiated in every dtype", "[device]") {
  for_each_case([](const Case& entry) {
    for (const DType dtype : {f32, bf16}) {
      INFO("dtype: " << dtype);
      const Evaluation plain = evaluate(entry.function, inputs_of(entry, dtype, device()));
      const Tensors inputs = inputs_of(entry, dtype, device());
      manual_seed(2);
      const Tensors outputs = entry.function(inputs);
      Tensors results, upstream, sources, expected;
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        if (!outputs[i].requires_grad()) continue;
        results.push_back(outputs[i]);
        upstream.push_back(plain.upstream[i]);
      }
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (!inputs[i].requires_grad()) continue;
        sources.push_back(inputs[i]);
        expected.push_back(plain.gradients[i]);
      }
      const Tensors first = gradients(results, sources, upstream, {.create_graph = true});
      check_same(first, expected, tolerance_of(dtype));
      for (const Tensor& second : gradients(first, sources, expected)) CHECK(all(isfinite(second)).item<bool>());
    }
  });
}

TEST_CASE("fusion gives eager's results", "[device][in-parts]") {
  // On a GPU most cases compile a kernel, so RETAPE_TEST_PART=0 to 7 lets eight processes share the table.
  const char* part = std::getenv("RETAPE_TEST_PART");
  for_each_case([&](const Case& entry) {
    const auto number = &entry - all_cases().data();
    if (part != nullptr && number % 8 != std::atoi(part)) return;
    for (const DType dtype : {f32, bf16}) {
      if (device().is_gpu() && (dtype == f32) != (number / 8 % 2 == 0)) continue;
      INFO("dtype: " << dtype);
      const Function& function = entry.twin && !device().is_gpu() ? entry.twin : entry.function;
      const Tensors eager = evaluate(function, inputs_of(entry, dtype, device())).results();
      const Tensors inputs = inputs_of(entry, dtype, device());
      const FuseAll fuse;
      const Tensors fused = evaluate(function, inputs).results();
      const Fuse comparing(false);
      check_same(fused, eager, tolerance_of(dtype));
    }
  });
}

TEST_CASE("a retained graph gives the same gradients again", "[device]") {
  for_each_case([](const Case& entry) {
    const Tensors inputs = inputs_of(entry, f32, device());
    const Function differentiated_once = [&](const Tensors& x) {
      Tensors outputs = entry.function(x);
      for (const Tensor& y : outputs)
        if (y.requires_grad()) y.backward(ones_like(y), {.retain_graph = true});
      for (const Tensor& input : x) input.zero_grad();
      return outputs;
    };
    check_same(evaluate(differentiated_once, inputs).gradients,
               evaluate(entry.function, inputs_of(entry, f32, device())).gradients, tolerance_of(f32));
  });
}

TEST_CASE("fused ops agree with their naive twins", "[device]") {
  for_each_case([](const Case& entry) {
    if (!entry.twin) return;
    const auto results = [&](const Function& function, bool naive) {
      const NaiveOps mode(naive);
      return evaluate(function, inputs_of(entry, f64, Device::cpu())).results();
    };
    check_same(results(entry.function, false), results(entry.twin, false), tolerance_of(f64));
    check_same(results(entry.function, true), results(entry.twin, false), 0);
    check_against_reference(entry, entry.twin, f32);
  });
}

TEST_CASE("every dtype agrees with f64 on the CPU", "[device]") {
  for_each_case([](const Case& entry) {
    for (const DType dtype : {f32, f16, bf16}) check_against_reference(entry, entry.function, dtype);
  });
}

TEST_CASE("so does any mixture of f32 and bf16 under Autocast", "[device]") {
  for_each_case([](const Case& entry) {
    const Tensors narrow = inputs_of(entry, bf16, device());
    const Tensors expected = evaluate(entry.function, changed(narrow, as_reference)).results();
    for (const int wide : {0b11, 0b01, 0b10}) {
      INFO("f32 for even inputs: " << (wide & 1) << ", for odd ones: " << (wide >> 1));
      int position = 0;
      const Tensors inputs = changed(narrow, [&](const Tensor& x) {
        return (wide >> (position++ % 2) & 1) != 0 && x.dtype() == bf16 ? x.to(f32) : x;
      });
      const Function scoped = [&](const Tensors& x) {
        const Autocast autocast(bf16);
        return entry.function(x);
      };
      check_same(evaluate(scoped, inputs).results(), expected, tolerance_of(bf16));
    }
  });
}

TEST_CASE("so does every instruction set that this processor has") {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    INFO("target: " << hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    for_each_case([](const Case& entry) {
      for (const DType dtype : {f32, f16, bf16}) check_against_reference(entry, entry.function, dtype);
    });
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST_CASE("the layout of inputs and gradients makes no difference, and they stay unchanged", "[device]") {
  for_each_case([](const Case& entry) {
    for (const DType dtype : {f32, bf16}) {
      const Tensors inputs = inputs_of(entry, dtype, device());
      const Evaluation plain = evaluate(entry.function, inputs);
      check_same(inputs, inputs_of(entry, dtype, device()), 0);
      for (const Arrangement arrangement : kArrangements) {
        INFO(dtype << ", arrangement " << static_cast<int>(arrangement));
        const auto arrange = [&](const Tensor& x) { return rearranged(x, arrangement); };
        const Tensors strided = changed(inputs, arrange);
        const Evaluation other = evaluate(entry.function, strided, arrange);
        check_same(other.results(), plain.results(), tolerance_of(dtype));
        check_same(strided, inputs, 0);
        check_same(other.upstream, plain.upstream, 0);
      }
    }
  });
}

TEST_CASE("inputs and gradients may have a stride of 0", "[device]") {
  for_each_case([](const Case& entry) {
    for (const int axis : {0, -1}) {
      INFO("axis " << axis);
      const auto repeat = [&](const Tensor& x) { return x.rank() > 0 ? repeated(x, axis) : x; };
      // Equal inputs can make a gradient 0 up to rounding, so this compares elements, not norms.
      const auto check = [&](const Tensors& inputs, const std::function<Tensor(const Tensor&)>& arrange) {
        const Tensors dense = changed(inputs, &Tensor::clone);
        const Tensors actual = evaluate(entry.function, inputs, arrange).results();
        const Tensors expected =
            evaluate(entry.function, dense, [&](const Tensor& dy) { return arrange(dy).clone(); }).results();
        for (std::size_t i = 0; i < actual.size(); ++i)
          if (expected[i].defined() && !identical(actual[i], expected[i])) CHECK(close(actual[i], expected[i], 1e-4));
      };
      const Tensors inputs = inputs_of(entry, f32, device());
      check(changed(inputs, [&](const Tensor& x) { return is_floating(x.dtype()) ? repeat(x) : x; }), &Tensor::clone);
      check(inputs, repeat);
    }
  });
}

TEST_CASE("a second pass adds to the gradients", "[device]") {
  for_each_case([](const Case& entry) {
    for (const DType dtype : {f32, bf16}) {
      INFO("dtype: " << dtype);
      const Tensors inputs = inputs_of(entry, dtype, device());
      Tensors twice = evaluate(entry.function, inputs).gradients;
      for (Tensor& gradient : twice)
        if (gradient.defined()) gradient = gradient * 2;
      check_same(evaluate(entry.function, inputs).gradients, twice, tolerance_of(dtype));
    }
  });
}

TEST_CASE("each gradient can be had alone", "[device]") {
  for_each_case([](const Case& entry) {
    const Tensors together = evaluate(entry.function, inputs_of(entry, f32, device())).gradients;
    for (std::size_t i = 0; i < together.size(); ++i) {
      if (!together[i].defined()) continue;
      const Tensors inputs = inputs_of(entry, f32, device());
      for (std::size_t j = 0; j < inputs.size(); ++j) inputs[j].requires_grad_(i == j);
      check_same({evaluate(entry.function, inputs).gradients[i]}, {together[i]}, tolerance_of(f32));
    }
  });
}

TEST_CASE("no op cuts the graph, and NoGrad gives the same outputs without one", "[device]") {
  for_each_case([](const Case& entry) {
    const Tensors inputs = inputs_of(entry, f32, device());
    const Evaluation recorded = evaluate(entry.function, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) CHECK(recorded.gradients[i].defined() == inputs[i].requires_grad());
    const NoGrad no_grad;
    manual_seed(2);
    const Tensors outputs = entry.function(inputs);
    check_same(outputs, recorded.outputs, tolerance_of(f32));
    for (const Tensor& y : outputs) CHECK((!y.requires_grad() || y.is(inputs[0])));
  });
}

TEST_CASE("a write between the passes is either refused or harmless", "[device]") {
  for_each_case([](const Case& entry) {
    const Tensors expected = evaluate(entry.function, inputs_of(entry, f32, device())).gradients;
    for (std::size_t victim = 0; victim <= entry.inputs.size(); ++victim) {
      INFO("written: tensor " << victim << " (inputs, then the first output)");
      const Function overwriting = [&](const Tensors& x) {
        Tensors y = entry.function(x);
        const Tensor written = (victim < x.size() ? x[victim] : y[0]).detach();
        if (std::ranges::count(written.strides(), 0) == 0) written.fill_(0);
        return y;
      };
      try {
        check_same(evaluate(overwriting, inputs_of(entry, f32, device())).gradients, expected, tolerance_of(f32));
      } catch (const AutogradError& error) {
        CHECK_THAT(error.what(), contains("modified in place"));
      }
    }
  });
}

TEST_CASE("nothing leaks, with or without a backward pass", "[device]") {
  for_each_case([](const Case& entry) {
    evaluate(entry.function, inputs_of(entry, f32, device()));  // a backend may keep a workspace from its first use
    const std::int64_t before = device().memory().live_bytes;
    entry.function(inputs_of(entry, f32, device()));
    CHECK(device().memory().live_bytes == before);
    evaluate(entry.function, inputs_of(entry, f32, device()));
    CHECK(device().memory().live_bytes == before);
  });
}

TEST_CASE("the comparators refuse NaN, opposite infinities and other shapes") {
  const Tensor nan = full({1}, NAN), zero = zeros({1}), infinity = full({1}, INFINITY);
  for (const auto& [a, b] : std::vector<std::pair<Tensor, Tensor>>{
           {nan, zero}, {zero, nan}, {nan, nan}, {infinity, -infinity}, {zero, infinity}, {zero, zeros({1, 1})}}) {
    CHECK_FALSE(close(a, b));
    CHECK_FALSE(relative_error(a, b) < 1);
    if (a.shape() == b.shape()) CHECK_FALSE(allclose(a, b));
    else CHECK_THROWS_AS(allclose(a, b), ShapeError);
  }
  CHECK(close(infinity, infinity));
  CHECK(allclose(infinity, infinity));
}

}  // namespace
}  // namespace retape::test
