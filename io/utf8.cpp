#include <cstdint>
#include <retape/core/check.hpp>
#include <retape/io/text.hpp>
#include <retape/io/utf8.hpp>

namespace retape {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

struct Character {
  enum class State : std::uint8_t { complete, unfinished, invalid };
  State state = State::complete;
  std::size_t bytes = 1;  // if invalid, those that could still have begun a character
  char32_t code = 0;
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return {.code = lead};
  if (lead < 0xC2 || lead > 0xF4) return {.state = Character::State::invalid};
  const std::size_t length = 2U + (lead >= 0xE0 ? 1U : 0U) + (lead >= 0xF0 ? 1U : 0U);
  // The range of the second byte rules out overlong forms, surrogates and codes beyond U+10FFFF.
  unsigned low = 0x80;
  unsigned high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xF4) high = 0x8F;
  char32_t code = lead & (0x7FU >> length);
  for (std::size_t i = 1; i < length; ++i, low = 0x80, high = 0xBF) {
    if (i == text.size()) return {.state = Character::State::unfinished, .bytes = i};
    const auto next = static_cast<unsigned char>(text[i]);
    if (next < low || next > high) return {.state = Character::State::invalid, .bytes = i};
    code = (code << 6U) | (next & 0x3FU);
  }
  return {.bytes = length, .code = code};
}

}  // namespace

std::size_t detail::find_invalid_utf8(std::string_view text) {
  for (std::size_t at = 0; at < text.size();) {
    const Character character = first_character(text.substr(at));
    if (character.state != Character::State::complete) return at;
    at += character.bytes;
  }
  return std::string_view::npos;
}

void detail::check_utf8(std::string_view text) {
  if (const std::size_t at = find_invalid_utf8(text); at != std::string_view::npos) {
    fail<ValueError>("the text is not valid UTF-8: byte {} is 0x{:02X}", at, static_cast<unsigned char>(text[at]));
  }
}

std::u32string io::decode_utf8(std::string_view text) {
  detail::check_utf8(text);
  std::u32string codes;
  codes.reserve(text.size());
  while (!text.empty()) {
    const Character character = first_character(text);
    codes += character.code;
    text.remove_prefix(character.bytes);
  }
  return codes;
}

std::string io::encode_utf8(std::u32string_view code_points) {
  std::string text;
  for (const char32_t code : code_points) {
    if (!detail::is_character(code)) detail::fail<ValueError>("U+{:04X} is not a character", std::uint32_t{code});
    if (code < 0x80) {
      text += static_cast<char>(code);
      continue;
    }
    unsigned following = 1U + (code >= 0x800 ? 1U : 0U) + (code >= 0x10000 ? 1U : 0U);
    text += static_cast<char>((0xFF80U >> following) | (code >> (6 * following)));
    while (following-- > 0) text += static_cast<char>(0x80U | ((code >> (6 * following)) & 0x3FU));
  }
  return text;
}

std::string io::Utf8Stream::push(std::string_view bytes) {
  pending_ += bytes;
  std::string text;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    const Character character = first_character(rest);
    if (character.state == Character::State::unfinished) break;
    text += character.state == Character::State::complete ? rest.substr(0, character.bytes) : kReplacement;
    rest.remove_prefix(character.bytes);
  }
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

std::string io::Utf8Stream::finish() {
  const bool unfinished = !pending_.empty();
  pending_.clear();
  return std::string(unfinished ? kReplacement : "");
}

}  // namespace retape
