#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <retape/io/json.hpp>
#include <unordered_map>
#include <vector>

namespace retape::detail {

using TokenId = std::uint32_t;

/// The "model" of a tokenizer.json: a vocabulary and its merges, applied to the bytes of one piece of text.
class BytePairModel {
 public:
  BytePairModel(const Path& path, const Json& model);

  void encode(std::string_view piece, std::vector<std::int64_t>& ids) const;
  std::optional<TokenId> find(const std::string& spelling) const;
  const std::unordered_map<std::string, TokenId>& vocabulary() const { return vocabulary_; }

 private:
  struct Merge {
    std::uint32_t rank;  // lower goes first
    TokenId result;
  };

  void read_merges(const Path& path, const Json& merges);
  const Merge* find_merge(TokenId left, TokenId right) const;
  void merge(std::vector<TokenId> symbols, std::vector<std::int64_t>& ids) const;

  std::unordered_map<std::string, TokenId> vocabulary_;
  std::unordered_map<std::uint64_t, Merge> merges_;
  std::array<std::optional<TokenId>, 256> byte_ids_{};
  std::optional<TokenId> unknown_;
  bool fuse_unknown_;
  bool ignore_merges_;
};

/// The bytes that a token's spelling stands for.
std::string token_bytes(const std::string& spelling);

TokenId checked_token_id(const Path& path, const Json& id);
/// Refuses an option unless it is absent, null or has the one value that is implemented.
void require_option(const Path& path, const Json& object, const std::string& key, const Json& implemented = {});
bool flag_option(const Path& path, const Json& object, const std::string& key, bool fallback);

}  // namespace retape::detail
