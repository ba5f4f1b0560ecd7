#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <ostream>
#include <retape/core/backend.hpp>
#include <retape/core/check.hpp>
#include <retape/io/file.hpp>
#include <retape/nn/debug.hpp>
#include <utility>

#ifdef RETAPE_WITH_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace retape::nn {
namespace {

#ifdef RETAPE_WITH_NVTX
void open_range(const std::string& name) { nvtxRangePushA(name.c_str()); }
void close_range() { nvtxRangePop(); }
#else
void open_range(const std::string& /*name*/) {}
void close_range() {}
#endif

struct Call {
  std::string op, module;
  std::string_view kernel{};
  std::int64_t launches = 0;
  std::int64_t bytes_before = 0, bytes_after = 0;
  std::unique_ptr<detail::Event> begin{}, end{};

  double seconds() const { return end->seconds_since(*begin); }
};

struct Total {
  double seconds = 0;
  std::int64_t calls = 0, launches = 0, bytes = 0;

  void add(const Call& call) {
    seconds += call.seconds();
    calls += 1;
    launches += call.launches;
    bytes += call.bytes_after - call.bytes_before;
  }
};

/// "blocks.2.up" becomes "blocks.*.up", so that the items of a List share a row.
std::string without_indices(const std::string& path) {
  std::string result;
  for (std::size_t begin = 0; begin < path.size();) {
    const std::string name = path.substr(begin, path.find('.', begin) - begin);
    result += (begin > 0 ? "." : "") + (name.find_first_not_of("0123456789") == std::string::npos ? "*" : name);
    begin += name.size() + 1;
  }
  return result.empty() ? "(none)" : result;
}

void print_table(std::ostream& out, std::string_view heading, const std::map<std::string, Total>& totals,
                 const Total& all) {
  std::vector<std::pair<std::string, Total>> rows(totals.begin(), totals.end());
  std::ranges::stable_sort(rows, std::greater{}, [](const auto& row) { return row.second.seconds; });
  rows.emplace_back("total", all);
  std::size_t width = heading.size();
  for (const auto& [name, total] : rows) width = std::max(width, name.size());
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
    detail::Context& context = detail::context();
    if (context.capture != nullptr) return;
    calls_.push_back({.op = std::string(context.op) + (context.in_backward ? " backward" : ""),
                      .module = std::string(context.module),
                      .kernel = context.kernel,
                      .launches = context.launches,
                      .bytes_before = device_.memory().live_bytes,
                      .begin = detail::backend(device_).record_event()});
    context.kernel = {};
    open_range(calls_.back().op);
    is_open_ = true;
  }

  void op_ends() noexcept override {
    if (!std::exchange(is_open_, false)) return;
    close_range();
    detail::Context& context = detail::context();
    Call& call = calls_.back();
    const std::string_view earlier_kernel = std::exchange(call.kernel, context.kernel);
    if (context.kernel.empty()) context.kernel = earlier_kernel;
    call.launches = context.launches - call.launches;
    try {
      call.end = detail::backend(device_).record_event();
      call.bytes_after = device_.memory().live_bytes;
    } catch (...) {
      calls_.pop_back();  // the device has failed, and the next op will say so
    }
  }

  Device device_;
  std::unique_ptr<detail::Event> start_;
  std::vector<Call> calls_;
  bool is_open_ = false;
};

Profiler::Profiler(Device device) {
  detail::forbid_in_capture("a profile times ops as they run; profile the plain function");
  recorder_ = std::make_unique<Recorder>(device);
}

Profiler::~Profiler() = default;

void Profiler::write_trace(const std::filesystem::path& path) const {
  using nlohmann::json;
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

std::ostream& operator<<(std::ostream& out, const Profiler& profiler) {
  std::map<std::string, Total> by_op, by_module;
  Total all;
  for (const Call& call : profiler.recorder_->calls()) {
    if (!call.end) continue;
    by_op[call.kernel.empty() ? call.op : fmt::format("{} [{}]", call.op, call.kernel)].add(call);
    by_module[without_indices(call.module)].add(call);
    all.add(call);
  }
  print_table(out, "op", by_op, all);
  print_table(out << '\n', "module", by_module, all);
  return out;
}

}  // namespace retape::nn
