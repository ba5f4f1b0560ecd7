#pragma once

#include <string>
#include <vector>

namespace gpt {

struct Point {
  double step = 0;
  double loss = 0;
};

/// An SVG picture of both curves.
std::string loss_chart(const std::vector<Point>& training, const std::vector<Point>& validation);

}  // namespace gpt
