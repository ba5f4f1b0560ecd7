#pragma once

#include <retape/compare/compare.hpp>
#include <string_view>

namespace retape::compare::detail {

/// Text that stays text inside HTML or SVG.
std::string escaped(std::string_view text);

/// Charts of time and of memory against size, for each op that was run at several sizes of one axis.
std::string size_charts(const std::vector<Row>& rows);

}  // namespace retape::compare::detail
