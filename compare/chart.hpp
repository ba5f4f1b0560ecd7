#pragma once

// Draws the SVG charts of compare/ and of the examples. It is not public: retape.hpp does not reach it, and it is not
// installed. All text is escaped, but colours are not.

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace retape::chart {

inline constexpr const char* kBlue = "#2166ac";
inline constexpr const char* kOrange = "#d9730d";
inline constexpr const char* kGreen = "#1b7837";
inline constexpr const char* kRed = "#b2182b";
inline constexpr const char* kInk = "#333";
inline constexpr double kLineHeight = 17;

/// Text that stays text inside HTML or SVG.
std::string escaped(std::string_view text);
/// Breaks text into lines of at most `room` bytes, at spaces where it has any.
std::vector<std::string_view> wrapped(std::string_view text, std::size_t room);

struct Point {
  double x = 0, y = 0;
};

/// A drawing 480 pixels wide, under a heading that takes as many lines as it needs.
class Canvas {
 public:
  explicit Canvas(std::string heading) : heading_(std::move(heading)) {}

  void text(double x, double y, std::string_view words, const char* anchor = "start");
  void line(double x1, double y1, double x2, double y2, const char* colour, double width = 1, bool dashed = false);
  void curve(const std::vector<Point>& points, const char* colour, bool dashed);
  void dot(Point centre, const char* colour);
  std::string finish(double height) const;

 private:
  std::string heading_, markup_;
};

struct Tick {
  double value;
  std::string label;
};

/// At least two ticks, in rising order. The axis runs from the first to the last.
struct Axis {
  std::vector<Tick> ticks;
  bool logarithmic = false;
};

/// A linear axis that covers [least, most], with ticks at round numbers no closer than `finest_step`.
Axis round_axis(double least, double most, double finest_step);

struct Series {
  std::string name;
  const char* colour;
  std::vector<Point> line{}, dots{};
  bool dashed = false;
};

/// The heading should name the quantity on the y axis. The legend has room for six series.
std::string line_chart(std::string heading, std::string_view x_label, const Axis& x_axis, const Axis& y_axis,
                       const std::vector<Series>& series);

}  // namespace retape::chart
