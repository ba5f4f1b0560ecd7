#pragma once

// The words and figures that the table, the page and the charts share.

#include <array>
#include <retape/compare/compare.hpp>
#include <string_view>

namespace retape::compare::detail {

inline constexpr std::array<std::string_view, 12> kColumns{"pass",     "variant", "time (us)", "error",
                                                           "max diff", "peak",    "saved",     "launches",
                                                           "rate",     "ceiling", "kernel",    "result"};
std::array<std::string, kColumns.size()> cells(const Row& row);

/// "attention 4,4,4096,64 bf16 causal window=256".
std::string title(const Row& row, bool with_shape = true);
std::string_view pass_name(const Row& row);
std::string_view variant_name(const Row& row);
/// "faster", "slower", "no difference" or "too noisy to tell".
std::string_view verdict(const Spread& speedup);
std::string bytes_text(double bytes);
/// Three significant digits, or all that stand before the point.
std::string figure(double value);

}  // namespace retape::compare::detail
