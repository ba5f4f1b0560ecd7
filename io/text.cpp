#include <algorithm>
#include <optional>
#include <retape/io/file.hpp>
#include <retape/io/handles.hpp>
#include <retape/io/text.hpp>
#include <retape/io/utf8.hpp>

namespace retape::io {
namespace {

namespace fs = std::filesystem;
using detail::fail_file;
using namespace std::string_view_literals;

constexpr std::size_t kSampleBytes = 65536;

struct WideEncoding {
  std::string_view mark;  // as long as one code unit
  bool big_endian = false;
};

std::optional<WideEncoding> marked_encoding(std::string_view bytes) {
  for (const WideEncoding encoding : {WideEncoding{"\xFF\xFE\0\0"sv, false}, WideEncoding{"\0\0\xFE\xFF"sv, true},
                                      WideEncoding{"\xFF\xFE"sv, false}, WideEncoding{"\xFE\xFF"sv, true}}) {
    if (bytes.starts_with(encoding.mark)) return encoding;
  }
  return std::nullopt;
}

std::string wide_to_utf8(const fs::path& path, std::string_view bytes, WideEncoding encoding) {
  const std::size_t width = encoding.mark.size();
  if (bytes.size() % width != 0) fail_file(path, "it is UTF-{} that ends inside a character", 8 * width);
  const auto unit_at = [&](std::size_t at) {
    char32_t unit = 0;
    for (std::size_t i = 0; i < width; ++i) {
      unit = (unit << 8U) | static_cast<unsigned char>(bytes[at + (encoding.big_endian ? i : width - 1 - i)]);
    }
    return unit;
  };
  std::u32string codes;
  for (std::size_t at = width; at < bytes.size(); at += width) {
    char32_t code = unit_at(at);
    if (width == 2 && (code & 0xFC00U) == 0xD800 && at + 2 < bytes.size() && (unit_at(at + 2) & 0xFC00U) == 0xDC00) {
      at += 2;
      code = 0x10000 + ((code & 0x3FFU) << 10U) + (unit_at(at) & 0x3FFU);
    }
    if (!detail::is_character(code)) fail_file(path, "it is UTF-{} with no valid character at byte {}", 8 * width, at);
    codes += code;
  }
  return encode_utf8(codes);
}

/// Control characters other than white space, the escape of terminal colours and the end mark of DOS.
bool is_alien_to_text(unsigned char c) { return c < '\t' || (c > '\r' && c < ' ' && c != '\x1A' && c != '\x1B'); }

/// Spaces, digits and Latin letters give UTF-16 away: every second byte is zero, and the others are text.
bool looks_like_utf16(std::string_view sample) {
  for (const std::size_t high : {0U, 1U}) {
    std::size_t narrow = 0;
    std::size_t alien = 0;
    for (std::size_t at = 0; at + 1 < sample.size(); at += 2) {
      if (sample[at + high] == '\0') ++(is_alien_to_text(sample[at + 1 - high]) ? alien : narrow);
    }
    if (alien == 0 && narrow > sample.size() / 32) return true;
  }
  return false;
}

bool looks_binary(std::string_view sample) {
  if (marked_encoding(sample) || looks_like_utf16(sample)) return false;
  if (sample.find('\0') != std::string_view::npos) return true;
  const std::size_t invalid = detail::find_invalid_utf8(sample);
  // A sample may end inside a character.
  const bool utf8 = invalid == std::string_view::npos || invalid + 3 >= kSampleBytes;
  return !utf8 && std::ranges::any_of(sample, is_alien_to_text);
}

void check_is_utf8_text(const fs::path& path, std::string_view text) {
  const std::size_t bad = std::min(text.find('\0'), detail::find_invalid_utf8(text));
  if (bad == std::string_view::npos) return;
  const std::string_view sample = text.substr(0, kSampleBytes);
  if (looks_like_utf16(sample)) {
    fail_file(path, "it looks like UTF-16 without a byte order mark; save it as UTF-8");
  }
  if (text[bad] == '\0' || looks_binary(sample)) {
    fail_file(path, "it is binary, or text in another encoding than UTF-8: byte {} is 0x{:02X}", bad,
              static_cast<unsigned char>(text[bad]));
  }
  fail_file(path,
            "line {} holds the byte 0x{:02X}, which is not UTF-8. If the encoding is Latin-1 or Windows-1252, "
            "convert it with `iconv -f windows-1252 -t utf-8`",
            1 + std::ranges::count(text.substr(0, bad), '\n'), static_cast<unsigned char>(text[bad]));
}

void unify_line_ends(std::string& text) {
  std::size_t kept = 0;
  bool after_return = false;
  for (const char c : text) {
    if (c != '\n' || !after_return) text[kept++] = c == '\r' ? '\n' : c;
    after_return = c == '\r';
  }
  text.resize(kept);
}

std::vector<fs::path> files_below(const fs::path& folder, const std::vector<std::string>& extensions) {
  std::vector<fs::path> files;
  try {
    for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
      const fs::path& path = entry->path();
      if (path.filename().native().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (extensions.empty() || std::ranges::count(extensions, path.extension().native()) > 0) {
        // A broken link is listed too, so that reading it names it.
        if (entry->is_regular_file() || !entry->exists()) files.push_back(path);
      }
    }
  } catch (const fs::filesystem_error& error) {
    fail_file(error.path1().empty() ? folder : error.path1(), "cannot list it: {}", error.code().message());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

std::string read_text(const fs::path& path) {
  std::string text = read_file(path);
  if (const auto encoding = marked_encoding(text)) text = wide_to_utf8(path, text, *encoding);
  check_is_utf8_text(path, text);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  unify_line_ends(text);
  return text;
}

Corpus read_corpus(const fs::path& path, const CorpusOptions& options) {
  std::error_code unreadable;  // read_text names the cause
  const bool folder = fs::is_directory(path, unreadable);
  Corpus corpus;
  for (const fs::path& file : folder ? files_below(path, options.extensions) : std::vector{path}) {
    if (folder && looks_binary(detail::InputFile(file).read_up_to(0, kSampleBytes))) {
      corpus.skipped.push_back(file);
      continue;
    }
    corpus.text += read_text(file);
    if (!corpus.text.empty() && !corpus.text.ends_with('\n')) corpus.text += '\n';
    corpus.files.push_back(file);
  }
  if (corpus.files.empty()) fail_file(path, "the folder holds no text file");
  return corpus;
}

}  // namespace retape::io
