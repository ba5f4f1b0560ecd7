#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <retape/compare/chart.hpp>
#include <retape/compare/wording.hpp>
#include <set>

namespace retape::compare {
namespace {

using namespace chart;
using namespace detail;

constexpr const char* kLightBlue = "#92c5de";
constexpr const char* kLightGreen = "#a6dba0";

/// What a chart takes for the size of a row: one axis of its shape, or else its number of elements.
struct SizeMeasure {
  std::optional<int> axis;
  std::string label;
  double operator()(const Row& row) const { return static_cast<double>(axis ? row.shape[*axis] : row.shape.numel()); }
};

/// The measure that tells the most shapes apart, if they differ at all.
std::optional<SizeMeasure> size_measure(const std::vector<Row>& rows) {
  const auto sizes = [&](const SizeMeasure& measure) {
    std::set<double> distinct;
    for (const Row& row : rows) distinct.insert(measure(row));
    return distinct.size();
  };
  const Shape& first = rows[0].shape;
  const bool same_rank = std::ranges::all_of(rows, [&](const Row& row) { return row.shape.rank() == first.rank(); });
  std::vector<SizeMeasure> measures;
  std::vector<std::string> names;
  for (int axis = 0; same_rank && axis < first.rank(); ++axis) {
    const SizeMeasure measure{axis, fmt::format("axis {} of the shape", axis)};
    if (sizes(measure) > 1) measures.push_back(measure);
    names.push_back(sizes(measure) > 1 ? "N" : std::to_string(first[axis]));
  }
  if (measures.size() == 1)
    return SizeMeasure{measures[0].axis, fmt::format("N in the shape {}", fmt::join(names, ","))};
  measures.insert(measures.begin(), {std::nullopt, "elements in the shape"});
  const SizeMeasure best = *std::ranges::max_element(measures, {}, sizes);
  return sizes(best) > 1 ? std::optional(best) : std::nullopt;
}

std::string size_text(double size) {
  if (size < 1e6) return fmt::format("{:.0f}", size);
  return size < 1e9 ? figure(size / 1e6) + "M" : figure(size / 1e9) + "G";
}

std::string time_text(double us) {
  if (us < 1e3) return fmt::format("{:g} µs", us);
  return us < 1e6 ? fmt::format("{:g} ms", us / 1e3) : fmt::format("{:g} s", us / 1e6);
}

/// The rows rise in size.
std::string size_chart(const std::vector<Row>& rows, const SizeMeasure& size, bool memory) {
  const auto value = [&](const Row& row) {
    return memory ? std::max(static_cast<double>(row.peak_bytes), 1.0) : row.us.median;
  };
  const double base = memory ? 4 : 10;
  const auto exponent = [&](const Row& row) { return std::log(value(row)) / std::log(base); };
  const int lowest = static_cast<int>(std::floor(exponent(std::ranges::min(rows, {}, value))));
  const int highest = static_cast<int>(std::floor(exponent(std::ranges::max(rows, {}, value)))) + 1;
  Axis x{.logarithmic = true}, y{.logarithmic = true};
  for (const Row& row : rows) x.ticks.push_back({size(row), size_text(size(row))});
  for (int power = lowest; power <= highest; ++power) {
    const double tick = std::pow(base, power);
    y.ticks.push_back({tick, memory ? bytes_text(tick) : time_text(tick)});
  }

  std::vector<Series> series;
  for (const int kind : {0, 1, 2, 3, 4, 5}) {
    const bool naive = kind >= 2, automatic = kind >= 4, backward = kind % 2 == 1;
    Series own{.colour = automatic ? kGreen : naive ? kOrange : kBlue, .dashed = !backward};
    for (const Row& row : rows) {
      if (row.naive != naive || row.automatic != automatic || row.backward != backward) continue;
      own.name = fmt::format("{} {}", variant_name(row), pass_name(row));
      own.line.push_back({size(row), value(row)});
    }
    own.dots = own.line;
    if (!own.line.empty()) series.push_back(std::move(own));
  }
  return line_chart(fmt::format("{}: {}", title(rows[0], false), memory ? "peak memory" : "time"), size.label, x, y,
                    series);
}

/// Charts of time and of memory against size, for each op that was run at several sizes.
std::string size_charts(const std::vector<Row>& rows) {
  std::map<std::string, std::vector<Row>> groups;
  for (const Row& row : rows)
    if ((row.status == Status::ok || row.status == Status::unchecked) && row.shape.numel() > 0)
      groups[title(row, false)].push_back(row);
  std::string charts;
  for (auto& [name, group] : groups) {
    const std::optional<SizeMeasure> size = size_measure(group);
    if (!size) continue;
    std::ranges::stable_sort(group, {}, *size);
    charts += size_chart(group, *size, false) + size_chart(group, *size, true);
  }
  return charts;
}

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>retape: fused against naive</title>
<style>
body { font: 15px/1.5 sans-serif; color: #222; background: white; max-width: 1200px; margin: 2em auto; padding: 0 1em }
svg { max-width: 100%; height: auto; vertical-align: top }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 2px 8px; text-align: right; white-space: nowrap }
tr > :is(:nth-child(-n+2), :nth-child(n+11)) { text-align: left }
td:last-child { white-space: normal; min-width: 17em }
p { overflow-wrap: anywhere }
th[colspan] { white-space: normal; background: #eef2f6; padding: 5px 8px }
.naive { color: #666 }
.wrong { color: #b2182b; font-weight: bold }
</style>
<h1>Fused against naive</h1>
)";

constexpr std::string_view kKey = R"(<p>The <b>error</b> is the norm of the difference from a float64 reference over the
reference's norm, for the worst output or gradient. <b>Max diff</b> is the largest difference from the naive variant.
<b>Auto</b> is the naive variant under automatic fusion.
Times are medians, and a speed-up's range comes from their quartiles. <b>Peak</b> counts outputs, gradients and scratch;
<b>saved</b> is what is kept for backward. The <b>rate</b> counts the least work that the op needs, and <b>ceiling</b>
gives it as a share of what a large copy or matrix product reached on this device.</p>
</html>
)";

std::string html_table(const std::vector<Row>& rows) {
  std::string text =
      fmt::format("<div class=\"scroll\"><table>\n<tr><th>{}</th></tr>\n", fmt::join(kColumns, "</th><th>"));
  for (const Row& row : rows) {
    if (!row.backward && !row.naive)
      text += fmt::format("<tr><th colspan=\"{}\">{}</th></tr>\n", kColumns.size(), escaped(title(row)));
    text += fmt::format("<tr class=\"{}\">", row.status == Status::wrong ? "wrong" : variant_name(row));
    for (const std::string& cell : cells(row)) text += fmt::format("<td>{}</td>", escaped(cell));
    text += "</tr>\n";
  }
  return text + "</table></div>\n";
}

}  // namespace

std::string svg(const std::vector<Row>& rows) {
  constexpr double kLeft = 124, kSpan = 200, kPitch = 18;
  std::vector<Row> bars = rows;
  std::erase_if(bars, [](const Row& row) { return !row.speedup; });
  double most = 1;
  for (const Row& row : bars) most = std::max(most, row.speedup->median);
  const auto x = [&](double speedup) { return kLeft + kSpan * std::min(speedup / most, 1.0); };

  Canvas canvas("Speed-up over naive" + (rows.empty() ? "" : " on " + rows[0].device.description()));
  if (bars.empty()) {
    canvas.text(10, 24, "No case has both a fused and a naive result.");
    return canvas.finish(44);
  }
  canvas.line(10, 20, 30, 20, kInk, 1.5);
  canvas.text(36, 20, "range between quartiles");
  canvas.line(210, 12, 210, 28, kOrange, 2);
  canvas.text(218, 20, "naive");
  double y = 26;
  std::string shown;
  for (const Row& row : bars) {
    if (title(row) != shown) {
      shown = title(row);
      y += 8;
      for (const std::string_view line : wrapped(shown, 56)) canvas.text(10, y += kLineHeight, line);
    }
    y += kPitch;
    const Spread& speedup = *row.speedup;
    const char* dark = row.automatic ? kGreen : kBlue;
    const char* light = row.automatic ? kLightGreen : kLightBlue;
    canvas.text(kLeft - 8, y, fmt::format("{} {}", variant_name(row), pass_name(row)), "end");
    canvas.line(kLeft, y, x(speedup.median), y, row.backward ? dark : light, kPitch - 4);
    canvas.line(x(speedup.low), y, x(speedup.high), y, kInk, 1.5);
    canvas.line(x(1), y - kPitch / 2, x(1), y + kPitch / 2, kOrange, 2);
    canvas.text(x(std::max(speedup.high, 1.0)) + 6, y, speedup_text(speedup, false));
  }
  return canvas.finish(y + 20);
}

std::string html(const std::vector<Row>& rows) {
  std::string page(kHead);
  if (!rows.empty()) page += fmt::format("<p>Measured on {}.</p>\n", escaped(rows[0].device.description()));
  if (!passed(rows)) page += "<p class=\"wrong\">Some results are wrong:</p>\n";
  for (const Row& row : rows)
    if (row.status == Status::wrong)
      page += fmt::format("<p><b>{}, {} {}:</b> {}</p>\n", escaped(title(row)), variant_name(row), pass_name(row),
                          escaped(row.fault));
  page += svg(rows);
  if (const std::string charts = size_charts(rows); !charts.empty()) page += "<h2>By size</h2>\n" + charts;
  return page.append("<h2>Measurements</h2>\n").append(html_table(rows)).append(kKey);
}

}  // namespace retape::compare
