#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <retape/compare/chart.hpp>
#include <retape/io/text.hpp>

namespace retape::chart {
namespace {

constexpr double kWidth = 480;  // still legible when a phone scales it down
constexpr const char* kGrid = "#e3e3e3";

std::string stroke(const char* colour, double width, bool dashed) {
  return fmt::format(R"(stroke="{}" stroke-width="{}"{})", colour, width, dashed ? R"( stroke-dasharray="5 4")" : "");
}

/// How far along the axis a value lies, from 0 to 1.
double share(const Axis& axis, double value) {
  const double low = axis.ticks.front().value, high = axis.ticks.back().value;
  return axis.logarithmic ? std::log(value / low) / std::log(high / low) : (value - low) / (high - low);
}

}  // namespace

std::string escaped(std::string_view text) {
  constexpr std::string_view kSpecial = "<>&\"'";
  std::string safe;
  io::Utf8Stream valid;  // one stray byte would make a whole SVG file unreadable
  std::string characters = valid.push(text);
  for (const char c : characters.append(valid.finish())) {
    if (kSpecial.find(c) != std::string_view::npos) safe += fmt::format("&#{};", static_cast<int>(c));
    else safe += static_cast<unsigned char>(c) < ' ' ? ' ' : c;  // XML forbids control characters
  }
  return safe;
}

std::vector<std::string_view> wrapped(std::string_view text, std::size_t room) {
  std::vector<std::string_view> lines;
  while (text.size() > room) {
    std::size_t end = text.rfind(' ', room);
    if (end == std::string_view::npos || end == 0) end = room;
    while (end > room - 3 && (text[end] & 0xC0) == 0x80) --end;  // not inside a character
    lines.push_back(text.substr(0, end));
    text.remove_prefix(text[end] == ' ' ? end + 1 : end);
  }
  lines.push_back(text);
  return lines;
}

void Canvas::text(double x, double y, std::string_view words, const char* anchor) {
  markup_ +=
      fmt::format("\n<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\">{}</text>", x, y + 4, anchor, escaped(words));
}

void Canvas::line(double x1, double y1, double x2, double y2, const char* colour, double width, bool dashed) {
  markup_ +=
      fmt::format(R"(<path d="M{:.1f} {:.1f}L{:.1f} {:.1f}" {}/>)", x1, y1, x2, y2, stroke(colour, width, dashed));
}

void Canvas::curve(const std::vector<Point>& points, const char* colour, bool dashed) {
  markup_ += fmt::format("\n<polyline fill=\"none\" {} points=\"", stroke(colour, 1.5, dashed));
  for (const Point& point : points) markup_ += fmt::format("{:.1f},{:.1f} ", point.x, point.y);
  markup_ += "\"/>";
}

void Canvas::dot(Point centre, const char* colour) {
  markup_ += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3" fill="{}"/>)", centre.x, centre.y, colour);
}

std::string Canvas::finish(double height) const {
  std::string lines;
  double top = 3;
  for (const std::string_view line : wrapped(heading_, 46))
    lines += fmt::format(R"(<text x="10" y="{}" font-size="14" font-weight="bold">{}</text>)", top += kLineHeight,
                         escaped(line));
  return fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
                     R"(role="img" aria-label="{2}" font-family="sans-serif" font-size="12" fill="{3}">)"
                     R"svg(<rect width="100%" height="100%" fill="white"/>{4}<g transform="translate(0 {5})">{6})svg"
                     "\n</g></svg>\n",
                     kWidth, top + height, escaped(heading_), kInk, lines, top, markup_);
}

Axis round_axis(double least, double most, double finest_step) {
  constexpr int kSteps = 6;
  const double rough = std::max((most - least) / kSteps, finest_step),
               power = std::pow(10, std::floor(std::log10(rough)));
  double step = power * 10;
  for (const double factor : {5, 2, 1})
    if (power * factor >= rough) step = power * factor;
  Axis axis;
  for (int i = 0; i < 2 || (i <= kSteps + 1 && axis.ticks.back().value < most); ++i) {
    const double value = (std::floor(least / step) + i) * step;
    axis.ticks.push_back({value, fmt::format("{:.9g}", value)});
  }
  return axis;
}

std::string line_chart(std::string heading, std::string_view x_label, const Axis& x_axis, const Axis& y_axis,
                       const std::vector<Series>& series) {
  constexpr double kLeft = 84, kRight = kWidth - 34, kTop = 54, kBottom = 266, kLabelWidth = 50;
  const auto x = [&](double value) { return std::lerp(kLeft, kRight, share(x_axis, value)); };
  const auto y = [&](double value) { return std::lerp(kBottom, kTop, share(y_axis, value)); };

  Canvas canvas(std::move(heading));
  for (const auto& [value, label] : y_axis.ticks) {
    canvas.line(kLeft - 10, y(value), kRight + 10, y(value), kGrid);
    canvas.text(kLeft - 16, y(value), label, "end");
  }
  double labelled = 0;
  for (const auto& [value, label] : x_axis.ticks)
    if (x(value) - labelled > kLabelWidth) canvas.text(labelled = x(value), kBottom + 14, label, "middle");
  canvas.text((kLeft + kRight) / 2, kBottom + 34, x_label, "middle");

  for (int i = 0; const auto& [name, colour, line, dots, dashed] : series) {
    std::vector<Point> pixels;
    for (const Point& point : line) pixels.push_back({x(point.x), y(point.y)});
    canvas.curve(pixels, colour, dashed);
    for (const Point& point : dots) canvas.dot({x(point.x), y(point.y)}, colour);
    const int column = i / 2, row = i % 2;
    const double left = 10 + 150 * column, top = 18 + 16 * row;
    canvas.line(left, top, left + 23, top, colour, 2, dashed);
    canvas.text(left + 28, top, name);
    ++i;
  }
  return canvas.finish(kBottom + 54);
}

}  // namespace retape::chart
