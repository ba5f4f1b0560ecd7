#include "chart.hpp"

#include <algorithm>

namespace gpt {
namespace {

namespace chart = retape::chart;
using chart::Point;

/// Means of neighbouring points, so that a long run gives a small and smooth picture.
std::vector<Point> thinned(const std::vector<Point>& points) {
  constexpr std::size_t kMostPoints = 400;
  const std::size_t run = points.size() / kMostPoints + 1;
  std::vector<Point> means((points.size() + run - 1) / run);
  for (std::size_t i = 0; i < points.size(); ++i) {
    const auto count = static_cast<double>(std::min(run, points.size() - i / run * run));
    means[i / run].x += points[i].x / count;
    means[i / run].y += points[i].y / count;
  }
  return means;
}

}  // namespace

std::string loss_chart(const std::vector<Point>& training, const std::vector<Point>& validation) {
  std::vector<Point> all = thinned(training);
  all.insert(all.end(), validation.begin(), validation.end());
  if (all.empty()) all.emplace_back();
  const auto [lowest, highest] = std::ranges::minmax(all, {}, &Point::y);
  return chart::line_chart("Loss, in nats a character", "step",
                           chart::round_axis(0, std::ranges::max(all, {}, &Point::x).x, 1),
                           chart::round_axis(lowest.y, highest.y, std::max(0.01, highest.y / 1000)),
                           {{"training", chart::kBlue, thinned(training)},
                            {"validation", chart::kOrange, thinned(validation), thinned(validation)}});
}

}  // namespace gpt
