#include <algorithm>
#include <cmath>
#include <retape/autograd/tape.hpp>
#include <retape/compare/check.hpp>
#include <retape/compare/probes.hpp>
#include <retape/compare/timing.hpp>
#include <retape/compare/wording.hpp>
#include <retape/core/measure.hpp>
#include <retape/core/random.hpp>
#include <retape/fusion/fuse.hpp>
#include <retape/ops/ops.hpp>

namespace retape::compare {
namespace {

using namespace detail;

std::int64_t bytes_of(const Tensors& tensors) {
  std::int64_t bytes = 0;
  for (const Tensor& x : tensors)
    if (x.defined()) bytes += x.numel() * static_cast<std::int64_t>(size_of(x.dtype()));
  return bytes;
}

/// One case on its way from inputs to rows.
class Comparison {
 public:
  Comparison(const Case& compared, const Options& options) : case_(compared), options_(options) {
    operands_.inputs = case_.inputs();
    if (operands_.inputs.empty() || !is_floating(operands_.inputs[0].dtype()))
      throw ValueError("compare: the first input of " + case_.op + " must be a floating tensor");
    const Tensor first = operands_.inputs[0].detach();
    device_ = first.device();

    Tensors outputs;
    first_fault_ = probe_writes(operands_, [&] { outputs = evaluate(case_.fused, operands_, false).outputs; });
    output_bytes_ = bytes_of(outputs);
    operands_.upstream = case_.upstream;
    if (case_.upstream.empty())
      for (const Tensor& y : outputs) operands_.upstream.push_back(randn(y.shape(), y.options()));

    for (const bool backward : {false, true}) {
      if (backward && leaves_of(operands_.inputs).empty()) continue;
      Row row{.op = case_.op,
              .shape = case_.shape.value_or(first.shape()),
              .dtype = first.dtype(),
              .settings = case_.settings,
              .device = device_,
              .backward = backward};
      rows_.push_back(row);
      row.naive = true;
      if (case_.naive && options.naive) rows_.push_back(row);
      row.automatic = true;
      if (case_.naive && options.automatic) rows_.push_back(row);
    }
  }

  std::vector<Row> run() {
    check();
    settle(device_);
    for (const bool backward : {false, true}) time(backward);
    for (Row& row : rows_)
      if (row.status != Status::does_not_fit) rate(row);
    device_.synchronize();
    return rows_;
  }

 private:
  const Function& function(const Row& row) const { return row.naive ? case_.naive : case_.fused; }

  /// The naive row of the same pass, if it has run.
  const Row* baseline_of(const Row& row) const {
    const auto found = std::ranges::find_if(rows_, [&](const Row& other) {
      return other.backward == row.backward && other.naive && !other.automatic && other.status != Status::does_not_fit;
    });
    return found == rows_.end() || &*found == &row ? nullptr : &*found;
  }

  /// Runs an action for a row. A naive row that runs out of memory is marked does_not_fit, and skipped from then on.
  static void attempt(Row& row, const std::function<void()>& action) {
    try {
      if (row.status != Status::does_not_fit) action();
    } catch (const OutOfMemoryError&) {
      if (!row.naive) throw;
      row.status = Status::does_not_fit;
    }
  }

  /// Runs a row once, and records its launches, memory and kernel name.
  Results observe(Row& row) const {
    std::string forward_kernel;
    const Function noting = [&](const Tensors& inputs) {
      Tensors outputs = function(row)(inputs);
      forward_kernel = last_kernel();
      // Under fusion the tape also holds values that were never stored.
      if (row.backward && !row.automatic) row.saved_bytes = Tape(outputs).saved_bytes();
      return outputs;
    };
    device_.reset_peak_memory();
    const std::int64_t live = device_.memory().live_bytes, launches = launch_count();
    Results results = evaluate(noting, operands_, row.backward, row.automatic);
    row.launches = launch_count() - launches;
    row.peak_bytes = device_.memory().peak_bytes - live;
    row.kernel = row.automatic ? "generated" : row.naive ? "primitives" : case_.kernel;
    if (row.kernel.empty())
      row.kernel =
          forward_kernel == last_kernel() ? forward_kernel : forward_kernel.append(" + ").append(last_kernel());
    return results;
  }

  void check() {
    const RandomState start = random_state();  // every variant draws the same dropout
    std::vector<Run> runs(rows_.size());
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      Row& row = rows_[i];
      runs[i].is_twin = row.naive && !row.automatic;
      set_random_state(start);
      if (row.naive) attempt(row, [&] { runs[i].results = observe(row); });
      else
        row.fault =
            probe_writes(operands_, [&] { runs[i].results = on_poisoned_memory([&] { return observe(row); }); });
    }
    if (rows_[0].fault.empty()) rows_[0].fault = first_fault_;
    set_random_state(start);
    const bool has_reference = case_.reference || case_.naive;
    const Noise noise = has_reference ? judge(case_, operands_, runs) : Noise{};

    for (std::size_t i = 0; i < rows_.size(); ++i) {
      Row& row = rows_[i];
      if (row.status == Status::does_not_fit) continue;
      const Results& results = runs[i].results;
      row.error = has_reference ? runs[i].error : std::nan("");
      if (row.fault.empty()) row.fault = runs[i].fault;
      if (const Row* naive = baseline_of(row)) {
        const Run& twin = runs[static_cast<std::size_t>(naive - rows_.data())];
        row.difference = largest_difference(results, twin.results);
        // The parts may be only a sample, and the twin has computed the rest.
        if (row.fault.empty() && twin.fault.empty() && !case_.parts.cuts.empty())
          row.fault = disagreement(operands_, results, twin.results, noise);
      }
      if (row.fault.empty() && !row.naive) row.fault = probe_reruns(case_, operands_, results, start, noise);
      if (row.fault.empty() && !row.naive && has_reference) row.fault = probe_sizes(case_, row.backward);
      row.status = !row.fault.empty() ? Status::wrong : has_reference ? Status::ok : Status::unchecked;
    }
  }

  std::vector<Operands> rotation(bool backward) const {
    const std::int64_t bytes = bytes_of(operands_.inputs) + (backward ? output_bytes_ : 0);
    std::vector<Operands> sets(sets_to_rotate(device_, bytes));
    for (Operands& set : sets) {
      const bool first = &set == sets.data();
      set.inputs = first ? operands_.inputs : case_.inputs();
      if (!backward) continue;
      // A loss is timed with a gradient of one, as in training.
      for (const Tensor& dy : operands_.upstream)
        set.upstream.push_back(dy.rank() == 0 ? ones({}, dy.options()) : first ? dy : dy.clone());
    }
    return sets;
  }

  void time(bool backward) {
    if (backward && !rows_.back().backward) return;
    const std::vector<Operands> sets = rotation(backward);
    std::vector<std::pair<Row*, Timer>> timed;
    for (Row& row : rows_)
      if (row.backward == backward)
        attempt(row, [&] {
          const auto call = [&, &called = function(row), fuse = row.automatic](std::size_t set) {
            evaluate(called, sets[set], backward, fuse);
          };
          timed.emplace_back(&row, Timer(device_, sets.size(), call));
        });
    sample(timed, options_.seconds, kFewestSamples);
    const auto in_doubt = [](const auto& entry) {
      return entry.first->speedup && is_inconclusive(*entry.first->speedup);
    };
    if (options_.seconds > 0 && std::ranges::any_of(timed, in_doubt))
      sample(timed, 4 * options_.seconds, 4 * kFewestSamples);
  }

  void sample(std::vector<std::pair<Row*, Timer>>& timed, double seconds, std::size_t samples) const {
    // The variants take turns, so that a drifting clock or load falls on all.
    const auto unfinished = [&](const auto& entry) { return !entry.second.has_enough(seconds, samples); };
    while (std::ranges::any_of(timed, unfinished))
      for (auto& entry : timed)
        if (unfinished(entry)) entry.second.sample();
    for (auto& [row, timer] : timed) row->us = timer.microseconds();

    const Row& fused = *timed[0].first;
    for (auto& [row, timer] : timed) {
      if (row->status != Status::ok) continue;
      if (const Row* naive = baseline_of(*row); naive != nullptr && naive->status == Status::ok)
        row->speedup = {naive->us.low / row->us.high, naive->us.median / row->us.median, naive->us.high / row->us.low};
      if (row->automatic && fused.status == Status::ok) row->speed_of_fused = fused.us.median / row->us.median;
    }
  }

  /// Computes the rate from the least bytes or FLOPs that the op needs, and reports whichever of the two is closer to
  /// the device's ceiling.
  void rate(Row& row) const {
    const std::int64_t forward_bytes = bytes_of(operands_.inputs) + output_bytes_;
    const std::int64_t gradient_bytes = bytes_of(leaves_of(operands_.inputs));
    const std::int64_t bytes = row.backward ? 2 * forward_bytes + gradient_bytes : forward_bytes;
    row.rate = static_cast<double>(bytes) / row.us.median * 1e-3;
    row.ceiling = stream_gb_per_s(device_);
    const double flops = case_.forward_flops + (row.backward ? case_.backward_flops : 0);
    if (flops <= 0) return;
    const double rate = flops / row.us.median * 1e-6, ceiling = matmul_tflop_per_s(device_, row.dtype);
    if (rate / ceiling < row.rate / row.ceiling) return;
    row.arithmetic_bound = true;
    row.rate = rate;
    row.ceiling = ceiling;
  }

  const Case& case_;
  const Options& options_;
  Device device_;
  Operands operands_;
  std::int64_t output_bytes_ = 0;
  std::string first_fault_;  // of the call that only found the outputs' shapes
  std::vector<Row> rows_;
};

}  // namespace

std::vector<Row> run(const Case& compared, const Options& options) {
  if (!compared.inputs || !compared.fused) throw ValueError("compare: a case needs its inputs and its fused function");
  if (!std::isfinite(options.seconds) || options.seconds < 0)
    throw ValueError("compare: seconds must be finite and not negative, but is " + std::to_string(options.seconds));
  const Fuse only_for_auto(false);
  return Comparison(compared, options).run();
}

bool passed(const std::vector<Row>& rows) {
  return std::ranges::none_of(rows, [](const Row& row) { return row.status == Status::wrong; });
}

}  // namespace retape::compare
