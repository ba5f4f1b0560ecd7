// Fused attention against its naive twin in f64, on random inputs.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <random>
#include <retape/core/modes.hpp>
#include <retape/core/random.hpp>
#include <retape/ops/ops.hpp>

#include "attention/harness.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

using List = std::vector<std::int64_t>;

/// Checks each trial in each (dtype, head size) on a GPU, and elsewhere in one of them, taken in turn.
int faults_across(const std::vector<Trial>& trials, const std::vector<std::pair<DType, std::int64_t>>& kinds) {
  manual_seed(1);
  Report report;
  for (std::size_t i = 0; i < trials.size(); ++i) {
    for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
      Trial trial = trials[i];
      std::tie(trial.dtype, trial.dim) = kinds[kind];
      if (full_suite() || kind == i % kinds.size()) report.check(trial);
    }
  }
  return report.faults();
}

const std::vector<std::pair<DType, std::int64_t>> kMainKinds{{bf16, 64}, {bf16, 128}, {f32, 64}, {f16, 32}};

class Dice {
 public:
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }
  bool one_in(std::int64_t n) { return between(1, n) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  List offsets(std::int64_t sequences, std::int64_t total) {
    List cuts{0};
    for (std::int64_t i = 0; i < sequences; ++i) cuts.push_back(between(0, total));
    std::ranges::sort(cuts);
    if (!one_in(3)) cuts.back() = total;
    return cuts;
  }
  Shape broadcast(const Trial& t) {
    Shape shape{t.batch, t.heads, t.queries, t.keys};
    for (int axis = 0; axis < 3; ++axis) shape[axis] = one_in(2) ? 1 : shape[axis];
    return shape;
  }

 private:
  std::mt19937_64 engine_{7};  // NOLINT(cert-msc*): the same cases on every run
};

Trial random_trial(Dice& dice) {
  const std::int64_t longest = full_suite() ? 420 : 140;
  Trial t{.dtype = dice.pick({bf16, bf16, f16, f32, device().is_gpu() ? f32 : f64}), .batch = dice.between(1, 3)};
  t.kv_heads = dice.between(1, 2);
  t.heads = t.kv_heads * dice.between(1, 3);
  t.queries = dice.between(1, dice.one_in(5) ? 5 : longest);
  t.keys = dice.one_in(3) ? t.queries : dice.between(1, longest);
  t.dim = dice.pick({8, 20, 32, 37, 64, 64, 64, 80, 128, 128, full_suite() ? 160 : 16, full_suite() ? 256 : 24});
  t.causal = dice.one_in(2);
  if (dice.one_in(3)) t.window = dice.between(8, longest);
  if (dice.one_in(4)) t.scale = dice.pick({0.05, -0.1, 0.125});
  if (dice.one_in(4)) t.dropout = dice.pick({0.1, 0.5});
  std::int64_t sequences = t.batch;
  if (dice.one_in(4)) {
    t.batch = 1;
    sequences = dice.between(1, 5);
    t.query_offsets = dice.offsets(sequences, t.queries);
    t.key_offsets = t.keys == t.queries ? t.query_offsets : dice.offsets(sequences, t.keys);
  }
  const bool has_diagonal = t.causal || t.window > 0;
  const bool has_lengths = dice.one_in(3), has_start = has_diagonal && dice.one_in(3);
  t.top_left = has_diagonal && !has_start && dice.one_in(3);
  for (std::int64_t s = 0; s < sequences; ++s) {
    const std::int64_t keys = t.key_offsets.empty() ? t.keys : t.key_offsets[s + 1] - t.key_offsets[s];
    if (has_lengths) t.key_lengths.push_back(dice.between(keys / 4, keys));
    if (has_start) t.query_start.push_back(dice.between(-t.queries / 4, keys));
  }
  if (dice.one_in(4)) t.bias = dice.broadcast(t);
  if (dice.one_in(4)) t.mask = dice.broadcast(t);
  t.f32_bias = t.dtype != f64 && dice.one_in(2);
  t.lse = dice.one_in(3);
  t.deterministic = dice.one_in(4);
  t.memory = static_cast<Memory>(dice.one_in(2) ? dice.between(0, 2) : dice.between(0, 5));
  t.naive_too = t.dtype == f32;
  if (dice.one_in(5)) t.value_dim = dice.pick({8, 20, 64, 128, full_suite() ? 192 : 40});
  if (dice.one_in(5)) t.softcap = dice.pick({2.0, 30.0});
  t.sinks = dice.one_in(6);
  if (t.mask && dice.one_in(2)) t.mask_block = dice.pick({32, 64, 128});
  return t;
}

}  // namespace

TEST_CASE("attention is right at lengths around the edges of tiles", "[device]") {
  List lengths{1, 63, 64, 65, 127, 128, 129};
  if (full_suite()) lengths.insert(lengths.end(), {191, 192, 193, 255, 256, 257, 385});
  std::vector<Trial> trials;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    const std::int64_t length = lengths[i], other = lengths[(i + 4) % lengths.size()];
    trials.push_back({.queries = length, .keys = length});
    trials.push_back({.queries = length, .keys = length, .causal = true});
    trials.push_back({.queries = length, .keys = other, .causal = i % 3 > 0});
  }
  CHECK(faults_across(trials, kMainKinds) == 0);
}

TEST_CASE("attention is right at every kind of head size", "[device]") {
  std::vector<std::pair<DType, std::int64_t>> kinds;
  for (const std::int64_t dim : {1, 8, 20, 32, 37, 64, 80, 128, 160, 256}) {
    for (const DType dtype : {bf16, f16, f32}) kinds.emplace_back(dtype, dim);
  }
  Report report;
  manual_seed(2);
  for (const auto& [dtype, dim] : kinds) {
    if (full_suite() || dtype == f32) report.check({dtype, 1, 2, 2, 70, 131, dim});
    if (full_suite()) report.check({dtype, 2, 4, 2, 257, 257, dim, true});
  }
  CHECK(report.faults() == 0);
}

TEST_CASE("attention is right with more tiles than processors", "[device]") {
  if (!full_suite()) return skip("it needs a real GPU");
  CHECK(
      faults_across({{.batch = 7, .heads = 21, .queries = 400, .keys = 400},
                     {.batch = 7, .heads = 21, .kv_heads = 7, .queries = 400, .keys = 400, .causal = true},
                     {.batch = 1, .heads = 3, .queries = 2100, .keys = 2100, .causal = true, .memory = Memory::fused}},
                    kMainKinds) == 0);
}

TEST_CASE("each option of attention is right alone", "[device]") {
  const std::int64_t n = full_suite() ? 300 : 75, m = n + 41;
  std::vector<Trial> trials{
      {.causal = true, .top_left = true},
      {.window = 1},
      {.window = n / 3},
      {.causal = true, .window = n / 2},
      {.causal = true, .window = std::int64_t{1} << 62},
      {.scale = 0.07},
      {.causal = true, .scale = -0.1},
      {.causal = true, .scale = 0.0},
      {.heads = 6, .kv_heads = 2},
      {.heads = 3, .kv_heads = 1, .causal = true},
      {.dropout = 0.25},
      {.causal = true, .dropout = 0.1},
      {.dropout = 1},
      {.bias = Shape{2, 2, n, m}},
      {.bias = Shape{2, n, m}, .f32_bias = true},
      {.bias = Shape{m}},
      {.bias = Shape{n, 1}, .lse = true},
      {.mask = Shape{n, m}},
      {.mask = Shape{2, 1, 1, m}},
      {.mask = Shape{2, 2, n, 1}},
      {.key_lengths = {m - 1, 65}},
      {.causal = true, .key_lengths = {0, n}},
      {.causal = true, .query_start = {5, -9}},
      {.causal = true, .query_start = {std::int64_t{1} << 40, -(std::int64_t{1} << 40)}},
      {.batch = 1, .query_offsets = {0, 1, 66, 66, n}, .key_offsets = {0, 30, 30, 45, m}},
      {.batch = 1, .causal = true, .query_offsets = {0, 7, n / 2, n - 3}, .key_offsets = {0, 7, n / 2, n - 3}},
      {.lse = true},
      {.heads = 4, .kv_heads = 2, .causal = true, .deterministic = true},
      {.deterministic = true},
      {.memory = Memory::heads_inside},
      {.memory = Memory::misaligned},
      {.memory = Memory::padded_rows},
      {.memory = Memory::spaced},
      {.causal = true, .memory = Memory::fused},
      {.heads = 4, .kv_heads = 2, .memory = Memory::fused},
  };
  for (Trial& trial : trials) {
    trial.queries = n;
    trial.keys = trial.memory == Memory::fused ? n : m;
  }
  CHECK(faults_across(trials, kMainKinds) == 0);
}

// Racecheck would take hours over the other tests.
TEST_CASE("every kernel of attention is right on a problem small enough for racecheck", "[gpu][races]") {
  std::vector<Trial> trials{
      {.queries = 70, .keys = 400, .causal = true},
      {.queries = 270, .keys = 135, .causal = true, .top_left = true, .deterministic = true},
      {.queries = 70, .keys = 300, .dropout = 0.2, .key_lengths = {290}},
      {.queries = 70, .keys = 70, .bias = Shape{70}, .mask = Shape{70, 70}, .memory = Memory::misaligned},
      {.queries = 2, .keys = 300},
      {.queries = 1, .keys = 1200},
      {.queries = 1, .keys = 70},
      {.queries = 130, .keys = 260, .bias = Shape{130, 260}, .mask = Shape{130, 260}, .mask_block = 128},
      {.queries = 520, .keys = 9},
      {.queries = 70, .keys = 9, .dropout = 0.2},
      {.queries = 70, .keys = 70, .query_offsets = {0, 3, 70}, .key_offsets = {0, 66, 70}},
  };
  for (Trial& trial : trials) trial.batch = trial.heads = 1;
  CHECK(faults_across(trials, {{bf16, 64}, {f16, 128}, {f32, 64}}) == 0);
  CHECK(faults_across({{.batch = 1, .heads = 1, .queries = 70, .keys = 70}}, {{bf16, 256}, {f32, 256}}) == 0);
  // Over twice as many tiles as processors, so that a persistent block reuses its buffers.
  CHECK(faults_across({{.batch = 1, .heads = full_suite() ? 280 : 3, .queries = 5, .keys = 5}}, {{bf16, 64}}) == 0);
}

TEST_CASE("attention is right for a few queries against many keys", "[device]") {
  const std::int64_t n = full_suite() ? 5000 : 300;
  CHECK(
      faults_across({{.batch = 1, .heads = 8, .kv_heads = 2, .queries = 1, .keys = n},
                     {.heads = 9, .kv_heads = 3, .queries = 1, .keys = n, .causal = true, .query_start = {n / 3, 0}},
                     {.heads = 3, .queries = 1, .keys = n, .key_lengths = {0, n - 1}, .lse = true},
                     {.heads = 20, .kv_heads = 1, .queries = 1, .keys = n / 4, .memory = Memory::heads_inside},
                     {.heads = 4, .kv_heads = 1, .queries = 3, .keys = n, .causal = true, .lse = true},
                     {.heads = 4, .kv_heads = 2, .queries = 4, .keys = n, .causal = true, .window = n / 5},
                     {.heads = 4, .kv_heads = 2, .queries = 16, .keys = n, .causal = true, .query_start = {n - 16, 40}},
                     {.heads = 4, .kv_heads = 2, .queries = 1, .keys = n, .bias = Shape{4, 1, n}, .lse = true},
                     {.heads = 4, .kv_heads = 2, .queries = 2, .keys = n, .mask = Shape{2, 1, 1, n}},
                     {.heads = 4, .kv_heads = 2, .queries = 1, .keys = n, .dropout = 0.2}},
                    kMainKinds) == 0);
}

TEST_CASE("attention is right where a few queries pool a short sequence", "[device]") {
  CHECK(faults_across({{.queries = 1, .keys = 67, .key_lengths = {0, 60}, .lse = true},
                       {.heads = 4, .kv_heads = 1, .queries = 1, .keys = 130, .bias = Shape{4, 1, 130}, .sinks = true},
                       {.heads = 4, .kv_heads = 2, .queries = 2, .keys = 33, .causal = true, .window = 9},
                       {.queries = 3, .keys = 5, .mask = Shape{3, 5}, .memory = Memory::heads_inside, .value_dim = 24}},
                      {{bf16, 256}, {f16, 8}, {f32, 80}}) == 0);
  CHECK(faults_across({{.batch = 1, .heads = 1, .queries = 1, .keys = 900, .causal = true, .window = 700, .lse = true},
                       {.batch = 1,
                        .heads = 2,
                        .kv_heads = 1,
                        .queries = 2,
                        .keys = 500,
                        .bias = Shape{500},
                        .key_lengths = {130}}},
                      {{bf16, 256}, {f32, 64}}) == 0);
  if (full_suite())
    CHECK(faults_across({{.batch = 70, .heads = 4, .queries = 1, .keys = 700, .mask = Shape{70, 1, 1, 700}}},
                        {{bf16, 128}, {f32, 64}}) == 0);
}

TEST_CASE("attention's gradients are right where a few tiles of keys serve many queries, or the reverse", "[gpu]") {
  CHECK(faults_across(
            {{.batch = 1, .heads = 16, .kv_heads = 2, .queries = 130, .keys = 70, .dropout = 0.2},
             {.heads = 8, .kv_heads = 1, .queries = 140, .keys = 140, .causal = true, .memory = Memory::heads_inside}},
            kMainKinds) == 0);
  CHECK(faults_across({{.batch = 1, .heads = 1, .queries = 3, .keys = 1030, .mask = Shape{1030}}}, {{bf16, 256}}) == 0);
}

TEST_CASE("attention is right where one block holds all the keys", "[gpu]") {
  CHECK(faults_across({{.queries = 18, .keys = 31, .mask = Shape{18, 31}},
                       {.queries = 70, .keys = 57, .causal = true, .lse = true}},
                      {{bf16, 256}, {f16, 136}}) == 0);
  for (const std::int64_t n : full_suite() ? List{1, 17, 49, 64, 65, 128} : List{17}) {
    CHECK(
        faults_across({{.queries = n, .keys = n, .causal = true, .lse = true, .memory = Memory::fused},
                       {.queries = 49, .keys = n, .bias = Shape{2, 49, n}, .mask = Shape{2, 1, 49, n}},
                       {.queries = 33, .keys = n, .bias = Shape{2, 2, 33, n}, .f32_bias = true, .deterministic = true},
                       {.heads = 6, .kv_heads = 2, .queries = 70, .keys = n, .key_lengths = {0, n - 1}, .sinks = true},
                       {.queries = 65, .keys = n, .window = 5, .scale = -0.3, .value_dim = 24}},
                      {{bf16, 32}, {f16, 64}, {bf16, 96}}) == 0);
  }
}

TEST_CASE("attention is right with a small bias whose rows have any length", "[gpu]") {
  CHECK(faults_across({{.batch = 3, .queries = 140, .keys = 341, .bias = Shape{2, 140, 341}},
                       {.batch = 3, .queries = 140, .keys = 342, .bias = Shape{140, 342}},
                       {.batch = 3, .queries = 257, .keys = 257, .causal = true, .bias = Shape{3, 1, 1, 257}}},
                      {{bf16, 64}, {f16, 128}}) == 0);
}

TEST_CASE("attention is right where blocks split the keys, and where a bias is read only once", "[gpu][large]") {
  CHECK(
      faults_across({{.batch = 1, .heads = 4, .kv_heads = 2, .queries = 130, .keys = 1100, .causal = true, .lse = true},
                     {.queries = 70, .keys = 1030, .bias = Shape{70, 1030}, .mask = Shape{2, 1, 1, 1030}},
                     {.queries = 200, .keys = 1030, .window = 90, .dropout = 0.2},
                     {.queries = 131, .keys = 262, .bias = Shape{2, 2, 131, 262}},
                     {.queries = 300, .keys = 130, .causal = true, .bias = Shape{2, 300, 130}, .mask = Shape{130}}},
                    {{bf16, 64}, {f16, 128}, {bf16, 256}, {f32, 64}, {f32, 96}, {f32, 256}}) == 0);
}

TEST_CASE("the options of attention are right in random mixes", "[device]") {
  manual_seed(3);
  Dice dice;
  Report report;
  const int count = device().is_gpu() && !full_suite() ? 25 : 200;
  for (int i = 0; i < count; ++i) report.check(random_trial(dice));
  CHECK(report.faults() == 0);
}

TEST_CASE("attention keeps the accuracy of its dtype", "[device]") {
  manual_seed(4);
  Report report;
  const std::int64_t n = full_suite() ? 2048 : 130;
  for (const std::int64_t dim : full_suite() ? List{64, 128} : List{64}) {
    const Trial base{.dtype = f32, .batch = 1, .queries = n, .keys = n, .dim = dim};
    for (const double v_scale : {1.0, 1e-10, 1e10}) {
      Trial trial = base;
      trial.v_scale = v_scale;
      report.check(trial);
      trial.uniform = true;
      trial.dq_tolerance = 1e-4;  // dq cancels heavily here; plain f32 arithmetic leaves 2.5e-5
      report.check(trial);
    }
    for (const DType dtype : {bf16, f16}) {
      for (const bool causal : {false, true}) {
        report.check(
            {.dtype = dtype, .batch = 1, .queries = n, .keys = n, .dim = dim, .causal = causal, .against_naive = true});
      }
    }
  }
  CHECK(report.faults() == 0);
}

TEST_CASE("one huge row costs the other rows of f32 attention no accuracy", "[device]") {
  manual_seed(7);
  Report report;
  const std::int64_t n = full_suite() ? 200 : 70;
  const Tensor row = arange(n, {.device = device()}), last = (row == n - 1).unsqueeze(1),
               fifth = (row == 5).unsqueeze(1);
  for (const std::int64_t dim : {32, 64}) {
    const Tensor q = randn({1, 2, n, dim}, {.device = device()}), k = randn_like(q), v = randn_like(q),
                 dout = randn_like(q);
    // The huge row itself is left out. A huge query or gradient rightly swamps dk and dv.
    const auto check = [&](const std::string& name, const std::vector<Tensor>& x, const AttentionOptions& options,
                           const Tensor& huge, std::size_t results) {
      const auto others = [&](const Outcome& r, std::size_t i) {
        return masked_fill(std::array{r.out, r.dq, r.dk, r.dv}.at(i), huge, 0);
      };
      const Outcome expected = [&] {
        const NaiveOps twin;
        return differentiate(x[0].to(f64), x[1].to(f64), x[2].to(f64), options, x[3].to(f64));
      }();
      for_each_tier([&] {
        const Outcome actual = differentiate(x[0], x[1], x[2], options, x[3]);
        for (std::size_t i = 0; i < results; ++i) {
          const double error = relative_error(others(actual, i), others(expected, i));
          report.add(actual.kernels, fmt::format("f32 D{} huge {}", dim, name),
                     error <= 1e-5 ? "" : fmt::format(" {} {:.2g}", std::array{"o", "dq", "dk", "dv"}.at(i), error));
        }
      });
    };
    check("masked key", {q, masked_fill(k, fifth, 1e30), masked_fill(v, fifth, 1e30), dout}, {.mask = row != 5}, fifth,
          4);
    check("future key",
          {masked_fill(q, last, 0), masked_fill(k, last, 1e30), masked_fill(v, last, 1e30), masked_fill(dout, last, 0)},
          {.causal = true}, last, 4);
    check("query", {masked_fill(q, fifth, 1e30), k, v, dout}, {}, fifth, 2);
    check("gradient", {q, k, v, masked_fill(dout, fifth, 1e30)}, {}, fifth, 2);
  }
  CHECK(report.faults() == 0);
}

TEST_CASE("attention picks the winning key among scores so large that their rounding exceeds 1", "[device]") {
  manual_seed(8);
  constexpr std::int64_t kLength = 150, kWinner = 77;
  for (const auto& kind : {std::pair{f32, 3e3}, {f16, 1e4}, {bf16, 3e4}}) {
    const auto near = [&] { return (randn({1, 2, kLength, 64}, {.device = device()}) * 0.01 + 1) * kind.second; };
    const Tensor lead = where(arange(kLength, {.device = device()}) == kWinner, 1.1, 1.0).unsqueeze(1);
    const Tensor q = near().to(kind.first), k = (near() * lead).to(kind.first), v = randn_like(k);
    for_each_tier([&] {
      for (const std::int64_t queries : {kLength, std::int64_t{1}}) {
        for (const bool causal : {false, true}) {
          const Tensor out = attention(q.slice(2, 0, queries), k, v, {.causal = causal});
          INFO(last_kernel() << ' ' << kind.first << " queries " << queries << " causal " << causal);
          CHECK(all(isfinite(out)).item<bool>());
          const Tensor seeing = out.slice(2, causal && queries > 1 ? kWinner : 0, queries);
          CHECK(close(seeing, v.slice(2, kWinner, kWinner + 1).expand(seeing.shape()), tolerance_of(kind.first)));
        }
      }
    });
  }
}

TEST_CASE("the deterministic backward of attention repeats bit for bit", "[device]") {
  manual_seed(5);
  const std::int64_t n = full_suite() ? 1025 : 130;
  for (const auto& kind : kMainKinds) {
    const TensorOptions on_device{kind.first, device()};
    const Tensor q = randn({2, 4, n, kind.second}, on_device), dout = randn_like(q);
    const Tensor k = randn({2, 2, n, kind.second}, on_device), v = randn_like(k);
    for (const AttentionOptions& options : {AttentionOptions{}, {.causal = true}, {.bias = randn({n, n}, on_device)}}) {
      for_each_tier([&] {
        const Deterministic deterministic;
        const Outcome first = differentiate(q, k, v, options, dout);
        Tensor same = all(first.dq == first.dq);
        for (int run = 1; run < (full_suite() ? 20 : 2); ++run) {
          const Outcome next = differentiate(q, k, v, options, dout);
          same = same & all(next.dq == first.dq) & all(next.dk == first.dk) & all(next.dv == first.dv);
          if (first.dbias.defined()) same = same & all(next.dbias == first.dbias);
        }
        INFO(first.kernels << ' ' << kind.first << " D" << kind.second << " causal " << options.causal << " bias "
                           << options.bias.defined());
        CHECK(same.item<bool>());
      });
    }
    if (!full_suite()) break;
  }
}

}  // namespace retape::test
