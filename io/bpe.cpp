#include <algorithm>
#include <limits>
#include <queue>
#include <retape/io/bpe.hpp>
#include <retape/io/text.hpp>

namespace retape::detail {
namespace {

constexpr TokenId kMaxTokenId = std::numeric_limits<std::int32_t>::max();
constexpr TokenId kMergedAway = kMaxTokenId + 1;

/// Tokens are spelled with one visible character for each byte: itself if printable, else the next from U+0100.
constexpr std::array<char32_t, 256> kByteCharacters = [] {
  std::array<char32_t, 256> characters{};
  char32_t next = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    characters[byte] = printable ? byte : next++;
  }
  return characters;
}();

std::string spell(std::string_view bytes) {
  std::u32string characters;
  for (const char byte : bytes) characters += kByteCharacters[static_cast<unsigned char>(byte)];
  return io::encode_utf8(characters);
}

std::uint64_t pair_key(TokenId left, TokenId right) { return (std::uint64_t{left} << 32U) | right; }

/// A merge is written "a b" or ["a", "b"].
std::array<std::string, 2> merge_parts(const Path& path, const Json& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) return merge;
  const std::string text = merge.is_string() ? merge.get<std::string>() : "";
  if (std::ranges::count(text, ' ') != 1) fail_file(path, "the merge {} is not a pair", excerpt(merge.dump()));
  return {text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)};
}

}  // namespace

std::string token_bytes(const std::string& spelling) {
  std::string bytes;
  for (const char32_t character : io::decode_utf8(spelling)) {
    const auto* found = std::ranges::find(kByteCharacters, character);
    if (found == kByteCharacters.end()) return spelling;
    bytes += static_cast<char>(found - kByteCharacters.begin());
  }
  return bytes;
}

TokenId checked_token_id(const Path& path, const Json& id) {
  if (!id.is_number_unsigned() || id.get<std::uint64_t>() > kMaxTokenId) {
    fail_file(path, "the token id {} is not a whole number from 0 to {}", excerpt(id.dump()), kMaxTokenId);
  }
  return id.get<TokenId>();
}

void require_option(const Path& path, const Json& object, const std::string& key, const Json& implemented) {
  const Json& value = member(object, key);
  if (!value.is_null() && value != implemented) {
    fail_file(path, "the option \"{}\": {} is not implemented", key, excerpt(value.dump()));
  }
}

bool flag_option(const Path& path, const Json& object, const std::string& key, bool fallback) {
  const Json& value = member(object, key);
  if (!value.is_null() && !value.is_boolean()) fail_file(path, "the option \"{}\" is not true or false", key);
  return value.is_null() ? fallback : value.get<bool>();
}

BytePairModel::BytePairModel(const Path& path, const Json& model)
    : fuse_unknown_(flag_option(path, model, "fuse_unk", false)),
      ignore_merges_(flag_option(path, model, "ignore_merges", false)) {
  if (const Json& type = member(model, "type"); !type.is_null() && type != "BPE") {
    fail_file(path, "the model {} is not implemented, only byte-level BPE", excerpt(type.dump()));
  }
  require_option(path, model, "dropout", 0);
  require_option(path, model, "byte_fallback", false);
  require_option(path, model, "continuing_subword_prefix", "");
  require_option(path, model, "end_of_word_suffix", "");
  const Json& vocab = member(model, "vocab");
  const Json& merges = member(model, "merges");
  if (!vocab.is_object() || !merges.is_array()) fail_file(path, "it has no BPE model with \"vocab\" and \"merges\"");

  vocabulary_.reserve(vocab.size());
  for (const auto& item : vocab.items()) vocabulary_.emplace(item.key(), checked_token_id(path, item.value()));
  for (std::size_t byte = 0; byte < 256; ++byte) byte_ids_[byte] = find(io::encode_utf8({&kByteCharacters[byte], 1}));
  if (const Json& unknown = member(model, "unk_token"); !unknown.is_null()) {
    if (unknown.is_string()) unknown_ = find(unknown.get<std::string>());
    if (!unknown_ && std::ranges::count(byte_ids_, std::optional<TokenId>()) > 0) {
      fail_file(path, "the unk_token {} is not in the vocabulary", excerpt(unknown.dump()));
    }
  }
  read_merges(path, merges);
}

void BytePairModel::read_merges(const Path& path, const Json& merges) {
  merges_.reserve(merges.size());
  std::uint32_t rank = 0;
  for (const Json& merge : merges) {
    if (merge.is_string() && merge.get_ref<const std::string&>().starts_with("#version")) continue;
    const auto id_of = [&](const std::string& spelling) {
      if (const std::optional<TokenId> id = find(spelling)) return *id;
      fail_file(path, "the merge {} needs \"{}\", which is not in the vocabulary", excerpt(merge.dump()),
                excerpt(spelling));
    };
    const auto [left, right] = merge_parts(path, merge);
    merges_[pair_key(id_of(left), id_of(right))] = {.rank = rank++, .result = id_of(left + right)};
  }
}

std::optional<TokenId> BytePairModel::find(const std::string& spelling) const {
  const auto found = vocabulary_.find(spelling);
  return found == vocabulary_.end() ? std::nullopt : std::optional(found->second);
}

const BytePairModel::Merge* BytePairModel::find_merge(TokenId left, TokenId right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void BytePairModel::encode(std::string_view piece, std::vector<std::int64_t>& ids) const {
  if (const std::optional<TokenId> whole = ignore_merges_ ? find(spell(piece)) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  // Without an unk_token, the reference drops a byte that has no token, and lets its neighbours merge.
  std::vector<TokenId> symbols;
  bool after_unknown = false;
  for (const char byte : piece) {
    const std::optional<TokenId> id = byte_ids_[static_cast<unsigned char>(byte)];
    if (id) symbols.push_back(*id);
    if (!id && unknown_ && !(fuse_unknown_ && after_unknown)) symbols.push_back(*unknown_);
    after_unknown = !id;
  }
  merge(std::move(symbols), ids);
}

// A linked list of symbols and a heap of candidate pairs keep a long run of one character from taking quadratic time.
void BytePairModel::merge(std::vector<TokenId> symbols, std::vector<std::int64_t>& ids) const {
  const std::size_t end = symbols.size();
  std::vector<std::size_t> next(end);
  std::vector<std::size_t> previous(end);
  const auto merge_at = [&](std::size_t at) {
    return at < end && next[at] < end ? find_merge(symbols[at], symbols[next[at]]) : nullptr;
  };
  using Candidate = std::pair<std::uint32_t, std::size_t>;  // rank and position: the leftmost wins a tie
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto offer = [&](std::size_t at) {
    if (const Merge* found = merge_at(at)) candidates.emplace(found->rank, at);
  };
  for (std::size_t at = 0; at < end; ++at) {
    next[at] = at + 1;
    previous[at] = at == 0 ? end : at - 1;
    offer(at);
  }
  while (!candidates.empty()) {
    const auto [rank, at] = candidates.top();
    candidates.pop();
    const Merge* found = merge_at(at);
    if (found == nullptr || found->rank != rank) continue;  // an earlier merge took one of the two
    symbols[at] = found->result;
    symbols[next[at]] = kMergedAway;
    next[at] = next[next[at]];
    if (next[at] < end) previous[next[at]] = at;
    offer(previous[at]);
    offer(at);
  }
  for (std::size_t at = 0; at < end; at = next[at]) ids.push_back(symbols[at]);
}

}  // namespace retape::detail
