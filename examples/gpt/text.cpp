#include "text.hpp"

#include <algorithm>
#include <retape/io/text.hpp>

extern "C" const char retape_own_sources[];

namespace gpt {
namespace {

namespace fs = std::filesystem;
namespace io = retape::io;

std::string read_source(const std::string& path, const examples::Paths& outputs) {
  if (path.empty()) return retape_own_sources;
  io::Corpus corpus = io::read_corpus(path);
  const auto is_output = [&](const fs::path& file) {
    std::error_code absent;
    return std::ranges::any_of(outputs, [&](const fs::path& output) { return fs::equivalent(file, output, absent); });
  };
  if (is_output(path)) throw retape::FileError(path + " is the text, and would be overwritten");
  std::erase_if(corpus.skipped, is_output);
  if (std::erase_if(corpus.files, is_output) > 0) {
    corpus.text.clear();
    for (const fs::path& file : corpus.files) corpus.text += io::read_corpus(file).text;
  }
  if (!corpus.skipped.empty())
    examples::log("left out {} files that are not text, such as {}", corpus.skipped.size(), corpus.skipped[0].string());
  return std::move(corpus.text);
}

/// FNV-1a, which is the same in every build.
std::uint64_t hash(std::string_view text) {
  std::uint64_t value = 0xCBF29CE484222325U;
  for (const char byte : text) value = (value ^ static_cast<unsigned char>(byte)) * 0x100000001B3U;
  return value;
}

}  // namespace

Vocabulary::Vocabulary(std::string_view text) {
  constexpr char32_t kCodePoints = 0x110000;
  std::vector<bool> seen(kCodePoints);
  for (const char32_t character : io::decode_utf8(text)) seen[character] = true;
  for (char32_t character = 0; character < kCodePoints; ++character)
    if (seen[character]) characters_ += character;
}

std::string Vocabulary::characters() const { return io::encode_utf8(characters_); }

std::vector<std::int32_t> Vocabulary::encode(std::string_view text) const {
  std::vector<std::int32_t> ids;
  ids.reserve(text.size());
  for (const char32_t character : io::decode_utf8(text)) {
    const auto found = std::ranges::lower_bound(characters_, character);
    if (found == characters_.end() || *found != character)
      throw retape::ValueError(fmt::format("the character '{}' (U+{:04X}) is not in the model's vocabulary",
                                           character < U' ' ? "" : io::encode_utf8({&character, 1}),
                                           std::uint32_t{character}));
    ids.push_back(static_cast<std::int32_t>(found - characters_.begin()));
  }
  return ids;
}

std::string Vocabulary::decode(std::int64_t id) const { return io::encode_utf8(characters_.substr(id, 1)); }

Text load_text(const std::string& path, const examples::Paths& outputs, std::int64_t context) {
  const std::string text = read_source(path, outputs);
  const Vocabulary vocabulary(text);
  const retape::Tensor ids = retape::tensor(vocabulary.encode(text));
  const std::int64_t count = ids.numel(), split = count * 9 / 10, needed = ((context + 1) * 10 + 8) / 9;
  if (count < needed)
    throw retape::ValueError(fmt::format("{} is too short: it has {} characters, and a context of {} needs {}", path,
                                         count, context, needed));
  return {vocabulary, ids.slice(0, 0, split), ids.slice(0, split, count),
          fmt::format("{} characters with hash {:016x}", count, hash(text))};
}

}  // namespace gpt
