#pragma once

#include <cstddef>
#include <string_view>

namespace retape::detail {

/// The position of the first byte that is not part of a valid UTF-8 character, or npos.
std::size_t find_invalid_utf8(std::string_view text);
/// Throws ValueError unless the text is valid UTF-8.
void check_utf8(std::string_view text);

constexpr bool is_character(char32_t code) { return code < 0xD800 || (code > 0xDFFF && code <= 0x10FFFF); }

}  // namespace retape::detail
