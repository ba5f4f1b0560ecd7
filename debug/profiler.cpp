#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <ostream>
#include <retape/core/check.hpp>
#include <retape/core/deferral.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/trace_ranges.hpp>
#include <retape/debug/debug.hpp>
#include <retape/io/file.hpp>
#include <set>
#include <utility>

namespace retape::nn {
namespace {

struct Call {
  std::string op, module;
  std::string_view kernel{};
  std::int64_t launches = 0;
  std::int64_t bytes_before = 0, bytes_after = 0;
  std::unique_ptr<detail::Event> begin{}, end{};
  std::optional<std::size_t> within{};  // for a fused group, the call that needed its result
  std::string source{};

  double seconds() const { return end->seconds_since(*begin); }
};

struct Total {
  double seconds = 0;
  std::int64_t calls = 0, launches = 0, bytes = 0;

  /// A sign of -1 subtracts a fused group from the op during which it ran, so that its time is not counted twice.
  void add(const Call& call, int sign) {
    seconds += sign * call.seconds();
    calls += sign > 0 ? 1 : 0;
    launches += sign * call.launches;
    bytes += sign * (call.bytes_after - call.bytes_before);
  }
};

/// "blocks.2.up" becomes "blocks.*.up", so that the items of a List share a row.
std::string without_indices(const std::string& paths) {
  std::string result;
  for (std::size_t begin = 0; begin < paths.size();) {
    const std::size_t end = std::min(paths.find_first_of("., ", begin), paths.size());
    const std::string name = paths.substr(begin, end - begin);
    result += !name.empty() && name.find_first_not_of("0123456789") == std::string::npos ? "*" : name;
    result += paths.substr(end, 1);
    begin = end + 1;
  }
  return result.empty() ? "(none)" : result;
}

void print_table(std::ostream& out, std::string_view heading, const std::map<std::string, Total>& totals,
                 const Total& all) {
  std::vector<std::pair<std::string, Total>> rows(totals.begin(), totals.end());
  std::ranges::stable_sort(rows, std::greater{}, [](const auto& row) { return row.second.seconds; });
  rows.emplace_back("total", all);
  std::size_t width = heading.size();
  constexpr std::size_t kWidest = 72;  // a longer name, as fused groups have, pushes only its own figures aside
  for (const auto& [name, total] : rows) width = std::max(width, std::min(name.size(), kWidest));
  out << fmt::format("{:<{}} {:>10} {:>6} {:>7} {:>9} {:>10}\n", heading, width, "ms", "%", "calls", "launches",
                     "MiB added");
  for (const auto& [name, total] : rows)
    out << fmt::format("{:<{}} {:>10.3f} {:>6.1f} {:>7} {:>9} {:>10.1f}\n", name, width, total.seconds * 1e3,
                       all.seconds > 0 ? 100 * total.seconds / all.seconds : 0, total.calls, total.launches,
                       static_cast<double>(total.bytes) / 0x1p20);
}

}  // namespace

class Profiler::Recorder final : public detail::Observer {
 public:
  explicit Recorder(Device device) : device_(device), start_(detail::backend(device).record_event()) {}

  const detail::Event& start() const { return *start_; }
  const std::vector<Call>& calls() const { return calls_; }

 private:
  void op_begins() override {
    const detail::Context& context = detail::context();
    open({.op = std::string(context.op) + (context.in_backward ? " backward" : ""),
          .module = std::string(context.module)});
  }
  void op_ends() noexcept override { close(); }

  void group_begins(const detail::FusedGroup& group) override {
    open({.op = "fused: " + group.ops,
          .module = group.modules,
          .within = open_.empty() ? std::nullopt : std::optional(open_.back()),
          .source = sources_.insert(group.source).second ? group.source : ""});
  }
  void group_ends() noexcept override { close(); }

  void open(Call call) {
    detail::Context& context = detail::context();
    if (detail::is_capturing()) return;
    call.launches = context.launches;
    call.bytes_before = device_.memory().live_bytes;
    call.begin = detail::backend(device_).record_event();
    call.kernel = std::exchange(context.kernel, {});
    calls_.push_back(std::move(call));
    open_.push_back(calls_.size() - 1);
    detail::open_trace_range(calls_.back().op.c_str());
  }

  void close() noexcept {
    detail::Context& context = detail::context();
    if (detail::is_capturing() || open_.empty()) return;
    detail::close_trace_range();
    Call& call = calls_[open_.back()];
    open_.pop_back();
    const std::string_view earlier_kernel = std::exchange(call.kernel, context.kernel);
    if (context.kernel.empty()) context.kernel = earlier_kernel;
    call.launches = context.launches - call.launches;
    try {
      call.bytes_after = device_.memory().live_bytes;
      call.end = detail::backend(device_).record_event();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the device has failed, and the next op will say so
    }
  }

  Device device_;
  std::unique_ptr<detail::Event> start_;
  std::vector<Call> calls_;
  std::vector<std::size_t> open_;  // an op, a group, or a group within an op
  std::set<std::string> sources_;
};

Profiler::Profiler(Device device) {
  detail::forbid_in_capture("a profile times ops as they run; profile the plain function");
  detail::compute_pending(detail::Pending::unevaluated);
  recorder_ = std::make_unique<Recorder>(device);
}

Profiler::~Profiler() = default;

void Profiler::write_trace(const std::filesystem::path& path) const {
  using nlohmann::json;
  detail::compute_pending(detail::Pending::unevaluated);
  json events = json::array();
  for (const Call& call : recorder_->calls()) {
    if (!call.end) continue;
    const double begin = call.begin->seconds_since(recorder_->start()) * 1e6, duration = call.seconds() * 1e6;
    const json details{{"module", call.module}, {"kernel", call.kernel}, {"launches", call.launches}};
    events.push_back(
        {{"ph", "X"}, {"pid", 0}, {"tid", 0}, {"name", call.op}, {"ts", begin}, {"dur", duration}, {"args", details}});
    events.push_back({{"ph", "C"},
                      {"pid", 0},
                      {"name", "memory"},
                      {"ts", begin + duration},
                      {"args", {{"bytes", call.bytes_after}}}});
  }
  io::write_file(path, json{{"traceEvents", events}}.dump(-1, ' ', false, json::error_handler_t::replace));
}

void Profiler::print_fused_kernels(std::ostream& out) const {
  detail::compute_pending(detail::Pending::unevaluated);
  for (const Call& call : recorder_->calls())
    if (!call.source.empty())
      out << "// " << call.op << (call.module.empty() ? "" : ", in ") << call.module << '\n' << call.source << '\n';
}

std::ostream& operator<<(std::ostream& out, const Profiler& profiler) {
  std::map<std::string, Total> by_op, by_module;
  Total all;
  const auto add = [&](const Call& row, const Call& call, int sign) {
    by_op[row.kernel.empty() ? row.op : fmt::format("{} [{}]", row.op, row.kernel)].add(call, sign);
    by_module[without_indices(row.module)].add(call, sign);
    all.add(call, sign);
  };
  detail::compute_pending(detail::Pending::unevaluated);
  const std::vector<Call>& calls = profiler.recorder_->calls();
  for (const Call& call : calls) {
    if (call.end) add(call, call, 1);
    if (call.end && call.within && calls[*call.within].end) add(calls[*call.within], call, -1);
  }
  print_table(out, "op", by_op, all);
  print_table(out << '\n', "module", by_module, all);
  return out;
}

}  // namespace retape::nn
