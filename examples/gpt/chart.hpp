#pragma once

#include <retape/compare/chart.hpp>
#include <string>
#include <vector>

namespace gpt {

/// An SVG picture of both curves of loss against step.
std::string loss_chart(const std::vector<retape::chart::Point>& training,
                       const std::vector<retape::chart::Point>& validation);

}  // namespace gpt
